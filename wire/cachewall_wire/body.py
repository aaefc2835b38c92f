"""Reading a JSON request body within bounds of size, time and depth."""

import asyncio
import codecs
import re
import zlib
from typing import Any

import msgspec
from starlette.datastructures import Headers
from starlette.types import Receive

from cachewall_wire.disconnect import ClientGoneError
from cachewall_wire.errors import ApiError, invalid

MAX_BODY_BYTES = 32 * 1024 * 1024
MAX_DEPTH = 128
BODY_TIMEOUT_S = 60.0

_LONE_SURROGATE = re.compile(
    rb"\\ud[89ab][0-9a-f]{2}(?!\\ud[c-f])|(?<!\\ud[89ab][0-9a-f]{2})\\ud[c-f][0-9a-f]{2}", re.IGNORECASE
)


async def read_body(headers: Headers, receive: Receive, limit_bytes: int = MAX_BODY_BYTES) -> bytes:
    """The decoded body. The limit holds both before and after decompression."""
    encoding = headers.get("content-encoding", "").strip().lower()
    if encoding not in ("", "identity", "gzip"):
        raise ApiError("invalid_request", "The content-encoding must be gzip or none.", status=415)
    declared = headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limit_bytes:
        raise _too_large(limit_bytes)
    try:
        async with asyncio.timeout(BODY_TIMEOUT_S):
            body = await _collect(receive, limit_bytes)
    except TimeoutError:
        message = f"The request body did not arrive within {BODY_TIMEOUT_S:g} seconds."
        raise ApiError("invalid_request", message, status=408, headers={"connection": "close"}) from None
    return _gunzip(body, limit_bytes) if encoding == "gzip" else body


def parse_object(body: bytes) -> dict[str, Any]:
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
    if body.count(b"{") + body.count(b"[") > MAX_DEPTH:
        _check_depth(value)
    return value


async def _collect(receive: Receive, limit_bytes: int) -> bytes:
    body = bytearray()
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientGoneError
        body += message.get("body", b"")
        if len(body) > limit_bytes:
            raise _too_large(limit_bytes)
        if not message.get("more_body"):
            return bytes(body)


def _gunzip(data: bytes, limit_bytes: int) -> bytes:
    inflater = zlib.decompressobj(wbits=16 + zlib.MAX_WBITS)
    try:
        body = inflater.decompress(data, limit_bytes + 1)
    except zlib.error:
        raise invalid("The request body is not valid gzip.") from None
    if len(body) > limit_bytes:
        raise _too_large(limit_bytes)
    if not inflater.eof or inflater.unused_data:
        raise invalid("The request body is not one whole gzip stream.")
    return body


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
