"""Keeping usage until the store has it, and making sure that it has it once.

A process writes its running totals, not increments, so a write that is repeated after a timeout, a restart of
the store or from a spool file adds nothing twice. A sequence number shows when the store has lost writes.
"""

import asyncio
import os
import time
from collections import deque
from contextlib import suppress
from itertools import islice
from pathlib import Path

import msgspec

from cachewall.state.records import Account, Batch, Counts, RequestRecord, Retention, day_of
from cachewall.state.store import FORMAT_VERSION, Store
from cachewall.telemetry.logs import fields, log

_MAX_WAITING_RECORDS = 100_000
_BATCH_ROWS = 1000
_REMEMBER_S = 7 * 86400  # how far back totals can be sent again
_ADOPT_WITHIN_S = 27 * 86400  # Redis remembers for 35 days what each writer has added
_NOTHING = Counts()


class Ledger:
    def __init__(self, store: Store, writer: str, spool: Path, keep: Retention) -> None:
        self.keep = keep
        self.written = asyncio.Event()  # set by each new record
        self.dropped_records = 0
        self._store = store
        self._writer = writer
        self._spool = spool / f"{writer}.json"
        self._sequence = 0
        self._totals: dict[Account, Counts] = {}
        self._unsent: dict[Account, None] = {}
        self._records: deque[RequestRecord] = deque()
        self._added = 0
        self._spooled = 0  # what `_added` was at the last spool

    @property
    def waiting(self) -> int:
        return len(self._records) or len(self._unsent)

    def add(self, day: str, record: RequestRecord) -> Counts:
        """Returns this process's new total for the record's tenant and model on that day."""
        account = Account(day, record.tenant, record.model)
        total = self._totals[account] = self._totals.get(account, _NOTHING).plus(record.counts)
        self._unsent[account] = None
        if len(self._records) < _MAX_WAITING_RECORDS:
            self._records.append(record)
        else:
            self.dropped_records += 1
        self._added += 1
        self.written.set()
        return total

    async def flush(self) -> None:
        """Write all that was waiting. If nothing was, check that the store has lost nothing."""
        for _ in range(max(len(self._records), len(self._unsent)) // _BATCH_ROWS + 1):
            await self._write_batch()
        if self._spooled:
            self._spooled = 0
            with suppress(OSError):
                self._spool.unlink()

    async def spool(self) -> None:
        """Put what is waiting on disk, for this process or the next. Raises `OSError`."""
        if self.waiting and self._spooled != self._added:
            added, batch = self._added, Batch(self._writer, 0, list(self._totals.items()), list(self._records))
            await asyncio.to_thread(_save, self._spool, batch)
            self._spooled = added

    async def adopt_spools(self) -> None:
        """Write what other processes left. One that still runs has it all in memory, and spools it again."""
        for path in await asyncio.to_thread(lambda: list(self._spool.parent.glob("*.json"))):
            if path != self._spool and (taken := await asyncio.to_thread(_take, path, self._writer)):
                batch, claimed = taken
                for start in range(0, max(len(batch.totals), len(batch.records)), _BATCH_ROWS):
                    rows = slice(start, start + _BATCH_ROWS)
                    part = Batch(batch.writer, 0, batch.totals[rows], batch.records[rows])
                    await self._store.write_ledger(part, self.keep)
                claimed.unlink(missing_ok=True)

    def forget_old_days(self) -> None:
        oldest = day_of(time.time() - _REMEMBER_S)
        self._totals = {key: sums for key, sums in self._totals.items() if key.day >= oldest or key in self._unsent}

    async def _write_batch(self) -> None:
        totals = [(account, self._totals[account]) for account in islice(self._unsent, _BATCH_ROWS)]
        records = list(islice(self._records, _BATCH_ROWS))
        try:
            stored = await self._store.write_ledger(Batch(self._writer, self._sequence + 1, totals, records), self.keep)
        except BaseException:  # The reply that tells of lost writes may be the one that did not arrive.
            self._unsent = dict.fromkeys(self._totals)
            raise
        for account, counts in totals:
            del self._unsent[account]
            if self._totals[account] is not counts:
                self._unsent[account] = None
        for _ in records:
            self._records.popleft()
        lost, self._sequence = stored < self._sequence, self._sequence + 1
        if lost:
            self._unsent = dict.fromkeys(self._totals)
            self.written.set()


def _save(path: Path, batch: Batch) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with path.with_suffix(".part").open("wb") as file:
        file.write(msgspec.json.encode(batch))
        file.flush()
        os.fsync(file.fileno())
    path.with_suffix(".part").replace(path)


def _take(path: Path, taker: str) -> tuple[Batch, Path] | None:
    """Renaming first means that a newer file from a live owner is not the one deleted afterwards."""
    with suppress(OSError):
        claimed = path.rename(path.with_name(f"{path.name.partition('.')[0]}.{taker}.json"))
        with suppress(msgspec.DecodeError):
            batch = msgspec.json.decode(claimed.read_bytes(), type=Batch)
            if batch.version == FORMAT_VERSION and time.time() - claimed.stat().st_mtime < _ADOPT_WITHIN_S:
                return batch, claimed
        kept = claimed.rename(claimed.with_suffix(".rejected"))
        log.error("a spool file is damaged, too old or too new, and is not counted", extra=fields(file=kept))
    return None
