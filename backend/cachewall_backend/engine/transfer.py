"""The state of one KV transfer from a prefill worker, as the decode worker sees it. No sockets and no tensors."""

from dataclasses import dataclass
from typing import NamedTuple

from cachewall_backend.errors import InvariantError
from cachewall_backend.memory.layout import PageRef, PublicPages, Span
from cachewall_backend.memory.prefix import Partition
from cachewall_backend.states import TRANSFER_TRANSITIONS, TransferState, transition
from cachewall_wire.errors import ApiError

PIECE_BYTES = 64 * 2**20  # at most, unless one page is larger
MAX_PIECES_HELD = 8  # by one worker, outside its pool


class Manifest(NamedTuple):
    """The sender's description of one piece of a transfer, from its own records. It travels over HTTP."""

    transfer: str
    partition: bytes
    owner: str
    start: int
    end: int
    checksum: bytes
    public: PublicPages = PublicPages()


@dataclass(eq=False)
class Transfer:
    """The transfer of one prompt's KV, piece by piece.

    The scheduler creates it and the receiver drives it. Until it has ended, the scheduler only clears `wanted`.
    """

    id: str
    tokens: list[int]
    partition: Partition
    owner: str
    span: Span  # all but the last token, which the decode worker computes for its logits
    state: TransferState = TransferState.REQUESTED
    received_tokens: int = 0
    cached_tokens: int = 0  # the prefill worker's hit
    wanted: bool = True  # whether its sequence is still running

    @property
    def pages(self) -> list[PageRef]:
        """The decode worker's pages that the transfer writes to."""
        return list(self.span.written_pages)

    @property
    def is_complete(self) -> bool:
        """Whether every piece has been written."""
        return self.received_tokens == self.span.length

    def begin_pulling(self, cached_tokens: int) -> None:
        """Record that a prefill worker has computed the prompt, with a cache hit of this size."""
        self._transition_to(TransferState.PULLING)
        self.cached_tokens = cached_tokens

    def pieces_left(self, max_tokens: int) -> list[Span]:
        """Return the spans that are still to be written, in their order."""
        starts = range(self.span.start + self.received_tokens, self.span.end, max_tokens)
        return [self.span._replace(start=start, end=min(self.span.end, start + max_tokens)) for start in starts]

    def begin_write(self, piece: Span, manifest: Manifest, received_checksum: bytes) -> None:
        """Allow a piece to be written, or raise if its manifest differs from what was asked for and received."""
        if piece.start != self.span.start + self.received_tokens:
            raise InvariantError("a piece was to be written out of turn")
        expected = Manifest(
            transfer=self.id,
            partition=piece.partition,
            owner=self.owner,
            start=piece.start,
            end=piece.end,
            checksum=received_checksum,
            public=piece.public,
        )
        for name in Manifest._fields:
            if getattr(manifest, name) != getattr(expected, name):
                raise transfer_failed(f"a piece has the wrong {name}")
        self._transition_to(TransferState.WRITING)

    def end_write(self, written_tokens: int) -> None:
        """Record that the write of a piece is over."""
        self._transition_to(TransferState.PULLING)
        self.received_tokens += written_tokens

    def end(self) -> None:
        """End the transfer, complete or not. No write may be under way, and none can begin afterwards."""
        self._transition_to(TransferState.ENDED)

    def _transition_to(self, state: TransferState) -> None:
        self.state = transition(TRANSFER_TRANSITIONS, self.state, state)


def transfer_failed(reason: str) -> ApiError:
    """Return the error for a request whose KV did not arrive."""
    return ApiError("kv_transfer_failed", f"The prompt's KV did not arrive: {reason}.", headers={"retry-after": "1"})
