"""What one request uses of the process: its memory and its turns at the CPU, both on its tenant's account."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine
from enum import IntEnum, auto
from functools import partial
from typing import TypeVar

from cachewall.config.settings import Settings
from cachewall.sharing.collector import FullCollections
from cachewall.sharing.cpu import CpuScheduler
from cachewall.sharing.memory import MemoryBudget, MemoryFullError
from cachewall.sharing.scratch import ScratchFile, ScratchSpace
from cachewall_wire.fair_queue import FairQueue

Result = TypeVar("Result")

_STEP_BYTES = 8 * 1024  # Memory is taken from the budget in these steps, so that a small request takes it once.
_REQUEST_OVERHEAD_S = 0.0005  # what serving any request takes, of which little is measured
_LEAST_HELD_BYTES = 64 * 2**20
_LARGE_REPLIES_PER_TENANT = 4
_LARGE_REPLY_BYTES = 256 * 1024
_LARGE_REPLY_WAIT_S = 120


class Use(IntEnum):  # which is quicker to hash than an Enum
    """What a request has memory for."""

    CONNECTION = auto()  # its head, its sockets' buffers and its own objects
    BODY = auto()  # as it arrives, and then parsed
    CALL = auto()  # rebuilt and encoded for an upstream
    COUNTING = auto()  # its prompt's tokens
    DECODING = auto()  # JSON, by the long job that is running
    UNREAD = auto()  # the latest backlog of bytes from the upstream, which counts until the reply ends
    REPLY = auto()  # being read and rebuilt
    KEPT = auto()  # of a stream's events, decoded
    HELD = auto()  # until its deadline
    UNSENT = auto()  # to the client
    TRANSFER = auto()  # the pieces of a file that is passing through, and what is noted of its lines


_USES_BEFORE_SENDING = (Use.CONNECTION, Use.BODY, Use.CALL, Use.TRANSFER)


class Sharing:
    """The process's memory and time, which its tenants share."""

    def __init__(self) -> None:
        collections = FullCollections()
        self.memory = MemoryBudget(collections)
        self.held_memory = MemoryBudget(collections)  # apart, so that no refusal shows when a held reply has come
        self.cpu = CpuScheduler()
        self.scratch = ScratchSpace()
        self.large_replies = FairQueue(None, slots_per_owner=_LARGE_REPLIES_PER_TENANT)

    def configure(self, settings: Settings) -> None:
        """Put a configuration's limits in force. What is taken already stays."""
        self.scratch.settings = settings.scratch
        self.memory.total_bytes = settings.memory_total_bytes
        self.memory.tenant_percent = settings.memory.tenant_percent
        self.held_memory.total_bytes = max(settings.hold.total_bytes, _LEAST_HELD_BYTES)
        # The hold bounds a tenant's waiting bytes itself. This leaves room for the copies that reading them takes.
        self.held_memory.tenant_percent = min(100, 2 * settings.hold.tenant_percent)


class Resources:
    """One request's part of its tenant's memory and time. Closing it gives all the memory back."""

    def __init__(self, sharing: Sharing, tenant: str, *, is_held: bool = False) -> None:
        self.blocks_others = False  # It has one of an upstream's few places, for which other tenants may be waiting.
        self._sharing = sharing
        self._is_held = is_held
        self._memory = sharing.held_memory if is_held else sharing.memory
        self._tenant = tenant
        self._sizes: dict[Use, int] = {}
        self._needed_bytes = 0  # the sum of the sizes
        self._taken_bytes = 0  # from the budget
        self._lock = threading.Lock()  # A long job changes the sizes from its own thread.
        self._is_closed = False
        self._has_large_reply = False

    def __enter__(self) -> "Resources":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Give everything back."""
        if self._has_large_reply:
            self.end_reply()
        with self._lock:
            self._is_closed = True
            if self._taken_bytes:
                self._memory.give_back(self._tenant, self._taken_bytes)
                self._taken_bytes = 0

    def for_held_reply(self) -> "Resources":
        """Open resources on the tenant's second account, which only its held replies use.

        On the first account, a tenant could delay a held reply's reading with other work until a miss overran its
        deadline, or tell from its share of memory when the reply had come.
        """
        return Resources(self._sharing, f"{self._tenant} held", is_held=True)  # No tenant's name has a space.

    def scratch_file(self) -> ScratchFile:
        """Return a new temporary file on the tenant's account, for `with`."""
        return ScratchFile(self._sharing.scratch, self._tenant)

    def set_memory(self, use: Use, size_bytes: int) -> None:
        """Say how much memory one use takes now. Raises `MemoryFullError` if it has grown, and there is no room."""
        with self._lock:
            if self._is_closed:
                return
            needed_bytes = self._needed_bytes + size_bytes - self._sizes.get(use, 0)
            spare_bytes = self._taken_bytes - needed_bytes
            if spare_bytes < 0:
                more_bytes = _STEP_BYTES - spare_bytes
                for_reply = use not in _USES_BEFORE_SENDING
                self._memory.take(self._tenant, more_bytes, request_bytes=self._taken_bytes, for_reply=for_reply)
                self._taken_bytes += more_bytes
            elif spare_bytes > 2 * _STEP_BYTES:
                self._memory.give_back(self._tenant, spare_bytes - _STEP_BYTES)
                self._taken_bytes = needed_bytes + _STEP_BYTES
            self._sizes[use] = size_bytes
            self._needed_bytes = needed_bytes

    def add_memory(self, use: Use, size_bytes: int) -> None:
        """Change the memory of one use by so much."""
        self.set_memory(use, self._sizes.get(use, 0) + size_bytes)

    def wait_for_turn(self) -> Awaitable[None]:
        """Wait until the tenant may begin one more request."""
        return self._sharing.cpu.run(self._tenant, _nothing, _REQUEST_OVERHEAD_S)

    def run(
        self, work: Callable[[], Result], *, is_long: bool, keeps_decoded: bool = False
    ) -> Coroutine[None, None, Result]:
        """Do some work in the tenant's turn. It `is_long` unless its input is so small that it must end quickly.

        The large JSON that long work decodes counts while the work runs or, with `keeps_decoded`, from then on.
        """
        if is_long:
            return self._run_long(work, keeps_decoded=keeps_decoded)
        return self._sharing.cpu.run(self._tenant, work, goes_first=self.blocks_others)

    async def make_room_for_reply(self, size_bytes: int) -> None:
        """Count a whole reply that has grown to this size. A tenant reads only a few large ones at a time."""
        if size_bytes > _LARGE_REPLY_BYTES and not self._has_large_reply and not self._is_held:
            await self._begin_large_reply()
        self.set_memory(Use.REPLY, size_bytes)

    def end_reply(self) -> None:
        """Give back what reading a reply took, and let the tenant's next large one be read."""
        for use in (Use.UNREAD, Use.REPLY, Use.KEPT):
            if use in self._sizes:
                self.set_memory(use, 0)
        if self._has_large_reply:
            self._has_large_reply = False
            self._sharing.large_replies.release(self._tenant)

    async def _run_long(self, work: Callable[[], Result], *, keeps_decoded: bool) -> Result:
        try:
            return await self._sharing.cpu.run_long(self._tenant, work, partial(self.set_memory, Use.DECODING))
        finally:
            decoded_bytes = self._sizes.get(Use.DECODING, 0)
            self.set_memory(Use.DECODING, 0)
            if keeps_decoded and decoded_bytes > self._sizes.get(Use.KEPT, 0):
                self.set_memory(Use.KEPT, decoded_bytes)

    async def _begin_large_reply(self) -> None:
        try:
            async with asyncio.timeout(_LARGE_REPLY_WAIT_S):
                await self._sharing.large_replies.acquire(self._tenant)
        except TimeoutError:
            message = "Too many of your large replies are arriving at once."
            raise MemoryFullError("rate_limit_exceeded", message, headers={"retry-after": "1"}) from None
        self._has_large_reply = True


def _nothing() -> None:
    pass
