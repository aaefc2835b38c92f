"""Small shared documents, mirrored in every process so that the request path never waits for the store."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

import msgspec

from cachewall.state.documents import read_document
from cachewall.state.store import Store
from cachewall.telemetry.logs import fields, log

Document = TypeVar("Document")

_MAX_REMEMBERED_CHANGES = 512  # of one collection


class Marks(Protocol):
    """A store that can lose its latest writes in a failover, and shows by a process's mark how far back."""

    async def read_mark(self, writer: str) -> int:
        """Return the last mark that a process has written, or 0."""

    async def write_mark(self, writer: str, mark: int) -> None:
        """Write a process's mark. A store that has it also has all that the process wrote or read before."""


class _Change(NamedTuple):
    """A change to a stored document that this process has made or seen."""

    mark: int  # the first that was written after it
    key: str
    replaced: object  # the document before, or None


class MirroredCollection(Mapping[str, Document]):
    """This process's copy of one collection. A change holds here at once, and elsewhere after the next sync.

    `if_unreadable` stands for a stored document that cannot be decoded. Without it, such a document is left out.
    """

    def __init__(self, name: str, document_type: type[Document], if_unreadable: Document | None = None) -> None:
        self.name = name
        self.generation = 0  # rises with every change
        self.has_written = False
        self._decoder = msgspec.json.Decoder(document_type)
        self._if_unreadable = if_unreadable
        self._logged_keys: set[str] = set()  # of unreadable documents
        self._documents: dict[str, Document] = {}
        self._unsent: dict[str, Document | None] = {}  # changes that the store lacks; None is a deletion
        self._revision: int | None = None  # the store's, when the collection was last read
        self._stored: dict[str, Document] = {}  # what the store has, as far as this process knows
        self._changes: deque[_Change] = deque(maxlen=_MAX_REMEMBERED_CHANGES)

    @property
    def last_mark(self) -> int:
        """The mark that follows the latest change to the stored collection, or 0."""
        return self._changes[-1].mark if self._changes else 0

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

    async def restore(self, store: Store, stored_mark: int) -> None:
        """Make again the changes after a mark, which the store may have lost.

        Only a document that this process has seen replaced is replaced again. Any other is newer than its copy.
        """
        lost = [change for change in self._changes if change.mark > stored_mark]
        if len(lost) == _MAX_REMEMBERED_CHANGES:
            self.resend_all()
        elif lost:
            replaced_by_key = defaultdict(list)
            for change in lost:
                replaced_by_key[change.key].append(change.replaced)
            for key, replaced in replaced_by_key.items():
                await self._restore_document(store, key, replaced)
            await store.write_documents(self.name, {})  # This raises the revision, so the other processes read it.
        self._revision = None

    async def _restore_document(self, store: Store, key: str, replaced: list[object]) -> None:
        latest = self._stored.get(key)
        wanted = b"" if latest is None else msgspec.json.encode(latest)
        for _ in replaced:  # Other processes may be restoring each of the earlier versions.
            data = await read_document(store, self.name, key)
            found = self._decode(key, data) if data else None
            if found == latest or found not in replaced:
                return
            if await store.swap_document(self.name, key, data, wanted):
                return

    async def sync(self, store: Store, store_revision: int, mark: int) -> None:
        """Write local changes to the store, and then read the collection if another process has changed it.

        `mark` is the next that the process will write.
        """
        if self._revision is not None and store_revision < self._revision:
            self.resend_all()  # The store went back to an older snapshot.
        if self._unsent:
            await self._write_changes(store, mark)
            if store_revision == self._revision:  # The copy was current, so it need not be read back.
                self._revision += 1
            store_revision += 1
        if store_revision != self._revision:
            await self._read_all(store, mark)
            self._revision = store_revision
            self.generation += 1

    async def _write_changes(self, store: Store, mark: int) -> None:
        changes = dict(self._unsent)
        values = {}
        deleted_keys = set()
        for key, document in changes.items():
            if document is None:
                deleted_keys.add(key)
            else:
                values[key] = msgspec.json.encode(document)
        await store.write_documents(self.name, values, deleted_keys)
        self.has_written = True

        # This process's copy must be what the others will read, down to a float that was put as an integer.
        for key, data in values.items():
            stored = self._decode(key, data)
            if stored is not None and self._documents.get(key) is changes[key]:
                self._documents[key] = stored
            self._note_stored(key, stored, mark)
        for key in deleted_keys:
            self._note_stored(key, None, mark)

        # What changed again during the write stays unsent.
        self._unsent = {
            key: document
            for key, document in self._unsent.items()
            if key not in changes or changes[key] is not document
        }

    async def _read_all(self, store: Store, mark: int) -> None:
        stored = await store.read_documents(self.name)
        documents = {key: self._decode(key, data) for key, data in stored.items()}
        for key in documents.keys() | self._stored.keys():
            self._note_stored(key, documents.get(key), mark)
        documents |= self._unsent
        self._documents = {key: document for key, document in documents.items() if document is not None}

    def _note_stored(self, key: str, document: Document | None, mark: int) -> None:
        replaced = self._stored.pop(key, None)
        if document is not None:
            self._stored[key] = document
        if document != replaced:
            self._changes.append(_Change(mark, key, replaced))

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

    A store that comes back empty, or without its latest writes, gets them back from the mirrors, so that no wall opens.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._collections: dict[str, MirroredCollection[Any]] = {}
        self._epoch: str | None = None
        self._syncing = asyncio.Lock()  # The admin port syncs too, before it acknowledges a change.
        self._marks: Marks | None = None
        self._writer = ""

    @property
    def has_written(self) -> bool:
        """Whether this process has changed any stored collection."""
        return any(collection.has_written for collection in self._collections.values())

    def keep_marks(self, marks: Marks, writer: str) -> None:
        """From now on, notice lost writes even when other processes' new ones have made up the revisions."""
        self._marks = marks
        self._writer = writer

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
        last_mark = self._last_mark()
        stored_mark = await self._restore_lost_changes(last_mark, on_progress)
        revisions = await self._store.revisions()
        store_lost_data = self._epoch is not None and self._epoch != revisions.epoch
        if store_lost_data:
            for collection in self._collections.values():
                collection.resend_all()
        self._epoch = revisions.epoch
        for name, collection in self._collections.items():
            on_progress()
            await collection.sync(self._store, revisions.by_collection.get(name, 0), last_mark + 1)
        if self._marks and self._last_mark() != stored_mark:
            await self._marks.write_mark(self._writer, self._last_mark())

    async def _restore_lost_changes(self, last_mark: int, on_progress: Callable[[], None]) -> int:
        """Give the store the changes that came after the mark that it has, and return that mark."""
        if self._marks is None:
            return last_mark
        stored_mark = await self._marks.read_mark(self._writer)
        if stored_mark < last_mark:
            for collection in self._collections.values():
                on_progress()
                await collection.restore(self._store, stored_mark)
        return stored_mark

    def _last_mark(self) -> int:
        return max((collection.last_mark for collection in self._collections.values()), default=0)
