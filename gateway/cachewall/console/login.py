"""The admin token, and the cookie that stands for it in a browser."""

import asyncio
import hmac
import time
from collections import OrderedDict

from starlette.requests import Request

from cachewall.config.rules import MIN_TOKEN_CHARACTERS
from cachewall_wire.errors import ApiError

COOKIE = "cachewall_session"
SESSION_S = 12 * 3600

_FREE_GUESSES = 5
_GUESS_S = 0.5  # between further ones
_LONGEST_WAIT_S = 5
_FORGET_S = 600
_MAX_ADDRESSES = 10_000


class Guesses:
    """Slows down an address that has sent wrong tokens. A right one waits too, or its speed would give it away."""

    def __init__(self) -> None:
        self._wrong: OrderedDict[str, tuple[int, float]] = OrderedDict()  # how many, and the last one's time
        self._next_turn: dict[str, float] = {}

    async def is_token(self, request: Request, given: bytes, token: str) -> bool:
        """Raises 429 if too many of the address's tries are waiting already."""
        address = request.client.host if request.client else ""
        wrong, last_at = self._wrong.get(address, (0, 0.0))
        if time.monotonic() - last_at > _FORGET_S:
            wrong = 0
        if wrong >= _FREE_GUESSES:
            await self._wait_for_turn(address)
        if len(token) >= MIN_TOKEN_CHARACTERS and hmac.compare_digest(given.strip(), token.encode()):
            return True
        self._wrong[address] = wrong + 1, time.monotonic()
        self._wrong.move_to_end(address)
        if len(self._wrong) > _MAX_ADDRESSES:
            self._next_turn.pop(self._wrong.popitem(last=False)[0], None)
        return False

    async def _wait_for_turn(self, address: str) -> None:
        now = time.monotonic()
        turn = max(now, self._next_turn.get(address, 0)) + _GUESS_S
        if turn - now > _LONGEST_WAIT_S:
            message = "Too many wrong tokens have come from this address."
            raise ApiError("rate_limit_exceeded", message, headers={"retry-after": str(_LONGEST_WAIT_S)})
        self._next_turn[address] = turn
        await asyncio.sleep(turn - now)


def new_session(token: str, secret: str) -> str:
    """It is signed, so every pod accepts it; and a new token or secret ends it."""
    return _session(token, secret, str(int(time.time()) + SESSION_S))


async def is_admitted(request: Request, token: str, secret: str, guesses: Guesses) -> bool:
    scheme, _, given = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
    if scheme.lower() == b"bearer":
        return await guesses.is_token(request, given, token)
    if len(token) < MIN_TOKEN_CHARACTERS:
        return False
    cookie = request.cookies.get(COOKIE, "")
    expires = cookie.partition(".")[0]
    return (
        hmac.compare_digest(cookie.encode(), _session(token, secret, expires).encode()) and int(expires) > time.time()
    )


def _session(token: str, secret: str, expires: str) -> str:
    return f"{expires}.{hmac.digest(secret.encode(), f'session/1 {expires} {token}'.encode(), 'sha256').hex()}"
