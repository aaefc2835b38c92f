"""A request for an upstream, before and after it has an address."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cachewall.upstreams.transport import Endpoint

BETA_HEADER = "anthropic-beta"


class HttpCall(NamedTuple):
    """A request for an upstream, before it has an address or a credential."""

    path: str  # below an OpenAI-style base URL; or, with `at_root`, below the server's root
    body: bytes | None = None
    method: str = "POST"
    headers: Mapping[str, str] = {}
    query: Sequence[tuple[str, str]] = ()
    api_version: str | None = None  # Azure's, as the tenant gave it
    at_root: bool = False


class AddressedCall(NamedTuple):
    """A request as its upstream takes it."""

    endpoint: Endpoint
    method: str
    path: str  # with its query
    headers: dict[str, str]
    body: bytes | None
