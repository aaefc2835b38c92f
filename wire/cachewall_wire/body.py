"""Reading a JSON request body within bounds of size, time and depth."""

import asyncio
import codecs
import re
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import msgspec
from starlette.types import Receive, Scope

from cachewall_wire.disconnect import ClientGoneError
from cachewall_wire.errors import ApiError, invalid

MAX_BODY_BYTES = 32 * 1024 * 1024
MAX_DEPTH = 128
MAX_VALUES, MAX_CONTAINERS = 1_200_000, 250_000  # Parsing holds the interpreter for as long as these take.
BODY_TIMEOUT_S = 60.0
LARGE_BODY_BYTES = 480 * 1024  # It is worked on by a thread. A smaller one cannot have too many values.

_SLICE_BYTES = 64 * 1024
_PIECE_COST_BYTES = 64
_SHORT_BYTES = 4096  # up to which counting brackets is quicker than walking

_LONE_SURROGATE = re.compile(
    rb"\\ud[89ab][0-9a-f]{2}(?!\\ud[c-f])|(?<!\\ud[89ab][0-9a-f]{2})\\ud[c-f][0-9a-f]{2}", re.IGNORECASE
)


Result = TypeVar("Result")


async def off_loop_if(is_large: bool, work: Callable[[], Result]) -> Result:
    """Do `work` on a thread if its input is large, so that other requests do not wait for it."""
    if is_large:
        return await asyncio.to_thread(work)
    return work()


async def read_body(
    scope: Scope, receive: Receive, limit_bytes: int = MAX_BODY_BYTES, charge: Callable[[int], object] = int
) -> bytes:
    """Read a request's body and decompress it. The limit holds both before and after that.

    `charge` is given the size of each piece that is kept in memory, and may raise to refuse it.
    """
    headers = dict(scope["headers"])
    encoding = headers.get(b"content-encoding", b"").strip().lower()
    if encoding not in (b"", b"identity", b"gzip"):
        raise ApiError("invalid_request", "The content-encoding must be gzip or none.", status=415)
    declared = headers.get(b"content-length", b"")
    if declared.isdigit() and int(declared) > limit_bytes:
        raise _too_large(limit_bytes)
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            body = await _collect(receive, limit_bytes, charge)
    except TimeoutError:
        message = f"The request body did not arrive within {BODY_TIMEOUT_S:g} seconds."
        raise ApiError("invalid_request", message, status=408, headers={"connection": "close"}) from None
    if encoding != b"gzip":
        return body
    stated_bytes = int.from_bytes(body[-4:], "little")  # A gzip stream ends with its inflated size.
    inflated_bytes = min(stated_bytes, limit_bytes)
    charge(inflated_bytes)
    return await off_loop_if(inflated_bytes > LARGE_BODY_BYTES, partial(_gunzip, body, inflated_bytes, limit_bytes))


async def parse_body(body: bytes) -> dict[str, Any]:
    """Parse a body as `parse_object` does, on a thread if it is large."""
    return await off_loop_if(len(body) > LARGE_BODY_BYTES, partial(parse_object, body))


def parse_object(body: bytes) -> dict[str, Any]:
    """Parse a JSON object. Raises `ApiError` if the body is anything else, or has too many or too deep values."""
    if len(body) > LARGE_BODY_BYTES:
        _check_value_count(body)
    try:
        value = msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8))
    except RecursionError:
        raise _too_deep() from None
    except (msgspec.DecodeError, UnicodeError) as error:
        if _LONE_SURROGATE.search(body):
            raise invalid("The request body holds a lone surrogate escape, which is not text.") from None
        raise invalid(f"The request body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise invalid("The request body must be a JSON object.")
    if len(body) > _SHORT_BYTES or _count_containers(body) > MAX_DEPTH:
        _check_depth(value)
    return value


async def _collect(receive: Receive, limit_bytes: int, charge: Callable[[int], object]) -> bytes:
    pieces = []
    size = 0
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientGoneError
        piece = message.get("body", b"")
        size += len(piece)
        if size > limit_bytes:
            raise _too_large(limit_bytes)
        charge(len(piece) + _PIECE_COST_BYTES)
        pieces.append(piece)
        if not message.get("more_body"):
            return b"".join(pieces)


def _gunzip(data: bytes, most_bytes: int, limit_bytes: int) -> bytes:
    inflater = zlib.decompressobj(wbits=16 + zlib.MAX_WBITS)
    try:
        body = inflater.decompress(data, most_bytes + 1)
    except zlib.error:
        raise invalid("The request body is not valid gzip.") from None
    if len(body) > limit_bytes:
        raise _too_large(limit_bytes)
    if not inflater.eof or inflater.unused_data:
        raise invalid("The request body is not one whole gzip stream.")
    return body


def _check_value_count(body: bytes) -> None:
    """Refuse a body with too many values before any is built, by counting the commas and brackets outside strings.

    It goes a slice at a time, so that the interpreter is never held for long.
    """
    values = containers = 0
    in_string = False
    open_escape = b""  # a backslash that ended the last slice
    for start in range(0, len(body), _SLICE_BYTES):
        piece = open_escape + body[start : start + _SLICE_BYTES]
        piece = piece.replace(b"\\\\", b"")
        open_escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.replace(b'\\"', b"").split(b'"')  # They are inside and outside a string in turn.
        first_outside = 1 if in_string else 0
        outside = b"".join(parts[first_outside::2])
        quotes = len(parts) - 1
        if quotes % 2:
            in_string = not in_string
        values += outside.count(b",")
        containers += _count_containers(outside)
        if values > MAX_VALUES or containers > MAX_CONTAINERS:
            limits = f"{MAX_VALUES:,} values or {MAX_CONTAINERS:,} objects and arrays"
            raise ApiError("too_large", f"The request body has more than {limits}.")


def _count_containers(text: bytes) -> int:
    return text.count(b"[") + text.count(b"{")


def _check_depth(value: dict[str, Any]) -> None:
    """Raise if objects and arrays nest more than `MAX_DEPTH` deep."""
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        next_level: list[Any] = []
        for parent in level:
            children = parent.values() if type(parent) is dict else parent
            next_level += [child for child in children if type(child) is dict or type(child) is list]
        if not next_level:
            return
        level = next_level
    raise _too_deep()


def _too_deep() -> ApiError:
    return invalid(f"The request body is nested more than {MAX_DEPTH} levels deep.")


def _too_large(limit_bytes: int) -> ApiError:
    return ApiError("too_large", f"The request body is larger than {limit_bytes} bytes.")
