"""Encoding JSON, in pieces where it is large."""

from collections.abc import Callable, Iterable
from io import BytesIO
from itertools import islice
from typing import Any

import msgspec

from cachewall_wire.large_json.footprint import footprint_of
from cachewall_wire.long_job import checkpoint, in_long_job, note_piece

_PIECE_MEMORY_BYTES = 96 * 1024  # Integers of 4,000 digits are the slowest, and this many take some 20 ms.
_PIECE_CHARACTERS = 128 * 1024
_MOST_ITEMS = 2048  # of one piece


def encode_json(value: object) -> bytes:
    """Encode a value. A long job does so in pieces, since its values may be large."""
    if not in_long_job():
        return msgspec.json.encode(value)
    output = BytesIO()
    _write(value, output)
    return output.getvalue()


def _write(value: Any, output: BytesIO) -> None:
    if _is_small(value):
        output.write(msgspec.json.encode(value))
    elif isinstance(value, str):
        _write_string(value, output)
    elif isinstance(value, list | tuple):
        output.write(b"[")
        _write_items(value, list, _write, output)
        output.write(b"]")
    else:
        members = value if isinstance(value, dict) else _members_of(value)
        output.write(b"{")
        _write_items(members.items(), dict, _write_member, output)
        output.write(b"}")


def _write_string(text: str, output: BytesIO) -> None:
    output.write(b'"')
    for start in range(0, len(text), _PIECE_CHARACTERS):
        output.write(msgspec.json.encode(text[start : start + _PIECE_CHARACTERS])[1:-1])
        checkpoint()
    output.write(b'"')


def _write_member(member: tuple[str, Any], output: BytesIO) -> None:
    key, value = member
    _write(key, output)
    output.write(b":")
    _write(value, output)


def _write_items(
    items: Iterable[Any], container: type, write_large: Callable[[Any, BytesIO], None], output: BytesIO
) -> None:
    """Write what is between a container's brackets, as many items at once as make a small piece."""
    remaining = iter(items)
    waiting: list[Any] = []
    count = 1  # It doubles while pieces are well within the bound, and halves when one is past it.
    separator = b""
    while True:
        waiting += islice(remaining, max(0, count - len(waiting)))
        if not waiting:
            return
        piece = container(waiting[:count])
        piece_bytes = footprint_of(piece, _PIECE_MEMORY_BYTES).memory_bytes
        is_small = piece_bytes <= _PIECE_MEMORY_BYTES
        if not is_small and count > 1:
            count //= 2
            continue

        output.write(separator)
        separator = b","
        if is_small:
            output.write(msgspec.json.encode(piece)[1:-1])
            note_piece(piece)
        else:
            write_large(waiting[0], output)
        del waiting[:count]
        if piece_bytes < _PIECE_MEMORY_BYTES / 3:
            count = min(2 * count, _MOST_ITEMS)


def _members_of(struct: msgspec.Struct) -> dict[str, Any]:
    """Return the fields that msgspec would write for a struct."""
    omits_defaults = struct.__struct_config__.omit_defaults
    members = {}
    for field in msgspec.structs.fields(struct):
        value = getattr(struct, field.name)
        if not omits_defaults or value is not field.default:
            members[field.encode_name] = value
    return members


def _is_small(value: object) -> bool:
    return footprint_of(value, _PIECE_MEMORY_BYTES).memory_bytes <= _PIECE_MEMORY_BYTES
