"""Compare the cache hit rate of conversations on three replicas of the real backend with that on one."""

import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest.mock import patch

from benchmarks.machine import describe
from cachewall.upstreams.replicas import ReplicaPool
from cachewall_backend.engine.capacity import Capacity
from cachewall_backend.engine.engine import Engine
from cachewall_backend.engine.loading import load_engine
from cachewall_backend.settings import Settings
from tests.support.deployment import WALLS, Deployment
from tests.support.model import MODEL, serve_engine

TENANTS = 4
CONVERSATIONS = 16
CONVERSATIONS_AT_ONCE = 12
TURNS = 6
CAPACITY = Capacity(kv_tokens=12288, max_model_len=2048, max_running=16, max_queue=64, chunk_tokens=256)
WORDS = ["order", "invoice", "parcel", "refund", "late", "address", "account", "price", "week", "please", "help"]


def prose(seed: str, words: int) -> str:
    """Return that many random words, which are the same for the same seed."""
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def converse(gateway, number: int) -> None:
    """Hold one conversation. Every other one has a long system text."""
    tenant = f"t{number % TENANTS}"
    system_words = 180 if number % 2 else 30
    messages = [{"role": "system", "content": prose(tenant, system_words)}]
    for turn in range(TURNS):
        messages.append({"role": "user", "content": prose(f"{number}/{turn}", 40)})
        reply = gateway.chat(tenant, messages=messages, max_tokens=2, temperature=0)
        reply.raise_for_status()
        messages.append(reply.json()["choices"][0]["message"])


def hit_rate(loaded: Engine, replicas: int) -> float:
    """Run the conversations on that many fresh engines, and return the share of prompt tokens that were cached."""
    with ExitStack() as stack:
        urls = []
        for _ in range(replicas):
            engine = Engine(loaded.model, loaded.tokenizer, CAPACITY)
            urls.append(stack.enter_context(serve_engine(engine)).url)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        tenants = {f"t{number}": {} for number in range(TENANTS)}
        deployment = Deployment(folder, urls, kind="cachewall", tenants=tenants, without=WALLS)
        with deployment.running() as gateway, ThreadPoolExecutor(CONVERSATIONS_AT_ONCE) as threads:
            list(threads.map(partial(converse, gateway), range(CONVERSATIONS)))
        ledger = deployment.usage().values()
    cached_tokens = sum(row.cache_read_tokens for row in ledger)
    uncached_tokens = sum(row.uncached_tokens for row in ledger)
    return cached_tokens / (cached_tokens + uncached_tokens)


def random_routing():
    """Return a patch under which the gateway picks replicas at random."""
    rng = random.Random(0)

    def random_order(pool, replicas, affinity):
        return rng.sample(replicas, len(replicas))

    return patch.object(ReplicaPool, "rank", random_order)


def main() -> None:
    """Print the hit rate on one replica, on three, and on three that are chosen at random."""
    loaded = load_engine(Settings(MODEL, kv_tokens=16, device="cpu"))
    rates = {"one replica": hit_rate(loaded, 1), "three": hit_rate(loaded, 3)}
    with random_routing():
        rates["three, chosen at random"] = hit_rate(loaded, 3)
    print(describe())
    for name, rate in rates.items():
        print(f"{name:26}{rate:6.1%} of prompt tokens from cache, {rate / rates['one replica']:6.1%} of one")


if __name__ == "__main__":
    main()
