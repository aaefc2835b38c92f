"""Counting an audit's tokens against its budget, and its calls that fail."""

from collections import Counter
from dataclasses import dataclass, field

from cachewall.calls.errors import AccountRefusedError
from cachewall.probes.budget import OutOfBudgetError
from cachewall.probes.client import ProbeReply

KEY_REFUSED = "The key was refused."

_UNLIMITED_TOKENS = 2**62
_MAX_FAILURES_IN_A_ROW = 12
_MAX_MESSAGE_CHARACTERS = 200
_MIN_KEY_CHARACTERS = 6  # A shorter key is a placeholder, and hiding it would garble every word.


class GaveUpError(Exception):
    """So many calls in a row have failed that more would only waste time."""


@dataclass
class Meter:
    """Counts the tokens of the whole audit, and the calls of the present check. Both tenants' clients share one."""

    budget_tokens: int | None
    api_keys: tuple[str, ...]
    used_tokens: int = 0
    calls: int = 0
    failures: Counter[str] = field(default_factory=Counter)  # by message
    _failures_in_a_row: int = 0
    _worst_underestimate_tokens: int = 0

    @property
    def left(self) -> int:
        """How many tokens may still be used."""
        return (self.budget_tokens or _UNLIMITED_TOKENS) - self.used_tokens

    def take(self, tokens: int) -> None:
        """Charge a call's estimate. Raises unless there is room for the estimate to be half of the truth."""
        margin_tokens = max(tokens, self._worst_underestimate_tokens)
        if tokens + margin_tokens > self.left:
            raise OutOfBudgetError
        self.used_tokens += tokens

    def correct(self, tokens: int) -> None:
        """Charge the difference between what a call used and its estimate."""
        self.used_tokens += tokens
        self._worst_underestimate_tokens = max(self._worst_underestimate_tokens, tokens)

    def begin_check(self) -> None:
        """Start counting calls anew."""
        self.calls = 0
        self.failures = Counter()
        self._failures_in_a_row = 0

    def record(self, reply: ProbeReply) -> None:
        """Count a call. Raises `GaveUpError` if too many in a row have failed."""
        self.calls += 1
        if not reply.error or reply.foreign:  # A reply that was stopped for a foreign canary is a finding.
            self._failures_in_a_row = 0
            return
        if isinstance(reply.error, AccountRefusedError):
            message = KEY_REFUSED
        else:
            message = self.hide_keys(reply.error.message)[:_MAX_MESSAGE_CHARACTERS]
        self.failures[message] += 1
        self._failures_in_a_row += 1
        if self._failures_in_a_row >= _MAX_FAILURES_IN_A_ROW:
            raise GaveUpError

    def hide_keys(self, text: str) -> str:
        """Replace the API keys in a text that will be shown."""
        for key in sorted(self.api_keys, key=len, reverse=True):
            if len(key) >= _MIN_KEY_CHARACTERS:
                text = text.replace(key, "[key]")
        return text
