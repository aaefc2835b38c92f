"""Running the parts of a benchmark, each in a process of its own, and keeping a report of what came of them."""

import json
import os
import signal
import subprocess
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple


class Part(NamedTuple):
    """A command that leaves its results with a `Recorder` of the same name."""

    name: str
    command: Sequence[str]
    limit_s: float


class Recorder:
    """Writes a part's results as they come, so that those before a crash are kept."""

    def __init__(self, folder: Path, part: str) -> None:
        self.folder = folder
        self.part = part

    def run(self, name: str, work: Callable[..., object], *arguments: object) -> None:
        """Record what `work` returns or raises."""
        try:
            result = {"name": name, "passed": True, "figures": work(*arguments)}
        except Exception:  # noqa: BLE001 (whatever failed, the next one is still worth running)
            result = {"name": name, "passed": False, "error": traceback.format_exc()}
        with _results_file(self.folder, self.part).open("a") as file:
            print(json.dumps(result), file=file)


def run_parts(parts: Sequence[Part], folder: Path, total_s: float, setup: dict) -> bool:
    """Run every part that there is time for, and return whether all passed.

    `report.json` is written after each. It keeps the other parts of an earlier run in the same folder.
    """
    folder.mkdir(parents=True, exist_ok=True)
    report_file = folder / "report.json"
    report = json.loads(report_file.read_text()) if report_file.exists() else {}
    deadline = time.monotonic() + total_s
    for part in parts:
        left_s = deadline - time.monotonic()
        outcome = {"status": "not started", "results": []}
        if left_s > 0:
            outcome = _run_part(part, folder, min(part.limit_s, left_s))
        report[part.name] = {"setup": setup, **outcome}
        report_file.write_text(json.dumps(report, indent=2))
        _print_outcome(part.name, outcome)
    return all(report[part.name]["status"] == "passed" for part in parts)


def _run_part(part: Part, folder: Path, limit_s: float) -> dict:
    results_file = _results_file(folder, part.name)
    results_file.write_text("")
    started = time.monotonic()
    with (folder / f"{part.name}.log").open("w") as log:
        process = subprocess.Popen(part.command, stdout=log, stderr=subprocess.STDOUT, start_new_session=True)
    try:
        status = "passed" if process.wait(limit_s) == 0 else "crashed"
    except subprocess.TimeoutExpired:
        status = "timed out"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)  # with any compiler that it has started
            process.wait()

    *whole_lines, _ = results_file.read_text().split("\n")
    results_file.unlink()
    results = [json.loads(line) for line in whole_lines]
    if status == "passed" and not (results and all(result["passed"] for result in results)):
        status = "failed"
    return {"status": status, "seconds": round(time.monotonic() - started, 1), "results": results}


def _print_outcome(name: str, outcome: dict) -> None:
    print(f"{name}: {outcome['status']}", flush=True)
    for result in outcome["results"]:
        if not result["passed"]:
            print(f"  {result['name']}: {result['error'].splitlines()[-1]}", flush=True)
        elif result["figures"] is not None:
            print(f"  {result['name']}: {json.dumps(result['figures'])}", flush=True)


def _results_file(folder: Path, part: str) -> Path:
    return folder / f"{part}.jsonl"
