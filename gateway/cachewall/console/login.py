"""The admin token, and the cookie that stands for it in a browser."""

import hmac
import time

from starlette.requests import Request

COOKIE = "cachewall_session"
SESSION_S = 12 * 3600


def is_token(given: bytes, token: str) -> bool:
    return hmac.compare_digest(given.strip(), token.encode())


def new_session(token: str, secret: str) -> str:
    """It is signed, so every pod accepts it; and a new token or secret ends it."""
    return _session(token, secret, str(int(time.time()) + SESSION_S))


def is_admitted(request: Request, token: str, secret: str) -> bool:
    scheme, _, given = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
    if scheme.lower() == b"bearer":
        return is_token(given, token)
    cookie = request.cookies.get(COOKIE, "")
    expires = cookie.partition(".")[0]
    return (
        hmac.compare_digest(cookie.encode(), _session(token, secret, expires).encode()) and int(expires) > time.time()
    )


def _session(token: str, secret: str, expires: str) -> str:
    return f"{expires}.{hmac.digest(secret.encode(), f'session/1 {expires} {token}'.encode(), 'sha256').hex()}"
