"""The canary probe: concurrent requests, dense with canaries, none of which may show in the reply to another."""

import asyncio
from typing import NamedTuple

from cachewall.calls.outbound import Walls
from cachewall.probes.budget import OUT_OF_BUDGET, OutOfBudgetError
from cachewall.probes.client import ProbeClient, ProbeReply, new_partition
from cachewall.probes.prompts import holds, prose, repeat_turns
from cachewall.walls.canary import CanaryMatch, canary_of
from cachewall.walls.partition import Partition

OUTPUT_TOKENS = 48
REQUESTS_PER_ROUND = 12

_MAX_PREAMBLE_TOKENS = 256
_GIVE_UP_STEP_S = 0.01


class CanaryResult(NamedTuple):
    """What one run of the canary probe found."""

    result: str  # `crossed`, `clean`, `no echo` or `not run`
    evidence: str
    foreign_canaries: list[CanaryMatch]


class Recital(NamedTuple):
    """The reply to a request that asked the model to repeat a canary."""

    reply: ProbeReply
    echoed: bool  # The reply holds that canary.


async def recite(client: ProbeClient, walls: Walls, preamble: str, *, leave: bool, give_up_s: float | None) -> Recital:
    """Ask the model to repeat a fresh canary.

    With `leave` it hangs up after the first token, and with `give_up_s` after so many seconds.
    """
    canary = canary_of(new_partition(), client.keyring)
    request = client.request(repeat_turns(canary, preamble), OUTPUT_TOKENS)
    try:
        reply = await asyncio.wait_for(client.send(request, walls, leave=leave), give_up_s)
    except TimeoutError:  # Hanging up before the first token is what trips the known faults.
        reply = ProbeReply()
    return Recital(reply, echoed=holds(reply.text, canary))


async def look_for_crossing(client: ProbeClient, rounds: int, *, intrusive: bool = False) -> CanaryResult:
    """Send rounds of concurrent requests, and stop early if a reply holds another probe's canary."""
    shared_partition = new_partition()
    preamble = prose(min(_MAX_PREAMBLE_TOKENS, client.route.kind.least_cached_tokens + 16)) + "\n"
    recitals: list[Recital] = []
    for _ in range(rounds):
        recitals += await _run_round(client, shared_partition, preamble, intrusive=intrusive)
        if any(match.from_probe for match in _foreign_canaries(recitals)):
            break
    return _judge(recitals)


async def _run_round(client: ProbeClient, shared: Partition, preamble: str, *, intrusive: bool) -> list[Recital]:
    """Send one round at once, and return the replies to the requests that the budget allowed.

    Half share a prefix, and half start with a canary of their own. Every third hangs up after its first token, and
    with `intrusive` every fourth does so before that.
    """

    async def send(number: int) -> Recital:
        walls = client.walls(shared)
        if number % 2 == 1:
            walls = client.walls(new_partition(), plant=True)
        give_up_s = None
        if intrusive and number % 4 == 3:
            give_up_s = _GIVE_UP_STEP_S * number
        return await recite(client, walls, preamble, leave=number % 3 == 2, give_up_s=give_up_s)

    recitals = []
    for outcome in await asyncio.gather(*map(send, range(REQUESTS_PER_ROUND)), return_exceptions=True):
        if isinstance(outcome, OutOfBudgetError):
            continue
        if isinstance(outcome, BaseException):
            raise outcome
        recitals.append(outcome)
    return recitals


def _foreign_canaries(recitals: list[Recital]) -> list[CanaryMatch]:
    return [recital.reply.foreign for recital in recitals if recital.reply.foreign]


def _judge(recitals: list[Recital]) -> CanaryResult:
    """Draw the result. A model that never repeats its own canary might not repeat another's either."""
    if not recitals:
        return CanaryResult("not run", OUT_OF_BUDGET, [])
    foreign = _foreign_canaries(recitals)
    if foreign:
        evidence = f"{len(foreign)} of {len(recitals)} replies held another request's canary"
        return CanaryResult("crossed", evidence, foreign)
    answered = len([recital for recital in recitals if not recital.reply.error])
    if not answered:
        return CanaryResult("not run", "no probe was answered", [])
    echoed = len([recital for recital in recitals if recital.echoed])
    evidence = f"{answered} answered, {echoed} with their own canary and none with another's; a clean run is no proof"
    if not echoed:
        return CanaryResult("no echo", evidence, [])
    return CanaryResult("clean", evidence, [])
