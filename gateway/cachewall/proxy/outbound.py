"""Building the request that goes upstream. Nothing of the tenant's is copied unless it is declared safe."""

from collections.abc import Collection, Sequence
from functools import lru_cache, partial
from typing import NamedTuple
from urllib.parse import quote

import msgspec

from cachewall.dialects.base import Dialect
from cachewall.dialects.forms import Form
from cachewall.dialects.marking import Marker
from cachewall.dialects.media import MediaPart
from cachewall.dialects.reasoning_state import ReasoningState
from cachewall.dialects.shapes import Json, Shape, document, fields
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
    cold: bool = False  # The salt is one that no other request has.
    hints_of: Partition | None = None  # for a probe, whose stranger must be routed as the owner is
    system_only: bool = False  # for a probe that leaves the turns unmarked


class Rebuilt(NamedTuple):
    """A request that holds only what may go upstream, before its partition is applied."""

    request: Json
    walk: RequestWalk  # with what it came upon
    form: Form


class Outbound(msgspec.Struct):
    route: Route
    walls: Walls
    call: Call
    request: Json  # as the model will see it
    injected: list[str]  # what the tenant must not see again
    dropped: str = ""
    estimated_tokens: int = 0
    output_tokens: int = 0
    media: Sequence[MediaPart] = ()
    reasoning_texts: Sequence[str] = ()
    unreadable_bytes: int = 0
    stored_objects: int = 0
    refers: bool = False  # to something stored
    account_bound: bool = False
    place: Place | None = None
    created: int | None = None  # of the stored response that it asks about
    distrusts_counts: bool = False  # The upstream's count of a prompt may leave out a hit.
    own_count: int | None = None  # of the prompt, for the tenant to see and be charged in place of the upstream's
    gathered: bool = False  # A stream's choices are passed on together at its end.


def build_outbound(
    dialect: Dialect, request: Json, route: Route, walls: Walls, *, force_stream: bool = False
) -> Outbound:
    """Both steps at once, for a caller that has chosen its walls already."""
    rebuilt = rebuild(dialect, request, route, walls.keyring, walls.hints_of or walls.partition, walls.redactor)
    return apply_walls(dialect, rebuilt, route, walls, force_stream=force_stream)


def rebuild(
    dialect: Dialect, request: Json, route: Route, keyring: Keyring, partition: Partition, redactor: Redactor | None
) -> Rebuilt:
    """Validate and redact a request, and keep of it what the route's kind takes."""
    kind = route.kind
    if dialect.name not in kind.dialects:
        raise invalid(
            f"The model {route.model} is not served on this route, and the gateway does not translate.", "model"
        )
    shape, withheld = _shape(dialect, kind, route.upstream.allow_fields)
    walk = RequestWalk(
        withheld=withheld,
        remote_urls=route.remote_media,
        dedicated=route.dedicated,
        redactor=redactor,
        sealer=Sealer(keyring, partition.tenant),
        account=route.account,
        hint=partial(partition.hint, keyring, route.upstream_name),
        reasoning=ReasoningState(is_plain=kind.plain_reasoning),
    )
    rebuilt = shape(request, walk)
    rebuilt["model"] = route.upstream_model
    for ours, theirs in kind.renamed.items():
        if (value := rebuilt.pop(ours, None)) is not None:
            rebuilt[theirs] = value
    return Rebuilt(rebuilt, walk, dialect.form(rebuilt, route.rendering, has_media=bool(walk.media_parts)))


def apply_walls(dialect: Dialect, rebuilt: Rebuilt, route: Route, walls: Walls, *, force_stream: bool) -> Outbound:
    """Add the canary, the marker and the salt, and encode the request."""
    request, walk = rebuilt.request, rebuilt.walk
    if force_stream:
        request["stream"] = True
    dialect.complete(request)
    if dialect.markable and (walls.marker or walls.plant):
        walk.injected.append(canary := canary_of(walls.partition, walls.keyring))
        if walls.marker:
            dialect.mark(request, Marker(canary, route.rendering, walls.system_only))
        else:
            dialect.plant(request, line_of(canary))
    added = _partition_fields(dialect, request, route, walls, walk) if dialect.runs_model else {}
    body = msgspec.json.encode(request | added)
    outbound = Outbound(
        route,
        walls,
        Call(dialect.path, body),
        request,
        walk.injected,
        _header_list(walk.dropped),
        media=walk.media_parts,
        reasoning_texts=walk.reasoning_texts,
        unreadable_bytes=walk.unreadable_bytes,
        stored_objects=walk.stored_objects,
        refers=walk.refers,
        account_bound=walk.account_bound,
        place=walk.place,
    )
    if dialect.runs_model:
        text_bytes = len(body) - sum(len(part.value) for part in walk.media_parts) - len(msgspec.json.encode(added))
        outbound.estimated_tokens = text_bytes // 4 + TOKENS_PER_MEDIA * len(walk.media_parts)
        outbound.output_tokens = min(max(0, dialect.output_tokens(request)), 2**31)
    return outbound


def _partition_fields(dialect: Dialect, rebuilt: Json, route: Route, walls: Walls, walk: RequestWalk) -> Json:
    kind, added = route.kind, dict(route.kind.forced.get(dialect.name, {}))
    if walls.salt and (field := kind.dialects[dialect.name]):
        salted = Partition.single_use(walls.partition.tenant) if walls.cold else walls.partition
        walk.injected.append(salt := salted.salt(walls.keyring, route.upstream_name))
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
    extra = dict.fromkeys(allowed if dialect.runs_model else (), document)
    known = {name: shape for name, shape in dialect.shapes.items() if name not in withheld}
    return fields(extra | known, dialect.required), dialect.optional_inside - taken


def _header_list(names: Collection[str]) -> str:
    if not names:
        return ""
    listed = ", ".join(quote(name, safe="") for name in names)
    if len(listed) <= _MAX_HEADER_CHARACTERS:
        return listed
    return listed[:_MAX_HEADER_CHARACTERS].rpartition(" ")[0] + " ..."
