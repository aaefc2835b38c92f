"""Telling hits from misses by their times, and replaying made-up or recorded times through the real hold."""

import asyncio
import random
import selectors
from types import SimpleNamespace
from typing import NamedTuple

from scipy import stats

from cachewall.config.settings import HoldSettings
from cachewall.proxy.hold import Holds
from cachewall.proxy.hold_terms import HoldTerms
from cachewall.proxy.outlet import Outlet
from cachewall.walls.curves import fit


class Judgement(NamedTuple):
    auc: float  # the chance that a hit is the quicker of a pair
    p_value: float  # Kolmogorov-Smirnov, two-sided


def judge(hits, misses):
    hits, misses = ([round(seconds, 6) for seconds in sample] for sample in (hits, misses))
    return Judgement(
        stats.mannwhitneyu(misses, hits).statistic / len(hits) / len(misses), stats.ks_2samp(hits, misses).pvalue
    )


class VirtualLoop(asyncio.SelectorEventLoop):
    """Its clock jumps to the next timer."""

    def __init__(self):
        self.now = 0.0
        loop = self

        class Selector(selectors.DefaultSelector):
            def select(self, timeout=None):
                loop.now += timeout
                return []

        super().__init__(Selector())

    def time(self):
        return self.now


class Seen(NamedTuple):
    """Seconds from dispatch, as a tenant would measure them."""

    pieces: list
    end: float
    error: Exception | None


class Bench:
    """One tenant, one route and the real outlets, on a virtual clock."""

    def __init__(self, cold_seconds, *, held=True, seed=0, dither=None, bounds=None):
        self.loop = VirtualLoop()
        self.curve = fit((1000, 1000, seconds) for seconds in cold_seconds)
        self.holds = Holds(self.loop.time, dither or random.Random(seed).random)
        self.overruns = []
        self._held = held
        self._rules = SimpleNamespace(settings=SimpleNamespace(hold=bounds or HoldSettings()))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.loop.close()

    def run(self, *args, **options):
        return self.loop.run_until_complete(self.request(*args, **options))

    async def request(self, first_s, gaps=(), *, stream=True, error=None, tenant="a", size=10):
        started, pieces, failure = self.loop.time(), [], None

        async def events(data):
            pieces.append(self.loop.time() - started)

        async def upstream():
            builder = SimpleNamespace(
                generated=False, generated_unseen=False, output_tokens=0, envelope=SimpleNamespace(assemble=not stream)
            )
            await asyncio.sleep(first_s)
            builder.generated = True
            for gap in gaps:
                await outlet.write(b"x" * size, builder)
                await asyncio.sleep(gap)
            if error:
                raise error

        exchange = SimpleNamespace(tenant=tenant, rules=self._rules, release=int, reply=SimpleNamespace(events=events))
        terms = HoldTerms(self.curve.deadline(1000))
        outlet = self.holds.outlet(exchange, "chat", terms, self.overruns.append) if self._held else Outlet(exchange)
        try:
            await outlet.deliver(upstream)
        except Exception as raised:  # noqa: BLE001
            failure = raised
        return Seen(pieces, self.loop.time() - started, failure)
