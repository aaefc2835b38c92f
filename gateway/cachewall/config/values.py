"""The scalar types of the schema. Each parser takes the text as typed and raises `ValueError`."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Annotated, NamedTuple
from urllib.parse import urlsplit

from cachewall.config.problems import quoted

FORMAT_VERSION = 1

# Digits may be grouped by underscores; a comma could be either a group or a decimal sign.
_NUMBER = re.compile(r"\+?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d{1,2})?", re.ASCII)
_NAME = re.compile(r"\w[\w.@+-]{0,127}")
_KEY_HASH = re.compile(r"sha256:[0-9a-f]{64}")
_BOOLEANS = dict.fromkeys(["true", "yes", "on"], True) | dict.fromkeys(["false", "no", "off"], False)


@dataclass(frozen=True)
class Secret:
    value: str = field(repr=False)


@dataclass(frozen=True)
class RedisUrl:
    value: str = field(repr=False)  # it may hold a password


class Address(NamedTuple):
    host: str
    port: int


def number(text: str) -> Decimal:
    if not _NUMBER.fullmatch(text):
        raise ValueError(f"{quoted(text)} is not a plain number of 0 or more, such as 1000000 or 1e6")
    return Decimal(text)


def whole(least: int, most: int = 10**15) -> Callable[[str], int]:
    def parse(text: str) -> int:
        value = number(text)
        if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text):
            raise ValueError(f"{text} could be a fraction or thousands; write the digits alone")
        if value != value.to_integral_value() or not least <= value <= most:
            raise ValueError(f"{text} is not a whole number from {least} to {most:,}")
        return int(value)

    return parse


def limit(text: str) -> int | None:
    return None if text.lower() in ("unlimited", "none") else whole(1)(text)


def seconds(text: str) -> float:
    if not 0 < (value := number(text)) <= 86400:
        raise ValueError(f"{text} is not above 0 and at most 86400 seconds")
    return float(value)


def price(text: str) -> Decimal:
    if (value := number(text)) > 10**6:
        raise ValueError(f"{text} is not a price of at most 1e6 for a million tokens")
    return value


def boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise ValueError(f"{quoted(text)} is neither true nor false")
    return _BOOLEANS[text.lower()]


def version(text: str) -> int:
    if (value := whole(1)(text)) != FORMAT_VERSION:
        raise ValueError(f"this release reads version {FORMAT_VERSION}, not {value}; upgrade cachewall")
    return value


def name(text: str) -> str:
    if not _NAME.fullmatch(text):
        raise ValueError(f"{quoted(text)} is not a name: up to 128 letters, digits and . _ @ + -")
    return text


def key_hash(text: str) -> str:
    if not _KEY_HASH.fullmatch(text.lower()):
        raise ValueError("expected 'sha256:' and 64 hex digits, as `cachewall key` prints; never the key itself")
    return text.lower()


def address(text: str) -> Address:
    host, colon, port = text.rpartition(":")
    if not (port.isascii() and port.isdigit()) or int(port) > 65535 or "/" in host or (colon and not host):
        raise ValueError(f"{quoted(text)} is not HOST:PORT, such as 127.0.0.1:8080 or 0.0.0.0:8080")
    return Address(host.strip("[]") or "127.0.0.1", int(port))


def redis_url(text: str) -> RedisUrl:
    try:
        parts = urlsplit(text)
        valid = parts.scheme in ("redis", "rediss") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not re.fullmatch(r"(/\d*)?", parts.path) or parts.fragment:
        raise ValueError(
            "expected a folder, or redis://[USER:PASSWORD@]HOST[:PORT][/DB] with the password percent-encoded"
        )
    return RedisUrl(parts.scheme + text[len(parts.scheme) :])


def url(text: str) -> str:
    try:
        parts = urlsplit(text)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or re.search(r"[\s,]", text):
        raise ValueError("expected one URL that starts with http:// or https://")
    if parts.username is not None or parts.query or parts.fragment:
        raise ValueError("a URL here takes no user, password, query or fragment")
    return text


Count = Annotated[int, whole(0)]
Positive = Annotated[int, whole(1)]
Limit = Annotated[int | None, limit]
Seconds = Annotated[float, seconds]
Price = Annotated[Decimal, price]
StateLocation = Path | RedisUrl
Version = Annotated[int, version]
Name = Annotated[str, name]
KeyHash = Annotated[str, key_hash]
Listen = Annotated[Address, address]
Url = Annotated[str, url]
PageUrl = Annotated[str, lambda text: url(text.partition("?")[0]) and text]
