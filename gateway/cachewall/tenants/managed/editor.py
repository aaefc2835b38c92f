"""Changes managed tenants, for the admin API and the commands.

Each change reads a tenant's record from the store, and replaces it only if it is still the same. So changes from any
number of processes take effect one after another, and none undoes another.
"""

import asyncio
import random
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from typing import NamedTuple
from weakref import WeakValueDictionary

import msgspec
from msgspec.structs import replace

from cachewall.config.document import Document
from cachewall.config.load import Config
from cachewall.config.policy import Policy
from cachewall.config.problems import ConfigError, quoted, suggest
from cachewall.config.profiles import WrittenPolicy
from cachewall.config.values import Expiry, Name, expiry_time, is_name, parse_name
from cachewall.state.documents import read_document
from cachewall.state.store import TENANTS, Store, StoreDownError
from cachewall.state.tenant_records import KeyRecord, TenantRecord, decode_record, tenant_write
from cachewall.telemetry.logs import fields, log
from cachewall.tenants.keys import hash_key, new_key
from cachewall.tenants.managed.checking import check_timing, read_managed_policy
from cachewall.tenants.managed.stored_policy import describe_change, with_policy
from cachewall.tenants.snapshot import keyring_of
from cachewall_wire.errors import ApiError, invalid
from cachewall_wire.job_thread import JobThread

MAX_KEYS = 1000  # of one tenant

_MAX_EARLIER_INCARNATIONS = 20
_MAX_WRITES_AT_ONCE = 8  # Each takes one of the connections that tenants' requests use.
_TIMEOUT_S = 20
_MAX_RETRY_PAUSE_S = 0.02

Precondition = Callable[[TenantRecord | None], None]  # raises unless the tenant, or its absence, is as expected


class _Edit(NamedTuple):
    record: TenantRecord
    action: str
    detail: str = ""


@dataclass(frozen=True)
class NewKey:
    """What is asked for in a new key."""

    name: Name
    expires: Expiry | None = None


class SavedPolicy(NamedTuple):
    """The result of `put`."""

    record: TenantRecord
    is_new: bool
    changes: str  # as the log has them


class TenantEditor:
    """Makes changes. A method raises `ConfigError` for a wrong policy, `StoreError`, or else `ApiError`.

    `config` returns the configuration in force. `who` goes into the log of changes.
    """

    def __init__(self, store: Store, config: Callable[[], Config]) -> None:
        self._store = store
        self._config = config
        self._thread = JobThread("tenant policies")
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()  # by tenant
        self._writes = asyncio.Semaphore(_MAX_WRITES_AT_ONCE)

    async def put(
        self, tenant: str, document: Document, who: str, precondition: Precondition, *, stays_disabled: bool = False
    ) -> SavedPolicy:
        """Add a tenant, or replace its policy. Its keys stay."""
        try:
            parse_name(tenant)
        except ValueError as error:
            raise invalid(f"tenant: {error}", "tenant") from None
        self.refuse_file_tenant(tenant)
        config = self._config()
        written = await self._thread.run(partial(_checked_policy, document, tenant, config))

        def edit(stored: TenantRecord | None) -> _Edit:
            current = _live(stored)
            precondition(current)
            old = current or _new_record(tenant, stored)
            new = with_policy(old, written, document, keyring_of(config.settings))
            if stays_disabled and not old.enabled:
                new = replace(new, policy=new.policy | {"enabled": False})
            return _Edit(new, "changed" if current else "added", describe_change(old, new))

        done = await self._change(tenant, who, edit)
        return SavedPolicy(done.record, is_new=done.action == "added", changes=done.detail)

    async def set_enabled(self, tenant: str, who: str, *, enabled: bool) -> None:
        """Let a tenant call, or refuse all of its requests."""
        self.refuse_file_tenant(tenant)

        def edit(stored: TenantRecord | None) -> _Edit:
            record = _existing(tenant, stored)
            policy = {key: value for key, value in record.policy.items() if key != "enabled"}
            if enabled:
                return _Edit(replace(record, policy=policy), "enabled")
            return _Edit(replace(record, policy=policy | {"enabled": False}), "disabled")

        await self._change(tenant, who, edit)

    async def remove(self, tenant: str, who: str, precondition: Precondition = lambda _: None) -> None:
        """Remove a tenant with its keys and credentials, even if a file's tenant of the same name hides it."""

        def edit(stored: TenantRecord | None) -> _Edit:
            if _live(stored) is None:
                self.refuse_file_tenant(tenant)
            record = _existing(tenant, stored)
            precondition(record)
            return _Edit(record.as_removed(), "removed")

        await self._change(tenant, who, edit)

    async def add_key(self, tenant: str, wanted: NewKey, who: str) -> str:
        """Make a key, and return it. Only its hash is kept."""
        self.refuse_file_tenant(tenant)
        name, expiry = wanted.name, wanted.expires
        if expiry and expiry_time(expiry) <= time.time():
            raise invalid(f"expires: {expiry} is in the past", "expires")
        secret = new_key()

        def edit(stored: TenantRecord | None) -> _Edit:
            record = _existing(tenant, stored)
            if any(key.name == name for key in record.keys):
                raise _conflict(f"The tenant already has a key named {name!r}.")
            if len(record.keys) >= MAX_KEYS:
                raise _conflict(f"A tenant has at most {MAX_KEYS} keys; revoke one first.")
            key = KeyRecord(hash_key(secret), name, time.time(), expiry)
            detail = f"{name}, until {expiry}" if expiry else name
            return _Edit(replace(record, keys=(*record.keys, key)), "key added", detail)

        await self._change(tenant, who, edit)
        return secret

    async def revoke_key(self, tenant: str, name: str, who: str) -> None:
        """Delete a key."""
        self.refuse_file_tenant(tenant)

        def edit(stored: TenantRecord | None) -> _Edit:
            record = _existing(tenant, stored)
            others = tuple(key for key in record.keys if key.name != name)
            if len(others) == len(record.keys):
                advice = suggest(name, [key.name for key in record.keys])
                raise ApiError("not_found", f"The tenant has no key named {quoted(name)}; {advice}")
            return _Edit(replace(record, keys=others), "key revoked", name)

        await self._change(tenant, who, edit)

    def refuse_file_tenant(self, tenant: str) -> None:
        """Raise if a policy file defines the tenant."""
        if has_file(self._config().policies.get(tenant)):
            raise _conflict(f"The tenant {quoted(tenant)} is defined by a policy file; change that file.")

    async def _change(self, tenant: str, who: str, edit: Callable[[TenantRecord | None], _Edit]) -> _Edit:
        """Apply an edit to the stored record, and start again if another process has changed that meanwhile."""
        if not is_name(tenant):
            raise no_such_tenant(tenant)
        try:
            async with asyncio.timeout(_TIMEOUT_S), self._locks.setdefault(tenant, asyncio.Lock()), self._writes:
                while (done := await self._try_change(tenant, who, edit)) is None:  # noqa: ASYNC110
                    await asyncio.sleep(random.uniform(0, _MAX_RETRY_PAUSE_S))
        except TimeoutError:
            raise StoreDownError("the change did not get its turn in time") from None
        return done

    async def _try_change(self, tenant: str, who: str, edit: Callable[[TenantRecord | None], _Edit]) -> _Edit | None:
        stored = await read_document(self._store, TENANTS, tenant)
        old = decode_record(stored)
        if stored and old is None:  # It is damaged, and can still be replaced or removed.
            old = _new_record(tenant, None)
        done = edit(old)
        if done.record == decode_record(stored):
            return done
        write = tenant_write(stored, replace(done.record, changed=time.time()), who, done.action, done.detail)
        if not await self._store.write_tenants([write]):
            return None
        log.info("a tenant was changed", extra=fields(tenant=tenant, who=who, action=done.action, detail=done.detail))
        return done


def has_file(policy: Policy | None) -> bool:
    """Return whether a policy is a tenant's own, from a file."""
    return type(policy) is Policy


def etag_of(record: TenantRecord) -> str:
    """Return a tag that changes with a tenant's policy, and not with its keys."""
    content = msgspec.json.encode([record.incarnation, record.policy, record.secrets], order="sorted")
    return f'"{sha256(content).hexdigest()[:32]}"'


def no_such_tenant(tenant: str) -> ApiError:
    """Return the error for a tenant that does not exist."""
    return ApiError("not_found", f"There is no tenant {quoted(tenant)}.")


def _checked_policy(document: Document, tenant: str, config: Config) -> WrittenPolicy:
    """Read a policy, and check it against the settings and the other tenants. This blocks."""
    proposed = read_managed_policy(document, tenant, config)
    if proposed.problems:
        raise ConfigError(*proposed.problems)
    check_timing(document, proposed.policy, config)
    return proposed.written


def _new_record(tenant: str, removed: TenantRecord | None) -> TenantRecord:
    earlier = (*removed.earlier_incarnations, removed.incarnation) if removed else ()
    now = time.time()
    return TenantRecord(
        tenant=tenant,
        incarnation=secrets.token_hex(8),
        created=now,
        changed=now,
        earlier_incarnations=earlier[-_MAX_EARLIER_INCARNATIONS:],
    )


def _live(record: TenantRecord | None) -> TenantRecord | None:
    return None if record is None or record.removed else record


def _existing(tenant: str, stored: TenantRecord | None) -> TenantRecord:
    record = _live(stored)
    if record is None:
        raise no_such_tenant(tenant)
    return record


def _conflict(message: str) -> ApiError:
    """Return the error for a change that the present state does not allow."""
    return ApiError("conflict", message, status=409)
