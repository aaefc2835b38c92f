"""The shared store: Redis, for any number of workers and pods."""

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import cache
from hashlib import sha1
from itertools import chain
from typing import Any

import msgspec
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import NoScriptError, RedisError

from cachewall.state import scripts
from cachewall.state.quota import SLOT_SECONDS, Claim, Standing
from cachewall.state.records import Account, Batch, Counts, RequestRecord, Retention
from cachewall.state.scripts import PREFIX
from cachewall.state.store import FORMAT_VERSION, Revisions, StoreDownError, StoreFormatError, check_version

_REQUEST_PATH_TIMEOUT_S = 1.0
_TIMEOUT_S = 5.0
_CONNECTIONS = 32
_PAGE = 2000
_RECORD = msgspec.json.Decoder(RequestRecord)
_STANDING = msgspec.json.Decoder(Standing)


class SharedStore:
    """After one failure every call fails at once, until `connect` succeeds: an outage delays few requests."""

    def __init__(self, url: str) -> None:
        try:
            pool = BlockingConnectionPool.from_url(
                url, max_connections=_CONNECTIONS, timeout=None, retry=Retry(NoBackoff(), 0), protocol=2
            )
            pool.make_connection()  # type: ignore[no-untyped-call]  # which checks the URL's options
        except (ValueError, TypeError, RedisError) as error:
            raise StoreFormatError(f"its URL is not valid: {error}") from None
        self._redis = Redis.from_pool(pool)
        self._failure: str | None = "it has not been reached yet"

    async def connect(self) -> None:
        if self._failure:
            await self._redis.connection_pool.disconnect(inuse_connections=False)
            await self._read_meta(probing=True)
            self._failure = None

    async def aclose(self) -> None:
        await self._redis.aclose()

    async def write_ledger(self, batch: Batch, keep: Retention) -> int:
        totals = [
            (*account, {column: str(total) for column, total in counts._asdict().items() if total})
            for account, counts in batch.totals
        ]
        records = chain.from_iterable((record.ended, msgspec.json.encode(record)) for record in batch.records)
        head = batch.writer, batch.sequence, msgspec.json.encode(totals), time.time() - keep.seconds, keep.records
        return int(await self._run(scripts.WRITE_LEDGER, *head, *records))

    async def usage(self, first_day: str, last_day: str) -> dict[Account, Counts]:
        columns: dict[Account, dict[str, int]] = defaultdict(dict)
        for day in map(bytes.decode, await self._call("SMEMBERS", f"{PREFIX}days")):
            if first_day <= day <= last_day:
                for field, total in (await self._call("HGETALL", f"{PREFIX}usage:{day}")).items():
                    tenant, _, rest = field.decode().partition(" ")
                    model, _, column = rest.rpartition(" ")
                    if column in Counts._fields:
                        columns[Account(day, tenant, model)][column] = int(total)
        return {account: Counts(**counts) for account, counts in columns.items()}

    async def requests(self, since: float, until: float) -> list[RequestRecord]:
        found: dict[str, RequestRecord] = {}
        while True:  # Paging by time, since the set is trimmed meanwhile.
            page = await self._call("ZRANGEBYSCORE", f"{PREFIX}requests", since, "+inf", "LIMIT", 0, _PAGE)
            records = [_RECORD.decode(data) for data in page]
            found |= {record.id: record for record in records if record.started <= until}
            if len(page) < _PAGE or records[-1].ended == since:
                return list(found.values())
            since = records[-1].ended

    async def revisions(self) -> Revisions:
        meta = await self._read_meta()
        changes = {key.removeprefix("changes:"): int(n) for key, n in meta.items() if key.startswith("changes:")}
        return Revisions(meta["epoch"], changes)

    async def read(self, collection: str) -> dict[str, bytes]:
        stored = await self._call("HGETALL", f"{PREFIX}documents:{collection}")
        return {key.decode(): value for key, value in stored.items()}

    async def write(self, collection: str, values: Mapping[str, bytes], delete: Collection[str] = ()) -> None:
        await self._run(scripts.WRITE_DOCUMENTS, collection, len(delete), *delete, *chain.from_iterable(values.items()))

    async def hold_lease(self, holder: str, seconds: float) -> bool:
        return bool(await self._run(scripts.HOLD_LEASE, holder, round(seconds * 1000)))

    async def admit(self, claim: Claim) -> Standing:
        """Where the tenant stood. The claim has been taken exactly if `refusal` finds nothing against it."""
        limits = claim.limits
        bounds = (
            limits.requests_per_minute,
            limits.tokens_per_minute,
            limits.concurrency,
            limits.tokens_per_day,
            limits.tokens_per_month,
        )
        numbers = msgspec.json.encode([claim.prompt_tokens, claim.tokens, SLOT_SECONDS, *(n or 0 for n in bounds)])
        arguments = claim.tenant, claim.slot, claim.day, numbers
        return _STANDING.decode(await self._run(scripts.ADMIT, *arguments, seconds=_REQUEST_PATH_TIMEOUT_S))

    async def settle(self, claim: Claim, tokens: int, writer: str, model: str, writer_total: int) -> None:
        limits = claim.limits
        numbers = [tokens - claim.tokens, limits.requests_per_minute or 0, limits.tokens_per_minute or 0]
        arguments = claim.tenant, claim.slot, claim.day, writer, model, writer_total, msgspec.json.encode(numbers)
        await self._run(scripts.SETTLE, *arguments, seconds=_REQUEST_PATH_TIMEOUT_S)

    async def spent(self, period: str) -> dict[str, int]:
        return {
            tenant.decode(): int(n) for tenant, n in (await self._call("HGETALL", f"{PREFIX}spent:{period}")).items()
        }

    async def keep_slots(self, held: Collection[Claim], freed: Collection[Claim]) -> None:
        lists = (msgspec.json.encode([(claim.tenant, claim.slot) for claim in claims]) for claims in (held, freed))
        await self._run(scripts.KEEP_SLOTS, SLOT_SECONDS, *lists)

    async def _read_meta(self, *, probing: bool = False) -> dict[str, str]:
        """It writes only to a new store, so that a user who may only read can read the ledger."""
        while b"epoch" not in (stored := await self._call("HGETALL", f"{PREFIX}meta", probing=probing)):
            for name, value in (("version", FORMAT_VERSION), ("epoch", secrets.token_hex(8))):
                await self._call("HSETNX", f"{PREFIX}meta", name, value, probing=probing)
        meta = {key.decode(): value.decode() for key, value in stored.items()}
        try:
            check_version(meta["version"])
        except StoreFormatError as error:
            self._failure = error.reason
            raise
        return meta

    async def _run(self, script: str, *args: object, seconds: float = _TIMEOUT_S) -> Any:
        try:
            return await self._call("EVALSHA", _digest(script), 0, *args, seconds=seconds)
        except NoScriptError:
            return await self._call("EVAL", script, 0, *args, seconds=seconds)

    async def _call(self, *command: object, seconds: float = _TIMEOUT_S, probing: bool = False) -> Any:
        if self._failure and not probing:
            raise StoreDownError(self._failure)
        try:
            # redis-py closes a connection whose command is cancelled, so no reply reaches the next caller.
            async with asyncio.timeout(seconds):
                return await self._redis.execute_command(*command)  # type: ignore[no-untyped-call]
        except NoScriptError:
            raise
        except (RedisError, OSError) as error:
            self._failure = str(error) or "it did not answer in time"
            raise StoreDownError(self._failure) from None


@cache
def _digest(script: str) -> str:
    return sha1(script.encode(), usedforsecurity=False).hexdigest()
