"""The tokens that the probes may spend on an account in a day."""

import time
from typing import Literal, NamedTuple, Protocol

from cachewall.config.settings import Settings
from cachewall.providers.kinds import KINDS
from cachewall.state.probe_results import ProbeResults, key_of
from cachewall.state.records import day_of
from cachewall.upstreams.routes import Route

# Why a probe is sent. `asked` is for `cachewall probe`, `routine` for the scheduled canary and boundary probes,
# `suspicion` for the canary probe that follows a foreign canary in a tenant's reply, and `recheck` for the proof that
# follows an unexplained hit.
Purpose = Literal["proof", "asked", "calibration", "routine", "suspicion", "recheck"]

OUT_OF_BUDGET = "too little is left of today's probe budget"  # the evidence of a probe that did not run

# Enough for the proofs of every path and shape, so that no tenant's use can leave another's unproven.
_HOSTED_TOKENS_PER_MODEL = 1_500_000
_SELF_HOSTED_TOKENS = 20_000_000
# Proofs may use all of it, and always have half, with their rechecks. What tenants can trigger has a share of its own.
_HOSTED_SHARES = {"proof": 1, "asked": 1, "calibration": 0.36, "routine": 0.07, "suspicion": 0.07, "recheck": 0.2}
_SELF_HOSTED_SHARES = {"proof": 1, "asked": 1, "calibration": 0.2, "routine": 0.25, "suspicion": 0.05, "recheck": 0.2}


class OutOfBudgetError(Exception):
    """A probe would spend more than is left, and was not sent."""


class TokenBudget(Protocol):
    """What a probe client spends from: the gateway's daily budget, or an audit's."""

    @property
    def left(self) -> int:
        """The tokens that may still be spent."""

    def take(self, tokens: int) -> None:
        """Spend so many tokens, or raise `OutOfBudgetError` and spend none."""

    def correct(self, tokens: int) -> None:
        """Add to what was spent, or take from it, once a probe's real cost is known."""


class Budget(NamedTuple):
    """What one purpose may spend on one account today. The spending is stored, so all processes share it."""

    probe_results: ProbeResults
    writer: str  # this process, which keeps a count of its own
    account: str
    daily_tokens: int  # for all purposes together
    purpose: Purpose
    share: float  # of `daily_tokens`, that this purpose may use
    reserved_for_proofs: int = 0  # the tokens for the proofs that are due now

    @property
    def left(self) -> int:
        """The tokens that may still be spent, within both the purpose's share and the day's total."""
        spent_on_purpose = spent_today(self.probe_results, self.account, self.purpose)
        left_of_share = int(self.daily_tokens * self.share) - spent_on_purpose
        left_of_total = self.daily_tokens - self.reserved_for_proofs - spent_today(self.probe_results, self.account)
        return max(0, min(left_of_share, left_of_total))

    def take(self, tokens: int) -> None:
        """Spend so many tokens, or raise `OutOfBudgetError` and spend none."""
        if tokens > self.left:
            raise OutOfBudgetError
        self.correct(tokens)

    def correct(self, tokens: int) -> None:
        """Add to what was spent, or take from it, once a probe's real cost is known."""
        key = key_of(day_of(time.time()), self.account, self.purpose, self.writer)
        spent = self.probe_results.probe_tokens.get(key, 0)
        self.probe_results.probe_tokens.put(key, max(0, spent + tokens))


def daily_tokens(settings: Settings, upstream_name: str) -> int:
    """Return the day's budget for each account of an upstream: the configured one, or the default for its kind."""
    upstream = settings.upstreams[upstream_name]
    if upstream.probe_tokens_per_day is not None:
        return upstream.probe_tokens_per_day
    if KINDS[upstream.kind].self_hosted:
        return _SELF_HOSTED_TOKENS
    return _HOSTED_TOKENS_PER_MODEL * max(1, len(models_on(settings, upstream_name)))


def models_on(settings: Settings, upstream_name: str) -> set[str]:
    """Return the models that are configured on an upstream, by the upstream's names for them."""
    return {model.name or name for name, model in settings.models.items() if model.upstream == upstream_name}


def share_of(route: Route, purpose: Purpose) -> float:
    """Return the share of the day's budget that a purpose may use."""
    if route.kind.self_hosted:
        return _SELF_HOSTED_SHARES[purpose]
    return _HOSTED_SHARES[purpose]


def account_name(route: Route) -> str:
    """Return the name under which a route's spending is counted. A tenant's own account has a budget of its own."""
    if route.owner:
        return f"{route.upstream_name} of {route.owner}"
    return route.upstream_name


def spent_today(probe_results: ProbeResults, account: str, purpose: str | None = None) -> int:
    """Return the tokens that all processes have spent on an account today, for one purpose or for all."""
    today = day_of(time.time())
    prefix = key_of(today, account, "")
    if purpose:
        prefix = key_of(today, account, purpose, "")
    return sum(probe_results.probe_tokens[key] for key in probe_results.probe_tokens if key.startswith(prefix))
