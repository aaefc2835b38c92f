"""Limiters that share a Redis, as processes do: fast far from a limit, and exact at its edge."""

import asyncio
import time
from collections import Counter
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace
from decimal import Decimal
from itertools import count

import pytest

from cachewall.config.policy import Limits
from cachewall.config.settings import Prices
from cachewall.state import allowance, quota_sender
from cachewall.state import redis as redis_store
from cachewall.state.limiter import Limiter
from cachewall.state.quota import Charge, Cost, Reservation
from cachewall.state.records import TallyKey
from cachewall.state.redis import RedisStore

DAY = "2026-12-25"
PRICES = Prices(input=Decimal(1))  # so a token costs 1,000 nanos


class CountingStore(RedisStore):
    questions = 0  # that requests have waited for

    async def update_limits(self, writer, updates):
        self.questions += sum(len(update.questions) for update in updates)
        return await super().update_limits(writer, updates)


class Worker:
    """Takes requests through a limiter as the request path does."""

    _ids = count()

    def __init__(self, store, limits):
        self.store = store
        self.limits = limits
        self.limiter = Limiter(store, f"worker-{next(self._ids)}")
        self._total_tokens = 0

    async def begin(self, tokens=1000):
        """The reservation of a new request, or the name of the limit that refuses it."""
        admitted = Reservation(str(next(self._ids)), "acme", self.limits, DAY)
        if refusal := (await self.limiter.admit(admitted)).refusal:
            return refusal.limit
        if not self.limits.counts_tokens and not self.limits.counts_cost:
            return admitted
        reservation = replace(admitted, prompt_tokens=tokens, prices=PRICES if self.limits.counts_cost else None)
        if refusal := (await self.limiter.admit_tokens(admitted, reservation)).refusal:
            await self.limiter.settle(admitted, Charge())
            return refusal.limit
        return reservation

    async def end(self, reservation, tokens=1000):
        self._total_tokens += tokens
        cost = Cost(1000 * tokens, TallyKey(DAY, "acme", "chat", "key", ""), 1000 * self._total_tokens)
        await self.limiter.settle(reservation, Charge(tokens, "chat", self._total_tokens, cost))

    async def serve(self, tokens=1000):
        reservation = await self.begin(tokens)
        if isinstance(reservation, str):
            return reservation
        await asyncio.sleep(0)
        await self.end(reservation, tokens)
        return "served"

    async def serve_until_refused(self):
        served = 0
        while await self.serve() == "served":
            served += 1
        return served

    def die(self):
        """Tell the store nothing more."""
        self.store._client.failure = "killed"


@pytest.fixture
def with_workers(redis, monkeypatch):
    """Run a story on some workers. No bound of time ends before a busy machine gets to it."""
    monkeypatch.setattr(allowance, "VALID_S", 60)
    monkeypatch.setattr(allowance, "OVERDUE_S", 120)
    monkeypatch.setattr(redis_store, "SLOT_SECONDS", 300)
    monkeypatch.setattr(redis_store, "_REQUEST_PATH_TIMEOUT_S", 60)

    async def run(story, number, limits):
        async with AsyncExitStack() as stack:
            workers = []
            for _ in range(number):
                store = await stack.enter_async_context(aclosing(CountingStore(redis.url)))
                await store.connect()
                workers.append(Worker(store, limits))
                stack.push_async_callback(workers[-1].limiter.shared.finish)
            return await story(*workers)

    return lambda story, number, **limits: asyncio.run(run(story, number, Limits(**limits)))


@pytest.fixture
def no_renewals(monkeypatch):
    monkeypatch.setattr(quota_sender, "_RENEWAL_INTERVAL_S", 600)


def test_far_from_its_limits_few_requests_wait_for_redis_and_all_are_counted(with_workers, redis):
    async def story(worker):
        assert {await worker.serve() for _ in range(1000)} == {"served"}
        return worker.store.questions

    questions = with_workers(story, 1, requests_per_minute=10**6, tokens_per_day=10**9, cost_per_day=Decimal(1000))
    assert questions < 100  # Without allowances there are 3,000.
    assert redis.call("HGET", f"cachewall:spent:{DAY}", "acme") == b"1000000"
    assert redis.call("HGET", f"cachewall:cost:{DAY}", "acme") == b"1000000000"
    assert not redis.call("EXISTS", "cachewall:slots:acme", "cachewall:allowances:acme")


@pytest.mark.parametrize(
    "limits", [{"tokens_per_day": 600_000}, {"tokens_per_month": 600_000}, {"cost_per_day": Decimal("0.6")}], ids=str
)
def test_workers_together_spend_a_budget_to_its_last_request_and_no_further(with_workers, limits):
    async def story(*workers):
        outcomes = Counter()

        async def send(worker, requests):
            for _ in range(requests):
                outcomes.update([await worker.serve()])

        await asyncio.gather(*(send(worker, 50) for worker in workers for _ in range(4)))
        assert outcomes == {"served": 600}
        assert [await worker.serve() for worker in workers] == list(limits) * 3
        assert sum(worker.store.questions for worker in workers) < 3 * 600

    with_workers(story, 3, **limits)


@pytest.mark.parametrize(("limit", "per_request"), [("requests_per_minute", 1), ("tokens_per_minute", 1000)])
def test_workers_together_get_a_full_bucket_and_no_more_than_its_refill(with_workers, limit, per_request):
    async def story(*workers):
        return sum(await asyncio.gather(*(worker.serve_until_refused() for worker in workers)))

    started = time.monotonic()
    served = with_workers(story, 3, **{limit: 300 * per_request})
    assert 300 <= served <= 300 + 5 * (time.monotonic() - started)


def test_a_request_is_not_refused_for_slots_that_another_worker_only_holds(with_workers, redis):
    async def story(idle, busy):
        await idle.serve()
        running = [await busy.begin() for _ in range(64)]
        assert not any(isinstance(each, str) for each in running)
        assert [await worker.serve() for worker in (idle, busy)] == ["concurrency"] * 2
        await busy.end(running.pop())
        assert await idle.serve() == "served"

    with_workers(story, 2, concurrency=64)


def test_a_reply_that_overruns_the_budget_ends_the_others_allowances_before_it_ends(with_workers):
    async def story(first, second):
        reservation = await first.begin()
        assert await second.serve() == "served"
        await first.end(reservation, tokens=10**6)
        assert await second.serve() == "tokens_per_day"

    with_workers(story, 2, tokens_per_day=10**6)


@pytest.mark.usefixtures("no_renewals")
def test_a_dead_worker_withholds_at_most_an_eighth_until_its_allowance_expires(with_workers, monkeypatch):
    async def story(doomed, survivor):
        await doomed.serve(tokens=130_000)  # After so large a request, it asks for the largest allowance.
        doomed.die()
        survivor.limits = replace(survivor.limits, concurrency=10)  # too low for an allowance of its own
        monkeypatch.setattr(allowance, "OVERDUE_S", 0)
        assert await survivor.serve(tokens=745_001) == "tokens_per_day"
        assert await survivor.serve(tokens=745_000) == "served"
        monkeypatch.setattr(redis_store, "SLOT_SECONDS", 0)
        assert await survivor.serve(tokens=125_000) == "served"
        assert await survivor.serve(tokens=1) == "tokens_per_day"

    with_workers(story, 2, tokens_per_day=10**6)


@pytest.mark.usefixtures("no_renewals")
def test_an_allowance_covers_nothing_under_other_limits_or_past_its_time(with_workers, monkeypatch):
    async def story(worker):
        await worker.serve()
        assert worker.store.questions == 1
        worker.limits = Limits(tokens_per_day=10**6 - 1)
        monkeypatch.setattr(allowance, "VALID_S", 0)
        await worker.serve()
        assert worker.store.questions == 4

    with_workers(story, 1, tokens_per_day=10**6)


def test_a_request_that_is_cancelled_while_it_asks_leaves_no_slot(with_workers, redis):
    async def story(worker):
        for turns in range(1, 12):
            asking = asyncio.create_task(worker.begin())
            for _ in range(turns):
                await asyncio.sleep(0)
            asking.cancel()
            await asyncio.wait([asking])
            if not asking.cancelled():
                await worker.end(asking.result())

    with_workers(story, 1, concurrency=20)
    assert not redis.call("EXISTS", "cachewall:slots:acme")


def test_a_redis_that_comes_back_empty_is_given_the_debts_and_the_slots(with_workers, redis):
    async def story(first, second):
        await first.begin(tokens=1)
        await first.end(await first.begin(tokens=1), tokens=10**6)
        redis.call("FLUSHALL")
        first.die()
        await first.store.connect()
        await first.limiter.shared.finish()
        assert redis.call("ZCARD", "cachewall:slots:acme") == 1
        assert await second.serve() == "tokens_per_minute"

    with_workers(story, 2, tokens_per_minute=1000)
