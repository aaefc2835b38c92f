"""The partition wall: requests of different partitions never share a cached prefix upstream."""

import secrets
from functools import lru_cache
from hashlib import sha256
from typing import NamedTuple

from cachewall.config.policy import Policy
from cachewall.walls.keyring import Keyring
from cachewall_wire.errors import invalid

_MAX_NAME_CHARACTERS = 256


class Partition(NamedTuple):
    tenant: str
    name: tuple[str, ...]

    @classmethod
    def widest(cls, policy: Policy) -> "Partition":
        """The tenant's or its group's, to which all of its canaries are kin."""
        return cls(policy.tenant, ("group", policy.cache.group) if policy.cache.group else ("tenant", policy.tenant))

    @classmethod
    def single_use(cls, tenant: str) -> "Partition":
        """One that has nothing cached, and that no later request can reach."""
        return cls(tenant, ("request", tenant, secrets.token_hex(16)))

    @property
    def is_probe(self) -> bool:
        return self.name[0] == "probe"

    def hint(self, keyring: Keyring, upstream: str, value: str) -> str:
        """A tenant's routing hint or user name, made so that it can equal no other partition's."""
        return keyring.derive("hint/1", upstream, value, *self.name).hex()

    def salt(self, keyring: Keyring, upstream: str) -> str:
        return _derived(keyring, "salt/1", upstream, *self.name)

    def owner(self, keyring: Keyring, upstream: str) -> str:
        """One tag for all of a tenant's partitions, since a tenant can mint as many as it likes."""
        return _derived(keyring, "owner/1", upstream, self.tenant)


@lru_cache(maxsize=16384)
def _derived(keyring: Keyring, purpose: str, *parts: str) -> str:
    return keyring.derive(purpose, *parts).hex()


def partition_of(policy: Policy, subject: tuple[str, str] | None, user: str | None) -> Partition:
    tenant, cache = policy.tenant, policy.cache
    if cache.scope == "tenant":
        return Partition(tenant, ("tenant", tenant))
    if cache.scope == "user":
        if subject:
            return Partition(tenant, ("subject", tenant, *subject))
        if not user:
            raise invalid("This tenant's cache is kept per user, so each request must name its user.", "user")
        if len(user) > _MAX_NAME_CHARACTERS:  # Partitions are remembered, so their names stay short.
            return Partition(tenant, ("long user", tenant, sha256(user.encode()).hexdigest()))
        return Partition(tenant, ("user", tenant, user))
    if cache.scope == "group" and cache.group:
        return Partition(tenant, ("group", cache.group))
    return Partition.single_use(tenant)
