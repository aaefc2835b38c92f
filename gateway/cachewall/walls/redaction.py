"""The redaction wall: secrets and card numbers are kept out of prompts.

A replacement depends on nothing but the text, so every turn of a conversation gets the same. RE2 keeps it linear.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import re2

from cachewall.config.policy import Redact
from cachewall.walls.detectors import DETECTORS, Detector, Span

_SHORTEST_BUILT_IN_MATCH_BYTES = 6
_MAX_PATTERN_MEMORY_BYTES = 32 * 1024 * 1024


class SensitiveTextError(Exception):
    """A text holds something that the policy refuses. The message says what kind of thing, and never the thing."""


class _Finding(NamedTuple):
    span: Span
    label: str


class Redactor:
    """Applies one policy's `redact` settings."""

    def __init__(self, settings: Redact) -> None:
        detectors: list[Detector] = []
        for name in settings.detect:
            detectors += DETECTORS[name]
        for pattern in settings.patterns:
            detectors.append(Detector("pattern", "a match of a configured pattern", pattern, group=0))
        self._detectors = [(detector, _compile(detector.pattern)) for detector in detectors]
        self._refuses = settings.action == "refuse"

        # One search for all the built-in patterns clears most texts. An operator's own are not joined to others.
        self._prefilter = None
        if not settings.patterns:
            self._prefilter = _compile("|".join(detector.pattern for detector in detectors))

    def apply(self, text: str) -> str:
        """Return the text with each finding replaced, or raise `SensitiveTextError` if the policy refuses instead."""
        data = text.encode()
        if self._is_surely_clean(data):
            return text
        # Of findings that overlap, the one that starts first gives the label, or else the longest.
        findings = sorted(self._find(data), key=lambda finding: (finding.span.start, -finding.span.end))
        if not findings:
            return text
        pieces = []
        copy_from = 0
        for span, label in findings:
            if span.start >= copy_from:
                pieces.append(data[copy_from : span.start])
                pieces.append(f"[REDACTED {label}]".encode())
            copy_from = max(copy_from, span.end)
        pieces.append(data[copy_from:])
        return b"".join(pieces).decode(errors="replace")

    def _is_surely_clean(self, data: bytes) -> bool:
        if self._prefilter is None:
            return False
        return len(data) < _SHORTEST_BUILT_IN_MATCH_BYTES or not self._prefilter.search(data)

    def _find(self, data: bytes) -> Iterator[_Finding]:
        for detector, compiled in self._detectors:
            for match in compiled.finditer(data):
                candidate = Span(*match.span(detector.group))
                for span in detector.confirm(data, candidate):
                    if self._refuses:
                        raise SensitiveTextError(detector.description)
                    yield _Finding(span, detector.label)


@lru_cache(maxsize=4096)
def redactor_for(settings: Redact) -> Redactor | None:
    """Return the shared redactor for these settings, or None if they ask for nothing."""
    if not settings.detect and not settings.patterns:
        return None
    return Redactor(settings)


@lru_cache(maxsize=4096)
def _compile(pattern: str) -> Any:
    options = re2.Options()
    options.log_errors = False
    options.max_mem = _MAX_PATTERN_MEMORY_BYTES
    return re2.compile(pattern.encode(), options)
