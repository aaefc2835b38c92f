"""`make stress`: the long forms, with the bounds on time that the tests leave out. It needs Linux."""

import argparse
import logging
import sys
import tempfile
import time
from pathlib import Path

from tests.stress import abuse, abusers, backend_abuse, growth, traffic
from tests.stress.costly_inputs import EXCHANGES

MOST_GROWTH = 1.1  # of the workers' memory, from the third tenth of the run to its end
MOST_P99_S = 0.25  # of the quiet tenant
MOST_DELAY_S = 2  # until a revocation or a quarantine holds
MIB = 2**20


def run_traffic(folder, options):
    started = time.monotonic()
    results = traffic.run(folder, options.requests, options.seed)
    print(f"{options.requests} requests in {time.monotonic() - started:.0f} s: {dict(results.counts)}")
    print(f"The workers' memory after each tenth, in MB: {results.megabytes}")
    print(f"CPU for each request, in ms: {results.cpu_ms}")
    yield from results.problems
    if results.megabytes[-1] > MOST_GROWTH * results.megabytes[2]:
        yield "memory grows"


def run_abuse(folder, options):
    print(f"{'':44} {'It got':12} {'Calls':>5} {'Lost':>4} {'p50 ms':>6} {'p99 ms':>6} {'Max ms':>6} {'MiB':>5}")
    with abuse.target(folder, scale=10) as target, target.with_quiet_tenant():
        for name, start in target.abuses.items():
            if name in EXCHANGES:
                abusers.costly_request(name, 10)
            outcome = target.observe(start())
            yield from judge(name, outcome.said, outcome)
            yield from abusers.unexpected({name: outcome.said})
        siege = target.besiege()
    yield from judge("all at once", "", siege.outcome)
    yield from (
        f"{name}, among the others: {said}" for name, said in abusers.unexpected(siege.said, all_at_once=True).items()
    )
    print(f"A revoked key was last accepted after {siege.revoked_after_s:.1f} s.")
    print(f"A quarantined replica was last used after {siege.quarantined_after_s:.1f} s.")
    if max(siege.revoked_after_s, siege.quarantined_after_s) > MOST_DELAY_S:
        yield "a revocation or a quarantine was late"


def judge(name, said, outcome):
    milliseconds = " ".join(f"{outcome.percentile(percent) * 1000:6.0f}" for percent in (50, 99, 100))
    print(f"{name:44} {said:12} {len(outcome.calls):5} {outcome.lost:4} {milliseconds} {outcome.peak_bytes // MIB:5}")
    if outcome.lost or outcome.percentile(99) > MOST_P99_S:
        yield f"the quiet tenant suffered from {name}"
    if outcome.peak_bytes > abuse.MEMORY_CAP_BYTES:
        yield f"too much memory for {name}"


def run_growth(folder, options):
    print(f"{'':44} {'CPU s':>6} {'10 times':>8} {'MiB':>6} {'10 times':>8}")
    with abuse.target(folder, scale=10) as target:
        results = growth.run(target)
    for name, result in results.items():
        usual, tenfold = result
        memory = f"{usual.memory_bytes // MIB:6} {tenfold.memory_bytes // MIB:8}"
        print(f"{name:44} {usual.cpu_seconds:6.2f} {tenfold.cpu_seconds:8.2f} {memory}")
        if not result.is_linear:
            yield f"the cost of {name} grows faster than its size"


def run_backend(folder, options):
    results = backend_abuse.run(folder)
    print(backend_abuse.report(results))
    if set(results.statuses) != {200}:
        yield "the backend's quiet owner lost a request"
    if results.leftover_processes:
        yield "a helper process outlived the backend"
    yield from (f"{name} never ended" for name, ending in results.endings.items() if "never ended" in ending.said)


PARTS = {"traffic": run_traffic, "abuse": run_abuse, "growth": run_growth, "backend": run_backend}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=200_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=PARTS, action="append")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    logging.getLogger("aiohttp.server").setLevel(logging.CRITICAL)  # of the stand-ins, whose callers hang up
    problems = []
    for name in options.only or PARTS:
        with tempfile.TemporaryDirectory() as folder:
            problems += PARTS[name](Path(folder), options)
        print()
    print(f"Problems: {'; '.join(problems) or 'none'}")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
