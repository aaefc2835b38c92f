"""The canary probe: concurrent requests, dense with canaries, none of which may show in another's reply."""

import asyncio
from typing import NamedTuple

from cachewall.probes.budget import OutOfBudgetError
from cachewall.probes.prompts import holds, prose, repeat_turns
from cachewall.probes.sender import Answer, Sender, new_partition
from cachewall.proxy.outbound import Walls
from cachewall.walls.canary import Found, canary_of

_AT_ONCE = 12
OUTPUT_TOKENS = 48


class Result(NamedTuple):
    result: str  # `crossed`, `clean`, `no echo` or `not run`
    evidence: str
    foreign: list[Found]


async def recite(
    sender: Sender, walls: Walls, preamble: str, *, leave: bool, give_up_s: float | None
) -> tuple[Answer, bool]:
    """Ask for a fresh canary to be repeated. Returns the answer, and whether it was."""
    code = canary_of(new_partition(), sender.keyring)
    sending = sender.send(sender.request(repeat_turns(code, preamble), OUTPUT_TOKENS), walls, leave=leave)
    try:
        answer = await asyncio.wait_for(sending, give_up_s)
    except TimeoutError:  # before the first token, which is what trips the known faults
        answer = Answer()
    return answer, holds(answer.text, code)


async def cross(sender: Sender, rounds: int, *, intrusive: bool = False) -> Result:
    """Half share a prefix, and half start with a canary of their own. Every third hangs up after its first token."""
    shared, preamble = new_partition(), prose(min(256, sender.route.kind.least_cached_tokens + 16)) + "\n"

    async def one(number: int) -> tuple[Answer, bool]:
        walls = sender.walls(new_partition(), plant=True) if number % 2 else sender.walls(shared)
        give_up_s = 0.01 * number if intrusive and number % 4 == 3 else None
        return await recite(sender, walls, preamble, leave=number % 3 == 2, give_up_s=give_up_s)

    results: list[tuple[Answer, bool]] = []
    for _ in range(rounds):
        batch = await asyncio.gather(*map(one, range(_AT_ONCE)), return_exceptions=True)
        for item in batch:
            if isinstance(item, BaseException) and not isinstance(item, OutOfBudgetError):
                raise item
        results += [item for item in batch if not isinstance(item, BaseException)]
        if any(answer.foreign and answer.foreign.from_probe for answer, _ in results):
            break
    foreign = [answer.foreign for answer, _ in results if answer.foreign]
    answered, echoed = sum(not answer.error for answer, _ in results), sum(echo for _, echo in results)
    if foreign:
        return Result("crossed", f"{len(foreign)} of {len(results)} replies held another request's canary", foreign)
    if not answered:
        return Result(
            "not run", "no probe was answered" if results else "too little is left of today's probe budget", []
        )
    evidence = f"{answered} answered, {echoed} with their own canary and none with another's; a clean run is no proof"
    return Result("clean" if echoed else "no echo", evidence, [])
