"""Continuous batching: which sequences run in the next step, and on which pages. No tensors."""

from collections import Counter
from typing import NamedTuple

from cachewall_backend.engine import fairness
from cachewall_backend.engine.request import Request
from cachewall_backend.engine.sequence import Sequence
from cachewall_backend.engine.transfer import Transfer, broken
from cachewall_backend.errors import InvariantError
from cachewall_backend.memory.layout import PAGE_TOKENS, Span, pages_for
from cachewall_backend.memory.pool import PagePool
from cachewall_backend.states import SequenceState, TransferState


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
        self.transfer_prefix: str | None = None  # If set, prompts are prefilled elsewhere; it makes their ids unique.
        self.transfers: dict[Transfer, Sequence] = {}  # until each is handed back, whatever became of its sequence
        self._turn = 0

    @property
    def is_idle(self) -> bool:
        return not (self.running or self.transfers)

    def add(self, sequences: list[Sequence]) -> None:
        self.waiting += sequences

    def plan(self) -> list[Work]:
        """A token for every decoding sequence, and at most one chunk's worth of prompt tokens, taken in turns."""
        self._grow_block_tables()
        self._start_waiting()
        work = [Work(s, s.next_span(1)) for s in self.running if s.state is SequenceState.DECODE]
        budget = self._chunk_tokens
        for sequence in sorted(self._prefilling(), key=lambda s: s.prefilled_at):
            if budget:
                work.append(Work(sequence, span := sequence.next_span(budget)))
                budget -= span.end - span.start
                sequence.prefilled_at = self._turn = self._turn + 1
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
        for transfer, receiver in self.transfers.items():
            transfer.wanted = transfer.wanted and receiver is not sequence
        keep = sequence.request.partition.lasting and state is not SequenceState.FAILED
        self.pool.release(sequence, keep_cached=keep)
        sequence.block_table, sequence.computed = [], 0

    def end_transfer(self, transfer: Transfer) -> Sequence | None:
        """Take its pages back. Returns the sequence if it must fail, having got less than the whole prompt."""
        if transfer.state is not TransferState.ENDED:
            raise InvariantError("a transfer was handed back while it could still write")
        sequence = self.transfers.pop(transfer)
        self.pool.end_write(transfer.pages)
        if not transfer.wanted:
            return None
        if not transfer.is_complete:
            return sequence
        sequence.become(SequenceState.PREFILL)
        self.advance(Work(sequence, transfer.span))
        self._count_hit(sequence, max(0, transfer.cached_tokens - transfer.span.start))
        self.counts["transferred_tokens"] += transfer.landed_tokens
        return None

    def parked(self, request: Request, start: int, end: int) -> Span:
        """On a prefill worker: a piece of a prompt that waits to be fetched."""
        for sequence in self.running:
            is_parked = sequence.request is request and sequence.state is SequenceState.PARKED
            if is_parked and 0 <= start < end <= sequence.computed:
                return Span(request.partition.root, sequence.block_table, start, end)
        raise broken("the prefill worker does not hold it")

    def _prefilling(self) -> list[Sequence]:
        return [sequence for sequence in self.running if sequence.state is SequenceState.PREFILL]

    def _grow_block_tables(self) -> None:
        """Give each sequence room for its next token. When pages run out, the owner with the most gives way."""
        for sequence in list(self.running):
            if len(sequence.block_table) >= pages_for(len(sequence.tokens)):
                continue
            while sequence.state is SequenceState.DECODE and not self.pool.available:
                self._preempt(fairness.victim(self.running, fairness.pages_by_owner(self.running)) or sequence)
            if sequence.state is SequenceState.DECODE:
                sequence.block_table += self.pool.allocate(sequence, 1, sequence.request.owner)

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence, SequenceState.WAITING)
        self.waiting.insert(0, sequence)
        sequence.preempted = True
        self.counts["preemptions"] += 1

    def _start_waiting(self) -> None:
        while sequence := self._next_to_start():
            self._start(sequence)

    def _next_to_start(self) -> Sequence | None:
        """One that does not fit may be passed while those that it found running still run. Then all wait for it."""
        for sequence in fairness.in_line(self.waiting, self.running):
            if self._is_busy(sequence.request.owner) or self._would_flush(sequence):
                continue
            if self._make_room(sequence):
                return sequence
            if sequence.blocked_at is None:
                sequence.blocked_at = self._turn
            if not self.running or self.running[0].started_at > sequence.blocked_at:
                break
        return None

    def _is_busy(self, owner: str) -> bool:
        """With a chunk's worth to prefill, after which its next prompt may find a prefix; or with a third of the pages
        or slots in transfers, which cannot be preempted."""
        own = [sequence for sequence in self.running if sequence.request.owner == owner]
        backlog = sum(len(one.tokens) - one.computed for one in own if one.state is SequenceState.PREFILL)
        receiving = [len(one.block_table) for one in own if one.state is SequenceState.RECEIVING]
        share = max(len(receiving) / self._max_running, sum(receiving) / self.pool.counts().total)
        return backlog >= self._chunk_tokens or share >= 1 / 3

    def _would_flush(self, sequence: Sequence) -> bool:
        """An owner that has its half of the pool may not evict the others' prefixes to run yet more at once."""
        owner, needed = sequence.request.owner, self._needed(sequence)
        return needed > self.pool.available_to(owner) and self._is_past_half(owner, needed, or_alone=False)

    def _is_past_half(self, owner: str, more_pages: int, *, or_alone: bool) -> bool:
        held = sum(len(s.block_table) for s in self.running if s.request.owner == owner)
        return (or_alone or held > 0) and 2 * (held + more_pages) > self.pool.counts().total

    def _make_room(self, sequence: Sequence) -> bool:
        owner = sequence.request.owner
        while (short := self._needed(sequence) > self.pool.available) or len(self.running) >= self._max_running:
            if short:
                yielding = fairness.yielding_pages(self.running, owner, pages_for(len(sequence.tokens)))
            else:
                yielding = fairness.yielding_slot(self.running, owner)
            if yielding is None or sequence.preempted:  # One that gave way waits its turn, so this comes to an end.
                return False
            self._preempt(yielding)
        return True

    def _needed(self, sequence: Sequence) -> int:
        return self.pool.needed(sequence.prefix_digests(), pages_for(len(sequence.tokens)))

    def _start(self, sequence: Sequence) -> None:
        request, tokens = sequence.request, sequence.tokens
        prefix = self.pool.acquire_prefix(sequence, sequence.prefix_digests(), request.owner)
        pages = pages_for(len(tokens)) - len(prefix)
        own_first = self._is_past_half(request.owner, pages, or_alone=True)
        sequence.block_table = prefix + self.pool.allocate(sequence, pages, request.owner, own_first=own_first)
        sequence.computed, sequence.started = len(prefix) * PAGE_TOKENS, True
        sequence.started_at = sequence.prefilled_at = self._turn = self._turn + 1
        sequence.blocked_at = None
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self.counts["prompt_tokens"] += 0 if sequence.preempted else len(tokens)
        self._count_hit(sequence, sequence.computed)
        if self.transfer_prefix is None or sequence.computed == len(tokens) - 1:
            sequence.become(SequenceState.PREFILL)
            return
        sequence.become(SequenceState.RECEIVING)
        self.counts["transfers"] += 1
        span = Span(request.partition.root, tuple(sequence.block_table), sequence.computed, len(tokens) - 1)
        name = f"{self.transfer_prefix}-{self.counts['transfers']}"
        self.transfers[transfer := Transfer(name, list(tokens), request.partition, request.owner, span)] = sequence
        self.pool.begin_write(transfer.pages)

    def _count_hit(self, sequence: Sequence, tokens: int) -> None:
        if not sequence.preempted:
            self.counts["cached_tokens"] += tokens
            sequence.request.cached_tokens += 0 if sequence.choice % sequence.request.n else tokens
