"""Finding the generated texts in a delta, and scanning each as the next piece of the text that it continues."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from cachewall.dialects.json_values import Json, UnknownObject, strings_in, without
from cachewall.walls.canary_scanner import CanaryScanner
from cachewall.walls.slices import concatenate
from cachewall_wire.long_job import checkpoint

# The keys that hold the text of a block or a part, and of these the ones that may hold a list of parts instead.
TEXT_KEYS = ("text", "thinking", "summary", "refusal")
_STREAMED_PART_TYPES = ("text", "thinking", "reasoning", "summary_text", "refusal")
_LABEL_KEYS = ("type", "index", "format")

Wrap = Callable[[Any], Json]  # Makes a delta that carries a value to one place.


class Piece(NamedTuple):
    """The next piece of one text. It is `holder[key]`, which may be absent."""

    channel: tuple[Hashable, ...]  # the scanner's; it starts with the choice's index
    holder: Json
    key: str
    wrap: Wrap  # for any of the text that has to follow in a chunk of its own
    is_signed: bool = False  # A signature may cover the text, so nothing is removed from it.

    @property
    def text(self) -> str:
        """The piece's text, which may be empty."""
        text = self.holder.get(self.key)
        return text if isinstance(text, str) else ""


# The pieces in one field of a delta, in order. None stands for anything else, which no held text may be moved past.
Run = list[Piece | None]


def field_wrap(name: str) -> Wrap:
    """Return what wraps a value as one field of a delta."""
    return lambda value: {name: value}


def in_object(outer: Wrap, labels: Json, key: str) -> Wrap:
    """Return what wraps a value in an object with these labels, and then that object with `outer`."""
    return lambda value: outer(labels | {key: value})


def in_list(outer: Wrap) -> Wrap:
    """Return what wraps a value in a list of its own, and then that list with `outer`."""
    return lambda value: outer([value])


def is_streamed_part(part: Json) -> bool:
    """Return whether a part is of a type whose text may come in pieces."""
    return not isinstance(part, UnknownObject) and (part.get("type") or "text") in _STREAMED_PART_TYPES


def pieces_of_parts(parts: list[Json], channel: tuple[Hashable, ...], wrap: Wrap) -> Iterator[Piece | None]:
    """Yield the pieces in a list of content parts. A text part continues the text on `channel` itself."""
    for part in parts:
        checkpoint()
        part_type = part.get("type") or "text"
        if not is_streamed_part(part):
            yield None
            continue
        part_channel = channel if part_type == "text" else (*channel, part_type)
        is_signed = part_type == "summary_text" or bool(part.get("signature"))
        for key in TEXT_KEYS:
            key_wrap = in_object(in_list(wrap), {"type": part_type}, key)
            if isinstance(part.get(key), list):
                yield from pieces_of_parts(part[key], part_channel, key_wrap)
            elif part.get(key):
                yield Piece(part_channel, part, key, key_wrap, is_signed)
        if part.get("signature") or part.get("annotations"):
            yield None


def pieces_of_blocks(blocks: list[Json], choice_index: int, section: str) -> Iterator[Piece | None]:
    """Yield the pieces in a list of blocks of reasoning, which their `index` tells apart."""
    for block in blocks:
        checkpoint()
        labels = {key: block[key] for key in _LABEL_KEYS if key in block}
        for key in TEXT_KEYS:
            if block.get(key):
                channel = (choice_index, section, block.get("index"), key)
                yield Piece(channel, block, key, in_object(in_list(field_wrap(section)), labels, key), is_signed=True)
        if block.get("signature") or block.get("data") or block.get("tool_name"):
            yield None


def scan_run(run: Run, scanner: CanaryScanner) -> None:
    """Scan the pieces in place. Only the end of the last may be held back, so that all stays in its order."""
    for position, piece in enumerate(run):
        checkpoint()
        if piece is None:
            continue
        text = piece.text
        if text:
            piece.holder[piece.key] = text = scanner.feed(piece.channel, text, signed=piece.is_signed)
        if scanner.holding and position + 1 < len(run):
            following = run[position + 1]
            is_interrupted = following is None or following.channel != piece.channel
            if is_interrupted and (released := with_held_text(text, piece.channel, scanner)):
                piece.holder[piece.key] = released


def with_held_text(text: str, channel: Hashable, scanner: CanaryScanner) -> str:
    """Return scanned text together with what the scanner holds back of its channel."""
    for _, held_text in scanner.flush(lambda held_channel: held_channel == channel):
        return concatenate([text, held_text])
    return text


def watch_entries(entries: list[Any], channel: tuple[Hashable, ...], scanner: CanaryScanner) -> None:
    """Look for a canary that runs from a field of one entry into the same field of the next, in any chunk."""
    for entry in entries:
        if not isinstance(entry, dict):
            continue
        for key, value in without(entry, *_LABEL_KEYS).items():
            checkpoint()
            for text in strings_in(value):
                scanner.watch((*channel, hash(key)), text)
