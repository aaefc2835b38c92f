"""Loading a model's weights from one or more safetensors files, with each layer's projections fused."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from cachewall_backend.errors import StartupError
from cachewall_backend.model.architecture import Experts, ModelConfig
from cachewall_backend.model.files import read_json
from cachewall_backend.model.quantization import Matrix, concatenate
from cachewall_backend.model.rope import Rope

TensorSource = Callable[[str, tuple[int, ...]], Tensor]  # loads a tensor by its name and its expected shape
MatrixSource = Callable[[str, tuple[int, ...]], Matrix]  # the same, but it may quantize


class Layer(NamedTuple):
    """The weights of one transformer layer. Those of norms are in fp32."""

    attention_norm: Tensor
    qkv: Matrix
    qkv_bias: Tensor  # zeros, if the model has none
    qk_norm: Tensor  # of a query head and of a key head; ones, if it has none
    out: Matrix
    mlp_norm: Tensor
    output_norms: Tensor  # of attention and of the MLP; ones, if it has none
    router: Tensor  # It has no rows in a layer without experts.
    gate_up: Matrix  # These two are by expert. A layer without experts has one.
    down: Matrix


NORMS = ("attention_norm", "qk_norm", "mlp_norm", "output_norms")  # among those


def open_checkpoint(folder: Path) -> TensorSource:
    """Return a function that loads tensors from the folder's safetensors files.

    Each file is mapped only while a tensor of it is in use, so that loading does not double the memory.
    """
    index = read_json(folder, "model.safetensors.index.json", required=False)
    file_of_tensor = index.get("weight_map", {})

    def load(name: str, shape: tuple[int, ...]) -> Tensor:
        try:
            with safe_open(folder / file_of_tensor.get(name, "model.safetensors"), framework="pt") as file:
                tensor: Tensor = file.get_tensor(name)
        except (OSError, SafetensorError) as error:
            raise StartupError(f"cannot read {name} from the weights in {folder}: {error}") from error
        if tensor.shape != shape or tensor.dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise StartupError(
                f"{name} is {tensor.dtype} of shape {tuple(tensor.shape)}; config.json implies floats of {shape}"
            )
        return tensor

    return load


class Weights(NamedTuple):
    """A model's weights, each of which is loaded when it is asked for."""

    config: ModelConfig
    source: TensorSource
    quantized: MatrixSource | None = None  # of the large matrices

    def embedding(self) -> Matrix:
        """Load the token embeddings."""
        return self._matrix("model.embed_tokens", self.config.vocab_size, self.config.hidden_size)

    def head(self) -> Matrix:
        """Load the output projection, which a model with tied embeddings does not have."""
        return self._matrix("lm_head", self.config.vocab_size, self.config.hidden_size)

    def norm(self) -> Tensor:
        """Load the weight of the final norm."""
        return self._norm("model.norm", self.config.hidden_size)

    def layer(self, index: int) -> Layer:
        """Load one layer, and fuse its query, key and value projections, and its gate and up projections."""
        config = self.config
        hidden = config.hidden_size
        prefix = f"model.layers.{index}"
        qkv, qkv_bias = self._qkv(f"{prefix}.self_attn", config.layers[index].rope)
        qk_norm = torch.ones(2, config.kv.head_dim)
        if config.qk_norm:
            qk_norm = torch.stack([self._norm(f"{prefix}.self_attn.{part}_norm", config.kv.head_dim) for part in "qk"])
            qk_norm = qk_norm[:, _pairing_order(config.layers[index].rope)]

        mlp_norm = self._norm(f"{prefix}.post_attention_layernorm", hidden)
        output_norms = torch.ones(2, hidden)
        if config.output_norms:
            output_norms = torch.stack([mlp_norm, self._norm(f"{prefix}.post_feedforward_layernorm", hidden)])
            mlp_norm = self._norm(f"{prefix}.pre_feedforward_layernorm", hidden)
        if config.experts and config.layers[index].has_experts:
            router, gate_up, down = self._experts(f"{prefix}.{config.experts.module}", config.experts)
        else:
            router, gate_up, down = self._mlp(f"{prefix}.mlp")
        return Layer(
            attention_norm=self._norm(f"{prefix}.input_layernorm", hidden),
            qkv=qkv,
            qkv_bias=qkv_bias,
            qk_norm=qk_norm,
            out=self._matrix(f"{prefix}.self_attn.o_proj", hidden, config.query_width),
            mlp_norm=mlp_norm,
            output_norms=output_norms,
            router=router,
            gate_up=gate_up,
            down=down,
        )

    def _matrix(self, module: str, *shape: int) -> Matrix:
        return (self.quantized or self.source)(f"{module}.weight", shape)

    def _norm(self, module: str, width: int) -> Tensor:
        return self.source(f"{module}.weight", (width,)).float() + self.config.norm_offset

    def _qkv(self, module: str, rope: Rope) -> tuple[Matrix, Tensor]:
        """Load the fused projection and its bias."""
        config = self.config
        widths = {"q": config.query_width, "k": config.kv.width // 2, "v": config.kv.width // 2}
        total_width = sum(widths.values())
        if config.fused_projections:
            qkv = self._matrix(f"{module}.qkv_proj", total_width, config.hidden_size)
        else:
            qkv = concatenate(
                [self._matrix(f"{module}.{part}_proj", width, config.hidden_size) for part, width in widths.items()]
            )
        bias = torch.zeros(total_width)
        if config.qkv_bias:
            bias = torch.cat([self.source(f"{module}.{part}_proj.bias", (width,)) for part, width in widths.items()])

        order = torch.arange(total_width).view(-1, config.kv.head_dim)
        rotated_heads = config.query_heads + config.kv.heads
        order[:rotated_heads] = order[:rotated_heads, _pairing_order(rope)]
        return qkv[order.flatten()], bias[order.flatten()]

    def _mlp(self, module: str) -> tuple[Tensor, Matrix, Matrix]:
        """Load a plain MLP as a single expert, with no router."""
        hidden, inner = self.config.hidden_size, self.config.intermediate_size
        if self.config.fused_projections:
            gate_up = self._matrix(f"{module}.gate_up_proj", 2 * inner, hidden)
        else:
            gate_up = concatenate([self._matrix(f"{module}.{part}_proj", inner, hidden) for part in ("gate", "up")])
        return torch.zeros(0, hidden), gate_up[None], self._matrix(f"{module}.down_proj", hidden, inner)[None]

    def _experts(self, module: str, experts: Experts) -> tuple[Tensor, Matrix, Matrix]:
        hidden, inner = self.config.hidden_size, experts.intermediate_size
        gate, up, down = experts.projections
        names = [f"{module}.experts.{number}" for number in range(experts.total)]
        gates_and_ups = [
            concatenate([self._matrix(f"{name}.{part}", inner, hidden) for part in (gate, up)])[None] for name in names
        ]
        downs = [self._matrix(f"{name}.{down}", hidden, inner)[None] for name in names]
        router = self.source(f"{module}.gate.weight", (experts.total, hidden))
        return router, concatenate(gates_and_ups), concatenate(downs)


def _pairing_order(rope: Rope) -> list[int]:
    """Return the order of a head's values in which each is half a head away from the one that it is rotated with.

    That differs from the checkpoint's only if RoPE leaves some alone. Queries and keys in the same order score alike.
    """
    half, rotated = len(rope.frequencies), rope.rotated_pairs
    still = range(2 * rotated, 2 * half)
    return [*range(rotated), *still[: half - rotated], *range(rotated, 2 * rotated), *still[half - rotated :]]
