"""Finds the tenant that a request's headers name. A request without a tenant goes no further."""

import time
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import replace
from importlib import import_module

from msgspec import Struct

from cachewall.config.load import Config
from cachewall.config.policy import ApiKey, Policy
from cachewall.config.profiles import default_policy
from cachewall.config.settings import Issuer
from cachewall.config.values import expiry_time
from cachewall.tenants.claims import may_name
from cachewall.tenants.jwks import KeySets
from cachewall.tenants.keys import hash_key
from cachewall_wire.errors import ApiError

_MAX_CREDENTIALS = 4
_MAX_TOKEN_CHARACTERS = 16384
_MAX_CACHED_TOKENS = 20_000
_TOKEN_CACHE_S = 60  # how long a token outlives the withdrawal of its key
_BEARER = b"bearer "


class Caller(Struct, frozen=True):
    """An authenticated tenant and, if it sent a JWT, the user that the token is for."""

    policy: Policy
    subject: tuple[str, str] | None = None  # the JWT's issuer and subject
    key: ApiKey | None = None  # that it sent, if it sent no JWT


class _CachedToken(Struct, frozen=True):
    caller: Caller
    valid_until: float


class Authenticator:
    """Checks API keys and JWTs. There is one for each configuration, so a reload forgets every verified token."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._callers_by_key_hash = _index_keys(config.policies.values())
        self._token_cache: OrderedDict[str, _CachedToken] = OrderedDict()  # by the token's hash, oldest first
        if config.settings.issuers:  # A request must not wait for the import, nor need a descriptor for it.
            import_module("cachewall.tenants.tokens")

    async def authenticate(self, headers: Iterable[tuple[bytes, bytes]], key_sets: KeySets) -> Caller:
        """Return the caller that a request's headers name, or raise `ApiError`.

        Some clients send a placeholder beside their key, so any one valid credential will do.
        """
        credentials = _credentials_in(headers)
        if not 0 < len(credentials) <= _MAX_CREDENTIALS:
            cause = "the request has too many credentials" if credentials else "the request has no credential"
            message = "Send one API key or token as `Authorization: Bearer`, `x-api-key` or `api-key`."
            raise _unauthorized(message).because(cause)

        callers = []
        refusal = None
        for credential in credentials:
            digest = hash_key(credential)
            key_caller = self._callers_by_key_hash.get(digest)
            if key_caller is not None and _has_expired(key_caller.key):
                refusal = _unauthorized("The API key has expired.").because(
                    f"a key of {key_caller.policy.tenant} expired"
                )
            elif key_caller is not None:
                callers.append(key_caller)
            elif self._may_be_token(credential):
                try:
                    token_caller = await self._authenticate_token(credential, digest, key_sets)
                except ApiError as error:
                    refusal = error
                else:
                    callers.insert(0, token_caller)  # A token goes before a key, since it may name a user too.

        if not callers:
            raise refusal or _unauthorized("The API key is not valid.").because(self._why_unknown(credentials))
        caller = callers[0]
        for other in callers[1:]:
            if other.policy != caller.policy:
                refusal = _unauthorized("The request carries the credentials of two tenants.")
                raise refusal.because("the request has the credentials of two tenants")
        return caller

    def _may_be_token(self, credential: str) -> bool:
        if not self._config.settings.issuers:
            return False
        return credential.count(".") == 2 and len(credential) <= _MAX_TOKEN_CHARACTERS

    def _why_unknown(self, credentials: list[str]) -> str:
        """Say, for the log, why none of the credentials was taken for a key or checked as a token."""
        for credential in credentials:
            dots = credential.count(".")
            if dots == 2 and not self._config.settings.issuers:
                return "a token was refused: no `issuers` are configured"
            if dots == 2:
                return f"a token was refused: it is longer than {_MAX_TOKEN_CHARACTERS} characters"
            if dots == 4:
                return "a token was refused: it is encrypted, and only signed ones are read"
        return "the credential is not a JWT, and no policy has its hash among its `api_keys`"

    async def _authenticate_token(self, token: str, digest: str, key_sets: KeySets) -> Caller:
        cached = self._token_cache.get(digest)
        if cached is not None and time.time() < cached.valid_until:
            return cached.caller

        from cachewall.tenants import tokens  # PyJWT takes a while to import

        identity = await tokens.verify(token, self._config.settings.issuers, key_sets, self._config.policies)
        policy = self._config.policies.get(identity.tenant) or default_policy_of(
            identity.tenant, identity.issuer, self._config
        )
        if policy is None:
            raise ApiError("forbidden", "This tenant has been removed.").because(f"{identity.tenant} has been removed")
        caller = Caller(policy, identity.subject)
        valid_until = min(identity.expires, time.time() + _TOKEN_CACHE_S)
        self._token_cache[digest] = _CachedToken(caller, valid_until)
        if len(self._token_cache) > _MAX_CACHED_TOKENS:
            self._token_cache.popitem(last=False)
        return caller


def find_default_policy(config: Config, tenant: str) -> Policy | None:
    """Return the policy that a tenant without one would get from the first issuer that may name it."""
    for issuer in config.settings.issuers:
        if issuer.default_profile and may_name(issuer, tenant):
            return default_policy_of(tenant, issuer, config)
    return None


def default_policy_of(tenant: str, issuer: Issuer, config: Config) -> Policy | None:
    """Return the policy that an issuer gives to a tenant that has none, if it has a default profile.

    A managed tenant that was removed gets none.
    """
    default = default_policy(issuer, config.sources.profiles)
    if default is None or tenant in config.former_tenants:
        return None
    return replace(config.policies[default.status_name], tenant=tenant)  # That one has any corrections.


def _index_keys(policies: Iterable[Policy]) -> dict[str, Caller]:
    """Map each key's hash to its tenant. A key that two tenants have is left out."""
    callers: dict[str, Caller] = {}
    ambiguous = set()
    for policy in policies:
        for key in policy.api_keys:
            if callers.setdefault(key.hash, Caller(policy, None, key)).policy is not policy:
                ambiguous.add(key.hash)
    for key_hash in ambiguous:
        del callers[key_hash]
    return callers


def _has_expired(key: ApiKey | None) -> bool:
    return key is not None and key.expires is not None and time.time() >= expiry_time(key.expires)


def _credentials_in(headers: Iterable[tuple[bytes, bytes]]) -> list[str]:
    credentials = []
    for name, value in headers:
        if name == b"authorization" and value.lower().startswith(_BEARER):
            credential = value[len(_BEARER) :].strip()
        elif name in (b"x-api-key", b"api-key"):
            credential = value.strip()
        else:
            continue
        if credential:
            credentials.append(credential.decode("latin-1"))
    return credentials


def _unauthorized(message: str) -> ApiError:
    return ApiError("invalid_credential", message, headers={"www-authenticate": "Bearer"})
