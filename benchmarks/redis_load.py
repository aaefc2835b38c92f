"""Measure what a request costs Redis: round trips, commands and processor time.

The commands include those that scripts run. The figures come from Redis's own counters, while `wrk` sends 1 KB requests
to one worker as in `gateway_speed`. The gateway's processor time is given beside that of one with the embedded store.
"""

import argparse
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import psutil
from redis import Redis

from benchmarks import gateway_peers as peers
from benchmarks.gateway_speed import CASES, Contender, measure
from benchmarks.machine import describe


class Traffic(NamedTuple):
    """Who sends the requests."""

    name: str
    tenants: int
    connections: int
    limits: dict[str, int]  # beyond the usual ones


class Counters(NamedTuple):
    """What Redis has done."""

    round_trips: float
    commands: float
    cpu_seconds: float


TRAFFIC = [
    Traffic("2 busy tenants", tenants=2, connections=32, limits={}),
    Traffic(
        "the same, with budgets", tenants=2, connections=32, limits={"tokens_per_day": 10**13, "cost_per_day": 10**6}
    ),
    Traffic("5,000 tenants in turn", tenants=5000, connections=32, limits={}),
    Traffic("limits too low for an allowance", tenants=2, connections=24, limits={"concurrency": 30}),
]


def read_counters(redis: Redis) -> Counters:
    """Return Redis's counters. It makes one write to a socket for each round trip."""
    info = redis.info()
    cpu_seconds = info["used_cpu_sys"] + info["used_cpu_user"]
    return Counters(info["total_writes_processed"], info["total_commands_processed"], cpu_seconds)


def counters_since(redis: Redis, before: Counters, divisor: float) -> Counters:
    """Return how far each counter has risen, divided by a number of requests or seconds."""
    return Counters._make((now - then) / divisor for now, then in zip(read_counters(redis), before, strict=True))


def run_traffic(traffic: Traffic, upstream_url: str, root: Path, seconds: int) -> None:
    """Send one sort of traffic to a gateway with each store, and print a row."""
    case = CASES[0]._replace(connections=traffic.connections)
    contender = Contender(peers.start_cachewall, tenants=traffic.tenants)
    with ExitStack() as stack, patch.dict(peers.LIMITS, traffic.limits):
        embedded, shared = (
            peers.start_cachewall(
                stack, Path(tempfile.mkdtemp(dir=root)), upstream_url, tenants=traffic.tenants, redis=has_redis
            )
            for has_redis in (False, True)
        )
        gateway_pid, redis_pid = shared.pids
        port = next(each.laddr.port for each in psutil.Process(redis_pid).net_connections())
        redis = stack.enter_context(Redis("127.0.0.1", port))
        shared = shared._replace(pids=[gateway_pid])
        for gateway in (shared, embedded):
            measure(gateway, contender, case, seconds)  # to warm up

        before = read_counters(redis)
        embedded_ms = measure(embedded, contender, case, seconds).cpu_ms
        idle = counters_since(redis, before, seconds)
        before, records_before = read_counters(redis), redis.zcard("cachewall:requests")
        shared_ms = measure(shared, contender, case, seconds).cpu_ms
        time.sleep(0.5)  # for the last reports
        requests = redis.zcard("cachewall:requests") - records_before
        each = counters_since(redis, before, requests)
        record_bytes = redis.memory_usage("cachewall:requests", samples=0) / (records_before + requests)

    print(f"{traffic.name}, at {requests / seconds:.0f} requests a second, with {record_bytes:.0f} bytes a record")
    print(f"  a request: {each.round_trips:.2f} round trips, {each.commands:.1f} commands,", end=" ")
    print(f"{1000 * each.cpu_seconds:.3f} ms of Redis's CPU")
    print(f"  the gateway's CPU: {shared_ms:.2f} ms, and {embedded_ms:.2f} ms with the embedded store")
    print(f"  an idle second: {idle.round_trips:.0f} round trips, {idle.commands:.0f} commands", flush=True)


def main() -> None:
    """Run the chosen sorts of traffic."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=5)
    parser.add_argument("--case", default="", metavar="TEXT", help="run only the traffic whose name contains this")
    options = parser.parse_args()
    print(describe())
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        upstream_url = peers.start_upstream(stack, root) + "/whole/v1"
        for traffic in TRAFFIC:
            if options.case in traffic.name:
                run_traffic(traffic, upstream_url, root, options.seconds)


if __name__ == "__main__":
    main()
