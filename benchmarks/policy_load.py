"""Measures how long 5,000 policies take to load, and how soon a key that is revoked among them stops working.

The revocations are timed on `cachewall serve`. With `--busy`, each worker also has four threads and an event loop that
never rest.
"""

import argparse
import asyncio
import itertools
import json
import socket
import statistics
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path

import httpx
import psutil
import yaml

from benchmarks.machine import describe
from cachewall.cli import serve
from cachewall.config.load import load_config
from cachewall.tenants.snapshot import ConfigSnapshot
from tests.support.deployment import Deployment, key_of
from tests.support.redis import RedisServer
from tests.support.servers import eventually, process
from tests.support.standin import StandIn

POLICY_COUNT = 5000
ROUNDS = 3
BUSY_THREADS = 4
REFUSALS_IN_A_ROW = 12  # on new connections, so that every worker is asked
POLICY = {
    "profile": "team",
    "models": ["chat"],
    "cache": {"scope": "user"},
    "redact": {"patterns": ["ACME-[0-9]{6}"]},
    "limits": {"requests_per_minute": 600, "tokens_per_minute": 1000000, "tokens_per_month": 10**9},
}


def time_loading(config_path: Path) -> float:
    """Return the seconds that a gateway takes to load and check the configuration, as at its start."""
    started = time.perf_counter()
    ConfigSnapshot(load_config(config_path))
    return time.perf_counter() - started


def time_parsing(files: list[Path]) -> float:
    """Return the seconds that libyaml takes to read and parse the files."""
    started = time.perf_counter()
    _documents = [yaml.load(file.read_bytes(), yaml.CSafeLoader) for file in files]  # kept, as the policies are
    return time.perf_counter() - started


def serve_busily(config_path: Path, workers: int) -> None:
    """Run `cachewall serve`, with threads and an event loop that compete for the interpreter in each worker."""

    def spin(until: float = float("inf")) -> None:
        while time.monotonic() < until:
            pass

    def keep_the_loop_busy() -> None:
        spin(until=time.monotonic() + 0.002)
        asyncio.get_running_loop().call_soon(keep_the_loop_busy)

    def when_serving() -> None:
        tune_process()
        sys.setswitchinterval(0.001)
        for _ in range(BUSY_THREADS):
            threading.Thread(target=spin, daemon=True).start()
        keep_the_loop_busy()

    tune_process = serve.tune_process
    serve.tune_process = when_serving
    serve.run_serve(config_path, "info", workers)


class Edits:
    """Changes a deployment whose policies are laid out as a mounted ConfigMap is. Each method revokes one key."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._folder = deployment.folder / "policies"
        self._numbers = itertools.count(1)
        files = list(self._folder.iterdir())
        (self._folder / "..0").mkdir()
        (self._folder / "..data").symlink_to("..0")
        for file in files:
            file.rename(self._folder / "..0" / file.name)
            file.symlink_to(f"..data/{file.name}")

    def one_file(self, tenant: str) -> None:
        self._deployment.write_policy(tenant, api_keys=[])

    def with_a_secret_file(self, tenant: str) -> None:
        (self._deployment.folder / "upstream.key").write_text(f"upstream-key-{next(self._numbers)}")
        self.one_file(tenant)

    def with_every_tenants_profile(self, tenant: str) -> None:
        profile = {"profile": "strict", "limits": {"concurrency": next(self._numbers)}}
        self._deployment.write_settings(profiles={"team": profile})
        self.one_file(tenant)

    def by_a_symlink_swap(self, tenant: str) -> None:
        version = self._folder / f"..{next(self._numbers)}"
        version.mkdir()
        for file in (self._folder / "..data").iterdir():
            (version / file.name).write_bytes(file.read_bytes())
        (version / f"{tenant}.yaml").write_text(f"tenant: {tenant}\n")
        (self._folder / "..next").symlink_to(version.name)
        (self._folder / "..next").replace(self._folder / "..data")

    @contextmanager
    def others_changing(self):
        """Rewrite another tenant's policy every 50 ms."""
        stopping = threading.Event()

        def keep_changing() -> None:
            while not stopping.wait(0.05):
                number = next(self._numbers)
                self._deployment.write_policy(f"tenant-{1000 + number % 7}", limits={"concurrency": number})

        thread = threading.Thread(target=keep_changing)
        thread.start()
        try:
            yield
        finally:
            stopping.set()
            thread.join()


def status_for(url: httpx.URL, tenant: str) -> int:
    with socket.create_connection((url.host, url.port)) as connection:
        connection.sendall(f"GET /v1/models HTTP/1.1\r\nhost: a\r\nx-api-key: {key_of(tenant)}\r\n\r\n".encode())
        return int(connection.recv(4096).split()[1])


def time_revocation(url: httpx.URL, tenant: str, limit_s: float) -> tuple[float, float]:
    """Return the seconds until a key is refused for good, or else `limit_s`, and the longest that a request took."""
    started = time.monotonic()
    refused_at = []
    longest_wait_s = 0.0
    while len(refused_at) < REFUSALS_IN_A_ROW:
        sent_at = time.monotonic()
        if status_for(url, tenant) == 401:
            refused_at.append(time.monotonic())
        elif sent_at - started > limit_s:
            return limit_s, longest_wait_s
        else:
            refused_at.clear()
        longest_wait_s = max(longest_wait_s, time.monotonic() - sent_at)
        time.sleep(0.02)
    return refused_at[0] - started, longest_wait_s


def cpu_seconds(pid: int) -> float:
    root = psutil.Process(pid)
    return sum(sum(member.cpu_times()[:2]) for member in [root, *root.children(recursive=True)])


def report_revocations(deployment: Deployment, options: argparse.Namespace) -> None:
    edits = Edits(deployment)
    cases = {
        "one file": (edits.one_file, nullcontext),
        "with a secret file": (edits.with_a_secret_file, nullcontext),
        "with every tenant's profile": (edits.with_every_tenants_profile, nullcontext),
        "by a symlink swap": (edits.by_a_symlink_swap, nullcontext),
        "while other files keep changing": (edits.one_file, edits.others_changing),
    }
    command = [sys.executable, "-m", "cachewall", "serve", "-c", deployment.path]
    if options.busy:
        command = [sys.executable, "-m", "benchmarks.policy_load", "--serve-busily", deployment.path]
    log = deployment.folder / "serve.log"
    tenants = (f"tenant-{number}" for number in itertools.count())

    def listening() -> list[str]:
        return [line for line in log.read_text().splitlines() if '"listening"' in line]

    with process([*command, "--workers", options.workers], log) as gateway:
        eventually(lambda: len(listening()) == options.workers, timeout=120)
        url = httpx.URL(json.loads(listening()[0])["url"])
        revoke = partial(time_revocation, url, limit_s=options.limit)
        edits.one_file("tenant-4999")  # to wait until the first poll is over
        revoke("tenant-4999")
        for name, (edit, background) in cases.items():
            results = []
            for tenant in itertools.islice(tenants, options.rounds):
                with background():
                    time.sleep(0.7)
                    edit(tenant)
                    cpu_before = cpu_seconds(gateway.pid)
                    started = time.monotonic()
                    delay_s, wait_s = revoke(tenant)
                    cpu_s = cpu_seconds(gateway.pid) - cpu_before
                    results.append((delay_s, wait_s, cpu_s, cpu_s / (time.monotonic() - started)))
            delays, waits, cpu_times, cores = zip(*results, strict=True)
            line = f"Revoked {name}: median {statistics.median(delays):.2f} s, at most {max(delays):.2f} s"
            if options.busy:  # Less than one core for each worker means that the machine was busy too.
                line += f"; the gateway got {statistics.median(cores):.2f} cores"
            else:
                line += f"; {statistics.median(cpu_times):.2f} s of CPU; the slowest request took {max(waits):.3f} s"
            print(line, flush=True)


def report_loading(deployment: Deployment, rounds: int) -> None:
    """Time a full load and mere parsing in turn, and print their medians."""
    load_times = []
    parse_times = []
    policy_files = list(deployment.folder.glob("policies/*"))
    for _ in range(rounds):
        load_times.append(time_loading(deployment.path))
        parse_times.append(time_parsing(policy_files))
    load_s = statistics.median(load_times)
    parse_s = statistics.median(parse_times)
    ratio = load_s / parse_s
    print(f"{POLICY_COUNT} policies: {load_s:.2f} s; parsing alone with libyaml: {parse_s:.2f} s; ratio {ratio:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=1, help="more than one needs redis-server")
    parser.add_argument("--busy", action="store_true")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--limit", type=float, default=20, help="the seconds after which a revocation is given up")
    parser.add_argument("--serve-busily", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve_busily:
        serve_busily(options.serve_busily, options.workers)
        return

    print(describe())
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        settings: dict[str, object] = {"profiles": {"team": {"profile": "strict"}}}
        if options.workers > 1:
            settings["state"] = stack.enter_context(RedisServer(folder)).url
        tenants = {f"tenant-{number}": POLICY for number in range(POLICY_COUNT)}
        upstream = stack.enter_context(StandIn())
        deployment = Deployment(folder, upstream.url, tenants=tenants, settings=settings, without=["probes"])
        if options.workers == 1 and not options.busy:
            report_loading(deployment, options.rounds)
        report_revocations(deployment, options)


if __name__ == "__main__":
    main()
