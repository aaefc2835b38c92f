"""The interface that the SQLite store and the Redis store both implement, and their errors."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from cachewall.config.problems import SetupError
from cachewall.state.records import Batch, Counts, RequestRecord, Retention, Tally, TallyKey, UsageKey

FORMAT_VERSION = 1
TENANTS = "tenants"  # the collection of managed tenants, which only `write_tenants` may change


class StoreError(SetupError):
    """The store cannot be used. With `own_trouble`, that is because this process has run out of something."""

    def __init__(self, reason: str, *, own_trouble: str | None = None) -> None:
        if own_trouble is not None:
            reason = f"this process is {own_trouble}"
        super().__init__(f"the state store cannot be used: {reason}")
        self.reason = reason
        self.own_trouble = own_trouble


class StoreDownError(StoreError):
    """The store cannot be used just now. The call may or may not have taken effect."""


class StoreFormatError(StoreError):
    """The store holds something that this release must not touch."""


def check_version(stored_version: int | str) -> None:
    """Raise `StoreFormatError` unless a store has the format that this release reads."""
    if str(stored_version) != str(FORMAT_VERSION):
        raise StoreFormatError(
            f"it has format {stored_version}, and this release reads {FORMAT_VERSION}; upgrade cachewall"
        )


class Revisions(NamedTuple):
    """The counters by which a process tells whether its copy of a collection is current."""

    epoch: str  # a random id, which differs once the store has lost its data
    by_collection: Mapping[str, int]  # the number of writes


class TenantWrite(NamedTuple):
    """A managed tenant's new record, the one that it must replace, and the entry for the log of changes."""

    tenant: str
    expected: bytes  # empty if there must be none
    record: bytes
    change: bytes


class Store(Protocol):
    """Holds the ledger, managed tenants, small documents, the history of prefixes and a lease.

    Any call may raise `StoreError`.
    """

    async def connect(self) -> None:
        """Check the format, and make the store usable again after a failure."""

    async def aclose(self) -> None:
        """Close the store's connections."""

    async def write_ledger(self, batch: Batch, keep: Retention) -> int:
        """Store a batch and trim old records. Returns the highest sequence that its writer had stored before, or 0."""

    async def usage_days(self) -> list[str]:
        """List the days that have any usage, in order."""

    async def usage(self, first_day: str, last_day: str, tenant: str | None = None) -> dict[UsageKey, Counts]:
        """Return the usage of all writers together, for a range of days that includes both ends."""

    async def tallies(self, days: Sequence[str], tenant: str | None) -> dict[TallyKey, Tally]:
        """Return the tallies of all writers together on these days, of one tenant or of all."""

    async def requests(self, since: float, until: float) -> list[RequestRecord]:
        """Return the requests that were open at some time in the window, in the order that they ended."""

    async def revisions(self) -> Revisions:
        """Return the store's epoch and each collection's revision."""

    async def read_documents(self, collection: str) -> dict[str, bytes]:
        """Return all of a collection's encoded documents, by key."""

    async def write_documents(self, collection: str, values: Mapping[str, bytes], delete: Collection[str] = ()) -> None:
        """Put and delete documents atomically, and raise the collection's revision by one."""

    async def read_some_documents(self, collection: str, keys: Collection[str]) -> dict[str, bytes]:
        """Return those of the documents with these keys that a collection has."""

    async def swap_document(self, collection: str, key: str, expected: bytes, value: bytes) -> bool:
        """Replace a document if it is as expected, and return whether it was. Empty bytes stand for none.

        It raises no revision, so it suits collections that no process keeps a copy of.
        """

    async def add_documents_once(self, collection: str, values: Mapping[str, bytes]) -> None:
        """Add each document unless its key has been added in the last 35 days, even if it was then deleted."""

    async def write_tenants(self, writes: Sequence[TenantWrite]) -> bool:
        """Make all of the writes durably, or none if any record is not as expected. Returns whether they were made."""

    async def wait_for_replicas(self) -> bool:
        """Wait a moment until all writes so far would outlast a failover, and return whether they would."""

    async def keeps_every_write(self) -> bool | None:
        """Return whether those writes outlast a crash of the store, or None if it does not say."""

    async def count_changes(self) -> int:
        """Return the length of the log of changes to tenants."""

    async def read_changes(self, start: int, most: int) -> list[bytes]:
        """Return entries of that log in order, from a position. The first has position 0."""

    async def write_prefixes(self, entries: Sequence[tuple[int, float]]) -> None:
        """Add entries to the history of prefixes, each with a time. An entry keeps its two earliest distinct times."""

    async def read_prefixes(self, entries: Sequence[int]) -> Mapping[int, Sequence[float]]:
        """Return the times of those entries that the history has."""

    async def trim_prefixes(self, keep: Retention) -> float:
        """Drop old entries, and then the oldest of too many. Returns the latest time among the latter, or 0."""

    async def hold_lease(self, holder: str, seconds: float) -> bool:
        """Take or extend the lease, and return whether that succeeded. Zero seconds gives it up."""
