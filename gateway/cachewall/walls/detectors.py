"""The detectors of the redaction wall. All positions are in the bytes of UTF-8."""

import string
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from cachewall.walls import card_numbers, credentials, email_addresses
from cachewall.walls.candidates import Span, compile_re2
from cachewall_wire.long_job import checkpoint

_MATCHES_PER_BATCH = 1024

_KEY_CHARACTERS = (string.ascii_letters + string.digits + "_./+-").encode()
_KEY_SHAPE = bytes(ord("a") if byte in _KEY_CHARACTERS else ord(" ") for byte in range(256))
_SHORTEST_KEY_SHAPE = b"a" * 15


class Detector(NamedTuple):
    """Finds one kind of sensitive text."""

    label: str  # as in `[REDACTED secret]`
    description: str  # for the error that refuses a request
    # Yields the spans in order, in batches of a bounded size. Spans with the same start are in the same batch.
    find: Callable[[bytes], Iterator[list[Span]]]


class DetectorGroup(NamedTuple):
    """The detectors that one name in a policy's `redact.detect` turns on."""

    hint: str  # for RE2, with few states. They find nothing in a text that does not match it.
    detectors: list[Detector]


DETECTORS = {
    "secrets": DetectorGroup(
        credentials.CREDENTIAL_HINT,
        [
            Detector("secret", "a secret", credentials.api_keys),
            Detector("secret", "a secret", credentials.named_secrets),
            Detector("secret", "a secret", credentials.jwts),
            Detector("private key", "a private key", credentials.private_keys),
            Detector("password", "a password", credentials.passwords),
        ],
    ),
    "cards": DetectorGroup(
        card_numbers.CARD_HINT,
        [
            Detector("card", "a card number", card_numbers.whole_cards),
            Detector("card", "a card number", card_numbers.grouped_cards),
            Detector("card", "a card number", card_numbers.escaped_cards),
        ],
    ),
    "emails": DetectorGroup(
        email_addresses.EMAIL_HINT, [Detector("email", "an e-mail address", email_addresses.email_addresses)]
    ),
}


def may_be_sensitive(data: bytes) -> bool:
    """Return False if no built-in detector can find anything. On a short text this is far quicker than a search."""
    if ord("@") in data or data.translate(_KEY_SHAPE).find(_SHORTEST_KEY_SHAPE) >= 0:
        return True
    return len(data.translate(None, card_numbers.NOT_DIGITS)) >= card_numbers.MIN_DIGITS


def pattern_detector(pattern: str) -> Detector:
    """Return a detector for an operator's own pattern."""
    compiled = compile_re2(pattern)

    def find(data: bytes) -> Iterator[list[Span]]:
        matches = compiled.finditer(data)
        while spans := [match.span() for match in islice(matches, _MATCHES_PER_BATCH)]:
            checkpoint()
            yield [(start, end) for start, end in spans if start < end]

    return Detector("pattern", "a match of a configured pattern", find)
