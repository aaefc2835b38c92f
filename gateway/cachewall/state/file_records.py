"""Tenants' files and batches at providers, as the store keeps them. None of it is a prompt or a reply.

The structs are stored formats: a field keeps its name, and a new one has a default. Times are Unix seconds.
"""

from typing import Literal

from msgspec import Struct

from cachewall.dialects.usage import NO_UNITS, Units
from cachewall.state.records import Counts

Api = Literal["openai", "anthropic"]

BATCH_INPUT = "batch"  # a file's purpose
BATCH_OUTPUT = "batch_output"


class ModelShare(Struct, frozen=True):
    """The lines of a batch that ask for one model, with estimates of their tokens."""

    lines: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0  # the most that they ask for
    units: Units = NO_UNITS


class BatchContent(Struct, frozen=True, kw_only=True):
    """What is known of a batch's lines once they have passed the walls. It is enough to read their results by."""

    dialect: str
    models: dict[str, ModelShare]  # by the names that tenants use
    tenant: str
    partition: tuple[str, ...]  # the name of the tenant's widest
    settings_digest: str  # of what the walls depended on
    scan: bool
    show_cache: bool
    protection: str
    quoted_canaries: tuple[bytes, ...] = ()  # the digits of those that the tenant wrote in its lines

    @property
    def lines(self) -> int:
        """How many requests the batch has."""
        return sum(share.lines for share in self.models.values())

    @property
    def prompt_tokens(self) -> int:
        """An estimate of the tokens in all its prompts."""
        return sum(share.prompt_tokens for share in self.models.values())


class StoredObject(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Something that a provider keeps for a tenant."""

    identity: str  # the tenant's
    upstream_id: str
    origin: bytes  # the account and the replica that have it
    api: Api
    created: float
    headers: dict[str, str] = {}  # These two chose the version of the API with which it was made.
    azure_version: str | None = None

    @property
    def key(self) -> str:
        """Its key among its tenant's."""
        return object_key(self.origin, self.upstream_id)


class FileRecord(StoredObject, frozen=True, kw_only=True):
    """A file."""

    name: str
    purpose: str
    size_bytes: int  # as its tenant knows it
    media_type: str = "application/octet-stream"
    expires: float | None = None
    downloadable: bool = False
    status: str = "processed"  # Azure takes a while to read a file.
    content: BatchContent | None = None  # if it is a batch's input or output
    batch_id: str = ""  # These two are those of the batch whose output it is.
    batch_created: float = 0


class BatchFault(Struct, frozen=True):
    """Why a provider refused a batch. Its own words are not kept, since they may quote a prompt."""

    code: str | None
    line: int | None


class Progress(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What the provider last said of a batch. The times are when the gateway saw it."""

    status: str  # as the API names it
    counts: dict[str, int] = {}  # of requests, by their outcome as the API names it
    output_file: str | None = None
    error_file: str | None = None
    faults: tuple[BatchFault, ...] = ()
    cancelling_at: float | None = None
    ended_at: float | None = None
    missing_since: float | None = None  # The provider has answered nothing but 404 since then.
    is_lost: bool = False  # The provider no longer has it, or never said that it had ended.


class ModelCharge(Struct, frozen=True):
    """What one model's lines of a batch used, and what the tenant's budgets are charged for them."""

    counts: Counts
    budget_nanos: int
    units: Units


class BatchCharge(Struct, frozen=True):
    """What an ended batch is charged. It is fixed once, so that any process writes the same to the ledger."""

    at: float
    models: dict[str, ModelCharge]
    file_bytes: dict[str, int]  # of each file of results as its tenant gets it, by the upstream's id


class BatchRecord(StoredObject, frozen=True, kw_only=True):
    """A batch."""

    id: str  # random; it is the batch's id in the ledger
    content: BatchContent
    progress: Progress
    input_file_id: str = ""  # sealed
    endpoint: str = ""  # as the tenant named it
    metadata: dict[str, str] | None = None
    output_lifetime_s: int | None = None
    key_label: str = ""
    tags: tuple[str, ...] = ()
    charge: BatchCharge | None = None
    is_settled: bool = False  # The ledger has its charge, and its tenant may have its results.
    is_erased: bool = False  # Its results are deleted as soon as it is settled.

    def shown_time(self, moment: float | None) -> float | None:
        """Round a time in the batch's life down to whole minutes after its start. Its true times follow the cache."""
        if moment is None:
            return None
        return self.created + max(0, moment - self.created) // 60 * 60


def object_key(origin: bytes, upstream_id: str) -> str:
    """Return the key of a file or a batch among its tenant's."""
    return f"{origin.hex()}:{upstream_id}"
