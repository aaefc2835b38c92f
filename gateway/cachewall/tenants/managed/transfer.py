"""Exports all managed tenants to one JSON document, and imports them from it.

The document has the hashes of their keys, and their credentials encrypted with the gateway's secret.
"""

import re
from collections.abc import Container, Iterable, Mapping
from typing import Literal

import msgspec
from msgspec import Struct

from cachewall.config.json_document import parse_json_document
from cachewall.config.load import Config
from cachewall.config.problems import ConfigError, Problem, quoted
from cachewall.config.values import is_name, parse_expiry, parse_key_hash, parse_name
from cachewall.state.store import TENANTS, Store, StoreDownError, TenantWrite
from cachewall.state.tenant_records import TenantRecord, decode_record, tenant_write
from cachewall.tenants.managed.checking import read_managed_policy
from cachewall.tenants.managed.editor import MAX_KEYS, has_file
from cachewall.tenants.managed.stored_policy import shown_policy, with_policy
from cachewall.tenants.snapshot import keyring_of

_TENANTS_PER_WRITE = 500  # Redis does nothing else during a write.
_MAX_PROBLEMS = 20


class Export(Struct):
    """All managed tenants. This is a stored format."""

    version: Literal[1]
    tenants: list[TenantRecord]
    removed: list[TenantRecord] = []  # so that they stay out, and can still be erased


def export_tenants(records: Iterable[TenantRecord]) -> bytes:
    """Write the records as JSON, with a line for each tenant."""
    in_order = sorted(records, key=lambda record: record.tenant)
    tenants = b",\n".join(msgspec.json.encode(record) for record in in_order if not record.removed)
    removed = b",\n".join(msgspec.json.encode(record) for record in in_order if record.removed)
    return b'{"version": 1, "tenants": [\n%s\n], "removed": [\n%s\n]}\n' % (tenants, removed)


async def import_tenants(store: Store, config: Config, file: str, text: str, who: str, *, replace: bool) -> int:
    """Add the tenants of an export to the store, and return how many were written.

    Raises `ConfigError` before it writes anything if any of them is wrong. One that the store has just as it is in the
    export is left alone, so an import that was cut short can be run again.
    """
    try:
        export = msgspec.json.decode(text, type=Export)
    except msgspec.DecodeError as error:
        raise ConfigError(Problem(file, None, f"is not what `cachewall tenant export` writes: {error}")) from None
    stored = await store.read_documents(TENANTS)
    present = {name: record for name, data in stored.items() if (record := decode_record(data))}
    key_owners = _key_owners(config, present, export)

    writes = []
    problems = []
    seen = set()
    for given in export.tenants:
        name = given.tenant
        try:
            if name in seen:
                raise ValueError("is in the file twice")
            seen.add(name)
            record = _with_history(_checked_record(given, config, key_owners), present.get(name))
            if record == present.get(name):
                continue
            if name in stored and not replace:
                raise ValueError("differs from the store's, or was removed; --replace may bring revoked keys back")
            writes.append(tenant_write(stored.get(name), record, who, "imported"))
        except (ValueError, ConfigError) as error:
            problems.append(Problem(file, None, f"the tenant {quoted(name)}: {error}"))
    if problems:
        raise ConfigError(*problems[:_MAX_PROBLEMS])
    count = len(writes)
    writes += _writes_of_removed(export.removed, taken_names=stored.keys() | seen, who=who)

    for start in range(0, len(writes), _TENANTS_PER_WRITE):
        if not await store.write_tenants(writes[start : start + _TENANTS_PER_WRITE]):
            raise StoreDownError(f"a tenant was changed during the import, after {start} were written; run it again")
    return count


def _writes_of_removed(records: list[TenantRecord], taken_names: Container[str], who: str) -> list[TenantWrite]:
    """Prepare to store the removed tenants whose names are free. Of two records with one name, the later counts."""
    by_name = {record.tenant: record for record in records}
    return [
        tenant_write(None, record, who, "imported", "as removed")
        for name, record in by_name.items()
        if record.removed and is_name(name) and name not in taken_names
    ]


def _with_history(record: TenantRecord, replaced: TenantRecord | None) -> TenantRecord:
    """Add the incarnations of the record that it replaces, whose caches an erasure must still find."""
    if replaced is None:
        return record
    known = dict.fromkeys([*record.earlier_incarnations, *replaced.earlier_incarnations, replaced.incarnation])
    known.pop(record.incarnation, None)
    return msgspec.structs.replace(record, earlier_incarnations=tuple(known))


def _key_owners(config: Config, present: Mapping[str, TenantRecord], export: Export) -> dict[str, str]:
    """Map the hash of each key that the import leaves as it is to its tenant."""
    owners = {key.hash: name for name, policy in config.policies.items() if has_file(policy) for key in policy.api_keys}
    for name in present.keys() - {record.tenant for record in export.tenants}:
        owners |= {key.hash: name for key in present[name].keys}
    return owners


def _checked_record(record: TenantRecord, config: Config, key_owners: dict[str, str]) -> TenantRecord:
    """Check a record as if its policy were written anew, and encrypt its credentials with the current secret."""
    name = parse_name(record.tenant)
    if has_file(config.policies.get(name)):
        raise ValueError("is defined by a policy file")
    if record.removed or not re.fullmatch(r"[0-9a-f]{16}", record.incarnation):
        raise ValueError("is marked as removed, or its `incarnation` is not 16 hex digits")
    _check_keys(record, key_owners)

    try:
        document = parse_json_document(msgspec.json.encode(shown_policy(record)))
    except (TypeError, AttributeError):
        raise ValueError("its `credentials` are not as an export writes them") from None
    proposed = read_managed_policy(document, name, config)
    if proposed.problems:
        raise ConfigError(proposed.problems[0])
    return with_policy(record, proposed.written, document, keyring_of(config.settings))


def _check_keys(record: TenantRecord, key_owners: dict[str, str]) -> None:
    """Raise `ValueError` if a record's keys are malformed or another tenant's, and add them to `key_owners`."""
    key_names = {parse_name(key.name) for key in record.keys}
    if len(key_names) < len(record.keys) or len(record.keys) > MAX_KEYS:
        raise ValueError(f"has two keys of one name, or more than {MAX_KEYS}")
    for key in record.keys:
        if parse_key_hash(key.hash) != key.hash or not _is_exported_expiry(key.expires):
            raise ValueError(f"the hash or the expiry of its key {key.name} is not as an export writes it")
        owner = key_owners.setdefault(key.hash, record.tenant)
        if owner != record.tenant:
            raise ValueError(f"its key {key.name} is also a key of {owner}")


def _is_exported_expiry(expires: str | None) -> bool:
    return expires is None or parse_expiry(expires) == expires
