"""Continuous batching: which sequences run in the next step, and on which pages. No tensors."""

from collections import Counter
from typing import NamedTuple

from cachewall_backend.engine.sequence import Sequence
from cachewall_backend.memory.layout import PAGE_TOKENS, Span, pages_for
from cachewall_backend.memory.pool import PagePool
from cachewall_backend.states import SequenceState


class Work(NamedTuple):
    sequence: Sequence
    span: Span


class Scheduler:
    def __init__(self, pool: PagePool, *, max_running: int, chunk_tokens: int) -> None:
        self.pool = pool
        self._max_running = max_running
        self._chunk_tokens = chunk_tokens
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []  # oldest first
        self.counts: Counter[str] = Counter()

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def plan(self) -> list[Work]:
        """A token for every decoding sequence, and at most one chunk's worth of prompt tokens."""
        self._grow_block_tables()
        work = [Work(s, s.next_span(1)) for s in self.running if s.state is SequenceState.DECODE]
        prefilling = iter([s for s in self.running if s.state is SequenceState.PREFILL])
        budget = self._chunk_tokens
        while budget and (sequence := next(prefilling, None) or self._admit()):
            span = sequence.next_span(budget)
            work.append(Work(sequence, span))
            budget -= span.end - span.start
        return work

    def advance(self, work: Work) -> None:
        """Record that a span was computed, and offer the pages that it filled to the prefix cache."""
        sequence, span = work
        sequence.computed = span.end
        first, full = span.start // PAGE_TOKENS, span.end // PAGE_TOKENS
        if first < full:
            digests = sequence.chain.digests(sequence.tokens, full)
            for position in range(first, full):
                self.pool.publish(sequence, position, digests[position])
        if sequence.state is SequenceState.PREFILL and span.end == len(sequence.tokens):
            sequence.become(SequenceState.DECODE)

    def remove(self, sequence: Sequence, state: SequenceState) -> None:
        """Take a sequence out and give its pages back. Those of a failed one are not trusted again."""
        (self.waiting if sequence.state is SequenceState.WAITING else self.running).remove(sequence)
        sequence.become(state)
        keep = sequence.request.partition.lasting and state is not SequenceState.FAILED
        self.pool.release(sequence, keep_cached=keep)
        sequence.block_table, sequence.computed = [], 0

    def _grow_block_tables(self) -> None:
        """Give each sequence room for its next token. When pages run out, the newest yields to the oldest."""
        for sequence in list(self.running):
            if len(sequence.block_table) >= pages_for(len(sequence.tokens)):
                continue
            while sequence.state is SequenceState.DECODE and not self.pool.available:
                self._preempt(self.running[-1])
            if sequence.state is SequenceState.DECODE:
                sequence.block_table += self.pool.allocate(sequence, 1)

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence, SequenceState.WAITING)
        self.waiting.insert(0, sequence)
        sequence.preempted = True
        self.counts["preemptions"] += 1

    def _admit(self) -> Sequence | None:
        """Start the longest-waiting sequence of the owner with the fewest running, if all of it fits."""
        if not self.waiting or len(self.running) >= self._max_running:
            return None
        load = Counter(s.request.owner for s in self.running)
        sequence = min(self.waiting, key=lambda s: load[s.request.owner])
        pages = pages_for(len(sequence.tokens))
        # The last token is always computed, since its logits are not cached.
        digests = sequence.chain.digests(sequence.tokens, (len(sequence.tokens) - 1) // PAGE_TOKENS)
        if not self.pool.can_acquire(digests, pages):
            return None
        sequence.become(SequenceState.PREFILL)
        self.waiting.remove(sequence)
        self.running.append(sequence)
        prefix = self.pool.acquire_prefix(sequence, digests)
        sequence.block_table = prefix + self.pool.allocate(sequence, pages - len(prefix))
        sequence.computed = len(prefix) * PAGE_TOKENS
        if not sequence.preempted:
            self.counts.update(prompt_tokens=len(sequence.tokens), cached_tokens=sequence.computed)
        if sequence.choice % sequence.request.n == 0 and not sequence.preempted:
            sequence.request.cached_tokens += sequence.computed
        return sequence
