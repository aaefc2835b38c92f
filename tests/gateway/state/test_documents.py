"""Documents that wait in memory for the store."""

import asyncio
import time

import pytest

from cachewall.state.documents import UnwrittenDocuments
from cachewall.state.exposure import ExposureLog, OpeningRecord, read_openings
from cachewall.state.sqlite import SqliteStore
from cachewall.state.store import StoreDownError


def opening(characters):
    return OpeningRecord(time.time(), "system", characters, tokens=50, has_tools=False, digests=["ab"])


def test_a_document_waits_through_a_failed_write_and_is_then_written_once():
    unwritten = UnwrittenDocuments()
    writes = []

    async def fail(documents):
        raise StoreDownError("it is down")

    async def write(documents):
        writes.append(documents)

    unwritten.put("key", 1)
    with pytest.raises(StoreDownError):
        asyncio.run(unwritten.flush(fail))
    asyncio.run(unwritten.flush(write))
    asyncio.run(unwritten.flush(write))
    assert writes == [{"key": b"1"}]


def test_an_opening_that_replaces_one_being_written_is_written_too(tmp_path):
    async def stored_openings():
        store = SqliteStore(tmp_path)
        await store.connect()
        log = ExposureLog(store, "writer")
        log.put_opening("chat", "acme", 0, opening(characters=200))
        flushing = asyncio.create_task(log.flush())
        await asyncio.sleep(0)  # The write has begun.
        log.put_opening("chat", "acme", 0, opening(characters=300))
        await flushing
        await log.flush()
        openings = await read_openings(store, "2000-01-01")
        await store.aclose()
        return openings

    [(tenant, stored)] = asyncio.run(stored_openings())["chat"]
    assert (tenant, stored.characters) == ("acme", 300)
