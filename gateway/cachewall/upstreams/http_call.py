"""A request for an upstream, before and after it has an address."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from cachewall.upstreams.transport import Endpoint

BETA_HEADER = "anthropic-beta"


class HttpCall(Struct, frozen=True):
    """A request for an upstream, before it has an address or a credential."""

    path: str  # below an OpenAI-style base URL; or, with `at_root`, below the server's root
    body: bytes | None = None
    method: str = "POST"
    headers: Mapping[str, str] = {}
    query: Sequence[tuple[str, str]] = ()
    api_version: str | None = None  # Azure's, as the tenant gave it
    at_root: bool = False

    def with_headers(self, headers: Mapping[str, str]) -> "HttpCall":
        """Return the same call with these headers too, in place of any that have their names."""
        return replace(self, headers={**self.headers, **headers})


class AddressedCall(NamedTuple):
    """A request as its upstream takes it."""

    endpoint: Endpoint
    method: str
    path: str  # with its query
    headers: dict[str, str]
    body: bytes | None
