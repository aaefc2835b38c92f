"""Finding and loading an embedding model, and running the thread and the helper processes that serve it."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath

import torch

from cachewall_backend.device import CPU, choose_device
from cachewall_backend.embeddings.api import EmbeddingApi
from cachewall_backend.embeddings.config import SETTINGS_FILES, Dense, EmbeddingConfig, load_embedding_config
from cachewall_backend.embeddings.jobs import HelperState
from cachewall_backend.embeddings.model import EmbeddingModel
from cachewall_backend.embeddings.tokenizer import EmbeddingTokenizer
from cachewall_backend.embeddings.worker import Worker
from cachewall_backend.errors import StartupError
from cachewall_backend.helpers.fork_server import ForkServer
from cachewall_backend.helpers.pool import HelperPool
from cachewall_backend.model.files import WEIGHT_FILES, locate
from cachewall_backend.settings import Settings

log = logging.getLogger(__name__)


def load_alone(settings: Settings) -> EmbeddingModel:
    """Load the embedding model that `--model` names, with the options that apply to it. Raises `StartupError`."""
    if settings.embedding_model is not None:
        raise StartupError("--model is an embedding model, so --embedding-model cannot be given too")
    if settings.role != "both":
        raise StartupError("--role is for a model that generates, and --model is an embedding model")
    return load_embedding_model(settings.model, choose_device(settings.device), settings.max_model_len)


def load_embedding_model(source: str, device: torch.device = CPU, max_model_len: int | None = None) -> EmbeddingModel:
    """Load a Hub id or a folder, or raise `StartupError`. A model that is refused costs no download of weights."""
    config = load_embedding_config(locate(source, SETTINGS_FILES))
    if max_model_len is not None:
        if max_model_len > config.max_tokens:
            raise StartupError(f"--max-model-len is {max_model_len}, but the model takes only {config.max_tokens}")
        config = replace(config, max_tokens=max_model_len)
    EmbeddingTokenizer(config)  # The helpers load their own, and could not say why that failed.
    folder = locate(source, [*SETTINGS_FILES, *_weight_patterns(config)])
    try:
        return EmbeddingModel(replace(config, folder=folder), device)
    except RuntimeError as error:
        raise StartupError(f"cannot allocate the embedding model: {error}") from error


@asynccontextmanager
async def running_embeddings(model: EmbeddingModel, name: str, max_open: int) -> AsyncIterator[EmbeddingApi]:
    """Give the model's handlers to the block, and then wipe its weights. An owner may have `max_open` requests."""
    worker = Worker(model)
    try:
        with (
            closing(ForkServer(partial(HelperState, model.config, name))) as fork_server,
            closing(HelperPool(fork_server)) as helpers,
        ):
            await helpers.wait_until_loaded()
            if not helpers.is_working:
                raise StartupError("cannot start the helper processes that tokenize the inputs of embeddings")
            supervising = asyncio.create_task(helpers.supervise())
            try:
                yield EmbeddingApi(name, model.config.max_tokens, worker, helpers, max_open)
            finally:
                supervising.cancel()
    finally:
        await worker.wipe()
        log.info("wiped the embedding model's weights")


def _weight_patterns(config: EmbeddingConfig) -> list[str]:
    paths = [config.encoder_path, *(step.path for step in config.steps if isinstance(step, Dense))]
    return [str(PurePosixPath(path, pattern)) for path in paths for pattern in WEIGHT_FILES]
