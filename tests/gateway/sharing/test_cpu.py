"""Tenants take turns at the CPU. The clock is the tests' own, so no result depends on the machine's speed."""

import asyncio
import itertools
import threading

import pytest

from cachewall.sharing import cpu
from cachewall.sharing.cpu import CpuScheduler
from cachewall_wire.long_job import AbandonedError, checkpoint


@pytest.fixture
def spend(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(cpu, "perf_counter", lambda: now[0])

    def spend(seconds, order, name):
        now[0] += seconds
        order.append(name)

    return spend


def test_a_light_tenant_goes_ahead_of_a_heavy_tenants_queue(spend):
    async def run():
        scheduler, order = CpuScheduler(), []
        heavy = [asyncio.create_task(scheduler.run("heavy", lambda: spend(0.01, order, "heavy"))) for _ in range(50)]
        await asyncio.sleep(0)
        for _ in range(5):
            await scheduler.run("light", lambda: spend(0.001, order, "light"))
        await asyncio.gather(*heavy)
        return order

    order = asyncio.run(run())
    assert order.count("heavy") == 50 and order[:12].count("light") == 5


def test_work_that_others_wait_for_goes_ahead_of_its_own_tenants_queue(spend):
    async def run():
        scheduler, order = CpuScheduler(), []
        flood = [scheduler.run("a", lambda: spend(0.01, order, "flood")) for _ in range(50)]
        await asyncio.gather(*flood, scheduler.run("a", lambda: spend(0.01, order, "awaited"), goes_first=True))
        return order

    assert asyncio.run(run()).index("awaited") == 1


def test_two_busy_tenants_get_equal_time_whatever_the_size_of_their_work(spend):
    async def run():
        scheduler, order = CpuScheduler(), []
        large = [scheduler.run("large", lambda: spend(0.01, order, "large")) for _ in range(50)]
        small = [scheduler.run("small", lambda: spend(0.001, order, "small")) for _ in range(500)]
        await asyncio.gather(*large, *small)
        return order[:220]

    assert 18 <= asyncio.run(run()).count("large") <= 23


def test_the_event_loop_runs_between_one_tenants_pieces_of_work(spend):
    async def run():
        scheduler, order = CpuScheduler(), []
        work = asyncio.gather(*(scheduler.run("a", lambda: spend(0.01, order, "work")) for _ in range(20)))
        while not work.done():
            order.append("loop")
            await asyncio.sleep(0)
        return order

    assert max(len(list(run)) for name, run in itertools.groupby(asyncio.run(run())) if name == "work") == 1


def test_an_error_reaches_its_own_caller_and_cancelled_work_is_not_done(spend):
    async def run():
        scheduler, order = CpuScheduler(), []
        await scheduler.run("a", lambda: spend(0.01, order, "first"))
        works = (lambda: 1 / 0, lambda: spend(0, order, "cancelled"), lambda: "last")
        tasks = [asyncio.create_task(scheduler.run("a", work)) for work in works]
        await asyncio.sleep(0)
        tasks[1].cancel()
        return order, await asyncio.gather(*tasks, return_exceptions=True)

    order, (failed, cancelled, last) = asyncio.run(run())
    assert order == ["first"] and last == "last"
    assert isinstance(failed, ZeroDivisionError) and isinstance(cancelled, asyncio.CancelledError)


def test_endless_long_work_keeps_no_other_tenant_out_and_ends_when_cancelled():
    endings = []

    def endless():
        try:
            while True:
                checkpoint()
        except AbandonedError:
            endings.append("abandoned")
            raise

    async def run():
        scheduler = CpuScheduler()
        heavy = [asyncio.create_task(scheduler.run_long("heavy", endless, int)) for _ in range(100)]
        await asyncio.sleep(0)
        results = [await scheduler.run_long("light", lambda: "done", int) for _ in range(5)]
        for task in heavy:
            task.cancel()
        results += await asyncio.gather(*(scheduler.run_long("heavy", lambda: "again", int) for _ in range(2)))
        return results

    assert asyncio.run(asyncio.wait_for(run(), 60)) == ["done"] * 5 + ["again"] * 2
    assert len(endings) in (1, 2)  # Only two had threads, and the second may not have had a slice yet.


def test_long_work_that_reaches_no_checkpoint_does_not_stop_the_event_loop():
    async def run():
        gate, scheduler = threading.Event(), CpuScheduler()
        blocked = asyncio.create_task(scheduler.run_long("a", lambda: gate.wait(60), int))
        assert await scheduler.run_long("b", lambda: "served", int) == "served"
        gate.set()
        return await blocked

    assert asyncio.run(run()) is True
