"""Measure whether a stopwatch can tell a hit from a miss, with the hold off and on.

The requests go over real sockets, and there is no partition. A figure is the AUC of telling the two apart, where 0.5
is a guess.
"""

import argparse
import json
import random
import statistics
import tempfile
from collections import deque
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import aiohttp
import uvloop

from benchmarks.machine import describe
from benchmarks.timing_trials import (
    TENANTS,
    Timings,
    cost_of_hold,
    hits_and_misses,
    opening_for,
    prompt_with,
    run_trials,
    time_request,
    timings_of,
)
from tests.support.deployment import UPSTREAM_KEY, Deployment
from tests.support.engine import Engine
from tests.support.model import MODEL
from tests.support.servers import CACHEWALL, eventually, free_port, process, status_of
from tests.support.stopwatch import judge

WARM_OPENINGS = 20  # the most that wait for their hit; so many are sent before the trials start
TEMPLATE_TOKENS = 64  # or fewer
MIN_CONTROL_AUC = 0.9
MAX_RAW_TRIALS_ON_THE_BACKEND = 30  # With the hold off, few trials are enough to show the leak.


class Prompts:
    """Makes fresh prompts, and prompts that repeat the opening of an earlier one.

    Texts differ by a few tokens, and so do their deadlines. If the hits shared a few openings, that would pass for a
    leak. So each opening serves one miss and then one hit.
    """

    def __init__(self, prompt_tokens: int) -> None:
        self._prompt_tokens = prompt_tokens
        self._cached_openings: deque[str] = deque(maxlen=WARM_OPENINGS)

    def miss(self) -> str:
        """Return a prompt that nobody has sent."""
        opening = opening_for(self._prompt_tokens)
        self._cached_openings.append(opening)
        return prompt_with(opening, self._prompt_tokens)

    def hit(self) -> str:
        """Return a prompt with the opening of the oldest miss that has not been repeated."""
        opening = self._cached_openings[0]
        if len(self._cached_openings) > 1:
            self._cached_openings.popleft()
        return prompt_with(opening, self._prompt_tokens)


class Comparison(NamedTuple):
    """The timings of hits and of misses, with the hold off and on."""

    raw: dict[str, Timings]
    held: dict[str, Timings]


class NoisyEngine(Engine):
    """A stand-in engine whose prefill takes a time that varies at random."""

    def __init__(self) -> None:
        super().__init__(2048)
        self.gap_s = 0.01
        self.slowdown = 1.0

    def prefill_seconds(self, tokens: int, cached: int) -> float:
        """Return a fixed time plus a time for each token that is not cached, both with noise."""
        fixed_s = 0.05 * random.lognormvariate(0, 0.25)
        token_s = 2e-4 * random.lognormvariate(0, 0.05)
        return self.slowdown * (fixed_s + token_s * (tokens - cached))


def measure(url: str, prompt_tokens: int, trials: int, raw_trials: int, at_once: int) -> Comparison:
    """Fill the cache, and then time hits and misses with the hold off and on.

    The two sorts are shuffled together, so that a slow moment of the machine falls on both.
    """

    async def run() -> dict[str, Timings]:
        prompts = Prompts(prompt_tokens)
        all_trials = hits_and_misses("held", prompts.hit, prompts.miss, trials)
        all_trials += hits_and_misses("raw", prompts.hit, prompts.miss, raw_trials)
        async with aiohttp.ClientSession() as session:
            for _ in range(WARM_OPENINGS):
                await time_request(session, url, "raw", prompts.miss(), stream=False)
            return await run_trials(session, url, all_trials, at_once)

    timings = uvloop.run(run())
    return Comparison(raw=timings_of("raw", timings), held=timings_of("held", timings))


def print_row(name: str, timings: dict[str, Timings], remark: str) -> None:
    """Print how well each observable tells the hits from the misses."""
    cells = []
    for observable in ("headers", "first token", "span", "end", "whole"):
        auc, p_value = judge(timings["hit"][observable], timings["miss"][observable])
        cells.append(f"{observable} {auc:.2f} (p {p_value:.0e})")
    print(f"{name:34} {', '.join(cells)}; {remark}", flush=True)


def plot(raw: dict[str, Timings], held: dict[str, Timings], path: Path) -> None:
    """Draw histograms of the time to the first token, with the hold off and on."""
    import matplotlib.pyplot as pyplot

    # The axis ends just after the second slowest miss, so that one outlier does not squeeze the picture.
    axis_end_s = 1.05 * max(sorted(timings["miss"]["first token"])[-2] for timings in (raw, held))
    figure, (top, bottom) = pyplot.subplots(2, 1, figsize=(7, 3.6), sharex=True, layout="constrained")
    for axes, timings, title in ((top, raw, "Hold off"), (bottom, held, "Held")):
        for group, colour in (("hit", "#d95f02"), ("miss", "#1f6fb2")):
            times_ms = [seconds * 1000 for seconds in timings[group]["first token"]]
            axes.hist(times_ms, bins=70, range=(0, axis_end_s * 1000), color=colour, alpha=0.6, label=group)
        auc = judge(timings["hit"]["first token"], timings["miss"]["first token"]).auc
        axes.set_title(f"{title}: AUC {auc:.2f}", loc="left")
        axes.set_ylabel("requests")
        axes.spines[["top", "right"]].set_visible(False)
    top.legend(frameon=False)
    bottom.set_xlabel("milliseconds to the first token")
    figure.savefig(path, dpi=110)


def calibrated_deployment(folder: Path, upstream_url: str, kind: str) -> Deployment:
    """Write a gateway's configuration, calibrate its hold, and print the curve."""
    deployment = Deployment(folder, upstream_url, kind=kind, tenants=TENANTS)
    results = deployment.command("probe", "--json")
    print(json.dumps(results["calibration"][0]["points"]))
    return deployment


def compare(url: str, options: argparse.Namespace, *, raw_trials: int, at_once: int) -> None:
    """Print a row with the hold off and one with it on, for each size."""
    for tokens in options.tokens:
        raw, held = measure(url, tokens, options.trials, raw_trials, at_once)
        miss_ms = 1000 * statistics.median(raw["miss"]["first token"])
        print_row(f"{tokens} tokens, hold off", raw, f"raw miss {miss_ms:.0f} ms")
        if judge(raw["hit"]["first token"], raw["miss"]["first token"]).auc < MIN_CONTROL_AUC:
            raise SystemExit("Hits are hard to tell even with the hold off, so this run says nothing of the hold.")
        print_row(f"{tokens} tokens, held", held, f"cost {cost_of_hold(held, raw['miss']):.2f}")
    if options.plot:
        plot(raw, held, options.plot)


def run_on_stand_in(stack: ExitStack, folder: Path, options: argparse.Namespace) -> None:
    """Compare on a stand-in engine, and then again once it has become slower than the gateway expects."""
    engine = stack.enter_context(NoisyEngine())
    deployment = calibrated_deployment(folder, engine.url, "vllm")
    # With no more probes, the slowdown at the end meets a stale curve.
    deployment.settings["upstreams"]["pool"]["probe_tokens_per_day"] = 0
    deployment.write_settings()
    gateway = stack.enter_context(deployment.serving())
    compare(gateway.url, options, raw_trials=options.trials, at_once=10)

    engine.slowdown = 1.5
    tokens = options.tokens[-1]
    raw, held = measure(gateway.url, tokens, options.trials, options.trials, at_once=10)
    print_row(f"{tokens} tokens, held, 1.5x slower", held, f"cost {cost_of_hold(held, raw['miss']):.2f}")


def run_on_backend(stack: ExitStack, folder: Path, options: argparse.Namespace) -> None:
    """Compare on the bundled backend, with one cache for all and one request at a time."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [*CACHEWALL, "backend", "--model", MODEL, "--served-model-name", "served", "--port", port]
    command += ["--api-key", UPSTREAM_KEY, "--unsalted", "shared", "--max-model-len", 4 * max(options.tokens)]
    # The pool must keep every opening until its hit, beside what the probes leave there.
    command += ["--kv-tokens", 8 * WARM_OPENINGS * (max(options.tokens) + TEMPLATE_TOKENS)]
    stack.enter_context(process(command, folder / "backend.log"))
    eventually(lambda: status_of(f"{url}/readyz") == 200, timeout=240)

    deployment = calibrated_deployment(folder, url, "cachewall")
    gateway = stack.enter_context(deployment.serving())
    compare(gateway.url, options, raw_trials=min(MAX_RAW_TRIALS_ON_THE_BACKEND, options.trials), at_once=1)


def main() -> None:
    """Run the comparison on the chosen upstream."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("upstream", choices=["stand-in", "backend"])
    parser.add_argument("--trials", type=int, default=250, help="how many hits and misses, streamed and again not")
    parser.add_argument("--tokens", type=int, nargs="+", default=[256, 1024], help="the sizes of the prompts")
    parser.add_argument("--plot", type=Path, help="draw the last size's histograms to this file")
    options = parser.parse_args()
    print(describe())
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if options.upstream == "stand-in":
            run_on_stand_in(stack, folder, options)
        else:
            run_on_backend(stack, folder, options)


if __name__ == "__main__":
    main()
