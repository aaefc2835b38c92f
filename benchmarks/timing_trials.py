"""Timing hits and misses through a gateway, as a tenant with a stopwatch would. The hold's benchmarks share this."""

import asyncio
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import aiohttp

from cachewall.probes.prompts import prose
from tests.support.deployment import key_of

# With no partition, these two tenants share one cache. Only the replies of the first are held.
NO_PARTITION = {"cache": {"partition": "none"}}
TENANTS = {"held": NO_PARTITION, "raw": NO_PARTITION | {"timing": "off"}}

INSTRUCTION = " Repeat: one two three four five"
_SAMPLING = {"max_tokens": 4, "ignore_eos": True, "temperature": 0}

# The seconds of many requests, by what was observed: "headers", "first token", "span", "end" or "whole".
Timings = dict[str, list[float]]


class Trial(NamedTuple):
    """One request to time."""

    group: str  # such as "held hit" or "raw miss"
    tenant: str
    make_prompt: Callable[[], str]
    stream: bool


def opening_for(prompt_tokens: int) -> str:
    """Return fresh text for the first 95% of a prompt, which is the part that a hit shares with another prompt."""
    return prose(prompt_tokens * 19 // 20)


def prompt_with(opening: str, prompt_tokens: int) -> str:
    """Return a prompt that follows the opening with fresh text."""
    return f"{opening} {prose(prompt_tokens // 20)}{INSTRUCTION}"


async def time_request(
    session: aiohttp.ClientSession, url: str, tenant: str, prompt: str, *, stream: bool
) -> dict[str, float]:
    """Send one chat request, and return the seconds of everything that its client can observe."""
    body = {"model": "chat", "messages": [{"role": "user", "content": prompt}], "stream": stream, **_SAMPLING}
    token_times_s = []
    started = time.perf_counter()
    async with session.post(f"{url}/v1/chat/completions", json=body, headers={"x-api-key": key_of(tenant)}) as reply:
        headers_s = time.perf_counter() - started
        reply.raise_for_status()
        async for line in reply.content:
            if b'"content":"' in line and b'"content":""' not in line:
                token_times_s.append(time.perf_counter() - started)
    end_s = time.perf_counter() - started
    if not stream:
        return {"whole": end_s}
    span_s = token_times_s[-1] - token_times_s[0]
    return {"headers": headers_s, "first token": token_times_s[0], "span": span_s, "end": end_s}


def hits_and_misses(tenant: str, make_hit: Callable[[], str], make_miss: Callable[[], str], count: int) -> list[Trial]:
    """Return that many hits and that many misses, streamed and again not. Their groups are named for the tenant."""
    trials = []
    for stream in (True, False):
        trials += [Trial(f"{tenant} hit", tenant, make_hit, stream)] * count
        trials += [Trial(f"{tenant} miss", tenant, make_miss, stream)] * count
    return trials


def timings_of(tenant: str, timings: dict[str, Timings]) -> dict[str, Timings]:
    """Return the timings of one tenant's `hits_and_misses`, under "hit" and "miss"."""
    return {"hit": timings[f"{tenant} hit"], "miss": timings[f"{tenant} miss"]}


async def run_trials(session: aiohttp.ClientSession, url: str, trials: list[Trial], at_once: int) -> dict[str, Timings]:
    """Run the trials in a random order, and return the timings of each group."""
    timings = defaultdict(lambda: defaultdict(list))
    slots = asyncio.Semaphore(at_once)

    async def run(trial: Trial) -> None:
        async with slots:
            observed = await time_request(session, url, trial.tenant, trial.make_prompt(), stream=trial.stream)
        for observable, seconds in observed.items():
            timings[trial.group][observable].append(seconds)

    shuffled = random.sample(trials, len(trials))
    await asyncio.gather(*map(run, shuffled))
    return timings


def cost_of_hold(held: dict[str, Timings], raw_misses: Timings) -> float:
    """Return the median time to a held first token, as a multiple of that of a miss which is not held."""
    held_s = statistics.median(held["hit"]["first token"] + held["miss"]["first token"])
    return held_s / statistics.median(raw_misses["first token"])
