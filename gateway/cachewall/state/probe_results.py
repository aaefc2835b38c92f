"""What the gateway has found out about its upstreams.

The structs are stored formats: a field keeps its name, and a new one has a default. Times are Unix seconds.
"""

from typing import Literal

from msgspec import Struct

from cachewall.state.incidents import Incident, Incidents, Step
from cachewall.state.mirror import Mirror

Verdict = Literal["proven", "broken", "inconclusive", "not served"]


class Proof(Struct, frozen=True):
    """The result of testing whether one mechanism keeps partitions apart on one replica."""

    verdict: Verdict
    evidence: str
    fix: str
    at: float
    expires: float  # or, for what is not proven, when to try again
    fingerprint: str  # of the configuration and the version that it was made under
    layouts: tuple[str, ...] = ()  # those that it covers
    steady_counts: bool | None = None  # whether a repeated prompt was reported with the same number of tokens


class Reading(Struct, frozen=True, kw_only=True):
    """What one server reports about itself."""

    advertised_tokens: int | None = None  # the context length
    pool_tokens: int | None = None  # the size of its KV cache
    prompt_tokens: int | None = None  # the longest prompt, where that is a limit of its own
    version: str = ""
    disaggregated: bool = False  # whether prefill and decode run on separate workers
    truncates: bool = False  # whether it cuts a long prompt short instead of refusing it
    uncached_embeddings: bool = False  # whether it says that it keeps nothing of an input
    model: str = ""  # a digest of what it reports of its model and its chat template
    started: float = 0  # when its process began, by its own clock


class Capacity(Struct, frozen=True):
    """What a replica and the workers behind it last reported about themselves."""

    readings: dict[str, Reading]  # by URL
    at: float
    engine: str = ""  # a digest of this reading alone; `readings` keep what an earlier one gave and this one did not
    router: bool = False
    workers: tuple[str, ...] = ()  # the URLs behind it, as configured or as the router lists them


class Restart(Struct, frozen=True):
    """The last sign that a replica's engine was stopped. No proof from before it counts."""

    at: float
    started: float = 0  # the latest start that its servers have reported


class ProbeOutcome(Struct, frozen=True):
    """The result of a canary probe or a boundary probe."""

    result: str
    evidence: str
    at: float
    cap_tokens: int | None = None  # the limit that a boundary probe puts on the door


class Quarantine(Struct, frozen=True):
    """The reason that a replica is out of service."""

    reason: str
    at: float


class Suspicion(Struct, frozen=True):
    """A sighting of a foreign canary in a tenant's reply, for the probes to follow up."""

    route: str
    replica: str
    dialect: str
    at: float
    probed: bool = False


class UnexplainedHit(Struct, frozen=True, kw_only=True):
    """A tenant's latest hit on a proven route that its history did not explain, and that started a proof."""

    route: str
    replica: str
    path: str
    shapes: tuple[str, ...]
    is_public: bool
    cached_tokens: int
    at: float
    tries: int = 0  # at running its proof again
    retry_at: float = 0
    probed: bool = False
    was_harmless: bool = False  # Its proofs were run again, and held.


class Sample(Struct, frozen=True, array_like=True):
    """The timing of one cold probe, with its size both as counted and as estimated. It is stored as an array."""

    step: int  # the size that it was aimed at
    exact_tokens: int
    estimated_tokens: int
    seconds: float
    at: float
    dialect: str = ""
    opened_seconds: float = 0  # to the stream's first event of any kind
    token_seconds: float = 0  # for each token after the first


class Calibration(Struct, frozen=True):
    """The cold probes that a route's hold deadlines are fitted to."""

    samples: list[Sample]
    fingerprint: str


class AskedProbe(Struct, frozen=True):
    """The last probe of a replica that was asked for on the admin port."""

    who: str
    at: float
    result: Literal["running", "clean", "findings", "inconclusive"]
    summary: str = ""


class Delivery(Struct, frozen=True):
    """The progress of sending one incident to the webhook."""

    attempts: int
    next_at: float | None  # None once it is delivered


# These stand for stored records that cannot be read. Each closes its wall.
_UNREADABLE = "its stored record cannot be read"
_UNREADABLE_PROOF = Proof(
    verdict="broken", evidence=_UNREADABLE, fix="none is needed: it is proved again", at=0, expires=0, fingerprint=""
)
_UNREADABLE_BOUNDARY = ProbeOutcome(result="capped", evidence=_UNREADABLE, at=0, cap_tokens=1)
_UNREADABLE_RESTART = Restart(at=-1)
_UNREADABLE_QUARANTINE = Quarantine(reason=_UNREADABLE, at=0)


class ProbeResults:
    """The collections that the probes write and the request path reads. `key_of` joins the parts of a key."""

    def __init__(self, mirror: Mirror, writer: str) -> None:
        self.proofs = mirror.open("proofs", Proof, _UNREADABLE_PROOF)  # by route, replica, path, mechanism and shape
        self.capacities = mirror.open("capacities", Capacity)  # by replica and model
        self.boundaries = mirror.open("boundaries", ProbeOutcome, _UNREADABLE_BOUNDARY)  # by replica and model
        self.restarts = mirror.open("restarts", Restart, _UNREADABLE_RESTART)  # by replica
        self.canaries = mirror.open("canaries", ProbeOutcome)  # by replica and model
        self.quarantines = mirror.open("quarantines", Quarantine, _UNREADABLE_QUARANTINE)  # by replica
        self.suspicions = mirror.open("suspicions", Suspicion)  # by tenant
        self.unexplained_hits = mirror.open("unexplained-hits", UnexplainedHit)  # by route and tenant
        self.calibrations = mirror.open("calibrations", Calibration)  # by route and kind of work
        self.in_use = mirror.open("in-use", float)  # the time of last use, by route, path and shape
        self.forms_in_use = mirror.open("forms-in-use", float)  # the time of last use, by tenant, model, path and form
        self.probe_tokens = mirror.open("probe-tokens", int)  # by day, account, purpose and process
        self.deliveries = mirror.open("deliveries", Delivery)  # by incident or step
        self.asked_probes = mirror.open("asked-probes", AskedProbe)  # by replica
        self.incidents = Incidents(
            mirror.open("incidents", Incident),
            mirror.open("incident-steps", Step),
            self.quarantines,
            lambda replica: bool(self.caps_on(replica)),
            writer,
        )

    def caps_on(self, replica: str) -> dict[str, int]:
        """Return the caps that boundary probes have put on a replica's door, by the keys of their results."""
        outcomes = {key: self.boundaries.get(key) for key in self.boundaries if key.partition("\t")[0] == replica}
        return {key: outcome.cap_tokens for key, outcome in outcomes.items() if outcome and outcome.cap_tokens}

    @property
    def generation(self) -> int:
        """A number that rises whenever something changes that decides a request's walls."""
        return (
            self.proofs.generation
            + self.quarantines.generation
            + self.calibrations.generation
            + self.capacities.generation
            + self.boundaries.generation
            + self.restarts.generation
        )


def key_of(*parts: str) -> str:
    """Join the parts of a document's key."""
    return "\t".join(parts)
