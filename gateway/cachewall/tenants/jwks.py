"""Caches issuers' signing keys. They are found by discovery, fetched again on rotation, and kept through an outage."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlsplit

import msgspec

from cachewall.config.network import NetworkSettings
from cachewall.config.settings import Issuer
from cachewall.telemetry.logs import fields, log
from cachewall_wire.errors import ApiError
from cachewall_wire.own_troubles import descriptor_trouble, log_own_trouble, own_trouble

Fetch = Callable[[str, NetworkSettings], Awaitable[bytes]]  # gets a URL's body, or raises `ApiError`
Jwk = dict[str, Any]  # a JSON Web Key

REFRESH_S = 300.0
COOLDOWN_S = 10.0  # between the fetches that tokens can cause
_COOLDOWN_WITHOUT_KEYS_S = 1.0  # shorter, since none of the issuer's tokens works meanwhile
_PUBLIC_KEY_TYPES = ("RSA", "EC", "OKP")


class _DiscoveryError(Exception):
    """An issuer's discovery document cannot be trusted. The message is for the log."""


class _DiscoveryDocument(msgspec.Struct):
    issuer: str
    jwks_uri: str


class _JwksDocument(msgspec.Struct):
    keys: list[Jwk]


@dataclass
class _CachedKeys:
    """One issuer's keys. The times are on the monotonic clock."""

    keys: list[Jwk] | None = None  # None until a fetch has succeeded
    attempted_at: float = 0
    cooldown_until: float = 0
    own_trouble: str | None = None  # what the gateway itself lacked for the last fetch
    fetch_lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    def matching(self, key_id: str | None) -> list[Jwk]:
        """Return the keys with this id, or all keys if the token names none."""
        if self.keys is None:
            return []
        return [key for key in self.keys if key_id is None or key.get("kid") == key_id]


class KeySets:
    """Holds the signing keys of all issuers. It outlives reloads of the configuration."""

    def __init__(self, fetch: Fetch) -> None:
        self._fetch = fetch
        self._cache: dict[tuple[str, str | None], _CachedKeys] = defaultdict(_CachedKeys)

    async def keys(self, issuer: Issuer, key_id: str | None) -> list[Jwk]:
        """Return the keys that may have signed a token with this key id. An unknown id may cause a fetch.

        Raises `ApiError` if the issuer's keys have never been fetched.
        """
        cached = self._cached_keys(issuer)
        if not cached.matching(key_id):
            async with cached.fetch_lock:
                await self._fetch_unknown_key(issuer, cached, key_id)
        if cached.keys is None:
            message = "The issuer's keys cannot be fetched."
            if cached.own_trouble is not None:
                message = "The gateway is short of resources, and cannot check the token just now."
            error = ApiError("upstream_unavailable", message, headers={"retry-after": "2"})
            raise error.because(f"a token for {issuer.issuer} was refused: the issuer's keys cannot be fetched")
        return cached.matching(key_id)

    async def refresh_stale(self, issuers: tuple[Issuer, ...]) -> None:
        """Fetch old key sets again, so that a key which its issuer has withdrawn stops working."""
        await asyncio.gather(*(self._refresh_if_stale(issuer) for issuer in issuers))

    async def _refresh_if_stale(self, issuer: Issuer) -> None:
        cached = self._cached_keys(issuer)
        if cached.keys is not None and time.monotonic() - cached.attempted_at > REFRESH_S:
            async with cached.fetch_lock:
                await self._refresh(issuer, cached)

    def _cached_keys(self, issuer: Issuer) -> _CachedKeys:
        return self._cache[issuer.issuer, issuer.jwks_url]

    async def _fetch_unknown_key(self, issuer: Issuer, cached: _CachedKeys, key_id: str | None) -> None:
        """Refresh the keys for a token, but not so often that made-up key ids could flood the issuer."""
        if cached.matching(key_id):
            return  # Another request fetched it while this one waited for the lock.
        if time.monotonic() < cached.cooldown_until:
            return
        had_keys = cached.keys is not None
        await self._refresh(issuer, cached)
        if cached.keys is None or cached.own_trouble is not None:
            cached.cooldown_until = time.monotonic() + _COOLDOWN_WITHOUT_KEYS_S
        elif had_keys or not cached.matching(key_id):  # A first fetch that finds its key starts no cooldown.
            cached.cooldown_until = time.monotonic() + COOLDOWN_S

    async def _refresh(self, issuer: Issuer, cached: _CachedKeys) -> None:
        started_at = time.monotonic()
        keys = []
        cause = "it publishes no public signing key"
        cached.own_trouble = None
        try:
            keys = await self._fetch_signing_keys(issuer)
        except ApiError as error:
            cached.own_trouble = own_trouble(error) or descriptor_trouble()
            cause = error.cause or error.message
        except _DiscoveryError as error:
            cause = str(error)
        except (msgspec.DecodeError, ValueError):
            cause = "its reply is not a discovery document or a set of keys"
        if cached.own_trouble is not None:  # This is no attempt, so stale keys are tried again at the next turn.
            log_own_trouble(cached.own_trouble, "an issuer's keys cannot be fetched just now")
            return
        cached.attempted_at = started_at
        if keys:
            cached.keys = keys
        else:
            message = "an issuer's keys cannot be fetched; the last good ones stay"
            log.warning(message, extra=fields(issuer=issuer.issuer, cause=cause))

    async def _fetch_signing_keys(self, issuer: Issuer) -> list[Jwk]:
        jwks_url = issuer.jwks_url
        if jwks_url is None:
            jwks_url = await self._discover_jwks_url(issuer)
            if urlsplit(jwks_url).netloc != urlsplit(issuer.issuer).netloc:  # The operator did not name that host.
                issuer = replace(issuer, headers={})
        document = msgspec.json.decode(await self._fetch(jwks_url, issuer), type=_JwksDocument)
        return [key for key in document.keys if _is_public_signing_key(key)]

    async def _discover_jwks_url(self, issuer: Issuer) -> str:
        body = await self._fetch(issuer.issuer.rstrip("/") + "/.well-known/openid-configuration", issuer)
        document = msgspec.json.decode(body, type=_DiscoveryDocument)
        if document.issuer != issuer.issuer:
            raise _DiscoveryError("its discovery document has another `issuer`; the two must be exactly the same")
        allowed_schemes = ["https://"]
        if issuer.issuer.startswith("http://"):
            allowed_schemes.append("http://")
        if not document.jwks_uri.startswith(tuple(allowed_schemes)):
            raise _DiscoveryError("its discovery document leads off TLS")
        return document.jwks_uri


def _is_public_signing_key(key: Jwk) -> bool:
    return key.get("kty") in _PUBLIC_KEY_TYPES and key.get("use", "sig") == "sig"
