"""Temporary files for what is too large for memory, and each tenant's share of their space.

A file has no name, and is encrypted with a key that only this process has, so no prompt is left on the disk.
"""

import os
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable
from functools import partial
from typing import IO, NamedTuple, TypeVar

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from cachewall.config.settings import ScratchSettings
from cachewall_wire.errors import ApiError
from cachewall_wire.job_thread import JobThread

Result = TypeVar("Result")

PIECE_BYTES = 256 * 1024
TRANSFER_BYTES = 8 * PIECE_BYTES  # the memory of the pieces that are on their way through two files

_BLOCK_BYTES = 16


class Span(NamedTuple):
    """A part of a file."""

    start: int
    size_bytes: int


class ScratchSpace:
    """Counts the bytes of all files. A tenant may have half of what the others have left."""

    def __init__(self) -> None:
        self.settings = ScratchSettings()
        self.thread = JobThread("scratch")  # One for all, so that no file is closed while a call still uses it.
        self._total_bytes = 0
        self._bytes_by_tenant: Counter[str] = Counter()

    def take(self, tenant: str, size_bytes: int) -> None:
        """Count more bytes as a tenant's. Raises a 429 if there is no room."""
        own_bytes = self._bytes_by_tenant[tenant]
        left_bytes = self.settings.total_bytes - (self._total_bytes - own_bytes)
        if own_bytes + size_bytes > left_bytes // 2:
            message = "The gateway has no room just now for this much of your uploads and results."
            error = ApiError("rate_limit_exceeded", message, headers={"retry-after": "10"})
            raise error.because("the tenant's share of `scratch.total_bytes` is used up")
        self._total_bytes += size_bytes
        self._bytes_by_tenant[tenant] += size_bytes

    def give_back(self, tenant: str, size_bytes: int) -> None:
        """Count so many bytes as a tenant's no longer."""
        self._total_bytes -= size_bytes
        self._bytes_by_tenant[tenant] -= size_bytes
        if not self._bytes_by_tenant[tenant]:
            del self._bytes_by_tenant[tenant]


class ScratchFile:
    """A file that is written to its end and then read. It is gone when its `with` block ends. Raises `ApiError`."""

    def __init__(self, space: ScratchSpace, tenant: str) -> None:
        self.size_bytes = 0
        self._space = space
        self._tenant = tenant
        self._cipher = algorithms.AES(os.urandom(32))
        self._unwritten = bytearray()
        self._file: IO[bytes] | None = None  # until the first piece is written

    def __enter__(self) -> "ScratchFile":
        return self

    def __exit__(self, *_: object) -> None:
        self._space.thread.submit(self._close)
        self._space.give_back(self._tenant, self.size_bytes)

    async def append(self, data: bytes) -> Span:
        """Add bytes at the end, and return where they are."""
        most_bytes = self._space.settings.total_bytes // 2
        if self.size_bytes + len(data) > most_bytes:  # No wait would help.
            error = ApiError("too_large", f"This gateway passes on files of at most {most_bytes} bytes.")
            raise error.because("a file is larger than half of `scratch.total_bytes`")
        self._space.take(self._tenant, len(data))
        span = Span(self.size_bytes, len(data))
        self.size_bytes += len(data)
        self._unwritten += data
        if len(self._unwritten) >= PIECE_BYTES:
            await self._flush()
        return span

    async def pieces(self) -> AsyncIterator[bytes]:
        """Yield all of the file."""
        await self._flush()
        for start in range(0, self.size_bytes, PIECE_BYTES):
            yield await self._run(partial(self._read, [Span(start, PIECE_BYTES)]))

    async def pieces_at(self, spans: Iterable[Span]) -> AsyncIterator[bytes]:
        """Yield these parts of the file, with small ones joined and large ones divided."""
        await self._flush()
        group: list[Span] = []
        group_bytes = 0
        for start, size_bytes in spans:
            for offset in range(0, size_bytes, PIECE_BYTES):
                piece_bytes = min(PIECE_BYTES, size_bytes - offset)
                group.append(Span(start + offset, piece_bytes))
                group_bytes += piece_bytes
                if group_bytes >= PIECE_BYTES:
                    yield await self._run(partial(self._read, group))
                    group, group_bytes = [], 0
        if group:
            yield await self._run(partial(self._read, group))

    async def _flush(self) -> None:
        data, self._unwritten = self._unwritten, bytearray()
        if data:
            await self._run(partial(self._write, self.size_bytes - len(data), data))

    async def _run(self, work: Callable[[], Result]) -> Result:
        try:
            return await self._space.thread.run(work)
        except OSError as error:
            failure = ApiError("overloaded", "The gateway cannot use its disk just now.", headers={"retry-after": "10"})
            raise failure.because(f"`scratch.folder` cannot be used: {error.strerror}") from None

    def _write(self, start: int, data: bytearray) -> None:
        if self._file is None:
            self._file = tempfile.TemporaryFile(dir=self._space.settings.folder)  # noqa: SIM115
        self._file.write(self._with_key_stream(start, data))
        self._file.flush()

    def _read(self, spans: list[Span]) -> bytes:
        if self._file is None:
            return b""
        descriptor = self._file.fileno()
        pieces = []
        for start, size_bytes in spans:
            encrypted = os.pread(descriptor, size_bytes, start)
            pieces.append(self._with_key_stream(start, encrypted))
        return b"".join(pieces)

    def _with_key_stream(self, start: int, data: bytes | bytearray) -> bytes:
        """Encrypt or decrypt the bytes at a position, by AES in counter mode."""
        block, skipped_bytes = divmod(start, _BLOCK_BYTES)
        encryptor = Cipher(self._cipher, modes.CTR(block.to_bytes(_BLOCK_BYTES))).encryptor()
        encryptor.update(bytes(skipped_bytes))
        return encryptor.update(data)

    def _close(self) -> None:
        if self._file:
            self._file.close()
