"""The cache hit rate of multi-turn conversations on three replicas of the real backend, against one."""

import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

from benchmarks.machine import describe
from cachewall.upstreams.fleet import Fleet
from cachewall_backend.engine.capacity import Capacity
from cachewall_backend.engine.engine import Engine
from cachewall_backend.engine.loading import load_engine
from cachewall_backend.settings import Settings
from tests.support.deployment import Deployment
from tests.support.model import MODEL, serve_engine

TENANTS, CONVERSATIONS, TURNS, AT_ONCE = 4, 16, 6, 12
WORDS = ["order", "invoice", "parcel", "refund", "late", "address", "account", "price", "week", "please", "help"]


def prose(seed: str, words: int) -> str:
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def converse(gateway, number: int) -> None:
    tenant = f"t{number % TENANTS}"
    messages = [{"role": "system", "content": prose(tenant, 180 if number % 2 else 30)}]
    for turn in range(TURNS):
        messages.append({"role": "user", "content": prose(f"{number}/{turn}", 40)})
        reply = gateway.chat(tenant, messages=messages, max_tokens=2, temperature=0)
        messages.append(reply.raise_for_status().json()["choices"][0]["message"])


def hit_rate(loaded, replicas: int) -> float:
    with ExitStack() as stack:
        engines = [Engine(loaded.model, loaded.tokenizer, Capacity(12288, 2048, 16, 64, 256)) for _ in range(replicas)]
        urls = [stack.enter_context(serve_engine(engine)).url for engine in engines]
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        deployment = Deployment(folder, urls, kind="cachewall", tenants={f"t{i}": {} for i in range(TENANTS)})
        with deployment.running() as gateway, ThreadPoolExecutor(AT_ONCE) as threads:
            list(threads.map(lambda number: converse(gateway, number), range(CONVERSATIONS)))
        rows = deployment.usage().values()
    return sum(row.cache_read_tokens for row in rows) / sum(row.cache_read_tokens + row.uncached_tokens for row in rows)


def main() -> None:
    loaded = load_engine(Settings(MODEL, kv_tokens=16, device="cpu"))
    one, three = hit_rate(loaded, 1), hit_rate(loaded, 3)
    shuffle = random.Random(0)
    with patch.object(Fleet, "order", lambda self, replicas, affinity: shuffle.sample(replicas, len(replicas))):
        blind = hit_rate(loaded, 3)
    print(describe())
    for name, rate in (("one replica", one), ("three", three), ("three, chosen at random", blind)):
        print(f"{name:26}{rate:6.1%} of prompt tokens from cache, {rate / one:6.1%} of one")


if __name__ == "__main__":
    main()
