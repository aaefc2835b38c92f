"""Running the bundled backend as a process of its own, so that the gateway never imports it or torch."""

import asyncio
import os
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

from cachewall.cli.moved_backend import with_url
from cachewall.config.load import Config
from cachewall.config.problems import UsageError
from cachewall.config.settings import Model
from cachewall.config.values import Secret
from cachewall.upstreams.httpx_transport import HttpxTransport
from cachewall_wire.errors import ApiError
from cachewall_wire.server import ListenError, listen

COMMAND = [sys.executable, "-P", "-m", "cachewall_backend"]

_LOOPBACK = "127.0.0.1"
_EXIT_WAIT_S = 10
_POLL_EVERY_S = 0.2


@dataclass(frozen=True)
class LocalBackend:
    """How to start the bundled backend for one model of the configuration, and perhaps an embedding model beside it."""

    upstream: str
    model: str
    source: str  # a Hub id, or a folder
    port: int
    api_key: Secret | None
    embedding_model: str | None = None
    embedding_source: str | None = None

    @property
    def url(self) -> str:
        """The root of the backend's routes."""
        return f"http://{_LOOPBACK}:{self.port}"

    def apply(self, config: Config) -> Config:
        """Return the configuration with this backend's real port, which differs if the written one was taken."""
        return replace(config, settings=with_url(config.settings, self.upstream, f"{self.url}/v1"))


def local_backend(config: Config) -> LocalBackend:
    """Find the first model whose upstream is the bundled backend on this machine, and the first that embeds there.

    A model that generates is preferred as the first.
    """
    models = {name: model for name, model in config.settings.models.items() if _is_local(config, model)}
    if not models:
        raise UsageError(f"{config.path} has no model on an upstream of kind cachewall at {_LOOPBACK}; use `serve`")
    name = min(models, key=lambda name: only_embeds(models[name]))
    model = models[name]
    upstream = config.settings.upstreams[model.upstream]
    served_name = model.name or name
    backend = LocalBackend(
        upstream=model.upstream,
        model=served_name,
        source=_source_of(config, served_name),
        port=_free_port(preferred=urlsplit(upstream.urls[0].url).port or 0),
        api_key=upstream.api_key,
    )
    if only_embeds(model):
        return backend
    for other_name, other in models.items():
        if other.upstream == model.upstream and only_embeds(other):
            served_name = other.name or other_name
            return replace(backend, embedding_model=served_name, embedding_source=_source_of(config, served_name))
    return backend


def only_embeds(model: Model) -> bool:
    """Return whether a model's only dialect is `embeddings`."""
    return set(model.dialects or ()) == {"embeddings"}


@asynccontextmanager
async def running_backend(backend: LocalBackend, *options: str) -> AsyncIterator[asyncio.subprocess.Process]:
    """Run the backend while the block runs.

    It exits when its standard input closes, so it cannot outlive even a parent that is killed.
    """
    arguments = ["--model", backend.source, "--served-model-name", backend.model]
    arguments += ["--host", _LOOPBACK, "--port", str(backend.port), "--watch-stdin", *options]
    if backend.embedding_model and backend.embedding_source:
        arguments += ["--embedding-model", backend.embedding_source]
        arguments += ["--served-embedding-model-name", backend.embedding_model]
    environment = dict(os.environ)
    if backend.api_key:
        environment["CACHEWALL_BACKEND_API_KEY"] = backend.api_key.value
    process = await asyncio.create_subprocess_exec(
        *COMMAND,
        *arguments,
        stdin=asyncio.subprocess.PIPE,
        env=environment,
        start_new_session=True,  # Ctrl-C reaches the parent alone, which stops the two in order.
    )
    try:
        yield process
    finally:
        await _stop(process)


async def wait_until_ready(backend: LocalBackend) -> None:
    """Wait until the backend serves, with no time limit: a download has none, and the caller watches the process."""
    async with aclosing(HttpxTransport()) as transport:
        while True:
            with suppress(ApiError):
                await transport.fetch(f"{backend.url}/readyz")
                return
            await asyncio.sleep(_POLL_EVERY_S)


def listen_on_or_near(port: int) -> socket.socket:
    """Listen on a loopback port, or on any free one if that is taken."""
    try:
        return listen(_LOOPBACK, port)
    except ListenError:
        return listen(_LOOPBACK, 0)


def _is_local(config: Config, model: Model) -> bool:
    upstream = config.settings.upstreams[model.upstream]
    return upstream.kind == "cachewall" and urlsplit(upstream.urls[0].url).hostname in (_LOOPBACK, "localhost")


def _source_of(config: Config, served_name: str) -> str:
    """Return the folder of this name beside the configuration, or else the name, as a Hub id."""
    folder = config.path.parent / served_name
    return str(folder) if folder.is_dir() else served_name


def _free_port(preferred: int) -> int:
    with listen_on_or_near(preferred) as listener:
        return int(listener.getsockname()[1])


async def _stop(process: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError):
        process.terminate()
    try:
        await asyncio.wait_for(process.wait(), _EXIT_WAIT_S)
    except TimeoutError:
        process.kill()
        await process.wait()
