"""How long a folder of 5,000 policies takes to load, beside merely parsing its YAML."""

import statistics
import tempfile
import time
from pathlib import Path

import yaml

from benchmarks.machine import describe
from cachewall.config.load import load_config
from cachewall.proxy.rules import Rules
from tests.support.deployment import Deployment

POLICIES = 5000
POLICY = {
    "profile": "strict",
    "models": ["chat"],
    "cache": {"scope": "user"},
    "redact": {"patterns": ["ACME-[0-9]{6}"]},
    "limits": {"requests_per_minute": 600, "tokens_per_minute": 1000000, "tokens_per_month": 10**9},
}


def seconds(work) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        tenants = {f"tenant-{i}": POLICY for i in range(POLICIES)}
        path = Deployment(Path(folder), "http://127.0.0.1:1/v1", tenants=tenants).path
        files = list(path.parent.glob("policies/*"))
        ours, plain = [], []
        for _ in range(3):
            ours.append(seconds(lambda: Rules(load_config(path))))
            plain.append(seconds(lambda: [yaml.load(file.read_bytes(), yaml.CSafeLoader) for file in files]))
    ours, plain = statistics.median(ours), statistics.median(plain)
    print(describe())
    print(f"{POLICIES} policies: {ours:.2f} s; parsing alone with libyaml: {plain:.2f} s; ratio {ours / plain:.2f}")


if __name__ == "__main__":
    main()
