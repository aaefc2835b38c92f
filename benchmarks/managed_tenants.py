"""Measure what 50,000 managed tenants cost: the start, a request, and the time until a change holds.

A request is compared with one to a gateway that has two managed tenants. It needs `wrk` and nginx, as `gateway_speed`.
"""

import argparse
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks import gateway_peers as peers
from benchmarks.gateway_speed import CASES, Contender, measure
from benchmarks.machine import allow_many_connections, describe
from tests.support.deployment import Deployment
from tests.support.managed import WITH_API, add_key, api, call
from tests.support.redis import RedisServer

CHANGES = 10
AGREEING_CALLS = 20  # in a row, each on a new connection, so that they reach both workers


def compare_requests(root: Path, upstream_url: str, tenants: int, rounds: int, *, redis: bool) -> None:
    """Print the start and the CPU time of a 1 KB request, with two tenants and with many."""
    with ExitStack() as stack:
        few, many = (
            peers.start_cachewall(
                stack, Path(tempfile.mkdtemp(dir=root)), upstream_url, tenants=count, managed=True, redis=redis
            )
            for count in (2, tenants)
        )
        print(
            f"  ready in {many.ready_seconds:.2f} s with {many.megabytes():.0f} MB; with two, {few.ready_seconds:.2f} s"
        )

        def cpu_ms(gateway: peers.RunningServer, calling: int) -> float:
            return measure(gateway, Contender(peers.start_cachewall, calling), CASES[0], seconds=3).cpu_ms

        for calling in (tenants, 2):  # The second shows whether the first has left anything behind.
            pairs = [(cpu_ms(few, 2), cpu_ms(many, calling)) for _ in range(1 + rounds)][1:]  # The first warms up.
            ratio = statistics.median(with_many / with_few for with_few, with_many in pairs)
            base_ms = statistics.median(with_few for with_few, _ in pairs)
            print(f"  a request, while {calling} call in turn: {ratio:.2f} times {base_ms:.2f} ms", flush=True)


def time_changes(folder: Path, upstream_url: str, tenants: int) -> None:
    """Print how long a revocation takes to be acknowledged, and to hold in both of two workers."""
    with RedisServer(folder) as redis:
        settings = WITH_API | {"state": redis.url}
        deployment = Deployment(folder, upstream_url, tenants={}, settings=settings, without=("probes",))
        peers.import_tenants(deployment, tenants)
        acknowledged_s = []
        held_s = []
        with deployment.serving("--workers", "2") as gateway:
            for number in range(CHANGES):
                key = add_key(gateway, "t0", f"key-{number}")
                while any(call(gateway, key).status_code != 200 for _ in range(AGREEING_CALLS)):
                    time.sleep(0.05)
                started = last_accepted = time.monotonic()
                api(gateway, "DELETE", f"/tenants/t0/keys/key-{number}").raise_for_status()
                acknowledged_s.append(time.monotonic() - started)
                while any(call(gateway, key).status_code != 401 for _ in range(AGREEING_CALLS)):
                    last_accepted = time.monotonic()
                held_s.append(last_accepted - started)
    print(f"Two workers: a revocation is acknowledged in {statistics.median(acknowledged_s):.2f} s at the median,")
    print(f"  and the key was last accepted {max(held_s):.2f} s after the call, in the slowest of {CHANGES}")


def main() -> None:
    """Run on each store."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tenants", type=int, default=50_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    allow_many_connections()
    print(describe())
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        upstream_url = peers.start_upstream(stack, root) + "/whole/v1"
        for redis in (False, True):
            print("Redis" if redis else "SQLite")
            compare_requests(root, upstream_url, options.tenants, options.rounds, redis=redis)
        time_changes(Path(tempfile.mkdtemp(dir=root)), upstream_url, options.tenants)


if __name__ == "__main__":
    main()
