"""The read and validate stages: from a request's bytes to a request for a model that its tenant may use."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial

from msgspec import Struct
from msgspec.structs import replace
from starlette.datastructures import QueryParams

from cachewall.config.policy import Policy
from cachewall.dialects.base import Dialect
from cachewall.dialects.json_values import Json
from cachewall.dialects.multipart import PIECE_BYTES, parse_form
from cachewall.proxy.downstream import Downstream
from cachewall.sharing.resources import Resources, Use
from cachewall.telemetry.request_log import RequestLog
from cachewall.tenants.authenticator import Caller
from cachewall.tenants.snapshot import ConfigSnapshot
from cachewall.translate.reasoning_seal import mentions_seal
from cachewall.upstreams.http_call import BETA_HEADER, HttpCall
from cachewall.upstreams.routes import Route
from cachewall.walls.partition import Partition, partition_of
from cachewall_wire.body import ParsedBody, RawBody, parse_and_measure, receive_body
from cachewall_wire.errors import invalid
from cachewall_wire.large_json.footprint import Footprint

_COPIES = 3  # of a body that are in memory once it has been parsed, rebuilt and encoded

_MANY_VALUES = 4000
SMALL_BODY_BYTES = 4096  # Even redacting it is short work.

_HEADER_VALUE = re.compile(r"[ -~]{1,4096}")
_AZURE_API_VERSION = re.compile(r"\d{4}-\d\d-\d\d(-preview)?", re.ASCII)
_FIRST_AZURE_VERSION_WITH_STREAM_OPTIONS = "2024-09-01"  # a preview
_STABLE_AZURE_VERSION_WITH_STREAM_OPTIONS = "2024-10-21"


class ApiVersion(Struct, frozen=True):
    """The few headers and query parameters of the client's that go upstream. All choose a version of the API."""

    headers: Mapping[str, str]
    azure_version: str | None = None
    beta: bool = False  # Anthropic's `?beta=true`

    def with_stream_options(self) -> "ApiVersion":
        """Return a version that takes `stream_options`, which Azure's older ones refuse."""
        if self.azure_version and self.azure_version < _FIRST_AZURE_VERSION_WITH_STREAM_OPTIONS:
            return ApiVersion(self.headers, _STABLE_AZURE_VERSION_WITH_STREAM_OPTIONS, self.beta)
        return self

    def with_betas_among(self, patterns: Sequence[str] | None) -> tuple["ApiVersion", list[str]]:
        """Return the version with only the betas that match a pattern, and the names of the others."""
        if patterns is None or BETA_HEADER not in self.headers:
            return self, []
        betas = [beta.strip() for beta in self.headers[BETA_HEADER].split(",") if beta.strip()]
        kept = [beta for beta in betas if any(fnmatchcase(beta, pattern) for pattern in patterns)]
        headers = {name: value for name, value in self.headers.items() if name != BETA_HEADER}
        if kept:
            headers[BETA_HEADER] = ",".join(kept)
        dropped = [f"{BETA_HEADER}.{beta}" for beta in betas if beta not in kept]
        return ApiVersion(headers, self.azure_version, self.beta), dropped

    def apply_to(self, http: HttpCall) -> HttpCall:
        """Return the call with this version's headers and query parameters."""
        if self.headers:
            http = http.with_headers(self.headers)
        if self.azure_version:
            http = replace(http, api_version=self.azure_version)
        if self.beta:
            http = replace(http, query=[("beta", "true")])
        return http


class ParsedRequest(Struct, frozen=True):
    """A body that has been parsed, and what that showed."""

    body: ParsedBody
    size_bytes: int
    was_slow: bool
    has_sealed_reasoning: bool


class ValidatedRequest(Struct, frozen=True, kw_only=True):
    """A request whose tenant, model and partition are known. No wall has touched it, so a fallback starts from it.

    Its fields are checked one by one when it is rebuilt for a route, since what is allowed depends on the upstream.
    """

    snapshot: ConfigSnapshot
    policy: Policy
    partition: Partition
    route: Route  # of the model that it asks for
    dialect: Dialect  # that the client speaks
    fields: Json  # as the client sent them
    version: ApiVersion
    log: RequestLog  # where the stages note what they did
    resources: Resources
    size_bytes: int = 0  # of its JSON
    memory_bytes: int = 0  # of its fields
    is_large: bool = False  # Work on it is long work.
    has_sealed_reasoning: bool = False  # It has reasoning that the gateway sealed, or text that looks like it.

    @property
    def streamed(self) -> bool:
        """Whether the client asks for a stream."""
        return self.dialect.asks_for_stream(self.fields)


async def read(client: Downstream) -> RawBody:
    """Receive the body. The room to serve one of a declared length is taken first, so that none is read in vain."""
    limit_bytes = client.snapshot.settings.max_body_bytes
    resources = client.resources
    received_bytes = 0

    def charge(size_bytes: int) -> None:
        nonlocal received_bytes
        received_bytes += size_bytes
        resources.set_memory(Use.BODY, _COPIES * max(received_bytes, client.declared_bytes or 0))

    body = await receive_body(client.scope, client.receive, limit_bytes, charge)
    client.has_read_body = True
    if body.is_gzip:
        resources.set_memory(Use.BODY, len(body.data) + _COPIES * body.size_bytes)
    return body


async def validate(client: Downstream, caller: Caller, body: RawBody) -> ValidatedRequest:
    """Parse the body, and find the request's route and partition. Raises `ApiError` if it has none."""
    parsed = await parse(client, body)
    fields = parsed.body.fields
    if "deployment" in client.path_params:  # Azure's clients name the model in the path.
        fields["model"] = client.path_params["deployment"]
    return validated(client, caller, client.dialect, parsed, fields)


async def parse(client: Downstream, body: RawBody) -> ParsedRequest:
    """Parse a body in its tenant's turn, and count its memory. Raises `ApiError`."""
    if client.dialect.takes_form:
        is_slow = max(len(body.data), body.size_bytes) > PIECE_BYTES
        parsing = partial(_parse_form, client.header("content-type"), body)
    else:
        is_slow = body.is_large()
        parsing = partial(_parse_json, body)
    parsed, has_sealed_reasoning = await client.resources.run(parsing, is_long=is_slow)
    client.resources.set_memory(Use.BODY, parsed.footprint.memory_bytes)
    return ParsedRequest(parsed, body.size_bytes, is_slow, has_sealed_reasoning)


def validated(
    client: Downstream, caller: Caller, dialect: Dialect, parsed: ParsedRequest, fields: Json
) -> ValidatedRequest:
    """Find the route and the partition of the request whose `fields` are in a parsed body. Raises `ApiError`."""
    if dialect.default_model_word and fields.get("model") is None:
        fields["model"] = _default_model(client.snapshot, caller.policy, dialect)
    model = fields.get("model")
    if not isinstance(model, str):
        raise invalid("`model` is required, and must be a string.", "model")
    route = client.snapshot.route(caller.policy, model)
    client.log.model = model
    return ValidatedRequest(
        snapshot=client.snapshot,
        policy=caller.policy,
        partition=partition_of(caller.policy, caller.subject, dialect.user(fields)),
        route=route,
        dialect=dialect,
        fields=fields,
        version=read_api_version(client),
        log=client.log,
        resources=client.resources,
        size_bytes=parsed.size_bytes,
        memory_bytes=parsed.body.footprint.memory_bytes,
        has_sealed_reasoning=parsed.has_sealed_reasoning,
        is_large=parsed.was_slow or _is_slow_to_rebuild(parsed, fields, caller.policy, dialect),
    )


def _is_slow_to_rebuild(parsed: ParsedRequest, fields: Json, policy: Policy, dialect: Dialect) -> bool:
    """Return whether rebuilding a request could take too long for the event loop, were it the worst of its size."""
    if parsed.body.footprint.values > _MANY_VALUES:
        return True
    if parsed.size_bytes > SMALL_BODY_BYTES and (policy.redact.detect or policy.redact.patterns):
        return True
    return dialect.has_compressed_text(fields)


def _parse_json(body: RawBody) -> tuple[ParsedBody, bool]:
    """Return the parsed body, and whether it may hold reasoning that the gateway sealed."""
    data = body.decompressed()
    return parse_and_measure(data), mentions_seal(data)


def _parse_form(content_type: str, body: RawBody) -> tuple[ParsedBody, bool]:
    fields = parse_form(content_type, body.decompressed())
    return ParsedBody(fields, Footprint(body.size_bytes, values=len(fields), depth=2)), False


def _default_model(snapshot: ConfigSnapshot, policy: Policy, dialect: Dialect) -> str | None:
    """Return the first of a tenant's models that is plainly meant for this route, by its dialects or its name."""
    for model in snapshot.models_of(policy):
        route = snapshot.route(policy, model)
        is_named_for_it = dialect.default_model_word in route.upstream_model.lower()
        if dialect.name in route.kind.dialects and (is_named_for_it or len(route.kind.dialects) == 1):
            return model
    return None


def read_api_version(client: Downstream) -> ApiVersion:
    """Read the version of the API that the client asks for. Raises `ApiError` if a header cannot be passed on."""
    headers = {}
    for name, default in client.dialect.headers.items():
        value = client.header(name) or default
        if not value:
            continue
        if not _HEADER_VALUE.fullmatch(value):
            raise invalid(f"The header {name} must be at most 4096 characters of ASCII.")
        headers[name] = value
    if not client.scope["query_string"]:
        return ApiVersion(headers)

    query = QueryParams(client.scope["query_string"])
    azure_version = query.get("api-version")
    if not _AZURE_API_VERSION.fullmatch(azure_version or ""):
        azure_version = None
    beta = client.dialect.name == "messages" and query.get("beta") == "true"
    return ApiVersion(headers, azure_version, beta)
