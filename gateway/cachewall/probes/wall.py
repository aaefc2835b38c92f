"""The wall probe: does a stranger get a hit on what an owner has sent?

In a trial, an owner sends a request until it hits its own cache, and then a stranger sends the same request once. A
proof is ten or more trials, spread over the layouts of one path and shape.
"""

import asyncio
import math
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

from cachewall.dialects import forms
from cachewall.dialects.shapes import Json
from cachewall.probes.budget import OutOfBudgetError
from cachewall.probes.sender import Sender, new_partition, why_not
from cachewall.probes.specimens import Sizes, Specimen, request_for, specimens_of
from cachewall.proxy.relay import UpstreamWordsError
from cachewall.state.facts import Verdict
from cachewall.upstreams.kinds import Kind
from cachewall.walls.partition import Partition
from cachewall_wire.errors import ApiError

TRIALS = 10

_LEAST_TRIALS_OF_A_LAYOUT = 2  # one streamed, and one not
_MOST_GROWTH = 4  # of the prompt, until the owner hits
_SLACK_TOKENS = 8  # that two markers or two nonces may share by chance
_MORE_CONTROLS = 3
_MOST_BROKEN_CONNECTIONS = 3
_MOST_RATE_LIMITS, _LONGEST_WAIT_S = 8, 30
_FIXES = {
    "salt": "upgrade the engine, check `kind`, and look for a proxy that drops the salt; the marker is used meanwhile",
    "marker": "use an engine with a salt, a chat template that starts with the system text, or an account for each "
    "tenant; replies are held meanwhile",
}

Turn = Callable[[], AbstractAsyncContextManager[object]]


class Result(NamedTuple):
    verdict: Verdict
    evidence: str
    fix: str = ""
    transient: bool = False
    layouts: tuple[str, ...] = ()
    steady_counts: bool | None = None


class _LeakError(Exception):
    """A stranger hit. The message is the evidence."""


class _NoHitError(Exception):
    """The owner did not hit its own cache, so a stranger's miss would show nothing."""


class _RefusedError(Exception):
    """The upstream does not take a request of this form. The message says how it answered."""


def proof_tokens(kind: Kind) -> int:
    """About what one proof takes."""
    return (2 * (TRIALS + 2) + 4 * kind.warm_sends) * (_long_tokens(kind) + 100)


async def prove(sender: Sender, mechanism: str, shape: str, turn: Turn = nullcontext) -> Result:
    """Each trial runs within a `turn()`, so that no other probe evicts what the owner has cached."""
    kind = sender.route.kind
    sizes = Sizes(_long_tokens(kind), everywhere=mechanism == "marker" and kind.self_hosted)
    proof = _Proof(sender, mechanism, shape, turn, sizes)
    try:
        if sender.budget.left < proof_tokens(kind):
            raise OutOfBudgetError
        result = await proof.run()
    except OutOfBudgetError:
        result = Result(
            "inconclusive", "too little is left of today's probe budget", "raise probe_tokens_per_day", True
        )
    except ApiError as error:
        result = Result("inconclusive", why_not(error), "check the replica, its URL and its key", True)
    return result._replace(steady_counts=proof.steady_counts)


def _long_tokens(kind: Kind) -> int:
    return kind.least_cached_tokens * 9 // 8 + 24


@dataclass
class _Warmed:
    """A request that its owner has sent."""

    specimen: Specimen
    request: Json
    owner: Partition
    prompt_tokens: int
    fresh_tokens: int  # the most that a request which nobody had sent got from the cache: the template's opening


@dataclass
class _Proof:
    sender: Sender
    mechanism: str
    shape: str
    turn: Turn
    sizes: Sizes
    steady_counts: bool | None = None
    trials: dict[str, int] = field(default_factory=dict)  # by layout
    left_out: dict[str, str] = field(default_factory=dict)  # by layout: why
    block_tokens: int = 0  # Every hit so far is a multiple of this.
    broken_connections: int = 0
    rate_limits: int = 0

    async def run(self) -> Result:
        kind = self.sender.route.kind
        try:
            await self._try_every_layout()
            # A stranger can hit a text only if it fills a block of the cache, which may be larger than the kind's.
            if self.sizes.everywhere and kind.self_hosted and self.block_tokens + _SLACK_TOKENS > self.sizes.tokens:
                self.sizes = self.sizes._replace(tokens=self.block_tokens * 9 // 8 + 24)
                await self._try_every_layout()
        except _LeakError as leak:
            return Result("broken", str(leak), _FIXES[self.mechanism])
        except _RefusedError as refusal:
            return Result("not served", str(refusal))
        except _NoHitError:
            fix = kind.cache_report or "check that the upstream caches prompts and reports it"
            return Result("inconclusive", "the owner did not hit its own cache", fix)
        evidence = f"the owner hit {sum(self.trials.values())} times, and a stranger never"
        evidence += "".join(f"; held in the layout `{layout}`, where {why}" for layout, why in self.left_out.items())
        return Result("proven", evidence, layouts=tuple(self.trials))

    async def _try_every_layout(self) -> None:
        layouts, self.trials, self.left_out = self.sender.dialect.layouts, {}, {}
        failures: list[Exception] = []
        for at, layout in enumerate(layouts):
            wanted = math.ceil((TRIALS - sum(self.trials.values())) / (len(layouts) - at))
            try:
                await self._try_layout(layout, max(_LEAST_TRIALS_OF_A_LAYOUT, wanted))
            except (_LeakError, _NoHitError, _RefusedError) as failure:
                if self._ends_the_proof(failure, layout):
                    raise
                failures.append(failure)
                self.trials.pop(layout, None)
                self.left_out[layout] = str(failure) or "the owner did not hit its own cache"
        if not self.trials:
            raise failures[0]
        if (missing := TRIALS - sum(self.trials.values())) > 0:
            await self._try_layout(next(iter(self.trials)), missing)

    def _ends_the_proof(self, failure: Exception, layout: str) -> bool:
        """The marker makes no promise for what only the system text covers, nor for where a template puts an image."""
        if isinstance(failure, _LeakError):
            return self.mechanism == "salt" or not (layout == forms.BEHIND_SYSTEM or self.shape == "media")
        return layout == self.sender.dialect.layouts[0]

    async def _try_layout(self, layout: str, trials: int) -> None:
        """Start again with longer text if the owner does not hit, and with fresh text if a connection breaks."""
        done = 0
        while done < trials:
            try:
                warmed = await self._warm(layout)
                while done < trials:
                    await self._trial(warmed, stream=self.trials.get(layout, 0) % 2 == 0)
                    done += 1
                    self.trials[layout] = self.trials.get(layout, 0) + 1
            except _NoHitError:
                self._grow()
            except ApiError as error:
                self.broken_connections += 1
                if type(error) is not ApiError or self.broken_connections > _MOST_BROKEN_CONNECTIONS:
                    raise

    def _grow(self) -> None:
        kind = self.sender.route.kind
        if self.shape in ("tools", "schema") and not (self.sizes.everywhere or kind.self_hosted):
            self.sizes = self.sizes._replace(everywhere=True)  # The provider may leave that part out of its prompt.
        elif self.sizes.tokens < _MOST_GROWTH * _long_tokens(kind):
            self.sizes = self.sizes._replace(tokens=2 * self.sizes.tokens)
        else:
            raise _NoHitError

    async def _warm(self, layout: str) -> _Warmed:
        """Send the first form of the layout that the upstream takes. llama.cpp refuses with 500 as well."""
        refusal = ""
        for specimen in specimens_of(self.sender, self.mechanism, self.shape, layout):
            try:
                async with self.turn():
                    return await self._fresh(specimen)
            except UpstreamWordsError as error:
                is_basic = (self.shape, layout) == ("plain", self.sender.dialect.layouts[0])
                may_be_refusal = error.code == "upstream_error" and not is_basic and self.sender.route.kind.self_hosted
                if error.status not in (400, 404, 405, 422) and not may_be_refusal:
                    raise
                refusal = why_not(error)
        raise _RefusedError(refusal)

    async def _fresh(self, specimen: Specimen) -> _Warmed:
        warmed = _Warmed(specimen, request_for(self.sender, specimen, self.sizes), new_partition(), 0, 0)
        warmed.prompt_tokens, warmed.fresh_tokens = await self._send(warmed, warmed.owner, stream=True)
        return warmed

    async def _trial(self, warmed: _Warmed, *, stream: bool) -> None:
        async with self.turn():
            await self._until_the_owner_hits(warmed, stream=stream)
            _, cached = await self._send(warmed, new_partition(), stream=stream)
            for _ in range(_MORE_CONTROLS):  # It may be only the template's own opening.
                if cached > warmed.fresh_tokens + _SLACK_TOKENS:
                    warmed.fresh_tokens = max(warmed.fresh_tokens, (await self._fresh(warmed.specimen)).fresh_tokens)
        if cached > warmed.fresh_tokens + _SLACK_TOKENS:
            raise _LeakError(f"a stranger got {cached} cached tokens; a fresh prompt gets {warmed.fresh_tokens}")

    async def _until_the_owner_hits(self, warmed: _Warmed, *, stream: bool) -> None:
        for _ in range(self.sender.route.kind.warm_sends + 2):
            prompt, cached = await self._send(warmed, warmed.owner, stream=stream)
            if prompt and warmed.prompt_tokens and (cached > warmed.fresh_tokens or prompt != warmed.prompt_tokens):
                self.steady_counts = prompt == warmed.prompt_tokens and self.steady_counts is not False
            # Most of a long text, and so more than the template's opening, which every prompt may find.
            if cached > warmed.fresh_tokens + _SLACK_TOKENS and cached >= self.sizes.tokens // 2:
                self.block_tokens = math.gcd(self.block_tokens, cached)
                return
        raise _NoHitError

    async def _send(self, warmed: _Warmed, partition: Partition, *, stream: bool) -> tuple[int, int]:
        """The tokens of the prompt, and those of them that came from the cache."""
        walls = self.sender.walls(partition, marker=self.mechanism == "marker")._replace(
            hints_of=warmed.owner, system_only=warmed.specimen.layout == forms.BEHIND_SYSTEM
        )
        while (answer := await self.sender.send(warmed.request, walls, stream=stream, once=True)).error:
            self.rate_limits += answer.error.status == 429
            if answer.error.status != 429 or self.rate_limits > _MOST_RATE_LIMITS:
                raise answer.error
            await asyncio.sleep(min(_LONGEST_WAIT_S, int(answer.error.headers.get("retry-after", 5))))
        return (answer.usage.prompt, answer.usage.cache_read) if answer.usage else (0, 0)
