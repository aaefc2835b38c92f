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
from cachewall.proxy.reply_writer import ReplyWriter
from cachewall.sharing.resources import Resources, Sharing
from cachewall.walls.curve_fitting import fit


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


SHARING = Sharing()


class TimedClient:
    """Stands for the client's side of a request, and notes when each write reaches it."""

    def __init__(self, loop, bounds=None):
        self.snapshot = SimpleNamespace(settings=SimpleNamespace(hold=bounds or HoldSettings()))
        self.log = SimpleNamespace()
        self.resources = Resources(SHARING, "a")
        self.writes = []
        self._loop = loop

    async def write_events(self, events, tokens_so_far):
        self.writes.append(self._loop.time())


class Bench:
    """One tenant, one route and the real reply writers, on a virtual clock."""

    def __init__(self, cold_seconds, *, held=True, seed=0, dither=None, bounds=None):
        self.loop = VirtualLoop()
        self.curve = fit((1000, 1000, seconds) for seconds in cold_seconds)
        self.holds = Holds(self.loop.time, dither or random.Random(seed).random)
        self.overruns = []
        self._held = held
        self._bounds = bounds

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.loop.close()

    def run(self, *args, **options):
        return self.loop.run_until_complete(self.request(*args, **options))

    async def request(self, first_s, gaps=(), *, stream=True, error=None, tenant="a", size=10):
        started, failure = self.loop.time(), None
        client = TimedClient(self.loop, self._bounds)

        async def upstream():
            builder = SimpleNamespace(
                has_first_token=False,
                has_textless_token=False,
                output_tokens=0,
                context=SimpleNamespace(assemble=not stream),
            )
            await asyncio.sleep(first_s)
            builder.has_first_token = True
            for gap in gaps:
                await writer.write(b"x" * size, builder)
                await asyncio.sleep(gap)
            if error:
                raise error

        terms = HoldTerms(self.curve.deadline(1000))
        writer = ReplyWriter(client)
        if self._held:
            writer = self.holds.new_writer(client, tenant, "chat", terms, self.overruns.append)
        try:
            await writer.deliver(upstream)
        except Exception as raised:  # noqa: BLE001
            failure = raised
        return Seen([moment - started for moment in client.writes], self.loop.time() - started, failure)
