"""Passing each request of a batch through the walls of a live one, before any of the batch is sent."""

import re
from collections import defaultdict
from collections.abc import AsyncIterator
from functools import partial
from itertools import islice
from typing import NamedTuple

import msgspec

from cachewall.calls.outbound import RebuiltRequest, WalledCall, Walls, apply_walls
from cachewall.config.policy import Policy
from cachewall.dialects.base import Dialect
from cachewall.dialects.batch_splitting import Item, LineSplitter, RequestSplitter
from cachewall.dialects.json_values import Json
from cachewall.dialects.table import DIALECTS
from cachewall.isolation.fingerprints import digest
from cachewall.isolation.status import decide
from cachewall.proxy.door import MAX_TOKENS_HEADER, pass_door
from cachewall.proxy.files.accounts import Account, account_for, route_for_upload
from cachewall.proxy.files.request import FileRequest
from cachewall.proxy.files.results import digest_of_id
from cachewall.proxy.plan import Plan, check_has_prices, rebuild_for
from cachewall.proxy.request import ValidatedRequest, parse, validated
from cachewall.sharing.memory import MemoryFullError
from cachewall.sharing.resources import Use
from cachewall.sharing.scratch import TRANSFER_BYTES, ScratchFile
from cachewall.state.file_records import BatchContent, ModelShare
from cachewall.state.records import BATCHED
from cachewall.tenants.snapshot import ConfigSnapshot
from cachewall.upstreams.routes import Route
from cachewall.walls.canary import CANARY_PREFIX, verify
from cachewall.walls.canary_scanner import candidates_in
from cachewall.walls.canary_text import SCAN_SLICE_LENGTH
from cachewall.walls.ownership import Origin
from cachewall.walls.partition import Partition
from cachewall_wire.body import RawBody
from cachewall_wire.errors import ApiError, invalid

_DIALECTS_BY_PATH = {
    DIALECTS[name].path: DIALECTS[name]
    for name in ("chat", "responses", "completions", "embeddings", "moderations", "images")
}
_ANTHROPIC_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
_MAX_ID_CHARACTERS = 512
_NOTED_BYTES_PER_LINE = 120
_MAX_DROPPED_NAMES = 64
_MAX_CANARY_CANDIDATES = 1000
OUTPUT_TOKENS_WITHOUT_LIMIT = 4096  # that a budget must have room for


class BatchLimits(NamedTuple):
    """The most that a provider takes in one batch."""

    lines: int
    size_bytes: int


BATCH_LIMITS = {"openai": BatchLimits(50_000, 200 * 2**20), "anthropic": BatchLimits(100_000, 256 * 10**6)}


class WalledBatch(NamedTuple):
    """A batch whose lines have all passed."""

    account: Account
    content: BatchContent
    line_models: dict[str, bytes]  # for `FileIndex.open_batch`
    stored_ids: tuple[str, ...] = ()  # the upstream's own, of the files that the lines name


class BatchWalls:
    """Rebuilds one batch into a file, as its provider takes it. Raises `ApiError`, which names the line at fault."""

    def __init__(self, request: FileRequest, output: ScratchFile) -> None:
        self._request = request
        self._resources = request.client.resources
        self._output = output
        self._is_anthropic = request.api == "anthropic"
        self._limits = BATCH_LIMITS[request.api]
        self._first: WalledCall | None = None  # without its prompt
        self._origin: Origin | None = None  # of the stored objects that the lines name
        self._models: dict[str, ModelShare] = defaultdict(ModelShare)
        self._id_digests: set[bytes] = set()
        self._digests_by_model: dict[str, bytearray] = defaultdict(bytearray)
        self._dropped: dict[str, None] = {}
        self._stored_ids: set[str] = set()
        self._canary_candidates: set[bytes] = set()  # that the tenant itself has written
        self._is_exposed = False  # A line has no partition.

    async def rebuild(self, pieces: AsyncIterator[bytes], splitter: LineSplitter | RequestSplitter) -> WalledBatch:
        """Rebuild all of the batch."""
        resources = self._resources
        async for piece in pieces:
            await self._add_all(await resources.run(partial(splitter.feed, piece), is_long=True))
            self._check_size(splitter.count + 1, len(splitter.pending))
            noted_bytes = _NOTED_BYTES_PER_LINE * len(self._id_digests)
            resources.set_memory(Use.TRANSFER, TRANSFER_BYTES + noted_bytes + 2 * len(splitter.pending))
        await self._add_all(splitter.finish())
        if self._first is None:
            raise invalid("The batch has no requests.")
        if self._is_anthropic:
            await self._output.append(b"]}")
        return self._summary(self._first)

    async def _add_all(self, items: list[Item]) -> None:
        for item in items:
            self._check_size(item.number, len(item.data))
            try:
                line = await self._rebuild_line(item.data)
            except MemoryFullError:
                raise
            except ApiError as error:
                message = f"{self._place_of(item.number)}: {error.message.replace('The request body', 'It')}"
                raise ApiError(error.code, message, status=error.status, param=error.param) from None
            await self._output.append(line)
            self._resources.set_memory(Use.CALL, 0)
            if self._output.size_bytes > self._limits.size_bytes:
                reason = f"with its markers, the batch is larger than the provider's {self._limits.size_bytes} bytes"
                raise ApiError("too_large", f"{self._place_of(item.number)}: {reason}.")

    async def _rebuild_line(self, data: bytes) -> bytes:
        if len(self._id_digests) >= self._limits.lines:
            raise invalid(f"A batch has at most {self._limits.lines} requests.")
        request = self._request
        body = RawBody(data, is_gzip=False, limit_bytes=len(data))
        self._resources.set_memory(Use.BODY, 3 * len(data))
        parsed = await parse(request.client, body)
        line = parsed.body.fields
        custom_id = self._custom_id_of(line)
        dialect, fields = self._request_in(line)
        call = await self._apply_walls(validated(request.client, request.caller, dialect, parsed, fields))
        self._count_line(custom_id, call)
        await self._note_canaries(data)

        walled = msgspec.Raw(call.http.body or b"")
        if self._is_anthropic:
            opening = b'{"requests":[' if len(self._id_digests) == 1 else b","
            return opening + msgspec.json.encode({"custom_id": custom_id, "params": walled})
        url = upstream_endpoint(call.route, dialect, request.version.azure_version)
        return msgspec.json.encode({"custom_id": custom_id, "method": "POST", "url": url, "body": walled}) + b"\n"

    def _custom_id_of(self, line: Json) -> str:
        custom_id = line.get("custom_id")
        if not isinstance(custom_id, str) or not 0 < len(custom_id) <= _MAX_ID_CHARACTERS:
            raise invalid(f"`custom_id` must be a string of 1 to {_MAX_ID_CHARACTERS} characters.", "custom_id")
        if self._is_anthropic and not _ANTHROPIC_ID.fullmatch(custom_id):
            raise invalid("`custom_id` must be 1 to 64 letters, digits, `_` and `-`.", "custom_id")
        if digest_of_id(custom_id) in self._id_digests:
            raise invalid("An earlier request has the same `custom_id`.", "custom_id")
        return custom_id

    def _request_in(self, line: Json) -> tuple[Dialect, Json]:
        """Return a line's dialect and its request."""
        dialect: Dialect | None
        if self._is_anthropic:
            dialect = DIALECTS["messages"]
            key, other_keys = "params", ["custom_id"]
        else:
            dialect = dialect_at(line.get("url"))
            key, other_keys = "body", ["custom_id", "method", "url"]
        if dialect is None:
            raise invalid("`url` must be one of " + ", ".join(f"/v1{path}" for path in _DIALECTS_BY_PATH) + ".", "url")
        if str(line.get("method", "POST")).upper() != "POST":
            raise invalid("`method` must be POST.", "method")
        if not isinstance(line.get(key), dict):
            raise invalid(f"`{key}` must be an object.", key)
        self._note_dropped([name for name in line if name != key and name not in other_keys])
        return dialect, line[key]

    async def _apply_walls(self, request: ValidatedRequest) -> WalledCall:
        gateway = self._request.gateway
        route = request.route
        self._check_fits_batch(request)
        check_has_prices(request.snapshot, request.policy, route)
        rebuilt, _ = await rebuild_for(gateway, request, route)
        status = gateway.isolation.statuses.of(route, request.dialect)
        decision = decide(request.policy, route, request.dialect, status, rebuilt.form)
        is_dedicated = decision.verdict == "operator's word"  # No proof counts here, since no probe tries a batch.
        self._is_exposed |= decision.verdict == "none"
        _refuse_what_no_batch_can_have(rebuilt, may_show_hits=is_dedicated or request.policy.timing == "off")

        policy = request.policy
        walls = Walls(
            request.snapshot.keyring,
            request.partition,
            salt=decision.salt,
            marker=decision.marker,
            plant=policy.plants_canaries,
            scan=policy.canaries != "off",
            show_cache=policy.is_observed or (is_dedicated and policy.cache.signals != "hide"),
        )
        walling = partial(apply_walls, rebuilt, route, walls, force_stream=False)
        call = await self._resources.run(walling, is_long=request.is_large)
        self._note_dropped(list(rebuilt.visitor.dropped))
        # With no replica to ask, the door goes by a tokenizer or an estimate, and no prompt leaves.
        passed = await pass_door(gateway, request, Plan(call=call, replicas=[], status=status))
        if passed.max_tokens is None:
            return call
        self._request.client.reply.headers[MAX_TOKENS_HEADER] = str(passed.max_tokens)
        return passed.plan.call

    def _check_fits_batch(self, request: ValidatedRequest) -> None:
        """Check that a line's model is served as it asks, and where the lines before it go."""
        route = route_for_upload(self._request.gateway, request.policy, self._request.api, request.route.model)
        if request.dialect.name not in route.kind.dialects:
            raise invalid(f"The model {route.model} is not served on this route, and no batch is translated.", "model")
        first = self._first
        if first is None:
            return
        if request.dialect is not first.dialect:
            raise invalid("All requests of a batch must have the same `url`.", "url")
        if route.account != first.route.account:
            raise invalid("All models of a batch must be on the same upstream.", "model")
        if route.model != first.route.model and not self._is_anthropic:
            raise invalid("All requests of a batch must have the same `model`.", "model")

    def _count_line(self, custom_id: str, call: WalledCall) -> None:
        """Add a line that has passed the walls to what is known of the batch."""
        if call.origin and self._origin not in (None, call.origin):
            raise invalid("It names a file on another replica than an earlier request does.")
        self._origin = self._origin or call.origin
        self._stored_ids.update(call.given_ids)
        if self._first is None:
            without_body = msgspec.structs.replace(call.http, body=None)
            self._first = msgspec.structs.replace(call, request={}, http=without_body, media=())
        model = call.route.model
        self._id_digests.add(digest_of_id(custom_id))
        if model != self._first.route.model:
            self._digests_by_model[model] += digest_of_id(custom_id)
        share = self._models[model]
        self._models[model] = ModelShare(
            share.lines + 1,
            share.prompt_tokens + call.estimated_tokens,
            share.output_tokens + _expected_output_tokens(call),
            share.units.plus(call.dialect.units(call.request)),
        )

    async def _note_canaries(self, data: bytes) -> None:
        """Remember what may be canaries in a line. In a result they are then an echo, and no leak."""
        if len(self._canary_candidates) < _MAX_CANARY_CANDIDATES:
            finding = partial(candidates_in, data, self._request.client.snapshot.keyring)
            self._canary_candidates |= await self._resources.run(finding, is_long=len(data) > SCAN_SLICE_LENGTH)

    def _real_canaries(self) -> tuple[bytes, ...]:
        keyring = self._request.client.snapshot.keyring
        candidates = islice(self._canary_candidates, _MAX_CANARY_CANDIDATES)
        return tuple(digits for digits in candidates if verify(CANARY_PREFIX + digits.decode(), keyring))

    def _note_dropped(self, names: list[str]) -> None:
        for name in names[: _MAX_DROPPED_NAMES - len(self._dropped)]:
            self._dropped[name[:_MAX_ID_CHARACTERS]] = None

    def _check_size(self, number: int, size_bytes: int) -> None:
        limit_bytes = self._request.client.snapshot.settings.max_body_bytes
        if size_bytes > limit_bytes:
            raise ApiError("too_large", f"{self._place_of(number)} is larger than {limit_bytes} bytes.")

    def _place_of(self, number: int) -> str:
        return f"Request {number} (requests[{number - 1}])" if self._is_anthropic else f"Line {number}"

    def _summary(self, first: WalledCall) -> WalledBatch:
        request = self._request
        policy = request.policy
        request.report_dropped(self._dropped)
        request.client.log.model = first.route.model
        is_dedicated = first.route.dedicated and policy.cache.scope == "tenant"
        protection = "dedicated" if is_dedicated else BATCHED
        if self._is_exposed:
            protection = "exposed"
        content = BatchContent(
            dialect=first.dialect.name,
            models=dict(self._models),
            tenant=policy.tenant,
            partition=Partition.widest(policy).name,
            settings_digest=settings_digest(request.client.snapshot, policy, first.route),
            scan=first.walls.scan,
            show_cache=first.walls.show_cache,
            protection=protection,
            quoted_canaries=self._real_canaries(),
        )
        account = account_for(request.gateway, policy.identity, first.route, self._resources, self._origin)
        line_models = {model: bytes(digests) for model, digests in self._digests_by_model.items()}
        return WalledBatch(account, content, line_models, tuple(self._stored_ids))


def dialect_at(url: object) -> Dialect | None:
    """Return the dialect that a line's `url` or a batch's `endpoint` names, if a batch can have it."""
    if not isinstance(url, str):
        return None
    return _DIALECTS_BY_PATH.get(url.removeprefix("/v1"))


def upstream_endpoint(route: Route, dialect: Dialect, azure_version: str | None) -> str:
    """Return a dialect's path as a batch names it. Azure's older API has no `/v1`."""
    if route.upstream.kind == "azure" and (route.upstream.api_version or azure_version):
        return dialect.path
    return f"/v1{dialect.path}"


def settings_digest(snapshot: ConfigSnapshot, policy: Policy, route: Route) -> str:
    """Return a digest of all that a line's walls depend on, by which a file that has older ones is known."""
    secret_tag = snapshot.keyring.derive("batch walls/1").hex()
    return digest(
        secret_tag,
        (policy.cache, policy.canaries, policy.redact, policy.timing, policy.limits.max_prompt_tokens),
        (route.account, route.upstream_model, route.dedicated, route.context_tokens),
        (route.upstream.allow_fields, route.upstream.allow_types, route.upstream.remote_media),
    )


def _refuse_what_no_batch_can_have(rebuilt: RebuiltRequest, *, may_show_hits: bool) -> None:
    for name in ("stream", "background"):
        if rebuilt.request.get(name):
            raise invalid(f"`{name}` is not available in a batch.", name)
    logprobs_field = rebuilt.dialect.logprobs_field(rebuilt.request)
    if logprobs_field and not may_show_hits:
        raise invalid("Log probabilities can show a cache hit, so a batch cannot have them.", logprobs_field)


def _expected_output_tokens(call: WalledCall) -> int:
    if call.dialect.work != "generation":
        return 0
    return call.output_tokens or OUTPUT_TOKENS_WITHOUT_LIMIT
