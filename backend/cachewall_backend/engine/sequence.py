"""One choice of a request on its way through the engine."""

from functools import cached_property
from random import Random

from cachewall_backend.engine.request import Request
from cachewall_backend.engine.text import TextStream
from cachewall_backend.memory.layout import PAGE_TOKENS, PageRef, Span
from cachewall_backend.memory.prefix import PrefixChain
from cachewall_backend.states import SEQUENCE_MOVES, SequenceState, move


class Sequence:
    def __init__(self, request: Request, choice: int) -> None:
        self.request = request
        self.choice = choice
        self.prompt = request.prompts[choice // request.n]
        self.tokens = list(self.prompt.tokens)
        self.state = SequenceState.NEW
        self.block_table: list[PageRef] = []
        self.computed = 0  # tokens whose keys and values are in the block table
        self.started = self.preempted = False
        self.started_at = self.prefilled_at = 0  # by the scheduler's count of turns
        self.blocked_at: int | None = None  # when it was first in line, and did not fit
        self.chain = PrefixChain(request.partition.root)
        self.text = TextStream(request.sampling.stop)
        self.constraint = request.sampling.constraint and request.sampling.constraint.copy()

    @cached_property
    def random(self) -> Random:
        seed = self.request.sampling.seed
        return Random(None if seed is None else f"{seed}/{self.choice % self.request.n}")

    @property
    def generated(self) -> list[int]:
        return self.tokens[len(self.prompt.tokens) :]

    @property
    def at_limit(self) -> bool:
        return len(self.tokens) >= len(self.prompt.tokens) + self.prompt.max_tokens

    def become(self, state: SequenceState) -> None:
        self.state = move(SEQUENCE_MOVES, self.state, state)

    def prefix_digests(self) -> list[bytes]:
        """Of what may come from the cache. The last token is always computed, since its logits are not cached."""
        return self.chain.digests(self.tokens, (len(self.tokens) - 1) // PAGE_TOKENS)

    def next_span(self, most_tokens: int) -> Span:
        end = min(len(self.tokens), self.computed + most_tokens)
        return Span(self.request.partition.root, self.block_table, self.computed, end)
