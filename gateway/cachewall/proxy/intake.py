"""Bounding what a tenant's requests take of memory before its limits have admitted them."""

from collections import Counter

from cachewall_wire.errors import ApiError

_BODIES = 4  # of the largest size


class Intake:
    """One request's part of its tenant's share. It is given back when the block ends."""

    def __init__(self, by_tenant: Counter[str], tenant: str, max_body_bytes: int) -> None:
        self._by_tenant = by_tenant
        self._tenant = tenant
        self._share_bytes = _BODIES * max_body_bytes
        self._own_bytes = 0

    def __enter__(self) -> "Intake":
        return self

    def __exit__(self, *_: object) -> None:
        self._by_tenant[self._tenant] -= self._own_bytes

    def charge(self, size: int) -> None:
        if self._by_tenant[self._tenant] + size > self._share_bytes:
            raise ApiError(
                "rate_limit_exceeded", "Too many large requests are arriving at once.", headers={"retry-after": "1"}
            )
        self._by_tenant[self._tenant] += size
        self._own_bytes += size
