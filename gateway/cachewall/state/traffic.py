"""Sharing each process's sums of traffic through the store, so that the console shows the whole deployment.

A process writes only documents of its own, with running totals, so a repeated write counts once.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Container, Iterator
from contextlib import suppress
from typing import NamedTuple, TypeVar

import msgspec

from cachewall.state.documents import delete_where
from cachewall.state.store import Store
from cachewall.telemetry.traffic import MINUTES, Minute, Shard, Traffic

Document = TypeVar("Document")

_DAYS = "traffic-days"  # by the start of the day, process and shard
_MINUTES = "traffic-minutes"  # by the start of the minute, and process
_DAY_S = 86400


class StoredTraffic(NamedTuple):
    """The documents of all processes, still encoded."""

    days: dict[str, bytes]
    minutes: dict[str, bytes]

    def todays_shards(self, numbers: Container[int] | None = None) -> Iterator[tuple[int, Shard]]:
        """Yield today's shards, or those that have one of these numbers, each with its number."""
        wanted = {key: data for key, data in self.days.items() if numbers is None or _number_in(key) in numbers}
        for key, shard in _decoded(wanted, Shard, _today()):
            yield _number_in(key), shard

    def recent_minutes(self, count: int = MINUTES) -> dict[int, list[Minute]]:
        """Return the processes' sums of the last minutes by their start, in order."""
        by_start = defaultdict(list)
        for key, minute in _decoded(self.minutes, Minute, _oldest_minute(count)):
            by_start[_start_in(key)].append(minute)
        return dict(sorted(by_start.items()))


class TrafficLog:
    """Writes this process's sums, and reads those of all. Any call may raise `StoreError`."""

    def __init__(self, store: Store, writer: str, traffic: Traffic) -> None:
        self._store = store
        self._writer = writer
        self._traffic = traffic
        self._writing = asyncio.Lock()  # so that no older total replaces a newer one

    async def flush(self) -> None:
        """Write the sums that have changed."""
        traffic = self._traffic
        async with self._writing:
            traffic.add_up_recent()
            traffic.forget_before(_today(), _oldest_minute())
            shard_keys, traffic.changed_shards = traffic.changed_shards, set()
            starts, traffic.changed_minutes = traffic.changed_minutes, set()
            days = {f"{day}\t{self._writer}\t{number}": traffic.shards[day, number] for day, number in shard_keys}
            minutes = {f"{start}\t{self._writer}": traffic.minutes[start] for start in starts}
            try:
                for collection, documents in ((_DAYS, days), (_MINUTES, minutes)):
                    if encoded := {key: msgspec.json.encode(document) for key, document in documents.items()}:
                        await self._store.write_documents(collection, encoded)
            except BaseException:
                traffic.changed_shards |= shard_keys
                traffic.changed_minutes |= starts
                raise

    async def read(self) -> StoredTraffic:
        """Return what all processes have written, with this one's latest requests."""
        await self.flush()
        return StoredTraffic(await self._store.read_documents(_DAYS), await self._store.read_documents(_MINUTES))

    async def forget_old(self) -> None:
        """Delete all processes' documents that the console no longer shows."""
        await delete_where(self._store, _DAYS, lambda key, _: _start_in(key) < _today())
        await delete_where(self._store, _MINUTES, lambda key, _: _start_in(key) < _oldest_minute())


def _decoded(documents: dict[str, bytes], document_type: type[Document], oldest: int) -> Iterator[tuple[str, Document]]:
    """Yield the documents from a time on. A damaged one is left out, and its process replaces it."""
    decoder = msgspec.json.Decoder(document_type)
    for key, data in documents.items():
        if _start_in(key) >= oldest:
            with suppress(msgspec.DecodeError):
                yield key, decoder.decode(data)


def _start_in(key: str) -> int:
    return int(key.partition("\t")[0])


def _number_in(key: str) -> int:
    return int(key.rpartition("\t")[2])


def _today() -> int:
    return int(time.time()) // _DAY_S * _DAY_S


def _oldest_minute(count: int = MINUTES) -> int:
    return (int(time.time()) // 60 - count + 1) * 60
