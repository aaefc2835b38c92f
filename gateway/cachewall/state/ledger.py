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

from cachewall.state.labels import LabelLimit
from cachewall.state.quota import Cost
from cachewall.state.records import (
    Attribution,
    Batch,
    Counts,
    RequestRecord,
    Retention,
    Tally,
    TallyKey,
    UsageKey,
    day_of,
)
from cachewall.state.running_totals import RunningTotals
from cachewall.state.spool import claim_spool, list_spools, remove_spool, save_spool
from cachewall.state.store import Store
from cachewall_wire.job_thread import JobThread

_MAX_WAITING_RECORDS = 100_000
_MAX_SENT_RECORDS = 10_000  # that are kept, to be sent again if the store loses them
_ROWS_PER_BATCH = 1000
_KEEP_TOTALS_S = 7 * 86400  # how far back totals can be sent again
_KEEP_TALLIES_S = 2 * 86400  # the same for tallies, of which there are more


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
        self._totals: RunningTotals[UsageKey, Counts] = RunningTotals()
        self._tallies: RunningTotals[TallyKey, Tally] = RunningTotals()
        self._label_limit = LabelLimit()
        self._unsent_records: deque[RequestRecord] = deque()
        self._sent_records: deque[RequestRecord] = deque(maxlen=_MAX_SENT_RECORDS)
        self._added_count = 0
        self._spooled_count = 0  # what `_added_count` was when the spool file was written; 0 if there is none

    @property
    def waiting(self) -> int:
        """The number of records that the store lacks or, if it lacks none, the number of totals."""
        if self._unsent_records:
            return len(self._unsent_records)
        return self._totals.unsent_count or self._tallies.unsent_count

    def add(self, day: str, record: RequestRecord) -> Counts:
        """Count a finished request. Returns this process's new total for its tenant and model on that day."""
        total = self._totals.add(UsageKey(day, record.tenant, record.model), record.counts)
        if len(self._unsent_records) < _MAX_WAITING_RECORDS:
            self._unsent_records.append(record)
        else:
            self.dropped_records += 1
        self._added_count += 1
        self.record_added.set()
        return total

    def tally(self, day: str, record: RequestRecord, attribution: Attribution) -> Cost:
        """Count a request that has been added under its key, its user and each of its tags."""
        tenant, model = record.tenant, record.model
        amount = Tally(record.counts, attribution.budget_nanos, record.ended, attribution.units)
        if attribution.user:
            user = self._label_limit.admit(day, tenant, "user", attribution.user)
            self._tallies.add(TallyKey(day, tenant, model, "user", user), amount)
        for tag in {self._label_limit.admit(day, tenant, "tag", tag) for tag in attribution.tags}:
            self._tallies.add(TallyKey(day, tenant, model, "tag", tag), amount)
        key = TallyKey(day, tenant, model, "key", attribution.key, attribution.protection, attribution.route)
        return Cost(attribution.budget_nanos, key, self._tallies.add(key, amount).budget_nanos)

    async def flush(self, after_each_batch: Callable[[], Awaitable[None]] | None = None) -> None:
        """Write all that is waiting. With nothing waiting, an empty batch checks that the store has lost nothing."""
        waiting_rows = max(len(self._unsent_records), self._totals.unsent_count, self._tallies.unsent_count)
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
        batch = Batch(
            self._writer, 0, self._totals.everything(), list(self._unsent_records), tallies=self._tallies.everything()
        )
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
                if not await self._store.wait_for_replicas():
                    return
                await self._spool_thread.run(partial(remove_spool, claimed.path))

    def resend_all(self) -> None:
        """Have the next flush write every total and the latest records again, for a store that may have lost some."""
        while self._sent_records and len(self._unsent_records) < _MAX_WAITING_RECORDS:
            self._unsent_records.appendleft(self._sent_records.pop())
        self._resend_totals()

    def forget_old_days(self) -> None:
        """Drop the totals of days long past from memory, unless the store still lacks them."""
        self._totals.forget_before(day_of(time.time() - _KEEP_TOTALS_S))
        self._tallies.forget_before(day_of(time.time() - _KEEP_TALLIES_S))

    def _resend_totals(self) -> None:
        self._totals.resend_all()
        self._tallies.resend_all()

    async def _write_in_parts(self, spooled: Batch) -> None:
        row_count = max(len(spooled.totals), len(spooled.records), len(spooled.tallies))
        for start in range(0, row_count, _ROWS_PER_BATCH):
            part = slice(start, start + _ROWS_PER_BATCH)
            batch = Batch(spooled.writer, 0, spooled.totals[part], spooled.records[part], tallies=spooled.tallies[part])
            await self._store.write_ledger(batch, self.keep)

    async def _write_next_batch(self) -> None:
        totals = self._totals.unsent(_ROWS_PER_BATCH)
        tallies = self._tallies.unsent(_ROWS_PER_BATCH)
        records = list(islice(self._unsent_records, _ROWS_PER_BATCH))
        batch = Batch(self._writer, self._sequence + 1, totals, records, tallies=tallies)
        try:
            stored_sequence = await self._store.write_ledger(batch, self.keep)
        except BaseException:
            # The reply that tells of lost writes may be the one that did not arrive.
            self._resend_totals()
            raise

        self._totals.note_sent(totals)
        self._tallies.note_sent(tallies)
        for _ in records:
            self._sent_records.append(self._unsent_records.popleft())

        # A higher sequence is from a write whose reply did not arrive, which may have hidden a loss.
        may_have_lost_writes = stored_sequence != self._sequence
        self._sequence += 1
        if may_have_lost_writes:
            self.resend_all()
            self.record_added.set()
