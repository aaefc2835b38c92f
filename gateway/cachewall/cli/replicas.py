"""The commands that name a replica: `cachewall served`, `quarantine` and `release`."""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

import uvloop

from cachewall.cli.moved_backend import moved_settings
from cachewall.cli.output import Format, print_line, print_note, print_rows
from cachewall.cli.session import idle_gateway, operator_name
from cachewall.cli.tenants import read_tenants
from cachewall.cli.usage import kept_requests
from cachewall.config.load import load_settings, load_valid_part
from cachewall.config.policy import Policy
from cachewall.config.problems import ConfigError, UsageError, suggest
from cachewall.config.settings import Settings
from cachewall.probes.handling import RefusedError, lift_caps, quarantine, release
from cachewall.probes.prober import Prober
from cachewall.proxy.gateway import Gateway
from cachewall.reports.times import Window, iso
from cachewall.state.records import RequestRecord
from cachewall.state.state import State, connected_store
from cachewall.state.store import Store, StoreError
from cachewall.telemetry.logs import configure_logging
from cachewall.upstreams.replicas import replica_name, short_url


class _ConfiguredReplica(NamedTuple):
    name: str
    url: str


def list_served(path: Path, replica: str, window: Window, output: Format) -> None:
    """Print the tenants that a replica served. A request counts if any attempt of it reached the replica."""
    settings = moved_settings(path, load_settings(path))

    async def read_served() -> list[RequestRecord]:
        async with connected_store(settings) as store:
            records = await kept_requests(store, settings, window)
            policies = await _readable_policies(path, store)
        recorded_names = {name for record in records for name in record.replicas}
        names = _resolve_names(settings, policies, replica, recorded_names)
        return [record for record in records if not names.isdisjoint(record.replicas)]

    by_tenant = defaultdict(list)
    for record in asyncio.run(read_served()):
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

    async def quarantine_and_list() -> list[list[object]]:
        state = State(settings)
        quarantines = state.probe_results.quarantines
        async with state.visiting():
            if replica:
                policies = await _readable_policies(path, state.store)
                for name in _resolve_names(settings, policies, replica, quarantines):
                    quarantine(state.probe_results, name, operator_name(), reason)
            return [[name, iso(entry.at), entry.reason] for name, entry in sorted(quarantines.items())]

    configure_logging("critical")
    print_rows("quarantines", ["replica", "since", "reason"], asyncio.run(quarantine_and_list()), output)


def run_release(path: Path, replica: str, *, lift_cap: bool, force: bool) -> int:
    """End a replica's quarantine after a clean probe, and return the exit status.

    With `lift_cap`, also forget the caps that boundary probes have set on it.
    """
    config = load_valid_part(path)

    async def release_all() -> int:
        async with idle_gateway(config) as gateway:
            results = gateway.probe_results
            capped = [key.partition("\t")[0] for key, boundary in results.boundaries.items() if boundary.cap_tokens]
            restricted = [*results.quarantines, *capped]
            snapshot = gateway.snapshot
            names = _resolve_names(snapshot.settings, snapshot.config.policies.values(), replica, restricted)
            if names.isdisjoint(restricted):
                print_line(f"{replica} was not in quarantine.")
            statuses = [await _release(gateway, name, lift_cap=lift_cap, force=force) for name in sorted(names)]
            return max(statuses)

    configure_logging("critical")
    return uvloop.run(release_all())


async def _release(gateway: Gateway, name: str, *, lift_cap: bool, force: bool) -> int:
    probe_results = gateway.probe_results
    if name in probe_results.quarantines:
        if not force:
            print_note(f"Probing {name} ...")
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
    outcome = "is lifted." if lift_cap else "stays; --lift-cap lifts it."
    for tokens in caps.values():
        print_line(f"The cap of {tokens} tokens on {name} {outcome}")
    return 0


def _resolve_names(
    settings: Settings, policies: Iterable[Policy], given: str, stored_names: Collection[str]
) -> set[str]:
    """Return the full names of the replicas that the operator means.

    `given` is a replica's name with or without its upstream, or its URL; or an upstream, for all of its replicas.
    """
    configured = _configured_replicas(settings, policies)
    all_names = {replica.name for replica in configured} | set(stored_names)
    wanted = given
    if "://" in given:
        wanted = short_url(given)
    matches = {name for name in all_names if wanted == name or wanted in name.split("/", 1)}
    matches |= {replica.name for replica in configured if short_url(replica.url) == wanted}
    if matches:
        return matches

    upstream_name, _, address = given.partition("/")
    upstream = settings.upstreams.get(upstream_name)
    if address and upstream and upstream.discover == "dns":
        return {given}  # Only a running gateway knows those.
    raise UsageError(f"there is no replica {given!r}; {suggest(given, sorted(all_names))}")


def _configured_replicas(settings: Settings, policies: Iterable[Policy]) -> list[_ConfiguredReplica]:
    """List the replicas in the settings, and the tenants' own."""
    pools = [(name, upstream.urls) for name, upstream in settings.upstreams.items()]
    for policy in policies:
        pools += [(name, credential.urls) for name, credential in policy.credentials.items()]
    replicas = []
    for upstream_name, urls in pools:
        replicas += [_ConfiguredReplica(replica_name(upstream_name, replica), replica.url) for replica in urls]
    return replicas


async def _readable_policies(path: Path, store: Store) -> list[Policy]:
    """Return all tenants' policies, or none if they cannot be read. The other replicas can then still be named."""
    try:
        tenants = await read_tenants(store, load_valid_part(path))
    except (ConfigError, StoreError):
        return []
    return list(tenants.config.policies.values())
