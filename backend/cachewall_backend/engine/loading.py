"""From settings to an engine: the device, the size of the pool, and the length that it can promise."""

from dataclasses import replace

import torch

from cachewall_backend.engine.capacity import Capacity
from cachewall_backend.engine.engine import Engine
from cachewall_backend.errors import StartupError
from cachewall_backend.memory.layout import PAGE_TOKENS, PageRef, Span, pages_for
from cachewall_backend.model.config import load_config
from cachewall_backend.model.files import fingerprint, locate
from cachewall_backend.model.tokenizer import Tokenizer
from cachewall_backend.model.weights import Weights, checkpoint
from cachewall_backend.runners.base import Model, Step
from cachewall_backend.runners.choice import load_model
from cachewall_backend.settings import Settings

_CPU_POOL_BYTES = 2**30
_GPU_HEADROOM = 0.06  # of the whole device, for fragmentation and for what the driver takes later
_SAMPLER_BYTES = 48  # for each logit: copies in fp32 and fp64, and a sort's indices
_CHUNK_TOKENS = {"cpu": 256, "cuda": 2048}


def load_engine(settings: Settings) -> Engine:
    device = _device(settings.device)
    folder = locate(settings.model)
    config = load_config(folder)
    if settings.kv_tokens:
        advertised_length(settings.max_model_len, config.max_positions, settings.kv_tokens)  # fail early
    tokenizer = Tokenizer(folder, config.vocab_size)
    chunk_tokens = settings.chunk_tokens or _CHUNK_TOKENS[device.type]
    capacity = Capacity(
        0, config.max_positions, settings.max_running, settings.max_queue, chunk_tokens, settings.cache_seconds
    )
    try:
        model = load_model(Weights(config, checkpoint(folder)), _dtype(settings.dtype, device), device)
        kv_tokens = settings.kv_tokens or default_kv_tokens(model, capacity)
        length = advertised_length(settings.max_model_len, config.max_positions, kv_tokens)
        capacity = replace(capacity, kv_tokens=kv_tokens, max_model_len=length)
        return Engine(
            model,
            tokenizer,
            capacity,
            "" if settings.role == "both" else fingerprint(folder, config.frequencies, config.norm_eps),
        )
    except RuntimeError as error:
        raise StartupError(
            f"cannot allocate the model and its pool; lower --kv-tokens or --max-running: {error}"
        ) from error


def advertised_length(asked: int | None, model_tokens: int, pool_tokens: int) -> int:
    if asked is None:
        return min(model_tokens, pool_tokens)
    if asked > pool_tokens:
        raise StartupError(
            f"--max-model-len is {asked}, but the KV pool holds only {pool_tokens} tokens; "
            "lower it or raise --kv-tokens"
        )
    if asked > model_tokens:
        raise StartupError(f"--max-model-len is {asked}, but the model has only {model_tokens} positions")
    return asked


def default_kv_tokens(model: Model, capacity: Capacity) -> int:
    page_bytes = PAGE_TOKENS * model.config.kv.layers * model.config.kv.width * model.dtype.itemsize
    pool_bytes = _CPU_POOL_BYTES
    if model.device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_reserved()
        trial_pages = run_largest_step(model, capacity)
        step_bytes = torch.cuda.max_memory_reserved() - before - trial_pages * page_bytes
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        sampler_bytes = capacity.max_running * model.config.vocab_size * _SAMPLER_BYTES
        pool_bytes = int(free - step_bytes - sampler_bytes - total * _GPU_HEADROOM)
    if pool_bytes < page_bytes:
        raise StartupError("the weights leave no memory for a KV pool; lower --max-running or --chunk-tokens")
    return pool_bytes // page_bytes * PAGE_TOKENS


@torch.inference_mode()
def run_largest_step(model: Model, capacity: Capacity) -> int:
    """The profiling pass: a whole chunk beside every other sequence. Returns the pages that it used."""
    tokens, singles = min(capacity.chunk_tokens, capacity.max_model_len), capacity.max_running - 1
    pages = [PageRef(page, 1) for page in range(singles + pages_for(tokens))]
    spans = [*(Span(b"", [page], 0, 1) for page in pages[:singles]), Span(b"", pages[singles:], 0, tokens)]
    model.runner(capacity.limits._replace(pages=len(pages))).run(Step(spans, [0] * (singles + tokens)))
    return len(pages)


def _device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise StartupError("--device cuda was given, but torch finds no CUDA device")
    if name == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())  # With its index, it equals its tensors' devices.


def _dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return {"bfloat16": torch.bfloat16, "float16": torch.float16}[name]
    if device.type == "cpu":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
