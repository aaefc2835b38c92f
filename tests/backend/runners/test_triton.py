"""The Triton kernels: in its interpreter where there is no GPU, and on the device where there is."""

import os
import subprocess
import sys

import pytest
import torch

from cachewall_backend.engine.capacity import Capacity
from cachewall_backend.engine.loading import run_largest_step
from cachewall_backend.runners.selection import triton_or_plain
from tests.support.random_model import CHECKS, SMALL, gpu_model

pytestmark = pytest.mark.slow

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import.
pytest.importorskip("triton", reason="needs Triton, which is for Linux: pip install triton")

ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize(
    "dtype", [torch.float16, pytest.param(torch.bfloat16, marks=ON_GPU)]
)  # The interpreter has no bf16.
@pytest.mark.parametrize(
    ("check", "shape"), [*((CHECKS[0], shape) for shape in SMALL), *((check, "head norms") for check in CHECKS[1:])]
)
def test_the_kernels(check, shape, dtype):
    check(gpu_model(SMALL[shape], dtype, DEVICE))


@pytest.mark.parametrize("fault", [None, "wrong sums", "no compiler"])
def test_kernels_that_fail_their_check_give_way_to_the_plain_path(monkeypatch, caplog, fault):
    from cachewall_backend.runners.gpu import GpuRunner

    attend = GpuRunner.attend
    if fault:
        monkeypatch.setattr(
            GpuRunner, "attend", lambda *args: attend(*args).roll(1, 0) if fault == "wrong sums" else 1 / 0
        )
    model = triton_or_plain(gpu_model(SMALL["a bias, and no groups"], torch.float16, DEVICE).plain)
    assert (model.kernels, "failed their check" in caplog.text) == (("pytorch", True) if fault else ("triton", False))


def test_the_profiling_pass_is_a_step_that_fits_the_buffers():
    assert run_largest_step(gpu_model(SMALL["head norms"], torch.float16, DEVICE), Capacity(0, 64, 3, 0, 20)) == 4


def test_every_kernel_compiles_for_sm_80_and_sm_90():
    command, env = [sys.executable, "-m", "tests.support.compile_kernels"], os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    kernels = ("rms_norm", "silu_and_multiply", "rotate_and_write", "attend", "merge", "stamp_written", "zero_pages")
    assert set(done.stdout.splitlines()) == {f"{architecture} {name}" for architecture in (80, 90) for name in kernels}
