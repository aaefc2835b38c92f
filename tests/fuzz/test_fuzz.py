import subprocess
import sys

import pytest

from tests.fuzz.targets import TARGETS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("target", TARGETS)
def test_a_short_seeded_run_finds_nothing(target, tmp_path):
    pytest.importorskip("atheris", reason="needs atheris, which has wheels for Linux on x86: pip install atheris")
    command = [sys.executable, "-m", "tests.fuzz", target, "-seed=1", "-runs=1500", f"-artifact_prefix={tmp_path}/"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0 and "Done 1500 runs" in done.stderr, (done.stdout + done.stderr)[-3000:]
