"""100 MB of ordinary prose and code through the canary scan, in chunks the size of tokens."""

import re
import sysconfig
import time
from pathlib import Path

from benchmarks.machine import describe
from cachewall.walls.canary_scanner import CanaryScanner
from cachewall.walls.keyring import Keyring
from cachewall.walls.partition import Partition

TOTAL_BYTES = 100_000_000
TOKEN = re.compile(r"\s*\w{1,6}|\s*\W", re.DOTALL)


def texts():
    """Python's library and the installed packages: code, docstrings, READMEs and licences."""
    for root in ("stdlib", "purelib"):
        for path in sorted(Path(sysconfig.get_path(root)).rglob("*")):
            if (path.suffix in (".py", ".md", ".rst", ".txt") or path.name == "METADATA") and path.is_file():
                yield path.read_text(errors="replace")


def main() -> None:
    keyring, partition = Keyring("benchmark"), Partition("a", ("tenant", "a"))
    size = chunks = delayed = changed = seconds = 0
    for text in texts():
        pieces, scanner = TOKEN.findall(text), CanaryScanner(keyring, partition, b"")
        started = time.perf_counter()
        passed = [scanner.feed(0, piece) for piece in pieces]  # An alarm would raise.
        seconds += time.perf_counter() - started
        delayed += sum(map(str.__ne__, passed, pieces))
        changed += "".join(passed + [tail for _, tail in scanner.flush(lambda _: True)]) != "".join(pieces)
        size, chunks = size + len(text.encode()), chunks + len(pieces)
        if size >= TOTAL_BYTES:
            break
    print(describe())
    print(f"{size / 1e6:.0f} MB in {chunks} chunks: no alarm, {changed} files changed")
    print(f"{seconds / chunks * 1e6:.2f} µs a chunk; {delayed / chunks:.2%} of chunks were touched by a held-back tail")


if __name__ == "__main__":
    main()
