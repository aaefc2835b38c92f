"""The whole engine under any order of requests, cancellations, erasures and time, alone and as a decode worker."""

from functools import cache

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from cachewall_backend.engine.capacity import Capacity
from cachewall_backend.engine.engine import Engine
from cachewall_backend.engine.request import Output
from cachewall_backend.engine.transfer import Manifest
from cachewall_backend.memory.copying import copy_in, copy_out
from cachewall_backend.states import TransferState
from cachewall_wire.errors import ApiError
from tests.support.random_model import submit
from tests.support.tiny import reference_tokens, tokens_of

pytestmark = pytest.mark.slow

STEMS = [tuple(range(50, 120)), tuple(range(200, 270))]
OWNERS = st.sampled_from(["a", "b", "c"])
MOST_TOKENS = 20


class Traffic(RuleBasedStateMachine):
    def __init__(self, loaded, expected, split):
        super().__init__()
        self.loaded, self.expected, self.now = loaded, expected, 0
        self.engine = Engine(loaded.model, loaded.tokenizer, Capacity(160, 128, 4, 3, 24, cache_seconds=10))
        self.engine.clock = lambda: self.now
        self.engine.scheduler.transfer_id_prefix = "t" if split else None
        self.requests = []

    @rule(
        stem=st.sampled_from(STEMS),
        length=st.sampled_from([1, 16, 17, 33, 47, 70]),
        count=st.sampled_from([1, 3, MOST_TOKENS]),
        owner=OWNERS,
        salt=st.sampled_from(["own", "group", None]),
    )
    def ask(self, stem, length, count, owner, salt):
        try:
            sent = submit(self.engine, stem[:length], count, owner if salt == "own" else salt, owner)
        except ApiError as error:
            assert error.code == "overloaded"
        else:
            self.requests.append([stem[:length], *sent, False])

    @rule(steps=st.integers(1, 6), overlaps=st.booleans())
    def step(self, steps, overlaps):
        self.engine.overlaps = overlaps
        for _ in range(steps):
            self.engine.step()

    @precondition(lambda self: self.requests)
    @rule(at=st.integers(0, 100))
    def cancel(self, at):
        (entry := self.requests[at % len(self.requests)])[3] = True
        self.engine.cancel(entry[1])

    @rule(owner=OWNERS)
    def erase(self, owner):
        self.engine.erase(owner)
        assert not any(owner in page.owners for page in self.engine.scheduler.pool._by_digest.values())

    @rule(seconds=st.sampled_from([4, 11]))
    def wait(self, seconds):
        self.now += seconds

    @precondition(lambda self: self._open())
    @rule(at=st.integers(0, 100), tokens=st.sampled_from([0, 16, 128, 128]))
    def carry(self, at, tokens):
        """A piece lands, whether or not it is still wanted; or the transfer breaks off."""
        transfer = self._open()[at % len(self._open())]
        if transfer.state is TransferState.REQUESTED:
            transfer.begin_pulling(0)
        if tokens:
            piece = transfer.pieces_left(tokens)[0]
            transfer.begin_write(
                piece, Manifest(transfer.id, piece.partition, transfer.owner, piece.start, piece.end, b""), b""
            )
            copy_in(self.engine.store, piece, self._prefilled(transfer.tokens, piece))
            transfer.end_write(piece.end - piece.start)
        if transfer.is_complete or not tokens:
            transfer.end()
            self.engine.end_transfer(transfer)

    @invariant()
    def every_token_is_right_and_every_free_page_is_blank(self):
        for prompt, _, outputs, _ in self.requests:
            tokens = tokens_of(output for output in outputs if isinstance(output, Output))
            assert tokens == self.expected(prompt)[: len(tokens)]
        assert not self.engine.store.data[:, [page.index for page in self.engine.scheduler.pool._free]].any()
        assert not self.engine.counts["ownership_violations"]

    def teardown(self):
        for _ in range(1000):
            while self._open():
                self.carry(0, 128)
            if not self.engine.step() and self.engine.scheduler.is_idle:
                break
        for _, _, outputs, cancelled in self.requests:
            assert cancelled or isinstance(outputs[-1], ApiError) or outputs[-1].finish_reason
        self.wait(11)
        self.engine.step()
        assert self.engine.scheduler.pool.counts().free == 10 and not self.engine.store.data.any()

    def _open(self):
        return [one for one in self.engine.scheduler.transfers if one.state is not TransferState.ENDED]

    def _prefilled(self, tokens, piece):
        other = Engine(self.loaded.model, self.loaded.tokenizer, Capacity(128, 128, 1, 0, 128))
        (request := submit(other, tokens, 1)[0]).keep_pages = True
        other.step()
        return copy_out(other.store, other.scheduler.span_to_send(request, piece.start, piece.end))


@pytest.mark.parametrize("split", [False, True])
def test_any_traffic_gives_the_reference_tokens_and_leaves_nothing(tiny, tiny_engine, split):
    loaded, expected = tiny_engine(), cache(lambda prompt: reference_tokens(tiny[1], prompt, MOST_TOKENS))
    bounds = settings(max_examples=60, stateful_step_count=60)
    run_state_machine_as_test(lambda: Traffic(loaded, expected, split), settings=bounds)
