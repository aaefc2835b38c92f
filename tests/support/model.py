"""The real model: loaded once, with a fresh engine and server for each test that asks."""

import atexit
import threading
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import httpx
import openai
import pytest

from cachewall_wire.server import Server, listen, url_of
from tests.support.deployment import UPSTREAM_KEY
from tests.support.servers import on_thread

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Backend(NamedTuple):
    url: str
    engine: object
    folder: Path  # of its model
    sdk: openai.OpenAI
    http: httpx.Client

    def stats(self):
        return self.http.get("/stats").json()

    def is_idle(self):
        stats = self.stats()
        return stats["running"] == stats["waiting"] == stats["pages"]["held"] == 0


@cache
def real_model_folder():
    from cachewall_backend.model.files import locate

    return locate(MODEL)


@pytest.fixture(scope="session")
def loaded():
    from cachewall_backend.engine.loading import load_engine
    from cachewall_backend.settings import Settings

    return load_engine(Settings(MODEL, kv_tokens=16, device="cpu"))


@pytest.fixture(scope="session")
def shallow_model(loaded):
    """The first four of the model's layers: quick enough for whole proofs, which read counts and not words."""
    from cachewall_backend.model.weights import Weights, open_checkpoint
    from cachewall_backend.runners.selection import load_model

    whole = loaded.model
    config = replace(whole.config, layers=whole.config.layers[:4], kv=whole.config.kv._replace(layers=4))
    weights = Weights(config, open_checkpoint(real_model_folder()))
    return load_model(weights, whole.dtype, whole.device, allow_plain_fallback=False)


@pytest.fixture(scope="session")
def new_engine(loaded):
    from cachewall_backend.engine.capacity import Capacity
    from cachewall_backend.engine.engine import Engine

    def build(kv_tokens=2048, max_model_len=None, max_running=16, max_queue=64, chunk_tokens=256, model=None):
        capacity = Capacity(kv_tokens, max_model_len or kv_tokens, max_running, max_queue, chunk_tokens)
        return Engine(model or loaded.model, loaded.tokenizer, capacity)

    return build


@pytest.fixture
def start_backend(new_engine, cleanup):
    def start(unsalted="private", **options):
        return cleanup.enter_context(serve_engine(new_engine(**options), unsalted))

    return start


@cache
def shared_fork_server(folder, config):
    """One for all the tests of a model, since each takes a second to load."""
    from cachewall_backend.api.jobs import HelperState
    from cachewall_backend.helpers.fork_server import ForkServer

    fork_server = ForkServer(partial(HelperState, folder, config.vocab_size, config.eos_tokens))
    atexit.register(fork_server.close)
    return fork_server


@contextmanager
def serve_engine(engine, unsalted="private", *, folder=None, **split):
    """The helper processes load their tokenizer from `folder`, which is the real model's unless it is given."""
    from cachewall_backend.api.app import BackendApp
    from cachewall_backend.settings import Settings

    app = BackendApp(Settings(MODEL, api_key=UPSTREAM_KEY, unsalted=unsalted, served_model_name="served", **split))
    folder = folder or real_model_folder()
    fork_server = shared_fork_server(folder, engine.model.config)
    listener = listen("127.0.0.1", 0)
    url = url_of(listener)
    worker = threading.Thread(target=engine.run, daemon=True)

    @asynccontextmanager
    async def serving():
        async with app.serving(engine, fork_server), Server(app, drain_s=5).serving([listener]):
            worker.start()
            yield

    with ExitStack() as stack:
        stack.enter_context(on_thread(serving()))
        stack.callback(worker.join, 30)
        stack.callback(engine.stop)
        sdk = stack.enter_context(openai.OpenAI(base_url=f"{url}/v1", api_key=UPSTREAM_KEY, max_retries=0))
        auth = {"authorization": f"Bearer {UPSTREAM_KEY}"}
        http = stack.enter_context(httpx.Client(base_url=url, headers=auth, timeout=120, verify=False))
        yield Backend(f"{url}/v1", engine, folder, sdk, http)
