"""One prompt's KV on its way from a prefill worker, as the decode worker sees it. No sockets and no tensors."""

from dataclasses import dataclass
from typing import NamedTuple

from cachewall_backend.memory.layout import PAGE_TOKENS, PageRef, Span, pages_for
from cachewall_backend.memory.prefix import Partition
from cachewall_backend.states import TRANSFER_MOVES, TransferState, move
from cachewall_wire.errors import ApiError


class Manifest(NamedTuple):
    """What the sender says of a piece, from its own records. It travels with the control messages."""

    transfer: str
    partition: bytes
    owner: str
    start: int
    end: int
    checksum: bytes


@dataclass(eq=False)
class Transfer:
    """The courier moves it along, until it hands it back to the scheduler. The scheduler only clears `wanted`."""

    id: str
    tokens: list[int]
    partition: Partition
    owner: str
    span: Span  # all but the last token, which the decode worker computes for its logits
    state: TransferState = TransferState.ORDERED
    landed_tokens: int = 0
    cached_tokens: int = 0  # the prefill worker's hit
    wanted: bool = True

    @property
    def pages(self) -> list[PageRef]:
        return list(self.span.block_table[self.span.start // PAGE_TOKENS : pages_for(self.span.end)])

    @property
    def is_complete(self) -> bool:
        return self.span.start + self.landed_tokens == self.span.end

    def prefilled(self, cached_tokens: int) -> None:
        self._become(TransferState.PULLING)
        self.cached_tokens = cached_tokens

    def next_piece(self, most_tokens: int) -> Span:
        start = self.span.start + self.landed_tokens
        return self.span._replace(start=start, end=min(self.span.end, start + most_tokens))

    def begin_write(self, piece: Span, manifest: Manifest, checksum: bytes) -> None:
        """`checksum` is of what has arrived."""
        expected = Manifest(self.id, piece.partition, self.owner, piece.start, piece.end, checksum)
        if wrong := [name for name, said, due in zip(Manifest._fields, manifest, expected, strict=True) if said != due]:
            raise broken(f"a piece has the wrong {wrong[0]}")
        self._become(TransferState.WRITING)

    def end_write(self, tokens: int) -> None:
        self._become(TransferState.PULLING)
        self.landed_tokens += tokens

    def end(self) -> None:
        """No write is under way, and none can begin."""
        self._become(TransferState.ENDED)

    def _become(self, state: TransferState) -> None:
        self.state = move(TRANSFER_MOVES, self.state, state)


def broken(reason: str) -> ApiError:
    return ApiError("kv_transfer_failed", f"The prompt's KV did not arrive: {reason}.", headers={"retry-after": "1"})
