"""The Triton kernels: in its interpreter where there is no GPU, and on the device where there is."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

from cachewall_backend.engine.capacity import Capacity
from cachewall_backend.engine.loading import run_largest_step
from cachewall_backend.errors import StartupError
from cachewall_backend.memory.layout import PageRef, Span
from cachewall_backend.model.config import load_config
from cachewall_backend.model.weights import Weights, open_checkpoint
from cachewall_backend.runners.base import Limits, Step
from cachewall_backend.runners.plain import PlainModel
from cachewall_backend.runners.selection import triton_or_plain
from cachewall_backend.runners.selfcheck import find_mismatch
from tests.support.families import FAMILIES
from tests.support.interpreter import use_interpreter
from tests.support.planted_errors import PLANTED_ERRORS, plant
from tests.support.random_model import (
    CHECKS,
    SMALL,
    SPECIAL,
    check_a_sequence_has_the_same_bits_however_it_is_computed,
    check_against_the_plain_path,
    check_each_kernel,
    gpu_model,
    random_weights,
    shape_of,
)
from tests.support.tiny import write_tiny_model

pytestmark = pytest.mark.slow

if not find_spec("triton"):
    pytest.skip("needs Triton, which is for Linux: pip install triton", allow_module_level=True)
if not torch.cuda.is_available():
    use_interpreter()

ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SMALLEST = shape_of(64, 32, 1, 2, 1, 32, 64, model_type="qwen2")
MAX_SHARED_BYTES = 99 * 1024  # the least of any card since sm_80


@pytest.fixture
def short_splits(monkeypatch):
    """Split the inputs of a small matrix, as those of a real one are."""
    monkeypatch.setattr("cachewall_backend.kernels.gpu.matmul.MIN_SPLIT_INPUTS", 64)


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=ON_GPU)])
@pytest.mark.parametrize(
    ("check", "shape"), [*((CHECKS[0], shape) for shape in SMALL), *((check, "head norms") for check in CHECKS[1:])]
)
def test_the_kernels(check, shape, dtype):
    check(gpu_model(SMALL[shape], dtype, DEVICE))


@pytest.mark.parametrize(
    ("shape", "dtype", "bits"),
    [
        ("split inputs", torch.float16, 8),
        ("split inputs", torch.bfloat16, 4),
        ("experts", torch.float16, 4),
        ("experts", torch.bfloat16, 8),
        ("a window and caps", torch.bfloat16, None),
    ],
)
def test_each_kernel_is_right_to_within_its_rounding(short_splits, shape, dtype, bits):
    check_each_kernel(gpu_model(SPECIAL[shape], dtype, DEVICE, bits))


def test_quantized_weights_are_read_in_place_and_match_the_plain_path(monkeypatch):
    model = gpu_model(SMALLEST, torch.bfloat16, DEVICE, bits=4)
    check_against_the_plain_path(model)

    monkeypatch.delattr("cachewall_backend.model.quantization.QuantizedMatrix.integers")  # which any widening needs
    assert run_largest_step(model, Capacity(0, 64, 1, 0, 2)) == 1


@pytest.mark.parametrize(("shape", "bits"), [("split inputs", 4), ("a window and caps", None)])
def test_a_sequence_has_the_same_bits_however_it_is_computed(short_splits, shape, bits):
    check_a_sequence_has_the_same_bits_however_it_is_computed(gpu_model(SPECIAL[shape], torch.float16, DEVICE, bits))


@pytest.mark.parametrize("error", PLANTED_ERRORS)
def test_a_small_error_in_a_kernel_keeps_the_server_from_starting(monkeypatch, tmp_path, error):
    """This is in bf16, which has the wider bound."""
    plant(monkeypatch, tmp_path, PLANTED_ERRORS[error])
    plain = gpu_model(SMALLEST, torch.bfloat16, DEVICE, bits=4).plain
    with pytest.raises(StartupError, match=f"{PLANTED_ERRORS[error].found_in}.* is off by .*--allow-plain-fallback"):
        triton_or_plain(plain)


def test_a_bound_of_12_percent_on_the_logits_misses_the_small_errors_even_together(monkeypatch, tmp_path):
    plant(monkeypatch, tmp_path, *(error for error in PLANTED_ERRORS.values() if error.is_small))
    model = gpu_model(SMALLEST, torch.bfloat16, DEVICE, bits=4)
    assert find_mismatch(model, model.plain, tolerance=0.12) is None


def test_right_kernels_pass_the_check_at_start():
    assert triton_or_plain(gpu_model(SMALLEST, torch.float16, DEVICE).plain).kernels == "triton"


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("wrong sums", "the norm is off"), ("no compiler", "ZeroDivisionError"), ("no kernel", "heads of 40")],
)
def test_the_plain_path_replaces_failed_kernels_only_if_that_is_allowed(monkeypatch, caplog, fault, reason):
    replacements = {"wrong sums": lambda hidden, *_: hidden, "no compiler": lambda *_: 1 / 0}
    if fault in replacements:
        monkeypatch.setattr("cachewall_backend.kernels.gpu.rows.normalized", replacements[fault])
    shape = shape_of(64, 64, 1, 2, 2, 40 if fault == "no kernel" else 32, 70)
    plain = PlainModel(random_weights(shape, DEVICE), torch.float16, torch.device(DEVICE))

    with pytest.raises(StartupError, match=f"{reason}.*--allow-plain-fallback"):
        triton_or_plain(plain)
    assert triton_or_plain(plain, allow_plain_fallback=True) is plain
    assert reason in caplog.text


def test_the_profiling_pass_is_a_step_that_fits_the_buffers():
    assert run_largest_step(gpu_model(SMALL["head norms"], torch.float16, DEVICE), Capacity(0, 64, 3, 0, 20)) == 4


def test_every_kernel_compiles_for_sm_80_and_sm_90_and_none_spills_in_decoding():
    command = [sys.executable, "-m", "tests.support.compile_kernels"]
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    *builds, control = map(json.loads, done.stdout.splitlines())

    kernels = {"check_pages", "rotate_and_write", "stamp_written", "zero_pages", "embed_tokens", "rms_norm", "activate"}
    kernels |= {"attend_splits", "merge_splits", "attend_tile", "dense_tile", "sum_splits"}
    expert_kernels = {"route", "expert_tile", "add_experts"}
    assert {build["kernel"] for build in builds if build["architecture"] == 80} == kernels
    assert {build["kernel"] for build in builds if build["architecture"] == 90} == kernels | expert_kernels
    assert [build for build in builds if build["shared_bytes"] > MAX_SHARED_BYTES] == []

    decoding = [build for build in builds if (build["architecture"], build["phase"]) == (90, "decode")]
    assert {build["kernel"] for build in decoding} == (kernels | expert_kernels) - {"attend_tile"}
    assert [build for build in decoding if build["spilled_bytes"]] == []
    assert control["registers"] == 32 and control["spilled_bytes"] > 0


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
