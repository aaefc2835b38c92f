"""The durable record of what went wrong. An incident has no field that could hold a prompt's text."""

import secrets
import shlex
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from hashlib import sha256
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from cachewall.state.mirror import MirroredCollection
from cachewall.telemetry.logs import fields, log

_MAX_INCIDENTS_PER_KIND = 500  # for each kind, so that those which a tenant can cause push out no others
_MAX_LIST_LENGTH = 50  # of an incident's request ids, and of its owners
_HOUR_S = 3600
_DAY_S = 86400
_MAX_STEPS = 50  # of one incident
_SUPERSEDED_DAYS = 8  # A hosted model is proved once a week.
_COMMAND_BY_KIND = {
    "canary_crossed": "served {replica} --since 1d",
    "foreign_canary": "quarantine {replica}",
    "boundary": "release {replica} --lift-cap",
    "quarantine": "release {replica}",
}

IncidentState = Literal["open", "acknowledged", "resolved"]

GATEWAY = "the gateway"  # the author of the steps that no operator took
LEAK_KINDS = ("canary_crossed", "foreign_canary", "short_prompt_count", "boundary")  # Text may have crossed.
QUARANTINE_KINDS = ("canary_crossed", "quarantine")  # These last for as long as their replica is in quarantine.


class Incident(Struct, frozen=True, kw_only=True):
    """A fault on one replica, with its repeats. This is a stored format."""

    id: str
    kind: str
    time: float  # of the first occurrence
    last_time: float
    count: int = 1
    replica: str
    model: str
    detail: str
    fix: str
    command: str  # what an operator runs to act on it
    request_ids: list[str] = []
    receivers: list[str] = []  # the tenants whose replies it concerned
    owners: list[str] = []  # the tenants whose text it was


class Step(Struct, frozen=True, kw_only=True):
    """Something that was done about an incident. This is a stored format.

    Each step is a document of its own, so that no process undoes what another has done.
    """

    id: str
    incident: str
    time: float
    who: str
    what: str
    state: IncidentState | None = None  # that it put the incident in
    last_time: float = 0  # the incident's, as it was then

    def as_json(self) -> dict[str, object]:
        """Return the step as the commands, the API and the webhook show it."""
        return {"time": self.time, "who": self.who, "what": self.what, "state": self.state}


class Incidents:
    """Records incidents and what is done about them, and merges repeats of the same fault."""

    def __init__(
        self,
        collection: MirroredCollection[Incident],
        steps: MirroredCollection[Step],
        quarantines: Mapping[str, object],
        is_capped: Callable[[str], bool],
        writer: str,
    ) -> None:
        self.collection = collection
        self.steps = steps
        self._quarantines = quarantines
        self._is_capped = is_capped  # whether a replica's door is
        self._writer = writer
        self._indexed: tuple[int, dict[str, list[Step]]] = (-1, {})  # with the generation of `steps` that it is of

    def steps_of(self, incident: Incident) -> list[Step]:
        """List what has been done about an incident, oldest first."""
        generation, by_incident = self._indexed
        if generation != self.steps.generation:
            generation, by_incident = self.steps.generation, defaultdict(list)
            for step in sorted(filter(None, map(self.steps.get, self.steps)), key=lambda step: step.time):
                by_incident[step.incident].append(step)
            self._indexed = (generation, by_incident)
        return by_incident.get(incident.id, [])

    def state_of(self, incident: Incident) -> IncidentState:
        """Return an incident's state. One that has occurred again since it was resolved is open."""
        if incident.kind in QUARANTINE_KINDS and incident.replica not in self._quarantines:
            return "resolved"
        if incident.kind == "boundary" and not self._is_capped(incident.replica):
            return "resolved"
        step = self._deciding_step(incident)
        if step is None or step.state is None:
            return "open"
        if step.state == "resolved" and incident.last_time > step.last_time:
            return "open"
        return step.state

    def unresolved(self, replica: str | None = None) -> list[Incident]:
        """List the incidents that are not resolved, of one replica or of all, newest first."""
        incidents = [incident for incident in self.newest_first() if replica in (None, incident.replica)]
        return [incident for incident in incidents if self.state_of(incident) != "resolved"]

    def close_ended_quarantines(self, replica: str) -> None:
        """Resolve the incidents of a replica's past quarantines, so that its next one does not open them again."""
        if replica in self._quarantines:
            return
        for incident in self.newest_first():
            if incident.replica == replica and incident.kind in QUARANTINE_KINDS and not self._was_resolved(incident):
                self.add_step(incident, GATEWAY, "The replica was released some time before this.", "resolved")

    def add_step(self, incident: Incident, who: str, what: str, state: IncidentState | None = None) -> None:
        """Record and log what has been done about an incident."""
        deciding_step = self._deciding_step(incident)
        for old_step in self.steps_of(incident)[: -(_MAX_STEPS - 1)]:
            if old_step != deciding_step:
                self.steps.delete(old_step.id)
        step = Step(
            id=secrets.token_hex(8),
            incident=incident.id,
            time=time.time(),
            who=who,
            what=what,
            state=state,
            last_time=incident.last_time,
        )
        self.steps.put(step.id, step)
        log.info("an incident was updated", extra=fields(id=incident.id, who=who, what=what, state=state))

    def newest_first(self) -> list[Incident]:
        """List all incidents, starting with the one that last occurred."""
        return sorted(self.collection.values(), key=lambda incident: incident.last_time, reverse=True)

    def record(
        self,
        kind: str,
        replica: str,
        model: str,
        detail: str,
        fix: str,
        *,
        subject: str = "",
        request_id: str | None = None,
        receiver: str | None = None,
        owners: Iterable[str] = (),
    ) -> Incident:
        """Record one occurrence of a fault, and return the incident that it belongs to.

        A repeat is added to the day's incident. A fault in live traffic, which has a `request_id`, is added to this
        process's own incident for the hour instead. `subject` keeps apart faults that are otherwise alike.
        """
        now = time.time()
        fault = (kind, replica, model, subject, receiver)
        incident_id = _id_of(fault, (self._writer, now // _HOUR_S) if request_id else now // _DAY_S)

        incident = self.collection.get(incident_id)
        if incident and self._was_resolved(incident):
            self.add_step(replace(incident, last_time=now), GATEWAY, "It occurred again.", "open")
        if incident is None:
            incident = Incident(
                id=incident_id,
                kind=kind,
                time=now,
                last_time=now,
                count=0,
                replica=replica,
                model=model,
                detail=detail,
                command=_suggested_command(kind, replica),
                fix=fix,
            )
            log_fields = fields(id=incident_id, kind=kind, replica=replica, model=model, detail=detail, fix=fix)
            log.error("incident", extra=log_fields)
            self._make_room_for(kind)
            if not request_id and kind not in ("canary_crossed", "foreign_canary"):
                self._supersede_earlier(incident, fault)

        request_ids = list(incident.request_ids)
        if request_id:
            request_ids.append(request_id)
        all_owners = sorted({*incident.owners, *owners})
        incident = replace(
            incident,
            last_time=now,
            count=incident.count + 1,
            request_ids=request_ids[:_MAX_LIST_LENGTH],
            receivers=[receiver] if receiver else [],
            owners=all_owners[:_MAX_LIST_LENGTH],
        )
        self.collection.put(incident_id, incident)
        return incident

    def _deciding_step(self, incident: Incident) -> Step | None:
        """Return the latest step that put an incident in a state."""
        for step in reversed(self.steps_of(incident)):
            if step.state:
                return step
        return None

    def _was_resolved(self, incident: Incident) -> bool:
        step = self._deciding_step(incident)
        return step is not None and step.state == "resolved"

    def _supersede_earlier(self, incident: Incident, fault: tuple[object, ...]) -> None:
        """Let a fault that lasts have one incident that is not resolved, and not one for each day."""
        for days_ago in range(1, _SUPERSEDED_DAYS + 1):
            earlier = self.collection.get(_id_of(fault, incident.time // _DAY_S - days_ago))
            if earlier is None or self.state_of(earlier) == "resolved":
                continue
            if self.state_of(earlier) == "acknowledged":
                self.add_step(incident, GATEWAY, f"It was acknowledged as {earlier.id}.", "acknowledged")
            self.add_step(earlier, GATEWAY, f"It goes on as {incident.id}.", "resolved")

    def _make_room_for(self, kind: str) -> None:
        """Delete the oldest incidents of a kind until one more fits."""
        same_kind = [incident for incident in self.newest_first() if incident.kind == kind]
        for incident in same_kind[_MAX_INCIDENTS_PER_KIND - 1 :]:
            self.collection.delete(incident.id)
            for step in self.steps_of(incident):
                self.steps.delete(step.id)


def _id_of(fault: tuple[object, ...], period: object) -> str:
    return sha256(repr((*fault, period)).encode()).hexdigest()[:12]


def _suggested_command(kind: str, replica: str) -> str:
    template = _COMMAND_BY_KIND.get(kind, "probe")
    return "cachewall " + template.format(replica=shlex.quote(replica))
