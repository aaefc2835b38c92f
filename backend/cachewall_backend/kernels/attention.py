"""Paged attention in plain PyTorch: it gathers each span's pages into a buffer, and calls torch's own attention."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from cachewall_backend.memory.layout import PAGE_TOKENS, Span
from cachewall_backend.memory.store import StepAccess

# Single-token spans are attended together, padded to the longest. These bound the padding and the copy.
_MAX_GROUP_TOKENS = 32768
_MAX_PADDING_FACTOR = 1.5
_PADDING_SLACK_TOKENS = 64


class PagedAttention:
    """Attention for one step. All that does not depend on the layer is worked out once, as it is created."""

    def __init__(self, access: StepAccess) -> None:
        self._access = access
        first_rows = [0, *accumulate(span.length for span in access.spans)]
        groups = _group_spans(access.spans)
        page_indices = [access.page_index(members) for members in groups]
        most_pages = max(len(page_index) for page_index in page_indices)
        scratch = access.store.data.new_empty(most_pages, PAGE_TOKENS, access.store.shape.width)
        self._groups = []
        for members, page_index in zip(groups, page_indices, strict=True):
            rows = slice(first_rows[members[0]], first_rows[members[-1] + 1])
            self._groups.append(_SpanGroup(access, members, page_index, scratch, rows))

    def __call__(self, layer: int, queries: Tensor, kv: Tensor) -> Tensor:
        """Store the step's keys and values, then attend. Each tensor has a row per token."""
        self._access.write(layer, kv)
        if len(self._groups) == 1:
            return self._groups[0].attend(layer, queries)
        return torch.cat([group.attend(layer, queries[group.rows]) for group in self._groups])


def batch_order(span: Span) -> tuple[bool, int]:
    """Return a sort key that puts single tokens first, and spans that can be attended together next to each other."""
    return span.length > 1, span.end


def _group_spans(spans: Sequence[Span]) -> list[list[int]]:
    """Divide the spans, by their indices, into runs that one call can attend."""
    groups: list[list[int]] = []
    for index, span in enumerate(spans):
        if groups and _can_join([spans[member] for member in groups[-1]], span):
            groups[-1].append(index)
        else:
            groups.append([index])
    return groups


def _can_join(group: list[Span], span: Span) -> bool:
    if span.length != 1 or group[0].length != 1:
        return False
    context_lengths = [member.end for member in (*group, span)]
    longest = max(context_lengths)
    lengths_are_alike = longest <= _MAX_PADDING_FACTOR * min(context_lengths) + _PADDING_SLACK_TOKENS
    return lengths_are_alike and longest * len(context_lengths) <= _MAX_GROUP_TOKENS


class _SpanGroup:
    """The spans that one call attends: either one chunk of a prompt, or several single tokens."""

    def __init__(
        self, access: StepAccess, members: list[int], page_index: Tensor, scratch: Tensor, rows: slice
    ) -> None:
        self.rows = rows
        self._access = access
        self._page_index = page_index
        spans = [access.spans[member] for member in members]
        _, kv_heads, head_dim = access.store.shape
        context_length = max(span.end for span in spans)

        # The keys and values are views of the gathered pages, by span, head, position and dimension.
        self._gathered_pages = scratch[: len(page_index)]
        by_position = self._gathered_pages.view(len(spans), -1, 2, kv_heads, head_dim)[:, :context_length]
        self._keys, self._values = by_position.permute(2, 0, 3, 1, 4)

        self._token_count = rows.stop - rows.start
        self._is_chunk = self._token_count > len(spans)
        if self._is_chunk:
            self._query_shape = (1, self._token_count, -1, head_dim)
        else:
            self._query_shape = (len(spans), kv_heads, -1, head_dim)

        self._is_causal = self._is_chunk and spans[0].start == 0
        self._mask: Tensor | None = None
        if not self._is_causal and min(span.start for span in spans) < context_length - 1:
            self._mask = _future_mask(spans, context_length, scratch)

    def attend(self, layer: int, queries: Tensor) -> Tensor:
        self._access.read(layer, self._page_index, self._gathered_pages)
        queries = queries.view(self._query_shape)
        if self._is_chunk:
            out = scaled_dot_product_attention(
                queries.transpose(1, 2),
                self._keys,
                self._values,
                self._mask,
                is_causal=self._is_causal,
                enable_gqa=True,
            ).transpose(1, 2)
        else:
            # The query heads that share a key head stand in for query positions, so no key is repeated.
            out = scaled_dot_product_attention(queries, self._keys, self._values, self._mask)
        return out.reshape(self._token_count, -1)


def _future_mask(spans: list[Span], context_length: int, like: Tensor) -> Tensor:
    """Return the additive mask that hides, from each token, the positions after its own. Padding is among those."""
    positions: list[int] = []
    for span in spans:
        positions += range(span.start, span.end)
    query_positions = torch.tensor(positions, device=like.device)
    is_future = torch.arange(context_length, device=like.device) > query_positions[:, None]
    mask = like.new_zeros(is_future.shape).masked_fill_(is_future, -torch.inf)
    return mask.view(len(spans), 1, -1, context_length)
