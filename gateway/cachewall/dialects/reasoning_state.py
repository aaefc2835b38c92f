"""Reading the `encrypted_content` of engines that do not encrypt it.

SGLang's is a prefix and then base64 of zlib, and Ollama's is the reasoning itself. Both put that text in the prompt.
"""

import base64
import zlib

_SGLANG_PREFIX = "sglang-reasoning-v1."
_MAX_TEXT_BYTES = 8 * 1024 * 1024


class ReasoningState:
    """Unpacks and packs the `encrypted_content` values of one request, within one bound on their total size."""

    def __init__(self, *, is_plain: bool) -> None:
        self._is_plain = is_plain
        self._remaining_bytes = _MAX_TEXT_BYTES

    def unpack(self, value: str) -> str | None:
        """Return the text in a value, or None if it is really encrypted. Raises `ValueError` with the reason."""
        if self._is_plain:
            return value
        if not value.startswith(_SGLANG_PREFIX):
            return None
        try:
            compressed = base64.urlsafe_b64decode(value.removeprefix(_SGLANG_PREFIX))
            text = zlib.decompressobj().decompress(compressed, max_length=self._remaining_bytes + 1)
        except (ValueError, zlib.error):
            raise ValueError("is not reasoning that the upstream gave out") from None
        if len(text) > self._remaining_bytes:
            raise ValueError(f"brings the request's packed reasoning to more than {_MAX_TEXT_BYTES} bytes")
        self._remaining_bytes -= len(text)
        return text.decode(errors="replace")

    def pack(self, text: str) -> str:
        """Return the value from which the engine will read `text`."""
        if self._is_plain:
            return text
        compressed = zlib.compress(text.encode())
        return _SGLANG_PREFIX + base64.urlsafe_b64encode(compressed).decode()
