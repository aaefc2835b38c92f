"""Finds tenants that really share an account, whatever the upstreams are called, and corrects unsafe policies.

Such a configuration is corrected with a warning rather than refused, so that an upgrade stops no running gateway.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import urlsplit

from cachewall.config.policy import Policy, ReplicaConfig
from cachewall.config.settings import Settings, Upstream
from cachewall.config.values import Secret, port_of
from cachewall.providers.kinds import KINDS

_LOOPBACK_ALIASES = ("localhost", "::1")


class _Account(NamedTuple):
    """A server and a key, which together have one prompt cache."""

    server: str
    key: Secret | None  # None for an engine, which has one cache whatever key its callers have


class _FalseDedication(NamedTuple):
    """A credential that has `dedicated: true` although someone else uses its account."""

    tenant: str
    upstream: str
    other_user: str


class CorrectedPolicies(NamedTuple):
    """The policies as they take effect, and a warning for each difference from their files."""

    policies: dict[str, Policy]
    warnings: list[str]


def correct_unsafe_policies(settings: Settings, policies: Mapping[str, Policy]) -> CorrectedPolicies:
    """Close the walls that `dedicated: true` or `timing: off` would open on an account that is really shared."""
    corrected = dict(policies)
    warnings = []
    for tenant, upstream, other_user in _find_false_dedications(settings, policies):
        credentials = dict(corrected[tenant].credentials)
        credentials[upstream] = replace(credentials[upstream], dedicated=False)
        corrected[tenant] = replace(corrected[tenant], credentials=credentials)
        warnings.append(
            f"UNSAFE: {tenant} has `dedicated: true` on {upstream}, but {other_user} has the same account. "
            "It counts as shared; give the tenant a key or a server of its own"
        )
    for tenant, neighbour in find_timing_conflicts(settings, corrected).items():
        corrected[tenant] = replace(corrected[tenant], timing="auto")
        warnings.append(
            f"UNSAFE: {tenant} has `timing: off`, but shares an account with {neighbour}, which has "
            "`timing: always`. It is treated as `timing: auto`"
        )
    return CorrectedPolicies(corrected, warnings)


def shared_upstreams(policy: Policy, settings: Settings) -> set[str]:
    """Return the upstreams on which a tenant may share a cache with others.

    A key of its own does not take a tenant out of a shared cache; only a dedicated account does.
    """
    return _allowed_upstreams(policy, settings) - set(_dedicated_upstreams(policy))


def _find_false_dedications(settings: Settings, policies: Mapping[str, Policy]) -> Iterator[_FalseDedication]:
    if not any(_dedicated_upstreams(policy) for policy in policies.values() if policy.credentials):
        return
    upstream_by_account = _operator_accounts(settings)
    tenants_by_account = _tenant_accounts(settings, policies)

    def find_other_user(tenant: str, upstream_name: str) -> str | None:
        policy = policies[tenant]
        accounts = _accounts_of(settings, policy, upstream_name)
        for account in accounts:
            with_own_key = _Account(account.server, policy.credentials[upstream_name].api_key)
            if with_own_key in upstream_by_account:
                return f"the upstream {upstream_by_account[with_own_key]}"
        for account in accounts:
            for other_tenant in tenants_by_account.get(account, ()):
                if other_tenant != tenant:
                    return other_tenant
        return None

    for tenant, policy in policies.items():
        for upstream_name in _dedicated_upstreams(policy):
            other_user = find_other_user(tenant, upstream_name)
            if other_user is not None:
                yield _FalseDedication(tenant, upstream_name, other_user)


def _operator_accounts(settings: Settings) -> dict[_Account, str]:
    """Map each server and key in cachewall.yaml to its upstream's name. Here an engine's key counts too."""
    upstream_by_account = {}
    for name, upstream in settings.upstreams.items():
        for server in _servers_of(upstream, upstream.urls):
            upstream_by_account[_Account(server, upstream.api_key)] = name
    return upstream_by_account


def _tenant_accounts(settings: Settings, policies: Mapping[str, Policy]) -> dict[_Account, list[str]]:
    """Map each account to the tenants whose requests can reach it."""
    operator_accounts = {name: _accounts_of(settings, None, name) for name in settings.upstreams}
    upstreams_by_models: dict[tuple[str, ...] | None, set[str]] = {}  # Many tenants have the same list.
    tenants_by_account = defaultdict(list)
    for tenant, policy in policies.items():
        if policy.models not in upstreams_by_models:
            upstreams_by_models[policy.models] = _allowed_upstreams(policy, settings)
        for upstream_name in upstreams_by_models[policy.models]:
            accounts = operator_accounts[upstream_name]
            if upstream_name in policy.credentials:
                accounts = _accounts_of(settings, policy, upstream_name)
            for account in accounts:
                tenants_by_account[account].append(tenant)
    return tenants_by_account


def find_timing_conflicts(settings: Settings, policies: Mapping[str, Policy]) -> dict[str, str]:
    """Map each tenant with `timing: off` that shares a cache with one that has `timing: always` to that neighbour."""
    never_held = [policy for policy in policies.values() if policy.timing == "off"]
    always_held = [policy for policy in policies.values() if policy.timing == "always"]
    if not never_held or not always_held:
        return {}

    held_tenant_by_cache = {}
    for policy in always_held:
        for cache in _shared_caches(settings, policy):
            held_tenant_by_cache[cache] = policy.tenant

    conflicts = {}
    for policy in never_held:
        for cache in _shared_caches(settings, policy):
            if cache in held_tenant_by_cache:
                conflicts[policy.tenant] = held_tenant_by_cache[cache]
                break
    return conflicts


def _shared_caches(settings: Settings, policy: Policy) -> Iterator[str | _Account]:
    """Yield each cache that a tenant may share, both as an upstream's name and as the accounts behind it."""
    for upstream_name in sorted(shared_upstreams(policy, settings)):
        yield upstream_name
        yield from _accounts_of(settings, policy, upstream_name)


def _allowed_upstreams(policy: Policy, settings: Settings) -> set[str]:
    return {model.upstream for name, model in settings.models.items() if policy.allows(name)}


def _dedicated_upstreams(policy: Policy) -> list[str]:
    return [name for name, credential in policy.credentials.items() if credential.dedicated]


def _accounts_of(settings: Settings, policy: Policy | None, upstream_name: str) -> list[_Account]:
    """List the accounts that a tenant's requests to an upstream go to or, with no policy, the operator's."""
    upstream = settings.upstreams[upstream_name]
    key = upstream.api_key
    replicas = upstream.urls
    if policy is not None and upstream_name in policy.credentials:
        credential = policy.credentials[upstream_name]
        key = credential.api_key
        if credential.urls:
            replicas = credential.urls
    if KINDS[upstream.kind].self_hosted:
        key = None
    return [_Account(server, key) for server in _servers_of(upstream, replicas)]


def _servers_of(upstream: Upstream, replicas: Iterable[ReplicaConfig]) -> Iterator[str]:
    """Yield the replicas and the workers behind them, each in its canonical spelling."""
    self_hosted = KINDS[upstream.kind].self_hosted
    for replica in replicas:
        for url in (replica.url, *replica.workers):
            yield _canonical_server(url, self_hosted=self_hosted)


@lru_cache(maxsize=16384)
def _canonical_server(url: str, *, self_hosted: bool) -> str:
    parts = urlsplit(url)
    host = parts.hostname or ""
    host = host.rstrip(".")
    if host in _LOOPBACK_ALIASES:
        host = "127.0.0.1"
    server = f"{host}:{port_of(parts)}"
    if self_hosted:  # A provider has several base URLs for one account, so there the path does not count.
        server += parts.path.rstrip("/").removesuffix("/v1")
    return server
