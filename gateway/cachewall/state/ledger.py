"""The usage ledger of one process. It keeps usage until the store has it, and sees that it is counted once.

A process writes its running totals, not increments, so a write that is repeated after a timeout, a restart of
the store or from a spool file adds nothing twice. A sequence number shows when the store has lost writes.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import islice
from pathlib import Path

from cachewall.state.records import Batch, Counts, RequestRecord, Retention, UsageKey, day_of
from cachewall.state.spool import claim_spool, list_spools, remove_spool, save_spool
from cachewall.state.store import Store
from cachewall_wire.job_thread import JobThread

_MAX_WAITING_RECORDS = 100_000
_ROWS_PER_BATCH = 1000
_KEEP_TOTALS_S = 7 * 86400  # how far back totals can be sent again
_ZERO_COUNTS = Counts()


class Ledger:
    """Collects this process's usage in memory, and writes it to the store in batches."""

    def __init__(self, store: Store, writer: str, spool_folder: Path, keep: Retention) -> None:
        self.keep = keep
        self.record_added = asyncio.Event()  # wakes the task that flushes
        self.dropped_records = 0  # Their usage still counts in the totals.
        self._store = store
        self._writer = writer
        self._spool_path = spool_folder / f"{writer}.json"
        self._spool_thread = JobThread("spool")
        self._sequence = 0  # of the last batch that the store acknowledged
        self._totals: dict[UsageKey, Counts] = {}
        self._unsent_keys: dict[UsageKey, None] = {}  # an ordered set of the totals that the store lacks
        self._unsent_records: deque[RequestRecord] = deque()
        self._added_count = 0
        self._spooled_count = 0  # what `_added_count` was when the spool file was written; 0 if there is none

    @property
    def waiting(self) -> int:
        """The number of records that the store lacks or, if it lacks none, the number of totals."""
        if self._unsent_records:
            return len(self._unsent_records)
        return len(self._unsent_keys)

    def add(self, day: str, record: RequestRecord) -> Counts:
        """Count a finished request. Returns this process's new total for its tenant and model on that day."""
        key = UsageKey(day, record.tenant, record.model)
        total = self._totals.get(key, _ZERO_COUNTS).plus(record.counts)
        self._totals[key] = total
        self._unsent_keys[key] = None
        if len(self._unsent_records) < _MAX_WAITING_RECORDS:
            self._unsent_records.append(record)
        else:
            self.dropped_records += 1
        self._added_count += 1
        self.record_added.set()
        return total

    async def flush(self, after_each_batch: Callable[[], Awaitable[None]] | None = None) -> None:
        """Write all that is waiting. With nothing waiting, an empty batch checks that the store has lost nothing."""
        waiting_rows = max(len(self._unsent_records), len(self._unsent_keys))
        for _ in range(waiting_rows // _ROWS_PER_BATCH + 1):
            await self._write_next_batch()
            if after_each_batch is not None:
                await after_each_batch()
        if self._spooled_count:
            self._spooled_count = 0
            self._spool_thread.submit(partial(remove_spool, self._spool_path))  # Its folder may be stuck.

    async def spool(self) -> None:
        """Put what is waiting on disk, so that it outlives this process. Raises `OSError`."""
        if not self.waiting:
            return
        if self._spooled_count == self._added_count and await self._spool_thread.run(self._spool_path.exists):
            return
        added_count = self._added_count
        batch = Batch(self._writer, sequence=0, totals=list(self._totals.items()), records=list(self._unsent_records))
        await self._spool_thread.run(partial(save_spool, self._spool_path, batch))
        self._spooled_count = added_count

    async def adopt_spools(self) -> None:
        """Write other processes' spool files to the store, and delete them.

        A process that still runs loses nothing by this: it has it all in memory, and spools it again.
        """
        for path in await self._spool_thread.run(partial(list_spools, self._spool_path.parent)):
            if path == self._spool_path:
                continue
            claimed = await self._spool_thread.run(partial(claim_spool, path, self._writer))
            if claimed is not None:
                await self._write_in_parts(claimed.batch)
                await self._spool_thread.run(partial(remove_spool, claimed.path))

    def resend_all_totals(self) -> None:
        """Have the next flush write every total again, for a store that may have lost some."""
        self._unsent_keys = dict.fromkeys(self._totals)

    def forget_old_days(self) -> None:
        """Drop the totals of days long past from memory, unless the store still lacks them."""
        oldest_day = day_of(time.time() - _KEEP_TOTALS_S)
        self._totals = {
            key: total for key, total in self._totals.items() if key.day >= oldest_day or key in self._unsent_keys
        }

    async def _write_in_parts(self, spooled: Batch) -> None:
        row_count = max(len(spooled.totals), len(spooled.records))
        for start in range(0, row_count, _ROWS_PER_BATCH):
            end = start + _ROWS_PER_BATCH
            totals = spooled.totals[start:end]
            records = spooled.records[start:end]
            await self._store.write_ledger(Batch(spooled.writer, sequence=0, totals=totals, records=records), self.keep)

    async def _write_next_batch(self) -> None:
        totals = [(key, self._totals[key]) for key in islice(self._unsent_keys, _ROWS_PER_BATCH)]
        records = list(islice(self._unsent_records, _ROWS_PER_BATCH))
        batch = Batch(self._writer, sequence=self._sequence + 1, totals=totals, records=records)
        try:
            stored_sequence = await self._store.write_ledger(batch, self.keep)
        except BaseException:
            # The reply that tells of lost writes may be the one that did not arrive.
            self.resend_all_totals()
            raise

        for key, sent_total in totals:
            del self._unsent_keys[key]
            if self._totals[key] is not sent_total:  # It grew during the write, and goes to the back of the queue.
                self._unsent_keys[key] = None
        for _ in records:
            self._unsent_records.popleft()

        store_lost_writes = stored_sequence < self._sequence
        self._sequence += 1
        if store_lost_writes:
            self.resend_all_totals()
            self.record_added.set()
