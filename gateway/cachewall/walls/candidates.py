"""Finding the matches of a built-in detector's pattern, at a bounded cost for each byte.

RE2 skips ordinary text quickly and lets other threads run, but each match costs several microseconds. Python's `re` is
slow at skipping and keeps the interpreter, but a match costs it a twentieth of that. So RE2 searches until matches come
close together, and `re` then takes the next few kilobytes. Both give the same matches.
"""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import repeat
from typing import Any, NamedTuple

import re2

from cachewall_wire.long_job import checkpoint

Span = tuple[int, int]  # the start and the end of a stretch of bytes
# Returns the candidates between two positions, as if the text ended at the second.
WindowSearch = Callable[[bytes, int, int], list[Span]]

_MAX_PATTERN_MEMORY_BYTES = 32 * 1024 * 1024

_SEARCHES_PER_ROUND = 8
_DENSE_BYTES_PER_MATCH = 256
_MIN_WINDOW_BYTES = 4096
_MAX_WINDOW_BYTES = 16384
# A match that ends this close to the end of a window may be different, or none, in the whole text.
_MARGIN_BYTES = 128
_ESCAPE_PARAMETERS = b"0123456789;:?"  # of which an escape may have any number
_LONGEST_ESCAPE_END_BYTES = 2  # after those


@lru_cache(maxsize=4096)
def compile_re2(pattern: str, *, captures: bool = False) -> Any:
    """Compile a pattern for UTF-8 bytes. Without `captures`, RE2 never needs its slower engines for a match."""
    options = re2.Options()
    options.log_errors = False
    options.max_mem = _MAX_PATTERN_MEMORY_BYTES
    options.never_capture = not captures
    return re2.compile(pattern.encode(), options)


def spans_of(matches: Iterator[re.Match[bytes]]) -> list[Span]:
    """Return the span of the first group of each match in which it took part."""
    return [span for span in map(re.Match.span, matches, repeat(1)) if span[0] >= 0]


def window_search(pattern: str) -> WindowSearch:
    """Return the search for an `re` pattern, which must never backtrack far."""
    compiled = re.compile(pattern.encode(), re.DOTALL)
    return lambda data, start, end: spans_of(compiled.finditer(data, start, end))


class Search(NamedTuple):
    """One pattern, written for each of the two engines. A candidate is its one group, or else the whole match."""

    pattern: str  # for RE2
    in_window: WindowSearch  # for `re`
    # For a pattern with so many states that a text could exhaust RE2's cache of them: how each of its matches starts.
    # Only its escapes may be of any length before the pattern is sure to match.
    opening: str = ""

    def candidates(self, data: bytes) -> Iterator[list[Span]]:
        """Yield the candidates in order, in batches of a bounded size."""
        position = 0
        window_bytes = _MIN_WINDOW_BYTES
        while position < len(data):
            checkpoint()
            round_start = position
            spans, position = self._search_singly(data, position)
            if spans:
                yield spans
            if position == len(data) or position - round_start > _SEARCHES_PER_ROUND * _DENSE_BYTES_PER_MATCH:
                continue
            spans, position = self._search_window(data, position, position + window_bytes)
            if spans:
                yield spans
            window_bytes = min(_MIN_WINDOW_BYTES + len(spans) * _DENSE_BYTES_PER_MATCH, _MAX_WINDOW_BYTES)

    def _search_singly(self, data: bytes, position: int) -> tuple[list[Span], int]:
        """Return the next few candidates, found by RE2, and the position from which to go on."""
        compiled = compile_re2(self.pattern, captures=True)
        group = compiled.groups
        spans: list[Span] = []
        for _ in range(_SEARCHES_PER_ROUND):
            if position == len(data):
                break
            if self.opening:
                opening = compile_re2(self.opening).search(data, position)
                if opening is None:
                    return spans, len(data)
                position = opening.start() + 1
                match = compiled.match(data, opening.start())
                if match is None:
                    continue
            else:
                match = compiled.search(data, position)
                if match is None:
                    return spans, len(data)
            spans.append(match.span(group))
            position = spans[-1][1]
        return spans, position

    def _search_window(self, data: bytes, start: int, end: int) -> tuple[list[Span], int]:
        """Return the candidates in a window that no later text can change, and the position from which to go on."""
        spans = self.in_window(data, start, end)
        if end >= len(data):
            return spans, len(data)
        certain_end = end - _MARGIN_BYTES
        first_doubt = certain_end
        while spans and spans[-1][1] > certain_end:
            first_doubt = min(first_doubt, spans.pop()[0])
        if not self.opening:
            del spans[-1:]  # An address or a password may go on, however far from the end it seemed to stop.
        position = spans[-1][1] if spans else start
        if self.opening:
            # RE2 would stop again at each opening that came to nothing. Skip them, but not the start of an escape.
            before_doubt = data[position : max(position, first_doubt - _LONGEST_ESCAPE_END_BYTES)]
            position += max(0, len(before_doubt.rstrip(_ESCAPE_PARAMETERS)) - _MARGIN_BYTES)
        return spans, position
