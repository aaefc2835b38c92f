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

    def __init__(self, access: StepAccess, scale: float, cap: float) -> None:
        self._access = access
        self._scale = scale
        self._cap = cap
        first_rows = [0, *accumulate(span.length for span in access.spans)]
        groups = _group_spans(access.spans)
        page_indices = [access.page_index(members) for members in groups]
        most_pages = max(len(page_index) for page_index in page_indices)
        scratch = access.store.data.new_empty(most_pages, PAGE_TOKENS, access.store.shape.width)
        self._groups = []
        for members, page_index in zip(groups, page_indices, strict=True):
            rows = slice(first_rows[members[0]], first_rows[members[-1] + 1])
            self._groups.append(_SpanGroup(access, members, page_index, scratch, rows))

    def __call__(self, layer: int, queries: Tensor, kv: Tensor, window: int) -> Tensor:
        """Store the step's keys and values, then attend. Each tensor has a row per token."""
        self._access.write(layer, kv)
        parts = [group.attend(layer, queries[group.rows], window, self._scale, self._cap) for group in self._groups]
        return parts[0] if len(parts) == 1 else torch.cat(parts)


def capped(values: Tensor, cap: float) -> Tensor:
    """Bend values smoothly so that none is beyond `cap`. With 0 they stay as they are."""
    return (values / cap).tanh() * cap if cap else values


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
    """Return whether a span may be added to a group: all are single tokens, and padding them costs little."""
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

        self._spans = spans
        self._context_length = context_length
        self._masks: dict[int, Tensor] = {}  # by window

    def attend(self, layer: int, queries: Tensor, window: int, scale: float, cap: float) -> Tensor:
        """Gather the group's pages of one layer, and return a row of attention for each of its tokens."""
        self._access.read(layer, self._page_index, self._gathered_pages)
        # For single tokens, the query heads that share a key head stand in for positions, so no key is repeated.
        queries = queries.view(self._query_shape)
        if self._is_chunk:
            queries = queries.transpose(1, 2)
        if window >= self._context_length:
            window = 0
        if cap:
            out = self._attend_capped(queries, window, scale, cap)
        else:
            is_causal = self._is_chunk and self._spans[0].start == 0 and not window
            sees_all = not window and min(span.start for span in self._spans) >= self._context_length - 1
            mask = None if is_causal or sees_all else self._mask(window)
            out = scaled_dot_product_attention(
                queries, self._keys, self._values, mask, is_causal=is_causal, scale=scale, enable_gqa=self._is_chunk
            )
        if self._is_chunk:
            out = out.transpose(1, 2)
        return torch.reshape(out, (self._token_count, -1))

    def _attend_capped(self, queries: Tensor, window: int, scale: float, cap: float) -> Tensor:
        """Attend step by step, since torch's own attention cannot cap the scores."""
        repeats = queries.shape[1] // self._keys.shape[1]
        keys = self._keys.repeat_interleave(repeats, 1)
        values = self._values.repeat_interleave(repeats, 1)
        scores = capped((queries @ keys.mT).float() * scale, cap) + self._mask(window)
        out: Tensor = scores.softmax(3).to(values.dtype) @ values
        return out

    def _mask(self, window: int) -> Tensor:
        """Return the additive mask that hides from each token all after it, padding too, and all before its window."""
        if window not in self._masks:
            device = self._keys.device
            positions = [position for span in self._spans for position in range(span.start, span.end)]
            query_positions = torch.tensor(positions, device=device)
            key_positions = torch.arange(self._context_length, device=device)
            distances = query_positions[:, None] - key_positions
            is_hidden = (distances < 0) | (distances >= (window or self._context_length))
            mask = self._keys.new_zeros(is_hidden.shape).masked_fill_(is_hidden, -torch.inf)
            self._masks[window] = mask.view(len(self._spans), 1, -1, self._context_length)
        return self._masks[window]
