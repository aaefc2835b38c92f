"""What `cachewall exposure` reads beside the ledger: the unexplained hits of each day, and how prompts begin.

The structs are stored formats. No process keeps a copy of these collections; each only writes its own documents.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import msgspec
from msgspec import Struct

from cachewall.state.documents import UnwrittenDocuments, delete_where
from cachewall.state.probe_results import key_of
from cachewall.state.records import day_of
from cachewall.state.store import Store

_TOTALS = "exposure"  # by day, model and process
_OPENINGS = "openings"  # by model, tenant and slot
_KEEP_S = 400 * 86400
_MAX_UNWRITTEN_OPENINGS = 10_000


class HitTotals(Struct):
    """Cached tokens that were not simply a partition's own."""

    unexplained_tokens: int = 0
    unjudged_tokens: int = 0  # Their partition's history had gaps.


class OpeningRecord(Struct, frozen=True, array_like=True):
    """How one of a tenant's prompts begins."""

    at: float
    role: str  # of the text: `system`, or else `user`
    characters: int
    tokens: int
    has_tools: bool
    digests: list[str]  # of longer and longer prefixes; they are keyed, and the same for every tenant


class ExposureLog:
    """Collects this process's totals and openings, and writes them to the store."""

    def __init__(self, store: Store, writer: str) -> None:
        self._store = store
        self._writer = writer
        self._totals: dict[tuple[str, str], HitTotals] = defaultdict(HitTotals)  # by day and model
        self._has_unwritten_totals = False
        self._unwritten_openings = UnwrittenDocuments()
        self._forgot_on = ""

    def add(self, model: str, *, unexplained_tokens: int = 0, unjudged_tokens: int = 0) -> None:
        """Add to today's totals."""
        totals = self._totals[day_of(time.time()), model]
        totals.unexplained_tokens += unexplained_tokens
        totals.unjudged_tokens += unjudged_tokens
        self._has_unwritten_totals = True

    def put_opening(self, model: str, tenant: str, slot: int, opening: OpeningRecord) -> None:
        """Store an opening in one of the tenant's few slots."""
        if len(self._unwritten_openings) < _MAX_UNWRITTEN_OPENINGS:
            self._unwritten_openings.put(key_of(model, tenant, str(slot)), opening)

    async def flush(self) -> None:
        """Write what has changed. The totals are running ones, so a repeated write counts once."""
        if self._has_unwritten_totals:
            written = {key: msgspec.json.encode(totals) for key, totals in self._totals.items()}
            documents = {key_of(day, model, self._writer): data for (day, model), data in written.items()}
            await self._store.write_documents(_TOTALS, documents)
            self._forget_written(written)
        await self._unwritten_openings.flush(partial(self._store.write_documents, _OPENINGS))

    async def forget_old(self, is_tenant: Callable[[str], bool]) -> None:
        """Delete what is long past, and the openings of tenants that are gone. It acts once a day."""
        if self._forgot_on == day_of(time.time()):
            return
        self._forgot_on = day_of(time.time())
        oldest_day = day_of(time.time() - _KEEP_S)

        def is_obsolete_opening(key: str, data: bytes) -> bool:
            _, tenant, _ = key.rsplit("\t", 2)
            return not is_tenant(tenant) or day_of(msgspec.json.decode(data, type=OpeningRecord).at) < oldest_day

        await delete_where(self._store, _TOTALS, lambda key, _: key < oldest_day)
        await delete_where(self._store, _OPENINGS, is_obsolete_opening)

    def _forget_written(self, written: dict[tuple[str, str], bytes]) -> None:
        changed = [key for key, totals in self._totals.items() if written.get(key) != msgspec.json.encode(totals)]
        self._has_unwritten_totals = bool(changed)
        today = day_of(time.time())
        for day, model in list(self._totals):
            if day < today and (day, model) not in changed:
                del self._totals[day, model]


async def read_totals(store: Store, first_day: str, last_day: str) -> dict[str, HitTotals]:
    """Return the totals of all processes by model, for a range of days that includes both ends."""
    by_model: dict[str, HitTotals] = defaultdict(HitTotals)
    for key, data in (await store.read_documents(_TOTALS)).items():
        day, _, rest = key.partition("\t")
        if first_day <= day <= last_day:
            totals = msgspec.json.decode(data, type=HitTotals)
            model = rest.rpartition("\t")[0]
            by_model[model].unexplained_tokens += totals.unexplained_tokens
            by_model[model].unjudged_tokens += totals.unjudged_tokens
    return by_model


async def read_openings(store: Store, first_day: str) -> dict[str, list[tuple[str, OpeningRecord]]]:
    """Return the openings that have been sent since a day began, by model, each with its tenant."""
    by_model = defaultdict(list)
    for key, data in (await store.read_documents(_OPENINGS)).items():
        model, tenant, _ = key.rsplit("\t", 2)
        opening = msgspec.json.decode(data, type=OpeningRecord)
        if day_of(opening.at) >= first_day:
            by_model[model].append((tenant, opening))
    return by_model
