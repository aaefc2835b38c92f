"""A sequence, which is the unit that the scheduler runs."""

from array import array
from functools import cached_property
from random import Random

from cachewall_backend.engine.request import Request, Sample
from cachewall_backend.engine.text import TextStream
from cachewall_backend.memory.layout import PAGE_TOKENS, PageRef, Span
from cachewall_backend.memory.prefix import PrefixChain
from cachewall_backend.states import SEQUENCE_TRANSITIONS, SequenceState, transition


class TokenCounts:
    """How often each token has been generated, in arrays that the sampler can use without a loop over them."""

    def __init__(self) -> None:
        self.tokens = array("q")
        self.counts = array("q")
        self._index_by_token: dict[int, int] = {}

    def add(self, token: int) -> None:
        """Count a token once more."""
        if token not in self._index_by_token:
            self._index_by_token[token] = len(self.tokens)
            self.tokens.append(token)
            self.counts.append(0)
        self.counts[self._index_by_token[token]] += 1


class Sequence:
    """One choice of a request: its tokens so far, its pages and its state."""

    def __init__(self, request: Request, choice: int) -> None:
        self.request = request
        self.choice = choice
        self.owner = request.owner
        self.public = request.partition.public
        self.prompt = request.prompts[choice // request.n]
        self.state = SequenceState.NEW
        self.block_table: list[PageRef] = []
        self.computed_tokens = 0  # those whose keys and values are in the block table
        self.has_started = False
        self.was_preempted = False

        # These three are readings of the scheduler's turn counter.
        self.start_turn = 0
        self.last_prefill_turn = 0
        self.blocked_turn: int | None = None  # when it was first in line, and did not fit

        self.generated = TokenCounts()  # kept only if the request has a penalty
        self.chain = PrefixChain(request.partition)
        self.text = TextStream(request.sampling.stop)

        # With a grammar, a sampled token waits here until the grammar has taken it and the next mask has come.
        self.pending_sample: Sample | None = None
        self.awaits_grammar = False
        self.mask: bytes | None = None  # None without a grammar, or once the grammar allows no further token
        if request.constraint is not None:
            self.mask = request.constraint.first_mask

    @cached_property
    def tokens(self) -> list[int]:
        """The prompt and then the generated tokens. It is made at first use, so a refused request copies nothing."""
        return list(self.prompt.tokens)

    @cached_property
    def distinct_prompt_tokens(self) -> "array[int]":
        """Each token that the prompt has, once."""
        return array("q", set(self.prompt.tokens))

    @cached_property
    def random(self) -> Random:
        """The sequence's own random stream, so that a seed gives the same tokens in any batch."""
        seed = self.request.sampling.seed
        if seed is None:
            return Random()
        return Random(f"{seed}/{self.choice % self.request.n}")

    @property
    def generated_tokens(self) -> int:
        """How many tokens it has generated."""
        return len(self.tokens) - len(self.prompt.tokens)

    @property
    def reached_max_tokens(self) -> bool:
        """Whether it has generated all the tokens that it may."""
        return self.generated_tokens >= self.prompt.max_tokens

    @property
    def lacks_public_pages(self) -> bool:
        """Whether some of its public pages are still to be computed."""
        return self.computed_tokens < self.public.pages * PAGE_TOKENS

    def append(self, token: int) -> None:
        """Add a generated token."""
        self.tokens.append(token)
        sampling = self.request.sampling
        if sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1:
            self.generated.add(token)

    def transition_to(self, state: SequenceState) -> None:
        """Change state, or raise `InvariantError` if the state machine does not allow it."""
        self.state = transition(SEQUENCE_TRANSITIONS, self.state, state)

    def prefix_digests(self) -> list[bytes]:
        """Return the digests of the pages that may come from the cache.

        The last token is always computed, since its logits are not cached.
        """
        return self.chain.digests(self.tokens, (len(self.tokens) - 1) // PAGE_TOKENS)

    def next_span(self, max_tokens: int) -> Span:
        """Return the span of the next tokens that are still to be computed."""
        end = min(len(self.tokens), self.computed_tokens + max_tokens)
        return self.span(self.computed_tokens, end)

    def span(self, start: int, end: int) -> Span:
        """Return the span of these positions."""
        return Span(self.request.partition.root, self.block_table, start, end, self.public)
