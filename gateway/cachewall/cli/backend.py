"""The bundled backend as a process of its own, so that the gateway never imports it or torch."""

import asyncio
import os
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import urlsplit

from cachewall.cli.output import UsageError
from cachewall.config.load import Config
from cachewall.config.policy import ReplicaConfig
from cachewall.config.settings import Timeouts
from cachewall.config.values import Secret
from cachewall.upstreams.transport import Endpoint, Transport
from cachewall_wire.errors import ApiError
from cachewall_wire.server import ListenError, listen

COMMAND = [sys.executable, "-P", "-m", "cachewall_backend"]

_LOOPBACK = "127.0.0.1"
_EXIT_WAIT_S = 10
_POLL_S = 0.2


@dataclass(frozen=True)
class LocalBackend:
    upstream: str
    model: str
    source: str  # a Hub id, or a folder
    port: int
    api_key: Secret | None

    @property
    def url(self) -> str:
        return f"http://{_LOOPBACK}:{self.port}"

    def apply(self, config: Config) -> Config:
        """The configuration with this backend's real port, which differs if the written one was taken."""
        upstreams = dict(config.settings.upstreams)
        if self.upstream in upstreams:
            upstreams[self.upstream] = replace(upstreams[self.upstream], urls=(ReplicaConfig(f"{self.url}/v1"),))
        return replace(config, settings=replace(config.settings, upstreams=upstreams))


def local_backend(config: Config) -> LocalBackend:
    """The first model whose upstream is the bundled backend on this machine."""
    for name, model in config.settings.models.items():
        upstream = config.settings.upstreams[model.upstream]
        address = urlsplit(upstream.urls[0].url)
        if upstream.kind == "cachewall" and address.hostname in (_LOOPBACK, "localhost"):
            served = model.name or name
            folder: Path = config.path.parent / served
            source = str(folder) if folder.is_dir() else served
            return LocalBackend(model.upstream, served, source, _free_port(address.port or 0), upstream.api_key)
    raise UsageError(f"{config.path} has no model on an upstream of kind cachewall at {_LOOPBACK}; use `serve`")


@asynccontextmanager
async def running(backend: LocalBackend, *options: str) -> AsyncIterator[asyncio.subprocess.Process]:
    """The backend exits when its standard input closes, so it cannot outlive even a killed parent."""
    key = {"CACHEWALL_BACKEND_API_KEY": backend.api_key.value} if backend.api_key else {}
    process = await asyncio.create_subprocess_exec(
        *COMMAND,
        *("--model", backend.source, "--served-model-name", backend.model),
        *("--host", _LOOPBACK, "--port", str(backend.port), "--watch-stdin", *options),
        stdin=asyncio.subprocess.PIPE,
        env=os.environ | key,
        start_new_session=True,  # Ctrl-C reaches the parent alone, which stops the two in order.
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
        try:
            await asyncio.wait_for(process.wait(), _EXIT_WAIT_S)
        except TimeoutError:
            process.kill()
            await process.wait()


async def wait_until_ready(backend: LocalBackend) -> None:
    """Poll until cancelled: a download has no useful bound, and the caller watches the process."""
    async with aclosing(Transport()) as transport:
        while True:
            with suppress(ApiError):
                async with transport.send(Endpoint(backend.url), "GET", "/readyz", {}, None, Timeouts()) as response:
                    await response.body()
                    if response.status == 200:
                        return
            await asyncio.sleep(_POLL_S)


def listen_near(port: int) -> socket.socket:
    """On loopback, and on any free port if that one is taken."""
    try:
        return listen(_LOOPBACK, port)
    except ListenError:
        return listen(_LOOPBACK, 0)


def _free_port(preferred: int) -> int:
    with listen_near(preferred) as probe:
        return int(probe.getsockname()[1])
