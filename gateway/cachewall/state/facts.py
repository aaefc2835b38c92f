"""What the gateway has found out about its upstreams. These are stored formats: a new field has a default."""

from typing import Literal

from msgspec import Struct

from cachewall.state.incidents import Incident, Incidents
from cachewall.state.shelves import Shelves

Verdict = Literal["proven", "broken", "inconclusive", "not served"]


class Proof(Struct, frozen=True):
    verdict: Verdict
    evidence: str
    fix: str
    at: float
    expires: float  # or, for what is not proven, when to try again
    fingerprint: str  # of the configuration and the version that it was made under
    layouts: tuple[str, ...] = ()  # those that it covers
    steady_counts: bool | None = None  # whether a repeated prompt was reported with the same number of tokens


class Reading(Struct, frozen=True, kw_only=True):
    """What one server says of itself."""

    advertised_tokens: int | None = None
    pool_tokens: int | None = None
    prompt_tokens: int | None = None  # the longest prompt, where that is a limit of its own
    version: str = ""
    disaggregated: bool = False
    truncates: bool = False
    model: str = ""  # a digest of what it says of its model and its chat template
    started: float = 0  # when its process began, by its own clock


class Capacity(Struct, frozen=True):
    readings: dict[str, Reading]  # of the replica and of each worker behind it, by URL
    at: float
    engine: str = ""  # a digest of this reading alone; `readings` keep what an earlier one gave and this one did not
    router: bool = False
    workers: tuple[str, ...] = ()  # the URLs behind it, as configured or as the router lists them


class Restart(Struct, frozen=True):
    """The last sign that a replica's engine was stopped. No proof from before it counts."""

    at: float
    started: float = 0  # the latest start that its servers have reported


class Outcome(Struct, frozen=True):
    """Of a canary or a boundary probe."""

    result: str
    evidence: str
    at: float
    cap_tokens: int | None = None


class Quarantine(Struct, frozen=True):
    reason: str
    at: float


class Suspicion(Struct, frozen=True):
    """A foreign canary in a tenant's reply, for the probes to follow up."""

    route: str
    replica: str
    dialect: str
    at: float
    probed: bool = False


class Sample(Struct, frozen=True, array_like=True):
    """One cold probe, with its size by both measures."""

    step: int
    exact_tokens: int
    estimated_tokens: int
    seconds: float
    at: float
    dialect: str = ""
    opened_seconds: float = 0  # to the stream's first event of any kind
    token_seconds: float = 0  # for each token after the first


class Calibration(Struct, frozen=True):
    samples: list[Sample]
    fingerprint: str


class Delivery(Struct, frozen=True):
    attempts: int
    next_at: float | None  # None once it is delivered


# What stands for a stored record that cannot be read. Each closes its wall.
_UNREADABLE = "its stored record cannot be read"
_UNREADABLE_PROOF = Proof("broken", _UNREADABLE, "none is needed: it is proved again", 0, 0, "")
_UNREADABLE_CAP = Outcome("capped", _UNREADABLE, 0, cap_tokens=1)


class Facts:
    def __init__(self, shelves: Shelves, writer: str) -> None:
        self.proofs = shelves.open("proofs", Proof, _UNREADABLE_PROOF)  # by route, replica, path, mechanism and shape
        self.capacities = shelves.open("capacities", Capacity)  # by replica and model
        self.boundaries = shelves.open("boundaries", Outcome, _UNREADABLE_CAP)  # by replica and model
        self.restarts = shelves.open("restarts", Restart, Restart(-1))  # by replica
        self.canaries = shelves.open("canaries", Outcome)  # by replica and model
        self.quarantines = shelves.open("quarantines", Quarantine, Quarantine(_UNREADABLE, 0))  # by replica
        self.suspicions = shelves.open("suspicions", Suspicion)  # by tenant
        self.calibrations = shelves.open("calibrations", Calibration)  # by route and kind of work
        self.in_use = shelves.open("in-use", float)  # by route, path and shape: when it last was
        self.forms_in_use = shelves.open("forms-in-use", float)  # the same by tenant, model, path and form
        self.probe_tokens = shelves.open("probe-tokens", int)  # by day, account, purpose and process
        self.deliveries = shelves.open("deliveries", Delivery)  # by incident
        self.incidents = Incidents(shelves.open("incidents", Incident), writer)

    @property
    def generation(self) -> int:
        """Rises whenever something changes that decides a request's walls."""
        walls = self.proofs.generation + self.quarantines.generation + self.calibrations.generation
        return walls + self.capacities.generation + self.boundaries.generation + self.restarts.generation


def key_of(*parts: str) -> str:
    return "\t".join(parts)
