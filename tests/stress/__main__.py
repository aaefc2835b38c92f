"""`make stress`: the long forms. `make test` has the short ones."""

import argparse
import logging
import sys
import tempfile
import time
from pathlib import Path

from tests.stress import abuse, traffic

MOST_GROWTH = 1.1  # of the workers' memory, from the third tenth of the run to its end


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=200_000)
    parser.add_argument("--seed", type=int, default=0)
    logging.getLogger("aiohttp.server").setLevel(logging.CRITICAL)  # of the stand-ins, whose callers hang up
    options, started = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        results = traffic.run(Path(folder), options.requests, options.seed)
    if results.megabytes[-1] > MOST_GROWTH * results.megabytes[2]:
        results.problems["memory grows"] += 1
    print(f"{options.requests} requests in {time.monotonic() - started:.0f} s: {dict(results.counts)}")
    print(f"The workers' memory after each tenth, in MB: {results.megabytes}")
    print(f"Problems: {dict(results.problems) or 'none'}\n", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        endings, statuses, slowest, megabytes = abuse.run(Path(folder))
    for name, (said, seconds) in endings.items():
        print(f"{name:36} {said:14} {seconds:5.1f} s")
    print(f"{statuses.count(200)} of {len(statuses)} calls served, the slowest in {slowest:.2f} s; {megabytes:.0f} MB")
    return int(bool(results.problems) or set(statuses) != {200} or any("never" in one.said for one in endings.values()))


if __name__ == "__main__":
    sys.exit(main())
