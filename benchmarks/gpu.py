"""The GPU tests and benchmark, offline and on random weights: `make gpu`.

It needs only torch, Triton, safetensors and tokenizers. With `transformers`, it also compares against that.
"""

import argparse
import gc
import random
import sys
import time
import warnings
from importlib.util import find_spec

import torch

from cachewall_backend.memory.layout import PageRef, Span, pages_for
from cachewall_backend.runners.base import Limits, Step
from tests.support.random_model import CHECKS, SHAPES, SMALL, engine_of, gpu_model, run_until_idle, submit

BATCH, CONTEXT, PROMPT, OUTPUT = 64, 4096, 128, 128


def seconds(work, repeats=1) -> float:
    work()
    synchronize()
    started = time.perf_counter()
    for _ in range(repeats):
        work()
    synchronize()
    return (time.perf_counter() - started) / repeats


def synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def bandwidth(device: str, size: int) -> float:
    """Of a copy, counting the bytes read and written."""
    source = torch.zeros(size, dtype=torch.uint8, device=device)
    target = torch.empty_like(source)
    return 2 * size / seconds(lambda: target.copy_(source), 10)


@torch.inference_mode()
def attention_rate(model, batch: int, context: int) -> float:
    """Bytes of keys and values a second, over scattered pages that were really written, with the checks on."""
    each = pages_for(context)
    runner, pages = (
        model.runner(Limits(batch * each, batch, context, context)),
        random.sample(range(batch * each), batch * each),
    )
    tables = [[PageRef(page, 1) for page in pages[at : at + each]] for at in range(0, len(pages), each)]
    for table in tables:
        assert not runner.run(Step([Span(b"a", table, 0, context - 1)], [1] * (context - 1))).faults.any()
    extent = runner.load(Step([Span(b"a", table, context - 1, context) for table in tables], [1] * batch), batch)
    qkv = torch.randn(batch, model.config.query_width + model.config.kv.width, device=model.device).to(model.dtype)
    return runner.store.data.nbytes / seconds(
        lambda: [runner.attend(qkv, pool, extent) for pool in runner.store.data], 3
    )


def engine_rates(model, batch: int, prompt: int, output: int) -> tuple[float, float]:
    """Tokens a second: one stream once it is decoding, and a batch with its prefill."""
    engine = engine_of(model, 2 * batch * (prompt + output), 2 * (prompt + output), batch, batch, 2048)

    def generate(streams: int) -> None:
        for _ in range(streams):
            submit(engine, random.choices(range(model.config.vocab_size), k=prompt), output)
        run_until_idle(engine)

    together = batch * output / seconds(lambda: generate(batch))
    submit(engine, range(prompt), output + 2)
    engine.step()
    if model.device.type == "cuda":
        check_one_synchronization(engine)
    return 1 / seconds(engine.step, output - 1), together


def check_one_synchronization(engine) -> None:
    torch.cuda.set_sync_debug_mode("warn")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        engine.step()
    torch.cuda.set_sync_debug_mode("default")
    assert sum("synchroniz" in str(warning.message) for warning in caught) <= 1


def transformers_rate(shape, dtype, device: str, batch: int, prompt: int, output: int) -> float:
    import transformers

    with torch.device(device):
        config = transformers.AutoConfig.for_model(**shape, eos_token_id=None, bos_token_id=None)
        reference = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
        ids = torch.randint(config.vocab_size, (batch, prompt))
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": output, "do_sample": False, "pad_token_id": 0}
    return batch * output / seconds(lambda: reference.generate(ids, **options))


def report(name: str, shape, dtype, device: str, peak: float, sizes=(BATCH, CONTEXT, PROMPT, OUTPUT)) -> None:
    batch, context, prompt, output = sizes
    model = gpu_model(shape, dtype, device)
    CHECKS[0](model)
    weight_bytes = model.plain.head.nbytes + sum(tensor.nbytes for layer in model.plain.layers for tensor in layer)
    print(
        f"{name}: decode attention at {attention_rate(model, batch, context) / peak:.0%} of the bandwidth (target 70%)"
    )
    alone, together = engine_rates(model, batch, prompt, output)
    print(
        f"{name}: one stream {alone:.0f} tokens a second, {alone * weight_bytes / peak:.0%} of the bound (target 60%)"
    )
    del model
    gc.collect()
    theirs = find_spec("transformers") and transformers_rate(shape, dtype, device, batch, prompt, output)
    against = f"{together / theirs:.1f} times transformers (target 3)" if theirs else "and no transformers to compare"
    print(f"{name}: batch {batch} {together:.0f} tokens a second, {against}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="*", choices=SHAPES, default=list(SHAPES), help="none runs only the tests")
    shapes = parser.parse_args().shapes
    if not torch.cuda.is_available():
        sys.exit("There is no CUDA device. `make test` runs the kernels in Triton's interpreter.")
    for dtype in (torch.float16, torch.bfloat16):
        for name, shape in SMALL.items():
            for check in CHECKS:
                check(gpu_model(shape, dtype, "cuda"))
            print(f"passed: {name}, {dtype}", flush=True)
    peak = bandwidth("cuda", 2**31)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: a copy moves {peak / 1e12:.2f} TB/s")
    for name in shapes:
        report(name, SHAPES[name], torch.bfloat16, "cuda", peak)


if __name__ == "__main__":
    main()
