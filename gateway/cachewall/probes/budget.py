"""What the probes may spend on an account in a day."""

import time
from typing import Literal, NamedTuple, Protocol

from cachewall.config.settings import Settings
from cachewall.state.facts import Facts, key_of
from cachewall.state.records import day_of
from cachewall.upstreams.kinds import KINDS
from cachewall.upstreams.routes import Route

Purpose = Literal["proof", "asked", "calibration", "routine", "suspicion"]

# For each model, so that the proofs of every path and shape fit, and no tenant's use can leave another's unproven.
_HOSTED_TOKENS = 1_500_000
_SELF_HOSTED_TOKENS = 20_000_000
# Proofs may use all of it, and always have half. A purpose that tenants can trigger has a share of its own.
_HOSTED_SHARES = {"proof": 1, "asked": 1, "calibration": 0.36, "routine": 0.07, "suspicion": 0.07}
_SELF_HOSTED_SHARES = {"proof": 1, "asked": 1, "calibration": 0.2, "routine": 0.25, "suspicion": 0.05}


class OutOfBudgetError(Exception):
    pass


class Allowance(Protocol):
    @property
    def left(self) -> int: ...

    def take(self, tokens: int) -> None:
        """Raises `OutOfBudgetError`."""

    def correct(self, tokens: int) -> None: ...


def daily_tokens(settings: Settings, upstream_name: str) -> int:
    upstream = settings.upstreams[upstream_name]
    if upstream.probe_tokens_per_day is not None:
        return upstream.probe_tokens_per_day
    if KINDS[upstream.kind].self_hosted:
        return _SELF_HOSTED_TOKENS
    return _HOSTED_TOKENS * max(1, len(models_on(settings, upstream_name)))


def models_on(settings: Settings, upstream_name: str) -> set[str]:
    """By the upstream's names for them."""
    return {model.name or name for name, model in settings.models.items() if model.upstream == upstream_name}


def share_of(route: Route, purpose: Purpose) -> float:
    return (_SELF_HOSTED_SHARES if route.kind.self_hosted else _HOSTED_SHARES)[purpose]


def account_name(route: Route) -> str:
    """A tenant's own account has a budget of its own."""
    return f"{route.upstream_name} of {route.owner}" if route.owner else route.upstream_name


def spent_today(facts: Facts, account: str, purpose: str | None = None) -> int:
    prefix = key_of(day_of(time.time()), account, *([purpose] if purpose else []), "")
    return sum(facts.probe_tokens[key] for key in facts.probe_tokens if key.startswith(prefix))


class Budget(NamedTuple):
    facts: Facts
    writer: str
    account: str
    daily_tokens: int
    purpose: Purpose
    share: float
    kept_for_proofs: int = 0  # those that are due now

    @property
    def left(self) -> int:
        of_share = int(self.daily_tokens * self.share) - spent_today(self.facts, self.account, self.purpose)
        of_all = self.daily_tokens - self.kept_for_proofs - spent_today(self.facts, self.account)
        return max(0, min(of_share, of_all))

    def take(self, tokens: int) -> None:
        if tokens > self.left:
            raise OutOfBudgetError
        self.correct(tokens)

    def correct(self, tokens: int) -> None:
        key = key_of(day_of(time.time()), self.account, self.purpose, self.writer)
        self.facts.probe_tokens.put(key, max(0, self.facts.probe_tokens.get(key, 0) + tokens))
