"""Building the call that goes upstream. Nothing of the tenant's is copied unless its dialect declares it safe."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache, partial
from urllib.parse import quote

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cachewall.calls.additions import NO_FIELDS, Fields, add_stream_fields
from cachewall.calls.public_part import PublicPart, split_at_prefix
from cachewall.dialects.base import Dialect
from cachewall.dialects.extensions import WHEN_ALLOWED, refused_unless_empty
from cachewall.dialects.forms import UNKNOWN_TYPE, Form
from cachewall.dialects.json_values import Json
from cachewall.dialects.marking import Marker
from cachewall.dialects.media import MediaPart
from cachewall.dialects.multipart import frame_of
from cachewall.dialects.reasoning_state import ReasoningState
from cachewall.dialects.rebuilders import Rebuilder, free_json, object_of
from cachewall.dialects.usage import BYTES_PER_TOKEN, TotalTerms
from cachewall.dialects.visitors import RequestVisitor
from cachewall.providers.kinds import Kind
from cachewall.translate.translation import Translation
from cachewall.upstreams.http_call import HttpCall
from cachewall.upstreams.routes import Route
from cachewall.walls.canary import canary_of, line_of
from cachewall.walls.canary_scanner import CanaryScanner, candidates_in
from cachewall.walls.keyring import Keyring
from cachewall.walls.ownership import Origin, Sealer
from cachewall.walls.partition import Partition
from cachewall.walls.redaction import Redactor
from cachewall.walls.scrub import Secrets
from cachewall_wire.body import LARGE_BODY_BYTES
from cachewall_wire.errors import invalid
from cachewall_wire.large_json.encode import encode_json

TOKENS_PER_MEDIA = 1000  # a guess, for each image, sound or file

_OWNER_HEADER = "x-cachewall-owner"
_PUBLIC_HINT_FIELD = "prompt_cache_key"
_MAX_OUTPUT_TOKENS = 2**31
_MAX_HEADER_CHARACTERS = 1024


class Walls(Struct, frozen=True):
    """Which walls one call gets."""

    keyring: Keyring
    partition: Partition
    salt: bool
    marker: bool
    plant: bool = False  # The prompt gets a canary. A marker is one already.
    scan: bool = False  # The reply is scanned for other partitions' canaries.
    show_cache: bool = False  # The reply has its true cache counts.
    single_use_salt: bool = False  # so that the call cannot hit
    routing_partition: Partition | None = None  # for a probe, whose stranger must be routed as the owner is
    system_only: bool = False  # for a probe that leaves the turns unmarked
    public: PublicPart | None = None  # The partition begins behind this.


class RebuiltRequest(Struct, frozen=True):
    """A request that holds only what may go upstream, before its partition is applied."""

    dialect: Dialect
    request: Json
    visitor: RequestVisitor  # with what the rebuilding came upon
    form: Form


class WalledCall(Struct, frozen=True, kw_only=True):
    """A request as it goes upstream, with every wall applied, and what is needed to read its reply."""

    route: Route
    dialect: Dialect  # that the upstream is spoken to in
    walls: Walls
    http: HttpCall
    request: Json  # as the model will see it
    injected: list[str]  # the salts, canaries and ids that the gateway added, which the tenant must never see
    partition_fields: Json = {}  # that the body has beside `request`
    additions: Fields = NO_FIELDS  # the fields that the gateway added, and that no wall needs
    dropped: str = ""  # the value of `x-cachewall-dropped`
    estimated_tokens: int = 0  # of the prompt, roughly, for the tenant's limits
    output_tokens: int = 0  # the most that it asks for, or 0 if it does not say
    media: Sequence[MediaPart] = ()
    reasoning_texts: Sequence[str] = ()  # what an engine will read out of `encrypted_content`
    unreadable_bytes: int = 0  # of `encrypted_content` that only the provider can read
    stored_objects: int = 0  # how many files and the like it names
    given_ids: Mapping[str, str] = {}  # the sealed ids of those, by the upstream's, so that the reply has the same
    has_unknown: bool = False  # It has a type that the gateway does not know, which an engine may or may not print.
    refers_to_stored: bool = False  # The body does not show the size of what it refers to.
    account_bound: bool = False  # It makes sense only on this upstream's account.
    origin: Origin | None = None  # the replica that has what it refers to
    canary_candidates: set[bytes] | None = None  # in a large body, so that no reply's scan has to read it
    stored_created_at: int | None = None  # when the stored response that it asks about was made
    translation: Translation | None = None  # of the client's request, if that did not fit the upstream as it was

    @property
    def client_dialect(self) -> Dialect:
        """The dialect that the client speaks."""
        return self.translation.client_dialect if self.translation else self.dialect

    def with_translation(self, translation: Translation | None) -> "WalledCall":
        """Return the same call, as made from a translation. In another dialect, it gets that one's default headers."""
        if translation is None:
            return self
        http = self.http
        if translation.changes_dialect:
            defaults = {name: value for name, value in self.dialect.headers.items() if value}
            http = http.with_headers(defaults)
        return replace(self, translation=translation, http=http)

    def with_http(self, http: HttpCall) -> "WalledCall":
        """Return the same call with other headers or query parameters."""
        if http is self.http:
            return self
        return replace(self, http=http)

    def connection_partition(self) -> Partition:
        """Return the partition on whose connections the call goes.

        A call about a stored response names no user, so it may be any user's, and gets a connection of its own.
        """
        if self.stored_created_at is not None:
            return Partition.single_use(self.walls.partition.tenant)
        return self.walls.partition

    def total_terms(self, *, trusts_prompt_count: bool) -> TotalTerms:
        """Return what the total count of a reply to this call may hold."""
        only_reasoning = self.route.kind.reasoning_in_total
        if trusts_prompt_count:
            return TotalTerms(only_reasoning)
        if self.media or self.refers_to_stored or not self.http.body:
            return TotalTerms(only_reasoning, most_prompt_tokens=math.inf)
        return TotalTerms(only_reasoning, most_prompt_tokens=len(self.http.body))

    def secrets(self) -> Secrets:
        """Return what the upstream's own words, in a reply or an error, must not show."""
        return Secrets(self.route.keys, self.injected)

    def new_scanner(self) -> CanaryScanner:
        """Return a canary scanner for one reply to this call."""
        walls = self.walls
        request: bytes | set[bytes] = self.http.body or b""
        if self.canary_candidates is not None:
            request = self.canary_candidates
        return CanaryScanner(walls.keyring, walls.partition, request, scan=walls.scan, history=self.refers_to_stored)


def build_call(
    dialect: Dialect,
    request: Json,
    route: Route,
    walls: Walls,
    *,
    force_stream: bool = False,
    left_out: Fields = NO_FIELDS,
) -> WalledCall:
    """Rebuild a request and apply walls that have been chosen already, as a probe's are."""
    partition = walls.routing_partition or walls.partition
    rebuilt = rebuild(dialect, request, route, walls.keyring, partition, redactor=None)
    return apply_walls(rebuilt, route, walls, force_stream=force_stream, left_out=left_out)


def rebuild(
    dialect: Dialect,
    request: Json,
    route: Route,
    keyring: Keyring,
    partition: Partition,
    redactor: Redactor | None,
    *,
    keeps_hints: bool = False,
) -> RebuiltRequest:
    """Check and redact each field of a request, and copy those that the route's kind takes. Raises `ApiError`."""
    kind = route.kind
    if dialect.name not in kind.dialects:
        message = f"The model {route.model} is not served on this route."
        raise invalid(message, "model")
    schema = _schema_for(dialect, kind, route.upstream.allow_fields)
    visitor = RequestVisitor(
        withheld=schema.withheld_inside,
        allowed_types=route.upstream.allow_types,
        remote_urls=route.remote_media,
        dedicated=route.dedicated,
        redactor=redactor,
        sealer=Sealer(keyring, partition.tenant),
        account=route.account,
        hint=None if keeps_hints else partial(partition.hint, keyring, route.upstream_name),
        reasoning=ReasoningState(is_plain=kind.plain_reasoning),
    )
    rebuilt = schema.rebuild(request, visitor)
    dialect.check(rebuilt)
    rebuilt["model"] = route.upstream_model
    for name, upstream_name in kind.renamed.items():
        value = rebuilt.pop(name, None)
        if value is not None:
            rebuilt[upstream_name] = value
    dialect.remove_cache_breakers(rebuilt, route.rendering)
    form = dialect.form(rebuilt, route.rendering, has_media=bool(visitor.media_parts))
    if visitor.has_unknown:
        form = replace(form, uncovered=UNKNOWN_TYPE)
    return RebuiltRequest(dialect, rebuilt, visitor, form)


def apply_walls(
    rebuilt: RebuiltRequest, route: Route, walls: Walls, *, force_stream: bool, left_out: Fields = NO_FIELDS
) -> WalledCall:
    """Add the canary, the marker and the salt to a rebuilt request, which is changed in place, and encode it.

    `left_out` names those of the gateway's own fields that the upstream refuses. It has no effect on a wall.
    """
    dialect = rebuilt.dialect
    request = rebuilt.request
    visitor = rebuilt.visitor
    additions = add_stream_fields(dialect, request, route.kind, force_stream=force_stream, left_out=left_out)
    has_canary = dialect.markable and (walls.marker or walls.plant)
    if walls.public:
        if walls.public.needs_marker(route) and not walls.marker:
            raise RuntimeError("a public prefix was to be used without the marker")
        line = line_of(canary_of(walls.partition, walls.keyring)) if has_canary else ""
        mark = partial(_add_canary, rebuilt, route, walls) if has_canary else lambda: None
        split_at_prefix(dialect, request, route, walls.public, line, mark)
    elif has_canary:
        _add_canary(rebuilt, route, walls)

    estimated_tokens = 0
    output_tokens = 0
    headers: dict[str, str] = {}
    partition_fields = {}
    if dialect.runs_model:
        partition_fields = _partition_fields(rebuilt, route, walls)
        hint_field = _own_hint_field(rebuilt, route, walls)
        if hint_field and hint_field not in left_out:
            partition_fields[hint_field] = _own_hint(rebuilt, route, walls)
            if not request.get(hint_field):
                additions |= {hint_field}
        body, headers = _encode(dialect, request | partition_fields)
        if route.kind.owner_field:  # so that the backend knows it before the body, and when it counts the prompt
            headers[_OWNER_HEADER] = partition_fields[route.kind.owner_field]
        estimated_tokens = _rough_tokens(rebuilt, len(body) - len(msgspec.json.encode(partition_fields)))
        output_tokens = min(max(0, dialect.output_tokens(request)), _MAX_OUTPUT_TOKENS)
    else:
        body = encode_json(request)
    canary_candidates = None
    if walls.scan and len(body) > LARGE_BODY_BYTES:
        canary_candidates = candidates_in(body, walls.keyring)
    return WalledCall(
        route=route,
        dialect=dialect,
        walls=walls,
        http=HttpCall(dialect.path, body, headers=headers),
        request=request,
        injected=visitor.injected,
        partition_fields=partition_fields,
        additions=additions,
        dropped=header_list(visitor.dropped),
        estimated_tokens=estimated_tokens,
        output_tokens=output_tokens,
        media=visitor.media_parts,
        reasoning_texts=visitor.reasoning_texts,
        unreadable_bytes=visitor.unreadable_bytes,
        stored_objects=visitor.stored_objects,
        given_ids=visitor.given_ids,
        has_unknown=visitor.has_unknown,
        refers_to_stored=visitor.refers_to_stored,
        account_bound=visitor.account_bound,
        origin=visitor.origin,
        canary_candidates=canary_candidates,
    )


def _add_canary(rebuilt: RebuiltRequest, route: Route, walls: Walls) -> None:
    """Put the partition's canary in the prompt: once, or as the marker wherever the prompt may begin."""
    canary = canary_of(walls.partition, walls.keyring)
    rebuilt.visitor.injected.append(canary)
    if walls.marker:
        rebuilt.dialect.mark(rebuilt.request, Marker(canary, route.rendering, walls.system_only))
    else:
        rebuilt.dialect.plant(rebuilt.request, line_of(canary))


def _partition_fields(rebuilt: RebuiltRequest, route: Route, walls: Walls) -> Json:
    """Return the fields that keep the upstream's cache apart: the kind's fixed ones, the salt and the owner's tag."""
    dialect = rebuilt.dialect
    visitor = rebuilt.visitor
    kind = route.kind
    added = dict(kind.forced.get(dialect.name, {}))

    salt_field = kind.dialects[dialect.name]
    if walls.salt and salt_field:
        partition = walls.partition
        if walls.single_use_salt:
            partition = Partition.single_use(partition.tenant)
        salt = partition.salt(walls.keyring, route.upstream_name)
        visitor.injected.append(salt)
        if walls.public:
            public_salt = walls.public.salt(walls.keyring, route)
            visitor.injected.append(public_salt)
            if kind.public_field:
                added[kind.public_field] = {"salt": public_salt, "characters": len(walls.public.prefix.text)}
            else:
                salt = public_salt
        outer, _, inner = salt_field.partition(".")
        added[outer] = {inner: salt} if inner else salt

    if kind.owner_field:
        owner = walls.partition.owner(walls.keyring, route.upstream_name)
        visitor.injected.append(owner)
        added[kind.owner_field] = owner
    return added


def _own_hint_field(rebuilt: RebuiltRequest, route: Route, walls: Walls) -> str | None:
    """Return the field for a routing hint that the gateway sets: a public prefix's, or one that a marked call lacks."""
    hint_field = route.kind.hint_field
    if walls.public and _PUBLIC_HINT_FIELD in route.kind.fields:
        hint_field = _PUBLIC_HINT_FIELD
    elif not walls.marker or rebuilt.request.get(hint_field or ""):
        return None
    return hint_field if hint_field in rebuilt.dialect.request_fields else None


def _own_hint(rebuilt: RebuiltRequest, route: Route, walls: Walls) -> str:
    if not walls.public:
        return rebuilt.visitor.hint("")
    hint = walls.public.hint(walls.keyring, route)
    rebuilt.visitor.injected.append(hint)
    return hint


def _encode(dialect: Dialect, fields: Json) -> tuple[bytes, dict[str, str]]:
    """Return a request's body, and the headers that say what it is unless it is JSON."""
    if not dialect.takes_form:
        return encode_json(fields), {}
    frame = frame_of(fields)
    return b"".join([frame.start, fields["file"].data, frame.end]), {"content-type": frame.content_type}


def _rough_tokens(rebuilt: RebuiltRequest, request_bytes: int) -> int:
    media = rebuilt.visitor.media_parts
    text_tokens = rebuilt.dialect.rough_tokens(rebuilt.request)
    if text_tokens is None:
        text_tokens = (request_bytes - sum(len(part.value) for part in media)) // BYTES_PER_TOKEN
    return text_tokens + TOKENS_PER_MEDIA * len(media)


class _Schema(Struct, frozen=True):
    rebuild: Rebuilder
    withheld_inside: frozenset[str]  # fields below the top level that this kind does not take


@lru_cache(maxsize=1024)
def _schema_for(dialect: Dialect, kind: Kind, allow_fields: tuple[str, ...]) -> _Schema:
    """Narrow a dialect to the fields that a kind takes, and add those that the operator allows."""
    taken = kind.fields | set(allow_fields)
    withheld = (dialect.optional | kind.rejects) - taken
    fields = {name: rebuilder for name, rebuilder in dialect.request_fields.items() if name not in withheld}
    fields |= {name: refused_unless_empty(name) for name in withheld & dialect.binding}
    for name in allow_fields:
        if name in WHEN_ALLOWED and (dialect.runs_model or name in fields):
            fields[name] = WHEN_ALLOWED[name]
        elif dialect.runs_model:
            fields.setdefault(name, free_json)
    withheld_inside = (dialect.optional_inside | kind.rejects_inside) - taken
    return _Schema(object_of(fields, dialect.required), withheld_inside)


def header_list(names: Collection[str]) -> str:
    """Write names that a tenant chose as a header's value: quoted, and cut short if there are too many."""
    if not names:
        return ""
    listed = ", ".join(quote(name, safe="") for name in names)
    if len(listed) <= _MAX_HEADER_CHARACTERS:
        return listed
    whole_names, _, _ = listed[:_MAX_HEADER_CHARACTERS].rpartition(" ")
    return whole_names + " ..."
