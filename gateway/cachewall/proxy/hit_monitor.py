"""Watching live traffic for cache hits that the partition's own history cannot explain.

A request only leaves a note. Its hit is judged in the background a few seconds later, when every process has written
what it sent meanwhile. So nothing that a tenant sees depends on the judgement.
"""

import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from cachewall.calls.sketch import Sketch
from cachewall.dialects.usage import Usage
from cachewall.state.prefix_history import Sender
from cachewall.state.probe_results import UnexplainedHit, key_of
from cachewall.state.state import State
from cachewall.telemetry.logs import fields, log
from cachewall.telemetry.request_log import Attempt
from cachewall.upstreams.routes import Route

JUDGE_AFTER_S = 3.0

_MAX_WAITING_HITS = 20_000
_HITS_PER_LOOKUP = 100
# How long one tenant's hits start no further proof on a route, so that it cannot spend the probes' budget.
_ENGINE_PAUSE_S = 3600
_HOSTED_PAUSE_S = 86400


class Watch(Struct, frozen=True, gc=False):
    """What is needed to judge the hit of one call."""

    sketch: Sketch
    sender: Sender
    route: Route
    path: str
    shapes: tuple[str, ...]
    is_proven: bool
    is_public: bool
    is_remembered: bool  # A later request can be of the same partition.
    is_judged: bool  # It has one prompt and one choice, so it cannot hit itself.


class Sending(Struct, frozen=True):
    """One attempt at a watched call."""

    watch: Watch
    at: float
    known_checkpoints: int  # as far as this process knows


class _Hit(Struct, frozen=True):
    """A hit that this process cannot explain by itself."""

    sending: Sending
    usage: Usage
    replica: str
    read_at: float  # The upstream had read its cache by then.


class HitMonitor:
    """Keeps the history of what is sent, counts the hits that it does not explain, and has their proofs run again."""

    def __init__(self, state: State) -> None:
        self._history = state.prefix_history
        self._exposure = state.exposure
        self._unexplained_hits = state.probe_results.unexplained_hits
        self._waiting: deque[tuple[float, _Hit]] = deque()  # each with the time at which it is due

    def note_sending(self, watch: Watch) -> Sending:
        """Add a call to its partition's history. Even one that fails may leave its prompt in the cache."""
        now = time.time()
        if not watch.is_remembered:
            return Sending(watch, now, known_checkpoints=0)
        for digest, _ in watch.sketch.definitions:
            self._history.note(watch.sender, [digest], now)
        return Sending(watch, now, self._history.note(watch.sender, watch.sketch.digests, now))

    def note_reply(self, sending: Sending, attempt: Attempt) -> None:
        """Have the hit of a reply judged, unless this process can explain it at once."""
        usage = attempt.usage
        watch = sending.watch
        if usage is None or not usage.cache_read or not watch.is_judged:
            return
        no_definitions = [False] * len(watch.sketch.definitions)
        if not watch.sketch.unexplained_tokens(sending.known_checkpoints, no_definitions, usage):
            return
        if len(self._waiting) >= _MAX_WAITING_HITS:
            self._exposure.add(watch.route.model, unjudged_tokens=usage.cache_read)
            return
        hit = _Hit(sending, usage, attempt.replica, read_at=attempt.first_token or attempt.ended)
        self._waiting.append((time.monotonic() + JUDGE_AFTER_S, hit))

    async def work(self, *, is_last: bool = False) -> None:
        """Write the history, and judge the hits that are due. Raises `StoreError`.

        At the end of the process all are due, but none starts a proof, since it may have been judged too soon.
        """
        await self._history.flush()
        while hits := self._due_hits(all_are_due=is_last):
            times = await self._history.look_up(entry for hit in hits for entry in self._entries_for(hit))
            for hit in hits:
                self._judge(hit, times, may_start_proof=not is_last)
        await self._exposure.flush()

    def _due_hits(self, *, all_are_due: bool) -> list[_Hit]:
        hits: list[_Hit] = []
        now = time.monotonic()
        while self._waiting and len(hits) < _HITS_PER_LOOKUP and (all_are_due or self._waiting[0][0] <= now):
            hits.append(self._waiting.popleft()[1])
        return hits

    def _entries_for(self, hit: _Hit) -> Iterator[int]:
        watch = hit.sending.watch
        definitions = [digest for digest, _ in watch.sketch.definitions]
        for digest in (*watch.sketch.digests, *definitions, watch.sender.gap_digest):
            yield from self._history.entries_of(digest, watch.sender.period_s, hit.sending.at)

    def _judge(self, hit: _Hit, times: Mapping[int, Sequence[float]], *, may_start_proof: bool) -> None:
        watch = hit.sending.watch
        sent_at = hit.sending.at
        sketch = watch.sketch

        def times_of(digest: int) -> list[float]:
            entries = self._history.entries_of(digest, watch.sender.period_s, sent_at)
            return [at for entry in entries for at in times.get(entry, ())]

        def another_sent(digest: int) -> bool:
            return any(at != sent_at and at < hit.read_at for at in times_of(digest))

        known_checkpoints = hit.sending.known_checkpoints
        for count, digest in enumerate(sketch.digests, start=1):
            if another_sent(digest):
                known_checkpoints = max(known_checkpoints, count)
        known_definitions = [another_sent(digest) for digest, _ in sketch.definitions]
        tokens = sketch.unexplained_tokens(known_checkpoints, known_definitions, hit.usage)
        if not tokens:
            return
        if times_of(watch.sender.gap_digest) or self._history.is_too_short:
            self._exposure.add(watch.route.model, unjudged_tokens=tokens)
            return
        self._exposure.add(watch.route.model, unexplained_tokens=tokens)
        if watch.is_proven and may_start_proof:
            self._ask_for_proof(hit, tokens)

    def _ask_for_proof(self, hit: _Hit, tokens: int) -> None:
        watch = hit.sending.watch
        route = watch.route
        key = key_of(route.key, watch.sender.tenant)
        earlier = self._unexplained_hits.get(key)
        if earlier is not None:
            pause_s = _ENGINE_PAUSE_S if route.kind.self_hosted else _HOSTED_PAUSE_S
            is_templates_text = earlier.was_harmless and earlier.cached_tokens == hit.usage.cache_read
            if is_templates_text or time.time() - earlier.at < pause_s:
                return
        unexplained = UnexplainedHit(
            route=route.key,
            replica=hit.replica,
            path=watch.path,
            shapes=watch.shapes,
            is_public=watch.is_public,
            cached_tokens=hit.usage.cache_read,
            at=hit.read_at,
        )
        self._unexplained_hits.put(key, unexplained)
        where = fields(tenant=watch.sender.tenant, model=route.model, replica=hit.replica, tokens=tokens)
        log.warning("a cache hit is unexplained, so its proof is run again", extra=where)
