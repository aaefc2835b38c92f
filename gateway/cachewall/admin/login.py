"""Checking the admin token, and the session cookie that stands for it in a browser."""

import asyncio
import hmac
import time
from collections import OrderedDict
from typing import NamedTuple

from starlette.requests import Request

from cachewall.config.validation import MIN_TOKEN_CHARACTERS
from cachewall_wire.errors import ApiError

COOKIE = "cachewall_session"
SESSION_S = 12 * 3600

_FREE_GUESSES = 5
_GUESS_INTERVAL_S = 0.5  # between further ones
_MAX_WAIT_S = 5
_FORGET_AFTER_S = 600
_MAX_ADDRESSES = 10_000


class _WrongGuesses(NamedTuple):
    total: int
    last_at: float


class TokenChecker:
    """Checks the admin token, and slows down an address that has sent wrong ones.

    A right token from such an address waits too, or its speed would give it away.
    """

    def __init__(self) -> None:
        self._wrong_guesses: OrderedDict[str, _WrongGuesses] = OrderedDict()
        self._last_turn_at: dict[str, float] = {}

    async def matches(self, request: Request, given: bytes, token: str) -> bool:
        """Return whether `given` is the token. Raises 429 if too many of the address's tries are waiting already."""
        address = request.client.host if request.client else ""
        wrong_count = self._recent_wrong_guesses(address)
        if wrong_count >= _FREE_GUESSES:
            await self._wait_for_turn(address)
        if len(token) >= MIN_TOKEN_CHARACTERS and hmac.compare_digest(given.strip(), token.encode()):
            return True
        self._note_wrong_guesses(address, wrong_count + 1)
        return False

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


def new_session(token: str, secret: str) -> str:
    """Make the value of a session cookie. It is signed, so every pod accepts it, and a new token or secret ends it."""
    return _signed_session(token, secret, expires=str(int(time.time()) + SESSION_S))


async def is_authenticated(request: Request, token: str, secret: str, token_checker: TokenChecker) -> bool:
    """Return whether a request has the admin token, or only reads and has a session cookie that has not expired."""
    authorization = request.headers.get("authorization", "").encode("latin-1")
    scheme, _, given = authorization.partition(b" ")
    if scheme.lower() == b"bearer":
        return await token_checker.matches(request, given, token)
    if len(token) < MIN_TOKEN_CHARACTERS or request.method not in ("GET", "HEAD"):
        return False
    cookie = request.cookies.get(COOKIE, "")
    expires, _, _ = cookie.partition(".")
    if not hmac.compare_digest(cookie.encode(), _signed_session(token, secret, expires).encode()):
        return False
    return int(expires) > time.time()


def _signed_session(token: str, secret: str, expires: str) -> str:
    signature = hmac.digest(secret.encode(), f"session/1 {expires} {token}".encode(), "sha256")
    return f"{expires}.{signature.hex()}"
