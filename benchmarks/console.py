"""Measure how long each page of the console takes with 5,000 tenants, all of which have sent requests today."""

import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from benchmarks.machine import describe
from tests.support.deployment import ADMIN, Caller, Deployment
from tests.support.redis import RedisServer
from tests.support.standin import StandIn

TENANTS = [f"tenant-{number:04}" for number in range(5000)]
MODELS = ("chat", "code")
LOADS = 20
VIEWS = (
    "",
    "tenants",
    "tenants?q=held",
    "tenant?name=tenant-0042",
    "models",
    "model?name=chat",
    "replicas",
    "incidents",
)


def time_page(gateway: Caller, view: str) -> list[float]:
    """Return the milliseconds of each of several loads."""
    times_ms = []
    for _ in range(LOADS):
        started = time.perf_counter()
        gateway.admin(f"/{view}").raise_for_status()
        times_ms.append(1000 * (time.perf_counter() - started))
    return times_ms


def measure(folder: Path, workers: int) -> None:
    """Print each page's median and slowest time. More than one worker share Redis."""
    with ExitStack() as stack:
        upstream = stack.enter_context(StandIn())
        settings = {"admin": ADMIN, "models": {model: {"upstream": "pool", "prices": {"input": 1}} for model in MODELS}}
        if workers > 1:
            settings["state"] = stack.enter_context(RedisServer(folder)).url
        tenants = {tenant: {} for tenant in TENANTS}
        deployment = Deployment(
            folder, upstream.url, tenants=tenants, settings=settings, without=["probes"], quick_hold=True
        )
        gateway = stack.enter_context(deployment.serving("--workers", str(workers)))
        with ThreadPoolExecutor(16) as pool:
            for model in MODELS:
                list(
                    pool.map(lambda tenant, model=model: gateway.chat(tenant, model=model).raise_for_status(), TENANTS)
                )
        time.sleep(5)  # Each worker writes its figures.
        print(f"Workers: {workers}. Requests counted: {gateway.admin('/api/status').json()['traffic']['requests']}")
        for view in VIEWS:
            times_ms = time_page(gateway, view)
            print(f"  /{view}: median {statistics.median(times_ms):.0f} ms, slowest {max(times_ms):.0f} ms", flush=True)


def main() -> None:
    """Measure one worker on SQLite, and two on Redis."""
    print(describe())
    for workers in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(folder), workers)


if __name__ == "__main__":
    main()
