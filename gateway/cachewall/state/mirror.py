"""Small shared documents, mirrored in every process so that the request path never waits for the store."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import msgspec

from cachewall.state.store import Store
from cachewall.telemetry.logs import fields, log

Document = TypeVar("Document")


class MirroredCollection(Mapping[str, Document]):
    """This process's copy of one collection. A change holds here at once, and elsewhere after the next sync.

    `if_unreadable` stands for a stored document that cannot be decoded. Without it, such a document is left out.
    """

    def __init__(self, name: str, document_type: type[Document], if_unreadable: Document | None = None) -> None:
        self.name = name
        self.generation = 0  # rises with every change
        self._decoder = msgspec.json.Decoder(document_type)
        self._if_unreadable = if_unreadable
        self._logged_keys: set[str] = set()  # of unreadable documents
        self._documents: dict[str, Document] = {}
        self._unsent: dict[str, Document | None] = {}  # changes that the store lacks; None is a deletion
        self._revision: int | None = None  # the store's, when the collection was last read

    def __getitem__(self, key: str) -> Document:
        return self._documents[key]

    def __contains__(self, key: object) -> bool:
        return key in self._documents

    def __iter__(self) -> Iterator[str]:
        """Iterate over a copy of the keys, so that the collection may change meanwhile."""
        return iter(list(self._documents))

    def __len__(self) -> int:
        return len(self._documents)

    def put(self, key: str, document: Document) -> None:
        """Add or replace a document."""
        self._documents[key] = document
        self._unsent[key] = document
        self.generation += 1

    def delete(self, key: str) -> None:
        """Remove a document, if this process has it."""
        removed = self._documents.pop(key, None)
        if removed is not None:
            self._unsent[key] = None
            self.generation += 1

    def resend_all(self) -> None:
        """Make the next sync write every document, and read the collection again."""
        self._unsent = {**self._documents, **self._unsent}
        self._revision = None

    async def sync(self, store: Store, store_revision: int) -> None:
        """Write local changes to the store, and then read the collection if another process has changed it."""
        if self._revision is not None and store_revision < self._revision:
            self.resend_all()  # The store went back to an older snapshot.
        if self._unsent:
            await self._write_changes(store)
            if store_revision == self._revision:  # The copy was current, so it need not be read back.
                self._revision += 1
            store_revision += 1
        if store_revision != self._revision:
            await self._read_all(store)
            self._revision = store_revision
            self.generation += 1

    async def _write_changes(self, store: Store) -> None:
        changes = dict(self._unsent)
        values = {}
        deleted_keys = set()
        for key, document in changes.items():
            if document is None:
                deleted_keys.add(key)
            else:
                values[key] = msgspec.json.encode(document)
        await store.write_documents(self.name, values, deleted_keys)

        # This process's copy must be what the others will read, down to a float that was put as an integer.
        for key, data in values.items():
            stored = self._decode(key, data)
            if stored is not None and self._documents.get(key) is changes[key]:
                self._documents[key] = stored

        # What changed again during the write stays unsent.
        self._unsent = {
            key: document
            for key, document in self._unsent.items()
            if key not in changes or changes[key] is not document
        }

    async def _read_all(self, store: Store) -> None:
        stored = await store.read_documents(self.name)
        documents = {key: self._decode(key, data) for key, data in stored.items()}
        documents |= self._unsent
        self._documents = {key: document for key, document in documents.items() if document is not None}

    def _decode(self, key: str, data: bytes) -> Document | None:
        try:
            return self._decoder.decode(data)
        except (msgspec.DecodeError, UnicodeError, TypeError) as error:
            self._log_unreadable(key, error)
            return self._if_unreadable

    def _log_unreadable(self, key: str, error: Exception) -> None:
        if key in self._logged_keys:
            return
        self._logged_keys.add(key)
        if self._if_unreadable is None:
            message = "a stored record cannot be read, and is ignored"
        else:
            message = "a stored record cannot be read, and closes its wall until it is replaced"
        log.error(message, extra=fields(collection=self.name, key=key, reason=str(error)))


class Mirror:
    """Keeps all of a process's collections in step with the store.

    A store that comes back empty gets its documents back from the mirrors, so that no wall opens.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._collections: dict[str, MirroredCollection[Any]] = {}
        self._epoch: str | None = None
        self._syncing = asyncio.Lock()  # The admin port syncs too, before it acknowledges a change.

    def open(
        self, name: str, document_type: type[Document], if_unreadable: Document | None = None
    ) -> MirroredCollection[Document]:
        """Return the collection of that name. It is empty until the next sync."""
        if name not in self._collections:
            self._collections[name] = MirroredCollection(name, document_type, if_unreadable)
        return self._collections[name]

    async def sync(self, on_progress: Callable[[], None] = lambda: None) -> None:
        """Exchange every collection's changes with the store. `on_progress` is called before each."""
        async with self._syncing:
            await self._sync(on_progress)

    async def _sync(self, on_progress: Callable[[], None]) -> None:
        revisions = await self._store.revisions()
        store_lost_data = self._epoch is not None and self._epoch != revisions.epoch
        if store_lost_data:
            for collection in self._collections.values():
                collection.resend_all()
        self._epoch = revisions.epoch
        for name, collection in self._collections.items():
            on_progress()
            await collection.sync(self._store, revisions.by_collection.get(name, 0))
