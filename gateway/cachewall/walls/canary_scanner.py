"""The canary wall: another partition's canary in a reply stops that reply.

A model may repeat a canary in upper case, with lookalike letters, or with spaces and punctuation between its
characters, and a stream may split it anywhere. The scanner finds all of those.
"""

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from cachewall.walls.canary import CANARY_LENGTH, CANARY_PREFIX, CanaryMatch, LeakError, verify
from cachewall.walls.keyring import Keyring
from cachewall.walls.partition import Partition

# What may stand between two characters of a canary. The escapes are for JSON inside a tool's arguments.
_SEPARATOR = re.compile(r"\\[nrt]|[\W_]")
_GAP = rf"(?:{_SEPARATOR.pattern}){{0,32}}+"
_DIGIT = rf"(?:{_GAP}[0-9a-zA-Z])"

# A whole canary, or as much of one as there is at the very end of the text.
_CANDIDATE = re.compile(
    rf"""
    [zZ] {_GAP} (?: \Z |
    [qQ] {_GAP} (?: \Z |
    [xX] (?: (?P<digits>{_DIGIT}{{21}}) | {_DIGIT}{{0,20}}+ {_GAP} \Z )
    ))
    """,
    re.VERBOSE,
)
_LOOKALIKES = str.maketrans("ilo", "110")
_PREFIX_BYTES = CANARY_PREFIX.encode()
_JSON_ESCAPE = re.compile(rb"\\[nrt]")
_NOT_ALPHANUMERIC = bytes(byte for byte in range(256) if not bytes([byte]).isalnum())


@dataclass(slots=True)
class _Tail:
    """The end of a channel's text, which could be the start of a canary."""

    text: str
    sent_characters: int  # of `text`, which a flush has already given out

    @property
    def unsent(self) -> str:
        """The part that is still held back."""
        return self.text[self.sent_characters :]


class _ScanResult(NamedTuple):
    passed: str  # what can be sent
    tail_start: int  # where the text begins that must be held back; its length if none must


class CanaryScanner:
    """Scans one reply's text: it removes the partition's own canary, and raises `LeakError` at another's.

    A canary that stands in the request is an echo, and passes. Text that comes in pieces is scanned by channel: any
    key that names one text of the reply, such as a choice's content or a tool call's arguments.
    """

    def __init__(
        self, keyring: Keyring, partition: Partition, request: bytes, *, scan: bool = True, history: bool = False
    ) -> None:
        """Without `scan`, other partitions' canaries pass.

        With `history`, the request continues something stored, which may hold the tenant's earlier canaries.
        """
        self.holding = False  # Some text is held back, and `flush` would return it.
        self.leaked: CanaryMatch | None = None  # the foreign canary that stopped the reply, if one did
        self._keyring = keyring
        self._partition = partition
        self._request = request
        self._request_letters: bytes | None = None  # made when first needed
        self._stops_leaks = scan
        self._has_history = history
        self._tails: dict[Hashable, _Tail] = {}
        self._watched_letters: dict[Hashable, bytes] = {}  # the last letters of each channel that is only watched

    def check(self, encoded: bytes) -> None:
        """Raise at another partition's canary anywhere in encoded JSON, such as in an id. Nothing is removed."""
        self._check_letters(_letters_of(encoded))

    def watch(self, channel: Hashable, text: str) -> None:
        """Raise at another partition's canary in text that comes in pieces. Nothing is removed or held back."""
        letters = self._watched_letters.pop(channel, b"") + _letters_of(text.encode())
        self._check_letters(letters)
        last_letters = letters[-(CANARY_LENGTH - 1) :]
        if b"z" in last_letters:
            self._watched_letters[channel] = last_letters

    def whole(self, text: str, *, signed: bool = False) -> str:
        """Scan a complete text, and return what to send. Nothing is removed from one that is `signed`."""
        if "z" not in text and "Z" not in text:
            return text
        return self._scan(text, sent_characters=0, signed=signed, is_whole=True).passed

    def feed(self, channel: Hashable, text: str, *, signed: bool = False) -> str:
        """Scan the next piece of a channel's text, and return what can be sent now."""
        sent_characters = 0
        if self._tails and channel in self._tails:
            tail = self._tails.pop(channel)
            text = tail.text + text
            sent_characters = tail.sent_characters
        elif "z" not in text and "Z" not in text:
            return text
        passed, tail_start = self._scan(text, sent_characters=sent_characters, signed=signed, is_whole=False)
        if tail_start < len(text):
            self._tails[channel] = _Tail(text[tail_start:], max(0, sent_characters - tail_start))
            self.holding = True
        return passed

    def flush(self, is_chosen: Callable[[Any], bool]) -> list[tuple[Any, str]]:
        """Give out the text held on the chosen channels, as pairs of a channel and its text.

        Should a channel go on, its tail still counts towards a canary.
        """
        released = []
        for channel, tail in self._tails.items():
            if tail.unsent and is_chosen(channel):
                released.append((channel, tail.unsent))
                tail.sent_characters = len(tail.text)
        self.holding = any(tail.unsent for tail in self._tails.values())
        return released

    def _scan(self, text: str, *, sent_characters: int, signed: bool, is_whole: bool) -> _ScanResult:
        """Remove the partition's own canaries from the unsent part of `text`, and find where one may be starting."""
        pieces = []
        copy_from = sent_characters
        search_from = 0
        tail_start = len(text)
        while candidate := _CANDIDATE.search(text, search_from):
            search_from = candidate.start() + 1
            if candidate["digits"] is None:  # The text ends before the canary would.
                if is_whole:
                    continue
                tail_start = candidate.start()
                break
            canary = self._verify(CANARY_PREFIX + _SEPARATOR.sub("", candidate["digits"]).lower())
            if canary is None:
                continue
            search_from = candidate.end()
            if not self._is_own(canary):
                self._raise_if_leaked(canary)
            elif not signed:
                pieces.append(text[copy_from : candidate.start()])
                removed_end = candidate.end()
                if is_whole and text.startswith("\n", removed_end):  # so that an echoed field is as it was sent
                    removed_end += 1
                copy_from = max(copy_from, removed_end)
        pieces.append(text[copy_from:tail_start])
        return _ScanResult("".join(pieces), tail_start)

    def _check_letters(self, letters: bytes) -> None:
        start = letters.find(_PREFIX_BYTES)
        while start >= 0:
            canary = self._verify(letters[start : start + CANARY_LENGTH].decode())
            if canary and not self._is_own(canary):
                self._raise_if_leaked(canary)
            start = letters.find(_PREFIX_BYTES, start + 1)

    def _verify(self, candidate: str) -> CanaryMatch | None:
        return verify(candidate.translate(_LOOKALIKES), self._keyring)

    def _is_own(self, canary: CanaryMatch) -> bool:
        if canary.belongs_to(self._partition):
            return True
        return self._has_history and canary.shares_tenant_with(self._partition)

    def _raise_if_leaked(self, foreign_canary: CanaryMatch) -> None:
        """Raise at another partition's canary, unless the request itself holds it."""
        if not self._stops_leaks:
            return
        if self._request_letters is None:
            self._request_letters = _letters_of(self._request)
        if foreign_canary.text.encode() not in self._request_letters:
            self.leaked = foreign_canary
            raise LeakError(foreign_canary)


def _letters_of(encoded: bytes) -> bytes:
    """Return only the ASCII letters and digits of encoded JSON, in lower case."""
    unescaped = _JSON_ESCAPE.sub(b"", encoded)
    return unescaped.translate(None, _NOT_ALPHANUMERIC).lower()
