"""The built-in detectors of the redaction wall: what secrets, card numbers and e-mail addresses look like.

A detector's pattern, for RE2, finds candidates in its first group. A function then says which spans of a candidate are
really sensitive. All positions are in the bytes of UTF-8.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

# An escape ends in a letter or a digit, so no word boundary follows it.
_ESCAPE = "|".join(
    [
        r"\\(?:[abefnrtv]|[0-7]{3}|0|x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8})",  # as in JSON, C and Python
        r"%(?:25)*[0-9A-Fa-f]{2}|=[0-9A-F]{2}",  # in a URL, and in quoted-printable mail
        r"[\[\x{9b}][0-9;:?]*[A-Za-z]|\x1b[()]?[0-9A-Za-z]",  # a terminal's, whose ESC may be spelt out or lost
    ]
)
_WORD_START = rf"(?:{_ESCAPE}|\b|_)"
_DIGIT_GROUPS = r"(\d+\.\d{13,}|\d{13,19}|\d{4}(?:(?:[ -]|\x{a0})\d{1,6}){2,})\b"
_API_KEYS = "|".join(
    [
        r"sk-[A-Za-z0-9_-]{20,}",  # OpenAI, Anthropic, DeepSeek, OpenRouter
        r"cw_[A-Za-z0-9_-]{43}",
        r"(?:AKIA|ASIA)[0-9A-Z]{16}\b",  # AWS
        r"AIza[0-9A-Za-z_-]{35}|ya29\.[0-9A-Za-z_-]{30,}|GOCSPX-[0-9A-Za-z_-]{24,}",  # Google
        r"[A-Za-z0-9]{52}JQQJ99[A-Za-z0-9]{18,30}",  # Azure
        r"gh[pousr]_[A-Za-z0-9]{30,}|github_pat_[A-Za-z0-9_]{40,}|glpat-[A-Za-z0-9_-]{20,}",
        r"xox[abeprs]-[A-Za-z0-9-]{10,}|xapp-[A-Za-z0-9-]{20,}",  # Slack
        r"[sr]k_(?:live|test)_[A-Za-z0-9]{16,}|whsec_[A-Za-z0-9]{24,}",  # Stripe
        r"(?:hf|gsk|npm|r8)_[A-Za-z0-9]{30,}|fw_[A-Za-z0-9]{22,}|(?:xai|pplx)-[A-Za-z0-9]{40,}",
        r"(?:nvapi|pypi)-[A-Za-z0-9_-]{50,}|tgp_v1_[A-Za-z0-9_-]{30,}|SG\.[A-Za-z0-9_-]{22}\.[A-Za-z0-9_-]{43}",
    ]
)
_PEM_LABEL = r"[A-Z0-9 ]{0,24}PRIVATE KEY(?: BLOCK)?-----"
_SECRET_NAME = r"(?i:aws_?secret_?access_?key|AccountKey|(?:azure_?(?:openai_?)?)?api[_-]?key)"
_NAMED_SECRET = rf"""{_SECRET_NAME}[\\"']{{0,2}} ?[:=] ?[\\"']{{0,2}}([A-Za-z0-9/+]{{32,}}={{0,2}})"""
_JWT = r"(eyJ[A-Za-z0-9_-]{10,}\.eyJ[A-Za-z0-9_-]{10,}\.[A-Za-z0-9_-]{10,})"
_PASSWORD_IN_URL = r"""[A-Za-z0-9]://[^\s:/@"<>]*:([^\s/"<>]+)@"""
_EMAIL = r"(?:\\[nrt])?([\pL\pN._%+-]+@[\pL\pN-]+(?:\.[\pL\pN-]+)*\.\pL{2,})"

# Words joined by hyphens, a Git remote, and an image for a dense screen.
_HARMLESS = re.compile(rb"sk(-[a-z]{1,12})++|git@.*|.*@\dx\.(png|jpe?g|webp|gif|svg)")

_PEM_FOOTER = re.compile(f"-----END {_PEM_LABEL}".encode())
_BASE64_LINE = re.compile(rb"[A-Za-z0-9+/]{16,}+=*")
_MAX_KEY_BYTES = 32768
_MAX_BYTES_BETWEEN_KEY_LINES = 64

_DIGITS = re.compile(rb"\d+")
_CARD_GROUPINGS = ((4, 4, 4, 4, 3), (4, 4, 4, 4), (4, 6, 5), (4, 6, 4), (4, 4, 4, 3), (4, 4, 4, 2), (4, 4, 4, 1))
_CARD_FIRST_DIGITS = b"23456"  # which spares timestamps
_LUHN_DOUBLED = (0, 2, 4, 6, 8, 1, 3, 5, 7, 9)  # the sum of the digits of twice each digit


class Span(NamedTuple):
    """A stretch of a text's bytes."""

    start: int
    end: int


def whole_candidate(data: bytes, candidate: Span) -> Iterator[Span]:
    """Yield the candidate as it is, unless it is empty."""
    if candidate.start < candidate.end:
        yield candidate


class Detector(NamedTuple):
    """Finds one kind of sensitive text."""

    label: str  # as in `[REDACTED secret]`
    description: str  # for the error that refuses a request
    pattern: str
    confirm: Callable[[bytes, Span], Iterator[Span]] = whole_candidate
    group: int = 1  # of the pattern, which holds the candidate


def _unless_harmless(data: bytes, candidate: Span) -> Iterator[Span]:
    if not _HARMLESS.fullmatch(data, candidate.start, candidate.end):
        yield candidate


def _private_key(data: bytes, header: Span) -> Iterator[Span]:
    """Yield a key from its header to its footer, however the lines between are numbered or quoted.

    Without a footer, it ends where the base64 does. A header with no base64 behind it is no key.
    """
    limit = header.end + _MAX_KEY_BYTES
    next_header = data.find(b"-----BEGIN ", header.end, limit)
    if next_header >= 0:
        limit = next_header
    footer = _PEM_FOOTER.search(data, header.end, limit)
    if footer and _BASE64_LINE.search(data, header.end, footer.start()):
        yield Span(header.start, footer.end())
        return
    key_end = header.end
    for line in _BASE64_LINE.finditer(data, header.end, limit):
        if line.start() - key_end > _MAX_BYTES_BETWEEN_KEY_LINES:
            break
        key_end = line.end()
    if key_end > header.end:
        yield Span(header.start, key_end)


def _card_numbers(data: bytes, candidate: Span) -> Iterator[Span]:
    """Yield the card numbers in a run of digit groups, which may have a date or a code beside them."""
    if b"." in data[candidate.start : candidate.end]:
        return  # These are the digits of a fraction.
    groups = list(_DIGITS.finditer(data, candidate.start, candidate.end))
    if len(groups) == 1:
        if _is_card_number(groups[0][0]):
            yield Span(*groups[0].span())
        return
    lengths = tuple(len(group[0]) for group in groups)
    for first in range(len(groups)):
        for grouping in _CARD_GROUPINGS:
            end = first + len(grouping)
            if lengths[first:end] != grouping:
                continue
            digits = b"".join(group[0] for group in groups[first:end])
            if _is_card_number(digits):
                yield Span(groups[first].start(), groups[end - 1].end())
                break


def _is_card_number(digits: bytes) -> bool:
    """Return whether the digits start as a payment card's do, and pass Luhn's check."""
    if digits[0] not in _CARD_FIRST_DIGITS:
        return False
    from_right = [digit - ord("0") for digit in reversed(digits)]
    checksum = sum(from_right[::2]) + sum(_LUHN_DOUBLED[digit] for digit in from_right[1::2])
    return checksum % 10 == 0


# By the names that a policy's `redact.detect` takes.
DETECTORS = {
    "secrets": [
        Detector("secret", "a secret", rf"{_WORD_START}({_API_KEYS})", _unless_harmless),
        Detector("secret", "a secret", _NAMED_SECRET, _unless_harmless),
        Detector("secret", "a secret", _JWT, _unless_harmless),  # apart from the other keys, to stay linear
        Detector("private key", "a private key", rf"(-----BEGIN {_PEM_LABEL})", _private_key),
        Detector("password", "a password", _PASSWORD_IN_URL),
    ],
    # There are two, since an escape can take the first digits of a number.
    "cards": [
        Detector("card", "a card number", rf"(?:\b|_){_DIGIT_GROUPS}", _card_numbers),
        Detector("card", "a card number", rf"(?:{_ESCAPE}){_DIGIT_GROUPS}", _card_numbers),
    ],
    "emails": [Detector("email", "an e-mail address", _EMAIL, _unless_harmless)],
}
