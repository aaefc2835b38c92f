"""Following each batch to its end, whether or not its tenant asks after it, and settling it then.

A tenant gets a batch's results only once it is settled. So it cannot delete them before they have been counted.
"""

import asyncio
import time
from functools import partial

from msgspec.structs import replace

from cachewall.config.policy import name_in
from cachewall.dialects.json_values import Json
from cachewall.proxy.files.accounts import Account, MissingError, account_at, call_about
from cachewall.proxy.files.charges import charges_of, count_in_local_limits, enter_in_ledger, unknown_use
from cachewall.proxy.files.progress import GIVEN_UP, progress_in
from cachewall.proxy.files.results import BatchResults
from cachewall.proxy.gateway import Gateway
from cachewall.sharing.resources import Resources
from cachewall.state.file_index import OpenBatch
from cachewall.state.file_records import BATCH_OUTPUT, BatchCharge, BatchRecord, FileRecord
from cachewall.state.store import StoreError
from cachewall.telemetry.logs import fields, log
from cachewall.telemetry.traffic import Sums
from cachewall.upstreams.tasks import BackgroundTasks
from cachewall_wire.errors import ApiError
from cachewall_wire.fair_queue import FairQueue

ASK_EVERY_S = 60.0  # after a batch's first minute, in which it is asked after more often

_FIRST_ASK_S = 5.0
_GIVE_UP_S = 7 * 86400  # A provider ends a batch within a day.
_UNRECORDED_S = 600  # after which a batch that has no record will get none
_MISSING_S = 6 * 3600  # after which a batch or its results are taken to be lost
_SETTLING_WAIT_S = 10  # by a tenant's request
_AT_ONCE = 8


class BatchFollower:
    """Keeps the records of batches up to date. Any process may do so, and all that it writes is safe to repeat."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._index = gateway.state.file_index
        self._tasks = BackgroundTasks()
        self._turns = FairQueue(_AT_ONCE, slots_per_owner=1)
        self._asked_at: dict[str, float] = {}  # by batch id

    async def follow_due(self) -> None:
        """Start asking after each open batch whose time has come. Raises `StoreError`."""
        now = time.time()
        open_batches = await self._index.open_batches()
        self._asked_at = {key: self._asked_at.get(key, batch.created) for key, batch in open_batches.items()}
        for batch_id, batch in open_batches.items():
            asked_at = self._asked_at[batch_id]
            if now - asked_at >= min(ASK_EVERY_S, max(_FIRST_ASK_S, asked_at - batch.created)):
                self._asked_at[batch_id] = now
                self._tasks.start(batch_id, partial(self._follow, batch_id, batch))

    async def refreshed(self, record: BatchRecord, account: Account, reply: Json | None = None) -> BatchRecord:
        """Return a batch as it is now, going by `reply` or else by a new call. If it has ended, it is soon settled."""
        if not record.progress.ended_at:
            record = await self._update_progress(record, account, reply)
        if record.is_settled or not record.progress.ended_at:
            return record
        batch = OpenBatch(record.identity, record.key, record.created)
        if settling := self._tasks.start(record.id, partial(self._follow, record.id, batch)):
            await asyncio.wait([settling], timeout=_SETTLING_WAIT_S)
        return await self._index.batches.get(record.identity, record.key) or record

    async def aclose(self) -> None:
        """Stop what is running. Another process, or the next start, takes it up again."""
        await self._tasks.aclose()

    async def _follow(self, batch_id: str, batch: OpenBatch) -> None:
        await self._turns.acquire(batch.identity)
        try:
            record = await self._index.batches.get(batch.identity, batch.key)
            if record and record.id == batch_id:
                with Resources(self._gateway.sharing, record.content.tenant) as resources:
                    await self._advance(record, resources)
            elif time.time() - batch.created > _UNRECORDED_S:
                await self._index.close_batch(batch_id)
        except ApiError as error:
            values = fields(tenant=name_in(batch.identity), batch=batch_id, cause=error.cause or error.code)
            log.warning("a batch cannot be followed just now", extra=values)
        except StoreError:
            pass  # The state's own sync reports an outage.
        finally:
            self._turns.release(batch.identity)

    async def _advance(self, record: BatchRecord, resources: Resources) -> None:
        """Ask after a batch, and settle it if it has ended. After a week of failures it is settled by estimates."""
        account = None
        charge = record.charge
        try:
            account = account_at(self._gateway, record.identity, record.origin, resources)
            if not record.progress.ended_at:
                record = await self._update_progress(record, account, None)
            if record.progress.ended_at and charge is None:
                charge = await self._measure(record, account)
        except ApiError:
            if time.time() - record.created < _GIVE_UP_S:
                raise
        if charge is None and time.time() - record.created >= _GIVE_UP_S:
            record = await self._give_up(record)
            charge = self._estimate(record)
        if charge:
            await self._settle(record, charge, account)

    async def _update_progress(self, record: BatchRecord, account: Account, reply: Json | None) -> BatchRecord:
        try:
            answer = reply or await account.ask_about(record)
        except MissingError:
            return await self._note_missing(record)
        updated = await self._index.batches.update(
            record, lambda stored: replace(stored, progress=progress_in(answer, stored.api, stored.progress))
        )
        return updated or record

    async def _note_missing(self, record: BatchRecord) -> BatchRecord:
        """Give a batch up once it has long been missing. A 404 may be a proxy's, or come from a key that is wrong."""
        since = record.progress.missing_since or time.time()
        if time.time() - since >= _MISSING_S:
            return await self._give_up(record)
        noted = await self._index.batches.update(
            record, lambda stored: replace(stored, progress=replace(stored.progress, missing_since=since))
        )
        return noted or record

    async def _give_up(self, record: BatchRecord) -> BatchRecord:
        def end(stored: BatchRecord) -> BatchRecord:
            if stored.progress.ended_at:
                return stored
            progress = replace(stored.progress, status=GIVEN_UP[stored.api], ended_at=time.time(), is_lost=True)
            return replace(stored, progress=progress)

        return await self._index.batches.update(record, end) or record

    async def _measure(self, record: BatchRecord, account: Account) -> BatchCharge:
        if record.progress.is_lost:
            return self._estimate(record)
        results = BatchResults(account, record.content, record.id, record.created)
        file_bytes = {}
        try:
            if record.api == "anthropic":
                await results.measure(call_about(record, "GET", "/results"), record.upstream_id)
            for file_id in filter(None, (record.progress.output_file, record.progress.error_file)):
                file_bytes[file_id] = await results.measure(call_about(record, "GET", "/content", file_id), file_id)
        except MissingError:
            if time.time() - (record.progress.ended_at or 0) < _MISSING_S:
                raise
            return self._estimate(record)
        settings = self._gateway.snapshot.settings
        return BatchCharge(time.time(), charges_of(record.content, results.use_by_model, settings), file_bytes)

    def _estimate(self, record: BatchRecord) -> BatchCharge:
        values = fields(tenant=record.content.tenant, batch=record.id)
        log.error("a batch's results cannot be had, so it is charged by an estimate of its prompts", extra=values)
        settings = self._gateway.snapshot.settings
        return BatchCharge(time.time(), charges_of(record.content, unknown_use(record.content), settings), {})

    async def _settle(self, record: BatchRecord, charge: BatchCharge, account: Account | None) -> None:
        """Fix the charge unless another process has, enter it in the ledger, and give the tenant its results."""
        batches = self._index.batches
        state = self._gateway.state
        charged = await batches.update(record, lambda stored: replace(stored, charge=stored.charge or charge))
        if charged and charged.charge and not charged.is_settled:
            if record.charge is None and charged.charge is charge:
                count_in_local_limits(state, charged, charge)
                for model, each in charge.models.items():
                    spend = Sums(cost_nanos=each.counts.cost_nanos)
                    self._gateway.telemetry.traffic.add_to_day(charge.at, charged.content.tenant, model, spend)
            await enter_in_ledger(state, charged, charged.charge, account.replica.name if account else "")
            for file in _result_files(charged):
                await self._index.files.add(file)
            charged = await batches.update(record, lambda stored: replace(stored, is_settled=True))
            log.info("a batch is settled", extra=fields(tenant=record.content.tenant, batch=record.id))
        if charged and charged.is_erased and account:
            await delete_settled(charged, account)
        await self._index.close_batch(record.id)


async def delete_settled(record: BatchRecord, account: Account) -> None:
    """Delete a settled batch's results at its provider, and forget it. Raises `ApiError`."""
    if record.api == "anthropic":
        await account.delete(record)
    for file in _result_files(record):
        await account.delete_file(file)
    await account.gateway.state.file_index.remove_batch(record)


def _result_files(record: BatchRecord) -> list[FileRecord]:
    """Return the records of a charged batch's files of results."""
    if record.charge is None:
        return []
    created = record.shown_time(record.progress.ended_at) or record.created
    return [
        FileRecord(
            identity=record.identity,
            upstream_id=file_id,
            origin=record.origin,
            api=record.api,
            created=created,
            azure_version=record.azure_version,
            name="batch_output.jsonl" if file_id == record.progress.output_file else "batch_errors.jsonl",
            purpose=BATCH_OUTPUT,
            size_bytes=size_bytes,
            expires=created + record.output_lifetime_s if record.output_lifetime_s else None,
            content=record.content,
            batch_id=record.id,
            batch_created=record.created,
        )
        for file_id, size_bytes in record.charge.file_bytes.items()
    ]
