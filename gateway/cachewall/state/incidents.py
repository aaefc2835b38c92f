"""The durable record of what went wrong. An incident has no field that could hold a prompt's text."""

import shlex
import time
from collections.abc import Iterable
from hashlib import sha256

from msgspec import Struct
from msgspec.structs import replace

from cachewall.state.mirror import MirroredCollection
from cachewall.telemetry.logs import fields, log

_MAX_INCIDENTS_PER_KIND = 500  # for each kind, so that those which a tenant can cause push out no others
_MAX_LIST_LENGTH = 50  # of an incident's request ids, and of its owners
_HOUR_S = 3600
_DAY_S = 86400
_COMMAND_BY_KIND = {
    "canary_crossed": "served {replica} --since 1d",
    "foreign_canary": "quarantine {replica}",
    "boundary": "release {replica} --lift-cap",
    "quarantine": "release {replica}",
}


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


class Incidents:
    """Records incidents in a shared collection, and merges repeats of the same fault."""

    def __init__(self, collection: MirroredCollection[Incident], writer: str) -> None:
        self.collection = collection
        self._writer = writer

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
        period: object = now // _DAY_S
        if request_id:
            period = (self._writer, now // _HOUR_S)
        identity = (kind, replica, model, subject, receiver, period)
        incident_id = sha256(repr(identity).encode()).hexdigest()[:12]

        incident = self.collection.get(incident_id)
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

    def _make_room_for(self, kind: str) -> None:
        """Delete the oldest incidents of a kind until one more fits."""
        same_kind = [incident for incident in self.newest_first() if incident.kind == kind]
        for incident in same_kind[_MAX_INCIDENTS_PER_KIND - 1 :]:
            self.collection.delete(incident.id)


def _suggested_command(kind: str, replica: str) -> str:
    template = _COMMAND_BY_KIND.get(kind, "probe")
    return "cachewall " + template.format(replica=shlex.quote(replica))
