"""The shared store: Redis, for any number of workers and pods. `redis_scripts` describes its keys."""

import re
import secrets
import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from typing import Any

import msgspec

from cachewall.state import allowance, redis_scripts
from cachewall.state.quota import SLOT_SECONDS
from cachewall.state.quota_messages import TenantReply, TenantUpdate
from cachewall.state.records import (
    KEEP_TALLIES_DAYS,
    Batch,
    Counts,
    RequestRecord,
    Retention,
    Tally,
    TallyKey,
    UsageKey,
    sum_tallies,
)
from cachewall.state.redis_client import RedisClient
from cachewall.state.redis_limits_script import UPDATE_LIMITS
from cachewall.state.store import (
    FORMAT_VERSION,
    Revisions,
    StoreDownError,
    StoreFormatError,
    TenantWrite,
    check_version,
)

_REQUEST_PATH_TIMEOUT_S = 1.0
_DURABLE_WRITE_TIMEOUT_S = 5.0
_REPLICA_WAIT_MS = 1000
_DISK_WAIT_MS = 3000
_RECORDS_PER_PAGE = 2000
_HASHES_PER_CALL = 500
_FIELDS_PER_PAGE = 5000
_MARK_TTL_S = 7 * 86400
_RECORD_DECODER = msgspec.json.Decoder(RequestRecord)
_REPLIES_DECODER = msgspec.json.Decoder(list[TenantReply])
_TALLY_FIELD_DECODER = msgspec.json.Decoder(tuple[str, TallyKey])
_TALLY_DECODER = msgspec.json.Decoder(Tally)


class RedisStore:
    """Implements `Store`, `SharedLimits` and `Marks` on Redis."""

    def __init__(self, url: str) -> None:
        self._client = RedisClient(url)
        self._prefix = self._client.prefix
        self._meta_key = f"{self._prefix}meta"
        self.reconnections = 0

    @property
    def is_down(self) -> bool:
        """Whether every call would fail just now."""
        return self._client.failure is not None

    async def connect(self) -> None:
        """Check the format, and make the store usable again after a failure."""
        if self._client.failure:
            await self._client.reconnect()
            await self._read_meta(reconnecting=True)
            self._client.failure = None
            self.reconnections += 1
        self._client.watch_primary()

    async def aclose(self) -> None:
        """Close the store's connections."""
        await self._client.aclose()

    async def write_ledger(self, batch: Batch, keep: Retention) -> int:
        """Store a batch and trim old records. Returns the highest sequence that its writer had stored before, or 0."""
        totals = [_totals_row(key, counts) for key, counts in batch.totals]
        oldest_kept = time.time() - keep.seconds
        arguments = [batch.writer, batch.sequence, msgspec.json.encode(totals), oldest_kept, keep.records]
        tallies = [_tally_row(batch.writer, key, tally) for key, tally in batch.tallies]
        arguments += [msgspec.json.encode(tallies), (KEEP_TALLIES_DAYS + 1) * 86400]
        for record in batch.records:
            arguments += [record.ended, msgspec.json.encode(record)]
        stored_sequence = await self._client.run_script(redis_scripts.WRITE_LEDGER, *arguments)
        return int(stored_sequence)

    async def usage_days(self) -> list[str]:
        """List the days that have any usage, in order."""
        return sorted(member.decode() for member in await self._client.call("SMEMBERS", f"{self._prefix}days"))

    async def usage(self, first_day: str, last_day: str, tenant: str | None = None) -> dict[UsageKey, Counts]:
        """Return the usage of all writers together, for a range of days that includes both ends."""
        usage = {}
        for day in await self.usage_days():
            if first_day <= day <= last_day:
                usage.update(await self._usage_on(day, tenant))
        return usage

    async def tallies(self, days: Sequence[str], tenant: str | None) -> dict[TallyKey, Tally]:
        """Return the tallies of all writers together on these days, of one tenant or of all."""
        if tenant is None:
            tenants_by_day = await self._read_together([("SMEMBERS", f"{self._prefix}tallied:{day}") for day in days])
            pairs = [(day, name.decode()) for day, names in zip(days, tenants_by_day, strict=True) for name in names]
        else:
            pairs = [(day, tenant) for day in days]
        rows = []
        for start in range(0, len(pairs), _HASHES_PER_CALL):
            keys = [f"{self._prefix}tallies:{day}:{name}" for day, name in pairs[start : start + _HASHES_PER_CALL]]
            for stored in await self._read_together([("HGETALL", key) for key in keys]):
                for field, tally in stored.items():
                    _, key = _TALLY_FIELD_DECODER.decode(field)
                    rows.append((key, _TALLY_DECODER.decode(tally)))
        return sum_tallies(rows)

    async def requests(self, since: float, until: float) -> list[RequestRecord]:
        """Return the requests that were open at some time in the window, in the order that they ended."""
        by_id: dict[str, RequestRecord] = {}
        # A page starts at a time and not at an offset, since the set is trimmed meanwhile. So pages overlap.
        page_start = since
        while True:
            page = await self._client.call(
                "ZRANGEBYSCORE", f"{self._prefix}requests", page_start, "+inf", "LIMIT", 0, _RECORDS_PER_PAGE
            )
            records = [_RECORD_DECODER.decode(data) for data in page]
            for record in records:
                if record.started <= until:
                    by_id[record.id] = record
            if len(records) < _RECORDS_PER_PAGE or records[-1].ended == page_start:
                return list(by_id.values())
            page_start = records[-1].ended

    async def revisions(self) -> Revisions:
        """Return the store's epoch and each collection's revision."""
        meta = await self._read_meta()
        by_collection = {}
        for field, value in meta.items():
            if field.startswith("changes:"):
                by_collection[field.removeprefix("changes:")] = int(value)
        return Revisions(meta["epoch"], by_collection)

    async def read_documents(self, collection: str) -> dict[str, bytes]:
        """Return all of a collection's encoded documents, by key."""
        return await self._read_hash(f"{self._prefix}documents:{collection}")

    async def write_documents(self, collection: str, values: Mapping[str, bytes], delete: Collection[str] = ()) -> None:
        """Put and delete documents atomically, and raise the collection's revision by one."""
        arguments: list[object] = [collection, len(delete), *delete]
        for key, value in values.items():
            arguments += [key, value]
        await self._client.run_script(redis_scripts.WRITE_DOCUMENTS, *arguments)

    async def read_some_documents(self, collection: str, keys: Collection[str]) -> dict[str, bytes]:
        """Return those of the documents with these keys that a collection has."""
        if not keys:
            return {}
        values = await self._client.call("HMGET", f"{self._prefix}documents:{collection}", *keys)
        return {key: value for key, value in zip(keys, values, strict=True) if value is not None}

    async def swap_document(self, collection: str, key: str, expected: bytes, value: bytes) -> bool:
        """Replace a document if it is as expected, and return whether it was. Empty bytes stand for none."""
        return bool(await self._client.run_script(redis_scripts.SWAP_DOCUMENT, collection, key, expected, value))

    async def add_documents_once(self, collection: str, values: Mapping[str, bytes]) -> None:
        """Add each document unless its key has been added in the last 35 days, even if it was then deleted."""
        await self._client.run_script(redis_scripts.ADD_DOCUMENTS_ONCE, collection, *chain(*values.items()))

    async def write_tenants(self, writes: Sequence[TenantWrite]) -> bool:
        """Make all of the writes, or none if any record is not as expected. Returns whether they were made.

        It waits until a replica has them, if there is one. It also waits until they are on Redis's disk, if Redis can
        say so: from release 7.2, with `appendonly`.
        """
        replicas = await self._client.count_replicas()
        commands = [
            ("EVAL", redis_scripts.WRITE_TENANTS, 1, self._prefix, *chain(*writes)),
            ("WAITAOF", 1, 0, _DISK_WAIT_MS),
            ("WAIT", replicas, _REPLICA_WAIT_MS),
        ]
        written, on_disk, copies = await self._client.call_together(commands, _DURABLE_WRITE_TIMEOUT_S)
        self._client.raise_if_error(written)
        if written and not isinstance(on_disk, Exception) and not on_disk[0]:
            raise StoreDownError("the change has not reached Redis's disk in time")
        if written and not isinstance(copies, Exception) and copies < replicas:
            raise StoreDownError("the change has not reached Redis's replicas in time")
        return bool(written)

    async def wait_for_replicas(self) -> bool:
        """Wait a moment until all writes so far would outlast a failover, and return whether they would."""
        replicas = await self._client.count_replicas()
        if not replicas:
            return True
        # WAIT is only about the writes of its own connection, and a replica that has one has all earlier ones.
        commands = [("INCR", f"{self._prefix}barrier"), ("WAIT", replicas, _REPLICA_WAIT_MS)]
        written, copies = await self._client.call_together(commands, _DURABLE_WRITE_TIMEOUT_S)
        self._client.raise_if_error(written)
        return isinstance(copies, Exception) or copies >= replicas

    async def keeps_every_write(self) -> bool | None:
        """Return whether Redis has an append-only file, or None if it does not say."""
        (info,) = await self._client.call_together([("INFO", "persistence")])
        if isinstance(info, Exception):
            return None
        return bool(info.get("aof_enabled"))

    async def count_changes(self) -> int:
        """Return the length of the log of changes to tenants."""
        return int(await self._client.call("LLEN", f"{self._prefix}changes"))

    async def read_changes(self, start: int, most: int) -> list[bytes]:
        """Return entries of that log in order, from a position. The first has position 0."""
        return list(await self._client.call("LRANGE", f"{self._prefix}changes", start, start + most - 1))

    async def write_prefixes(self, entries: Sequence[tuple[int, float]]) -> None:
        """Add entries to the history of prefixes, each with a time. An entry keeps its two earliest distinct times."""
        words = " ".join(f"{entry:x} {at!r}" for entry, at in entries)
        await self._client.run_script(redis_scripts.WRITE_PREFIXES, words)

    async def read_prefixes(self, entries: Sequence[int]) -> Mapping[int, Sequence[float]]:
        """Return the times of those entries that the history has."""
        reply = await self._client.run_script(redis_scripts.READ_PREFIXES, " ".join(f"{entry:x}" for entry in entries))
        return {int(entry, 16): list(map(float, times)) for entry, *times in reply}

    async def trim_prefixes(self, keep: Retention) -> float:
        """Drop old entries, and then the oldest of too many. Returns the latest time among the latter, or 0."""
        oldest_kept = time.time() - keep.seconds
        return float(await self._client.run_script(redis_scripts.TRIM_PREFIXES, oldest_kept, keep.records))

    async def hold_lease(self, holder: str, seconds: float) -> bool:
        """Take or extend the lease, and return whether that succeeded. Zero seconds gives it up."""
        milliseconds = round(seconds * 1000)
        return bool(await self._client.run_script(redis_scripts.HOLD_LEASE, holder, milliseconds))

    async def update_limits(self, writer: str, updates: Sequence[TenantUpdate]) -> list[TenantReply]:
        """Apply a process's updates atomically, and return a reply to each."""
        arguments = (writer, msgspec.json.encode(updates), SLOT_SECONDS, allowance.OVERDUE_S)
        reply = await self._client.run_script(UPDATE_LIMITS, *arguments, timeout_seconds=_REQUEST_PATH_TIMEOUT_S)
        return _REPLIES_DECODER.decode(reply)

    async def tokens_spent(self, period: str) -> dict[str, int]:
        """Return each tenant's quota tokens in a day (`2026-12-25`) or a month (`2026-12`)."""
        stored = await self._read_hash(f"{self._prefix}spent:{period}")
        return {tenant: int(tokens) for tenant, tokens in stored.items()}

    async def nanos_spent(self, period: str) -> dict[str, int]:
        """Return what each tenant's budget in money has been charged in a day or a month."""
        stored = await self._read_hash(f"{self._prefix}cost:{period}")
        return {tenant: int(nanos) for tenant, nanos in stored.items()}

    async def read_mark(self, writer: str) -> int:
        """Return the last mark that a process has written, or 0."""
        return int(await self._client.call("GETEX", f"{self._prefix}mark:{writer}", "EX", _MARK_TTL_S) or 0)

    async def write_mark(self, writer: str, mark: int) -> None:
        """Write a process's mark. A store that has it also has all that the process wrote or read before."""
        await self._client.call("SET", f"{self._prefix}mark:{writer}", mark, "EX", _MARK_TTL_S)

    async def _usage_on(self, day: str, only_tenant: str | None) -> dict[UsageKey, Counts]:
        """Read a day's usage in pages, so that neither Redis nor this process stops for long."""
        pattern = "*" if only_tenant is None else re.sub(r"[][*?\\]", r"\\\g<0>", only_tenant) + " *"
        columns_by_key: dict[UsageKey, dict[str, int]] = defaultdict(dict)
        cursor = 0
        while True:
            cursor, page = await self._client.call(
                "HSCAN", f"{self._prefix}usage:{day}", cursor, "MATCH", pattern, "COUNT", _FIELDS_PER_PAGE
            )
            for field, total in page.items():
                # The field is `TENANT MODEL COLUMN`, and only the model may have spaces in it.
                tenant, _, rest = field.decode().partition(" ")
                model, _, column = rest.rpartition(" ")
                if column in Counts._fields:
                    columns_by_key[UsageKey(day, tenant, model)][column] = int(total)
            if not cursor:
                return {key: Counts(**columns) for key, columns in columns_by_key.items()}

    async def _read_meta(self, *, reconnecting: bool = False) -> dict[str, str]:
        """Read the `meta` hash and check the format.

        This writes only to a new store, so that a Redis user who may only read can read the ledger.
        """
        stored = await self._read_hash(self._meta_key, reconnecting=reconnecting)
        while "epoch" not in stored:
            await self._client.call("HSETNX", self._meta_key, "version", FORMAT_VERSION, reconnecting=reconnecting)
            await self._client.call("HSETNX", self._meta_key, "epoch", secrets.token_hex(8), reconnecting=reconnecting)
            stored = await self._read_hash(self._meta_key, reconnecting=reconnecting)
        meta = {field: value.decode() for field, value in stored.items()}
        try:
            check_version(meta["version"])
        except StoreFormatError as error:
            self._client.failure = error.reason
            raise
        return meta

    async def _read_together(self, commands: list[tuple[str, str]]) -> list[Any]:
        replies: list[Any] = await self._client.call_together(commands)
        for reply in replies:
            self._client.raise_if_error(reply)
        return replies

    async def _read_hash(self, key: str, *, reconnecting: bool = False) -> dict[str, bytes]:
        stored = await self._client.call("HGETALL", key, reconnecting=reconnecting)
        return {field.decode(): value for field, value in stored.items()}


def _totals_row(key: UsageKey, counts: Counts) -> tuple[object, ...]:
    """Lay the counts that are not zero out for the script that writes the ledger. Lua would round them as numbers."""
    fields = [redis_scripts.spent_field(key)]
    totals = [str(counts.quota_tokens)]
    for column, total in zip(Counts._fields, counts, strict=True):
        if total:
            fields.append(f"{key.tenant} {key.model} {column}")
            totals.append(str(total))
    return key.day, key.tenant, fields, totals


def _tally_row(writer: str, key: TallyKey, tally: Tally) -> tuple[object, ...]:
    """Lay a tally out for the script that writes the ledger. Only one by key is charged to a budget."""
    budget_nanos = tally.budget_nanos if key.by == "key" else 0
    encoded = msgspec.json.encode(tally).decode()
    return (
        key.day,
        key.tenant,
        redis_scripts.tally_field(writer, key),
        encoded,
        tally.counts.requests,
        str(budget_nanos),
    )
