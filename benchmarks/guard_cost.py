"""What the backend's guards cost: throughput with them against without, and the time spent inside them.

The difference is smaller than a shared machine's noise, so the time inside them is the finer measure.
"""

import argparse
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pkgutil import resolve_name
from unittest.mock import patch

from benchmarks.machine import describe
from cachewall_backend.engine.capacity import Capacity
from cachewall_backend.engine.engine import Engine
from cachewall_backend.engine.loading import load_engine
from cachewall_backend.settings import Settings
from tests.support.guards import GUARDS, without
from tests.support.model import MODEL, serve_engine
from tests.support.split import serve_split
from tests.support.tiny import complete

STREAMS, PROMPT, OUTPUT = 16, 128, 64
CHECKSUMS = ["kv_transfer.receiver.checksum_of", "kv_transfer.sender.checksum_of"]
GUARD_CODE = [
    *CHECKSUMS,
    *(f"memory.stamps.Stamps.{name}" for name in ("violations", "is_written", "record_write")),
    *(f"memory.pool.PagePool.{name}" for name in ("begin_write", "check_idle", "expire")),
    "memory.store.KVStore.zero",
    "engine.transfer.Transfer.begin_write",
]


def timed(function, spent: list[float]):
    def wrapper(*args):
        started = time.thread_time()
        try:
            return function(*args)
        finally:
            spent.append(time.thread_time() - started)

    return wrapper


def run(loaded, *, split: bool, guarded: bool) -> tuple[float, float]:
    """The seconds that a batch takes, and those inside the guards. Unsalted, so every page is zeroed as it ends."""

    def engine() -> Engine:
        return Engine(loaded.model, loaded.tokenizer, Capacity(4096, 4096, STREAMS, 0, 256))

    spent, prompts = [], [random.choices(range(300, 30000), k=PROMPT) for _ in range(STREAMS)]
    with ExitStack() as stack:
        stack.enter_context(without(*() if guarded else GUARDS))
        for name in (f"cachewall_backend.{name}" for name in (GUARD_CODE if guarded else CHECKSUMS)):
            stack.enter_context(patch(name, timed(resolve_name(name), spent) if guarded else lambda *_: b""))
        backend = (
            stack.enter_context(serve_split(engine(), engine()))[0]
            if split
            else stack.enter_context(serve_engine(engine()))
        )
        callers, started = stack.enter_context(ThreadPoolExecutor(STREAMS)), time.perf_counter()
        assert all(reply.is_success for reply in callers.map(lambda one: complete(backend, one, OUTPUT, None), prompts))
        return time.perf_counter() - started, sum(spent)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=6)
    rounds, loaded = parser.parse_args().rounds, load_engine(Settings(MODEL, kv_tokens=16, device="cpu"))
    print(f"{describe()}; {STREAMS} streams, {PROMPT} in and {OUTPUT} out")
    for name, split in (("One process", False), ("Split", True)):
        ratios, shares = [], []
        for number in range(rounds):
            times = {
                guarded: run(loaded, split=split, guarded=guarded) for guarded in (number % 2 == 0, number % 2 == 1)
            }
            ratios.append(times[False][0] / times[True][0])
            shares.append(times[True][1] / times[True][0])
        print(
            f"{name}: throughput with the guards is {statistics.median(ratios):.3f} of that without "
            f"({min(ratios):.2f} to {max(ratios):.2f}); {statistics.median(shares):.1%} of the time is inside them"
        )


if __name__ == "__main__":
    main()
