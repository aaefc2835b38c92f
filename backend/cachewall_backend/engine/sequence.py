"""A sequence, which is the unit that the scheduler runs."""

from functools import cached_property
from random import Random

from cachewall_backend.engine.request import Request, Sample
from cachewall_backend.engine.text import TextStream
from cachewall_backend.memory.layout import PAGE_TOKENS, BlockTable, Span
from cachewall_backend.memory.prefix import PrefixChain
from cachewall_backend.states import SEQUENCE_TRANSITIONS, SequenceState, transition


class Sequence:
    """One choice of a request: its tokens so far, its pages and its state."""

    def __init__(self, request: Request, choice: int) -> None:
        self.request = request
        self.choice = choice
        self.owner = request.owner
        self.root = request.partition.root
        self.public = request.partition.public
        self.prompt = request.prompts[choice // request.n]
        self.state = SequenceState.NEW
        self.block_table = BlockTable()
        self.computed_tokens = 0  # those whose keys and values are in the block table
        self.launched_tokens = 0  # those too that a step in flight computes
        self.unread_samples = 0  # tokens that the device has chosen, or will, and that are not yet in `tokens`
        self.has_started = False
        self.was_preempted = False

        # These three are readings of the scheduler's turn counter.
        self.start_turn = 0
        self.last_prefill_turn = 0
        self.blocked_turn: int | None = None  # when it was first in line, and did not fit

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
    def sampled_tokens(self) -> int:
        """How many tokens it has generated, with the unread ones."""
        return len(self.tokens) + self.unread_samples - len(self.prompt.tokens)

    @property
    def length(self) -> int:
        """How many tokens it has, with the unread ones."""
        return len(self.tokens) + self.unread_samples

    @property
    def is_in_flight(self) -> bool:
        """Whether it has a span in a step that has not been read."""
        return self.launched_tokens > self.computed_tokens

    @property
    def is_decoding(self) -> bool:
        """Whether a step can compute its newest token, and sample the next."""
        if self.unread_samples:
            return self.sampled_tokens < self.prompt.max_tokens and not self.request.keep_pages
        return self.state is SequenceState.DECODE

    @property
    def lacks_public_pages(self) -> bool:
        """Whether some of its public pages are still to be computed."""
        return self.computed_tokens < self.public.pages * PAGE_TOKENS

    def transition_to(self, state: SequenceState) -> None:
        """Change state, or raise `InvariantError` if the state machine does not allow it."""
        self.state = transition(SEQUENCE_TRANSITIONS, self.state, state)

    def prefix_digests(self) -> list[bytes]:
        """Return the digests of the pages that may come from the cache.

        The last token is always computed, since its logits are not cached.
        """
        return self.chain.digests(self.tokens, (len(self.tokens) - 1) // PAGE_TOKENS)

    def span(self, start: int, end: int) -> Span:
        """Return the span of these positions."""
        return Span(self.root, self.block_table, start, end, self.public)
