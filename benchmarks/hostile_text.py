"""What the functions that read a tenant's or an upstream's text cost on the worst texts known, as ratios to prose.

For each text it prints the CPU time for each byte, that time as a ratio to prose, the same at ten times the size, and
the longest that another thread had to wait for the interpreter. `--megabytes 6.4` makes the larger size 64 MB.
"""

import argparse
import base64
import pydoc_data.topics
import random
import re
import string
import sys
import threading
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from benchmarks.machine import describe
from cachewall.config.policy import Redact
from cachewall.dialects.media import MediaPart, size_of
from cachewall.dialects.reasoning_state import ReasoningState
from cachewall.dialects.token_estimates import estimate_tokens
from cachewall.walls.canary import canary_of
from cachewall.walls.canary_scanner import CanaryScanner, ScanLimitError
from cachewall.walls.keyring import Keyring
from cachewall.walls.partition import Partition
from cachewall.walls.redaction import Redactor
from cachewall.walls.scrub import scrub

RANDOM = random.Random(0)
ALPHANUMERIC = string.ascii_letters + string.digits
# Python's manual, without what a detector would take a closer look at.
PROSE = re.sub(r"[^ -~\n]|@|\d{5,}", " ", "".join(pydoc_data.topics.topics.values()))
CHINESE = [chr(code) for code in range(0x4E00, 0x5A00)]
KEYRING = Keyring("benchmark")
PARTITION = Partition("a", ("tenant", "a"))
OWN = canary_of(PARTITION, KEYRING)
ECHOED = canary_of(Partition("b", ("tenant", "b")), KEYRING)

# Each text is made of one unit, over and over, or of what a function returns each time that it is called.
Unit = str | Callable[[], str]


def some(characters, count):
    return "".join(RANDOM.choices(characters, k=count))


def digits(count):
    return some(string.digits, count)


def one_of(*units):
    return lambda: RANDOM.choice(units)


def text_of(unit, size, start="", end=""):
    """Return about `size` bytes of the unit. Past a megabyte, random units repeat."""
    if callable(unit):
        pieces = []
        length = 0
        while length < min(size, 1_000_000):
            pieces.append(unit())
            length += len(pieces[-1])
        unit = "".join(pieces)
    characters = size * len(unit) // len(unit.encode())
    return start + (unit * (characters // len(unit) + 1))[:characters] + end


REDACTED_UNITS: dict[str, Unit] = {
    "prose": PROSE,
    "prose with an address in every 2 KB": lambda: PROSE[(at := RANDOM.randrange(len(PROSE))) : at + 2000] + " a@b.cc ",
    "prose with a card in every 2 KB": PROSE[:2000] + " 4111 1111 1111 1111 ",
    "Chinese characters": lambda: some(CHINESE, 20) + "。",
    "'4111 '": "4111 ",
    "'4242 ', a card at each group": "4242 ",
    "random groups of four digits": lambda: digits(4) + " ",
    "random groups and separators": lambda: digits(RANDOM.choice([4, 4, 4, 4, 1, 2, 3, 5, 6, 13])) + some(" -\xa0", 1),
    "valid cards": "4111111111111111,",
    "valid cards in groups": "4111-1111-1111-1111,",
    "random whole numbers": lambda: "4" + digits(12) + ",",
    "escaped numbers": lambda: f"%204{digits(3)} {digits(4)} {digits(4)} {digits(1)}",
    "'%252525'": "%" + "25" * 500 + ".",
    "e-mail addresses": "a@b.cc ",
    "e-mail addresses, not ASCII": "é@b.cc ",
    "e-mail addresses among escapes": "\\na@b.cc",
    "'a@'": "a@",
    "random letters, dots and '@'": lambda: chr(RANDOM.randrange(0x80, 0x3000)) + some("a.@1", 1),
    "keys": lambda: f"xoxb-{some(ALPHANUMERIC, 10)} ",
    "keys, far apart": lambda: f"sk-{some(ALPHANUMERIC, 20)}{' a' * 125} ",
    "starts of keys, for RE2's cache": lambda: some(["_cw_", "-AIza", "-pypi-", "_", "-", "a", "_SG."], 9) + " ",
    "named secrets": lambda: f"apikey={some(ALPHANUMERIC, 32)} ",
    "JWTs and their starts": one_of("eyJ", "eyJaaaaaaaaaa.", " "),
    "passwords": "a://:b@",
    "PEM headers": "-----BEGIN PRIVATE KEY-----",
    "private keys": "-----BEGIN PRIVATE KEY-----aaaaaaaaaaaaaaaa",
    "escapes": one_of("\\n", "%20", "=3D", "\x1b[0m", "\\u0020", "_"),
    "all kinds": one_of(
        *("a@b.cc ", "é@b.cc ", "a://:b@ ", "xoxb-aaaaaaaaaa ", "4242 4242 4242 4242 ", "%204111111111111111 "),
        *("apikey=" + "a" * 32, "eyJaaaaaaaaaa." * 3, "-----BEGIN PRIVATE KEY-----"),
    ),
}
ONE_LONG_MATCH = {
    "one long key": ("a", "sk-", ""),
    "one long named secret": ("a", "apikey=", ""),
    "one long password": ("é", "a://:", "@"),
    "one long address": ("é", "", "@b.cc"),
    "one long escaped fraction": ("1", "%201.", ""),
}
SCANNED_UNITS: dict[str, Unit] = {
    "prose": PROSE,
    "'z '": "z ",
    "'zq'": "zq",
    "'zqx'": "zqx",
    "'zqx' and the key's digit": OWN[:4],
    "'zqx' and random digits": lambda: "zqx" + some(string.digits.replace(OWN[3], ""), 21),
    "near-canaries, which stop the reply": lambda: OWN[:4] + digits(20),
    "separators": "z" + " " * 32 + "q" + "\\n" * 32 + "x" + "-" * 32,
    "escapes": "z\\n\\t",
    "not ASCII": "z\u200bé😀",
    "its own canary": OWN,
    "its own canary, spaced out": lambda: "".join(letter + some(["", "", " ", "\\n"], 1) for letter in OWN),
    "its own canary among starts": OWN + OWN[:4] * 500,
    "an echoed canary": ECHOED,
}


class Case(NamedTuple):
    """A call to be measured, and the bytes of its input."""

    call: Callable[[], Any]
    size: int


def on_text(function, unit, start="", end=""):
    def make(size):
        text = text_of(unit, size, start, end)
        return Case(partial(function, text), len(text.encode()))

    return make


def on_strings(function, unit):
    """Measure a function of many short strings. Each counts with the quotes and the comma that it has in JSON."""

    def make(size):
        strings = text_of(unit, size).split("|")
        return Case(partial(function, strings), sum(len(item.encode()) + 3 for item in strings))

    return make


def new_scanner(request=b""):
    return CanaryScanner(KEYRING, PARTITION, request + ECHOED.encode())


def scan_whole(text):
    with suppress(ScanLimitError):
        new_scanner().whole(text)


def scan_encoded(unit):
    def check(encoded):
        with suppress(ScanLimitError):
            new_scanner().check(encoded)

    return lambda size: Case(partial(check, text_of(unit, size).encode()), size)


def scan_echo(unit):
    return lambda size: Case(partial(lambda body: new_scanner(body).whole(ECHOED), text_of(unit, size).encode()), size)


def scan_stream(unit, piece_length, channels=1):
    """Measure a stream. Each piece counts with the 100 bytes that an event has around it, at the least."""

    def feed(pieces):
        scanner = new_scanner()
        for number, piece in enumerate(pieces):
            scanner.feed(number % channels, piece)
            if channels > 1 and scanner.holding:
                scanner.flush(lambda _: True)

    def make(size):
        text = text_of(unit, size * piece_length // (piece_length + 100))
        pieces = [text[start : start + piece_length] for start in range(0, len(text), piece_length)]
        return Case(partial(feed, pieces), size)

    return make


def on_media(kind, unit, start=b"", part_bytes=None):
    def make(size):
        data = start + unit * ((part_bytes or size) * 3 // 4 // len(unit))
        parts = [MediaPart(kind, base64.b64encode(data).decode())] * (size // (part_bytes or size))
        return Case(lambda: [size_of(part) for part in parts], sum(len(part.value) for part in parts))

    return make


def unpack(value):
    with suppress(ValueError):
        ReasoningState(is_plain=False).unpack(value)


def on_packed(unit):
    """Measure unpacking, for each byte that is unpacked: at most 8 MiB, whatever the size of the value."""

    def make(size):
        packed = zlib.compress(text_of(unit, size).encode(), 1)
        value = "sglang-reasoning-v1." + base64.urlsafe_b64encode(packed).decode()
        return Case(partial(unpack, value), min(size, 8 * 1024 * 1024))

    return make


def groups():
    """Return, for each function, how to make each of its cases at a given size. The first is the ordinary one."""
    redactor = Redactor(Redact(("secrets", "cards", "emails")))
    with_pattern = Redactor(Redact((), (r"\d", r"(?i)acme-\d+")))
    strings = {
        "words": lambda: some(string.ascii_lowercase, 7) + "|",
        "letters": "a|",
        "addresses": "a@b.cc|",
        "cards": "4111 1111 1111 1111|",
    }
    texts = {"prose": PROSE, "random": lambda: some(string.printable, 100), "spaces": " ", "not ASCII": "aé😀"}
    return {
        "redact": {name: on_text(redactor.apply, unit) for name, unit in REDACTED_UNITS.items()}
        | {name: on_text(redactor.apply, *parts) for name, parts in ONE_LONG_MATCH.items()},
        "redact strings together": {name: on_strings(redactor.apply_all, unit) for name, unit in strings.items()},
        "redact strings singly": {
            name: on_strings(lambda items: [redactor.apply(item) for item in items], unit)
            for name, unit in strings.items()
        },
        "redact a pattern": {
            "no match": on_text(with_pattern.apply, "Some words. "),
            "a match in 7 bytes": on_text(with_pattern.apply, "Word 1 "),
            "a match at each byte": on_text(with_pattern.apply, "1"),
        },
        "scan": {name: on_text(scan_whole, unit) for name, unit in SCANNED_UNITS.items()},
        "scan encoded": {name: scan_encoded(unit) for name, unit in SCANNED_UNITS.items()},
        "scan a request for an echo": {"prose": scan_echo(PROSE), "starts of canaries": scan_echo(OWN[:4])},
        "scan a stream": {
            "prose": scan_stream(PROSE, 4),
            "'z', at each character": scan_stream("z", 1),
            "starts, at each character": scan_stream(OWN[:4], 1),
            "long gaps, at each character": scan_stream("".join(letter + "\\n" * 32 for letter in OWN[:4]), 1),
            "long gaps, at each letter": scan_stream("".join(letter + "\\n" * 32 for letter in OWN[:4]), 65),
            "10,000 channels": scan_stream("z", 1, channels=10_000),
        },
        "estimate_tokens": {name: on_text(estimate_tokens, unit) for name, unit in texts.items()},
        "media": {
            "a file": on_media("file", PROSE[:3000].encode()),
            "a PDF of pages": on_media("file", b"/Type/Page "),
            "a PDF of other types": on_media("file", b"/Type        "),
            "a JPEG of empty segments": on_media("image", b"\xff\xe0\x00\x02", b"\xff\xd8"),
            "small JPEGs of empty segments": on_media("image", b"\xff\xe0\x00\x02", b"\xff\xd8", 100_000),
            "small JPEGs of padding": on_media("image", b"\xff", b"\xff\xd8", 100_000),
            "tiny GIFs": on_media("image", b"\x01", b"GIF89a", 8),
        },
        "unpack reasoning": {name: on_packed(unit) for name, unit in texts.items()},
        "pack reasoning": {name: on_text(ReasoningState(is_plain=False).pack, unit) for name, unit in texts.items()}
        | {"two letters at random": on_text(ReasoningState(is_plain=False).pack, lambda: some("ab", 100))},
        "scrub": {
            "prose": on_text(lambda text: scrub(text, [OWN]), PROSE),
            "with many secrets": on_strings(partial(scrub, PROSE), lambda: some(ALPHANUMERIC, 40) + "|"),
        },
    }


def cpu_ns_per_byte(case, repeats):
    times = []
    for _ in range(repeats):
        started = time.thread_time_ns()
        case.call()
        times.append(time.thread_time_ns() - started)
    return min(times) / case.size


def longest_wait_ms(case):
    """Return the most CPU time that the call used, on a thread, between two turns of this thread."""
    results = []
    done = threading.Event()
    may_exit = threading.Event()

    def work():
        try:
            results.append(case.call())
        finally:
            done.set()
        may_exit.wait()

    worker = threading.Thread(target=work)
    worker.start()
    clock = time.pthread_getcpuclockid(worker.ident)
    longest = previous = 0
    while not done.wait(0.0005):
        used = time.clock_gettime(clock)
        longest, previous = max(longest, used - previous), used
    longest = max(longest, time.clock_gettime(clock) - previous)
    may_exit.set()
    worker.join()
    return longest * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="measure only the functions whose names start with one of these")
    parser.add_argument("--megabytes", type=float, default=0.2, help="the smaller size")
    options = parser.parse_args()
    size = int(options.megabytes * 1e6)
    sys.setswitchinterval(0.001)
    print(describe())
    for function, cases in groups().items():
        if options.only and not function.startswith(tuple(options.only)):
            continue
        print(f"\n{function:40} ns a byte  to the first  at 10x size  longest wait")
        ordinary = None
        for name, make in cases.items():
            cost = cpu_ns_per_byte(make(size), repeats=3)
            ordinary = ordinary or cost
            larger = make(10 * size)
            growth = cpu_ns_per_byte(larger, repeats=1) / cost
            print(f"  {name:38} {cost:9.1f} {cost / ordinary:13.1f} {growth:12.2f} {longest_wait_ms(larger):10.1f} ms")


if __name__ == "__main__":
    main()
