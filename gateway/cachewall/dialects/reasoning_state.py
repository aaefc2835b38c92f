"""Reading the `encrypted_content` of engines that do not encrypt it.

SGLang's is a prefix and then base64 of zlib, and Ollama's is the reasoning itself. Both put that text in the prompt.
"""

import codecs
import zlib

from cachewall.dialects import long_base64
from cachewall.walls.slices import concatenate, encode, slices_of

_SGLANG_PREFIX = "sglang-reasoning-v1."
_MAX_TEXT_BYTES = 8 * 1024 * 1024


def is_packed(value: object) -> bool:
    """Return whether a value is compressed reasoning, which may unpack to a thousand times its size."""
    return isinstance(value, str) and value.startswith(_SGLANG_PREFIX)


class ReasoningState:
    """Unpacks and packs the `encrypted_content` values of one request or reply, within a bound on their total size."""

    def __init__(self, *, is_plain: bool) -> None:
        self._is_plain = is_plain
        self._remaining_bytes = _MAX_TEXT_BYTES

    def unpack(self, value: str) -> str | None:
        """Return the text in a value, or None if it is really encrypted. Raises `ValueError` with the reason."""
        if self._is_plain:
            return value
        if not is_packed(value):
            return None
        try:
            compressed = long_base64.decode(value, len(_SGLANG_PREFIX), url_safe=True)
            text = _decompress(compressed, max_bytes=self._remaining_bytes + 1)
        except (ValueError, zlib.error):
            raise ValueError("is not reasoning that the upstream gave out") from None
        if len(text) > self._remaining_bytes:
            raise ValueError(f"brings the request's packed reasoning to more than {_MAX_TEXT_BYTES} bytes")
        self._remaining_bytes -= len(text)
        return concatenate(codecs.iterdecode(slices_of(text), "utf-8", "replace"))

    def pack(self, text: str) -> str:
        """Return the value from which the engine will read `text`."""
        if self._is_plain:
            return text
        return _SGLANG_PREFIX + long_base64.encode_url_safe(zlib.compress(encode(text)))


def _decompress(compressed: bytes, max_bytes: int) -> bytes:
    """Return the start of what was compressed. The input goes in slices, since zlib copies what it leaves unread."""
    decompressor = zlib.decompressobj()
    pieces = []
    for piece in slices_of(compressed):
        pieces.append(decompressor.decompress(piece, max_length=max_bytes))
        max_bytes -= len(pieces[-1])
        if decompressor.eof or max_bytes == 0:
            break
    return b"".join(pieces)
