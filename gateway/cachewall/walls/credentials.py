"""Finding API keys, tokens, private keys and passwords."""

import re
from collections.abc import Iterator

from cachewall.walls.candidates import Search, Span, compile_re2, window_search
from cachewall.walls.escapes import ESCAPE, escape_for_re

# No match of a built-in detector reaches into or across this, so texts that are joined by it can be searched as one.
TEXT_SEPARATOR = b"\n\xff\n"

_URL_SAFE = "[A-Za-z0-9_-]"
_ALPHANUMERIC = "[A-Za-z0-9]"

# The prefixes of a kind of key, and what follows them.
_PREFIXED_KEYS = (
    (["sk-"], _URL_SAFE + "{20,}"),  # OpenAI, Anthropic, DeepSeek, OpenRouter
    (["cw_"], _URL_SAFE + "{43}"),
    (["AKIA", "ASIA"], r"[0-9A-Z]{16}\b"),  # AWS
    (["AIza"], _URL_SAFE + "{35}"),  # Google
    ([r"ya29\."], _URL_SAFE + "{30,}"),
    (["GOCSPX-"], _URL_SAFE + "{24,}"),
    (["gh[pousr]_", "hf_", "gsk_", "npm_", "r8_"], _ALPHANUMERIC + "{30,}"),
    (["github_pat_"], "[A-Za-z0-9_]{40,}"),
    (["glpat-"], _URL_SAFE + "{20,}"),
    (["xox[abeprs]-"], "[A-Za-z0-9-]{10,}"),  # Slack
    (["xapp-"], "[A-Za-z0-9-]{20,}"),
    (["sk_(?:live|test)_", "rk_(?:live|test)_"], _ALPHANUMERIC + "{16,}"),  # Stripe
    (["whsec_"], _ALPHANUMERIC + "{24,}"),
    (["fw_"], _ALPHANUMERIC + "{22,}"),
    (["xai-", "pplx-"], _ALPHANUMERIC + "{40,}"),
    (["nvapi-", "pypi-"], _URL_SAFE + "{50,}"),
    (["tgp_v1_"], _URL_SAFE + "{30,}"),
    ([r"SG\."], rf"{_URL_SAFE}{{22}}\.{_URL_SAFE}{{43}}"),
)
_PREFIXED_KEY = "|".join(prefix + rest for prefixes, rest in _PREFIXED_KEYS for prefix in prefixes)
_KEY_PREFIX = "|".join(prefix for prefixes, _ in _PREFIXED_KEYS for prefix in prefixes)
_PREFIXED_OPENING = f"(?:{_KEY_PREFIX}){_URL_SAFE}{{10}}"
_AZURE_MARK = "JQQJ99"
_AZURE_MARK_OFFSET = 52
_AZURE_OPENING = f"{_ALPHANUMERIC}{{{_AZURE_MARK_OFFSET}}}{_AZURE_MARK}"
_AZURE_KEY = _AZURE_OPENING + _ALPHANUMERIC + "{18,30}"
_WORD_START = rf"(?:{ESCAPE}|\b|_)"
_API_KEYS = Search(
    f"{_WORD_START}({_PREFIXED_KEY}|{_AZURE_KEY})",
    window_search(
        rf"(?:{escape_for_re(_AZURE_MARK_OFFSET)}|\b|_)(?=[A-Za-z0-9_.-]{{15}})"
        f"({_PREFIXED_KEY}|(?=.{{{_AZURE_MARK_OFFSET}}}{_AZURE_MARK}){_AZURE_KEY})"
    ),
    opening=f"{_WORD_START}(?:{_PREFIXED_OPENING}|{_AZURE_OPENING})",
)
_HYPHENATED_WORDS = "sk(?:-[a-z]{1,12})+"
_SHORT_HYPHENATED_WORDS = re.compile(f"{_HYPHENATED_WORDS}+".encode())
_MAX_SHORT_KEY_BYTES = 1024

# The names all start with an `a`, which stands apart so that `re` can skip to it.
_SECRET_NAME = "[aA](?i:ws_?secret_?access_?key|ccountkey|pi[_-]?key)"
# Unicode has a second form of each of two letters, which RE2 folds and `re` does not.
_SECRET_NAME_FOR_RE = _SECRET_NAME.replace("k", r"(?:k|\xe2\x84\xaa)").replace("s", r"(?:s|\xc5\xbf)")
_ASSIGNMENT = r"""[\\"']{0,2} ?[:=] ?[\\"']{0,2}"""
_SECRET_VALUE = "([A-Za-z0-9/+]{32,}={0,2})"
_NAMED_SECRETS = Search(
    _SECRET_NAME + _ASSIGNMENT + _SECRET_VALUE, window_search(_SECRET_NAME_FOR_RE + _ASSIGNMENT + _SECRET_VALUE)
)

_JWT_PART = _URL_SAFE + "{10,}"
# Where a first part leads to no token, `re` skips it whole, since no `eyJ` inside it can lead to one either.
_JWT_OR_FIRST_PART = re.compile(rf"eyJ{_JWT_PART}+(\.eyJ{_JWT_PART}+\.{_JWT_PART})?".encode())
_JWTS = Search(
    rf"eyJ{_JWT_PART}\.eyJ{_JWT_PART}\.{_JWT_PART}",
    lambda data, start, end: [match.span() for match in _JWT_OR_FIRST_PART.finditer(data, start, end) if match[1]],
)

_USER_AND_PASSWORD = r"""[^\t\n\f\r :/@"<>]*:([^\t\n\f\r /"<>]+)@"""
_PASSWORDS = Search(
    f"{_ALPHANUMERIC}://{_USER_AND_PASSWORD}", window_search(f"://(?<={_ALPHANUMERIC}://){_USER_AND_PASSWORD}")
)

_PEM_LABEL = r"[A-Z0-9 ]{0,24}PRIVATE KEY(?: BLOCK)?-----"
_PEM_HEADER = f"-----BEGIN {_PEM_LABEL}"
_PEM_HEADERS = Search(_PEM_HEADER, window_search(f"({_PEM_HEADER})"))
_PEM_FOOTER = re.compile(f"-----END {_PEM_LABEL}".encode())
_MAX_KEY_BYTES = 32768
_MIN_KEY_LINE_BYTES = 16
_MAX_BYTES_BETWEEN_KEY_LINES = 64
_BASE64_SHAPE = re.sub(rb"[^a=]", b" ", re.sub(rb"[A-Za-z0-9+/]", b"a", bytes(range(256))))  # for `bytes.translate`
_KEY_LINE_START = b"a" * _MIN_KEY_LINE_BYTES
_KEY_LINE = re.compile(_KEY_LINE_START + b"a*+=*+")

# Every credential has this in it.
CREDENTIAL_HINT = "|".join(
    [
        f"{_WORD_START}{_PREFIXED_OPENING}",
        _AZURE_MARK,
        f"(?i:key){_ASSIGNMENT}[A-Za-z0-9/+]{{32}}",
        r"\.eyJ",
        f"://{_USER_AND_PASSWORD}",
        "PRIVATE KEY",
    ]
)


def api_keys(data: bytes) -> Iterator[list[Span]]:
    """Yield the keys that have a known provider's form, but for words joined by hyphens."""
    for candidates in _API_KEYS.candidates(data):
        yield [span for span in candidates if data[span[0]] != ord("s") or not _is_hyphenated_words(data, *span)]


def _is_hyphenated_words(data: bytes, start: int, end: int) -> bool:
    if end - start <= _MAX_SHORT_KEY_BYTES:
        return _SHORT_HYPHENATED_WORDS.fullmatch(data, start, end) is not None
    return compile_re2(_HYPHENATED_WORDS).fullmatch(data, start, end) is not None


def named_secrets(data: bytes) -> Iterator[list[Span]]:
    """Yield the long values that are assigned to a name such as `api_key`."""
    return _NAMED_SECRETS.candidates(data)


def jwts(data: bytes) -> Iterator[list[Span]]:
    """Yield the JSON Web Tokens."""
    return _JWTS.candidates(data)


def passwords(data: bytes) -> Iterator[list[Span]]:
    """Yield the passwords in URLs."""
    return _PASSWORDS.candidates(data)


def private_keys(data: bytes) -> Iterator[list[Span]]:
    """Yield each key from its header to its footer, however the lines between are numbered or quoted.

    Without a footer, it ends where the base64 does. A header with no base64 behind it is no key.
    """
    for headers in _PEM_HEADERS.candidates(data):
        spans = []
        for start, header_end in headers:
            limit = header_end + _MAX_KEY_BYTES
            next_header = data.find(b"-----BEGIN ", header_end, limit)
            if next_header >= 0:
                limit = next_header
            if limit - header_end >= _MIN_KEY_LINE_BYTES and (length := _key_length(data[header_end:limit])):
                spans.append((start, header_end + length))
        yield spans


def _key_length(after_header: bytes) -> int:
    """Return how many of the bytes after a header belong to its key."""
    text, _, _ = after_header.partition(TEXT_SEPARATOR)
    shape = text.translate(_BASE64_SHAPE)
    first_line = shape.find(_KEY_LINE_START)
    if first_line < 0:
        return 0
    footer = _PEM_FOOTER.search(text)
    if footer and first_line < footer.start():
        return footer.end()
    length = 0
    for line in _KEY_LINE.finditer(shape, first_line):
        if line.start() - length > _MAX_BYTES_BETWEEN_KEY_LINES:
            break
        length = line.end()
    return length
