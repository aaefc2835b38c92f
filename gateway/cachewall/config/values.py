"""The scalar types of the schema. Each parser takes the text as typed, and raises `ValueError` if it is wrong."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import Annotated, NamedTuple
from urllib.parse import SplitResult, urlsplit

from cachewall.config.problems import quoted

FORMAT_VERSION = 1

# Digits may be grouped by underscores. A comma is refused, as it could be either a group or a decimal sign.
_NUMBER = re.compile(r"\+?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d{1,2})?", re.ASCII)
_DOT_AS_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}")  # such as 1.000
_ROUND_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d00")  # such as 2.500
_NAME = re.compile(r"\w[\w.@+-]{0,127}")
_KEY_HASH = re.compile(r"sha256:[0-9a-f]{64}")
_NO_LIMIT_WORDS = ("unlimited", "none")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class Secret:
    """A credential, wrapped so that no `repr` shows it."""

    value: str = field(repr=False)


@dataclass(frozen=True)
class RedisUrl:
    """A Redis URL, wrapped so that no `repr` shows a password in it."""

    value: str = field(repr=False)


class Address(NamedTuple):
    """A host and a port to listen on."""

    host: str
    port: int


def parse_number(text: str) -> Decimal:
    """Parse a number of 0 or more, exactly."""
    if not _NUMBER.fullmatch(text):
        raise ValueError(f"{quoted(text)} is not a plain number of 0 or more, such as 1000000 or 1e6")
    return Decimal(text)


def integer_parser(minimum: int, maximum: int = 10**15) -> Callable[[str], int]:
    """Make a parser of whole numbers in a range that includes both ends."""

    def parse(text: str) -> int:
        value = parse_number(text)
        if _DOT_AS_THOUSANDS.fullmatch(text):
            raise ValueError(f"{text} could be a fraction or thousands; write the digits alone")
        if value != value.to_integral_value() or not minimum <= value <= maximum:
            raise ValueError(f"{text} is not a whole number from {minimum} to {maximum:,}")
        return int(value)

    return parse


_parse_positive_integer = integer_parser(1)


def parse_limit(text: str) -> int | None:
    """Parse a whole number above 0, or `unlimited` or `none` as None."""
    if text.lower() in _NO_LIMIT_WORDS:
        return None
    return _parse_positive_integer(text)


def parse_seconds(text: str) -> float:
    """Parse a duration above 0 and of at most a day."""
    value = parse_number(text)
    if not 0 < value <= 86400:
        raise ValueError(f"{text} is not above 0 and at most 86400 seconds")
    return float(value)


def parse_price(text: str) -> Decimal:
    """Parse the price of a million tokens."""
    value = parse_number(text)
    if value > 10**6:
        raise ValueError(f"{text} is not a price of at most 1e6 for a million tokens")
    return value


def parse_weight(text: str) -> float:
    """Parse a replica's share of the traffic, relative to the others'."""
    value = parse_number(text)
    _refuse_round_thousands(text)
    if value > 10**6:
        raise ValueError(f"{text} is not a weight from 0 to 1e6")
    return float(value)


def parse_money(text: str) -> Decimal | None:
    """Parse an amount above 0 in the currency of the prices, or `unlimited` or `none` as None."""
    if text.lower() in _NO_LIMIT_WORDS:
        return None
    if not _NUMBER.fullmatch(text):
        raise ValueError(f"{quoted(text)} is not a plain amount, such as 20 or 0.50, with no sign of a currency")
    _refuse_round_thousands(text)
    value = Decimal(text)
    if not Decimal("1e-9") <= value <= 10**9:
        raise ValueError(f"{text} is not an amount from 1e-9 to 1e9")
    return value


def _refuse_round_thousands(text: str) -> None:
    if _ROUND_THOUSANDS.fullmatch(text):
        raise ValueError(f"{text} could be a fraction or thousands; write it as {text[:-2]} or {text.replace('.', '')}")


def parse_expiry(text: str) -> str:
    """Check a day, or a time in ISO 8601, and return it in one spelling."""
    try:
        moment = datetime.fromisoformat(text.upper())
        if len(text) <= len("2027-06-30"):
            return moment.date().isoformat()
        in_utc = moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC)
    except (ValueError, OverflowError):
        raise ValueError(f"{quoted(text)} is not a day or a time, such as 2027-06-30 or 2027-06-30T12:00:00Z") from None
    return in_utc.isoformat().replace("+00:00", "Z")


@lru_cache(maxsize=4096)
def expiry_time(expiry: str) -> float:
    """Return the Unix time of what `parse_expiry` gave. A day lasts to its end, in UTC."""
    start = datetime.fromisoformat(expiry).replace(tzinfo=UTC).timestamp()
    if "T" in expiry:
        return start
    return start + timedelta(days=1).total_seconds()


def parse_boolean(text: str) -> bool:
    """Parse `true`, `yes` or `on`, or their opposites, in any case."""
    if text.lower() not in _BOOLEANS:
        raise ValueError(f"{quoted(text)} is neither true nor false")
    return _BOOLEANS[text.lower()]


def parse_version(text: str) -> int:
    """Parse a file's format version, which must be the one that this release reads."""
    value = _parse_positive_integer(text)
    if value != FORMAT_VERSION:
        raise ValueError(f"this release reads version {FORMAT_VERSION}, not {value}; upgrade cachewall")
    return value


def is_name(text: str) -> bool:
    """Return whether a text could be the name of a tenant, a group or a key."""
    return _NAME.fullmatch(text) is not None


def parse_name(text: str) -> str:
    """Check the name of a tenant, a group or a key."""
    if not is_name(text):
        raise ValueError(f"{quoted(text)} is not a name: up to 128 letters, digits and . _ @ + -")
    return text


def parse_key_hash(text: str) -> str:
    """Parse the hash of an API key. The error does not repeat the text, which may be the key itself."""
    if not _KEY_HASH.fullmatch(text.lower()):
        raise ValueError("expected 'sha256:' and 64 hex digits, as `cachewall key` prints; never the key itself")
    return text.lower()


def parse_address(text: str) -> Address:
    """Parse `HOST:PORT`, or a port alone, which is then on loopback."""
    host, colon, port = text.rpartition(":")
    port_is_valid = port.isascii() and port.isdigit() and int(port) <= 65535
    host_is_missing = colon != "" and host == ""
    if not port_is_valid or host_is_missing or "/" in host:
        raise ValueError(f"{quoted(text)} is not HOST:PORT, such as 127.0.0.1:8080 or 0.0.0.0:8080")
    host = host.strip("[]")  # around an IPv6 address
    return Address(host or "127.0.0.1", int(port))


def url(text: str) -> str:
    """Check an HTTP base URL, to which paths can be added. The error does not repeat it."""
    parts = split_url(text, schemes=("http", "https"))
    if parts is None or re.search(r"[\s,]", text):
        raise ValueError("expected one URL that starts with http:// or https://")
    if parts.username is not None or parts.query or parts.fragment:
        raise ValueError("a URL here takes no user, password, query or fragment")
    return text


def parse_url_with_query(text: str) -> str:
    """Check an HTTP URL that is used as it stands, and so may have a query."""
    before_query = text.partition("?")[0]
    url(before_query)
    return text


def port_of(parts: SplitResult) -> int:
    """Return an HTTP URL's port, or else its scheme's default."""
    if parts.port:
        return parts.port
    if parts.scheme == "https":
        return 443
    return 80


def split_url(text: str, schemes: tuple[str, ...]) -> SplitResult | None:
    """Split a URL. Returns None unless it has one of the schemes, a host and, if any, a usable port."""
    try:
        parts = urlsplit(text)
        if parts.scheme in schemes and parts.hostname and parts.port != 0:
            return parts
    except ValueError:
        pass
    return None


NonNegativeInt = Annotated[int, integer_parser(0)]
PositiveInt = Annotated[int, _parse_positive_integer]
Limit = Annotated[int | None, parse_limit]
Seconds = Annotated[float, parse_seconds]
Price = Annotated[Decimal, parse_price]
Weight = Annotated[float, parse_weight]
Money = Annotated[Decimal | None, parse_money]
Expiry = Annotated[str, parse_expiry]
Version = Annotated[int, parse_version]
Name = Annotated[str, parse_name]
KeyHash = Annotated[str, parse_key_hash]
ListenAddress = Annotated[Address, parse_address]
Url = Annotated[str, url]
UrlWithQuery = Annotated[str, parse_url_with_query]
StateLocation = Path | RedisUrl  # the folder of an SQLite store, or the URL of Redis
