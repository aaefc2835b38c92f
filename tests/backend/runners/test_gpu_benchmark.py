"""How the GPU benchmark runs its parts."""

import json
import sys

from benchmarks.gpu.supervisor import Part, run_parts


def part(folder, name, script, limit_s=120):
    start = "import os, pathlib, signal; from benchmarks.gpu.supervisor import Recorder"
    recorder = f"run = Recorder(pathlib.Path({str(folder)!r}), {name!r}).run"
    return Part(name, [sys.executable, "-c", f"{start}; {recorder}; {script}"], limit_s)


def report_in(folder):
    return json.loads((folder / "report.json").read_text())


def test_it_goes_on_after_a_failure_a_crash_and_a_hang(tmp_path):
    parts = [
        part(tmp_path, "wrong", "run('first', lambda: 1 / 0); run('second', lambda: 2)"),
        part(tmp_path, "crash", "run('kept', lambda: 3); os._exit(9)"),
        part(tmp_path, "hang", "signal.pause()", limit_s=0.1),
        part(tmp_path, "silent", "pass"),
        part(tmp_path, "right", "run('last', lambda: {'rate': 4})"),
    ]
    assert not run_parts(parts, tmp_path, total_s=600, setup={})

    report = report_in(tmp_path)
    assert [outcome["status"] for outcome in report.values()] == ["failed", "crashed", "timed out", "failed", "passed"]
    first, second = report["wrong"]["results"]
    assert "ZeroDivisionError" in first["error"] and second["figures"] == 2
    assert report["crash"]["results"] == [{"name": "kept", "passed": True, "figures": 3}]
    assert report["right"]["results"][0]["figures"] == {"rate": 4}


def test_a_later_run_adds_to_the_report_and_starts_nothing_once_its_time_is_up(tmp_path):
    assert run_parts([part(tmp_path, "early", "run('one', lambda: 1)")], tmp_path, total_s=600, setup={})
    assert not run_parts([part(tmp_path, "late", "run('two', lambda: 2)")], tmp_path, total_s=0, setup={})
    statuses = {name: outcome["status"] for name, outcome in report_in(tmp_path).items()}
    assert statuses == {"early": "passed", "late": "not started"}
