"""The cookie that stands for a token in a browser.

It is signed, so every process accepts it, and a new token or secret ends it. The store has only the sessions that have
been logged out of.
"""

import hmac
import secrets
import time
from typing import NamedTuple

from cachewall.admin.login import Role, tokens_of
from cachewall.config.settings import Settings
from cachewall.proxy.gateway import Gateway

COOKIE = "cachewall_session"
SESSION_S = 12 * 3600

_MAX_ENDED = 1000  # of one role


class Session(NamedTuple):
    """A browser's login."""

    role: Role
    id: str
    expires: float
    csrf_token: str  # The console's script sends it with each change. Another site cannot read it.


class Sessions:
    """Starts, reads and ends sessions."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._ended = gateway.state.ended_sessions
        self._started_at = time.time()

    def start(self, role: Role) -> str:
        """Return the cookie of a new session."""
        claims = f"{role}:{secrets.token_hex(12)}:{time.time() + SESSION_S}"
        return f"{claims}:{_signature(self._gateway.snapshot.settings, role, claims)}"

    def read(self, cookie: str) -> Session | None:
        """Return a cookie's session, unless it is forged, has expired or has been ended."""
        settings = self._gateway.snapshot.settings
        claims, _, signature = cookie.rpartition(":")
        role = next((role for role in _tokens(settings) if claims.startswith(f"{role}:")), None)
        if role is None or not hmac.compare_digest(signature.encode(), _signature(settings, role, claims).encode()):
            return None
        _, session_id, expires_text = claims.split(":")
        expires = float(expires_text)
        if expires <= max(time.time(), self._ended.get(role, 0)) or f"{role}:{session_id}" in self._ended:
            return None
        if not self._gateway.state.ready and expires - SESSION_S < self._started_at:  # It may have been ended.
            return None
        return Session(role, session_id, expires, _signature(settings, role, f"csrf {session_id}"))

    def end(self, session: Session) -> None:
        """Refuse a session from now on. If too many have been ended, end all of its role instead."""
        now = time.time()
        for key, expires in list(self._ended.items()):
            if expires < now:
                self._ended.delete(key)
        of_role = [key for key in self._ended if key.startswith(f"{session.role}:")]
        if len(of_role) < _MAX_ENDED:
            self._ended.put(f"{session.role}:{session.id}", session.expires)
            return
        self._ended.put(session.role, max(session.expires, now + SESSION_S))
        for key in of_role:
            self._ended.delete(key)


def _tokens(settings: Settings) -> dict[Role, str]:
    return tokens_of(settings.admin) if settings.admin else {}


def _signature(settings: Settings, role: Role, text: str) -> str:
    signed = f"session/2 {text} {_tokens(settings)[role]}"
    return hmac.digest(settings.secret.value.encode(), signed.encode(), "sha256").hex()
