"""Building an engine from the settings: loading the model, sizing the pool, and the length that it can promise."""

from dataclasses import replace
from pathlib import Path

import torch

from cachewall_backend.device import choose_device
from cachewall_backend.engine.capacity import Capacity
from cachewall_backend.engine.engine import Engine
from cachewall_backend.engine.transfer import MAX_PIECES_HELD, PIECE_BYTES
from cachewall_backend.errors import StartupError
from cachewall_backend.memory.layout import PAGE_TOKENS, PageRef, Span, pages_for
from cachewall_backend.model.architecture import ModelConfig
from cachewall_backend.model.config import load_config
from cachewall_backend.model.files import fingerprint, locate
from cachewall_backend.model.quantized_cache import QuantizingSource
from cachewall_backend.model.tokenizer import Tokenizer
from cachewall_backend.model.weights import Weights, open_checkpoint
from cachewall_backend.runners.base import Model, Step
from cachewall_backend.runners.selection import load_model
from cachewall_backend.settings import Settings

_CPU_POOL_BYTES = 2**30
_GPU_HEADROOM = 0.06  # of the whole device, for fragmentation and for what the driver takes later
_SAMPLER_BYTES_PER_LOGIT = 56  # copies in fp32 and fp64, a sort's indices, and the penalties' counts
_DEFAULT_CHUNK_TOKENS = {"cpu": 256, "cuda": 2048}


def load_engine(settings: Settings) -> Engine:
    """Load the model and allocate its KV pool, or raise `StartupError`. This may download the model."""
    device = choose_device(settings.device)
    folder = locate(settings.model)
    config = load_config(folder)
    if settings.kv_tokens:
        advertised_length(settings.max_model_len, config.max_positions, settings.kv_tokens)  # to fail early
    tokenizer = Tokenizer(folder, config.vocab_size)
    capacity = Capacity(
        kv_tokens=0,  # This and the length are known once the model is loaded.
        max_model_len=min(settings.max_model_len or config.max_positions, config.max_positions),
        max_running=settings.max_running,
        max_queue=settings.max_queue,
        chunk_tokens=settings.chunk_tokens or _DEFAULT_CHUNK_TOKENS[device.type],
        cache_seconds=settings.cache_seconds,
    )
    try:
        weights = _open_weights(folder, config, settings.quantization)
        dtype = _choose_dtype(settings.dtype, device)
        model = load_model(weights, dtype, device, allow_plain_fallback=settings.allow_plain_fallback)
        kv_tokens = settings.kv_tokens or default_kv_tokens(model, capacity, is_split=settings.role != "both")
        max_model_len = advertised_length(settings.max_model_len, config.max_positions, kv_tokens)
        capacity = replace(capacity, kv_tokens=kv_tokens, max_model_len=max_model_len)
        model_fingerprint = ""
        if settings.role != "both":  # Only split workers compare their models.
            model_fingerprint = fingerprint(
                folder, config.layers, config.norm_eps, config.attention_scale, settings.quantization
            )
        engine = Engine(model, tokenizer, capacity, model_fingerprint)
        engine.scheduler.long_after_tokens = config.long_after_tokens
        return engine
    except RuntimeError as error:
        raise StartupError(
            f"cannot allocate the model and its pool; lower --kv-tokens or --max-running: {error}"
        ) from error


def advertised_length(requested: int | None, model_tokens: int, pool_tokens: int) -> int:
    """Return the `max_model_len` to serve, or raise if the requested one is beyond the model or the pool."""
    if requested is None:  # Half of the pool, so that no one request can flush all of the cache.
        half_pool_tokens = max(1, pages_for(pool_tokens) // 2) * PAGE_TOKENS
        return min(model_tokens, pool_tokens, half_pool_tokens)
    if requested > pool_tokens:
        raise StartupError(
            f"--max-model-len is {requested}, but the KV pool holds only {pool_tokens} tokens; "
            "lower it or raise --kv-tokens"
        )
    if requested > model_tokens:
        raise StartupError(f"--max-model-len is {requested}, but the model has only {model_tokens} positions")
    return requested


def default_kv_tokens(model: Model, capacity: Capacity, *, is_split: bool = False) -> int:
    """Return the size of the pool when `--kv-tokens` is not given."""
    page_bytes = model.config.kv.page_values * model.dtype.itemsize
    pool_bytes = _CPU_POOL_BYTES
    if model.device.type == "cuda":
        pool_bytes = _spare_gpu_bytes(model, capacity, page_bytes)
        if is_split:
            pool_bytes -= MAX_PIECES_HELD * max(PIECE_BYTES, page_bytes)
    if pool_bytes < page_bytes:
        raise StartupError("the weights leave no memory for a KV pool; lower --max-running or --chunk-tokens")
    return pool_bytes // page_bytes * PAGE_TOKENS


def _spare_gpu_bytes(model: Model, capacity: Capacity, page_bytes: int) -> int:
    """Measure how much memory the weights, the largest step and the sampler leave."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    reserved_before = torch.cuda.memory_reserved()
    trial_pages = run_largest_step(model, capacity)
    step_bytes = torch.cuda.max_memory_reserved() - reserved_before - trial_pages * page_bytes
    torch.cuda.empty_cache()
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    sampler_bytes = capacity.max_running * model.config.vocab_size * _SAMPLER_BYTES_PER_LOGIT
    return int(free_bytes - step_bytes - sampler_bytes - total_bytes * _GPU_HEADROOM)


@torch.inference_mode()
def run_largest_step(model: Model, capacity: Capacity) -> int:
    """Run the profiling pass, a whole chunk beside every other sequence decoding. Returns how many pages it used."""
    chunk_tokens = min(capacity.chunk_tokens, capacity.max_model_len)
    decoding = capacity.max_running - 1
    pages = [PageRef(page, generation=1) for page in range(decoding + pages_for(chunk_tokens))]
    spans = [Span(b"", [page], start=0, end=1) for page in pages[:decoding]]
    spans.append(Span(b"", pages[decoding:], start=0, end=chunk_tokens))
    runner = model.runner(capacity.limits._replace(pages=len(pages)))
    runner.run(Step(spans, tokens=[0] * (decoding + chunk_tokens)))
    return len(pages)


def _open_weights(folder: Path, config: ModelConfig, quantization: str) -> Weights:
    source = open_checkpoint(folder)
    if quantization == "none":
        return Weights(config, source)
    return Weights(config, source, QuantizingSource(folder, source, bits={"int8": 8, "int4": 4}[quantization]))


def _choose_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return {"bfloat16": torch.bfloat16, "float16": torch.float16}[name]
    if device.type == "cpu":
        return torch.float32
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    return torch.float16
