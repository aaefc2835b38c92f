"""Continuous batching: which sequences run in the next step, and on which pages. No tensors."""

from collections import Counter
from hashlib import sha256
from typing import NamedTuple

from cachewall_backend.engine import fairness
from cachewall_backend.engine.request import Request
from cachewall_backend.engine.sequence import Sequence
from cachewall_backend.engine.transfer import Transfer, transfer_failed
from cachewall_backend.errors import InvariantError
from cachewall_backend.memory.layout import PAGE_TOKENS, BlockTable, Span, pages_for
from cachewall_backend.memory.pool import PagePool
from cachewall_backend.states import SequenceState, TransferState

_MAX_TRANSFER_SHARE = 1 / 3  # of the pages or of the running slots, for one owner


class Work(NamedTuple):
    """A sequence, and the span of it that a step computes."""

    sequence: Sequence
    span: Span


class _StillInFlightError(Exception):
    """A sequence cannot be preempted until the step that computes it has been read."""


class Scheduler:
    """Starts, preempts and removes sequences, and plans each step. Only the engine's thread may change it."""

    def __init__(self, pool: PagePool, *, max_running: int, chunk_tokens: int) -> None:
        self.pool = pool
        self._max_running = max_running
        self._chunk_tokens = chunk_tokens
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []  # oldest first
        self.counts: Counter[str] = Counter()
        self.transfer_id_prefix: str | None = None  # set on a decode worker, whose prompts are prefilled elsewhere
        self.transfers: dict[Transfer, Sequence] = {}  # until `end_transfer`, whatever became of the sequence
        # LongRoPE rotates all of a sequence differently once it is longer than this, so its pages are other pages.
        self.long_after_tokens: int | None = None
        self._started_long: set[Sequence] = set()
        self._turn = 0  # counts starts and prefill chunks, and so orders them

    @property
    def is_idle(self) -> bool:
        """Whether no sequence or transfer holds any page."""
        return not self.running and not self.transfers

    def add(self, sequences: list[Sequence]) -> None:
        """Put sequences at the end of the waiting queue."""
        self.waiting += sequences

    def plan(self) -> list[Work]:
        """Plan a step: a token for every decoding sequence, and at most one chunk of prompt tokens, taken in turns.

        A sequence whose last sample is still with its grammar is left out. The step before may be in flight: a
        sequence then goes on as if its unread sample did not stop it. If one of that step must be preempted, the plan
        is empty, so that the step is read first.
        """
        try:
            self._restart_those_grown_long()
            self._grow_block_tables()
            while sequence := self._next_to_start():
                self._start(sequence)
        except _StillInFlightError:
            return []
        decoding = [sequence for sequence in self.running if sequence.is_decoding and sequence.pending_sample is None]
        batch = [self._work(sequence, 1) for sequence in decoding]
        budget_tokens = self._chunk_tokens
        prefilling = self._running_in(SequenceState.PREFILL)
        for sequence in sorted(prefilling, key=lambda sequence: sequence.last_prefill_turn):
            tokens = min(budget_tokens, len(sequence.tokens) - sequence.launched_tokens)
            if not tokens:
                continue
            batch.append(self._work(sequence, tokens))
            budget_tokens -= tokens
            sequence.last_prefill_turn = self._next_turn()
        return batch

    def advance(self, work: Work) -> None:
        """Record that a span was computed and found sound, and offer the pages that it filled to the prefix cache."""
        sequence, span = work
        end = span.end
        sequence.computed_tokens = end
        if sequence.launched_tokens < end:
            sequence.launched_tokens = end
        full_pages_before = span.start // PAGE_TOKENS
        full_pages = end // PAGE_TOKENS
        if full_pages > full_pages_before:
            digests = sequence.chain.digests(sequence.tokens, full_pages)
            for table_index in range(full_pages_before, full_pages):
                is_public = table_index < sequence.public.pages
                digest = digests[table_index]
                if sequence in self._started_long:
                    digest = _long_digest(digest)
                self.pool.publish(sequence, table_index, digest, is_public=is_public)
        if sequence.state is SequenceState.PREFILL and end == len(sequence.tokens):
            sequence.transition_to(SequenceState.DECODE)

    def remove(self, sequence: Sequence, state: SequenceState) -> None:
        """Take a sequence out and release its pages. Those of a failed one are not trusted again."""
        if sequence.state is SequenceState.WAITING:
            self.waiting.remove(sequence)
        else:
            self.running.remove(sequence)
        sequence.transition_to(state)
        self._started_long.discard(sequence)
        for transfer, receiving_sequence in self.transfers.items():
            if receiving_sequence is sequence:
                transfer.wanted = False
        keep_cached = sequence.request.partition.cacheable and state is not SequenceState.FAILED
        self.pool.release(sequence, keep_cached=keep_cached)
        sequence.block_table = BlockTable()
        sequence.computed_tokens = 0
        sequence.launched_tokens = 0

    def end_transfer(self, transfer: Transfer) -> Sequence | None:
        """Take back the pages of a transfer that has ended, and let its sequence go on.

        Returns the sequence instead if it got less than the whole prompt. The caller must then fail it.
        """
        if transfer.state is not TransferState.ENDED:
            raise InvariantError("a transfer's pages were taken back while it could still write")
        sequence = self.transfers.pop(transfer)
        self.pool.end_write(transfer.pages)
        if not transfer.wanted:
            return None
        if not transfer.is_complete:
            return sequence
        sequence.transition_to(SequenceState.PREFILL)
        self.advance(Work(sequence, transfer.span))
        self._count_hit(sequence, max(0, transfer.cached_tokens - transfer.span.start))
        self.counts["transferred_tokens"] += transfer.received_tokens
        return None

    def span_to_send(self, request: Request, start: int, end: int) -> Span:
        """On a prefill worker, return the span of a finished prompt that a decode worker asks for."""
        for sequence in self._running_in(SequenceState.SENDING):
            if sequence.request is request and 0 <= start < end <= sequence.computed_tokens:
                return sequence.span(start, end)
        raise transfer_failed("the prefill worker does not hold it")

    def _running_in(self, state: SequenceState) -> list[Sequence]:
        return [sequence for sequence in self.running if sequence.state is state]

    def _next_turn(self) -> int:
        self._turn += 1
        return self._turn

    def _is_long(self, sequence: Sequence) -> bool:
        return self.long_after_tokens is not None and sequence.length > self.long_after_tokens

    def _work(self, sequence: Sequence, tokens: int) -> Work:
        start = sequence.launched_tokens
        is_long = sequence in self._started_long
        return Work(
            sequence, Span(sequence.root, sequence.block_table, start, start + tokens, sequence.public, is_long)
        )

    def _prefix_digests(self, sequence: Sequence) -> list[bytes]:
        digests = sequence.prefix_digests()
        return list(map(_long_digest, digests)) if self._is_long(sequence) else digests

    def _restart_those_grown_long(self) -> None:
        if self.long_after_tokens is None:
            return
        for sequence in list(self.running):
            if sequence.is_decoding and self._is_long(sequence) and sequence not in self._started_long:
                self._preempt(sequence)

    def _grow_block_tables(self) -> None:
        """Give each sequence room for its next token. When pages run out, the owner with the most is preempted."""
        full = [sequence for sequence in self.running if sequence.launched_tokens % PAGE_TOKENS == 0]
        for sequence in full:
            if not sequence.is_decoding or len(sequence.block_table) >= pages_for(sequence.length):
                continue
            self._keep_within_share(sequence)
            while sequence.is_decoding and not self.pool.available:
                victim = fairness.preemption_victim(self.running, fairness.pages_by_owner(self.running))
                self._preempt(victim or sequence)
            if sequence.is_decoding:
                must_evict = not self.pool.counts().free
                is_over_share = must_evict and self._is_over_half_the_pool(self._pages_held_by(sequence.owner) + 1)
                page = self.pool.allocate(sequence, 1, sequence.owner, evict_own_first=is_over_share)
                sequence.block_table = sequence.block_table.extended(page)

    def _keep_within_share(self, sequence: Sequence) -> None:
        """Preempt an owner's newest sequences while it has its half of the pool, and would evict others' prefixes."""
        owner = sequence.owner
        while sequence.is_decoding and self.pool.available and not self.pool.available_to(owner):
            own = [each for each in self.running if each.owner == owner]
            held_pages = fairness.pages_by_owner(own)
            victim = fairness.preemption_victim(own, held_pages)
            if victim is None or len(own) == 1 or not self._is_over_half_the_pool(held_pages[owner] + 1):
                return
            self._preempt(victim)

    def _preempt(self, sequence: Sequence) -> None:
        if sequence.is_in_flight:
            raise _StillInFlightError
        self.remove(sequence, SequenceState.WAITING)
        self.waiting.insert(0, sequence)
        sequence.was_preempted = True
        self.counts["preemptions"] += 1

    def _next_to_start(self) -> Sequence | None:
        """Pick the next waiting sequence that may start, and make room for it.

        One that does not fit may be overtaken while those that it found running still run. Then all wait for it,
        as they do at once if it has preempted another.
        """
        if not self.waiting:
            return None
        starting = self._running_in(SequenceState.PREFILL) + self._running_in(SequenceState.RECEIVING)
        for sequence in fairness.start_candidates(self.waiting, self.running):
            if (
                self._is_busy(sequence.owner, starting)
                or self._awaits_public_pages(sequence)
                or self._would_flush_cache(sequence)
            ):
                continue
            preemptions_before = self.counts["preemptions"]
            if self._make_room(sequence):
                return sequence
            if self.counts["preemptions"] > preemptions_before:
                sequence.blocked_turn = 0  # Whoever took the room that it has made would only be preempted in turn.
            elif sequence.blocked_turn is None:
                sequence.blocked_turn = self._turn
            if not self.running or self.running[0].start_turn > sequence.blocked_turn:
                break
        return None

    def _is_busy(self, owner: str, starting: list[Sequence]) -> bool:
        """Return whether the owner has too much under way, among those that are `starting`, to start another.

        That is a chunk's worth to prefill, after which its next prompt may find a cached prefix; or a third of the
        pages or slots in transfers, which cannot be preempted.
        """
        prefill_tokens = 0
        transfers = 0
        transfer_pages = 0
        for sequence in starting:
            if sequence.owner != owner:
                continue
            if sequence.state is SequenceState.PREFILL:
                prefill_tokens += len(sequence.tokens) - sequence.computed_tokens
            elif sequence.state is SequenceState.RECEIVING:
                transfers += 1
                transfer_pages += len(sequence.block_table)
        transfer_share = max(transfers / self._max_running, transfer_pages / self.pool.counts().total)
        return prefill_tokens >= self._chunk_tokens or transfer_share >= _MAX_TRANSFER_SHARE

    def _awaits_public_pages(self, sequence: Sequence) -> bool:
        """Return whether a running sequence is computing this one's public pages, which it will then find cached."""
        if not sequence.public.pages:
            return False
        return any(
            other.public.partition == sequence.public.partition and other.lacks_public_pages for other in self.running
        )

    def _would_flush_cache(self, sequence: Sequence) -> bool:
        """Return whether an owner that has its half of the pool would evict others' prefixes to run yet more."""
        needed_pages = self._pages_needed(sequence)
        if needed_pages <= self.pool.available_to(sequence.owner):
            return False
        held_pages = self._pages_held_by(sequence.owner)
        return held_pages > 0 and self._is_over_half_the_pool(held_pages + needed_pages)

    def _pages_held_by(self, owner: str) -> int:
        return sum(len(sequence.block_table) for sequence in self.running if sequence.owner == owner)

    def _is_over_half_the_pool(self, pages: int) -> bool:
        return 2 * pages > self.pool.counts().total

    def _pages_needed(self, sequence: Sequence) -> int:
        return self.pool.pages_needed(self._prefix_digests(sequence), pages_for(len(sequence.tokens)))

    def _make_room(self, sequence: Sequence) -> bool:
        """Preempt others, as far as that is fair, until the sequence has pages and a slot. Returns whether it has."""
        while True:
            if self._pages_needed(sequence) > self.pool.available:
                victim = fairness.victim_for_pages(self.running, sequence.owner, pages_for(len(sequence.tokens)))
            elif len(self.running) >= self._max_running:
                victim = fairness.victim_for_slot(self.running, sequence.owner)
            else:
                return True
            # A sequence that was preempted itself waits its turn, so that preemptions come to an end.
            if victim is None or sequence.was_preempted:
                return False
            self._preempt(victim)

    def _start(self, sequence: Sequence) -> None:
        """Move a waiting sequence to the running ones, to be prefilled here or by a prefill worker."""
        self._allocate_block_table(sequence)
        sequence.has_started = True
        if self._is_long(sequence):
            self._started_long.add(sequence)
        sequence.start_turn = self._next_turn()
        sequence.last_prefill_turn = sequence.start_turn
        sequence.blocked_turn = None
        self.waiting.remove(sequence)
        self.running.append(sequence)
        if not sequence.was_preempted:
            self.counts["prompt_tokens"] += len(sequence.tokens)
        self._count_hit(sequence, sequence.computed_tokens)
        only_last_token_left = sequence.computed_tokens == len(sequence.tokens) - 1
        is_long_by_last_token = len(sequence.tokens) - 1 == self.long_after_tokens  # A prefill worker would not know.
        if self.transfer_id_prefix is None or only_last_token_left or is_long_by_last_token:
            sequence.transition_to(SequenceState.PREFILL)
        else:
            self._begin_transfer(sequence)

    def _allocate_block_table(self, sequence: Sequence) -> None:
        """Give a sequence its cached prefix, and blank pages for the rest of its tokens."""
        owner = sequence.owner
        prefix = self.pool.acquire_prefix(sequence, self._prefix_digests(sequence), owner)
        missing_pages = pages_for(len(sequence.tokens)) - len(prefix)
        evict_own_first = self._is_over_half_the_pool(self._pages_held_by(owner) + missing_pages)
        blank = self.pool.allocate(sequence, missing_pages, owner, evict_own_first=evict_own_first)
        sequence.block_table = BlockTable(prefix + blank)
        sequence.computed_tokens = len(prefix) * PAGE_TOKENS
        sequence.launched_tokens = sequence.computed_tokens

    def _begin_transfer(self, sequence: Sequence) -> None:
        sequence.transition_to(SequenceState.RECEIVING)
        self.counts["transfers"] += 1
        span = sequence.span(sequence.computed_tokens, len(sequence.tokens) - 1)
        transfer = Transfer(
            id=f"{self.transfer_id_prefix}-{self.counts['transfers']}",
            tokens=list(sequence.tokens),
            partition=sequence.request.partition,
            owner=sequence.owner,
            span=span,
        )
        self.transfers[transfer] = sequence
        self.pool.begin_write(transfer.pages)

    def _count_hit(self, sequence: Sequence, tokens: int) -> None:
        """Count a cache hit. A request's usage counts each prompt once, and nothing counts after a preemption."""
        if sequence.was_preempted:
            return
        self.counts["cached_tokens"] += tokens
        is_first_choice_of_prompt = sequence.choice % sequence.request.n == 0
        if is_first_choice_of_prompt:
            sequence.request.cached_tokens += tokens


def _long_digest(digest: bytes) -> bytes:
    return sha256(b"long " + digest).digest()
