"""The shared store: Redis, for any number of workers and pods. `redis_scripts` describes its keys."""

import secrets
import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import msgspec

from cachewall.state import redis_scripts
from cachewall.state.quota import SLOT_SECONDS, QuotaUsage, Reservation
from cachewall.state.records import Batch, Counts, RequestRecord, Retention, UsageKey
from cachewall.state.redis_client import RedisClient
from cachewall.state.redis_scripts import PREFIX
from cachewall.state.store import FORMAT_VERSION, Revisions, StoreFormatError, check_version

_REQUEST_PATH_TIMEOUT_S = 1.0
_RECORDS_PER_PAGE = 2000
_META_KEY = f"{PREFIX}meta"
_RECORD_DECODER = msgspec.json.Decoder(RequestRecord)
_USAGE_DECODER = msgspec.json.Decoder(QuotaUsage)


class RedisStore:
    """Implements `Store` and `SharedLimits` on Redis."""

    def __init__(self, url: str) -> None:
        self._client = RedisClient(url)

    async def connect(self) -> None:
        """Check the format, and make the store usable again after a failure."""
        if self._client.failure:
            await self._client.drop_idle_connections()
            await self._read_meta(reconnecting=True)
            self._client.failure = None

    async def aclose(self) -> None:
        """Close the store's connections."""
        await self._client.aclose()

    async def write_ledger(self, batch: Batch, keep: Retention) -> int:
        """Store a batch and trim old records. Returns the highest sequence that its writer had stored before, or 0."""
        totals = [(key.day, key.tenant, key.model, _nonzero_columns(counts)) for key, counts in batch.totals]
        oldest_kept = time.time() - keep.seconds
        arguments = [batch.writer, batch.sequence, msgspec.json.encode(totals), oldest_kept, keep.records]
        for record in batch.records:
            arguments += [record.ended, msgspec.json.encode(record)]
        stored_sequence = await self._client.run_script(redis_scripts.WRITE_LEDGER, *arguments)
        return int(stored_sequence)

    async def usage(self, first_day: str, last_day: str) -> dict[UsageKey, Counts]:
        """Return the usage of all writers together, for a range of days that includes both ends."""
        usage = {}
        for member in await self._client.call("SMEMBERS", f"{PREFIX}days"):
            day = member.decode()
            if first_day <= day <= last_day:
                usage.update(await self._usage_on(day))
        return usage

    async def requests(self, since: float, until: float) -> list[RequestRecord]:
        """Return the requests that were open at some time in the window, in the order that they ended."""
        by_id: dict[str, RequestRecord] = {}
        # A page starts at a time and not at an offset, since the set is trimmed meanwhile. So pages overlap.
        page_start = since
        while True:
            page = await self._client.call(
                "ZRANGEBYSCORE", f"{PREFIX}requests", page_start, "+inf", "LIMIT", 0, _RECORDS_PER_PAGE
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
        return await self._read_hash(f"{PREFIX}documents:{collection}")

    async def write_documents(self, collection: str, values: Mapping[str, bytes], delete: Collection[str] = ()) -> None:
        """Put and delete documents atomically, and raise the collection's revision by one."""
        arguments: list[object] = [collection, len(delete), *delete]
        for key, value in values.items():
            arguments += [key, value]
        await self._client.run_script(redis_scripts.WRITE_DOCUMENTS, *arguments)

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

    async def admit(self, reservation: Reservation, replacing: Reservation | None = None) -> QuotaUsage:
        """Take the reservation if it is within the limits. Returns what the tenant had used before.

        It has been taken exactly if `check_limits` finds nothing against it with that usage or, if it is
        `replacing` another, `check_tokens`.
        """
        limits = reservation.limits
        numbers = [
            reservation.prompt_tokens,
            reservation.tokens,
            SLOT_SECONDS,
            limits.requests_per_minute or 0,
            limits.tokens_per_minute or 0,
            limits.concurrency or 0,
            limits.tokens_per_day or 0,
            limits.tokens_per_month or 0,
        ]
        reply = await self._client.run_script(
            redis_scripts.ADMIT,
            reservation.tenant,
            reservation.slot,
            reservation.day,
            msgspec.json.encode(numbers),
            replacing.slot if replacing else "",
            timeout_seconds=_REQUEST_PATH_TIMEOUT_S,
        )
        return _USAGE_DECODER.decode(reply)

    async def settle(self, reservation: Reservation, tokens: int, writer: str, model: str, writer_total: int) -> None:
        """Free the reservation's slot, and charge the tokens that the request really used."""
        limits = reservation.limits
        extra_tokens = tokens - reservation.tokens
        numbers = [extra_tokens, limits.requests_per_minute or 0, limits.tokens_per_minute or 0]
        await self._client.run_script(
            redis_scripts.SETTLE,
            reservation.tenant,
            reservation.slot,
            reservation.day,
            writer,
            model,
            writer_total,
            msgspec.json.encode(numbers),
            timeout_seconds=_REQUEST_PATH_TIMEOUT_S,
        )

    async def tokens_spent(self, period: str) -> dict[str, int]:
        """Return each tenant's quota tokens in a day (`2026-12-25`) or a month (`2026-12`)."""
        stored = await self._read_hash(f"{PREFIX}spent:{period}")
        return {tenant: int(tokens) for tenant, tokens in stored.items()}

    async def update_slots(self, *, renew: list[Reservation], free: list[Reservation]) -> None:
        """Extend or create the slots of running requests, and remove those of ended ones."""
        script = redis_scripts.UPDATE_SLOTS
        await self._client.run_script(script, SLOT_SECONDS, _encode_slots(renew), _encode_slots(free))

    async def _usage_on(self, day: str) -> dict[UsageKey, Counts]:
        stored = await self._read_hash(f"{PREFIX}usage:{day}")
        columns_by_key: dict[UsageKey, dict[str, int]] = defaultdict(dict)
        for field, total in stored.items():
            # The field is `TENANT MODEL COLUMN`, and only the model may have spaces in it.
            tenant, _, rest = field.partition(" ")
            model, _, column = rest.rpartition(" ")
            if column in Counts._fields:
                columns_by_key[UsageKey(day, tenant, model)][column] = int(total)
        return {key: Counts(**columns) for key, columns in columns_by_key.items()}

    async def _read_meta(self, *, reconnecting: bool = False) -> dict[str, str]:
        """Read the `meta` hash and check the format.

        This writes only to a new store, so that a Redis user who may only read can read the ledger.
        """
        stored = await self._read_hash(_META_KEY, reconnecting=reconnecting)
        while "epoch" not in stored:
            await self._client.call("HSETNX", _META_KEY, "version", FORMAT_VERSION, reconnecting=reconnecting)
            await self._client.call("HSETNX", _META_KEY, "epoch", secrets.token_hex(8), reconnecting=reconnecting)
            stored = await self._read_hash(_META_KEY, reconnecting=reconnecting)
        meta = {field: value.decode() for field, value in stored.items()}
        try:
            check_version(meta["version"])
        except StoreFormatError as error:
            self._client.failure = error.reason
            raise
        return meta

    async def _read_hash(self, key: str, *, reconnecting: bool = False) -> dict[str, bytes]:
        stored = await self._client.call("HGETALL", key, reconnecting=reconnecting)
        return {field.decode(): value for field, value in stored.items()}


def _nonzero_columns(counts: Counts) -> dict[str, str]:
    """Name the counts that are not zero. They go as text, since Lua's numbers are doubles."""
    return {column: str(total) for column, total in counts._asdict().items() if total}


def _encode_slots(reservations: list[Reservation]) -> bytes:
    return msgspec.json.encode([(reservation.tenant, reservation.slot) for reservation in reservations])
