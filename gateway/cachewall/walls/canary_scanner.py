"""The canary wall: another partition's canary in a reply stops that reply.

The scanner finds a canary in each way that `canary_text.py` says it may be written, and wherever a stream splits it.
"""

import re
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from cachewall.walls.canary import CANARY_LENGTH, CANARY_PREFIX, CanaryMatch, LeakError, verify
from cachewall.walls.canary_text import (
    MAX_WRITTEN_LENGTH,
    SCAN_SLICE_LENGTH,
    Letters,
    candidate_pattern,
    is_gap,
    is_spelt_out,
    letter_slices,
    unfinished_canary,
)
from cachewall.walls.keyring import Keyring
from cachewall.walls.partition import Partition
from cachewall.walls.slices import concatenate, encode, slices_of
from cachewall_wire.errors import ApiError
from cachewall_wire.long_job import checkpoint

MAX_CANDIDATES = 1000  # different strings in one reply that start as a canary does. Each costs two HMACs.
MAX_REQUEST_CANDIDATES = 16384  # the same in its request, where they are only remembered
MAX_HOLDING_CHANNELS = 256  # on which text is held back at once
MAX_CHANNELS = 16384  # whose last letters are remembered

_MAX_SHORT_TEXT_LENGTH = 64
_Z, _Q = CANARY_PREFIX[:2].encode()
_POSSIBLE_START = re.compile(r"[zZ](?![0-9a-pr-zA-PR-Z])")


class ScanLimitError(ApiError):
    """A reply would cost too much to scan, so it is stopped."""

    def __init__(self, what: str) -> None:
        super().__init__("upstream_error", f"The reply was stopped: {what}, too many to check for leaks.")


@dataclass(slots=True)
class _Tail:
    """The end of a channel's text, which could be the start of a canary."""

    text: str
    sent_characters: int  # of `text`, which a flush has already given out
    gap_start: int  # where the separators after its last letter start

    @property
    def unsent(self) -> str:
        """The part that is still held back."""
        return self.text[self.sent_characters :]


class CanaryScanner:
    """Scans one reply's text: it removes the partition's own canary, and raises `LeakError` at another's.

    A canary that stands in the request is an echo, and passes. Text that comes in pieces is scanned by channel: any
    key that names one text of the reply, such as a choice's content or a tool call's arguments.
    """

    def __init__(
        self,
        keyring: Keyring,
        partition: Partition,
        request: bytes | set[bytes],
        *,
        scan: bool = True,
        history: bool = False,
    ) -> None:
        """`request` is its bytes, or what `candidates_in` found there. Without `scan`, foreign canaries pass.

        With `history`, the request continues something stored, which may hold the tenant's earlier canaries.
        """
        self.holding = False  # Some text is held back, and `flush` would return it.
        self.leaked: CanaryMatch | None = None  # the foreign canary that stopped the reply, if one did
        self._keyring = keyring
        self._partition = partition
        self._request = request
        self._stops_leaks = scan
        self._has_history = history
        self._candidates: set[bytes] = set()  # the digits of each that has been verified, rightly or not
        self._canaries: dict[bytes, CanaryMatch] = {}  # those of them that are real
        self._own: set[bytes] = set()  # and those of these that are the partition's
        self._tails: dict[Hashable, _Tail] = {}
        self._held_tails: dict[Hashable, _Tail] = {}  # those that are not wholly sent
        self._watched_letters: dict[Hashable, bytes] = {}  # the last letters of each channel that is only watched

    def check(self, encoded: bytes) -> None:
        """Raise at another partition's canary anywhere in encoded JSON, such as in an id. Nothing is removed."""
        if len(encoded) <= SCAN_SLICE_LENGTH and not _has_z_and_q(encoded):
            return
        for letters in letter_slices(encoded):
            self._check_letters(letters)

    def watch(self, channel: Hashable, text: str) -> None:
        """Raise at another partition's canary in text that comes in pieces. Nothing is removed or held back."""
        before = letters = self._watched_letters.pop(channel, b"")
        for letters in letter_slices(encode(text), before):
            self._check_letters(letters)
        last_letters = letters[-(CANARY_LENGTH - 1) :]
        if _Z in last_letters:
            self._watched_letters[channel] = last_letters
            self._limit_channels()

    def whole(self, text: str, *, signed: bool = False) -> str:
        """Scan a complete text, and return what to send. Nothing is removed from one that is `signed`."""
        if len(text) < CANARY_LENGTH:
            return text
        if len(text) <= SCAN_SLICE_LENGTH and "z" not in text and "Z" not in text:
            return text
        return self._scan(None, text, sent_characters=0, signed=signed, is_whole=True)

    def feed(self, channel: Hashable, text: str, *, signed: bool = False) -> str:
        """Scan the next piece of a channel's text, and return what can be sent now."""
        if not self._tails or channel not in self._tails:
            if len(text) <= _MAX_SHORT_TEXT_LENGTH and (
                ("z" not in text and "Z" not in text) or not _POSSIBLE_START.search(text)
            ):
                return text
            return self._scan(channel, text, sent_characters=0, signed=signed, is_whole=False)
        tail = self._tails.pop(channel)
        self._held_tails.pop(channel, None)
        text = _prepend(tail.text, text)
        if is_gap(text, tail.gap_start):
            tail.text = text
            self._hold(channel, tail)
            return ""
        return self._scan(channel, text, sent_characters=tail.sent_characters, signed=signed, is_whole=False)

    def flush(self, is_chosen: Callable[[Any], bool]) -> list[tuple[Any, str]]:
        """Give out the text held on the chosen channels, as pairs of a channel and its text.

        Should a channel go on, its tail still counts towards a canary.
        """
        released = []
        for channel in list(filter(is_chosen, self._held_tails)):
            tail = self._held_tails.pop(channel)
            released.append((channel, tail.unsent))
            tail.sent_characters = len(tail.text)
        self.holding = bool(self._held_tails)
        return released

    def _scan(self, channel: Hashable, text: str, *, sent_characters: int, signed: bool, is_whole: bool) -> str:
        """Return the unsent part of `text` without the partition's own canaries, and hold back what may start one."""
        pieces = []
        copy_from = sent_characters
        search_from = 0
        for slice_start in range(0, len(text) - CANARY_LENGTH + 1, SCAN_SLICE_LENGTH):
            checkpoint()
            kept = []
            for start, end, digits in self._canaries_in_slice(text, slice_start):
                if start < search_from:
                    continue
                search_from = end
                if digits not in self._own:
                    self._raise_if_leaked(digits)
                elif not signed:
                    if copy_from < slice_start:
                        pieces += _pieces_of(text, copy_from, slice_start)
                        copy_from = slice_start
                    kept.append(text[copy_from:start])
                    if is_whole and text.startswith("\n", end):  # so that an echoed field is as it was sent
                        end += 1
                    copy_from = max(copy_from, end)
            if kept:
                pieces.append("".join(kept))
        end_of_passed = len(text)
        if not is_whole:
            end_of_passed = self._hold_tail(channel, text, search_from, sent_characters)
        if not pieces and (len(text) <= SCAN_SLICE_LENGTH or end_of_passed - copy_from == len(text)):
            return text[copy_from:end_of_passed]  # A slice of the whole text is not a copy.
        return concatenate(pieces + _pieces_of(text, copy_from, end_of_passed))

    def _canaries_in_slice(self, text: str, slice_start: int) -> Iterator[tuple[int, int, bytes]]:
        """Yield the start, the end and the digits of each real canary that starts in one slice of the text."""
        piece = text[slice_start : slice_start + SCAN_SLICE_LENGTH + MAX_WRITTEN_LENGTH]
        if "z" not in piece and "Z" not in piece:
            return
        reduced = Letters(piece)
        found = self._verify_all(reduced.letters)
        if not found:
            return
        positions = reduced.positions()
        for candidate in candidate_pattern(self._keyring).finditer(reduced.letters):
            if (digits := candidate[1]) not in found:
                continue
            first = candidate.start()
            start = positions[first]
            end = positions[first + CANARY_LENGTH - 1] + 1
            if start >= SCAN_SLICE_LENGTH:
                return
            if end - start == CANARY_LENGTH or is_spelt_out(piece, start, end):
                yield slice_start + start, slice_start + end, digits

    def _hold_tail(self, channel: Hashable, text: str, search_from: int, sent_characters: int) -> int:
        """Hold back the end of the text if a canary may be starting there. Return where that is, or else its length."""
        offset = max(search_from, len(text) - MAX_WRITTEN_LENGTH)
        unfinished = unfinished_canary(text[offset:])
        if unfinished is None:
            return len(text)
        start = offset + unfinished.start()
        gap_start = unfinished.start(1) - unfinished.start()
        self._hold(channel, _Tail(text[start:], max(0, sent_characters - start), gap_start))
        return start

    def _hold(self, channel: Hashable, tail: _Tail) -> None:
        self._tails[channel] = tail
        if tail.sent_characters < len(tail.text):
            self._held_tails[channel] = tail
        self.holding = True
        self._limit_channels()

    def _limit_channels(self) -> None:
        if len(self._held_tails) > MAX_HOLDING_CHANNELS:
            raise ScanLimitError(f"it has more than {MAX_HOLDING_CHANNELS} unfinished texts at once")
        if len(self._tails) + len(self._watched_letters) > MAX_CHANNELS:
            raise ScanLimitError(f"it streams more than {MAX_CHANNELS} separate texts")

    def _check_letters(self, letters: bytes) -> None:
        for digits in self._verify_all(letters):
            if digits not in self._own:
                self._raise_if_leaked(digits)

    def _verify_all(self, letters: bytes) -> dict[bytes, None]:
        """Return the digits of the real canaries in these letters, as an ordered set."""
        if _Z not in letters:
            return {}
        candidates = dict.fromkeys(candidate_pattern(self._keyring).findall(letters))
        for digits in candidates:
            if digits not in self._candidates:
                self._verify(digits)
        return {digits: None for digits in candidates if digits in self._canaries}

    def _verify(self, digits: bytes) -> None:
        if len(self._candidates) >= MAX_CANDIDATES:
            raise ScanLimitError(f"it has more than {MAX_CANDIDATES} different strings that look like canaries")
        self._candidates.add(digits)
        if canary := verify(CANARY_PREFIX + digits.decode(), self._keyring):
            self._canaries[digits] = canary
            if self._is_own(canary):
                self._own.add(digits)

    def _is_own(self, canary: CanaryMatch) -> bool:
        if canary.belongs_to(self._partition):
            return True
        return self._has_history and canary.shares_tenant_with(self._partition)

    def _raise_if_leaked(self, digits: bytes) -> None:
        """Raise at another partition's canary, unless the request itself holds it."""
        if not self._stops_leaks:
            return
        if isinstance(self._request, bytes):
            self._request = candidates_in(self._request, self._keyring)
        if digits in self._request:
            return
        if len(self._request) > MAX_REQUEST_CANDIDATES:  # It may be in the part that was not read.
            raise ScanLimitError(
                f"its request has more than {MAX_REQUEST_CANDIDATES} different strings that look like canaries"
            )
        self.leaked = self._canaries[digits]
        raise LeakError(self.leaked)


def candidates_in(request: bytes, keyring: Keyring) -> set[bytes]:
    """Return the digits of what may be canaries in a request, up to a little past `MAX_REQUEST_CANDIDATES`."""
    candidates: set[bytes] = set()
    for letters in letter_slices(request, lookalikes=False):
        candidates.update(candidate_pattern(keyring).findall(letters))
        if len(candidates) > MAX_REQUEST_CANDIDATES:
            break
    return candidates


def _has_z_and_q(encoded: bytes) -> bool:
    """Return whether a text has the first two letters of every canary, anywhere and in either case."""
    lower_case = encoded.lower()
    return _Z in lower_case and _Q in lower_case


def _prepend(start: str, text: str) -> str:
    if len(text) <= SCAN_SLICE_LENGTH:
        return start + text
    return concatenate([start, *slices_of(text)])


def _pieces_of(text: str, start: int, end: int) -> list[str]:
    return [text[offset : min(offset + SCAN_SLICE_LENGTH, end)] for offset in range(start, end, SCAN_SLICE_LENGTH)]
