"""From a request's headers to a tenant. No tenant, no request."""

import time
from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from cachewall.auth.jwks import KeySets
from cachewall.auth.keys import hash_key
from cachewall.config.load import Config
from cachewall.config.policy import Policy
from cachewall_wire.errors import ApiError

_MAX_CREDENTIALS = 4
_MAX_TOKEN_CHARACTERS = 16384
_MAX_CACHED_TOKENS = 20_000
_CACHE_S = 60  # how long a token outlives the withdrawal of its key


class Caller(NamedTuple):
    policy: Policy
    subject: tuple[str, str] | None = None  # a JWT's issuer and subject


class Authenticator:
    """There is one for each configuration, so a reload forgets every token."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._by_hash = {key: Caller(policy) for policy in config.policies.values() for key in policy.api_keys}
        self._verified: OrderedDict[str, tuple[Caller, float]] = OrderedDict()

    async def authenticate(self, headers: Iterable[tuple[bytes, bytes]], key_sets: KeySets) -> Caller:
        """Some clients send a placeholder beside their key, so any one valid credential will do."""
        credentials = _credentials(headers)
        if not 0 < len(credentials) <= _MAX_CREDENTIALS:
            raise _refusal("Send one API key or token as `Authorization: Bearer`, `x-api-key` or `api-key`.")
        callers, refusal = [], None
        for given in credentials:
            digest = hash_key(given)
            if caller := self._by_hash.get(digest):
                callers.append(caller)
            elif self._config.settings.issuers and given.count(".") == 2 and len(given) <= _MAX_TOKEN_CHARACTERS:
                try:
                    callers.insert(0, await self._bearer_of(given, digest, key_sets))
                except ApiError as error:
                    refusal = error
        if not callers:
            raise refusal or _refusal("The API key is not valid.")
        if callers[1:] and any(caller.policy is not callers[0].policy for caller in callers):
            raise _refusal("The request carries the credentials of two tenants.")
        return callers[0]

    async def _bearer_of(self, token: str, digest: str, key_sets: KeySets) -> Caller:
        if (cached := self._verified.get(digest)) and time.time() < cached[1]:
            return cached[0]
        from cachewall.auth import tokens  # PyJWT takes a while to import

        try:
            identity = await tokens.verify(token, self._config.settings.issuers, key_sets)
        except tokens.TokenError as error:
            raise _refusal(str(error)) from None
        if (policy := self._config.policies.get(identity.tenant or "")) is None:
            raise ApiError("forbidden", "The token names no tenant that its issuer may use here.")
        caller = Caller(policy, identity.subject)
        self._verified[digest] = caller, min(identity.expires, time.time() + _CACHE_S)
        if len(self._verified) > _MAX_CACHED_TOKENS:
            self._verified.popitem(last=False)
        return caller


def _credentials(headers: Iterable[tuple[bytes, bytes]]) -> list[str]:
    found = []
    for name, value in headers:
        if name in (b"authorization", b"x-api-key", b"api-key"):
            if name == b"authorization":
                value = value[7:] if value[:7].lower() == b"bearer " else b""
            if value := value.strip():
                found.append(value.decode("latin-1"))
    return found


def _refusal(message: str) -> ApiError:
    return ApiError("invalid_credential", message, headers={"www-authenticate": "Bearer"})
