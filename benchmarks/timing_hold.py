"""Can a stopwatch tell a hit from a miss? Over real sockets, with no partition, with the hold off and on."""

import argparse
import asyncio
import json
import random
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import aiohttp
import uvloop

from benchmarks.machine import describe
from cachewall.probes.prompts import prose
from tests.support.deployment import UPSTREAM_KEY, Deployment, key_of
from tests.support.engine import Engine
from tests.support.model import MODEL
from tests.support.servers import CACHEWALL, eventually, free_port, process, status_of
from tests.support.stopwatch import judge

BARE = {"cache": {"partition": "none"}}
TENANTS = {"held": BARE, "raw": BARE | {"timing": "off"}}
SHARED_TEXTS = 30
OUTPUT = {"max_tokens": 4, "ignore_eos": True, "temperature": 0}


class NoisyEngine(Engine):
    slowdown = 1
    base_s = property(lambda self: self.slowdown * 0.05 * random.lognormvariate(0, 0.25), lambda self, _: None)
    token_s = property(lambda self: self.slowdown * 2e-4 * random.lognormvariate(0, 0.05), lambda self, _: None)


async def timed(session, url, tenant, text, stream) -> dict[str, float]:
    body = {"model": "chat", "messages": [{"role": "user", "content": text}], "stream": stream, **OUTPUT}
    started, tokens = time.perf_counter(), []
    async with session.post(f"{url}/v1/chat/completions", json=body, headers={"x-api-key": key_of(tenant)}) as reply:
        headers = time.perf_counter() - started
        reply.raise_for_status()
        async for line in reply.content:
            if b'"content":"' in line and b'"content":""' not in line:
                tokens.append(time.perf_counter() - started)
    end = time.perf_counter() - started
    if not stream:
        return {"whole": end}
    return {"headers": headers, "first token": tokens[0], "span": tokens[-1] - tokens[0], "end": end}


async def run(url, tenant, tokens, trials, at_once) -> dict[str, dict[str, list[float]]]:
    """A hit shares 95% of its prompt with one that the other tenant has sent."""
    observed, turns = {"hit": defaultdict(list), "miss": defaultdict(list)}, asyncio.Semaphore(at_once)
    # Texts differ by a few tokens, and so do their deadlines. With one shared text, that would pass for a leak.
    shared, rest = [prose(tokens * 19 // 20) for _ in range(SHARED_TEXTS)], " Repeat: one two three four five"

    async def one(kind: str, stream: bool) -> None:
        async with turns:
            text = f"{random.choice(shared) if kind == 'hit' else prose(tokens * 19 // 20)} {prose(tokens // 20)}{rest}"
            for name, seconds in (await timed(session, url, tenant, text, stream)).items():
                observed[kind][name].append(seconds)

    async with aiohttp.ClientSession() as session:
        for text in shared:
            await timed(session, url, "raw", text + rest, False)
        order = [(kind, stream) for kind in observed for stream in (True, False)] * trials
        await asyncio.gather(*(one(*trial) for trial in random.sample(order, len(order))))
    return observed


def report(name: str, observed, raw) -> None:
    cells = []
    for observable in ("headers", "first token", "span", "end", "whole"):
        auc, p_value = judge(observed["hit"][observable], observed["miss"][observable])
        cells.append(f"{observable} {auc:.2f} (p {p_value:.0e})")
    first = statistics.median(observed["hit"]["first token"] + observed["miss"]["first token"])
    miss = statistics.median(raw["miss"]["first token"])
    cost = f"raw miss {miss * 1000:.0f} ms" if observed is raw else f"cost {first / miss:.2f}"
    print(f"{name:34} {', '.join(cells)}; {cost}", flush=True)


def plot(runs, path: Path) -> None:
    import matplotlib.pyplot as pyplot

    figure, rows = pyplot.subplots(2, 1, figsize=(7, 3.6), sharex=True, layout="constrained")
    longest = max(sorted(run["miss"]["first token"])[-2] for run in runs) * 1050
    for axes, run, title in zip(rows, runs, ("Hold off", "Held"), strict=True):
        for kind, colour in (("hit", "#d95f02"), ("miss", "#1f6fb2")):
            axes.hist(
                [s * 1000 for s in run[kind]["first token"]],
                70,
                range=(0, longest),
                color=colour,
                alpha=0.6,
                label=kind,
            )
        axes.set_title(
            f"{title}: AUC {judge(run['hit']['first token'], run['miss']['first token']).auc:.2f}", loc="left"
        )
        axes.set_ylabel("requests")
        axes.spines[["top", "right"]].set_visible(False)
    rows[0].legend(frameon=False)
    rows[1].set_xlabel("milliseconds to the first token")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("upstream", choices=["stand-in", "backend"])
    parser.add_argument("--trials", type=int, default=250, help="of hits and of misses, streamed and again not")
    parser.add_argument("--tokens", type=int, nargs="+", default=[256, 1024])
    parser.add_argument("--plot", type=Path, help="of the last size")
    options = parser.parse_args()
    print(describe())
    with ExitStack() as stack:
        folder, engine = Path(stack.enter_context(tempfile.TemporaryDirectory())), None
        if options.upstream == "stand-in":
            engine = stack.enter_context(NoisyEngine(2048))
            engine.gap_s, url, kind = 0.01, engine.url, "vllm"
        else:
            url, kind = f"http://127.0.0.1:{(port := free_port())}", "cachewall"
            flags = ["--unsalted", "shared", "--served-model-name", "served", "--api-key", UPSTREAM_KEY, "--port", port]
            most = ["--max-model-len", 4 * max(options.tokens)]
            stack.enter_context(
                process([*CACHEWALL, "backend", "--model", MODEL, *flags, *most], folder / "backend.log")
            )
            eventually(lambda: status_of(url + "/readyz") == 200, timeout=240)
        deployment = Deployment(folder, url, kind=kind, tenants=TENANTS, walled=True)
        print(json.dumps(deployment.command("probe", "--json")["calibration"][0]["points"]))
        deployment.settings["upstreams"]["pool"]["probe_tokens_per_day"] = 0  # No calibration from here on.
        deployment.write_settings()
        gateway, at_once = stack.enter_context(deployment.serving()), 10 if engine else 1
        for tokens in options.tokens:
            raw = uvloop.run(
                run(gateway.url, "raw", tokens, options.trials if engine else min(40, options.trials), at_once)
            )
            report(f"{tokens} tokens, hold off", raw, raw)
            held = uvloop.run(run(gateway.url, "held", tokens, options.trials, at_once))
            report(f"{tokens} tokens, held", held, raw)
        if options.plot:
            plot([raw, held], options.plot)
        if engine:
            engine.slowdown = 1.5
            report(
                f"{tokens} tokens, held, 1.5x slower",
                uvloop.run(run(gateway.url, "held", tokens, options.trials, at_once)),
                raw,
            )


if __name__ == "__main__":
    main()
