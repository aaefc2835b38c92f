"""Compare one cache for all, a partition for each tenant, and a public prefix, when all tenants send one long prompt.

Each tenant sends the prompt once, with a question of its own. The cost comes from the ledger of a priced stand-in. The
first token and the KV pages come from the real backend, on which the three ways take turns.
"""

import argparse
import logging
import math
import statistics
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from matplotlib.figure import Figure

from benchmarks.machine import describe
from benchmarks.routing_hits import prose
from cachewall.probes import scheduler
from cachewall_backend.engine.capacity import Capacity
from cachewall_backend.engine.engine import Engine
from cachewall_backend.engine.loading import load_engine
from cachewall_backend.settings import Settings
from tests.support.deployment import Caller, Deployment
from tests.support.engine import Engine as StandInEngine
from tests.support.model import MODEL, serve_engine

SHARED, PARTITIONED, PUBLIC = "one cache for all", "partitioned", "public prefix"
WAYS = (SHARED, PARTITIONED, PUBLIC)
PRICES = {"input": 2.5, "cache_read": 0.25}
CONTEXT_TOKENS = 8192
SPARE_TOKENS = 64  # for each tenant, beside its question


class Workload(NamedTuple):
    """What the tenants send. Each word is one token."""

    tenants: int
    prompt_tokens: int
    question_tokens: int

    @property
    def system(self) -> str:
        """The long prompt that all tenants send."""
        return prose("system", self.prompt_tokens)

    def messages(self, tenant: int) -> list[dict]:
        """Return one tenant's conversation."""
        question = prose(f"question {tenant}", self.question_tokens)
        return [{"role": "system", "content": self.system}, {"role": "user", "content": question}]


def start_gateway(stack: ExitStack, url: str, kind: str, way: str, workload: Workload) -> Caller:
    """Start a gateway with default settings, and wait for its proofs. With one cache for all, tenants are observed."""
    model = {"upstream": "pool", "name": "served", "prices": PRICES, "dialects": ["chat"]}
    if way == PUBLIC:
        model["public_prefixes"] = {"support": {"system": workload.system}}
    tenants = {
        f"t{number}": {"profile": "observe" if way == SHARED else "standard"} for number in range(workload.tenants)
    }
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    deployment = Deployment(folder, url, kind=kind, tenants=tenants, settings={"models": {"chat": model}})
    gateway = stack.enter_context(deployment.running())
    gateway.wait_for_proofs(timeout=600)
    return gateway


def cost_on_stand_in(way: str, workload: Workload) -> float:
    """Return what the ledger says that all the prompts cost."""
    with ExitStack() as stack:
        engine = stack.enter_context(StandInEngine(CONTEXT_TOKENS))
        gateway = start_gateway(stack, engine.url, "vllm", way, workload)
        for tenant in range(workload.tenants):
            gateway.chat(f"t{tenant}", messages=workload.messages(tenant), max_tokens=1).raise_for_status()
        gateway.deployment.counts(1, f"t{workload.tenants - 1}")
        return sum(row.cost_nanos for row in gateway.deployment.usage().values()) / 1e9


def first_token_seconds(gateway: Caller, workload: Workload, tenant: int) -> float:
    """Time a request for one token."""
    messages = workload.messages(tenant)
    started = time.perf_counter()
    gateway.chat(f"t{tenant}", messages=messages, max_tokens=1).raise_for_status()
    return time.perf_counter() - started


def on_backend(workload: Workload, partitioned_tenants: int) -> tuple[dict[str, float], dict[str, float]]:
    """Return the median time to the first token, and the pages in use. Partitioned pages are scaled to all tenants."""
    loaded = load_engine(Settings(MODEL, kv_tokens=16, device="cpu"))
    tenants = {SHARED: workload.tenants, PARTITIONED: partitioned_tenants, PUBLIC: workload.tenants}
    seconds = {way: [] for way in WAYS}
    with ExitStack() as stack:
        engines, gateways = {}, {}
        for way in WAYS:
            copies = tenants[way] if way == PARTITIONED else 1
            kv_tokens = copies * CONTEXT_TOKENS + tenants[way] * (workload.question_tokens + SPARE_TOKENS)
            capacity = Capacity(kv_tokens // 16 * 16, CONTEXT_TOKENS, 16, 64, chunk_tokens=256, cache_seconds=86400)
            engine = engines[way] = Engine(loaded.model, loaded.tokenizer, capacity)
            backend = stack.enter_context(serve_engine(engine, unsalted="shared"))
            gateways[way] = start_gateway(stack, backend.url, "cachewall", way, workload)
            engine.call_between_steps(partial(engine.scheduler.pool.expire, -math.inf)).result()  # the probes' pages

        for tenant in range(workload.tenants):
            for way in WAYS if tenant % 2 else reversed(WAYS):
                if tenant < tenants[way]:
                    seconds[way].append(first_token_seconds(gateways[way], workload, tenant))
        pages = {way: engines[way].scheduler.pool.counts().cached * workload.tenants / tenants[way] for way in WAYS}
    return {way: statistics.median(seconds[way]) for way in WAYS}, pages


def plot(results: dict[str, dict[str, float]], title: str, path: Path) -> None:
    """Draw each measure as a multiple of what one cache for all takes."""
    figure = Figure(figsize=(9, 2.4), layout="constrained")
    figure.suptitle(title)
    for axes, (measure, values) in zip(figure.subplots(1, len(results), sharey=True), results.items(), strict=True):
        ratios = [values[way] / values[SHARED] for way in WAYS]
        bars = axes.barh(WAYS, ratios, color=["0.6", "tab:red", "tab:blue"])
        axes.bar_label(bars, fmt="%.2f\N{MULTIPLICATION SIGN}", padding=3)
        axes.set(title=measure, xlim=(0, 1.35 * max(ratios)), xticks=[], ylim=(len(WAYS) - 0.5, -0.5))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    """Print the three measures for each way, and plot them."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tenants", type=int, default=200)
    parser.add_argument("--prompt-tokens", type=int, default=6000)
    parser.add_argument("--question-tokens", type=int, default=200)
    parser.add_argument(
        "--partitioned-tenants", type=int, default=3, help="how many of them run partitioned on the backend"
    )
    parser.add_argument("--plot", type=Path, default=Path("public-prefix.png"), metavar="FILE")
    options = parser.parse_args()
    workload = Workload(options.tenants, options.prompt_tokens, options.question_tokens)
    logging.getLogger("cachewall").setLevel(logging.ERROR)

    with patch.object(scheduler, "FIRST_SCHEDULED_S", math.inf):  # No canary probe is to come between the requests.
        costs = {way: cost_on_stand_in(way, workload) for way in WAYS}
        seconds, pages = on_backend(workload, min(options.partitioned_tenants, options.tenants))
    results = {"Cost of the prompts": costs, "Median first token": seconds, "KV pages in use": pages}
    print(describe())
    for measure, values in results.items():
        cells = [f"{way} {values[way]:,.3f} ({values[way] / values[SHARED]:.2f}x)" for way in WAYS]
        print(f"{measure:21}{'   '.join(cells)}")
    title = f"{workload.tenants} tenants, a prompt of {workload.prompt_tokens:,} tokens"
    plot(results, f"{title} and a question of {workload.question_tokens}", options.plot)


if __name__ == "__main__":
    main()
