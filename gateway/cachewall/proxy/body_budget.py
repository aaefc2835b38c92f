"""Bounding the memory that a tenant's request bodies take before its limits have admitted them."""

from collections import Counter

from cachewall_wire.errors import ApiError

_LARGEST_BODIES_PER_TENANT = 4


class BodyBudget:
    """Counts each tenant's bytes in bodies that are being read or rebuilt."""

    def __init__(self) -> None:
        self._bytes_by_tenant: Counter[str] = Counter()

    def reserve(self, tenant: str, max_body_bytes: int) -> "BodyReservation":
        """Start an empty reservation for one request, to be used in a `with` block."""
        return BodyReservation(self._bytes_by_tenant, tenant, _LARGEST_BODIES_PER_TENANT * max_body_bytes)


class BodyReservation:
    """One request's part of its tenant's share. It is given back when the block ends."""

    def __init__(self, bytes_by_tenant: Counter[str], tenant: str, share_bytes: int) -> None:
        self._bytes_by_tenant = bytes_by_tenant
        self._tenant = tenant
        self._share_bytes = share_bytes
        self._own_bytes = 0

    def __enter__(self) -> "BodyReservation":
        return self

    def __exit__(self, *_: object) -> None:
        self._bytes_by_tenant[self._tenant] -= self._own_bytes

    def charge(self, size_bytes: int) -> None:
        """Add to the reservation. Raises a 429 if the tenant's share has no room."""
        if self._bytes_by_tenant[self._tenant] + size_bytes > self._share_bytes:
            message = "Too many large requests are arriving at once."
            raise ApiError("rate_limit_exceeded", message, headers={"retry-after": "1"})
        self._bytes_by_tenant[self._tenant] += size_bytes
        self._own_bytes += size_bytes
