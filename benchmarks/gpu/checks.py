"""The parts of the GPU benchmark that check rather than time."""

import torch

from benchmarks.gpu.bench import FORMATS, Bench
from benchmarks.gpu.supervisor import Recorder
from cachewall_backend.runners.selection import triton_or_plain
from tests.support.random_model import (
    CHECKS,
    SMALL,
    SPECIAL,
    check_a_sequence_has_the_same_bits_however_it_is_computed,
    check_each_kernel,
    engine_of,
    gpu_model,
    run_until_idle,
    submit,
)


def small_models(dtype: torch.dtype, bench: Bench, recorder: Recorder) -> None:
    """Run every check of the GPU path on every small shape."""
    for name, shape in SMALL.items():
        for check in CHECKS:
            recorder.run(f"{name}: {check.__name__}", _check_small, check, shape, dtype, bench.device, None)


def special_models(bench: Bench, recorder: Recorder) -> None:
    """Check experts, windows, caps and odd widths, in each format."""
    for name, shape in SPECIAL.items():
        for weights, bits in FORMATS.items():
            for check in (check_each_kernel, check_a_sequence_has_the_same_bits_however_it_is_computed):
                label = f"{name}, {weights}: {check.__name__}"
                recorder.run(label, _check_small, check, shape, torch.bfloat16, bench.device, bits)


def real_shape(bench: Bench, recorder: Recorder) -> None:
    """Check two layers of a real shape in each format: the kernels' errors, the server's start, and invariance."""
    for weights, bits in FORMATS.items():
        model = bench.model(bits, layers=2)
        recorder.run(f"{weights}: errors as shares of their bound", _errors, model)
        recorder.run(f"{weights}: the check at start", _kernels_at_start, model)
        # These numbers of neighbours and the chunks of this length take each size of tile.
        length = min(1100, bench.long_context_tokens)
        for neighbours in (1, bench.batch - 1):
            invariance = check_a_sequence_has_the_same_bits_however_it_is_computed
            recorder.run(f"{weights}: the same bits beside {neighbours}", invariance, model, length, neighbours)


def wipe(bench: Bench, recorder: Recorder) -> None:
    """Serve some requests, wipe, and read back all that the device holds."""
    recorder.run("nothing is left", _check_wipe, bench)


def _check_small(check, shape: dict, dtype: torch.dtype, device: str, bits: int | None) -> None:
    check(gpu_model(shape, dtype, device, bits))


def _errors(model) -> dict[str, float]:
    from cachewall_backend.runners.kernel_check import comparisons

    bound = torch.finfo(model.dtype).eps
    return {comparison.name: round(comparison.error / bound, 2) for comparison in comparisons(model.plain)}


def _kernels_at_start(model) -> str:
    return triton_or_plain(model.plain).kernels


@torch.inference_mode()
def _check_wipe(bench: Bench) -> None:
    engine = engine_of(bench.model(bits=8, layers=2), 256, 32, 4, 4, bench.chunk_tokens)
    for salt in "ab":
        submit(engine, range(17), 3, salt, temperature=1, top_p=0.9, repetition_penalty=1.2, logprobs=1)
    run_until_idle(engine)
    assert engine.store.data.any()
    leftovers = engine.wipe()
    assert leftovers == [], leftovers
