"""Run the GPU tests and the GPU benchmark, offline and on random weights. `make gpu` runs this.

It needs only torch, Triton, safetensors and tokenizers. If `transformers` is installed, it also compares with that.
"""

import argparse
import gc
import random
import sys
import time
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from typing import NamedTuple

import torch

from cachewall_backend.memory.layout import PageRef, Span, pages_for
from cachewall_backend.runners.base import Limits, Step
from tests.support.random_model import (
    CHECKS,
    SHAPES,
    SMALL,
    check_against_the_plain_path,
    engine_of,
    gpu_model,
    run_until_idle,
    submit,
)

CHUNK_TOKENS = 2048  # the backend's default on a GPU


class Workload(NamedTuple):
    """The sizes of the benchmark's requests."""

    batch: int = 64
    context_tokens: int = 4096  # for timing attention alone
    prompt_tokens: int = 128
    output_tokens: int = 128


class EngineRates(NamedTuple):
    """Output tokens a second."""

    one_stream: float  # once it is decoding
    batch: float  # with its prefill included


def mean_seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """Return the mean time of `work`, after one call that warms it up."""
    work()
    synchronize()
    started = time.perf_counter()
    for _ in range(repeats):
        work()
    synchronize()
    return (time.perf_counter() - started) / repeats


def synchronize() -> None:
    """Wait until the GPU, if there is one, has finished its work."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def copy_bandwidth(device: str, size_bytes: int) -> float:
    """Return the bytes a second that a plain copy moves, counting both those read and those written."""
    source = torch.zeros(size_bytes, dtype=torch.uint8, device=device)
    destination = torch.empty_like(source)
    return 2 * size_bytes / mean_seconds(lambda: destination.copy_(source), repeats=10)


def scattered_block_tables(sequences: int, pages_each: int) -> list[list[PageRef]]:
    """Deal the pages of a pool out to the sequences in a random order."""
    pages = [PageRef(page, 1) for page in range(sequences * pages_each)]
    random.shuffle(pages)
    return [pages[start : start + pages_each] for start in range(0, len(pages), pages_each)]


@torch.inference_mode()
def attention_bandwidth(model, workload: Workload) -> float:
    """Return the bytes of keys and values that decode attention reads in a second.

    The pages are scattered and were really written, and the page checks are on.
    """
    batch = workload.batch
    context_tokens = workload.context_tokens
    pages_each = pages_for(context_tokens)
    limits = Limits(
        pages=batch * pages_each, sequences=batch, chunk_tokens=context_tokens, sequence_tokens=context_tokens
    )
    runner = model.runner(limits)
    block_tables = scattered_block_tables(batch, pages_each)

    last_position = context_tokens - 1
    for table in block_tables:
        prefill = Step([Span(b"a", table, 0, last_position)], [1] * last_position)
        result = runner.run(prefill)
        assert not result.faults.any()

    decode = Step([Span(b"a", table, last_position, context_tokens) for table in block_tables], [1] * batch)
    extent = runner.load(decode, batch)
    qkv_width = model.config.query_width + model.config.kv.width
    qkv = torch.randn(batch, qkv_width, device=model.device).to(model.dtype)

    def attend_in_every_layer() -> None:
        for layer_pool in runner.store.data:
            runner.attend(qkv, layer_pool, extent)

    return runner.store.data.nbytes / mean_seconds(attend_in_every_layer, repeats=3)


def engine_rates(model, workload: Workload) -> EngineRates:
    """Time the whole engine, on a batch and then on one stream."""
    batch = workload.batch
    max_model_len = 2 * (workload.prompt_tokens + workload.output_tokens)
    engine = engine_of(model, batch * max_model_len, max_model_len, batch, batch, CHUNK_TOKENS)

    def generate_batch() -> None:
        for _ in range(batch):
            prompt = random.choices(range(model.config.vocab_size), k=workload.prompt_tokens)
            submit(engine, prompt, workload.output_tokens)
        run_until_idle(engine)

    batch_s = mean_seconds(generate_batch)

    submit(engine, range(workload.prompt_tokens), workload.output_tokens + 2)
    engine.step()  # the prefill
    if model.device.type == "cuda":
        check_one_synchronization(engine)
    step_s = mean_seconds(engine.step, repeats=workload.output_tokens - 1)
    return EngineRates(one_stream=1 / step_s, batch=batch * workload.output_tokens / batch_s)


def check_one_synchronization(engine) -> None:
    """Check that a step of decoding waits for the GPU at most once."""
    torch.cuda.set_sync_debug_mode("warn")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        engine.step()
    torch.cuda.set_sync_debug_mode("default")
    synchronizations = [warning for warning in caught if "synchroniz" in str(warning.message)]
    assert len(synchronizations) <= 1


def transformers_rate(shape: dict, dtype: torch.dtype, device: str, workload: Workload) -> float:
    """Return the output tokens a second of `transformers` on the same batch."""
    import transformers

    with torch.device(device):
        config = transformers.AutoConfig.for_model(**shape, eos_token_id=None, bos_token_id=None)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
        ids = torch.randint(config.vocab_size, (workload.batch, workload.prompt_tokens))
    mask = torch.ones_like(ids)

    def generate_batch() -> None:
        model.generate(ids, attention_mask=mask, max_new_tokens=workload.output_tokens, do_sample=False, pad_token_id=0)

    return workload.batch * workload.output_tokens / mean_seconds(generate_batch)


def weight_bytes(model) -> int:
    """Return the size of the weights that each step of decoding must read."""
    total = model.plain.head.nbytes
    for layer in model.plain.layers:
        total += sum(tensor.nbytes for tensor in layer)
    return total


def report(name: str, shape: dict, dtype: torch.dtype, device: str, bandwidth: float, workload: Workload) -> None:
    """Benchmark one shape of model, and print how close it comes to what the memory's bandwidth allows."""
    model = gpu_model(shape, dtype, device)
    check_against_the_plain_path(model)
    attention_share = attention_bandwidth(model, workload) / bandwidth
    print(f"{name}: decode attention at {attention_share:.0%} of the bandwidth")

    rates = engine_rates(model, workload)
    decode_share = rates.one_stream * weight_bytes(model) / bandwidth
    print(f"{name}: one stream {rates.one_stream:.0f} tokens a second, {decode_share:.0%} of the bandwidth's bound")

    del model  # to make room for the other library's copy
    gc.collect()
    if find_spec("transformers"):
        comparison = f"{rates.batch / transformers_rate(shape, dtype, device, workload):.1f} times transformers"
    else:
        comparison = "and no transformers to compare"
    print(f"{name}: batch {workload.batch} {rates.batch:.0f} tokens a second, {comparison}", flush=True)


def run_tests() -> None:
    """Run every check of the GPU path on every small shape, in both 16-bit types."""
    for dtype in (torch.float16, torch.bfloat16):
        for name, shape in SMALL.items():
            for check in CHECKS:
                check(gpu_model(shape, dtype, "cuda"))
            print(f"passed: {name}, {dtype}", flush=True)


def main() -> None:
    """Run the tests, and then the benchmark on each chosen shape."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shapes", nargs="*", choices=SHAPES, default=list(SHAPES), help="give none to run only the tests"
    )
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("There is no CUDA device. `make test-all` runs the kernels in Triton's interpreter.")
    run_tests()
    bandwidth = copy_bandwidth("cuda", 2**31)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: a copy moves {bandwidth / 1e12:.2f} TB/s")
    for name in options.shapes:
        report(name, SHAPES[name], torch.bfloat16, "cuda", bandwidth, Workload())


if __name__ == "__main__":
    main()
