"""From a request's headers to a tenant. No tenant, no request."""

from typing import NamedTuple

from starlette.datastructures import Headers

from cachewall.auth.keys import hash_key
from cachewall.config.load import Config
from cachewall.config.policy import Policy
from cachewall_wire.errors import ApiError


class Caller(NamedTuple):
    policy: Policy


class Authenticator:
    def __init__(self, config: Config) -> None:
        self._by_hash = {key: Caller(policy) for policy in config.policies.values() for key in policy.api_keys}

    def authenticate(self, headers: Headers) -> Caller:
        """Some clients send a placeholder beside their key, so any one valid credential will do."""
        credentials = _credentials(headers)
        if not credentials:
            raise _refusal("Send an API key as `Authorization: Bearer`, `x-api-key` or `api-key`.")
        callers = [caller for given in credentials if (caller := self._by_hash.get(hash_key(given)))]
        if not callers:
            raise _refusal("The API key is not valid.")
        if any(caller.policy is not callers[0].policy for caller in callers):
            raise _refusal("The request carries the credentials of two tenants.")
        return callers[0]


def _credentials(headers: Headers) -> list[str]:
    found = []
    for name, value in headers.raw:
        if name in (b"x-api-key", b"api-key"):
            found.append(value)
        elif name == b"authorization" and value[:7].lower() == b"bearer ":
            found.append(value[7:])
    return [value.strip().decode("latin-1") for value in found if value.strip()]


def _refusal(message: str) -> ApiError:
    return ApiError("invalid_credential", message, headers={"www-authenticate": "Bearer"})
