"""Base64 for values that may be many megabytes long, a slice at a time."""

import base64
import string
from collections.abc import Callable, Iterable

from cachewall.walls.slices import SLICE_LENGTH, concatenate, slices_of

_ALPHABET = (string.ascii_letters + string.digits + "+/").encode()
_SKIPPED = bytes(range(256)).translate(None, _ALPHABET + b"=")
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def decode(value: str, start: int = 0, *, url_safe: bool = False, padding: bytes = b"") -> bytes:
    """Decode `value` from `start` on, with `padding` after it, as leniently as `base64.b64decode` does.

    Raises `ValueError` if it cannot be decoded.
    """
    decoded = []
    pending = b""
    is_complete = False
    for piece in slices_of(value, start):
        characters = piece.encode("ascii")
        if url_safe:
            characters = characters.translate(_FROM_URL_SAFE)
        if pending:
            data, pending, is_complete = _decode_whole_groups(pending)
            decoded.append(data)
        if not is_complete:
            pending += characters
    if not is_complete:
        decoded.append(base64.b64decode(pending + padding))
    return b"".join(decoded)


def _decode_whole_groups(characters: bytes) -> tuple[bytes, bytes, bool]:
    """Return the bytes of each whole group of four, the characters left over, and whether padding ended the data."""
    characters = characters.translate(None, _SKIPPED)
    digits = characters.replace(b"=", b"")
    groups, left_over = divmod(len(digits), 4)
    data = base64.b64decode(characters + b"A" * (4 - left_over))
    if len(data) < 3 * (groups + 1):
        return data, b"", True
    rest = digits[4 * groups :]
    if characters.endswith(b"="):
        rest += b"="
    return data[: 3 * groups], rest, False


def join(pieces: Iterable[str]) -> str:
    """Join pieces of base64, each of which may end in padding of its own. Raises `ValueError` at anything else."""
    groups: list[list[str]] = [[]]
    length = 0
    for piece in filter(None, pieces):
        groups[-1].append(piece)
        length += len(piece)
        if piece.endswith("=") and length % 4 == 0:
            groups.append([])
    texts = [concatenate(group) for group in groups if group]
    if len(texts) <= 1:
        return "".join(texts)
    return _encode(b"".join(decode(text, padding=b"==") for text in texts), base64.b64encode)


def encode_url_safe(data: bytes) -> str:
    """Return what `base64.urlsafe_b64encode` does, as text."""
    return _encode(data, base64.urlsafe_b64encode)


def _encode(data: bytes, encode: Callable[[bytes], bytes]) -> str:
    step = 3 * SLICE_LENGTH
    pieces = (data[start : start + step] for start in range(0, len(data), step))
    return concatenate(encode(piece).decode() for piece in pieces)
