"""The contract that the embedded store and Redis both keep."""

from collections.abc import Collection, Mapping
from typing import NamedTuple, Protocol

from cachewall.config.problems import SetupError
from cachewall.state.records import Account, Batch, Counts, RequestRecord, Retention

FORMAT_VERSION = 1


class StoreError(SetupError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"the state store cannot be used: {reason}")
        self.reason = reason


class StoreDownError(StoreError):
    """The store cannot be used just now. The call may or may not have taken effect."""


class StoreFormatError(StoreError):
    """The store holds something that this release must not touch."""


def check_version(found: object) -> None:
    if str(found) != str(FORMAT_VERSION):
        raise StoreFormatError(f"it has format {found}, and this release reads {FORMAT_VERSION}; upgrade cachewall")


class Revisions(NamedTuple):
    epoch: str  # differs once the store has lost its data
    counts: Mapping[str, int]  # of changes, by collection


class Store(Protocol):
    async def connect(self) -> None:
        """Check the format, and make the store usable again after a failure."""

    async def aclose(self) -> None: ...

    async def write_ledger(self, batch: Batch, keep: Retention) -> int:
        """Returns the highest sequence that this writer had stored before, or 0."""

    async def usage(self, first_day: str, last_day: str) -> dict[Account, Counts]: ...

    async def requests(self, since: float, until: float) -> list[RequestRecord]:
        """Those that were open at some time in the window, in the order that they ended."""

    async def revisions(self) -> Revisions: ...

    async def read(self, collection: str) -> dict[str, bytes]: ...

    async def write(self, collection: str, values: Mapping[str, bytes], delete: Collection[str] = ()) -> None: ...

    async def hold_lease(self, holder: str, seconds: float) -> bool:
        """Take or extend the one lease. Zero seconds gives it up."""
