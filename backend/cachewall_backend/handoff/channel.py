"""The KV's way between one prefill and one decode worker: a `torch.distributed` group of just those two.

It has no authentication, so it binds one address, and whatever comes through it is checked against a checksum that
came with the control messages. A channel that has failed once is never used again.
"""

import asyncio
import logging
import os
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import psutil
import torch
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from torch import Tensor

from cachewall_backend.engine.transfer import broken
from cachewall_backend.errors import StartupError

Result = TypeVar("Result")

distributed: Any = torch.distributed  # Its classes exist only in the builds that have them.

log = logging.getLogger(__name__)

TIMEOUT = timedelta(seconds=30)
_PREFILL, _DECODE = 0, 1


def checksum_of(values: Tensor, key: bytes) -> bytes:
    """GMAC, which is many times quicker than SHA-256. Each key is used for one piece."""
    on_host = values.cpu()
    checksum = AESGCM(key).encrypt(bytes(12), b"", on_host.view(torch.uint8).flatten().numpy().data)
    if on_host is not values:
        on_host.zero_()
    return checksum


def own_address(host: str) -> str:
    """The address to bind. NCCL takes it only by its interface's name, and only from the environment."""
    try:
        address = str(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0])
    except OSError as error:
        raise StartupError(f"--transfer-host {host}: {error.strerror}") from None
    for name, addresses in psutil.net_if_addrs().items():
        if any(one.address == address for one in addresses):
            os.environ["NCCL_SOCKET_IFNAME"] = f"={name}"
            os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"  # A dead peer ends the group, and not the process.
            return address
    raise StartupError(f"{host} is not the address of one interface; give --transfer-host the one that workers reach")


class Channel:
    """All that blocks runs in order, on a thread of its own."""

    def __init__(self, device: torch.device, address: str) -> None:
        self.closed = False
        self._device = device
        self._address = address
        self._group: Any = None
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # so that no step waits for a peer
        self._thread = ThreadPoolExecutor(1, "channel")

    def accept(self, pair: str, listener: socket.socket) -> "asyncio.Future[None]":
        port = listener.getsockname()[1]
        return self._run(partial(self._open, _PREFILL, pair, self._address, port, master_listen_fd=listener.detach()))

    def connect(self, pair: str, host: str, port: int) -> "asyncio.Future[None]":
        return self._run(partial(self._open, _DECODE, pair, host, port))

    def send(self, values: Tensor) -> "asyncio.Future[None]":
        """It zeroes `values` afterwards."""

        def work() -> None:
            try:
                self._move(self._group.send, values, _DECODE)
            finally:
                values.zero_()

        return self._run(work)

    def receive(self, into: Tensor) -> "asyncio.Future[None]":
        return self._run(lambda: self._move(self._group.recv, into, _PREFILL))

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._thread.submit(self._drop)
            self._thread.shutdown(wait=False)

    def _run(self, work: Callable[[], Result]) -> "asyncio.Future[Result]":
        def guarded() -> Result:
            try:
                return work()
            except (RuntimeError, AttributeError, ValueError) as error:
                log.warning("a channel broke: %.300s", error)
                self.close()
                raise broken("the channel between the workers broke") from error

        if self.closed:
            raise broken("the channel between the workers is closed")
        return asyncio.wrap_future(self._thread.submit(guarded))

    def _open(self, rank: int, pair: str, host: str, port: int, **listening: Any) -> None:
        meeting = distributed.TCPStore(host, port, 2, rank == _PREFILL, TIMEOUT, wait_for_workers=False, **listening)
        store = distributed.PrefixStore(pair, meeting)
        kind = distributed.ProcessGroupNCCL if self._stream else distributed.ProcessGroupGloo
        options = kind.Options() if self._stream else kind._Options()
        options._timeout = TIMEOUT
        if not self._stream:
            options._devices, options._threads = [kind.create_device(hostname=self._address)], 1
        self._group = kind(store, rank, 2, options)
        # NCCL connects at its first use, which should not be a tenant's.
        self._move(
            self._group.send if rank == _PREFILL else self._group.recv, torch.zeros(1, device=self._device), 1 - rank
        )

    def _move(self, operation: Callable[..., Any], values: Tensor, peer: int) -> None:
        if self._stream:
            self._stream.wait_stream(torch.cuda.default_stream(self._device))
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            operation([values], peer, 0).wait(TIMEOUT)
        if self._stream:
            self._stream.synchronize()

    def _drop(self) -> None:
        group, self._group = self._group, None
        if self._stream and group:
            with suppress(RuntimeError):
                group.abort()
