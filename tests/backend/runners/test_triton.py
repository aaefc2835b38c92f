"""The Triton kernels: in its interpreter where there is no GPU, and on the device where there is."""

import os
import subprocess
import sys

import pytest
import torch

from cachewall_backend.engine.capacity import Capacity
from cachewall_backend.engine.loading import run_largest_step
from cachewall_backend.memory.layout import PageRef, Span
from cachewall_backend.model.config import load_config
from cachewall_backend.model.weights import Weights, open_checkpoint
from cachewall_backend.runners.base import Limits, Step
from cachewall_backend.runners.plain import PlainModel
from cachewall_backend.runners.selection import triton_or_plain
from tests.support.families import FAMILIES
from tests.support.random_model import CHECKS, SMALL, gpu_model
from tests.support.tiny import write_tiny_model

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
    kernels = ("rms_norm", "activate", "rotate_and_write", "attend", "dense_tile", "stamp_written", "zero_pages")
    expected = {f"{architecture} {name}" for architecture in (80, 90) for name in kernels}
    assert set(done.stdout.splitlines()) == expected | {"90 route", "90 expert_tile", "90 add_experts"}


@pytest.mark.parametrize("family", FAMILIES)
@torch.inference_mode()
def test_each_family_matches_transformers_however_a_step_is_made_up(tmp_path, family):
    from cachewall_backend.runners.gpu import GpuModel

    name, settings = FAMILIES[family]
    reference = write_tiny_model(tmp_path, name, **settings | {"initializer_range": 0.08})
    config = load_config(tmp_path)
    model = GpuModel(PlainModel(Weights(config, open_checkpoint(tmp_path)), torch.float16, torch.device(DEVICE)))
    tokens, table = list(range(3, 39)), [PageRef(page, 1) for page in range(3)]
    span = Span(b"a", table, 0, len(tokens), is_long=config.long_after_tokens is not None)

    runner = model.runner(Limits(4, 2, 64, 64))
    runner.run(Step([span._replace(end=35)], tokens[:35]))
    logits = runner.run(Step([span._replace(start=35), Span(b"b", [PageRef(3, 1)], 0, 2)], [tokens[35], 1, 2])).logits[
        0
    ]
    expected = reference(torch.tensor([tokens])).logits[0, -1]
    assert (logits.cpu() - expected).norm() / expected.norm() < 0.01
    if family in ("Gemma 2", "Qwen3 with experts"):
        assert torch.equal(model.runner(Limits(4, 2, 64, 64)).run(Step([span], tokens)).logits[0], logits)
