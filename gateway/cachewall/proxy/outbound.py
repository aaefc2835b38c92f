"""Building the request that goes upstream. Nothing of the tenant's is copied unless it is declared safe."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import quote

import msgspec

from cachewall.dialects.base import Dialect
from cachewall.dialects.shapes import Shape, Walk, data, fields
from cachewall.proxy.exchange import Exchange
from cachewall.upstreams.routes import Route
from cachewall_wire.errors import invalid

_MAX_HEADER_CHARACTERS = 1024


class Outbound(NamedTuple):
    route: Route
    path: str
    headers: dict[str, str]
    body: bytes
    injected: list[str]  # what the tenant must not see again
    dropped: str
    estimated_tokens: int
    output_tokens: int


def build_outbound(exchange: Exchange, route: Route) -> Outbound:
    dialect, kind, partition, keyring = exchange.dialect, route.kind, exchange.partition, exchange.rules.keyring
    if dialect.name not in kind.salt_fields:
        raise invalid(f"The model {route.model} is not served on this route.", "model")
    walk = Walk(remote_media=route.remote_media)
    request = _shape(dialect, kind.fields, route.upstream.allow_fields)(exchange.request, walk)
    request["model"] = route.upstream_model
    dialect.complete(request)

    added = {}
    if (salt_field := kind.salt_fields[dialect.name]) and exchange.caller.policy.cache.partition != "none":
        added[salt_field] = partition.salt(keyring, route.upstream_name)
    if kind.owner_field:
        added[kind.owner_field] = partition.owner(keyring, route.upstream_name)
    key = [route.api_key.value] if route.api_key else []
    headers = {"authorization": f"Bearer {key[0]}"} if key else {}
    body = msgspec.json.encode(request | added)
    tokens = (len(body) - walk.media_bytes - sum(map(len, added.values()))) // 4 + 1000 * walk.media
    output = min(max(0, dialect.output_tokens(request)), 2**31)
    return Outbound(
        route, dialect.path, headers, body, [*added.values(), *key], _header_list(walk.dropped), tokens, output
    )


@lru_cache(maxsize=1024)
def _shape(dialect: Dialect, kind_fields: frozenset[str], allowed: tuple[str, ...]) -> Shape:
    withheld = dialect.optional - kind_fields - set(allowed)
    known = {name: shape for name, shape in dialect.shapes.items() if name not in withheld}
    return fields(dict.fromkeys(allowed, data) | known, dialect.required)


def _header_list(names: Iterable[str]) -> str:
    listed = ", ".join(quote(name, safe="") for name in names)
    if len(listed) <= _MAX_HEADER_CHARACTERS:
        return listed
    return listed[:_MAX_HEADER_CHARACTERS].rpartition(" ")[0] + " ..."
