"""Reading a JSON request body within bounds of size, time and depth."""

import asyncio
import codecs
import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from io import BytesIO
from typing import Any

import msgspec
from msgspec import Struct
from starlette.types import Receive, Scope

from cachewall_wire.disconnect import ClientGoneError
from cachewall_wire.errors import ApiError, invalid
from cachewall_wire.interruption import Interruptible
from cachewall_wire.large_json.decode import WHOLE_BYTES, PieceError, TooManyValuesError, ValueLimits, decode_json
from cachewall_wire.large_json.footprint import Footprint, footprint_of
from cachewall_wire.long_job import checkpoint

MAX_BODY_BYTES = 32 * 1024 * 1024
MAX_DEPTH = 128
VALUE_LIMITS = ValueLimits(values=1_200_000, containers=250_000)
BODY_TIMEOUT_S = 60.0
LARGE_BODY_BYTES = WHOLE_BYTES  # It is worked on by a thread. A smaller one cannot have too many values.

_DISCARD_TIMEOUT_S = 5.0
_NEVER_LARGE_BYTES = 16 * 1024
_MANY_CONTAINERS = 8000
_GZIP_PIECE_BYTES = 256 * 1024
_SHORT_BYTES = 4096  # up to which a body is not measured, unless it has brackets enough to nest too deep
_VALUE_BYTES = 64
_CONTAINER_BYTES = 184

_LONE_SURROGATE = re.compile(
    rb"""\\u[dD] (?: [89abAB][0-9a-fA-F]{2} (?!\\u[dD][c-fC-F])     # a first half with no second
                  | (?<!\\u[dD][89abAB]..\\u[dD]) [c-fC-F][0-9a-fA-F]{2} )  # a second with no first""",
    re.VERBOSE,
)


class RawBody(Struct, frozen=True):
    """A request's body as it arrived."""

    data: bytes
    is_gzip: bool
    limit_bytes: int

    @property
    def size_bytes(self) -> int:
        """The most that `decompressed` returns. A gzip stream ends with its size, and is held to that."""
        if not self.is_gzip:
            return len(self.data)
        return min(int.from_bytes(self.data[-4:], "little"), self.limit_bytes)

    def is_large(self) -> bool:
        """Whether decompressing or parsing it may take too long for the event loop."""
        size_bytes = max(len(self.data), self.size_bytes)
        if size_bytes <= _NEVER_LARGE_BYTES:
            return False
        if size_bytes > LARGE_BODY_BYTES or self.is_gzip:
            return True
        return _count_brackets(self.data, most=_MANY_CONTAINERS + 1) > _MANY_CONTAINERS

    def decompressed(self) -> bytes:
        """Return the body without its encoding. Raises `ApiError` if it is not valid, or too large."""
        if not self.is_gzip:
            return self.data
        return _gunzip(self.data, self.size_bytes, self.limit_bytes)


class ParsedBody(Struct, frozen=True):
    """A body's JSON object, and how large that is."""

    fields: dict[str, Any]
    footprint: Footprint


async def receive_body(scope: Scope, receive: Receive, limit_bytes: int, charge: Callable[[int], object]) -> RawBody:
    """Read a request's body as it is. `charge` is given the size of each piece, and may raise to refuse it."""
    headers = dict(scope["headers"])
    encoding = headers.get(b"content-encoding", b"").strip().lower()
    if encoding not in (b"", b"identity", b"gzip"):
        raise ApiError("invalid_request", "The content-encoding must be gzip or none.", status=415)
    declared = headers.get(b"content-length", b"").lstrip(b"0")  # `int` refuses thousands of digits.
    if declared.isdigit() and int(declared) > limit_bytes:
        raise too_large_body(limit_bytes)
    with Interruptible() as reading:
        timer = asyncio.get_running_loop().call_later(BODY_TIMEOUT_S, lambda: reading.interrupt(_too_slow()))
        try:
            data = await _collect(receive, limit_bytes, charge)
        finally:
            timer.cancel()
    return RawBody(data, encoding == b"gzip", limit_bytes)


async def discard_body(receive: Receive) -> None:
    """Read the rest of a request's body without keeping it, for a short time at most."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_DISCARD_TIMEOUT_S):
            while (await receive()).get("more_body"):
                pass


async def read_body(scope: Scope, receive: Receive, limit_bytes: int = MAX_BODY_BYTES) -> bytes:
    """Receive a request's body and decompress it, on a thread if it is large. The limit holds before and after."""
    body = await receive_body(scope, receive, limit_bytes, charge=lambda size_bytes: None)
    if body.is_gzip and body.is_large():
        return await asyncio.to_thread(body.decompressed)
    return body.decompressed()


def parse_object(body: bytes) -> dict[str, Any]:
    """Parse a JSON object. Raises `ApiError` if the body is anything else, or has too many or too deep values."""
    return parse_and_measure(body).fields


def parse_and_measure(body: bytes) -> ParsedBody:
    """Parse a body as `parse_object` does. The footprint of a short one is only estimated."""
    fields = _decode(body.removeprefix(codecs.BOM_UTF8))
    if not isinstance(fields, dict):
        raise invalid("The request body must be a JSON object.")
    if len(body) <= _SHORT_BYTES:
        containers = _count_brackets(body, most=MAX_DEPTH + 1)
        if containers <= MAX_DEPTH:
            values = body.count(b",") + 1
            memory_bytes = len(body) + _VALUE_BYTES * values + _CONTAINER_BYTES * containers
            return ParsedBody(fields, Footprint(memory_bytes, values, depth=containers))
    footprint = footprint_of(fields)
    if footprint.depth > MAX_DEPTH:
        raise _too_deep()
    return ParsedBody(fields, footprint)


def _count_brackets(data: bytes, most: int) -> int:
    """Count the opening brackets, up to `most` of each sort. `replace` skips text ten times as fast as `count` does."""
    return len(data) - len(data.replace(b"[", b"", most).replace(b"{", b"", most))


def _decode(body: bytes) -> Any:
    try:
        return decode_json(body, limits=VALUE_LIMITS)
    except RecursionError:
        raise _too_deep() from None
    except TooManyValuesError:
        limits = f"{VALUE_LIMITS.values:,} values or {VALUE_LIMITS.containers:,} objects and arrays"
        raise ApiError("too_large", f"The request body has more than {limits}.") from None
    except msgspec.DecodeError as error:
        faulty_part = error.piece if isinstance(error, PieceError) else body
        if _LONE_SURROGATE.search(faulty_part):
            raise invalid("The request body holds a lone surrogate escape, which is not text.") from None
        raise invalid(f"The request body is not valid JSON: {error}") from None
    except UnicodeError as error:
        raise invalid(f"The request body is not valid JSON: {error}") from None


async def _collect(receive: Receive, limit_bytes: int, charge: Callable[[int], object]) -> bytes:
    body = BytesIO()  # It grows in place, where joining the pieces would copy them all at once.
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientGoneError
        piece = message.get("body", b"")
        if body.tell() + len(piece) > limit_bytes:
            raise too_large_body(limit_bytes)
        charge(len(piece))
        body.write(piece)
        if not message.get("more_body"):
            return body.getvalue()


def _gunzip(data: bytes, most_bytes: int, limit_bytes: int) -> bytes:
    inflater = zlib.decompressobj(wbits=16 + zlib.MAX_WBITS)
    source = BytesIO(data)
    body = BytesIO()
    while not inflater.eof and body.tell() <= most_bytes:
        compressed = inflater.unconsumed_tail or source.read(_GZIP_PIECE_BYTES)
        try:
            piece = inflater.decompress(compressed, _GZIP_PIECE_BYTES)
        except zlib.error:
            raise invalid("The request body is not valid gzip.") from None
        if not piece and not compressed:
            break
        body.write(piece)
        checkpoint()
    if body.tell() > limit_bytes:
        raise too_large_body(limit_bytes)
    if not inflater.eof or inflater.unused_data or source.read(1):
        raise invalid("The request body is not one whole gzip stream.")
    return body.getvalue()


def _too_slow() -> ApiError:
    message = f"The request body did not arrive within {BODY_TIMEOUT_S:g} seconds."
    return ApiError("invalid_request", message, status=408, headers={"connection": "close"})


def _too_deep() -> ApiError:
    return invalid(f"The request body is nested more than {MAX_DEPTH} levels deep.")


def too_large_body(limit_bytes: int) -> ApiError:
    """Return the error for a body that is past its limit."""
    return ApiError("too_large", f"The request body is larger than {limit_bytes} bytes.")
