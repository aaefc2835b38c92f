"""Reading a batch's results: each is rebuilt, scanned and counted like the reply to a live request."""

import re
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import NamedTuple

import msgspec

from cachewall.calls.errors import reworded
from cachewall.calls.outbound import WalledCall, Walls
from cachewall.calls.relay import builder_for
from cachewall.dialects.batch_splitting import CuttingLineSplitter, Item
from cachewall.dialects.decoding import decode
from cachewall.dialects.events import WholeReply
from cachewall.dialects.json_values import Json
from cachewall.dialects.lost_usage import usage_in
from cachewall.dialects.replies import ReplyBuilder
from cachewall.dialects.responses.request import StoredResponse
from cachewall.dialects.table import DIALECTS
from cachewall.dialects.upstream_errors import MAX_ERROR_BYTES, RawUpstreamError, malformed_reply, too_large
from cachewall.dialects.usage import NO_UNITS, Units, Usage
from cachewall.proxy.files.accounts import Account, pieces_of
from cachewall.sharing.memory import MemoryFullError
from cachewall.sharing.resources import Use
from cachewall.sharing.scratch import TRANSFER_BYTES, ScratchFile, Span
from cachewall.state.file_records import BatchContent
from cachewall.upstreams.http_call import HttpCall
from cachewall.upstreams.transport import MAX_REPLY_BYTES
from cachewall.walls.partition import Partition
from cachewall_wire.errors import ApiError
from cachewall_wire.large_json.encode import encode_json
from cachewall_wire.long_job import checkpoint

_ID_DIGEST_BYTES = 8
_SORTED_CHARACTERS = 64
_NOTED_BYTES_PER_LINE = 400
_COPIES_OF_LINE = 4
_MAX_EXTRA_LINES = 1000
_NONE = msgspec.Raw(b"null")
_CUSTOM_ID = re.compile(rb'"custom_id"\s*:\s*"(?:[^"\\]|\\.)*+"')
# The hints and the ids that the gateway put in a line, which it does not keep.
_ADDED_BY_GATEWAY = re.compile(rb"[0-9a-f]{64}|\b(file|batch|msgbatch|resp|assistant)[-_][\w-]{16,128}")


class _OpenAiResponse(msgspec.Struct):
    status_code: int = 200
    body: msgspec.Raw = _NONE


class _AnthropicResult(msgspec.Struct):
    type: str
    message: msgspec.Raw = _NONE
    error: msgspec.Raw = _NONE


class _Line(msgspec.Struct):
    custom_id: str | None = None
    response: _OpenAiResponse | None = None
    error: msgspec.Raw = _NONE
    result: _AnthropicResult | None = None


_LINE_DECODER = msgspec.json.Decoder(_Line)


@dataclass
class ModelUse:
    """What the results of one model have used."""

    answered: int = 0
    uncounted: int = 0  # of those, with no count of tokens
    usage: Usage = Usage()  # noqa: RUF009 (immutable)
    units: Units = NO_UNITS


class _Result(NamedTuple):
    order: tuple[int, str, bytes]
    line: bytes


class BatchResults:
    """Reads files of one batch's results, and adds up what they used. Raises `ApiError` or `StoreError`."""

    def __init__(self, account: Account, content: BatchContent, batch_id: str, created: float) -> None:
        self.use_by_model: dict[str, ModelUse] = defaultdict(ModelUse)
        self._account = account
        self._content = content
        self._batch_id = batch_id
        self._created = created
        self._snapshot = account.gateway.snapshot
        self._calls = {model: self._call_for(model) for model in content.models}
        self._model_by_digest: dict[bytes, str] = {}
        self._leaks: list[tuple[WalledCall, ReplyBuilder]] = []

    async def measure(self, call: HttpCall, upstream_id: str) -> int:
        """Read a file for what it used, and return the size that it has for its tenant."""
        return sum([len(result.line) async for result in self._read(call, upstream_id)])

    async def write_sorted(self, call: HttpCall, upstream_id: str, output: ScratchFile) -> list[Span]:
        """Write a file's rebuilt lines, and return them in the order of their ids.

        The provider's own order is that in which they finished, which would show which of them hit the cache.
        """
        places = []
        async for result in self._read(call, upstream_id):
            places.append((result.order, await output.append(result.line)))
        return await self._account.resources.run(lambda: [span for _, span in sorted(places)], is_long=True)

    async def _read(self, call: HttpCall, upstream_id: str) -> AsyncIterator[_Result]:
        resources = self._account.resources
        noted_bytes = TRANSFER_BYTES + _NOTED_BYTES_PER_LINE * self._content.lines
        resources.set_memory(Use.TRANSFER, noted_bytes)
        await self._load_line_models()
        splitter = CuttingLineSplitter(MAX_REPLY_BYTES)
        async with self._account.open(call, [upstream_id]) as response:
            async for piece in pieces_of(response):
                if splitter.count > 2 * self._content.lines + _MAX_EXTRA_LINES:
                    raise too_large("a file of results")
                resources.set_memory(Use.TRANSFER, noted_bytes + _COPIES_OF_LINE * len(splitter.pending))
                for result in await self._rebuild_all(splitter.feed(piece)):
                    yield result
        for result in await self._rebuild_all(splitter.finish()):
            yield result

    async def _load_line_models(self) -> None:
        if len(self._content.models) > 1:
            for model, digests in (await self._account.gateway.state.file_index.line_models(self._batch_id)).items():
                for start in range(0, len(digests), _ID_DIGEST_BYTES):
                    self._model_by_digest[digests[start : start + _ID_DIGEST_BYTES]] = model

    async def _rebuild_all(self, items: list[Item]) -> list[_Result]:
        if not items:
            return []
        results = await self._account.resources.run(lambda: [self._rebuild(item) for item in items], is_long=True)
        while self._leaks:
            call, builder = self._leaks.pop()
            if builder.scanner.leaked:
                replica = self._account.replica.name
                report = self._account.gateway.alarms.report_foreign_canary
                report(self._snapshot, self._batch_id, call, replica, builder.scanner.leaked)
        return results

    def _rebuild(self, item: Item) -> _Result:
        """Rebuild one line. One that cannot be passed on becomes an error of its own, and the others stay."""
        checkpoint()
        line = _decode_line(item)
        custom_id = line.custom_id or ""
        id_digest = digest_of_id(custom_id)
        call = self._calls.get(self._model_by_digest.get(id_digest, "")) or next(iter(self._calls.values()))
        request_id = blake2b(self._batch_id.encode() + id_digest, digest_size=16).hexdigest()
        builder = builder_for(call, {}, self._account.replica.name, request_id, self._created)
        shown_id = None
        try:
            shown_id = line.custom_id and builder.scanner.whole(custom_id, signed=True)
            if item.is_cut:
                self.use_by_model[call.route.model].answered += 1
                self.use_by_model[call.route.model].uncounted += 1
                raise too_large("a result")
            encoded = encode_json({"custom_id": shown_id, **self._outcome(line, call, builder)})
            builder.scanner.check(encoded)
        except MemoryFullError:
            raise
        except ApiError as error:
            encoded = encode_json({"custom_id": shown_id, **self._failure(error, call, request_id)})
        if builder.scanner.leaked:
            self._leaks.append((call, builder))
        return _Result((len(custom_id), custom_id[:_SORTED_CHARACTERS], id_digest), encoded + b"\n")

    def _outcome(self, line: _Line, call: WalledCall, builder: ReplyBuilder) -> Json:
        """Return a line's members beside its id. Raises `ApiError` if it is a failure."""
        request_id = builder.context.id
        try:
            if line.result and line.result.type == "succeeded":
                return {"result": {"type": "succeeded", "message": self._answer(line.result.message, call, builder)}}
            if line.result and line.result.type in ("canceled", "expired"):
                return {"result": {"type": line.result.type}}
            if line.result:
                raise RawUpstreamError(bytes(line.result.error))
            if line.response and 200 <= line.response.status_code < 300:
                body = self._answer(line.response.body, call, builder)
                return _openai_line(request_id, {"status_code": 200, "request_id": request_id, "body": body}, None)
            if line.response:
                raise RawUpstreamError(bytes(line.response.body), line.response.status_code)
        except RawUpstreamError as raw:
            raise _scrubbed(raw, call, builder) from None
        if bytes(line.error) == bytes(_NONE):
            raise malformed_reply()
        error = _scrubbed(RawUpstreamError(bytes(line.error), 400), call, builder)  # It never ran.
        return _openai_line(request_id, None, {"code": error.shown_code or error.code, "message": error.message})

    def _answer(self, body: msgspec.Raw, call: WalledCall, builder: ReplyBuilder) -> object:
        """Rebuild a model's reply. The provider bills for it even if it cannot be passed on."""
        try:
            reply = builder.whole(bytes(body))
        finally:
            usage = builder.usage or usage_in(call.dialect.name, bytes(body), builder.context)
            use = self.use_by_model[call.route.model]
            use.answered += 1
            if usage is None:
                use.uncounted += 1
            else:
                use.usage = use.usage.plus(usage)
            use.units = use.units.plus(builder.units or NO_UNITS)
        if not isinstance(reply, WholeReply):
            raise malformed_reply()
        return reply.body

    def _failure(self, error: ApiError, call: WalledCall, request_id: str) -> Json:
        body = call.dialect.error_body(error)
        if self._account.api == "anthropic":
            return {"result": {"type": "errored", "error": body}}
        return _openai_line(request_id, {"status_code": error.status, "request_id": request_id, "body": body}, None)

    def _call_for(self, model: str) -> WalledCall:
        """Describe the lines of one model as a call. Their requests are not kept, as those of stored responses."""
        content = self._content
        partition = Partition(self._account.identity, content.partition)
        return WalledCall(
            route=replace(self._account.route, model=model),
            dialect=StoredResponse() if content.dialect == "responses" else DIALECTS[content.dialect],
            walls=Walls(
                self._snapshot.keyring,
                partition,
                salt=False,
                marker=False,
                scan=content.scan,
                show_cache=content.show_cache,
            ),
            http=HttpCall(""),
            request={},
            injected=[],
            refers_to_stored=True,
            canary_candidates=set(content.quoted_canaries),
        )


def digest_of_id(custom_id: str) -> bytes:
    """Return what stands for a line's `custom_id` where many must be kept."""
    return blake2b(custom_id.encode(), digest_size=_ID_DIGEST_BYTES).digest()


def _decode_line(item: Item) -> _Line:
    """Decode a result. Of one that is cut it takes only the id, and of one that is broken nothing."""
    data = item.data
    if item.is_cut:
        found = _CUSTOM_ID.search(data)
        data = b"{%b}" % (found[0] if found else b"")
    try:
        return decode(_LINE_DECODER, data)
    except MemoryFullError:
        raise
    except ApiError:
        return _Line()


def _scrubbed(raw: RawUpstreamError, call: WalledCall, builder: ReplyBuilder) -> ApiError:
    body = _ADDED_BY_GATEWAY.sub(b"[hidden]", raw.body[:MAX_ERROR_BYTES])
    return reworded(RawUpstreamError(body, raw.status), call, builder.scanner)


def _openai_line(request_id: str, response: Json | None, error: Json | None) -> Json:
    return {"id": f"batch_req_{request_id}", "response": response, "error": error}
