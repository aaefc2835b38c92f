"""Turning token bytes into text that is safe to send: whole characters, and nothing of a stop string."""

import codecs
from bisect import bisect_left
from collections.abc import Sequence


class TextStream:
    """Decodes one sequence's output as it is generated, and cuts it at the first stop string."""

    def __init__(self, stop_strings: tuple[str, ...]) -> None:
        self._stop_strings = stop_strings
        self._beginnings = [stop[:-1] for stop in stop_strings]
        self._first_characters = frozenset(stop[:1] for stop in stop_strings)
        self._partial_character = b""
        self._pending = ""
        self.stopped = False

    def push(self, data: bytes, *, last: bool, may_stop: bool = True) -> str:
        """Add a token's bytes, and return the text that is now final. A tail that may begin a stop string waits."""
        data = self._partial_character + data
        decoded, decoded_bytes = codecs.utf_8_decode(data, "replace", last)
        self._partial_character = data[decoded_bytes:]
        text = self._pending + decoded
        if self._first_characters.isdisjoint(text):  # as most text is
            return text
        stop_index = find_first(text, self._stop_strings) if may_stop else None
        if stop_index is not None:
            self.stopped = True
            return text[:stop_index]
        final_length = len(text) if last else length_before_partial_match(text, self._beginnings)
        self._pending = text[final_length:]
        return text[:final_length]


def find_first(text: str, needles: Sequence[str]) -> int | None:
    """Return the earliest index at which any of the needles occurs, or None."""
    return min((text.index(needle) for needle in needles if needle in text), default=None)


def length_before_partial_match(text: str, needles: Sequence[str]) -> int:
    """Return the length of the text without its longest tail that more text could complete to a needle."""
    ordered = sorted(needles)
    for index in range(len(text)):
        tail = text[index:]
        nearest = bisect_left(ordered, tail)  # If any needle starts with the tail, this one does.
        if nearest < len(ordered) and ordered[nearest].startswith(tail):
            return index
    return len(text)
