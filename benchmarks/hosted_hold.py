"""Measure the hold with default settings, in front of stand-ins that have the latency of a hosted API.

The requests go over real sockets, in real time. Each stand-in has a gateway of its own, and they all run side by side,
since they mostly wait.
"""

import argparse
import asyncio
import random
import re
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import aiohttp
import uvloop

from benchmarks.machine import describe
from benchmarks.timing_trials import (
    INSTRUCTION,
    TENANTS,
    Trial,
    cost_of_hold,
    hits_and_misses,
    opening_for,
    prompt_with,
    run_trials,
    time_request,
    timings_of,
)
from cachewall.dialects.token_estimates import estimate_tokens
from cachewall.probes.prompts import prose
from cachewall.walls.curves import UNCALIBRATED
from tests.support.deployment import ADMIN, Deployment
from tests.support.engine import Engine
from tests.support.requests import PATHS, with_part
from tests.support.stopwatch import judge

PROMPT_SIZES = (500, 2000, 20_000, 100_000, 200_000)
NOISE = 0.07  # the standard deviation of the logarithm of a time
TRIALS_AT_ONCE = 25
CALIBRATION_WAIT_S = 60


class Latency(NamedTuple):
    """How long a provider takes to send the first token."""

    fixed_s: float
    token_s: float
    squared_token_s: float = 0

    def prefill_s(self, tokens: int) -> float:
        """Return the part of the time that depends on the size of the prompt."""
        return self.token_s * tokens + self.squared_token_s * tokens**2

    def __str__(self) -> str:
        text = f"{self.fixed_s} s + {self.token_s * 1e6:.0f} µs a token"
        if self.squared_token_s:
            text += " + a quadratic part"
        return text


LATENCIES = (
    Latency(fixed_s=0.2, token_s=1e-5),
    Latency(fixed_s=0.5, token_s=2e-5, squared_token_s=1e-10),
    Latency(fixed_s=1, token_s=4e-5),
)


class HostedApi(Engine):
    """A stand-in provider. The gateway sends it no salt, so it has one cache for all."""

    def __init__(self, latency: Latency) -> None:
        super().__init__(2**20)
        self.latency = latency
        self.gap_s = 0.01

    def prefill_seconds(self, tokens: int, cached: int) -> float:
        """Return the time to the first token, with noise."""
        seconds = self.latency.fixed_s + self.latency.prefill_s(tokens) - self.latency.prefill_s(cached)
        return seconds * random.lognormvariate(0, NOISE)


async def first_token_seconds(session: aiohttp.ClientSession, url: str, tenant: str, text: str) -> float:
    """Send the text once, and return the time to its first token."""
    observed = await time_request(session, url, tenant, text + INSTRUCTION, stream=True)
    return observed["first token"]


async def seconds_to_prove(gateway, started: float) -> float:
    """Use three shapes as a tenant with the default policy, and return how long it takes until all are proven."""
    for part in ("system", "tools", "schema"):
        await asyncio.to_thread(gateway.post, PATHS["chat"], "walled", json=with_part("chat", part, "A note."))
    while True:
        metrics = await asyncio.to_thread(gateway.admin, "/metrics")
        if re.search(r'level="apart".*tenant="walled"', metrics.text):
            return time.monotonic() - started
        await asyncio.sleep(5)


async def compare_hits_and_misses(session: aiohttp.ClientSession, url: str, prompt_tokens: int, count: int) -> str:
    """Return a line with the AUC of telling held hits from held misses by each observable, and the hold's cost."""
    opening = opening_for(prompt_tokens)
    await first_token_seconds(session, url, "raw", opening)

    def fresh_prompt() -> str:
        """Use the opening's words in a new order. A deadline follows the size, so another would pass for a leak."""
        words = opening.split()
        return prompt_with(" ".join(random.sample(words, len(words))), prompt_tokens)

    def repeated_prompt() -> str:
        return prompt_with(opening, prompt_tokens)

    trials = hits_and_misses("held", repeated_prompt, fresh_prompt, count)
    trials += [Trial("raw miss", "raw", fresh_prompt, stream=True)] * (count // 4)
    timings = await run_trials(session, url, trials, TRIALS_AT_ONCE)
    held = timings_of("held", timings)

    cells = []
    for observable in sorted(held["hit"]):
        auc = judge(held["hit"][observable], held["miss"][observable]).auc
        cells.append(f"{observable} {auc:.2f}")
    return f"{prompt_tokens} tokens: {', '.join(cells)}; cost {cost_of_hold(held, timings['raw miss']):.2f}"


async def time_each_size(session: aiohttp.ClientSession, url: str) -> str:
    """Return a line with the time to the first token of a held miss of each size."""
    cells = []
    for prompt_tokens in PROMPT_SIZES:
        seconds = await first_token_seconds(session, url, "held", prose(prompt_tokens))
        cells.append(f"{prompt_tokens}: {seconds:.2f} s")
    return ", ".join(cells)


async def run_case(gateway, latency: Latency, options: argparse.Namespace) -> list[str]:
    """Follow one gateway from its first request until it is calibrated and proven, and return the lines to print."""
    lines = [str(latency)]
    async with aiohttp.ClientSession() as session:
        started = time.monotonic()
        proving = asyncio.create_task(seconds_to_prove(gateway, started))

        text = prose(2000)
        first_s = await first_token_seconds(session, gateway.url, "held", text)
        fixed_curve_s = UNCALIBRATED.deadline(estimate_tokens(text).high)
        lines.append(f"  first request, 2000 tokens: {first_s:.2f} s; fixed curve {fixed_curve_s:.2f} s")

        await asyncio.sleep(started + CALIBRATION_WAIT_S - time.monotonic())
        lines.append("  after a minute: " + await time_each_size(session, gateway.url))
        for prompt_tokens in options.tokens:
            lines.append("  " + await compare_hits_and_misses(session, gateway.url, prompt_tokens, options.trials))

        proven_after_s = await asyncio.wait_for(proving, timeout=900)
        lines.append(f"  three shapes proven after {proven_after_s:.0f} s")
    return lines


def start_gateway(stack: ExitStack, latency: Latency):
    """Start a stand-in with this latency, and a gateway in front of it."""
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    api = stack.enter_context(HostedApi(latency))
    tenants = TENANTS | {"walled": {}}
    deployment = Deployment(folder, api.url, kind="openai", tenants=tenants, settings={"admin": ADMIN})
    return stack.enter_context(deployment.serving())


def main() -> None:
    """Run every case at once, and print their results in order."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=500, help="how many hits and misses, streamed and again not")
    parser.add_argument("--tokens", type=int, nargs="+", default=[2000], help="the sizes of the prompts")
    options = parser.parse_args()
    print(describe())
    with ExitStack() as stack:
        gateways = {latency: start_gateway(stack, latency) for latency in LATENCIES}

        async def run_all() -> list[list[str]]:
            return await asyncio.gather(*(run_case(gateway, latency, options) for latency, gateway in gateways.items()))

        for lines in uvloop.run(run_all()):
            print("\n".join(lines))


if __name__ == "__main__":
    main()
