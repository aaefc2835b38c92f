"""The redaction wall: secrets and card numbers are kept out of prompts.

A replacement depends on nothing but the text, so every turn of a conversation gets the same. RE2 keeps it linear.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import re2

from cachewall.config.policy import Redact

# An escape ends in a letter or a digit, so no word boundary follows it.
_ESCAPE = "|".join(
    [
        r"\\(?:[abefnrtv]|[0-7]{3}|0|x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8})",  # as in JSON, C and Python
        r"%(?:25)*[0-9A-Fa-f]{2}|=[0-9A-F]{2}",  # in a URL, and in quoted-printable mail
        r"[\[\x{9b}][0-9;:?]*[A-Za-z]|\x1b[()]?[0-9A-Za-z]",  # a terminal's, whose ESC may be spelt out or lost
    ]
)
_EDGE = rf"(?:{_ESCAPE}|\b|_)"
_CARD = r"(\d+\.\d{13,}|\d{13,19}|\d{4}(?:(?:[ -]|\x{a0})\d{1,6}){2,})\b"
_KEYS = "|".join(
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
_PEM = r"[A-Z0-9 ]{0,24}PRIVATE KEY(?: BLOCK)?-----"
_NAMED = r"(?i:aws_?secret_?access_?key|AccountKey|(?:azure_?(?:openai_?)?)?api[_-]?key)"
_DETECTORS = {
    "secrets": [
        ("secret", rf"{_EDGE}({_KEYS})"),
        ("secret", rf"""{_NAMED}[\\"']{{0,2}} ?[:=] ?[\\"']{{0,2}}([A-Za-z0-9/+]{{32,}}={{0,2}})"""),
        (
            "secret",
            r"(eyJ[A-Za-z0-9_-]{10,}\.eyJ[A-Za-z0-9_-]{10,}\.[A-Za-z0-9_-]{10,})",
        ),  # a JWT; alone, to stay linear
        ("private key", rf"(-----BEGIN {_PEM})"),
        ("password", r"""[A-Za-z0-9]://[^\s:/@"<>]*:([^\s/"<>]+)@"""),
    ],
    # Twice, since an escape can take the first digits of a number.
    "cards": [("card", rf"(?:\b|_){_CARD}"), ("card", rf"(?:{_ESCAPE}){_CARD}")],
    "emails": [("email", r"(?:\\[nrt])?([\pL\pN._%+-]+@[\pL\pN-]+(?:\.[\pL\pN-]+)*\.\pL{2,})")],
}
_HARMLESS = re.compile(rb"sk(-[a-z]{1,12})++|git@.*|.*@\dx\.(png|jpe?g|webp|gif|svg)")
_PEM_FOOTER = re.compile(f"-----END {_PEM}".encode())
_BASE64_LINE = re.compile(rb"[A-Za-z0-9+/]{16,}+=*")
_MAX_KEY_BYTES, _MAX_KEY_GAP_BYTES = 32768, 64
_GROUP = re.compile(rb"\d+")
_CARD_LAYOUTS = ((4, 4, 4, 4, 3), (4, 4, 4, 4), (4, 6, 5), (4, 6, 4), (4, 4, 4, 3), (4, 4, 4, 2), (4, 4, 4, 1))
_NOUNS = {"card": "a card number", "email": "an e-mail address", "pattern": "a match of a configured pattern"}


class SensitiveTextError(Exception):
    """Says what kind of thing was found, and never the thing."""


class _Span(NamedTuple):
    start: int
    end: int
    kind: str


class Redactor:
    def __init__(self, settings: Redact) -> None:
        built_in = [detector for name in settings.detect for detector in _DETECTORS[name]]
        self._patterns = [(kind, _compiled(pattern), 1) for kind, pattern in built_in]
        self._patterns += [("pattern", _compiled(pattern), 0) for pattern in settings.patterns]
        self._any = None if settings.patterns else _compiled("|".join(pattern for _, pattern in built_in))
        self._refuses = settings.action == "refuse"

    def apply(self, text: str) -> str:
        data = text.encode()
        if self._any and (len(data) < 6 or not self._any.search(data)):
            return text
        pieces, at = [], 0
        for span in sorted(self._spans(data), key=lambda span: (span.start, -span.end)):
            if span.start >= at:
                pieces += [data[at : span.start], f"[REDACTED {span.kind}]".encode()]
            at = max(at, span.end)
        return b"".join([*pieces, data[at:]]).decode(errors="replace") if pieces else text

    def _spans(self, data: bytes) -> Iterator[_Span]:
        for kind, pattern, group in self._patterns:
            for match in pattern.finditer(data):
                start, end = match.span(group)
                for first, last in _REFINERS.get(kind, _as_it_is)(data, start, end):
                    if self._refuses:
                        raise SensitiveTextError(_NOUNS.get(kind, f"a {kind}"))
                    yield _Span(first, last, kind)


@lru_cache(maxsize=4096)
def redactor_for(settings: Redact) -> Redactor | None:
    return Redactor(settings) if settings.detect or settings.patterns else None


@lru_cache(maxsize=4096)
def _compiled(pattern: str) -> Any:
    options = re2.Options()
    options.log_errors = False
    options.max_mem = 32 * 1024 * 1024
    return re2.compile(pattern.encode(), options)


def _as_it_is(data: bytes, start: int, end: int) -> Iterator[tuple[int, int]]:
    if start < end:
        yield start, end


def _unless_harmless(data: bytes, start: int, end: int) -> Iterator[tuple[int, int]]:
    if not _HARMLESS.fullmatch(data, start, end):
        yield start, end


def _key_block(data: bytes, start: int, end: int) -> Iterator[tuple[int, int]]:
    """From the header to the footer, however the lines between are numbered or quoted; or as far as the key goes."""
    following = data.find(b"-----BEGIN ", end, end + _MAX_KEY_BYTES)
    limit = following if following >= 0 else end + _MAX_KEY_BYTES
    if (footer := _PEM_FOOTER.search(data, end, limit)) and _BASE64_LINE.search(data, end, footer.start()):
        yield start, footer.end()
        return
    last = end
    while (line := _BASE64_LINE.search(data, last, limit)) and line.start() - last <= _MAX_KEY_GAP_BYTES:
        last = line.end()
    if last > end:
        yield start, last


def _cards(data: bytes, start: int, end: int) -> Iterator[tuple[int, int]]:
    """The card numbers in a run of digit groups, which may have a date or a code beside them."""
    if data.find(b".", start, end) >= 0:
        return  # the digits of a fraction
    groups = list(_GROUP.finditer(data, start, end))
    sizes = [len(group[0]) for group in groups]
    for first in range(len(groups)):
        for layout in ((sizes[0],),) if len(groups) == 1 else _CARD_LAYOUTS:
            card = groups[first : first + len(layout)]
            if tuple(sizes[first : first + len(layout)]) == layout and _is_card(b"".join(group[0] for group in card)):
                yield card[0].start(), card[-1].end()
                break


def _is_card(digits: bytes) -> bool:
    """Payment cards start with 2 to 6, which spares timestamps."""
    values = [digit - 48 for digit in reversed(digits)]
    return 2 <= values[-1] <= 6 and (sum(values[::2]) + sum(2 * n % 10 + n // 5 for n in values[1::2])) % 10 == 0


_REFINERS = {"card": _cards, "private key": _key_block, "secret": _unless_harmless, "email": _unless_harmless}
