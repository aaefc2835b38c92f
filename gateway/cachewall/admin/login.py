"""Checking the admin port's tokens."""

import asyncio
import hmac
import time
from collections import OrderedDict
from typing import Literal, NamedTuple

from starlette.requests import Request

from cachewall.config.settings import Admin
from cachewall.config.validation import MIN_TOKEN_CHARACTERS
from cachewall_wire.errors import ApiError

Role = Literal["admin", "reader"]

_FREE_GUESSES = 5
_GUESS_INTERVAL_S = 0.5  # between further ones
_MAX_WAIT_S = 5
_FORGET_AFTER_S = 600
_MAX_ADDRESSES = 10_000


class _WrongGuesses(NamedTuple):
    total: int
    last_at: float


class TokenChecker:
    """Checks a token, and slows down an address that has sent wrong ones.

    A right token from such an address waits too, or its speed would give it away.
    """

    def __init__(self) -> None:
        self._wrong_guesses: OrderedDict[str, _WrongGuesses] = OrderedDict()
        self._last_turn_at: dict[str, float] = {}

    async def role_of(self, request: Request, given: bytes, admin: Admin) -> Role | None:
        """Return the role whose token is `given`. Raises 429 if too many of the address's tries are waiting."""
        address = request.client.host if request.client else ""
        wrong_count = self._recent_wrong_guesses(address)
        if wrong_count >= _FREE_GUESSES:
            await self._wait_for_turn(address)
        for role, token in tokens_of(admin).items():
            if hmac.compare_digest(given.strip(), token.encode()):
                return role
        self._note_wrong_guesses(address, wrong_count + 1)
        return None

    def _recent_wrong_guesses(self, address: str) -> int:
        guesses = self._wrong_guesses.get(address)
        if guesses is None or time.monotonic() - guesses.last_at > _FORGET_AFTER_S:
            return 0
        return guesses.total

    def _note_wrong_guesses(self, address: str, total: int) -> None:
        self._wrong_guesses[address] = _WrongGuesses(total, time.monotonic())
        self._wrong_guesses.move_to_end(address)
        if len(self._wrong_guesses) > _MAX_ADDRESSES:
            oldest_address, _ = self._wrong_guesses.popitem(last=False)
            self._last_turn_at.pop(oldest_address, None)

    async def _wait_for_turn(self, address: str) -> None:
        now = time.monotonic()
        turn_at = max(now, self._last_turn_at.get(address, 0)) + _GUESS_INTERVAL_S
        if turn_at - now > _MAX_WAIT_S:
            message = "Too many wrong tokens have come from this address."
            raise ApiError("rate_limit_exceeded", message, headers={"retry-after": str(_MAX_WAIT_S)})
        self._last_turn_at[address] = turn_at
        await asyncio.sleep(turn_at - now)


def tokens_of(admin: Admin) -> dict[Role, str]:
    """Return the tokens that are long enough to open anything."""
    tokens: dict[Role, str] = {"admin": admin.token.value, "reader": admin.read_token.value if admin.read_token else ""}
    return {role: token for role, token in tokens.items() if len(token) >= MIN_TOKEN_CHARACTERS}
