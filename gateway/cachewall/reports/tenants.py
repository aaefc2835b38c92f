"""Lists of tenants, of a tenant's keys, and of the changes to managed tenants."""

import time
from collections.abc import Mapping

from cachewall.config.load import Config
from cachewall.config.policy import DefaultPolicy, Policy
from cachewall.config.values import expiry_time
from cachewall.reports.rows import Table
from cachewall.reports.times import iso
from cachewall.state.records import tallied_days
from cachewall.state.store import Store, StoreError
from cachewall.state.tenant_records import TenantRecord, read_log
from cachewall.tenants.managed.editor import has_file, no_such_tenant


def tenant_names(config: Config) -> list[str]:
    """List the tenants that have a policy of their own, in order."""
    return sorted(name for name, policy in config.policies.items() if not isinstance(policy, DefaultPolicy))


def own_policy(config: Config, tenant: str) -> Policy:
    """Return the policy of a tenant that has one of its own. Raises `ApiError`."""
    policy = config.policies.get(tenant)
    if policy is None or isinstance(policy, DefaultPolicy):
        raise no_such_tenant(tenant)
    return policy


def source_of(policy: Policy) -> str:
    """Say where a tenant's policy is kept."""
    return "file" if has_file(policy) else "managed"


def tenants_table(config: Config, names: list[str]) -> Table:
    """Return a row for each of these tenants."""
    policies = [config.policies[name] for name in names]
    rows = [[each.tenant, source_of(each), each.enabled, each.profile, len(each.api_keys)] for each in policies]
    return Table("tenants", ["tenant", "source", "enabled", "profile", "keys"], rows)


async def keys_table(store: Store, policy: Policy, records: Mapping[str, TenantRecord]) -> Table:
    """Return a row for each of a tenant's keys. While the store is down, none has a last use."""
    now = time.time()
    try:
        tallies = await store.tallies(tallied_days(0, now), policy.tenant)
    except StoreError:
        tallies = {}
    last_uses: dict[str, float] = {}
    for tally_key, tally in tallies.items():
        if tally_key.by == "key":
            last_uses[tally_key.label] = max(tally.last_at, last_uses.get(tally_key.label, 0))

    record = records.get(policy.tenant)
    created_by_hash = {key.hash: key.created for key in record.keys} if record else {}
    rows = []
    for key in policy.api_keys:
        created = created_by_hash.get(key.hash)
        last_used = last_uses.get(key.label)
        if last_used and created and last_used < created:  # That was an earlier key of the same name.
            last_used = None
        has_expired = key.expires is not None and expiry_time(key.expires) <= now
        rows.append([key.label, iso(created), key.expires, has_expired, iso(last_used)])
    return Table("keys", ["name", "created", "expires", "expired", "last_used"], rows)


async def changes_table(store: Store, tenant: str | None, after: int = 0, most: int | None = None) -> Table:
    """Return the changes after the one numbered `after`, oldest first, of one tenant or of all. The first is 1."""
    rows: list[list[object]] = []
    async for position, change in read_log(store, after):
        if len(rows) == most:
            break
        if tenant in (None, change.tenant):
            rows.append([position + 1, iso(change.time), change.who, change.tenant, change.action, change.detail])
    return Table("changes", ["number", "time", "who", "tenant", "action", "detail"], rows)
