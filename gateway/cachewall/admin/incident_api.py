"""The admin port's API for incidents and replicas. `openapi.py` describes it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response

from cachewall.admin.api import Handlers, author_of, body_of, json_response, with_api_errors
from cachewall.admin.asked_probes import AskedProbeRunner
from cachewall.admin.queries import allow_only, choice, whole_number
from cachewall.config.json_document import parse_json_document
from cachewall.config.problems import quoted
from cachewall.config.reader import read_as
from cachewall.probes import handling
from cachewall.probes.prober import Prober
from cachewall.reports.incidents import STATES, by_urgency, describe_incident
from cachewall.state.incidents import Incident
from cachewall.state.probe_results import ProbeResults
from cachewall.state.store import StoreError
from cachewall_wire.errors import ApiError, invalid

Body = TypeVar("Body")

_PAGE_SIZE = 100
_MAX_NOTE_CHARACTERS = 500


@dataclass(frozen=True)
class Remark:
    """What an operator says with an action."""

    note: str | None = None


@dataclass(frozen=True)
class Release:
    """How to release a replica."""

    force: bool = False
    lift_cap: bool = False


class IncidentApi:
    """The handlers. A change is in the store before it is acknowledged."""

    def __init__(self, prober: Prober) -> None:
        self._prober = prober
        self._gateway = prober.gateway
        self._results = prober.gateway.probe_results
        self._mirror = prober.gateway.state.mirror
        self._probes = AskedProbeRunner(prober)
        self._releasing: set[str] = set()

    def handlers(self) -> Handlers:
        """Return the handlers by path and method. Each raises only `ApiError`."""
        by_path: Handlers = {
            "/api/incidents": {"GET": self._list_incidents},
            "/api/incidents/{id}": {"GET": self._show_incident},
            "/api/incidents/{id}/acknowledge": {"POST": partial(self._update_incident, handling.acknowledge)},
            "/api/incidents/{id}/resolve": {"POST": partial(self._update_incident, handling.resolve)},
            "/api/replicas/{replica:path}/quarantine": {"POST": self._quarantine},
            "/api/replicas/{replica:path}/release": {"POST": self._release},
            "/api/replicas/{replica:path}/probe": {"POST": self._probe},
        }
        return with_api_errors(self._gateway.state, by_path)

    async def aclose(self) -> None:
        """Stop the probes that are running."""
        await self._probes.aclose()

    async def _list_incidents(self, request: Request) -> Response:
        allow_only(request, "state", "offset", "limit")
        state = choice(request, "state", STATES)
        offset, limit = whole_number(request, "offset", 0), whole_number(request, "limit", _PAGE_SIZE)
        state_of = self._results.incidents.state_of
        incidents = [incident for incident in by_urgency(self._results) if state in (None, state_of(incident))]
        page = list(map(self._describe, incidents[offset : offset + limit]))
        return json_response({"incidents": page, "total": len(incidents)})

    async def _show_incident(self, request: Request) -> Response:
        return json_response(self._describe(self._incident_in(request)))

    async def _update_incident(
        self, update: Callable[[ProbeResults, Incident, str, str], None], request: Request
    ) -> Response:
        note = await _note_in(request)
        await self._mirror.sync()
        incident = self._incident_in(request)
        update(self._results, incident, author_of(request), note)
        await self._mirror.sync()
        return json_response(self._describe(incident))

    async def _quarantine(self, request: Request) -> Response:
        """Take a replica out of service. That holds in this process even while the store is down."""
        replica = self._replica_in(request)
        reason = await _note_in(request) or "by the operator"
        handling.quarantine(self._results, replica, author_of(request), reason)
        await self._mirror.sync()
        return json_response({"replica": replica, "message": "The replica is in quarantine."})

    async def _release(self, request: Request) -> Response:
        wanted = await _read(Release, request)
        await self._mirror.sync()
        replica, who = self._replica_in(request), author_of(request)
        messages = []
        if replica in self._results.quarantines:
            if wanted.force:
                messages.append(await handling.release(self._prober, replica, who, force=True))
            else:
                messages.append(await self._release_if_clean(replica, who))
        if wanted.lift_cap and self._results.caps_on(replica):
            handling.lift_caps(self._results, replica, who)
            messages.append("The cap on its door was lifted.")
        await self._mirror.sync()
        return json_response({"replica": replica, "message": " ".join(messages) or "It was not in quarantine."})

    async def _release_if_clean(self, replica: str, who: str) -> str:
        if replica in self._releasing:
            raise handling.RefusedError(f"{replica} is being probed for its release already.")
        self._releasing.add(replica)
        try:
            return await handling.release(self._prober, replica, who, force=False)
        finally:
            self._releasing.discard(replica)

    async def _probe(self, request: Request) -> Response:
        await self._mirror.sync()
        replica = self._replica_in(request)
        self._probes.start(replica, author_of(request))
        with suppress(StoreError):
            await self._mirror.sync()
        return json_response({"replica": replica, "message": "The probes have begun."}, 202)

    def _describe(self, incident: Incident) -> object:
        return describe_incident(self._results, incident, self._gateway.snapshot.config.path, self._replica_names())

    def _replica_names(self) -> set[str]:
        return {replica.name for replica in self._gateway.replica_pool}

    def _incident_in(self, request: Request) -> Incident:
        incident = self._results.incidents.collection.get(request.path_params["id"])
        if incident is None:
            raise ApiError("not_found", f"There is no incident {quoted(request.path_params['id'])}.")
        return incident

    def _replica_in(self, request: Request) -> str:
        name: str = request.path_params["replica"]
        is_known = name in self._replica_names() or name in self._results.quarantines or self._results.caps_on(name)
        if not is_known:
            raise ApiError("not_found", f"There is no replica {quoted(name)}.")
        return name


async def _read(schema: type[Body], request: Request) -> Body:
    return read_as(schema, parse_json_document(await body_of(request) or b"{}"), defaults={})


async def _note_in(request: Request) -> str:
    note = (await _read(Remark, request)).note or ""
    if len(note) > _MAX_NOTE_CHARACTERS:
        raise invalid(f"`note` has at most {_MAX_NOTE_CHARACTERS} characters.", "note")
    return note
