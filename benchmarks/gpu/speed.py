"""The parts of the GPU benchmark that time attention, the engine and the guards."""

import gc
import random
import warnings
from importlib.util import find_spec

import torch
from torch.profiler import profile

from benchmarks.gpu.bench import FORMATS, Bench, decoding
from benchmarks.gpu.supervisor import Recorder
from cachewall_backend.memory.layout import PAGE_TOKENS
from cachewall_backend.memory.stamps import write_violations
from cachewall_backend.model.quantization import tensors_of
from tests.support.random_model import engine_of, run_until_idle, submit

ATTENTION_LAYERS = 8  # Their keys and values are far more than a GPU's cache holds.
_GUARD_CALLS = 20  # in one graph, so that the replay's own cost does not count
_PROFILED_STEPS = 3


def attention(bench: Bench, recorder: Recorder) -> None:
    """Time decode attention alone, for a batch and for one stream."""
    model = bench.model(layers=ATTENTION_LAYERS)
    bandwidth = bench.bandwidth()
    recorder.run("a copy", lambda: {"bytes_per_s": round(bandwidth)})
    for batch, tokens in (
        (bench.batch, bench.context_tokens),
        (1, bench.context_tokens),
        (1, bench.long_context_tokens),
    ):
        recorder.run(f"{batch} of {tokens} tokens", attention_figures, bench, model, batch, tokens, bandwidth)


def decode(bench: Bench, recorder: Recorder) -> None:
    """Time the whole engine in each format, and leave a profile of one stream."""
    bandwidth = bench.bandwidth()
    for weights, bits in FORMATS.items():
        engine = _engine(bench, bench.model(bits))
        recorder.run(f"{weights}: one stream", _one_stream, bench, engine, bandwidth)
        recorder.run(f"{weights}: batch {bench.batch}", _batch, bench, engine)
        recorder.run(f"{weights}: a prompt", _prefill, bench, engine)
        recorder.run(f"{weights}: profile", _profile, bench, engine, recorder, weights)
        if bench.device == "cuda":
            recorder.run(f"{weights}: a step waits at most once", _check_one_synchronization, bench, engine)
        del engine


def guards(bench: Bench, recorder: Recorder) -> None:
    """Time the guards of a step of decoding, beside the whole step."""
    model = bench.model()
    for batch in (1, bench.batch):
        recorder.run(f"{batch} of {bench.context_tokens} tokens", _guard_figures, bench, model, batch)


def transformers(bench: Bench, recorder: Recorder) -> None:
    """Time `transformers` on the batch that `decode` times, if it is installed."""
    if find_spec("transformers"):
        recorder.run(f"batch {bench.batch}", _transformers_batch, bench)
    else:
        recorder.run("skipped", lambda: "transformers is not installed")


@torch.inference_mode()
def attention_figures(bench: Bench, model, batch: int, context_tokens: int, bandwidth: float) -> dict:
    """Return how fast decode attention reads scattered pages, with the merge and the page check included."""
    gc.collect()
    runner, step = decoding(model, batch, context_tokens)
    size = runner.load(step, batch)
    qkv = torch.randn(batch, model.config.query_width + model.config.kv.width, device=model.device).to(model.dtype)

    def attend_in_every_layer() -> torch.Tensor:
        runner.check_pages(size)
        for layer_pool in runner.store.data:
            out = runner.attend(qkv, layer_pool, size)
        return out

    assert attend_in_every_layer().any(1).all(), "a span was refused, so its pages were not read"
    seconds = bench.kernel_seconds(attend_in_every_layer)
    return {
        "layer_us": round(seconds / len(runner.store.data) * 1e6, 1),
        "share_of_bandwidth": round(runner.store.data.nbytes / seconds / bandwidth, 3),
    }


@torch.inference_mode()
def _guard_figures(bench: Bench, model, batch: int) -> dict:
    gc.collect()
    runner, step = decoding(model, batch, bench.context_tokens)
    stamps = runner.store.stamps.clone()

    def whole_step() -> torch.Tensor:
        runner.store.stamps.copy_(stamps)  # so that the same step is allowed again
        return runner.run(step).faults

    step_s = bench.seconds(whole_step, bench.repeats)
    assert not whole_step().any(), "a span was refused, so its pages were not read"
    size = runner.load(step, batch)
    runner.store.stamps.copy_(stamps)

    def each_s(kernel) -> float:
        return bench.kernel_seconds(lambda: [kernel(size) for _ in range(_GUARD_CALLS)]) / _GUARD_CALLS

    device_s = each_s(runner.check_pages) + each_s(runner.stamp_pages)
    host_s = bench.seconds(lambda: write_violations(step.spans), bench.repeats)
    # A page is zeroed once in its life, and a sequence takes a new one after each page of tokens.
    zeroing_s = bench.seconds(lambda: runner.store.zero(list(range(batch))), bench.repeats) / PAGE_TOKENS
    return {
        "step_us": round(step_s * 1e6, 1),
        "check_and_stamp_us": round(device_s * 1e6, 1),
        "host_check_us": round(host_s * 1e6, 1),
        "zeroing_us": round(zeroing_s * 1e6, 1),
        "share_of_step": round((device_s + host_s + zeroing_s) / step_s, 4),
    }


def _engine(bench: Bench, model):
    length = 2 * (bench.prompt_tokens + bench.output_tokens)
    max_model_len = length + bench.chunk_tokens
    kv_tokens = bench.batch * length + 2 * max_model_len
    return engine_of(model, kv_tokens, max_model_len, bench.batch, bench.batch, bench.chunk_tokens)


def _generate(engine, requests: int, prompt_tokens: int, output_tokens: int) -> None:
    replies = [_submit(engine, prompt_tokens, output_tokens) for _ in range(requests)]
    run_until_idle(engine)
    assert all(len(outputs) == output_tokens for outputs in replies), "a request failed"


def _submit(engine, prompt_tokens: int, output_tokens: int) -> list:
    prompt = random.choices(range(engine.model.config.vocab_size), k=prompt_tokens)
    return submit(engine, prompt, output_tokens)[1]


def _start_stream(bench: Bench, engine, steps: int) -> list:
    """Bring one request to where it has at least this many steps of decoding left."""
    run_until_idle(engine)
    outputs = _submit(engine, bench.prompt_tokens, steps + 4)
    while not outputs:
        engine.step()
    return outputs


def _one_stream(bench: Bench, engine, bandwidth: float) -> dict:
    outputs = _start_stream(bench, engine, bench.output_tokens)
    step_s = bench.seconds(engine.step, bench.output_tokens)
    assert len(outputs) > bench.output_tokens, "the request failed"
    plain = engine.model.plain
    weights = [plain.head, *(weight for layer in plain.layers for weight in layer)]
    weight_bytes = sum(tensor.nbytes for weight in weights for tensor in tensors_of(weight))
    return {"tokens_per_s": round(1 / step_s, 1), "share_of_bandwidth": round(weight_bytes / step_s / bandwidth, 3)}


def _batch(bench: Bench, engine) -> dict:
    run_until_idle(engine)
    seconds = bench.seconds(lambda: _generate(engine, bench.batch, bench.prompt_tokens, bench.output_tokens))
    return {"tokens_per_s": round(bench.batch * bench.output_tokens / seconds, 1)}  # with the prefill included


def _prefill(bench: Bench, engine) -> dict:
    seconds = bench.seconds(lambda: _generate(engine, 1, bench.chunk_tokens, 1), bench.repeats)
    return {"tokens_per_s": round(bench.chunk_tokens / seconds, 1)}


def _profile(bench: Bench, engine, recorder: Recorder, weights: str) -> dict:
    """Write a trace of a few steps, and a table of where their time went."""
    _start_stream(bench, engine, _PROFILED_STEPS)
    with profile() as profiler:
        for _ in range(_PROFILED_STEPS):
            engine.step()
        bench.synchronize()
    trace = recorder.folder / f"{recorder.part}-{weights}.trace.json"
    table = recorder.folder / f"{recorder.part}-{weights}.profile.txt"
    profiler.export_chrome_trace(str(trace))
    order = "self_device_time_total" if bench.device == "cuda" else "self_cpu_time_total"
    table.write_text(profiler.key_averages().table(sort_by=order, row_limit=40))
    return {"trace": trace.name, "table": table.name}


def _check_one_synchronization(bench: Bench, engine) -> None:
    _start_stream(bench, engine, 1)
    torch.cuda.set_sync_debug_mode("warn")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        engine.step()
    torch.cuda.set_sync_debug_mode("default")
    synchronizations = [warning for warning in caught if "synchroniz" in str(warning.message)]
    assert len(synchronizations) <= 1, [f"{warning.filename}:{warning.lineno}" for warning in synchronizations]


def _transformers_batch(bench: Bench) -> dict:
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device(bench.device):
        config = AutoConfig.for_model(**bench.shape, eos_token_id=None, bos_token_id=None)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        ids = torch.randint(config.vocab_size, (bench.batch, bench.prompt_tokens))
    mask = torch.ones_like(ids)

    def generate_batch() -> None:
        model.generate(ids, attention_mask=mask, max_new_tokens=bench.output_tokens, do_sample=False, pad_token_id=0)

    return {"tokens_per_s": round(bench.batch * bench.output_tokens / bench.seconds(generate_batch), 1)}
