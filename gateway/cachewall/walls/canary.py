"""The canary wall: another partition's canary in a reply stops that reply.

A canary is 24 characters of lower-case Crockford base32: `zqx`, one for the key, six for the tenant (or group),
eight for the partition and six of HMAC over the rest. It is also the marker that partitions a cache.
"""

import base64
import hmac
import re
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from cachewall.walls.keyring import Keyring
from cachewall.walls.partition import Partition
from cachewall_wire.errors import ApiError

_CROCKFORD = bytes.maketrans(b"ABCDEFGHIJKLMNOPQRSTUVWXYZ234567", b"0123456789abcdefghjkmnpqrstvwxyz")
_LOOKALIKES = str.maketrans("ilo", "110")
_GAP = r"(?:\\[nrt]|[\W_]){0,32}+"  # the escapes are for JSON inside a tool's arguments
_START = re.compile(
    rf"[zZ]{_GAP}(?:\Z|[qQ]{_GAP}(?:\Z|[xX](?:((?:{_GAP}[0-9a-zA-Z]){{21}})|(?:{_GAP}[0-9a-zA-Z]){{0,20}}+{_GAP}\Z)))"
)
_SEPARATORS = re.compile(r"\\[nrt]|[\W_]")
_ESCAPES = re.compile(rb"\\[nrt]")
_LENGTH = 24
_NOT_ALPHANUMERIC = bytes(byte for byte in range(256) if not bytes([byte]).isalnum())


class Found(NamedTuple):
    """A genuine canary."""

    text: str
    keyring: Keyring
    from_probe: bool

    def belongs_to(self, partition: Partition) -> bool:
        return self.text == canary_of(partition, self.keyring)

    def is_kin_of(self, partition: Partition) -> bool:
        """Of the same tenant or group, if not of the same partition."""
        return self.text[:10] == canary_of(partition, self.keyring)[:10]

    def owners(self, partitions: Iterable[Partition]) -> list[str]:
        return sorted({partition.tenant for partition in partitions if self.is_kin_of(partition)})


class LeakError(ApiError):
    def __init__(self, found: Found) -> None:
        super().__init__("cross_tenant_leak", "The reply was stopped: it held text from another partition.")
        self.found = found


@lru_cache(maxsize=16384)
def canary_of(partition: Partition, keyring: Keyring) -> str:
    family = ("group", partition.name[1]) if partition.name[0] == "group" else ("tenant", partition.tenant)
    head = _head(keyring) + _digits(keyring, 6, "canary-tenant/1", *family)
    head += _digits(keyring, 8, "canary-partition/1", *partition.name)
    return head + _tag(head, keyring, from_probe=partition.is_probe)


def line_of(canary: str) -> str:
    """Of the wordings tried, the bare canary changes the fewest answers."""
    return canary + "\n"


def verify(text: str, keyring: Keyring) -> Found | None:
    for key in keyring.all:
        if text.startswith(_head(key)):
            for from_probe in (False, True):
                if hmac.compare_digest(text[18:], _tag(text[:18], key, from_probe=from_probe)):
                    return Found(text, key, from_probe)
    return None


@dataclass(slots=True)
class _Tail:
    """The end of a channel's text, which could begin a canary."""

    text: str
    sent: int


class Screen:
    """Passes one reply's text: it removes the partition's own canary, and raises at another's.

    A canary that stands in the request is an echo, and passes.
    """

    def __init__(
        self, keyring: Keyring, partition: Partition, request: bytes, *, scan: bool = True, history: bool = False
    ) -> None:
        self.holding = False
        self._keyring = keyring
        self._partition = partition
        self._request = request
        self._request_letters: bytes | None = None
        self._scan = scan
        self._history = history  # The request continues something stored, with the tenant's earlier canaries in it.
        self._tails: dict[Hashable, _Tail] = {}
        self._watched: dict[Hashable, bytes] = {}  # the last letters of each channel that is only watched

    def check(self, encoded: bytes) -> None:
        """Raise at another partition's canary anywhere in encoded JSON, such as an id. Nothing is removed."""
        self._check_letters(_letters_of(encoded))

    def watch(self, channel: Hashable, text: str) -> None:
        """The same for text that comes in pieces and is passed on as it is."""
        letters = self._watched.pop(channel, b"") + _letters_of(text.encode())
        self._check_letters(letters)
        if b"z" in (tail := letters[1 - _LENGTH :]):
            self._watched[channel] = tail

    def whole(self, text: str, *, signed: bool = False) -> str:
        return self._pass(text, 0, signed=signed, final=True)[0] if "z" in text or "Z" in text else text

    def feed(self, channel: Hashable, text: str, *, signed: bool = False) -> str:
        """The part of the channel's text that can be sent now."""
        tail = self._tails.pop(channel, None) if self._tails else None
        if tail is None and "z" not in text and "Z" not in text:
            return text
        text, sent = (tail.text + text, tail.sent) if tail else (text, 0)
        passed, held_from = self._pass(text, sent, signed=signed, final=False)
        if held_from < len(text):
            self._tails[channel] = _Tail(text[held_from:], max(0, sent - held_from))
            self.holding = True
        return passed

    def flush(self, chosen: Callable[[Any], bool]) -> list[tuple[Any, str]]:
        """Give up the text held on some channels. Should one go on, its tail still counts towards a canary."""
        released = []
        for channel, tail in self._tails.items():
            if tail.sent < len(tail.text) and chosen(channel):
                released.append((channel, tail.text[tail.sent :]))
                tail.sent = len(tail.text)
        self.holding = any(tail.sent < len(tail.text) for tail in self._tails.values())
        return released

    def _pass(self, text: str, sent: int, *, signed: bool, final: bool) -> tuple[str, int]:
        kept, start, at, end = [], sent, 0, len(text)
        while match := _START.search(text, at):
            at = match.start() + 1
            if match[1] is None:
                if not final:
                    end = match.start()
                    break
            elif found := verify("zqx" + _SEPARATORS.sub("", match[1]).lower().translate(_LOOKALIKES), self._keyring):
                at = match.end()
                if self._is_own(found) and not signed:
                    # In whole text its line break goes too, so that an echoed field is as it was sent.
                    kept.append(text[start : match.start()])
                    start = max(start, at + (final and text.startswith("\n", at)))
        return "".join([*kept, text[start:end]]), end

    def _check_letters(self, letters: bytes) -> None:
        at = letters.find(b"zqx")
        while at >= 0:
            if found := verify(letters[at : at + _LENGTH].decode().translate(_LOOKALIKES), self._keyring):
                self._is_own(found)
            at = letters.find(b"zqx", at + 1)

    def _is_own(self, found: Found) -> bool:
        """Raises unless it is the partition's own or an echo."""
        if found.belongs_to(self._partition) or (self._history and found.is_kin_of(self._partition)):
            return True
        if self._scan:
            if self._request_letters is None:
                self._request_letters = _letters_of(self._request)
            if found.text.encode() not in self._request_letters:
                raise LeakError(found)
        return False


def _letters_of(encoded: bytes) -> bytes:
    return _ESCAPES.sub(b"", encoded).translate(None, _NOT_ALPHANUMERIC).lower()


@lru_cache(maxsize=64)
def _head(keyring: Keyring) -> str:
    return "zqx" + _digits(keyring, 1, "canary-key/1")


def _tag(head: str, keyring: Keyring, *, from_probe: bool) -> str:
    return _digits(keyring, 6, "probe-canary/1" if from_probe else "canary/1", head)


def _digits(keyring: Keyring, count: int, purpose: str, *parts: str) -> str:
    return base64.b32encode(keyring.derive(purpose, *parts)[:5]).translate(_CROCKFORD)[:count].decode()
