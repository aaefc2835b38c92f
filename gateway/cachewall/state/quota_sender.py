"""Sends tenants' updates to the shared store in batches, one batch at a time, so that they arrive in order."""

import asyncio
import contextvars
import time
from collections.abc import Callable
from itertools import chain, islice
from typing import NamedTuple

from cachewall.state.quota_messages import Answer, Question, SharedLimits, TenantReply, TenantUpdate
from cachewall.state.shared_quota import SharedQuota
from cachewall.state.store import StoreDownError
from cachewall.telemetry.logs import log

_RENEWAL_INTERVAL_S = 0.25
_TENANTS_PER_CALL = 100  # Redis does nothing else during a call.
_QUESTIONS_PER_TENANT = 100


class _Waiter(NamedTuple):
    """A question, and where its request waits for the answer."""

    question: Question
    answer: asyncio.Future[Answer | None]

    def resolve(self, answer: Answer | None) -> None:
        """Give the request its answer, unless it has stopped waiting."""
        if not self.answer.cancelled():
            self.answer.set_result(answer)


class _Sent(NamedTuple):
    """An update on its way to the store, with a waiter for each of its questions."""

    quota: SharedQuota
    update: TenantUpdate
    waiters: list[_Waiter]


class QuotaSender:
    """Carries questions at once, and renews or gives back each allowance four times a second.

    `after_charge` is called once the store has replied to an update that charged a budget.
    """

    def __init__(self, store: SharedLimits, writer: str, after_charge: Callable[[SharedQuota], None]) -> None:
        self._store = store
        self._writer = writer
        self._after_charge = after_charge
        self._waiters: dict[SharedQuota, list[_Waiter]] = {}
        self._due: dict[SharedQuota, None] = {}  # an ordered set
        self._with_allowance: set[SharedQuota] = set()
        self._sending: asyncio.Task[None] | None = None
        self._renewal_timer: asyncio.TimerHandle | None = None

    def ask(self, quota: SharedQuota, question: Question) -> asyncio.Future[Answer | None]:
        """Put a question in the tenant's next update. The answer is None if the store cannot be used."""
        waiter = _Waiter(question, asyncio.get_running_loop().create_future())
        self._waiters.setdefault(quota, []).append(waiter)
        self._start_sending()
        return waiter.answer

    def send_soon(self, quota: SharedQuota) -> None:
        """Have a tenant's update sent in the background."""
        self._due[quota] = None
        self._start_sending()

    async def finish(self) -> None:
        """Give back every allowance, and wait until all that is due has been sent."""
        while self._sending or self._with_allowance:
            for quota in self._with_allowance:
                self.send_soon(quota)
            if self._sending:
                await asyncio.wait([self._sending])
        if self._renewal_timer:
            self._renewal_timer.cancel()
            self._renewal_timer = None

    def _start_sending(self) -> None:
        if self._sending is None:  # The task serves all tenants, so it takes no context from this one's request.
            self._sending = asyncio.create_task(self._send_all(), context=contextvars.Context())

    def _renew_allowances(self) -> None:
        self._renewal_timer = None
        recently = time.monotonic() - _RENEWAL_INTERVAL_S / 2
        for quota in self._with_allowance:
            if quota.updated_at < recently:
                self.send_soon(quota)
        self._set_renewal_timer()

    def _set_renewal_timer(self) -> None:
        if self._with_allowance and self._renewal_timer is None:
            self._renewal_timer = asyncio.get_running_loop().call_later(_RENEWAL_INTERVAL_S, self._renew_allowances)

    async def _send_all(self) -> None:
        try:
            while self._waiters or self._due:
                await self._send_batch()
                await asyncio.sleep(0)  # The requests act on their answers before the next update is built.
        finally:
            self._sending = None

    async def _send_batch(self) -> None:
        """Make one call to the store. Tenants with a request that waits for an answer go first."""
        in_order = chain(self._waiters, self._due)
        quotas = dict.fromkeys(islice(in_order, _TENANTS_PER_CALL))  # A tenant can be in both.
        batch = [self._start_update(quota) for quota in quotas]
        try:
            replies = await self._store.update_limits(self._writer, [sent.update for sent in batch])
        except Exception as error:
            if not isinstance(error, StoreDownError):
                log.exception("updating the shared limits failed unexpectedly")
            for sent in batch:
                self._fail_update(sent)
            return
        for sent, reply in zip(batch, replies, strict=True):
            self._finish_update(sent, reply)
        self._set_renewal_timer()

    def _start_update(self, quota: SharedQuota) -> _Sent:
        self._due.pop(quota, None)
        waiters = [waiter for waiter in self._waiters.pop(quota, ()) if not waiter.answer.cancelled()]
        if len(waiters) > _QUESTIONS_PER_TENANT:
            self._waiters[quota] = waiters[_QUESTIONS_PER_TENANT:]
            del waiters[_QUESTIONS_PER_TENANT:]
        update = quota.start_update([waiter.question for waiter in waiters], time.monotonic())
        return _Sent(quota, update, waiters)

    def _finish_update(self, sent: _Sent, reply: TenantReply) -> None:
        quota = sent.quota
        if quota.finish_update(sent.update, reply, time.monotonic()):
            self._due[quota] = None
        if quota.store_has_allowance:
            self._with_allowance.add(quota)
        else:
            self._with_allowance.discard(quota)
        for waiter, answer in zip(sent.waiters, reply.answers, strict=True):
            waiter.resolve(answer)
        if sent.update.charges:
            self._after_charge(quota)

    def _fail_update(self, sent: _Sent) -> None:
        sent.quota.fail_update(sent.update)
        self._with_allowance.discard(sent.quota)
        for waiter in sent.waiters:
            waiter.resolve(None)
