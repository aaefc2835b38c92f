"""Taking turns at shared upstreams.

A request first waits while its tenant is slowed after a 429 (see `throttle`), and then for one of the upstream's
`concurrency` slots. Both waits come before the hold's deadline starts, and a held request keeps its slot until its
reply has left. So the time at which a slot comes free shows no more than the reply's own end does.
"""

import asyncio
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple

from cachewall.config.settings import Upstream
from cachewall.sharing.memory import MemoryFullError
from cachewall.upstreams.replicas import Replica
from cachewall.upstreams.routes import Route
from cachewall.upstreams.throttle import Throttle
from cachewall.upstreams.transport import UnreachableError
from cachewall_wire.errors import ApiError
from cachewall_wire.fair_queue import FairQueue

MAX_WAITING_PER_TENANT = 128
MAX_WAITING = 4096  # Past it, a tenant may still have one request waiting.

_PROBES = "all probes"  # No tenant's name has a space.
_PROBE_WAIT_S = 600
_RETRY_AFTER_S = 1
_SWEEP_EVERY_S = 30
_TIMER_S = 0.001  # uvloop's resolution


class WorkerShare(NamedTuple):
    """Which of a gateway's worker processes this is."""

    worker: int = 0
    workers: int = 1

    def of(self, concurrency: int | None) -> int | None:
        """Return this worker's part of a limit. Each has at least one slot, since any of them may get a request."""
        if concurrency is None:
            return None
        slots, left_over = divmod(concurrency, self.workers)
        if self.worker < left_over:
            slots += 1
        return max(1, slots)


class UpstreamQueue:
    """The slots of one upstream's shared account, the requests that wait for them, and its throttles."""

    def __init__(self) -> None:
        self.slots = FairQueue(None)
        self.slowed = FairQueue(None, slots_per_owner=1)  # Only a tenant's first request watches the clock.
        self.waiting = 0
        self._waiting_by_tenant: Counter[str] = Counter()
        self._throttles: dict[tuple[str, str], Throttle] = {}  # by replica and upstream model
        self._swept_at = time.monotonic()

    def throttle(self, replica: Replica, route: Route) -> Throttle:
        """Return the throttle of a route's model on a replica."""
        key = (replica.name, route.upstream_model)
        throttle = self._throttles.get(key)
        if throttle is None:
            throttle = self._throttles[key] = Throttle()
        return throttle

    def has_waiting(self, tenant: str) -> bool:
        """Return whether any of a tenant's requests is waiting."""
        return tenant in self._waiting_by_tenant

    def join(self, tenant: str) -> None:
        """Count a request as waiting. Raises a 429 if its tenant has too many that wait already."""
        own = self._waiting_by_tenant[tenant]
        if own >= MAX_WAITING_PER_TENANT or (own and self.waiting >= MAX_WAITING):
            message = "Too many of your requests are waiting for this model's upstream."
            raise ApiError("rate_limit_exceeded", message, headers={"retry-after": str(_RETRY_AFTER_S)})
        self._waiting_by_tenant[tenant] += 1
        self.waiting += 1

    def leave(self, tenant: str) -> None:
        """Count a request as waiting no longer."""
        self.waiting -= 1
        self._waiting_by_tenant[tenant] -= 1
        if not self._waiting_by_tenant[tenant]:
            del self._waiting_by_tenant[tenant]

    def sweep(self, now: float) -> None:
        """Now and then, forget the tenants and the replicas that have not been used lately."""
        if now - self._swept_at < _SWEEP_EVERY_S:
            return
        self._swept_at = now
        for key, throttle in list(self._throttles.items()):
            throttle.forget_idle_tenants(now)
            if throttle.is_empty:
                del self._throttles[key]


class Turn:
    """One request's turn at one route. Call `begin` before its attempts, and `end` once its reply has left.

    Without a queue, as on a tenant's own account, it never waits.
    """

    def __init__(self, queue: UpstreamQueue | None, route: Route, tenant: str, tokens: int, *, held: bool) -> None:
        self.waited_s = 0.0  # in the last `begin`
        self._queue = queue
        self._route = route
        self._tenant = tenant
        self._tokens = tokens
        self._held = held
        self._deadline = time.monotonic() + route.upstream.timeouts.queue_seconds  # of all its waits
        self._has_slot = False
        self._closed_replicas: list[Replica] = []  # on which the tenant is slowed
        self._retry_at: float | None = None

    async def begin(self, replicas: Sequence[Replica]) -> None:
        """Wait until the request may go to one of `replicas`. Raises a 429 or a 503 if it cannot in time."""
        self.waited_s = 0
        queue = self._queue
        if queue is None:
            return
        now = time.monotonic()
        queue.sweep(now)
        retry_at = self._retry_at
        self._retry_at = None
        is_first = retry_at is None and not queue.has_waiting(self._tenant)
        passed = is_first and self._pass_throttles(queue, replicas, now) == 0
        if passed and queue.slots.try_acquire(self._tenant):
            self._has_slot = True
            return

        queue.join(self._tenant)
        try:
            if retry_at is not None:
                await asyncio.sleep(retry_at - now)
            await self._wait(queue, replicas, self._deadline, passed_throttles=passed)
        finally:
            queue.leave(self._tenant)
            self.waited_s = time.monotonic() - now

    def end(self) -> None:
        """Give the slot back, if the request has one."""
        if self._queue and self._has_slot:
            self._has_slot = False
            self._queue.slots.release(self._tenant)

    def open_among(self, replicas: list[Replica]) -> list[Replica]:
        """Leave out the replicas on which the tenant is slowed, unless that leaves none."""
        if not self._closed_replicas:
            return replicas
        return [replica for replica in replicas if replica not in self._closed_replicas] or replicas

    def note_attempt(self, replica: Replica) -> None:
        """Count an attempt as the tenant's use of a replica."""
        if self._queue:
            throttle = self._queue.throttle(replica, self._route)
            throttle.note_request(self._tenant, self._tokens, time.monotonic(), held=self._held)

    def note_failure(self, replica: Replica, error: ApiError) -> None:
        """After a 429, slow the replica's heaviest users, and work out whether this request may try again."""
        if not isinstance(error, UnreachableError):
            self._retry_at = None
        if self._queue is None or error.status != 429 or isinstance(error, MemoryFullError):
            return
        retry_after_s = None
        if "retry-after" in error.headers:
            retry_after_s = int(error.headers["retry-after"])
        now = time.monotonic()
        throttle = self._queue.throttle(replica, self._route)
        wait_s = throttle.note_refusal(self._tenant, retry_after_s, now, held=self._held)
        if wait_s is not None and now + wait_s < self._deadline and self._route.upstream.retries:
            self._retry_at = now + wait_s

    @property
    def keeps_others_waiting(self) -> bool:
        """Whether the request has a slot for which another tenant is waiting."""
        if self._queue is None or not self._has_slot:
            return False
        return self._queue.slots.waiting() > self._queue.slots.waiting(self._tenant)

    @property
    def may_retry(self) -> bool:
        """Whether the last attempt got a 429 that others caused, so that the request may `begin` again."""
        return self._retry_at is not None

    async def _wait(
        self, queue: UpstreamQueue, replicas: Sequence[Replica], deadline: float, *, passed_throttles: bool
    ) -> None:
        while True:
            if not passed_throttles:
                await self._wait_while_slowed(queue, replicas, deadline)
            await _acquire(queue.slots, self._tenant, deadline, _no_slot_in_time)
            self._has_slot = True
            # A 429 may have come meanwhile.
            now = time.monotonic()
            paused = [one for one in replicas if queue.throttle(one, self._route).is_paused(self._tenant, now)]
            if len(paused) < len(replicas):
                self._closed_replicas += paused
                return
            self.end()
            passed_throttles = False

    async def _wait_while_slowed(self, queue: UpstreamQueue, replicas: Sequence[Replica], deadline: float) -> None:
        line = f"{self._tenant}\t{self._route.upstream_model}"
        await _acquire(queue.slowed, line, deadline, _slowed)
        try:
            while wait_s := self._pass_throttles(queue, replicas, time.monotonic()):
                if time.monotonic() + wait_s > deadline:
                    raise _slowed(wait_s)
                await asyncio.sleep(max(wait_s, _TIMER_S))
        finally:
            queue.slowed.release(line)

    def _pass_throttles(self, queue: UpstreamQueue, replicas: Sequence[Replica], now: float) -> float:
        """Pass the throttles of the replicas that are open to the tenant. If none is, return the wait for the first."""
        self._closed_replicas = []
        shortest_wait_s = math.inf
        for replica in replicas:
            throttle = queue.throttle(replica, self._route)
            wait_s = throttle.wait_s(self._tenant, now)
            shortest_wait_s = min(shortest_wait_s, wait_s)
            if wait_s:
                self._closed_replicas.append(replica)
            else:
                throttle.let_pass(self._tenant, now)
        return shortest_wait_s


class UpstreamQueues:
    """The queue of each upstream. They outlive reloads."""

    def __init__(self, share: WorkerShare) -> None:
        self._share = share
        self._queues: dict[str, UpstreamQueue] = {}

    def configure(self, upstreams: Mapping[str, Upstream]) -> None:
        """Put each upstream's `concurrency` in force, for the requests that wait already too."""
        queues = {}
        for name, upstream in upstreams.items():
            queues[name] = self._queues.get(name) or UpstreamQueue()
            queues[name].slots.resize(self._share.of(upstream.concurrency))
        self._queues = queues

    def waiting(self) -> dict[str, int]:
        """Return how many tenants' requests wait for each upstream."""
        return {name: queue.waiting for name, queue in self._queues.items()}

    def new_turn(self, route: Route, tenant: str, tokens: int, *, runs_model: bool, held: bool) -> Turn:
        """Return the turn of a request that has and asks for `tokens`. Only one that runs a model can have to wait."""
        queue = self._queue_of(route) if runs_model else None
        return Turn(queue, route, tenant, tokens, held=held)

    @asynccontextmanager
    async def probe_slot(self, route: Route) -> AsyncIterator[None]:
        """Have a slot while the block runs. All probes together take turns as one tenant does."""
        queue = self._queue_of(route)
        if queue is None:
            yield
            return
        await _acquire(queue.slots, _PROBES, time.monotonic() + _PROBE_WAIT_S, _no_slot_in_time)
        try:
            yield
        finally:
            queue.slots.release(_PROBES)

    def _queue_of(self, route: Route) -> UpstreamQueue | None:
        if route.owner:
            return None
        return self._queues.get(route.upstream_name)


async def _acquire(queue: FairQueue, owner: str, deadline: float, make_error: Callable[[], ApiError]) -> None:
    try:
        async with asyncio.timeout(deadline - time.monotonic()):
            await queue.acquire(owner)
    except TimeoutError:
        raise make_error() from None


def _no_slot_in_time() -> ApiError:
    message = "This model's upstream is busy, and the request waited too long for its turn."
    error = ApiError("upstream_unavailable", message, headers={"retry-after": str(_RETRY_AFTER_S)})
    return error.because("none of the upstream's `concurrency` slots came free in time")


def _slowed(wait_s: float = _RETRY_AFTER_S) -> ApiError:
    message = "The upstream's rate limit is reached, and your requests are slowed because they used the most of it."
    return ApiError("rate_limit_exceeded", message, headers={"retry-after": str(math.ceil(wait_s))})
