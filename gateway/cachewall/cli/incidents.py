"""`cachewall incidents`: listing what the gateway has found."""

import asyncio
from pathlib import Path

import msgspec

from cachewall.cli.output import Format, print_line, print_rows
from cachewall.config.load import load_settings
from cachewall.config.settings import Settings
from cachewall.reports.times import Window, iso
from cachewall.state.incidents import Incident
from cachewall.state.state import State

_MAX_REQUEST_IDS_SHOWN = 5


def list_incidents(path: Path, window: Window, output: Format) -> None:
    """Print the incidents that overlap a window of time, newest first."""
    incidents = asyncio.run(_read_incidents(load_settings(path), window))
    if output != "table":
        print_rows("incidents", Incident.__struct_fields__, [_row_of(incident) for incident in incidents], output)
    elif incidents:
        for incident in incidents:
            _print_incident(incident)
    else:
        print("No incidents recorded.")


async def _read_incidents(settings: Settings, window: Window) -> list[Incident]:
    state = State(settings)
    async with state.visiting():
        incidents = state.probe_results.incidents.newest_first()
    return [incident for incident in incidents if incident.last_time >= window.since and incident.time <= window.until]


def _row_of(incident: Incident) -> list[object]:
    values = msgspec.structs.asdict(incident)
    values["time"] = iso(incident.time)
    values["last_time"] = iso(incident.last_time)
    return list(values.values())


def _print_incident(incident: Incident) -> None:
    identity = f"(id {incident.id}, count {incident.count})"
    print_line(f"{iso(incident.time)}  {incident.kind}  {incident.replica}  {incident.model}  {identity}")
    print_line(f"  {incident.detail}")
    if incident.receivers:
        print_line(f"  received by: {', '.join(incident.receivers)}")
    if incident.owners:
        print_line(f"  text of: {', '.join(incident.owners)}")
    if incident.request_ids:
        print_line(f"  requests: {', '.join(incident.request_ids[:_MAX_REQUEST_IDS_SHOWN])}")
    print_line(f"  next: {incident.fix}. Then: {incident.command}")
