"""Measures how long a folder of 5,000 policies takes to load, beside merely parsing its YAML."""

import statistics
import tempfile
import time
from pathlib import Path

import yaml

from benchmarks.machine import describe
from cachewall.config.load import load_config
from cachewall.tenants.snapshot import ConfigSnapshot
from tests.support.deployment import Deployment

POLICY_COUNT = 5000
ROUNDS = 3
POLICY = {
    "profile": "strict",
    "models": ["chat"],
    "cache": {"scope": "user"},
    "redact": {"patterns": ["ACME-[0-9]{6}"]},
    "limits": {"requests_per_minute": 600, "tokens_per_minute": 1000000, "tokens_per_month": 10**9},
}


def time_loading(config_path: Path) -> float:
    """Return the seconds that a gateway takes to load and check the configuration, as on a reload."""
    started = time.perf_counter()
    ConfigSnapshot(load_config(config_path))
    return time.perf_counter() - started


def time_parsing(files: list[Path]) -> float:
    """Return the seconds that libyaml takes to read and parse the files."""
    started = time.perf_counter()
    _documents = [yaml.load(file.read_bytes(), yaml.CSafeLoader) for file in files]  # kept, as the policies are
    return time.perf_counter() - started


def main() -> None:
    """Time both in turn, and print their medians."""
    load_times = []
    parse_times = []
    with tempfile.TemporaryDirectory() as folder:
        tenants = {f"tenant-{number}": POLICY for number in range(POLICY_COUNT)}
        deployment = Deployment(Path(folder), "http://127.0.0.1:1/v1", tenants=tenants)
        policy_files = list(deployment.folder.glob("policies/*"))
        for _ in range(ROUNDS):
            load_times.append(time_loading(deployment.path))
            parse_times.append(time_parsing(policy_files))

    load_s = statistics.median(load_times)
    parse_s = statistics.median(parse_times)
    ratio = load_s / parse_s
    print(describe())
    print(f"{POLICY_COUNT} policies: {load_s:.2f} s; parsing alone with libyaml: {parse_s:.2f} s; ratio {ratio:.2f}")


if __name__ == "__main__":
    main()
