"""Small shared documents, mirrored in every process so that the request path never waits for one."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import msgspec

from cachewall.state.store import Store
from cachewall.telemetry.logs import fields, log

Document = TypeVar("Document")


class Shelf(Mapping[str, Document]):
    """One collection. A change holds here at once, and elsewhere after the next sync."""

    def __init__(self, shape: type[Document], unreadable: Document | None = None) -> None:
        """`unreadable` stands for a stored document that cannot be read. Without it, that one is left out."""
        self._unreadable = unreadable
        self._reported: set[str] = set()
        self.generation = 0  # rises with every change
        self._decoder = msgspec.json.Decoder(shape)
        self._documents: dict[str, Document] = {}
        self._unsent: dict[str, Document | None] = {}
        self._revision: int | None = None

    def __getitem__(self, key: str) -> Document:
        return self._documents[key]

    def __contains__(self, key: object) -> bool:
        return key in self._documents

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._documents))

    def __len__(self) -> int:
        return len(self._documents)

    def put(self, key: str, document: Document) -> None:
        self._documents[key] = self._unsent[key] = document
        self.generation += 1

    def delete(self, key: str) -> None:
        if self._documents.pop(key, None) is not None:
            self._unsent[key] = None
            self.generation += 1

    def resend(self) -> None:
        self._unsent = {**self._documents, **self._unsent}
        self._revision = None

    async def sync(self, store: Store, name: str, revision: int) -> None:
        if revision < (self._revision or 0):  # The store went back to an older snapshot.
            self.resend()
        if sent := dict(self._unsent):
            values = {key: msgspec.json.encode(document) for key, document in sent.items() if document is not None}
            await store.write(name, values, sent.keys() - values.keys())
            self._unsent = {key: now for key, now in self._unsent.items() if key not in sent or sent[key] is not now}
            revision += 1
        if revision != self._revision:
            documents: dict[str, Document | None] = {}
            for key, data in (await store.read(name)).items():
                documents[key] = self._decoded(name, key, data)
            self._documents = {key: value for key, value in (documents | self._unsent).items() if value is not None}
            self._revision = revision
            self.generation += 1

    def _decoded(self, name: str, key: str, data: bytes) -> Document | None:
        try:
            return self._decoder.decode(data)
        except (msgspec.DecodeError, UnicodeError, TypeError) as error:
            if key not in self._reported:
                self._reported.add(key)
                effect = "is ignored" if self._unreadable is None else "closes its wall until it is replaced"
                message = f"a stored record cannot be read, and {effect}"
                log.error(message, extra=fields(collection=name, key=key, reason=str(error)))
            return self._unreadable


class Shelves:
    """A store that comes back empty gets its documents back from the mirrors, so that no wall opens."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._shelves: dict[str, Shelf[Any]] = {}
        self._epoch: str | None = None

    def open(self, name: str, shape: type[Document], unreadable: Document | None = None) -> Shelf[Document]:
        return self._shelves.setdefault(name, Shelf(shape, unreadable))

    async def sync(self) -> None:
        revisions = await self._store.revisions()
        if self._epoch not in (None, revisions.epoch):
            for shelf in self._shelves.values():
                shelf.resend()
        self._epoch = revisions.epoch
        for name, shelf in self._shelves.items():
            await shelf.sync(self._store, name, revisions.counts.get(name, 0))
