"""What `cachewall evidence` reads beside the ledger: the proofs that ran on each day, and the erasures.

The structs are stored formats. No process keeps a copy of these collections.
"""

import time
from collections.abc import Mapping, Sequence

import msgspec
from msgspec import Struct

from cachewall.state.documents import UnwrittenDocuments, delete_where
from cachewall.state.probe_results import Proof, key_of
from cachewall.state.records import KEEP_TALLIES_DAYS, day_of, month_of
from cachewall.state.store import Store

_PROOF_RUNS = "proof-runs:"  # and a month; by day, process, verdict and the proof's key
_ERASURES = "erasures"  # by tenant and id


class ProofRuns(Struct, frozen=True, kw_only=True):
    """The runs of one proof that had one verdict, on one day."""

    proof_key: str
    verdict: str
    count: int
    first_at: float
    last_at: float
    evidence: str  # of the last


class ErasedReplica(Struct, frozen=True):
    """What an erasure did on one replica."""

    replica: str
    result: str  # `erased`, `failed` or `unsupported`
    pages: int | None = None
    detail: str = ""


class Receipt(Struct, frozen=True, kw_only=True):
    """The record of one erasure of a tenant's cache."""

    id: str
    tenant: str
    time: float
    who: str
    complete: bool  # Every replica has erased.
    pages: int
    replicas: list[ErasedReplica]


class ProofLog:
    """Counts the proofs that this process runs. The counts are running ones, so a repeated write counts once."""

    def __init__(self, store: Store, writer: str) -> None:
        self._store = store
        self._writer = writer
        self._runs: dict[str, ProofRuns] = {}  # by document key
        self._unwritten = UnwrittenDocuments()
        self._forgot_in = ""

    def add(self, proof_key: str, proof: Proof) -> None:
        """Count a run."""
        key = key_of(day_of(proof.at), self._writer, proof.verdict, proof_key)
        runs = runs_of(proof_key, proof)
        if earlier := self._runs.get(key):
            runs = msgspec.structs.replace(runs, count=earlier.count + 1, first_at=earlier.first_at)
        self._runs[key] = runs
        self._unwritten.put(key, runs)

    async def flush(self) -> None:
        """Write what has changed, and drop the counts of past days from memory."""
        if not self._unwritten:
            return
        await self._unwritten.flush(self._write)
        yesterday = day_of(time.time() - 86400)
        self._runs = {key: runs for key, runs in self._runs.items() if key >= yesterday}

    async def forget_old(self) -> None:
        """Delete the month that has just passed out of the time for which tallies are kept."""
        month = month_of(day_of(time.time() - (KEEP_TALLIES_DAYS + 31) * 86400))
        if self._forgot_in != month:
            await delete_where(self._store, _PROOF_RUNS + month, lambda _key, _data: True)
            self._forgot_in = month

    async def _write(self, documents: Mapping[str, bytes]) -> None:
        for key, data in documents.items():
            await self._store.write_documents(_PROOF_RUNS + month_of(key), {key: data})


def runs_of(proof_key: str, proof: Proof) -> ProofRuns:
    """Describe a single run."""
    return ProofRuns(
        proof_key=proof_key,
        verdict=proof.verdict,
        count=1,
        first_at=proof.at,
        last_at=proof.at,
        evidence=proof.evidence,
    )


async def read_proof_runs(store: Store, days: Sequence[str]) -> list[ProofRuns]:
    """Return the runs of all processes on these days."""
    wanted = set(days)
    runs = []
    for month in sorted(set(map(month_of, days))):
        for key, data in (await store.read_documents(_PROOF_RUNS + month)).items():
            if key.partition("\t")[0] in wanted:
                runs.append(msgspec.json.decode(data, type=ProofRuns))
    return runs


async def write_receipt(store: Store, receipt: Receipt) -> None:
    """Keep an erasure's receipt for good."""
    await store.write_documents(_ERASURES, {key_of(receipt.tenant, receipt.id): msgspec.json.encode(receipt)})


async def read_receipts(store: Store, tenant: str) -> list[Receipt]:
    """Return a tenant's receipts, oldest first."""
    stored = await store.read_documents(_ERASURES)
    own = [data for key, data in stored.items() if key.startswith(key_of(tenant, ""))]
    return sorted((msgspec.json.decode(data, type=Receipt) for data in own), key=lambda receipt: receipt.time)
