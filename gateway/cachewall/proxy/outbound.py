"""Building the request that goes upstream. Nothing of the tenant's is copied unless it is declared safe."""

from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import quote

import msgspec

from cachewall.dialects.base import Dialect
from cachewall.dialects.shapes import Json, Shape, data, fields
from cachewall.dialects.walk import RequestWalk
from cachewall.upstreams.client import Call
from cachewall.upstreams.kinds import Kind
from cachewall.upstreams.routes import Route
from cachewall.walls.canary import canary_of, line_of
from cachewall.walls.keyring import Keyring
from cachewall.walls.ownership import Place, Sealer
from cachewall.walls.partition import Partition
from cachewall.walls.redaction import Redactor
from cachewall_wire.errors import invalid

_MAX_HEADER_CHARACTERS = 1024
TOKENS_PER_MEDIA = 1000


class Walls(NamedTuple):
    """What is done to one request on one route."""

    keyring: Keyring
    partition: Partition
    salt: bool
    marker: bool
    plant: bool = False
    scan: bool = False
    show_cache: bool = False
    redactor: Redactor | None = None
    hints_of: Partition | None = None  # for a probe, whose stranger must be routed as the owner is


class Outbound(msgspec.Struct):
    route: Route
    walls: Walls
    call: Call
    request: Json  # as the model will see it
    injected: list[str]  # what the tenant must not see again
    dropped: str = ""
    estimated_tokens: int = 0
    output_tokens: int = 0
    media_parts: int = 0
    media_bytes: int = 0
    refers: bool = False  # to something stored
    account_bound: bool = False
    place: Place | None = None
    created: int | None = None  # of the stored response that it asks about


def build_outbound(
    dialect: Dialect, request: Json, route: Route, walls: Walls, *, force_stream: bool = False
) -> Outbound:
    kind, upstream, keyring, partition = route.kind, route.upstream_name, walls.keyring, walls.partition
    if dialect.name not in kind.dialects:
        raise invalid(
            f"The model {route.model} is not served on this route, and the gateway does not translate.", "model"
        )
    shape, withheld = _shape(dialect, kind, route.upstream.allow_fields)
    walk = RequestWalk(
        withheld=withheld,
        remote_urls=route.remote_media,
        dedicated=route.dedicated,
        redactor=walls.redactor,
        sealer=Sealer(keyring, partition.tenant),
        account=route.account,
        hint=lambda value: (walls.hints_of or partition).hint(keyring, upstream, value),
    )
    rebuilt = shape(request, walk)
    rebuilt["model"] = route.upstream_model
    if force_stream:
        rebuilt["stream"] = True
    dialect.complete(rebuilt)
    if dialect.markable and (walls.marker or walls.plant):
        walk.injected.append(canary := canary_of(partition, keyring))
        dialect.plant(rebuilt, line_of(canary))
        if walls.marker:
            dialect.mark(rebuilt, line_of(canary))
    added = _partition_fields(dialect, rebuilt, route, walls, walk) if dialect.runs_model else {}
    body = msgspec.json.encode(rebuilt | added)
    outbound = Outbound(route, walls, Call(dialect.path, body), rebuilt, walk.injected, _header_list(walk.dropped))
    outbound.media_parts, outbound.media_bytes = walk.media_parts, walk.media_bytes
    outbound.refers, outbound.account_bound, outbound.place = walk.refers, walk.account_bound, walk.place
    if dialect.runs_model:
        text_bytes = len(body) - walk.media_bytes - len(msgspec.json.encode(added))
        outbound.estimated_tokens = text_bytes // 4 + TOKENS_PER_MEDIA * walk.media_parts
        outbound.output_tokens = min(max(0, dialect.output_tokens(rebuilt)), 2**31)
    return outbound


def _partition_fields(dialect: Dialect, rebuilt: Json, route: Route, walls: Walls, walk: RequestWalk) -> Json:
    kind, added = route.kind, dict(route.kind.forced.get(dialect.name, {}))
    if walls.salt and (field := kind.dialects[dialect.name]):
        walk.injected.append(salt := walls.partition.salt(walls.keyring, route.upstream_name))
        outer, _, inner = field.partition(".")
        added[outer] = {inner: salt} if inner else salt
    if kind.owner_field:
        walk.injected.append(owner := walls.partition.owner(walls.keyring, route.upstream_name))
        added[kind.owner_field] = owner
    if walls.marker and kind.hint_field and kind.hint_field in dialect.shapes and not rebuilt.get(kind.hint_field):
        added[kind.hint_field] = walk.hint("")
    return added


@lru_cache(maxsize=1024)
def _shape(dialect: Dialect, kind: Kind, allowed: tuple[str, ...]) -> tuple[Shape, frozenset[str]]:
    taken = kind.fields | set(allowed)
    withheld = (dialect.optional | kind.rejects) - taken
    extra = dict.fromkeys(allowed if dialect.runs_model else (), data)
    known = {name: shape for name, shape in dialect.shapes.items() if name not in withheld}
    return fields(extra | known, dialect.required), dialect.optional_inside - taken


def _header_list(names: Collection[str]) -> str:
    if not names:
        return ""
    listed = ", ".join(quote(name, safe="") for name in names)
    if len(listed) <= _MAX_HEADER_CHARACTERS:
        return listed
    return listed[:_MAX_HEADER_CHARACTERS].rpartition(" ")[0] + " ..."
