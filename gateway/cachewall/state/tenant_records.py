"""Managed tenants as the store keeps them, and the log of changes to them.

The structs are stored formats: a field keeps its name, and a new one has a default. Times are Unix seconds.
"""

import secrets
import time
from collections.abc import AsyncIterator
from typing import Any, Self

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cachewall.state.store import Store, TenantWrite

_CHANGES_PER_READ = 2000


class KeyRecord(Struct, frozen=True, omit_defaults=True, gc=False):
    """One of a managed tenant's API keys."""

    hash: str
    name: str
    created: float
    expires: str | None = None


class TenantRecord(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """One managed tenant. A removed one keeps a record with no policy and no keys, so that it can still be erased."""

    tenant: str
    incarnation: str  # random, and new each time that the name is added
    created: float
    changed: float
    policy: dict[str, Any] = {}  # what was written, in one spelling, and without the keys of its credentials
    secrets: dict[str, str] = {}  # those keys, encrypted, by upstream
    keys: tuple[KeyRecord, ...] = ()
    removed: bool = False
    earlier_incarnations: tuple[str, ...] = ()

    @property
    def enabled(self) -> bool:
        """Whether the tenant may call."""
        return self.policy.get("enabled") is not False

    def as_removed(self) -> Self:
        """Return the record that stays once the tenant has been removed."""
        return replace(self, removed=True, policy={}, secrets={}, keys=())


class Change(Struct, frozen=True, kw_only=True):
    """An entry in the log of changes. It holds no key, hash or credential."""

    id: str
    time: float
    who: str
    tenant: str
    action: str
    detail: str = ""


_RECORD_DECODER = msgspec.json.Decoder(TenantRecord)
_CHANGE_DECODER = msgspec.json.Decoder(Change)


def decode_record(data: bytes | None) -> TenantRecord | None:
    """Decode a stored record. Returns None if there is none, or if it cannot be read."""
    try:
        return _RECORD_DECODER.decode(data) if data else None
    except (msgspec.DecodeError, UnicodeError):
        return None


def decode_change(data: bytes) -> Change | None:
    """Decode an entry of the log. Returns None if it cannot be read."""
    try:
        return _CHANGE_DECODER.decode(data)
    except (msgspec.DecodeError, UnicodeError):
        return None


def tenant_write(stored: bytes | None, record: TenantRecord, who: str, action: str, detail: str = "") -> TenantWrite:
    """Prepare to put a record in place of the one that was read, and to log that."""
    change = Change(
        id=secrets.token_hex(8), time=time.time(), who=who, tenant=record.tenant, action=action, detail=detail
    )
    return TenantWrite(record.tenant, stored or b"", msgspec.json.encode(record), msgspec.json.encode(change))


async def read_log(store: Store, start: int = 0) -> AsyncIterator[tuple[int, Change]]:
    """Yield the changes from a position on, oldest first, each with its position."""
    while entries := await store.read_changes(start, _CHANGES_PER_READ):
        for position, entry in enumerate(entries, start):
            if change := decode_change(entry):
                yield position, change
        start += len(entries)


def closed_again(stored: TenantRecord, known: TenantRecord) -> TenantRecord:
    """Take from a stored record the access that had ended by the time of another, which the store has lost."""
    was_removed = known.removed and stored.incarnation == known.incarnation
    if was_removed or stored.incarnation in known.earlier_incarnations:
        return stored.as_removed()
    if stored.incarnation != known.incarnation:
        return stored
    known_hashes = {key.hash for key in known.keys}
    keys = tuple(key for key in stored.keys if key.hash in known_hashes or key.created > known.changed)
    policy = stored.policy
    if not stored.removed and not known.enabled and stored.changed < known.changed:
        policy = policy | {"enabled": False}
    return replace(stored, keys=keys, policy=policy)


def merged_record(one: bytes, other: bytes) -> bytes:
    """Join two stores' records of one tenant: the later one, less any access that the earlier has ended."""
    records = sorted(filter(None, map(decode_record, (one, other))), key=lambda record: record.changed)
    if not records:
        return one
    return msgspec.json.encode(closed_again(records[-1], records[0]))
