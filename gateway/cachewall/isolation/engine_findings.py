"""The faults that show in what an engine says of itself, without any probe."""

from collections.abc import Iterator
from typing import NamedTuple

from cachewall.state.probe_results import Capacity
from cachewall.upstreams.capacity import has_handoff_faults, min_positive
from cachewall.upstreams.routes import Route


class Finding(NamedTuple):
    """A fault and its fix, in words for the operator. The field names appear in the JSON of `cachewall probe`."""

    kind: str
    detail: str
    fix: str


def findings_of(route: Route, capacity: Capacity) -> Iterator[Finding]:
    """Yield each fault that the readings of one replica and its workers show."""
    readings = list(capacity.readings.values())
    advertised_tokens = max((reading.advertised_tokens or 0 for reading in readings), default=0)
    pool_tokens = min_positive(reading.pool_tokens for reading in readings)
    if pool_tokens and pool_tokens < advertised_tokens:
        detail = f"it advertises {advertised_tokens} tokens and holds {pool_tokens}; the door admits only what it holds"
        yield Finding("short_pool", detail, "lower the engine's context length, or give it more memory")

    if any(reading.truncates for reading in readings):
        yield Finding("silent_truncation", "it shortens a long prompt and answers 200", "drop --allow-auto-truncate")

    if route.upstream.kind == "sglang":
        faulty_versions = [reading.version for reading in readings if has_handoff_faults(reading)]
        if faulty_versions:
            version = faulty_versions[0]
            detail = f"SGLang {version} can give one request's KV pages to another when prefill and decode are split"
            yield Finding("known_fault", detail, "upgrade every worker to 0.5.23 or later")

    if hides_workers(capacity) and not route.context_tokens:
        detail = "it is a router, and none of its workers can be read, so the door does not know what they hold"
        fix = "list their HTTP addresses in the replica's `workers`, or set the model's `context_tokens`"
        yield Finding("unread_workers", detail, fix)


def hides_workers(capacity: Capacity) -> bool:
    """Return whether the replica is a router of which no worker has been read."""
    return capacity.router and not any(url in capacity.readings for url in capacity.workers)
