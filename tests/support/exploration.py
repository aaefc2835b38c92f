"""Every interleaving of a hand-off, over the real schedulers, pools and transfers of both workers.

Only what is around them is made up here: the network, which may lose, repeat and reorder any message; the clock, which
may time anything out; and the pages' contents, of which each slot names the prefix whose KV it holds. No stamp is
checked and no page is zeroed, so the state machines must be right without those two guards.
"""

import hashlib
import pickle
from collections import deque
from typing import NamedTuple

from cachewall_backend.engine.request import Prompt, Request, SamplingParams
from cachewall_backend.engine.scheduler import Scheduler
from cachewall_backend.engine.sequence import Sequence
from cachewall_backend.engine.transfer import Manifest
from cachewall_backend.errors import InvariantError
from cachewall_backend.memory.layout import PAGE_TOKENS, slots_of
from cachewall_backend.memory.pool import PagePool
from cachewall_backend.memory.prefix import partition_for, public_pages_for
from cachewall_backend.states import SEQUENCE_TRANSITIONS, SequenceState, TransferState
from cachewall_wire.errors import ApiError

_GREEDY = SamplingParams(temperature=0)


class Bounds(NamedTuple):
    prompts: tuple[tuple[str, int], ...]  # each request's salt and length
    decode_pages: int
    prefill_pages: int
    faults: int  # losses, repeats, cancellations, timeouts and deaths, together
    public_tokens: int = 0  # that all the prompts share


class BrokenError(Exception):
    pass


class Worker:
    def __init__(self, pages):
        self.scheduler = Scheduler(PagePool(pages, len), max_running=4, chunk_tokens=64)
        self.slots = bytearray(pages * PAGE_TOKENS)

    def start(self, tokens, partition, owner):
        sequence = Sequence(Request([Prompt(tokens, 1)], 1, _GREEDY, partition, owner, len), 0)
        sequence.transition_to(SequenceState.WAITING)
        self.scheduler.add([sequence])
        return sequence

    def end(self, sequence, state):
        if SEQUENCE_TRANSITIONS[sequence.state]:
            self.scheduler.remove(sequence, state)

    def read(self, span):
        values = bytes(self.slots[slot] for slot in slots_of(span))
        if values != _kv(span):
            raise BrokenError("a page was read before its owner wrote it")
        return values

    def write(self, span, values):
        for ref in span.block_table[span.start // PAGE_TOKENS : -(-span.end // PAGE_TOKENS)]:
            page = self.scheduler.pool._pages[ref.page]
            if page.generation != ref.generation or not page.owners:
                raise BrokenError("a page was written by a former owner")
        for slot, value in zip(slots_of(span), values, strict=True):
            self.slots[slot] = value

    def step(self):
        """Returns the sequences whose prompts are now whole."""
        batch = self.scheduler.plan()
        for work in batch:
            self.write(work.span, _kv(work.span))
            self.read(work.span._replace(start=0))
            self.scheduler.advance(work)
        return [work.sequence for work in batch if work.sequence.state is SequenceState.DECODE]


def _kv(span):
    return bytes(
        1 + (span.partition_at(position // PAGE_TOKENS)[0] + position) % 255 for position in range(span.start, span.end)
    )


def _next_piece(transfer):
    pieces = transfer.pieces_left(PAGE_TOKENS)
    if not pieces:
        raise InvariantError("no piece was asked for")
    return pieces[0]


def _checksum(values):
    return hashlib.sha256(values).digest()[:4]


class World:
    """`moves` lists all that could happen next, each as a method's name and its arguments."""

    def __init__(self, bounds):
        self.bounds, self.faults = bounds, bounds.faults
        self.decode, self.prefill = Worker(bounds.decode_pages), Worker(bounds.prefill_pages)
        self.decode.scheduler.transfer_id_prefix = "t"
        self.sequences = []
        self.orders = {}  # the prefill worker's sequences, by transfer
        self.network = []
        self.awaiting = {}  # by transfer: whether its receiver still waits for a reply
        self.landing = {}  # by transfer: a piece that has passed its checks
        self.answered = 0

    def moves(self):
        yield from [("submit",)] * (len(self.sequences) < len(self.bounds.prompts))
        yield from [("step_decode",), ("step_prefill",)]
        for message in dict.fromkeys(self.network):
            yield "deliver", message
            yield from [("lose", message), ("repeat", message)] * bool(self.faults)
        for name, transfer in self._transfers().items():
            if name in self.landing:
                yield "copy_in", name
            elif not self.awaiting[name] or not transfer.wanted:
                yield "hand_back", name
            if self.awaiting[name] and (self.faults or self._is_quiet()):
                yield "time_out", name
        yield from (("expire", name) for name in self.orders if self.faults or self._is_quiet())
        if self.faults:
            yield from (("cancel", at) for at, one in enumerate(self.sequences) if SEQUENCE_TRANSITIONS[one.state])
            yield from [("kill_prefill",)] * bool(self.orders)

    def submit(self):
        salt, length = self.bounds.prompts[len(self.sequences)]
        public = public_pages_for("public", self.bounds.public_tokens)
        partition = partition_for(salt, share_unsalted=False)._replace(public=public)
        self.sequences.append(self.decode.start([7] * length, partition, salt))

    def step_decode(self):
        for sequence in self.decode.step():
            self.decode.end(sequence, SequenceState.FINISHED)
            self.answered += 1
        for name, transfer in self._transfers().items():
            if name not in self.awaiting:
                self.awaiting[name] = True
                self._send("order", name, len(transfer.tokens), transfer.partition, transfer.owner)

    def step_prefill(self):
        for sequence in self.prefill.step():
            sequence.transition_to(SequenceState.SENDING)
            self._send("prefilled", next(name for name, one in self.orders.items() if one is sequence))

    def deliver(self, message):
        self.network.remove(message)
        kind, name, *details = message
        if kind in ("order", "pull", "close"):
            getattr(self, f"_on_{kind}")(name, *details)
        elif self.awaiting.get(name):
            try:
                getattr(self, f"_on_{kind}")(self._transfers()[name], *details)
            except ApiError:
                self.awaiting[name] = False
            except InvariantError:  # A reply out of turn has no move. The receiver's task ends, as for any error.
                self.awaiting[name] = False

    def copy_in(self, name):
        transfer, (piece, values) = self._transfers()[name], self.landing.pop(name)
        self.decode.write(piece, values)
        transfer.end_write(piece.end - piece.start)
        self._pull(transfer)

    def hand_back(self, name):
        (transfer := self._transfers()[name]).end()
        del self.awaiting[name]
        self._send("close", name)
        if failed := self.decode.scheduler.end_transfer(transfer):
            self.decode.end(failed, SequenceState.FAILED)

    def lose(self, message):
        self.faults -= 1
        self.network.remove(message)

    def repeat(self, message):
        self.faults -= 1
        self._send(*message)

    def cancel(self, at):
        self.faults -= 1
        self.decode.end(self.sequences[at], SequenceState.CANCELLED)

    def time_out(self, name):
        self.faults -= not self._is_quiet()
        self.awaiting[name] = False
        self.decode.end(self.decode.scheduler.transfers[self._transfers()[name]], SequenceState.FAILED)

    def expire(self, name):
        """Also what a prefill worker sees of a decode worker's death."""
        self.faults -= not self._is_quiet()
        self._on_close(name)

    def kill_prefill(self):
        """It restarts empty. What it had sent, and what was sent to it, may still arrive."""
        self.faults -= 1
        self.prefill, self.orders = Worker(self.bounds.prefill_pages), {}

    def check_at_rest(self):
        for worker in (self.decode, self.prefill):
            if worker.scheduler.waiting or not worker.scheduler.is_idle:
                raise BrokenError("a request never ended")
            worker.scheduler.pool.check_idle()

    def _on_order(self, name, length, partition, owner):
        if name in self.orders or length >= self.bounds.prefill_pages * PAGE_TOKENS:
            self._send("refused", name)
        else:
            self.orders[name] = self.prefill.start([7] * length, partition, owner)

    def _on_pull(self, name, start, end):
        try:
            request = self.orders[name].request
            values = self.prefill.read(self.prefill.scheduler.span_to_send(request, start, end))
        except (KeyError, ApiError):
            self._send("refused", name)
        else:
            self._send(
                "piece",
                name,
                Manifest(
                    name, request.partition.root, request.owner, start, end, _checksum(values), request.partition.public
                ),
                values,
            )

    def _on_close(self, name):
        if sequence := self.orders.pop(name, None):
            self.prefill.end(sequence, SequenceState.CANCELLED)

    def _on_refused(self, transfer):
        self.awaiting[transfer.id] = False

    def _on_prefilled(self, transfer):
        if transfer.state is not TransferState.WRITING:
            transfer.begin_pulling(0)
            self._pull(transfer)

    def _on_piece(self, transfer, manifest, values):
        transfer.begin_write(piece := _next_piece(transfer), manifest, _checksum(values))
        self.landing[transfer.id] = piece, values

    def _pull(self, transfer):
        if transfer.is_complete:
            self.awaiting[transfer.id] = False
        elif self.awaiting[transfer.id]:
            piece = _next_piece(transfer)
            self._send("pull", transfer.id, piece.start, piece.end)

    def _send(self, *message):
        self.network = sorted([*self.network, message])

    def _transfers(self):
        return {transfer.id: transfer for transfer in self.decode.scheduler.transfers}

    def _is_quiet(self):
        """Nothing is under way, so only a timeout can end the wait, and it costs no fault."""
        computing = any(one.state is not SequenceState.SENDING for one in self.orders.values())
        return not (self.network or self.landing or (computing and not self.prefill.scheduler.running))

    def key(self):
        """All that the future depends on, whatever order it came about in."""
        workers = [
            (
                worker.slots,
                [(page.state.value, page.generation, page.ref_count, page.digest, page.owners) for page in pool._pages],
                [page.index for page in pool._free],
                [(owner, list(queue)) for owner, queue in sorted(pool._cache.items())],
                [_describe(one) for one in worker.scheduler.waiting + worker.scheduler.running],
            )
            for worker in (self.decode, self.prefill)
            for pool in [worker.scheduler.pool]
        ]
        transfers = [
            (t.id, t.state.value, t.received_tokens, t.wanted, t.span) for t in self.decode.scheduler.transfers
        ]
        sequences = [_describe(one) for one in self.sequences], [(n, _describe(s)) for n, s in self.orders.items()]
        rest = self.faults, self.network, self.awaiting, self.landing, self.decode.scheduler.counts["transfers"]
        return hashlib.blake2b(repr((workers, transfers, sequences, rest)).encode(), digest_size=12).digest()


def _describe(sequence):
    return (
        sequence.request.owner,
        len(sequence.tokens),
        sequence.state.value,
        sequence.computed_tokens,
        [*map(tuple, sequence.block_table)],
    )


class Explored(NamedTuple):
    states: int
    moves: set[str]
    most_answered: int
    broken: str | None = None
    trace: tuple = ()


def explore(bounds):
    """Breadth first, so that a counterexample is a shortest one."""
    first = World(bounds)
    seen, queue, names, answered = {first.key()}, deque([(pickle.dumps(first), first.key(), ())]), set(), 0
    while queue:
        saved, key, trace = queue.popleft()
        at_rest, path = True, trace
        try:
            world, after = pickle.loads(saved), key
            for name, *arguments in list(world.moves()):
                if after != key:  # The last move changed the world.
                    world = pickle.loads(saved)
                path = (*trace, (name, *arguments))
                getattr(world, name)(*arguments)
                names.add(name)
                after = world.key()
                at_rest = at_rest and after == key
                if after not in seen:
                    seen.add(after)
                    queue.append((pickle.dumps(world), after, path))
            if at_rest:
                world.check_at_rest()
                answered = max(answered, world.answered)
        except (BrokenError, InvariantError) as error:
            return Explored(len(seen), names, answered, str(error), path)
    return Explored(len(seen), names, answered)
