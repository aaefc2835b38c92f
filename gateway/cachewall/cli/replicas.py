"""The commands that name a replica: `cachewall served`, `quarantine` and `release`."""

import asyncio
import sys
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import uvloop

from cachewall.cli.moved_backend import moved_settings, with_moved_backend
from cachewall.cli.output import Format, print_line, print_rows
from cachewall.cli.session import idle_gateway, operator_name, with_probe_results
from cachewall.cli.tenants import visiting_tenants
from cachewall.cli.usage import read_requests
from cachewall.config.load import Config, load_settings, load_valid_part
from cachewall.config.policy import Policy
from cachewall.config.problems import ConfigError, UsageError, suggest
from cachewall.config.settings import Settings
from cachewall.probes.handling import RefusedError, lift_caps, quarantine, release
from cachewall.probes.prober import Prober
from cachewall.proxy.gateway import Gateway
from cachewall.reports.rows import printable
from cachewall.reports.times import Window, iso
from cachewall.state.probe_results import ProbeResults
from cachewall.state.store import StoreError
from cachewall.telemetry.logs import configure_logging
from cachewall.upstreams.replicas import replica_name, short_url


def list_served(path: Path, replica: str, window: Window, output: Format) -> None:
    """Print the tenants that a replica served. A request counts if any attempt of it reached the replica."""
    settings = moved_settings(path, load_settings(path))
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
    settings = moved_settings(path, load_settings(path))
    configured = _configured_replicas(path, settings) if replica else []

    def quarantine_and_list(probe_results: ProbeResults) -> list[list[object]]:
        if replica:
            for name in _resolve_names(settings, configured, replica, probe_results.quarantines):
                quarantine(probe_results, name, operator_name(), reason)
        return [[name, iso(entry.at), entry.reason] for name, entry in sorted(probe_results.quarantines.items())]

    configure_logging("critical")
    print_rows("quarantines", ["replica", "since", "reason"], with_probe_results(settings, quarantine_and_list), output)


def run_release(path: Path, replica: str, *, lift_cap: bool, force: bool) -> int:
    """End a replica's quarantine after a clean probe, and return the exit status.

    With `lift_cap`, also forget the caps that boundary probes have set on it.
    """
    config = with_moved_backend(load_valid_part(path))
    configured = _configured_replicas(path, config.settings)

    async def release_all() -> int:
        async with idle_gateway(config) as gateway:
            results = gateway.probe_results
            capped = [key.partition("\t")[0] for key, boundary in results.boundaries.items() if boundary.cap_tokens]
            names = _resolve_names(config.settings, configured, replica, [*results.quarantines, *capped])
            if names.isdisjoint([*results.quarantines, *capped]):
                print_line(f"{replica} was not in quarantine.")
            statuses = [await _release(gateway, name, lift_cap=lift_cap, force=force) for name in sorted(names)]
            return max(statuses)

    configure_logging("critical")
    return uvloop.run(release_all())


async def _release(gateway: Gateway, name: str, *, lift_cap: bool, force: bool) -> int:
    probe_results = gateway.probe_results
    if name in probe_results.quarantines:
        if not force:
            print(printable(f"Probing {name} ..."), file=sys.stderr, flush=True)
            await gateway.replica_pool.discover(gateway.snapshot.all_routes)
        try:
            await release(Prober(gateway), name, operator_name(), force=force)
        except RefusedError as error:
            print_line(error.message.replace("by force", "with --force"))
            return 1
        print_line(f"Released {name}.")
    caps = probe_results.caps_on(name)
    if caps and lift_cap:
        lift_caps(probe_results, name, operator_name())
    for tokens in caps.values():
        print_line(
            f"The cap of {tokens} tokens on {name} " + ("is lifted." if lift_cap else "stays; --lift-cap lifts it.")
        )
    return 0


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
