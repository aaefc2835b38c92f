"""From settings to an engine: the device, the size of the pool, and the length that it can promise."""

import torch

from cachewall_backend.engine.engine import Capacity, Engine
from cachewall_backend.errors import StartupError
from cachewall_backend.memory.layout import PAGE_TOKENS
from cachewall_backend.model.config import ModelConfig, load_config
from cachewall_backend.model.files import locate
from cachewall_backend.model.llama import Llama
from cachewall_backend.model.tokenizer import Tokenizer
from cachewall_backend.model.weights import Weights
from cachewall_backend.settings import Settings

_CPU_POOL_BYTES = 2**30
_GPU_POOL_SHARE = 0.8  # of the memory that the weights leave free
_CHUNK_TOKENS = {"cpu": 256, "cuda": 2048}


def load_engine(settings: Settings) -> Engine:
    device = _device(settings.device)
    folder = locate(settings.model)
    config = load_config(folder)
    if settings.kv_tokens:
        advertised_length(settings.max_model_len, config.max_positions, settings.kv_tokens)  # fail early
    tokenizer = Tokenizer(folder, config.vocab_size)
    dtype = _dtype(device)
    model = Llama(config, Weights(folder), dtype, device)
    kv_tokens = settings.kv_tokens or _default_kv_tokens(config, dtype, device)
    capacity = Capacity(
        kv_tokens=kv_tokens,
        max_model_len=advertised_length(settings.max_model_len, config.max_positions, kv_tokens),
        max_running=settings.max_running,
        max_queue=settings.max_queue,
        chunk_tokens=settings.chunk_tokens or _CHUNK_TOKENS[device.type],
    )
    try:
        return Engine(model, tokenizer, capacity)
    except RuntimeError as error:
        raise StartupError(f"cannot allocate a pool of {kv_tokens} tokens; lower --kv-tokens: {error}") from error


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


def _device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise StartupError("--device cuda was given, but torch finds no CUDA device")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def _dtype(device: torch.device) -> torch.dtype:
    if device.type == "cpu":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def _default_kv_tokens(config: ModelConfig, dtype: torch.dtype, device: torch.device) -> int:
    pool_bytes = _CPU_POOL_BYTES
    if device.type == "cuda":
        torch.cuda.empty_cache()
        pool_bytes = int(torch.cuda.mem_get_info()[0] * _GPU_POOL_SHARE)
    page_bytes = PAGE_TOKENS * config.kv.layers * config.kv.width * dtype.itemsize
    return max(1, pool_bytes // page_bytes) * PAGE_TOKENS
