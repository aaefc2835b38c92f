"""The redaction wall: secrets and card numbers are kept out of prompts.

A replacement depends on nothing but the text, so every turn of a conversation gets the same.
"""

import codecs
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain

from cachewall.config.policy import Redact
from cachewall.walls.candidates import Span, compile_re2
from cachewall.walls.credentials import TEXT_SEPARATOR
from cachewall.walls.detectors import DETECTORS, Detector, may_be_sensitive, pattern_detector
from cachewall.walls.slices import SLICE_LENGTH, concatenate, encode
from cachewall_wire.long_job import checkpoint

_SHORTEST_BUILT_IN_MATCH_BYTES = 6
_MAX_SHORT_TEXT_BYTES = 512
_TEXTS_PER_BATCH = 1024

# A finding's start, its end negated, and its detector's place in the list. So of the findings that overlap, the one
# that sorts first and gives the label is the one that starts first, or else the longest.
_Finding = tuple[int, int, int]


class SensitiveTextError(Exception):
    """A text holds something that the policy refuses. The message says what kind of thing, and never the thing."""


class Redactor:
    """Applies one policy's `redact` settings."""

    def __init__(self, settings: Redact) -> None:
        self._groups = [DETECTORS[name] for name in settings.detect]
        self._any_hint = compile_re2("|".join(group.hint for group in self._groups))
        self._pattern_detectors = [pattern_detector(pattern) for pattern in settings.patterns]
        self._refuses = settings.action == "refuse"

    def apply(self, text: str) -> str:
        """Return the text with each finding replaced, or raise `SensitiveTextError` if the policy refuses instead."""
        if len(text) < _SHORTEST_BUILT_IN_MATCH_BYTES and text.isascii() and not self._pattern_detectors:
            return text
        data = encode(text)
        if self._has_hint(data):
            pieces = self._redact(data, self._built_in_detectors(data) + self._pattern_detectors)
        elif self._pattern_detectors:
            pieces = self._redact(data, self._pattern_detectors)
        else:
            return text
        if pieces is None:
            return text
        if len(data) <= _MAX_SHORT_TEXT_BYTES:
            return b"".join(pieces).decode(errors="replace")
        return concatenate(codecs.iterdecode(pieces, "utf-8", "replace"))

    def apply_all(self, texts: Sequence[str]) -> list[str]:
        """Return what `apply` would for each text. Many short texts cost about as much as one of their total length."""
        redacted: list[str] = []
        for start in range(0, len(texts), _TEXTS_PER_BATCH):
            checkpoint()
            redacted += self._apply_batch(texts[start : start + _TEXTS_PER_BATCH])
        return redacted

    def _apply_batch(self, texts: Sequence[str]) -> Iterable[str]:
        # An operator's pattern may be anchored, or match the separator, so it must see each text alone.
        if self._pattern_detectors or sum(map(len, texts)) > SLICE_LENGTH:
            return [self.apply(text) for text in texts]
        data = TEXT_SEPARATOR.join(map(str.encode, texts))
        if not self._has_hint(data):
            return texts
        try:
            pieces = self._redact(data, self._built_in_detectors(data))
        except SensitiveTextError:
            return [self.apply(text) for text in texts]  # This raises for the first text that is refused.
        if pieces is None:
            return texts
        return map(bytes.decode, b"".join(pieces).split(TEXT_SEPARATOR))

    def _has_hint(self, data: bytes) -> bool:
        """Return whether a built-in detector may find something. One search for all of them clears most texts."""
        if not self._groups:
            return False
        if len(data) <= _MAX_SHORT_TEXT_BYTES and not may_be_sensitive(data):
            return False
        return self._any_hint.search(data) is not None

    def _built_in_detectors(self, data: bytes) -> list[Detector]:
        """Return the built-in detectors that may find something."""
        detectors = []
        for group in self._groups:
            if compile_re2(group.hint).search(data):
                detectors += group.detectors
        return detectors

    def _redact(self, data: bytes, detectors: list[Detector]) -> Iterator[bytes] | None:
        """Return the redacted text in pieces, or None if nothing is found."""
        labels = []
        streams: list[Iterator[list[Span]]] = []
        for detector in detectors:
            batches = filter(None, detector.find(data))
            if first_batch := next(batches, None):
                if self._refuses:
                    raise SensitiveTextError(detector.description)
                labels.append(f"[REDACTED {detector.label}]".encode())
                streams.append(chain([first_batch], batches))
        if not streams:
            return None
        return _replace(data, _merge(streams), labels)


def _merge(streams: list[Iterator[list[Span]]]) -> Iterator[list[_Finding]]:
    """Yield the findings of all detectors in sorted batches, holding one batch of each at a time."""
    pending = {rank: next(stream) for rank, stream in enumerate(streams)}
    while pending:
        last_start = min(spans[-1][0] for spans in pending.values())
        findings = []
        for rank, spans in list(pending.items()):
            count = bisect_left(spans, (last_start + 1, 0))
            findings += [(start, -end, rank) for start, end in spans[:count]]
            if remaining := spans[count:] or next(streams[rank], []):
                pending[rank] = remaining
            else:
                del pending[rank]
        findings.sort()
        yield findings


def _replace(data: bytes, batches: Iterator[list[_Finding]], labels: list[bytes]) -> Iterator[bytes]:
    """Yield the text, with one label in place of each set of overlapping findings, in pieces of a bounded size."""
    copy_from = 0
    for findings in batches:
        pieces: list[bytes] = []
        piece_limit = copy_from + SLICE_LENGTH
        for start, negated_end, rank in findings:
            if start >= copy_from:
                if start > piece_limit:
                    yield b"".join(pieces)
                    yield from _copy(data, copy_from, start)
                    pieces = [labels[rank]]
                    piece_limit = start + SLICE_LENGTH
                else:
                    pieces.append(data[copy_from:start])
                    pieces.append(labels[rank])
                copy_from = -negated_end
            elif -negated_end > copy_from:
                copy_from = -negated_end
        yield b"".join(pieces)
    yield from _copy(data, copy_from, len(data))


def _copy(data: bytes, start: int, end: int) -> Iterator[bytes]:
    for offset in range(start, end, SLICE_LENGTH):
        yield data[offset : min(offset + SLICE_LENGTH, end)]


@lru_cache(maxsize=4096)
def redactor_for(settings: Redact) -> Redactor | None:
    """Return the shared redactor for these settings, or None if they ask for nothing."""
    if not settings.detect and not settings.patterns:
        return None
    return Redactor(settings)
