"""`cachewall incidents`, `acknowledge` and `resolve`."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from cachewall.cli.output import Format, print_line, print_rows
from cachewall.cli.session import operator_name
from cachewall.config.load import load_settings
from cachewall.config.problems import UsageError, quoted, suggest
from cachewall.config.settings import Settings
from cachewall.dialects.json_values import Json
from cachewall.probes.handling import RefusedError
from cachewall.reports.incidents import COLUMNS, STATES, describe_incident
from cachewall.reports.times import Window, iso
from cachewall.state.incidents import Incident
from cachewall.state.probe_results import ProbeResults
from cachewall.state.state import State

Result = TypeVar("Result")

_MAX_REQUEST_IDS_SHOWN = 5


def list_incidents(path: Path, window: Window, state: str | None, output: Format) -> None:
    """Print the incidents that overlap a window of time, newest first."""
    if state not in (None, *STATES):
        raise UsageError(f"--state: {quoted(str(state))} is not a state; {suggest(str(state), STATES)}")

    def read(probe_results: ProbeResults) -> list[Json]:
        return [
            describe_incident(probe_results, incident, path)
            for incident in probe_results.incidents.newest_first()
            if incident.last_time >= window.since and incident.time <= window.until
        ]

    incidents = [each for each in _with_probe_results(load_settings(path), read) if state in (None, each["state"])]
    if output != "table":
        print_rows("incidents", COLUMNS, [_row_of(incident, output) for incident in incidents], output)
    elif incidents:
        for incident in incidents:
            _print_incident(incident)
    else:
        print(f"No incident is {state}." if state else "No incidents recorded.")


def update_incidents(
    path: Path, ids: list[str], note: str, update: Callable[[ProbeResults, Incident, str, str], None]
) -> None:
    """Acknowledge or resolve incidents, and print their states. If an id is wrong, none is changed."""

    def update_all(probe_results: ProbeResults) -> None:
        incidents = probe_results.incidents
        for incident_id in ids:
            if incident_id not in incidents.collection:
                raise UsageError(f"there is no incident {quoted(incident_id)}; `cachewall incidents` lists their ids")
        for incident in [incidents.collection[incident_id] for incident_id in ids]:
            try:
                update(probe_results, incident, operator_name(), note)
            except RefusedError as error:
                raise UsageError(error.message) from None
            print_line(f"The incident {incident.id} is {incidents.state_of(incident)}.")

    _with_probe_results(load_settings(path), update_all)


def _with_probe_results(settings: Settings, change: Callable[[ProbeResults], Result]) -> Result:
    """Read the store, call `change`, and write back what it has changed."""

    async def visit() -> Result:
        state = State(settings)
        async with state.visiting():
            return change(state.probe_results)

    return asyncio.run(visit())


def _row_of(incident: Json, output: Format) -> list[object]:
    steps: list[object] = [step | {"time": iso(step["time"])} for step in incident["steps"]]
    if output == "csv":
        steps = list(map(_describe_step, incident["steps"]))
    shown = incident | {"time": iso(incident["time"]), "last_time": iso(incident["last_time"]), "steps": steps}
    return [shown[column] for column in COLUMNS]


def _describe_step(step: Json) -> str:
    return f"{iso(step['time'])} {step['who']}: {step['what']}"


def _print_incident(incident: Json) -> None:
    heading = [str(iso(incident["time"])), *(incident[name] for name in ("kind", "replica", "model", "state"))]
    print_line("  ".join(heading) + f"  (id {incident['id']}, count {incident['count']})")
    print_line(f"  {incident['detail']}")
    for label, names in (
        ("received by", incident["receivers"]),
        ("text of", incident["owners"]),
        ("requests", incident["request_ids"][:_MAX_REQUEST_IDS_SHOWN]),
    ):
        if names:
            print_line(f"  {label}: {', '.join(names)}")
    for step in incident["steps"]:
        print_line(f"  {_describe_step(step)}")
    if incident["next_step"]:
        print_line(f"  next: {incident['next_step']}")
        print_line(f"    {incident['command']}")
