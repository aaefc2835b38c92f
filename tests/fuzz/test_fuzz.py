import subprocess
import sys

import pytest

from tests.fuzz.targets import TARGETS

pytestmark = pytest.mark.slow


def test_a_short_seeded_run_of_each_target_finds_nothing(tmp_path):
    pytest.importorskip("atheris", reason="needs atheris, which has wheels for Linux on x86: pip install atheris")
    command = [sys.executable, "-m", "tests.fuzz", "all", "-seed=1", "-runs=1500", f"-artifact_prefix={tmp_path}/"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    _, *reports = done.stderr.split("Fuzzing ")
    assert len(reports) == len(TARGETS), done.stderr[-3000:]
    for report in reports:
        assert "Done 1500 runs" in report, done.stdout[-3000:] + report[-3000:]
    assert done.returncode == 0
