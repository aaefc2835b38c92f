"""The commands that name a replica: `cachewall served`, `quarantine` and `release`."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from cachewall.cli.output import Format, print_line, print_rows
from cachewall.cli.tenants import visiting_tenants
from cachewall.cli.usage import read_requests
from cachewall.config.load import Config, load_settings, load_valid_part
from cachewall.config.policy import Policy
from cachewall.config.problems import ConfigError, UsageError, suggest
from cachewall.config.settings import Settings
from cachewall.reports.times import Window, iso
from cachewall.state.probe_results import ProbeResults, Quarantine
from cachewall.state.state import State
from cachewall.state.store import StoreError
from cachewall.upstreams.replicas import replica_name, short_url

Result = TypeVar("Result")


def list_served(path: Path, replica: str, window: Window, output: Format) -> None:
    """Print the tenants that a replica served. A request counts if any attempt of it reached the replica."""
    settings = load_settings(path)
    records = asyncio.run(read_requests(settings, window))
    configured = _configured_replicas(path, settings)
    recorded_names: set[str] = set()
    for record in records:
        recorded_names.update(record.replicas)
    names = _resolve_names(settings, configured, replica, recorded_names)

    by_tenant = defaultdict(list)
    for record in records:
        if not names.isdisjoint(record.replicas):
            by_tenant[record.tenant].append(record)
    columns = ["tenant", "requests", "first", "last"]
    if output != "table":
        columns.append("request_ids")
    rows = []
    for tenant, requests in sorted(by_tenant.items()):
        first_started = min(record.started for record in requests)
        row: list[object] = [tenant, len(requests), iso(first_started), iso(requests[-1].ended)]
        if output != "table":
            row.append([record.id for record in requests])
        rows.append(row)
    print_rows("tenants", columns, rows, output)


def run_quarantine(path: Path, replica: str | None, reason: str, output: Format) -> None:
    """Put a replica in quarantine, if one is named, and print all that are."""
    settings = load_settings(path)
    configured = _configured_replicas(path, settings) if replica else []

    def quarantine(probe_results: ProbeResults) -> list[list[object]]:
        quarantines = probe_results.quarantines
        if replica:
            for name in _resolve_names(settings, configured, replica, quarantines):
                now = time.time()
                quarantines.put(name, Quarantine(reason, now))
                probe_results.incidents.record("quarantine", name, "", reason, "mend the replica", subject=str(now))
        return [[name, iso(entry.at), entry.reason] for name, entry in sorted(quarantines.items())]

    print_rows("quarantines", ["replica", "since", "reason"], _with_probe_results(settings, quarantine), output)


def run_release(path: Path, replica: str, *, lift_cap: bool) -> None:
    """End a replica's quarantine. With `lift_cap`, also forget the caps that boundary probes have set on it."""
    settings = load_settings(path)
    configured = _configured_replicas(path, settings)

    def release(probe_results: ProbeResults) -> list[str]:
        caps = {key: boundary.cap_tokens for key, boundary in probe_results.boundaries.items() if boundary.cap_tokens}
        capped_replicas = {key: key.partition("\t")[0] for key in caps}
        names = _resolve_names(settings, configured, replica, [*probe_results.quarantines, *capped_replicas.values()])
        messages = []
        for name in sorted(names):
            if name in probe_results.quarantines:
                probe_results.quarantines.delete(name)
                messages.append(f"Released {name}.")
        for key, name in capped_replicas.items():
            if name not in names:
                continue
            if lift_cap:
                probe_results.boundaries.delete(key)
                messages.append(f"The cap of {caps[key]} tokens on {name} is lifted.")
            else:
                messages.append(f"The cap of {caps[key]} tokens on {name} stays; --lift-cap lifts it.")
        return messages

    messages = _with_probe_results(settings, release)
    for message in messages:
        print_line(message)
    if not messages:
        print_line(f"{replica} was not in quarantine.")


def _with_probe_results(settings: Settings, change: Callable[[ProbeResults], Result]) -> Result:
    """Read the store, call `change`, and write back what it has changed."""

    async def visit() -> Result:
        state = State(settings)
        async with state.visiting():
            return change(state.probe_results)

    return asyncio.run(visit())


def _resolve_names(
    settings: Settings, configured: list[tuple[str, str]], given: str, stored_names: Collection[str]
) -> set[str]:
    """Return the full names of the replicas that the operator means.

    `given` is a replica's name with or without its upstream, or its URL; or an upstream, for all of its replicas.
    """
    all_names = {name for name, _ in configured} | set(stored_names)
    wanted = given
    if "://" in given:
        wanted = short_url(given)
    matches = {name for name in all_names if wanted == name or wanted in name.split("/", 1)}
    matches |= {name for name, url in configured if short_url(url) == wanted}
    if matches:
        return matches

    upstream_name, _, address = given.partition("/")
    upstream = settings.upstreams.get(upstream_name)
    if address and upstream and upstream.discover == "dns":
        return {given}  # Only a running gateway knows those.
    raise UsageError(f"there is no replica {given!r}; {suggest(given, sorted(all_names))}")


def _configured_replicas(path: Path, settings: Settings) -> list[tuple[str, str]]:
    """Return the name and the URL of each replica in the settings, and of each of the tenants' own."""
    replicas = []
    for upstream_name, upstream in settings.upstreams.items():
        replicas += [(replica_name(upstream_name, replica), replica.url) for replica in upstream.urls]
    with suppress(ConfigError, StoreError):  # Neither must keep the operator from acting on the other replicas.
        for policy in asyncio.run(_all_policies(load_valid_part(path))):
            for upstream_name, credentials in policy.credentials.items():
                replicas += [(replica_name(upstream_name, replica), replica.url) for replica in credentials.urls]
    return replicas


async def _all_policies(config: Config) -> list[Policy]:
    async with visiting_tenants(config) as visit:
        return list(visit.config.policies.values())
