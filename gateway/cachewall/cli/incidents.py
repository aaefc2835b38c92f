"""`cachewall incidents`, `served`, `quarantine` and `release`."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from cachewall.cli.output import Format, UsageError, print_rows, printable
from cachewall.cli.times import Window, iso
from cachewall.cli.usage import read_requests
from cachewall.config.load import load_config, load_settings
from cachewall.config.problems import ConfigError, suggest
from cachewall.config.settings import Settings
from cachewall.state.facts import Facts, Quarantine
from cachewall.state.incidents import Incident
from cachewall.state.state import State
from cachewall.upstreams.fleet import name_of, short_url

Result = TypeVar("Result")


def list_incidents(path: Path, window: Window, output: Format) -> None:
    found = _with_facts(load_settings(path), lambda facts: facts.incidents.newest_first())
    incidents = [one for one in found if one.last_time >= window.since and one.time <= window.until]
    if output != "table":
        rows = [
            msgspec.structs.asdict(one) | {"time": iso(one.time), "last_time": iso(one.last_time)} for one in incidents
        ]
        print_rows("incidents", Incident.__struct_fields__, [list(row.values()) for row in rows], output)
        return
    for one in incidents:
        print(printable(f"{iso(one.time)}  {one.kind}  {one.replica}  {one.model}  (id {one.id}, count {one.count})"))
        lists = {"received by": one.receivers, "text of": one.owners, "requests": one.request_ids[:5]}
        for line in (
            one.detail,
            *(f"{name}: {', '.join(items)}" for name, items in lists.items() if items),
            f"next: {one.fix}. Then: {one.command}",
        ):
            print(printable(f"  {line}"))
    if not incidents:
        print("No incidents recorded.")


def list_served(path: Path, given: str, window: Window, output: Format) -> None:
    """A request counts if any attempt of it reached the replica."""
    settings = load_settings(path)
    records = asyncio.run(read_requests(settings, window))
    names = _resolve(path, settings, given, {replica for record in records for replica in record.replicas})
    by_tenant = defaultdict(list)
    for record in records:
        if names.intersection(record.replicas):
            by_tenant[record.tenant].append(record)
    rows = [
        [
            tenant,
            len(own),
            iso(min(one.started for one in own)),
            iso(own[-1].ended),
            *([[one.id for one in own]] * (output != "table")),
        ]
        for tenant, own in sorted(by_tenant.items())
    ]
    print_rows("tenants", ["tenant", "requests", "first", "last", *["request_ids"] * (output != "table")], rows, output)


def quarantine(path: Path, given: str | None, reason: str, output: Format) -> None:
    settings = load_settings(path)

    def change(facts: Facts) -> list[list[object]]:
        for name in _resolve(path, settings, given, facts.quarantines) if given else ():
            facts.quarantines.put(name, Quarantine(reason, time.time()))
            facts.incidents.record("quarantine", name, "", reason, "mend the replica", subject=str(time.time()))
        return [[name, iso(one.at), one.reason] for name, one in sorted(facts.quarantines.items())]

    print_rows("quarantines", ["replica", "since", "reason"], _with_facts(settings, change), output)


def release(path: Path, given: str, *, lift_cap: bool) -> None:
    settings = load_settings(path)

    def change(facts: Facts) -> list[str]:
        caps = {key: one.cap_tokens for key, one in facts.boundaries.items() if one.cap_tokens}
        capped = {key: key.partition("\t")[0] for key in caps}
        names, done = _resolve(path, settings, given, [*facts.quarantines, *capped.values()]), []
        for name in sorted(names & facts.quarantines.keys()):
            facts.quarantines.delete(name)
            done.append(f"Released {name}.")
        for key in [key for key, name in capped.items() if name in names]:
            if lift_cap:
                facts.boundaries.delete(key)
            state = "is lifted" if lift_cap else "stays; --lift-cap lifts it"
            done.append(f"The cap of {caps[key]} tokens on {capped[key]} {state}.")
        return done

    for line in _with_facts(settings, change) or [f"{given} was not in quarantine."]:
        print(printable(line))


def _with_facts(settings: Settings, work: Callable[[Facts], Result]) -> Result:
    async def visit() -> Result:
        state = State(settings)
        async with state.visiting():
            return work(state.facts)

    return asyncio.run(visit())


def _resolve(path: Path, settings: Settings, given: str, seen: Collection[str]) -> set[str]:
    """A replica's name with or without its upstream, or its URL; or an upstream, for all of its listed replicas."""
    listed = [(upstream, entry) for upstream, its in settings.upstreams.items() for entry in its.urls]
    policies = []
    with suppress(ConfigError):  # A broken policy must not keep the operator from acting.
        policies = list(load_config(path).policies.values())
    listed += [
        (upstream, entry) for policy in policies for upstream, own in policy.credentials.items() for entry in own.urls
    ]
    names = {name_of(upstream, entry) for upstream, entry in listed} | set(seen)
    short = short_url(given) if "://" in given else given
    found = {name for name in names if short in (name, *name.split("/", 1))}
    found |= {name_of(upstream, entry) for upstream, entry in listed if short_url(entry.url) == short}
    upstream, _, address = given.partition("/")
    if not found and address and upstream in settings.upstreams and settings.upstreams[upstream].discover == "dns":
        return {given}  # Only a running gateway knows those.
    if not found:
        raise UsageError(f"there is no replica {given!r}; {suggest(given, sorted(names))}")
    return found
