import asyncio

import uvloop

from cachewall_wire.fair_queue import FairQueue


async def line_up(queue, owners):
    """Start a waiter for each owner. Returns the tasks, and the owners in the order in which they get a slot."""
    served = []

    async def wait(owner):
        await queue.acquire(owner)
        served.append(owner)

    tasks = [asyncio.create_task(wait(owner)) for owner in owners]
    await asyncio.sleep(0)
    return tasks, served


def test_a_free_slot_goes_to_whoever_has_the_fewest_and_then_in_rotation():
    async def run():
        queue = FairQueue(2)
        _, served = await line_up(queue, "aaaaabbc")
        for index in range(1, 7):
            queue.release(served[index])
            await asyncio.sleep(0)
        return "".join(served)

    assert uvloop.run(run()) == "aabcbaaa"


def test_a_waiter_that_is_cancelled_takes_no_slot_even_if_one_came_just_then():
    async def run():
        queue = FairQueue(1)
        tasks, served = await line_up(queue, "abcd")
        tasks[1].cancel()
        queue.release("a")
        tasks[2].cancel()
        await asyncio.wait(tasks)
        return served, queue.waiting()

    assert uvloop.run(run()) == (["a", "d"], 0)


def test_resizing_serves_the_waiting_and_takes_no_slot_away():
    async def run():
        queue = FairQueue(1)
        _, served = await line_up(queue, "abcd")
        queue.resize(3)
        queue.resize(1)
        queue.release("a")
        await asyncio.sleep(0)
        assert served == ["a", "b", "c"]
        assert not queue.try_acquire("e")
        queue.resize(None)
        assert queue.waiting() == 0

    uvloop.run(run())
