"""Issuers' signing keys: found by discovery, fetched again when they rotate, and kept through an outage."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec

from cachewall.config.settings import Issuer
from cachewall.telemetry.logs import fields, log
from cachewall_wire.errors import ApiError

Fetch = Callable[[str], Awaitable[bytes]]

REFRESH_S = 300.0
COOLDOWN_S = 10.0  # between fetches that tokens can cause


class _Discovery(msgspec.Struct):
    issuer: str
    jwks_uri: str


class _KeySet(msgspec.Struct):
    keys: list[dict[str, Any]]


@dataclass
class _Known:
    keys: list[dict[str, Any]] | None = None
    fetched_at: float = 0
    quiet_until: float = 0
    fetching: asyncio.Lock = field(default_factory=asyncio.Lock)


class KeySets:
    """It outlives reloads."""

    def __init__(self, fetch: Fetch) -> None:
        self._fetch = fetch
        self._known: dict[tuple[str, str | None], _Known] = defaultdict(_Known)

    async def keys(self, issuer: Issuer, kid: str | None) -> list[dict[str, Any]]:
        """The keys that may have signed a token with this key id."""
        known = self._known[issuer.issuer, issuer.jwks_url]
        if not _matching(known, kid):
            async with known.fetching:
                if not _matching(known, kid) and time.monotonic() >= known.quiet_until:
                    first = known.keys is None
                    await self._refresh(issuer, known)
                    if not (first and _matching(known, kid)):
                        known.quiet_until = time.monotonic() + (1 if known.keys is None else COOLDOWN_S)
        if known.keys is None:
            raise ApiError("upstream_unavailable", "The issuer's keys cannot be fetched.", headers={"retry-after": "2"})
        return _matching(known, kid)

    async def refresh_stale(self, issuers: tuple[Issuer, ...]) -> None:
        """So that a key which its issuer has withdrawn stops working."""
        for issuer in issuers:
            known = self._known[issuer.issuer, issuer.jwks_url]
            if known.keys is not None and time.monotonic() - known.fetched_at > REFRESH_S:
                async with known.fetching:
                    await self._refresh(issuer, known)

    async def _refresh(self, issuer: Issuer, known: _Known) -> None:
        known.fetched_at, keys = time.monotonic(), []
        with suppress(ApiError, msgspec.DecodeError, ValueError):
            published = msgspec.json.decode(
                await self._fetch(issuer.jwks_url or await self._discover(issuer)), type=_KeySet
            )
            keys = [
                key
                for key in published.keys
                if key.get("kty") in ("RSA", "EC", "OKP") and key.get("use", "sig") == "sig"
            ]
        if keys:
            known.keys = keys
        else:
            log.warning(
                "an issuer's keys cannot be fetched; the last good ones stay", extra=fields(issuer=issuer.issuer)
            )

    async def _discover(self, issuer: Issuer) -> str:
        page = await self._fetch(issuer.issuer.rstrip("/") + "/.well-known/openid-configuration")
        found = msgspec.json.decode(page, type=_Discovery)
        if found.issuer != issuer.issuer or not found.jwks_uri.startswith(("https://", issuer.issuer[:7])):
            raise ValueError("the document is another issuer's, or leads off TLS")
        return found.jwks_uri


def _matching(known: _Known, kid: str | None) -> list[dict[str, Any]]:
    return [key for key in known.keys or () if kid in (None, key.get("kid"))]
