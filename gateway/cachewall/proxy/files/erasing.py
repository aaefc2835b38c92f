"""Deleting all that providers keep for a tenant."""

from collections import Counter
from dataclasses import dataclass, field

from msgspec.structs import replace

from cachewall.config.policy import name_in
from cachewall.proxy.files.accounts import Account, account_at
from cachewall.proxy.files.following import delete_settled
from cachewall.proxy.gateway import Gateway
from cachewall.sharing.resources import Resources
from cachewall.state.file_records import BatchRecord, FileRecord
from cachewall_wire.errors import ApiError

UNKNOWN_REPLICA = "an upstream that is no longer configured"


@dataclass
class ErasedObjects:
    """What became of a tenant's files and batches, by replica."""

    deleted: Counter[str] = field(default_factory=Counter)
    # A running gateway deletes these once it has charged them.
    cancelled: Counter[str] = field(default_factory=Counter)
    failures: dict[str, str] = field(default_factory=dict)


async def erase_objects(gateway: Gateway, identities: list[str]) -> ErasedObjects:
    """Delete the files and batches of each of a tenant's identities. Raises `StoreError`."""
    index = gateway.state.file_index
    erased = ErasedObjects()
    for identity in identities:
        with Resources(gateway.sharing, name_in(identity)) as resources:
            for record in await index.files.all(identity):
                await _erase(gateway, record, resources, erased)
            for batch in await index.batches.all(identity):
                await _erase(gateway, batch, resources, erased)
    return erased


async def _erase(
    gateway: Gateway, record: FileRecord | BatchRecord, resources: Resources, erased: ErasedObjects
) -> None:
    replica = UNKNOWN_REPLICA
    try:
        account = account_at(gateway, record.identity, record.origin, resources)
        replica = account.replica.name
        if isinstance(record, FileRecord):
            await account.delete_file(record)
            erased.deleted[replica] += 1
        elif await _erase_batch(record, account):
            erased.deleted[replica] += 1
        else:
            erased.cancelled[replica] += 1
    except ApiError as error:
        erased.failures[replica] = f"a file or a batch was not deleted: {error.cause or error.message}"


async def _erase_batch(record: BatchRecord, account: Account) -> bool:
    """Delete a settled batch, and return true; or cancel an open one, and return false."""
    batches = account.gateway.state.file_index.batches
    marked = await batches.update(record, lambda stored: replace(stored, is_erased=True, metadata=None))
    if marked is None:
        return True
    if marked.is_settled:
        await delete_settled(marked, account)
        return True
    if not marked.progress.ended_at and not marked.progress.cancelling_at:
        try:
            await account.cancel(marked)
        except ApiError as error:
            if error.status not in (400, 404, 409):  # It has ended meanwhile.
                raise
    return False
