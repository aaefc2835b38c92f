"""The data channel between one prefill and one decode worker: a `torch.distributed` group of just those two.

It has no authentication, so it binds one address, and whatever comes through it is checked against a checksum that
came with the control messages. A channel that has failed once is never used again.
"""

import asyncio
import logging
import os
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import psutil
import torch
from torch import Tensor

from cachewall_backend.engine.transfer import transfer_failed
from cachewall_backend.errors import StartupError

Result = TypeVar("Result")

distributed: Any = torch.distributed  # Its classes exist only in the builds that have them.

log = logging.getLogger(__name__)

TIMEOUT = timedelta(seconds=30)
_PREFILL_RANK = 0
_DECODE_RANK = 1
_WORLD_SIZE = 2
_MESSAGE_TAG = 0


def select_interface(host: str) -> str:
    """Return the local address that channels bind, and point NCCL at its interface.

    NCCL takes an address only by its interface's name, and only from the environment.
    """
    try:
        *_, socket_address = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0]
    except OSError as error:
        raise StartupError(f"--transfer-host {host}: {error.strerror}") from None
    address = str(socket_address[0])
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ["NCCL_SOCKET_IFNAME"] = f"={interface}"
            os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"  # A dead peer ends the group, and not the process.
            return address
    raise StartupError(f"{host} is not the address of one interface; give --transfer-host the one that workers reach")


class Channel:
    """One end of a channel, over NCCL on a GPU and Gloo otherwise. All that blocks runs in order, on its own thread."""

    def __init__(self, device: torch.device, address: str) -> None:
        self.closed = False
        self._device = device
        self._address = address
        self._group: Any = None
        self._cuda_stream: torch.cuda.Stream | None = None
        if device.type == "cuda":
            self._cuda_stream = torch.cuda.Stream(device)  # of its own, so that no step waits for a peer
        self._thread = ThreadPoolExecutor(1, "channel")

    def accept(self, pair_id: str, listener: socket.socket) -> "asyncio.Future[None]":
        """Open the prefill worker's end. It takes the listener over."""
        port = listener.getsockname()[1]
        listener_fd = listener.detach()
        return self._submit(
            partial(self._open, _PREFILL_RANK, pair_id, self._address, port, master_listen_fd=listener_fd)
        )

    def connect(self, pair_id: str, host: str, port: int) -> "asyncio.Future[None]":
        """Open the decode worker's end."""
        return self._submit(partial(self._open, _DECODE_RANK, pair_id, host, port))

    def send(self, values: Tensor) -> "asyncio.Future[None]":
        """Send a tensor to the decode worker, and zero it afterwards."""

        def send_and_zero() -> None:
            try:
                self._communicate(self._group.send, values, _DECODE_RANK)
            finally:
                values.zero_()

        return self._submit(send_and_zero)

    def receive(self, buffer: Tensor) -> "asyncio.Future[None]":
        """Fill a buffer with the next tensor from the prefill worker."""
        return self._submit(lambda: self._communicate(self._group.recv, buffer, _PREFILL_RANK))

    def close(self) -> None:
        """Close this end for good, without waiting for what is under way."""
        if not self.closed:
            self.closed = True
            self._thread.submit(self._destroy_group)
            self._thread.shutdown(wait=False)

    def _submit(self, operation: Callable[[], Result]) -> "asyncio.Future[Result]":
        """Run an operation on the channel's thread. If it fails, the channel is closed."""

        def close_on_failure() -> Result:
            try:
                return operation()
            except (RuntimeError, AttributeError, ValueError) as error:
                log.warning("a channel broke: %.300s", error)
                self.close()
                raise transfer_failed("the channel between the workers broke") from error

        if self.closed:
            raise transfer_failed("the channel between the workers is closed")
        return asyncio.wrap_future(self._thread.submit(close_on_failure))

    def _open(self, rank: int, pair_id: str, host: str, port: int, **store_options: Any) -> None:
        is_prefill = rank == _PREFILL_RANK
        rendezvous = distributed.TCPStore(
            host, port, _WORLD_SIZE, is_prefill, TIMEOUT, wait_for_workers=False, **store_options
        )
        self._group = self._create_group(distributed.PrefixStore(pair_id, rendezvous), rank)
        # NCCL connects at its first use, which should not be a tenant's.
        warm_up = torch.zeros(1, device=self._device)
        if is_prefill:
            self._communicate(self._group.send, warm_up, _DECODE_RANK)
        else:
            self._communicate(self._group.recv, warm_up, _PREFILL_RANK)

    def _create_group(self, store: Any, rank: int) -> Any:
        if self._cuda_stream is not None:
            group_class = distributed.ProcessGroupNCCL
            options = group_class.Options()
        else:
            group_class = distributed.ProcessGroupGloo
            options = group_class._Options()
            options._devices = [group_class.create_device(hostname=self._address)]
            options._threads = 1
        options._timeout = TIMEOUT
        return group_class(store, rank, _WORLD_SIZE, options)

    def _communicate(self, send_or_receive: Callable[..., Any], values: Tensor, peer_rank: int) -> None:
        """Send or receive one tensor, and block until that is done."""
        if self._cuda_stream is None:
            send_or_receive([values], peer_rank, _MESSAGE_TAG).wait(TIMEOUT)
            return
        self._cuda_stream.wait_stream(torch.cuda.default_stream(self._device))
        with torch.cuda.stream(self._cuda_stream):
            send_or_receive([values], peer_rank, _MESSAGE_TAG).wait(TIMEOUT)
        self._cuda_stream.synchronize()

    def _destroy_group(self) -> None:
        group = self._group
        self._group = None
        if self._cuda_stream is not None and group:
            with suppress(RuntimeError):
                group.abort()
