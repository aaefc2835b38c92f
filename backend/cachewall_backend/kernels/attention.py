"""Paged attention in plain PyTorch."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from cachewall_backend.memory.layout import PAGE_TOKENS, Span
from cachewall_backend.memory.store import Access

# Single-token spans are attended together, padded to the longest. These bound the padding and the copy.
_GROUP_TOKENS = 32768
_PADDING_SLACK_TOKENS = 64


class PagedAttention:
    """Attention for one step. All that does not depend on the layer is worked out once, here."""

    def __init__(self, access: Access) -> None:
        self._access = access
        offsets = [0, *accumulate(span.end - span.start for span in access.spans)]
        groups = [(members, access.page_index(members)) for members in _group(access.spans)]
        scratch = access.store.data.new_empty(
            max(len(index) for _, index in groups), PAGE_TOKENS, access.store.shape.width
        )
        self._groups = [
            _Group(access, members, index, scratch, slice(offsets[members[0]], offsets[members[-1] + 1]))
            for members, index in groups
        ]

    def __call__(self, layer: int, queries: Tensor, kv: Tensor) -> Tensor:
        """Store the step's keys and values, then attend. Each tensor has a row per token."""
        self._access.write(layer, kv)
        if len(self._groups) == 1:
            return self._groups[0].attend(layer, queries)
        return torch.cat([group.attend(layer, queries[group.rows]) for group in self._groups])


def batch_order(span: Span) -> tuple[bool, int]:
    """A sort key that puts spans which can be attended together next to each other."""
    return span.end - span.start > 1, span.end


def _group(spans: Sequence[Span]) -> Iterator[list[int]]:
    for single, run in groupby(range(len(spans)), lambda i: spans[i].end - spans[i].start == 1):
        members: list[int] = []
        for i in run:
            ends = [spans[member].end for member in (*members, i)]
            alike = max(ends) <= 1.5 * min(ends) + _PADDING_SLACK_TOKENS
            if members and not (single and alike and max(ends) * len(ends) <= _GROUP_TOKENS):
                yield members
                members = []
            members.append(i)
        yield members


class _Group:
    """Either one chunk of a prompt or several single tokens."""

    def __init__(self, access: Access, members: list[int], index: Tensor, scratch: Tensor, rows: slice) -> None:
        self.rows = rows
        self._access = access
        self._index = index
        self._pages = scratch[: len(index)]
        spans = [access.spans[member] for member in members]
        _, heads, head_dim = access.store.shape
        length = max(span.end for span in spans)
        gathered = self._pages.view(len(spans), -1, 2, heads, head_dim)[:, :length]
        self._keys, self._values = gathered.permute(2, 0, 3, 1, 4)
        self._tokens = rows.stop - rows.start
        self._is_chunk = self._tokens > len(spans)
        self._query_shape = (1, self._tokens, -1, head_dim) if self._is_chunk else (len(spans), heads, -1, head_dim)

        self._mask: Tensor | None = None
        self._causal = self._is_chunk and spans[0].start == 0
        positions = [position for span in spans for position in range(span.start, span.end)]
        if not self._causal and min(positions) < length - 1:
            last_visible = torch.tensor(positions, device=index.device)
            hidden = torch.arange(length, device=index.device) > last_visible[:, None]
            mask = scratch.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
            self._mask = mask.view(len(spans), 1, -1, length)

    def attend(self, layer: int, queries: Tensor) -> Tensor:
        self._access.read(layer, self._index, self._pages)
        queries = queries.view(self._query_shape)
        if self._is_chunk:
            out = scaled_dot_product_attention(
                queries.transpose(1, 2), self._keys, self._values, self._mask, is_causal=self._causal, enable_gqa=True
            ).transpose(1, 2)
        else:
            # The query heads that share a key head stand in for query positions, so no key is repeated.
            out = scaled_dot_product_attention(queries, self._keys, self._values, self._mask)
        return out.reshape(self._tokens, -1)
