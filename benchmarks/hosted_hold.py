"""The hold with default settings, on stand-ins that have a hosted API's latency. Over real sockets, in real time.

Each case is a gateway of its own. They run side by side, since they mostly wait.
"""

import argparse
import asyncio
import random
import re
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import aiohttp
import uvloop

from benchmarks.machine import describe
from benchmarks.timing_hold import BARE, timed
from cachewall.dialects.transcript import estimate_tokens
from cachewall.probes.prompts import prose
from cachewall.walls.curves import UNCALIBRATED
from tests.support.deployment import ADMIN, Deployment
from tests.support.engine import Engine, tokens_of
from tests.support.requests import PATHS, with_part
from tests.support.stopwatch import judge

SIZES = (500, 2000, 20_000, 100_000, 200_000)
NOISE = 0.07  # the standard deviation of the logarithm of a time
REPEAT = " Repeat: one two three four five"


class Latency(NamedTuple):
    fixed: float
    slope: float
    bend: float = 0

    def cold(self, tokens: int) -> float:
        return self.fixed + self.slope * tokens + self.bend * tokens**2

    def __str__(self) -> str:
        return f"{self.fixed} s + {self.slope * 1e6:.0f} µs a token" + " + a quadratic part" * bool(self.bend)


CASES = (Latency(0.2, 1e-5), Latency(0.5, 2e-5, 1e-10), Latency(1, 4e-5))


class HostedApi(Engine):
    """One cache for all, which a salt does not part."""

    def __init__(self, latency: Latency) -> None:
        super().__init__(2**20)
        self.latency, self.gap_s = latency, 0.01

    def prefill_seconds(self, tokens: int, cached: int) -> float:
        seconds = self.latency.cold(tokens) - self.latency.cold(cached) + self.latency.fixed
        return seconds * random.lognormvariate(0, NOISE)


async def first_token(session, url, tenant, text) -> float:
    return (await timed(session, url, tenant, text + REPEAT, True))["first token"]


async def seconds_to_prove(gateway, started: float) -> float:
    """From the first use of three shapes until none of them is held."""
    for part in ("system", "tools", "schema"):
        await asyncio.to_thread(gateway.post, PATHS["chat"], "walled", json=with_part("chat", part, "A note."))
    apart = re.compile(r'level="apart".*tenant="walled"')
    while not apart.search((await asyncio.to_thread(gateway.admin, "/metrics")).text):  # noqa: ASYNC110
        await asyncio.sleep(5)
    return time.monotonic() - started


async def compare(session, url, tokens: int, trials: int) -> tuple[dict[str, float], float]:
    """The AUC of each observable, and the cost. A hit shares 95% of its prompt with another tenant's."""
    shared, turns = prose(tokens * 19 // 20), asyncio.Semaphore(25)
    observed = {kind: defaultdict(list) for kind in ("hit", "miss", "raw miss")}

    async def one(kind: str, stream: bool) -> None:
        async with turns:
            text = f"{shared if kind == 'hit' else prose(tokens * 19 // 20)} {prose(tokens // 20)}{REPEAT}"
            seen = await timed(session, url, "raw" if kind == "raw miss" else "held", text, stream)
        for name, seconds in seen.items():
            observed[kind][name].append(seconds)

    await first_token(session, url, "raw", shared)
    order = [(kind, stream) for kind in ("hit", "miss") for stream in (True, False)] * trials
    order += [("raw miss", True)] * (trials // 4)
    await asyncio.gather(*(one(*trial) for trial in random.sample(order, len(order))))
    hits, misses, raw = observed.values()
    held = statistics.median(hits["first token"] + misses["first token"])
    return {name: judge(hits[name], misses[name]).auc for name in sorted(hits)}, held / statistics.median(
        raw["first token"]
    )


async def sweep(session, url, latency: Latency) -> str:
    """When a miss of each size begins, and that as a share of its bound."""
    cells = []
    for size in SIZES:
        text = prose(size)
        tokens = len(tokens_of({"prompt": text}))
        seconds = await first_token(session, url, "held", text)
        cells.append(f"{size}: {seconds:.2f} s ({seconds / (2 * latency.cold(tokens) + 2):.0%})")
    return ", ".join(cells)


async def run_case(gateway, latency: Latency, tokens: list[int], trials: int) -> list[str]:
    async with aiohttp.ClientSession() as session:
        started = time.monotonic()
        proving = asyncio.create_task(seconds_to_prove(gateway, started))
        first = await first_token(session, gateway.url, "held", text := prose(2000))
        fixed = UNCALIBRATED.deadline(estimate_tokens(text))
        lines = [f"{latency}", f"  first request, 2000 tokens: {first:.2f} s; fixed curve {fixed:.2f} s"]
        await asyncio.sleep(started + 60 - time.monotonic())
        lines.append(f"  after a minute, of twice cold plus 2 s: {await sweep(session, gateway.url, latency)}")
        for size in tokens:
            aucs, cost = await compare(session, gateway.url, size, trials)
            figures = ", ".join(f"{name} {auc:.2f}" for name, auc in aucs.items())
            lines.append(f"  {size} tokens: {figures}; cost {cost:.2f}")
        return [*lines, f"  three shapes proven after {await asyncio.wait_for(proving, 900):.0f} s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=500, help="of hits and of misses, streamed and again not")
    parser.add_argument("--tokens", type=int, nargs="+", default=[2000])
    options = parser.parse_args()
    print(describe())
    tenants = {"held": BARE, "raw": BARE | {"timing": "off"}, "walled": {}}
    with ExitStack() as stack:
        gateways = []
        for latency in CASES:
            folder, api = (
                Path(stack.enter_context(tempfile.TemporaryDirectory())),
                stack.enter_context(HostedApi(latency)),
            )
            deployment = Deployment(
                folder, api.url, kind="openai", tenants=tenants, walled=True, settings={"admin": ADMIN}
            )
            gateways.append(stack.enter_context(deployment.serving()))

        async def run_all() -> list[list[str]]:
            cases = zip(gateways, CASES, strict=True)
            return await asyncio.gather(*(run_case(*case, options.tokens, options.trials) for case in cases))

        for lines in uvloop.run(run_all()):
            print(*lines, sep="\n")


if __name__ == "__main__":
    main()
