"""The budget of memory for all requests in one process, and each tenant's share of it."""

from cachewall.config.settings import LEAST_DEFAULT_MEMORY_BYTES, MemorySettings
from cachewall.sharing.collector import FullCollections
from cachewall_wire.errors import ApiError

_RESERVED_EIGHTHS = 1  # of the total, for those that use little
_LITTLE = 1 / 128  # of the total
_FOR_NEW_REQUESTS = 3 / 4  # of a share. The rest is for the replies to those that are running.


class MemoryFullError(ApiError):
    """There is no room for a request or its reply. Trying another upstream would not help."""


class MemoryBudget:
    """Counts bytes by tenant, and refuses those that do not fit. It may be called from any thread.

    A tenant's share is a percentage of what the others have left, so however many take all that they can, some is free.
    Their use counts only in whole eighths. Else a tenant at the edge of its share could watch their traffic.
    """

    def __init__(self, collections: FullCollections) -> None:
        self.total_bytes = LEAST_DEFAULT_MEMORY_BYTES
        self.tenant_percent = MemorySettings.tenant_percent
        self.used_bytes = 0
        self._used_by_tenant: dict[str, int] = {}
        self._lock = collections.lock
        self._collections = collections

    def take(self, tenant: str, size_bytes: int, *, request_bytes: int, for_reply: bool) -> None:
        """Count more memory for a request that has `request_bytes` already. Raises `MemoryFullError`."""
        with self._lock:
            own_bytes = self._used_by_tenant.get(tenant, 0)
            others_bytes = self.used_bytes - own_bytes
            if own_bytes + size_bytes > self._share(others_bytes, for_reply=for_reply):
                raise self._refusal(request_bytes + size_bytes, own_bytes + size_bytes, for_reply=for_reply)
            self._used_by_tenant[tenant] = own_bytes + size_bytes
            self.used_bytes += size_bytes
            self._collections.note_change(size_bytes)

    def give_back(self, tenant: str, size_bytes: int) -> None:
        """Count memory as free again."""
        with self._lock:
            self.used_bytes -= size_bytes
            self._used_by_tenant[tenant] -= size_bytes
            if not self._used_by_tenant[tenant]:
                del self._used_by_tenant[tenant]
            self._collections.note_change(-size_bytes)

    def _share(self, others_bytes: int, *, for_reply: bool) -> float:
        """Return the most that one tenant may have while the others have `others_bytes`."""
        free_bytes = self.total_bytes - others_bytes
        eighth_bytes = self.total_bytes / 8
        eighths_left = 8 - _RESERVED_EIGHTHS - others_bytes // eighth_bytes
        share_bytes = eighths_left * eighth_bytes * self.tenant_percent / 100
        small_share_bytes = min(free_bytes, self.total_bytes * _LITTLE)
        if for_reply:
            return max(share_bytes, small_share_bytes)
        return max(share_bytes, small_share_bytes) * _FOR_NEW_REQUESTS

    def _refusal(self, request_bytes: int, tenant_bytes: int, *, for_reply: bool) -> MemoryFullError:
        """Return the error that says whose the fault is: the request's, its tenant's, or the gateway's."""
        largest_share_bytes = self._share(0, for_reply=for_reply)
        if request_bytes > largest_share_bytes:
            message = "The request, or its reply, needs more memory than the gateway gives one tenant."
            return MemoryFullError("too_large", message)
        headers = {"retry-after": "1"}
        if tenant_bytes > self.total_bytes * _LITTLE * _FOR_NEW_REQUESTS:
            message = "Your open requests and unread replies take all of your share of the gateway's memory."
            return MemoryFullError("rate_limit_exceeded", message, headers=headers)
        return MemoryFullError("overloaded", "The gateway has no memory left for this request.", headers=headers)
