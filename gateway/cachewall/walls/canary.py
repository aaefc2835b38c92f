"""Making and verifying canaries. `canary_scanner.py` looks for them in replies.

A canary is 24 characters of lower-case Crockford base32: `zqx`, one for the key, six for the tenant (or group),
eight for the partition and six of HMAC over the rest. It is also the marker that partitions a cache.
"""

import base64
import hmac
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from cachewall.config.policy import name_in
from cachewall.walls.keyring import Keyring
from cachewall.walls.partition import Partition
from cachewall_wire.errors import ApiError

CANARY_PREFIX = "zqx"

_KEY_DIGITS = 1
_TENANT_DIGITS = 6
_PARTITION_DIGITS = 8
_MAC_DIGITS = 6
_TENANT_END = len(CANARY_PREFIX) + _KEY_DIGITS + _TENANT_DIGITS
_MAC_START = _TENANT_END + _PARTITION_DIGITS

CANARY_LENGTH = _MAC_START + _MAC_DIGITS

_TO_CROCKFORD = bytes.maketrans(b"ABCDEFGHIJKLMNOPQRSTUVWXYZ234567", b"0123456789abcdefghjkmnpqrstvwxyz")


class CanaryMatch(NamedTuple):
    """A canary whose HMAC has been verified."""

    text: str
    keyring: Keyring  # that it was made with
    from_probe: bool

    def belongs_to(self, partition: Partition) -> bool:
        """Return whether it is this very partition's."""
        return self.text == canary_of(partition, self.keyring)

    def shares_tenant_with(self, partition: Partition) -> bool:
        """Return whether it is of the partition's tenant or group, if not of the same partition."""
        return self.text[:_TENANT_END] == canary_of(partition, self.keyring)[:_TENANT_END]

    def owners(self, partitions: Iterable[Partition]) -> list[str]:
        """Return the tenants, among those of `partitions`, whose canary it may be."""
        return sorted({name_in(partition.tenant) for partition in partitions if self.shares_tenant_with(partition)})


class LeakError(ApiError):
    """A reply holds another partition's canary."""

    def __init__(self, canary: CanaryMatch) -> None:
        super().__init__("cross_tenant_leak", "The reply was stopped: it held text from another partition.")
        self.canary = canary


@lru_cache(maxsize=16384)
def canary_of(partition: Partition, keyring: Keyring) -> str:
    """Derive a partition's canary."""
    scope = partition.name[0]
    if scope == "group":
        tenant_digits = _derive_digits(keyring, _TENANT_DIGITS, "canary-tenant/1", "group", partition.name[1])
    else:
        tenant_digits = _derive_digits(keyring, _TENANT_DIGITS, "canary-tenant/1", "tenant", partition.tenant)
    partition_digits = _derive_digits(keyring, _PARTITION_DIGITS, "canary-partition/1", *partition.name)
    body = _key_prefix(keyring) + tenant_digits + partition_digits
    return body + _mac(body, keyring, from_probe=partition.is_probe)


def line_of(canary: str) -> str:
    """Return the line that puts a canary in a prompt. Of the wordings tried, this changes the fewest answers."""
    return canary + "\n"


def verify(text: str, keyring: Keyring) -> CanaryMatch | None:
    """Return a match if `text` is a canary made with the current secret or an earlier one."""
    body = text[:_MAC_START]
    mac = text[_MAC_START:]
    for candidate in keyring.all:
        if not text.startswith(_key_prefix(candidate)):
            continue
        for from_probe in (False, True):
            if hmac.compare_digest(mac, _mac(body, candidate, from_probe=from_probe)):
                return CanaryMatch(text, candidate, from_probe)
    return None


def key_digits(keyring: Keyring) -> str:
    """Return the digits that may follow `zqx` in a canary: one for the current secret, and one for each earlier one."""
    return "".join(_key_prefix(candidate).removeprefix(CANARY_PREFIX) for candidate in keyring.all)


@lru_cache(maxsize=64)
def _key_prefix(keyring: Keyring) -> str:
    """Return how every canary made with this secret starts."""
    return CANARY_PREFIX + _derive_digits(keyring, _KEY_DIGITS, "canary-key/1")


def _mac(body: str, keyring: Keyring, *, from_probe: bool) -> str:
    purpose = "probe-canary/1" if from_probe else "canary/1"
    return _derive_digits(keyring, _MAC_DIGITS, purpose, body)


def _derive_digits(keyring: Keyring, count: int, purpose: str, *parts: str) -> str:
    """Derive up to eight digits of Crockford base32."""
    digest = keyring.derive(purpose, *parts)
    digits = base64.b32encode(digest[:5]).translate(_TO_CROCKFORD)
    return digits[:count].decode()
