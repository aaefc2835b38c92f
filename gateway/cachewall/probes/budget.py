"""What the probes may spend at an upstream in a day."""

import time
from typing import Literal, NamedTuple, Protocol

from cachewall.config.settings import Upstream
from cachewall.state.facts import Facts, key_of
from cachewall.state.records import day_of
from cachewall.upstreams.kinds import KINDS

Purpose = Literal["proof", "asked", "routine", "suspicion"]

_HOSTED_TOKENS, _SELF_HOSTED_TOKENS = 200_000, 20_000_000
_SHARES = {"proof": 1, "asked": 1, "routine": 0.35, "suspicion": 0.15}  # so that proofs always have half


class OutOfBudgetError(Exception):
    pass


class Allowance(Protocol):
    @property
    def left(self) -> int: ...

    def take(self, tokens: int) -> None:
        """Raises `OutOfBudgetError`."""

    def correct(self, tokens: int) -> None: ...


def daily_tokens(upstream: Upstream) -> int:
    if upstream.probe_tokens_per_day is not None:
        return upstream.probe_tokens_per_day
    return _SELF_HOSTED_TOKENS if KINDS[upstream.kind].self_hosted else _HOSTED_TOKENS


def spent_today(facts: Facts, upstream: str, purpose: str | None = None) -> int:
    prefix = key_of(day_of(time.time()), upstream, *([purpose] if purpose else []), "")
    return sum(tokens for key, tokens in facts.probe_tokens.items() if key.startswith(prefix))


class Budget(NamedTuple):
    facts: Facts
    writer: str
    upstream: str
    daily_tokens: int
    purpose: Purpose

    @property
    def left(self) -> int:
        share = int(self.daily_tokens * _SHARES[self.purpose]) - spent_today(self.facts, self.upstream, self.purpose)
        return max(0, min(share, self.daily_tokens - spent_today(self.facts, self.upstream)))

    def take(self, tokens: int) -> None:
        if tokens > self.left:
            raise OutOfBudgetError
        self.correct(tokens)

    def correct(self, tokens: int) -> None:
        key = key_of(day_of(time.time()), self.upstream, self.purpose, self.writer)
        self.facts.probe_tokens.put(key, max(0, self.facts.probe_tokens.get(key, 0) + tokens))
