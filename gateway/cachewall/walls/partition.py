"""The partition wall: requests of different partitions never share a cached prefix upstream."""

import secrets
from functools import lru_cache
from hashlib import sha256
from typing import NamedTuple

from cachewall.config.policy import Policy
from cachewall.walls.keyring import Keyring
from cachewall_wire.errors import invalid

_MAX_USER_CHARACTERS = 256
_ALL_PROBES = "all probes"  # No tenant's name has a space.


class Partition(NamedTuple):
    """A set of requests that may share cached prefixes: those of a tenant, a group, a user, or a single request."""

    tenant: str  # its identity
    name: tuple[str, ...]  # the scope, such as "tenant" or "user", and then what identifies it in that scope

    @classmethod
    def widest(cls, policy: Policy) -> "Partition":
        """Return the partition of a tenant's group, or else of the tenant. Its canaries all start alike."""
        if policy.cache.group:
            return cls(policy.identity, ("group", policy.cache.group))
        return cls(policy.identity, ("tenant", policy.identity))

    @classmethod
    def single_use(cls, tenant: str) -> "Partition":
        """Return a partition that has nothing cached, and that no later request can reach."""
        return cls(tenant, ("request", tenant, secrets.token_hex(16)))

    @property
    def is_probe(self) -> bool:
        """Whether the partition belongs to one of the gateway's own probes."""
        return self.name[0] == "probe"

    @property
    def is_single_use(self) -> bool:
        """Whether the partition is that of one request."""
        return self.name[0] == "request"

    def hint(self, keyring: Keyring, upstream: str, value: str) -> str:
        """Derive what replaces a tenant's routing hint or user name. It can equal no other partition's."""
        return keyring.derive("hint/1", upstream, value, *self.name).hex()

    def salt(self, keyring: Keyring, upstream: str) -> str:
        """Derive the value that partitions an upstream's cache."""
        return _derive_hex(keyring, "salt/1", upstream, *self.name)

    def owner(self, keyring: Keyring, upstream: str) -> str:
        """Derive one tag for all of a tenant's partitions, since a tenant can create as many as it likes.

        All probes share one tag too. The backend evicts from whoever has the most cached, so with a tag each, their
        stale prompts would fill its pool and leave no room for a tenant's.
        """
        holder = _ALL_PROBES if self.is_probe else self.tenant
        return _derive_hex(keyring, "owner/1", upstream, holder)


def partition_of(policy: Policy, subject: tuple[str, str] | None, user: str | None) -> Partition:
    """Return the partition of a request, by its policy's cache scope.

    `subject` is the issuer and subject of the caller's token, if it has one. `user` is the user that the request names.
    """
    cache = policy.cache
    if cache.scope == "tenant":
        return Partition(policy.identity, ("tenant", policy.identity))
    if cache.scope == "user":
        return _user_partition(policy.identity, subject, user)
    if cache.scope == "group" and cache.group:
        return Partition(policy.identity, ("group", cache.group))
    return Partition.single_use(policy.identity)


def _user_partition(tenant: str, subject: tuple[str, str] | None, user: str | None) -> Partition:
    if subject:
        return Partition(tenant, ("subject", tenant, *subject))
    if not user:
        raise invalid("This tenant's cache is kept per user, so each request must name its user.", "user")
    if len(user) > _MAX_USER_CHARACTERS:  # Partitions are remembered, so their names stay short.
        return Partition(tenant, ("long user", tenant, sha256(user.encode()).hexdigest()))
    return Partition(tenant, ("user", tenant, user))


@lru_cache(maxsize=16384)
def _derive_hex(keyring: Keyring, purpose: str, *parts: str) -> str:
    return keyring.derive(purpose, *parts).hex()
