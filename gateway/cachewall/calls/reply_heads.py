"""Reading what kind of reply an upstream has sent, from its headers and the start of its body."""

import codecs
import math
import re

from cachewall.dialects.upstream_errors import MAX_ERROR_BYTES
from cachewall.sharing.resources import Resources
from cachewall.upstreams.transport import Response

_DECIMAL = re.compile(r"[0-9]{1,8}(\.[0-9]+)?")
_STREAM_STARTS = (b"data:", b"event:", b"error:", b"id:", b"retry:", b":")
_LONGEST_START_BYTES = max(map(len, _STREAM_STARTS))
_MAX_BLANK_BYTES = 16 * 1024


def is_labelled_as_stream(response: Response) -> bool:
    """Return whether the reply's content type is that of server-sent events."""
    return response.headers.get("content-type", "").lower().startswith("text/event-stream")


async def read_start(response: Response) -> bytes:
    """Read enough of the body to tell a stream from JSON, whatever its content type says."""
    start = b""
    while len(start) < _MAX_BLANK_BYTES and len(_without_blanks(start)) < _LONGEST_START_BYTES:
        chunk = await response.chunk()
        if not chunk:
            break
        start += chunk
    return start


def starts_as_stream(start: bytes) -> bool:
    """Return whether a body starts as server-sent events do."""
    return _without_blanks(start).startswith(_STREAM_STARTS)


async def read_error(response: Response, resources: Resources) -> bytes:
    """Read the start of an error's body. A validator may repeat the whole request there, images and all."""
    body = bytearray()
    while len(body) < MAX_ERROR_BYTES and (chunk := await response.chunk()):
        await resources.make_room_for_reply(len(body) + len(chunk))
        body += chunk
    return bytes(body[:MAX_ERROR_BYTES])


def retry_after(response: Response) -> str | None:
    """Return the wait that the upstream asks for, in whole seconds."""
    for header, units_per_second in (("retry-after", 1), ("retry-after-ms", 1000)):
        value = response.headers.get(header, "")
        if _DECIMAL.fullmatch(value):
            return str(math.ceil(float(value) / units_per_second))
    return None


def _without_blanks(start: bytes) -> bytes:
    return start.removeprefix(codecs.BOM_UTF8).lstrip()
