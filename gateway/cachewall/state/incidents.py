"""The durable record of what went wrong. It has no place for a prompt's text."""

import shlex
import time
from collections.abc import Iterable
from hashlib import sha256

from msgspec import Struct
from msgspec.structs import replace

from cachewall.state.shelves import Shelf
from cachewall.telemetry.logs import fields, log

_MAX_PER_KIND = 500  # so that those which a tenant can cause push out no others
_MAX_LISTED = 50
_DAY_S = 86400
_COMMANDS = {
    "canary_crossed": "served {} --since 1d",
    "foreign_canary": "quarantine {}",
    "boundary": "release {} --lift-cap",
    "quarantine": "release {}",
}


class Incident(Struct, frozen=True, kw_only=True):
    id: str
    kind: str
    time: float
    last_time: float
    count: int = 1
    replica: str
    model: str
    detail: str
    fix: str
    command: str  # to act on it
    request_ids: list[str] = []
    receivers: list[str] = []  # the tenants whose replies it concerned
    owners: list[str] = []  # those whose text it was


class Incidents:
    def __init__(self, shelf: Shelf[Incident], writer: str) -> None:
        self.shelf = shelf
        self._writer = writer

    def newest_first(self) -> list[Incident]:
        return sorted(self.shelf.values(), key=lambda incident: -incident.last_time)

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
        """A repeat is added to the day's incident; for live traffic, to this process's own for the hour."""
        now = time.time()
        period = (self._writer, now // 3600) if request_id else now // _DAY_S
        name = sha256(repr((kind, replica, model, subject, receiver, period)).encode()).hexdigest()[:12]
        if (incident := self.shelf.get(name)) is None:
            command = "cachewall " + _COMMANDS.get(kind, "probe").format(shlex.quote(replica))
            incident = Incident(
                id=name,
                kind=kind,
                time=now,
                last_time=now,
                count=0,
                replica=replica,
                model=model,
                detail=detail,
                command=command,
                fix=fix,
            )
            log.error(
                "incident", extra=fields(id=name, kind=kind, replica=replica, model=model, detail=detail, fix=fix)
            )
            for old in [other for other in self.newest_first() if other.kind == kind][_MAX_PER_KIND - 1 :]:
                self.shelf.delete(old.id)
        incident = replace(
            incident,
            last_time=now,
            count=incident.count + 1,
            request_ids=[*incident.request_ids, *filter(None, [request_id])][:_MAX_LISTED],
            receivers=[receiver] if receiver else [],
            owners=sorted({*incident.owners, *owners})[:_MAX_LISTED],
        )
        self.shelf.put(name, incident)
        return incident
