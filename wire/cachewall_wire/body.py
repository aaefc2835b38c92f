"""Reading a JSON request body within bounds of size, time and depth."""

import asyncio
import codecs
import re
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
from starlette.types import Receive, Scope

from cachewall_wire.connection import connection_of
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


async def read_body(
    scope: Scope, receive: Receive, limit_bytes: int = MAX_BODY_BYTES, charge: Callable[[int], object] = int
) -> bytes:
    """The decoded body. The limit holds both before and after decompression. `charge` may refuse more memory."""
    headers = dict(scope["headers"])
    encoding = headers.get(b"content-encoding", b"").strip().lower()
    if encoding not in (b"", b"identity", b"gzip"):
        raise ApiError("invalid_request", "The content-encoding must be gzip or none.", status=415)
    declared = headers.get(b"content-length", b"")
    if declared.isdigit() and int(declared) > limit_bytes:
        raise _too_large(limit_bytes)
    if (body := connection_of(scope).take_body(scope)) is None:
        try:
            async with asyncio.timeout(BODY_TIMEOUT_S):
                body = await _collect(receive, limit_bytes, charge)
        except TimeoutError:
            message = f"The request body did not arrive within {BODY_TIMEOUT_S:g} seconds."
            raise ApiError("invalid_request", message, status=408, headers={"connection": "close"}) from None
    elif len(body) > limit_bytes:
        raise _too_large(limit_bytes)
    else:
        charge(len(body))
    if encoding != b"gzip":
        return body
    charge(size := min(int.from_bytes(body[-4:], "little"), limit_bytes))  # what a gzip stream says of itself
    inflate = partial(_gunzip, body, size, limit_bytes)
    return await asyncio.to_thread(inflate) if size > LARGE_BODY_BYTES else inflate()


async def parse_in_turn(body: bytes) -> dict[str, Any]:
    """`parse_object`, without keeping other requests waiting for long."""
    return await asyncio.to_thread(parse_object, body) if len(body) > LARGE_BODY_BYTES else parse_object(body)


def parse_object(body: bytes) -> dict[str, Any]:
    if len(body) > LARGE_BODY_BYTES:
        _check_size(body)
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
    if len(body) > _SHORT_BYTES or body.count(b"[") + body.count(b"{") > MAX_DEPTH:
        _check_depth(value)
    return value


async def _collect(receive: Receive, limit_bytes: int, charge: Callable[[int], object]) -> bytes:
    pieces, size = [], 0
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientGoneError
        pieces.append(piece := message.get("body", b""))
        if (size := size + len(piece)) > limit_bytes:
            raise _too_large(limit_bytes)
        charge(len(piece) + _PIECE_COST_BYTES)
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


def _check_size(body: bytes) -> None:
    """Counts the commas and brackets outside strings, a slice at a time, before anything is built from them."""
    values = containers = in_string = 0
    escape = b""
    for start in range(0, len(body), _SLICE_BYTES):
        piece = (escape + body[start : start + _SLICE_BYTES]).replace(b"\\\\", b"")
        escape = b"\\" * piece.endswith(b"\\")
        parts = piece.replace(b'\\"', b"").split(b'"')
        outside, in_string = b"".join(parts[in_string::2]), (in_string + len(parts) - 1) % 2
        values, containers = values + outside.count(b","), containers + outside.count(b"[") + outside.count(b"{")
        if values > MAX_VALUES or containers > MAX_CONTAINERS:
            limits = f"{MAX_VALUES:,} values or {MAX_CONTAINERS:,} objects and arrays"
            raise ApiError("too_large", f"The request body has more than {limits}.")


def _check_depth(value: dict[str, Any]) -> None:
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return
    raise _too_deep()


def _too_deep() -> ApiError:
    return invalid(f"The request body is nested more than {MAX_DEPTH} levels deep.")


def _too_large(limit_bytes: int) -> ApiError:
    return ApiError("too_large", f"The request body is larger than {limit_bytes} bytes.")
