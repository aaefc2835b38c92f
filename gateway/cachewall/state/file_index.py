"""Which files and batches each tenant has. Lists come from here, since a provider's own would show everyone's."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Generic, NamedTuple, TypeVar

import msgspec

from cachewall.state.documents import read_document
from cachewall.state.file_records import BatchRecord, FileRecord, StoredObject
from cachewall.state.store import Store, StoreDownError
from cachewall_wire.fair_queue import FairQueue

Record = TypeVar("Record", bound=StoredObject)

_OPEN_BATCHES = "open-batches"
_LINE_MODELS = "batch-models"
_CALLS_AT_ONCE = 2  # so that the ledger and the probes always get through to the store
_MAX_WAIT_S = 30
_MAX_ADDING_WAIT_S = 600  # The request before may be sending a whole batch.
_MAX_TRIES = 20


class OpenBatch(NamedTuple):
    """Where to find a batch that has not been settled."""

    identity: str
    key: str
    created: float


class Records(Generic[Record]):
    """One sort of record, in a collection for each tenant. Any call may raise `StoreError`."""

    def __init__(self, store: Store, turns: FairQueue, name: str, record_type: type[Record]) -> None:
        self._store = store
        self._turns = turns
        self._name = name
        self._decoder = msgspec.json.Decoder(record_type)

    async def all(self, identity: str) -> list[Record]:
        """Return all of a tenant's records."""
        async with self._turn(identity) as collection:
            stored = await self._store.read_documents(collection)
            return [self._decoder.decode(data) for data in stored.values()]

    async def get(self, identity: str, key: str) -> Record | None:
        """Return one of a tenant's records, if it has that one."""
        async with self._turn(identity) as collection:
            stored = await read_document(self._store, collection, key)
        return self._decoder.decode(stored) if stored else None

    async def add(self, record: Record) -> bool:
        """Store a record unless its tenant has one with that key. Returns whether it did."""
        async with self._turn(record.identity) as collection:
            is_added = await self._store.swap_document(collection, record.key, b"", msgspec.json.encode(record))
        await self._store.wait_for_replicas()  # The provider has it already, so a late replica is no reason to fail.
        return is_added

    async def update(self, record: Record, change: Callable[[Record], Record | None]) -> Record | None:
        """Apply a change to a record as the store has it now, and return the result. None is a record that is gone."""
        async with self._turn(record.identity) as collection:
            for _ in range(_MAX_TRIES):
                stored = await read_document(self._store, collection, record.key)
                if not stored:
                    return None
                changed = change(self._decoder.decode(stored))
                encoded = b"" if changed is None else msgspec.json.encode(changed)
                if encoded == stored or await self._store.swap_document(collection, record.key, stored, encoded):
                    return changed
        raise StoreDownError("a record keeps changing")

    async def remove(self, record: Record) -> None:
        """Forget a record."""
        await self.update(record, lambda _: None)

    @asynccontextmanager
    async def _turn(self, identity: str) -> AsyncIterator[str]:
        """Wait for a tenant's turn at the store, and give the name of its collection."""
        async with _turn_at(self._turns, identity, _MAX_WAIT_S):
            yield f"{self._name}:{identity}"


class FileIndex:
    """All tenants' files and batches. Any call may raise `StoreError`."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._additions = FairQueue(None, slots_per_owner=1)
        turns = FairQueue(_CALLS_AT_ONCE, slots_per_owner=1)
        self.files = Records(store, turns, "files", FileRecord)
        self.batches = Records(store, turns, "batches", BatchRecord)

    def adding(self, identity: str) -> AbstractAsyncContextManager[None]:
        """Wait until no other request in this process is checking and adding to what a tenant has, for `async with`."""
        return _turn_at(self._additions, identity, _MAX_ADDING_WAIT_S)

    async def open_batch(self, record: BatchRecord, line_models: dict[str, bytes]) -> bool:
        """Store a new batch, and note it as one to follow. Returns false if its tenant has one with that key.

        `line_models` has the joined digests of the `custom_id`s that ask for each model but the first.
        """
        entry = msgspec.json.encode(OpenBatch(record.identity, record.key, record.created))
        await self._store.swap_document(_OPEN_BATCHES, record.id, b"", entry)
        if line_models:
            await self._store.swap_document(_LINE_MODELS, record.id, b"", msgspec.json.encode(line_models))
        return await self.batches.add(record)

    async def open_batches(self) -> dict[str, OpenBatch]:
        """Return all tenants' batches that have not been settled, by id."""
        stored = await self._store.read_documents(_OPEN_BATCHES)
        return {batch_id: msgspec.json.decode(entry, type=OpenBatch) for batch_id, entry in stored.items()}

    async def close_batch(self, batch_id: str) -> None:
        """Stop following a batch."""
        await self._delete(_OPEN_BATCHES, batch_id)

    async def line_models(self, batch_id: str) -> dict[str, bytes]:
        """Return what `open_batch` was given."""
        stored = await read_document(self._store, _LINE_MODELS, batch_id)
        return msgspec.json.decode(stored or b"{}", type=dict[str, bytes])

    async def remove_batch(self, record: BatchRecord) -> None:
        """Forget a batch that has been settled."""
        await self._delete(_LINE_MODELS, record.id)
        await self.batches.remove(record)

    async def _delete(self, collection: str, key: str) -> None:
        stored = await read_document(self._store, collection, key)
        if stored:
            await self._store.swap_document(collection, key, stored, b"")


@asynccontextmanager
async def _turn_at(queue: FairQueue, identity: str, max_wait_s: float) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(max_wait_s):
            await queue.acquire(identity)
    except TimeoutError:
        raise StoreDownError("it is too busy") from None
    try:
        yield
    finally:
        queue.release(identity)
