"""Checking each Triton kernel by itself against arithmetic in fp64, on the device and the weights that it will serve.

Both sides get the same random inputs, so rounding cannot add up through the layers. A right kernel rounds its result
once, which costs at most half of the format's epsilon; attention also rounds its weights. The bound is one epsilon.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, rms_norm, silu

from cachewall_backend.kernels.attention import capped
from cachewall_backend.kernels.gpu import attention, matmul, rows
from cachewall_backend.kernels.gpu.weights import embed, stored
from cachewall_backend.memory.layout import PAGE_TOKENS, PageRef, Span, pages_for, slots_of
from cachewall_backend.model.architecture import Experts
from cachewall_backend.model.quantization import Matrix, dense
from cachewall_backend.model.weights import Layer
from cachewall_backend.runners.base import Limits, Step
from cachewall_backend.runners.gpu import GpuRunner, StepSize
from cachewall_backend.runners.plain import PlainModel

_PIECE_VALUES = 32  # that are compared together, so that an error in a few is not lost among many
_OUTPUTS_AT_ONCE = 4096  # of a weight that the reference widens
_ROWS = 3


class Comparison(NamedTuple):
    """What a kernel gave, and what it should have."""

    name: str
    result: Tensor
    expected: Tensor

    @property
    def error(self) -> float:
        """The relative error of the worst piece."""
        differences = _pieces(self.result.double() - self.expected)
        sizes = _pieces(self.expected).norm(dim=1)
        least_size = _PIECE_VALUES * torch.finfo(self.result.dtype).smallest_normal  # Below it, digits are lost.
        return float((differences.norm(dim=1) / sizes.clamp(min=least_size)).max())


def _pieces(values: Tensor) -> Tensor:
    """Cut values into pieces. The last is filled from the start, since the error of a lone value can be any size."""
    flat = values.flatten()
    return torch.cat([flat, flat[: -len(flat) % _PIECE_VALUES]]).view(-1, min(_PIECE_VALUES, 2 * len(flat)))


def find_wrong_kernel(model: PlainModel) -> str | None:
    """Return which kernel is wrong for this model and by how much, or None if none is."""
    bound = torch.finfo(model.dtype).eps
    for comparison in comparisons(model):
        error = comparison.error
        is_close = error <= bound  # and so not NaN
        if not is_close:
            return f"{comparison.name} is off by {error:.2%}, and rounding explains at most {bound:.2%}"
    return None


@torch.inference_mode()
def comparisons(model: PlainModel) -> Iterator[Comparison]:
    """Run each kernel in each form that the model's layers need."""
    check = _Check(model)
    yield from check.row_kernels()
    kinds_of_layer = dict(zip(model.config.layers, model.layers, strict=True))
    matrices = [model.head]
    for settings, layer in kinds_of_layer.items():
        window = min(settings.window, attention.SPLIT_TOKENS + 5)  # A longer one runs the same code, in more memory.
        yield from check.paged_kernels(layer, model.ropes[settings.rope], window)
        matrices += [layer.qkv, layer.out]
        if model.config.experts and settings.has_experts:
            yield from check.expert_kernels(layer, model.config.experts)
            matrices.append(layer.router)
        else:
            matrices += [layer.gate_up[0], layer.down[0]]
    for matrix in {(*matrix.shape, stored(matrix).bits): matrix for matrix in matrices}.values():
        yield from check.products(matrix)


class _Check:
    """Makes inputs for a model's kernels, and runs them beside their references."""

    def __init__(self, model: PlainModel) -> None:
        self._model = model
        self._config = model.config
        self._generator = torch.Generator().manual_seed(0)

    def row_kernels(self) -> Iterator[Comparison]:
        model, config = self._model, self._config
        tokens = torch.tensor([0, config.vocab_size // 2, config.vocab_size - 1], device=model.device)
        embedded = embed(tokens, model.embedding, config.embedding_scale, model.dtype)
        yield Comparison("the embedding", embedded, self._widened(model.embedding[tokens]) * config.embedding_scale)

        hidden = self._random(_ROWS, config.hidden_size)
        hidden[0] *= config.norm_eps**0.5  # so that epsilon counts
        normalized = rows.normalized(hidden, model.norm, config.norm_eps)
        yield Comparison("the norm", normalized, self._norm(hidden.double(), model.norm))
        yield self._activation(config.intermediate_size)

    def products(self, weight: Matrix) -> Iterator[Comparison]:
        """Multiply by one matrix with each size of tile, and add to a residual stream if the result is as wide."""
        out_width, in_width = weight.shape
        row_counts = (_ROWS, matmul.MEDIUM_TILE.rows + 1, matmul.MAX_MEDIUM_ROWS + 1)
        inputs = self._random(max(row_counts), in_width)
        expected = self._product(inputs, weight)
        residual = (expected * self._random(*expected.shape).abs()).to(inputs.dtype)  # so that nothing cancels
        for count in row_counts:
            name = f"the product of {count} rows and a matrix of {out_width} by {in_width}"
            yield Comparison(name, matmul.matmul(inputs[:count], weight), expected[:count])
            if out_width == self._config.hidden_size:
                added = matmul.matmul(inputs[:count], weight, add_to=residual[:count].clone())
                yield Comparison(f"adding {name}", added, expected[:count] + residual[:count])

    def expert_kernels(self, layer: Layer, experts: Experts) -> Iterator[Comparison]:
        yield self._activation(experts.intermediate_size)
        for count in (_ROWS, matmul.SMALL_TILE.rows + 1):
            # A token's scores are all different, since a tie may go either way.
            ranks = torch.rand(count, experts.total, generator=self._generator).argsort(1).to(self._model.device)
            scores = ((ranks - experts.total // 2) / 16).to(self._model.dtype)
            chosen, shares = rows.choose_experts(scores, experts.per_token, experts.normalizes)
            best_shares, best = scores.double().softmax(1).topk(experts.per_token)
            if experts.normalizes:
                best_shares /= best_shares.sum(1, keepdim=True)
            yield Comparison("the experts' shares", shares, best_shares)
            yield Comparison("the choice of experts", (chosen == best).float(), torch.ones_like(best_shares))

            tiles = matmul.tiles_by_expert(best, experts.total)
            yield self._expert_product(self._random(count, layer.gate_up.shape[2]), layer.gate_up, best, tiles)
            yield self._expert_product(self._random(best.numel(), layer.down.shape[2]), layer.down, best, tiles)

        hidden = self._random(count, self._config.hidden_size)
        outputs = self._random(count, experts.per_token, self._config.hidden_size)
        expected = hidden + (outputs.double() * shares[:, :, None]).sum(1)
        rows.add_by_shares(hidden, outputs, shares)
        yield Comparison("the sum of the experts", hidden, expected)

    def paged_kernels(self, layer: Layer, rope: Tensor, window: int) -> Iterator[Comparison]:
        """Write and attend a step in one layer, over scattered pages of random keys and values."""
        config = self._config
        spans = self._spans(window)
        page_count = sum(len(span.block_table) for span in spans)
        tokens = [0] * sum(span.length for span in spans)
        limits = Limits(page_count, len(spans), len(tokens), max(span.end for span in spans))
        runner = GpuRunner(self._model, limits, graphs=False)
        pool = runner.store.data[0]
        pool.copy_(self._random(*pool.shape))
        for span in spans:
            if span.start:
                runner.store.record_write(span._replace(start=0, end=span.start))
        size = runner.load(Step(spans, tokens), 0)
        runner.check_pages(size)

        qkv = self._random(size.rows, config.query_width + config.kv.width)
        queries, kv = self._rotated(qkv, layer, rope, spans).split([config.query_width, config.kv.width], 1)
        slots = pool.flatten(0, 1)
        expected_slots = slots.double()
        expected_slots[[slot for span in spans for slot in slots_of(span)]] = kv
        runner.rotate_and_write(qkv, pool, layer, rope)
        yield Comparison("the rotation of queries", qkv[:, : config.query_width], queries)
        yield Comparison("the write of keys and values", slots, expected_slots)

        pool.copy_(self._random(*pool.shape))  # A model's biases can be so large that one key gets all the weight.
        yield self._attention(runner, size, spans, window)

    def _spans(self, window: int) -> list[Span]:
        """Return tokens and chunks on both sides of the edges of pages, of splits and of the window."""
        split = attention.SPLIT_TOKENS
        extents = [(0, 1), (PAGE_TOKENS, 1), (split - 1, 1), (split, 1), (2 * split + PAGE_TOKENS + 1, 1)]
        extents += [(0, PAGE_TOKENS + 1), (split - 3, PAGE_TOKENS + 5)]
        if window:
            extents += [(window + split + 1, 1), (window + split - 3, 6)]
        page_count = sum(pages_for(start + length) for start, length in extents)
        pages = iter(torch.randperm(page_count, generator=self._generator).tolist())
        spans = []
        for index, (start, length) in enumerate(extents):
            table = [PageRef(next(pages), generation=1) for _ in range(pages_for(start + length))]
            spans.append(Span(bytes([index]), table, start, start + length, is_long=index % 2 == 1))
        return spans

    def _rotated(self, qkv: Tensor, layer: Layer, rope: Tensor, spans: list[Span]) -> Tensor:
        config = self._config
        heads = (qkv.double() + layer.qkv_bias).view(len(qkv), -1, config.kv.head_dim)
        queries, keys, values = heads.split([config.query_heads, config.kv.heads, config.kv.heads], 1)
        if config.qk_norm:
            queries, keys = self._norm(queries, layer.qk_norm[0]), self._norm(keys, layer.qk_norm[1])
        places = [(position, int(span.is_long)) for span in spans for position in range(span.start, span.end)]
        positions, is_long = torch.tensor(places, device=qkv.device).T
        angles = (positions[:, None, None].float() * rope[is_long, None]).double()  # Models define them in fp32.
        cos, sin = angles.cos() * rope[2], angles.sin() * rope[2]
        low, high = torch.cat([queries, keys], 1).chunk(2, 2)
        rotated = torch.cat([low * cos - high * sin, high * cos + low * sin], 2)
        return torch.cat([rotated, values], 1).flatten(1)

    def _attention(self, runner: GpuRunner, size: StepSize, spans: list[Span], window: int) -> Comparison:
        config = self._config
        _, kv_heads, head_dim = config.kv
        pool = runner.store.data[0]
        # Scores of about 1 give every key a weight that would be missed.
        qkv = self._random(size.rows, config.query_width + config.kv.width) / (config.attention_scale * head_dim**0.5)
        queries_by_span = qkv[:, : config.query_width].double().split([span.length for span in spans])
        expected = []
        for span, queries in zip(spans, queries_by_span, strict=True):
            context = pool[[ref.page for ref in span.block_table]].view(-1, 2, kv_heads, head_dim)[: span.end]
            keys, values = context.double().unbind(1)
            scores = torch.einsum("thgd,khd->hgtk", queries.view(span.length, kv_heads, -1, head_dim), keys)
            positions = torch.arange(span.end, device=pool.device)
            distances = positions[span.start :, None] - positions
            is_hidden = (distances < 0) | (distances >= (window or span.end))
            scores = capped(scores * config.attention_scale, config.attention_cap).masked_fill(is_hidden, -torch.inf)
            expected.append(torch.einsum("hgtk,khd->thgd", scores.softmax(3), values).flatten(1))
        return Comparison("attention", runner.attend(qkv, pool, size, window), torch.cat(expected))

    def _activation(self, width: int) -> Comparison:
        gate_up = self._random(_ROWS, 2 * width)
        gate, up = gate_up.double().chunk(2, 1)
        activated = gelu(gate, approximate="tanh") if self._config.gelu else silu(gate)
        return Comparison("the activation", rows.activated(gate_up, self._config.gelu), activated * up)

    def _expert_product(self, inputs: Tensor, weights: Matrix, chosen: Tensor, tiles: matmul.ExpertTiles) -> Comparison:
        by_pair = inputs.repeat_interleave(chosen.numel() // len(inputs), 0)
        expected = by_pair.new_zeros(len(by_pair), weights.shape[1], dtype=torch.float64)
        for expert in chosen.unique().tolist():
            is_member = chosen.flatten() == expert
            expected[is_member] = self._product(by_pair[is_member], weights[expert])
        return Comparison("the experts' product", matmul.expert_matmul(inputs, weights, tiles), expected)

    def _product(self, inputs: Tensor, weight: Matrix) -> Tensor:
        parts = []
        for start in range(0, weight.shape[0], _OUTPUTS_AT_ONCE):
            parts.append(inputs.double() @ self._widened(weight[start : start + _OUTPUTS_AT_ONCE]).T)
        return torch.cat(parts, 1)

    def _norm(self, values: Tensor, weight: Tensor) -> Tensor:
        return rms_norm(values, weight.shape, weight.double(), self._config.norm_eps)

    def _widened(self, weight: Matrix) -> Tensor:
        return dense(weight, self._model.dtype).double()

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._model.device, self._model.dtype)
