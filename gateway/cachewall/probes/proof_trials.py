"""The trials of a proof: an owner sends a request until it hits its own cache, and then a stranger sends it once."""

import asyncio
import math
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from cachewall.calls.errors import ForwardedUpstreamError
from cachewall.calls.outbound import Walls
from cachewall.dialects import forms
from cachewall.dialects.json_values import Json
from cachewall.probes.client import ProbeClient, new_partition, why_not
from cachewall.probes.specimens import Sizes, Specimen, request_for, specimens_of
from cachewall.walls.partition import Partition

SLACK_TOKENS = 8  # that two markers or two nonces may share by chance

EXTRA_SENDS = 2  # beyond those that the kind of upstream needs before it caches
_EXTRA_CONTROLS = 3  # fresh prompts to send before a stranger's hit is believed
_REFUSAL_STATUSES = (400, 404, 405, 422)
_MAX_RATE_LIMITS = 8  # in one proof
_DEFAULT_RATE_LIMIT_WAIT_S = 5
_MAX_RATE_LIMIT_WAIT_S = 30

EngineLock = Callable[[], AbstractAsyncContextManager[object]]


class StrangerHitError(Exception):
    """A stranger hit the owner's cache. The message is the evidence."""


class OwnerMissError(Exception):
    """The owner did not hit its own cache, so a stranger's miss would show nothing."""

    reason = "the owner did not hit its own cache"

    def __init__(self) -> None:
        super().__init__(self.reason)


class NotServedError(Exception):
    """The upstream does not take a request of this form. The message says how it answered."""


class _TokenCounts(NamedTuple):
    """What the upstream reported for one request. Both are 0 if it reported nothing."""

    prompt: int
    cached: int


class OwnedRequest(NamedTuple):
    """A request, and the partition that sends it first."""

    specimen: Specimen
    body: Json
    owner: Partition


@dataclass
class WarmedRequest:
    """A request that its owner has sent, and what the upstream reported the first time."""

    request: OwnedRequest
    prompt_tokens: int
    baseline_tokens: int  # the most that a request which nobody had sent got from the cache: the template's opening

    def is_hit(self, cached_tokens: int) -> bool:
        """Return whether so many cached tokens are more than any fresh prompt could get."""
        return cached_tokens > self.baseline_tokens + SLACK_TOKENS


@dataclass
class TrialRunner:
    """Sends the requests of one proof, and remembers what their counts show about the upstream's cache.

    Each trial runs within `engine_lock()`, so that no other probe evicts what the owner has cached.
    """

    client: ProbeClient
    mechanism: str
    shape: str
    engine_lock: EngineLock
    sizes: Sizes
    steady_counts: bool | None = None  # whether a repeated prompt has always been reported at the same length
    block_tokens: int = 0  # Every hit of an owner so far is a multiple of this.
    rate_limits: int = 0

    @property
    def layouts(self) -> tuple[str, ...]:
        """The layouts to try. The first is the simplest."""
        return self.client.dialect.layouts

    async def warm(self, layout: str) -> WarmedRequest:
        """Have a new owner send the first specimen of the layout that the upstream takes. Raises `NotServedError`."""
        refusal = ""
        for specimen in specimens_of(self.client, self.mechanism, self.shape, layout):
            try:
                async with self.engine_lock():
                    return await self._warm_specimen(specimen)
            except ForwardedUpstreamError as error:
                if not self._is_refusal(error, layout):
                    raise
                refusal = why_not(error)
        raise NotServedError(refusal)

    async def run_trial(self, warmed: WarmedRequest, *, stream: bool) -> None:
        """Run one trial, and return only if it passed. Raises `OwnerMissError` or `StrangerHitError`."""
        async with self.engine_lock():
            await self._send_until_owner_hits(warmed, stream=stream)
            stranger = await self._send(warmed.request, new_partition(), stream=stream)
            for _ in range(_EXTRA_CONTROLS):  # What the stranger got may be only the template's own opening.
                if not warmed.is_hit(stranger.cached):
                    break
                control = await self._send_fresh(warmed.request.specimen)
                warmed.baseline_tokens = max(warmed.baseline_tokens, control.baseline_tokens)
        if warmed.is_hit(stranger.cached):
            raise StrangerHitError(
                f"a stranger got {stranger.cached} cached tokens; a fresh prompt gets {warmed.baseline_tokens}"
            )

    def _is_refusal(self, error: ForwardedUpstreamError, layout: str) -> bool:
        """Return whether an error means that the upstream does not take this specimen.

        llama.cpp refuses with 500 as well. For the simplest request of all, a 500 is taken as a failure.
        """
        if error.status in _REFUSAL_STATUSES:
            return True
        is_simplest = self.shape == "plain" and layout == self.layouts[0]
        return error.code == "upstream_error" and self.client.route.kind.self_hosted and not is_simplest

    async def _warm_specimen(self, specimen: Specimen) -> WarmedRequest:
        return await self._send_fresh(specimen)

    def _fresh_body(self, specimen: Specimen) -> Json:
        return request_for(self.client, specimen, self.sizes)

    def _is_owners_hit(self, warmed: WarmedRequest, cached_tokens: int) -> bool:
        """Return whether a hit is most of a long text, and so more than the template's opening, which all may find."""
        return warmed.is_hit(cached_tokens) and cached_tokens >= self.sizes.tokens // 2

    def _walls(self, request: OwnedRequest, partition: Partition) -> Walls:
        """Return the walls with the owner's routing hints, so that a stranger reaches the cache that it filled."""
        walls = self.client.walls(partition, marker=self.mechanism == "marker")
        system_only = request.specimen.layout == forms.BEHIND_SYSTEM
        return replace(walls, routing_partition=request.owner, system_only=system_only)

    async def _send_fresh(self, specimen: Specimen) -> WarmedRequest:
        """Send text that nobody has sent before, from a new partition."""
        request = OwnedRequest(specimen, self._fresh_body(specimen), new_partition())
        counts = await self._send(request, request.owner, stream=True)
        return WarmedRequest(request, prompt_tokens=counts.prompt, baseline_tokens=counts.cached)

    async def _send_until_owner_hits(self, warmed: WarmedRequest, *, stream: bool) -> None:
        for _ in range(self.client.route.kind.warm_sends + EXTRA_SENDS):
            counts = await self._send(warmed.request, warmed.request.owner, stream=stream)
            self._note_steadiness(warmed, counts)
            if self._is_owners_hit(warmed, counts.cached):
                self.block_tokens = math.gcd(self.block_tokens, counts.cached)
                return
        raise OwnerMissError

    def _note_steadiness(self, warmed: WarmedRequest, counts: _TokenCounts) -> None:
        """Note whether a repeat was reported at the same length as at first. One that was not settles the matter."""
        if not counts.prompt or not warmed.prompt_tokens:
            return
        if counts.prompt != warmed.prompt_tokens:
            self.steady_counts = False
        elif counts.cached > warmed.baseline_tokens and self.steady_counts is None:
            self.steady_counts = True

    async def _send(self, request: OwnedRequest, partition: Partition, *, stream: bool) -> _TokenCounts:
        """Send a request as `partition`, waiting out rate limits. Raises the `ApiError` of any other failure."""
        walls = self._walls(request, partition)
        while True:
            reply = await self.client.send(request.body, walls, stream=stream, once=True)
            if reply.error is None:
                break
            if reply.error.status != 429:
                raise reply.error
            self.rate_limits += 1
            if self.rate_limits > _MAX_RATE_LIMITS:
                raise reply.error
            wait_s = int(reply.error.headers.get("retry-after", _DEFAULT_RATE_LIMIT_WAIT_S))
            await asyncio.sleep(min(wait_s, _MAX_RATE_LIMIT_WAIT_S))
        if reply.usage is None:
            return _TokenCounts(prompt=0, cached=0)
        return _TokenCounts(prompt=reply.usage.prompt, cached=reply.usage.cache_read)
