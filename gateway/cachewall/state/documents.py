"""Helpers for the collections that no process keeps a copy of. Any call on a store may raise `StoreError`."""

from collections.abc import Awaitable, Callable, Mapping

import msgspec

from cachewall.state.store import Store

WriteDocuments = Callable[[Mapping[str, bytes]], Awaitable[None]]  # takes encoded documents by key


class UnwrittenDocuments:
    """Documents that wait in memory until the store has taken them."""

    def __init__(self) -> None:
        self._encoded: dict[str, bytes] = {}

    def __len__(self) -> int:
        return len(self._encoded)

    def put(self, key: str, document: object) -> None:
        """Add a document, in place of any that waits under the same key."""
        self._encoded[key] = msgspec.json.encode(document)

    async def flush(self, write: WriteDocuments) -> None:
        """Write the documents that wait. All stay if that fails, and so does one that is put during the write."""
        if not self._encoded:
            return
        written = dict(self._encoded)
        await write(written)
        self._encoded = {key: data for key, data in self._encoded.items() if written.get(key) != data}


async def read_document(store: Store, collection: str, key: str) -> bytes:
    """Return one encoded document, or empty bytes if there is none."""
    stored = await store.read_some_documents(collection, [key])
    return stored.get(key, b"")


async def delete_where(store: Store, collection: str, is_obsolete: Callable[[str, bytes], bool]) -> None:
    """Delete a collection's obsolete documents. `is_obsolete` is given each key and its encoded document."""
    stored = await store.read_documents(collection)
    keys = [key for key, data in stored.items() if is_obsolete(key, data)]
    if keys:
        await store.write_documents(collection, {}, keys)
