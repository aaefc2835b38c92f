"""Calls as Bedrock takes them, and its replies turned back into the dialect's own form."""

import asyncio
import base64
import re
import struct
from functools import cached_property
from urllib.parse import quote

import msgspec
from botocore.eventstream import EventStreamBuffer, EventStreamMessage, ParserError
from msgspec.structs import replace

from cachewall.dialects.decoding import decode
from cachewall.dialects.error_bodies import error_text
from cachewall.dialects.error_statuses import status_by_name
from cachewall.dialects.upstream_errors import malformed_reply
from cachewall.upstreams.clouds.claude import COUNT_PATH, MESSAGES_PATH, Members, is_true, members_of, take_version
from cachewall.upstreams.http_call import BETA_HEADER, AddressedCall
from cachewall.upstreams.transport import DecodedResponse, Endpoint, Response
from cachewall_wire.reply import event

_FIRST_VERSION = "bedrock-2023-05-31"
_FRAMES = "application/vnd.amazon.eventstream"
_API_IN_URL = re.compile(r"(/openai|/anthropic)?(/v1)?$")
_LEAST_COUNTED_OUTPUT_TOKENS = 1024
_MAX_COUNT_BYTES = 65536
_FRAMES_AT_ONCE_BYTES = 8 * 1024  # botocore copies what is left of its buffer after each frame.

# The errors whose own status would put the fault in the wrong place, each with the one that stands for it.
_STATUS_BY_ERROR = {
    "servicequotaexceededexception": 429,
    "modelnotreadyexception": 503,
    "modeltimeoutexception": 504,
    "modelerrorexception": 502,
    "modelstreamerrorexception": 502,
}


class _Chunk(msgspec.Struct):
    data: bytes = msgspec.field(name="bytes")  # from base64


class _Count(msgspec.Struct, rename="camel"):
    input_tokens: int


class _Thinking(msgspec.Struct):
    budget_tokens: object = None


_CHUNK_DECODER = msgspec.json.Decoder(_Chunk)
_COUNT_DECODER = msgspec.json.Decoder(_Count)


def is_mantle(endpoint: Endpoint) -> bool:
    """Return whether an endpoint is the one that takes each dialect in its own form."""
    return "bedrock-mantle" in (endpoint.host or endpoint.url)


def reshape(call: AddressedCall, model: str) -> AddressedCall:
    """Turn a call in a dialect's own form into Bedrock's."""
    root_url = _API_IN_URL.sub("", call.endpoint.url, count=1)
    call = call._replace(endpoint=replace(call.endpoint, url=root_url))
    path, separator, query = call.path.partition("?")
    if path not in (MESSAGES_PATH, COUNT_PATH):
        query = query.replace("+", "%20")  # A signature covers a space only in this form.
        return call._replace(path=f"/openai/v1{path}{separator}{query}")
    if is_mantle(call.endpoint):
        return call._replace(path=f"/anthropic/v1{path}")

    members = members_of(call)
    headers = dict(call.headers)
    del members["model"]
    members["anthropic_version"] = take_version(headers, _FIRST_VERSION)
    if betas := headers.pop(BETA_HEADER, ""):
        members["anthropic_beta"] = [beta.strip() for beta in betas.split(",")]
    action = "invoke-with-response-stream" if is_true(members.pop("stream", None)) else "invoke"
    if path == COUNT_PATH:
        action = "count-tokens"
        members = _as_count(members)
    path = f"/model/{quote(model, safe='')}/{action}"
    return AddressedCall(call.endpoint, call.method, path, headers, msgspec.json.encode(members))


def read(response: Response, call: AddressedCall) -> Response:
    """Return a reply as the dialect's own provider would have sent it."""
    if response.status != 200:
        name, _, _ = response.headers.get("x-amzn-errortype", "").partition(":")
        usual_status = 502 if response.status == 424 else response.status
        response.status = _STATUS_BY_ERROR.get(name.lower(), usual_status)
        return response
    if response.headers.get("content-type", "").startswith(_FRAMES):
        return _EventsFromFrames(response)
    if call.path.endswith("/count-tokens"):
        return _RenamedCount(response)
    return response


def _as_count(members: Members) -> Members:
    """Wrap a request for the counting route, which wants a limit on the output above any budget for thinking."""
    output_tokens = _LEAST_COUNTED_OUTPUT_TOKENS
    thinking = members.get("thinking")
    if isinstance(thinking, msgspec.Raw) and bytes(thinking).startswith(b"{"):
        budget_tokens = msgspec.json.decode(thinking, type=_Thinking).budget_tokens
        if isinstance(budget_tokens, int):
            output_tokens = max(output_tokens, budget_tokens + 1)
    body = msgspec.json.encode({"max_tokens": output_tokens, **members})
    return {"input": {"invokeModel": {"body": base64.b64encode(body).decode()}}}


class _RenamedCount(DecodedResponse):
    """A count of tokens, under the name that Anthropic gives it."""

    _was_read = False

    async def _decode_more(self) -> bytes:
        if self._was_read:
            return b""
        count = decode(_COUNT_DECODER, await self._encoded.body(_MAX_COUNT_BYTES))
        self._was_read = True
        return msgspec.json.encode({"input_tokens": count.input_tokens})


class _EventsFromFrames(DecodedResponse):
    """AWS's event stream as server-sent events. botocore checks each frame's size and checksums."""

    def __init__(self, encoded: Response) -> None:
        super().__init__(encoded)
        self._frames = EventStreamBuffer()
        self._unparsed = memoryview(b"")
        self._bytes_since_frame = 0
        self._is_damaged = False

    @cached_property
    def headers(self) -> dict[str, str]:
        return {**self._encoded.headers, "content-type": "text/event-stream"}

    async def _decode_more(self) -> bytes:
        while not self._is_damaged:
            if self._unparsed:
                await asyncio.sleep(0)
            else:
                self._unparsed = memoryview(await self._encoded.chunk())
                if not self._unparsed:
                    return b""
            if events := self._parse_some():
                return events
        raise malformed_reply().because("a frame of its stream is damaged")

    def _parse_some(self) -> bytes:
        """Return the events that the next bytes complete. Those ahead of a damaged frame are still given."""
        piece_bytes = max(_FRAMES_AT_ONCE_BYTES, self._bytes_since_frame)  # It grows inside a large frame.
        piece = self._unparsed[:piece_bytes]
        self._unparsed = self._unparsed[len(piece) :]
        self._bytes_since_frame += len(piece)
        self._frames.add_data(bytes(piece))
        events = []
        try:
            for frame in self._frames:
                self._bytes_since_frame = 0
                events.append(_as_event(frame))
        except (ParserError, struct.error, msgspec.DecodeError, KeyError, UnicodeError):
            self._is_damaged = True
        return b"".join(events)


def _as_event(frame: EventStreamMessage) -> bytes:
    """Return a frame as a server-sent event, or nothing if it is neither a chunk nor an error."""
    headers = frame.headers
    if headers.get(":message-type", "event") != "event":
        name = str(headers.get(":exception-type") or headers.get(":error-code"))
        message = error_text(frame.payload).message or str(headers.get(":error-message", ""))
        status = _STATUS_BY_ERROR.get(name.lower()) or status_by_name([name]) or 502
        return b"event: error\n" + event({"type": "error", "error": {"message": message, "status_code": status}})
    if headers.get(":event-type") != "chunk":
        return b""
    data = _CHUNK_DECODER.decode(frame.payload).data
    return b"data: %b\n\n" % b" ".join(data.splitlines())
