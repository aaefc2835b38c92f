"""Which tenants really share an account, whatever the upstreams are called; and closing the walls that this opens.

Such a configuration was once accepted, so it is corrected with a warning rather than refused.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple
from urllib.parse import urlsplit

from cachewall.config.policy import Policy, ReplicaConfig
from cachewall.config.settings import Settings, Upstream
from cachewall.config.values import Secret
from cachewall.upstreams.kinds import KINDS

_LOOPBACK = ("localhost", "::1")


class _Account(NamedTuple):
    server: str
    key: Secret | None  # None for an engine, which has one cache whatever key its callers have


def with_walls_closed(settings: Settings, policies: Mapping[str, Policy]) -> tuple[dict[str, Policy], list[str]]:
    """The policies as they take effect, and a warning for each that differs from its file."""
    closed, warnings = dict(policies), []
    if any(credential.dedicated for policy in policies.values() for credential in policy.credentials.values()):
        for tenant, upstream, other in _false_dedications(settings, policies):
            credentials = dict(closed[tenant].credentials)
            credentials[upstream] = replace(credentials[upstream], dedicated=False)
            closed[tenant] = replace(closed[tenant], credentials=credentials)
            warnings.append(
                f"UNSAFE: {tenant} has `dedicated: true` on {upstream}, but {other} has the same account. "
                "It counts as shared; give the tenant a key or a server of its own"
            )
    if {"off", "always"} <= {policy.timing for policy in policies.values()}:
        for tenant, neighbour in _untrusted_stopwatches(settings, closed):
            closed[tenant] = replace(closed[tenant], timing="auto")
            warnings.append(
                f"UNSAFE: {tenant} has `timing: off`, but shares an account with {neighbour}, which has "
                "`timing: always`. It is treated as `timing: auto`"
            )
    return closed, warnings


def shared_upstreams(policy: Policy, settings: Settings) -> set[str]:
    """A key of its own does not take a tenant out of a shared cache; only a dedicated account does."""
    return _upstreams_of(policy, settings) - {name for name, own in policy.credentials.items() if own.dedicated}


def _false_dedications(settings: Settings, policies: Mapping[str, Policy]) -> list[tuple[str, str, str]]:
    """Each as the tenant, its upstream, and who else has the account."""
    users: dict[_Account, dict[str, None]] = defaultdict(dict)
    for tenant, policy in policies.items():
        for name in _upstreams_of(policy, settings):
            for account in _accounts(settings, policy, name):
                users[account][tenant] = None
    operators = {
        _Account(server, upstream.api_key): f"the upstream {name}"
        for name, upstream in settings.upstreams.items()
        for server in _servers(upstream, upstream.urls)
    }
    found = []
    for tenant, policy in policies.items():
        for name in [name for name, own in policy.credentials.items() if own.dedicated]:
            accounts = _accounts(settings, policy, name)
            with_key = [account._replace(key=policy.credentials[name].api_key) for account in accounts]
            others = [operators[account] for account in with_key if account in operators]
            others += [other for account in accounts for other in list(users[account])[:2] if other != tenant]
            if others:
                found.append((tenant, name, others[0]))
    return found


def _untrusted_stopwatches(settings: Settings, policies: Mapping[str, Policy]) -> list[tuple[str, str]]:
    """Each tenant with `timing: off` that shares a cache with one that has `always`, and that neighbour."""

    def caches(policy: Policy) -> Iterator[object]:
        for name in sorted(shared_upstreams(policy, settings)):
            yield name
            yield from _accounts(settings, policy, name)

    wary = {cache: one.tenant for one in policies.values() if one.timing == "always" for cache in caches(one)}
    found = []
    for tenant, policy in policies.items():
        if policy.timing == "off" and (neighbours := [wary[cache] for cache in caches(policy) if cache in wary]):
            found.append((tenant, neighbours[0]))
    return found


def _upstreams_of(policy: Policy, settings: Settings) -> set[str]:
    return {model.upstream for name, model in settings.models.items() if policy.allows(name)}


def _accounts(settings: Settings, policy: Policy, name: str) -> list[_Account]:
    upstream, own = settings.upstreams[name], policy.credentials.get(name)
    key = own.api_key if own else upstream.api_key
    servers = _servers(upstream, own.urls if own and own.urls else upstream.urls)
    return [_Account(server, None if KINDS[upstream.kind].self_hosted else key) for server in servers]


def _servers(upstream: Upstream, replicas: tuple[ReplicaConfig, ...]) -> list[str]:
    """Each in one spelling. A provider has several base URLs for one account, so there the path does not count."""
    servers = []
    for url in [url for replica in replicas for url in (replica.url, *replica.workers)]:
        parts = urlsplit(url)
        host = (parts.hostname or "").rstrip(".")
        port = parts.port or (443 if parts.scheme == "https" else 80)
        path = parts.path.rstrip("/").removesuffix("/v1") if KINDS[upstream.kind].self_hosted else ""
        servers.append(f"{'127.0.0.1' if host in _LOOPBACK else host}:{port}{path}")
    return servers
