"""Loading a model's weights from one or more safetensors files, with each layer's projections fused."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from cachewall_backend.errors import StartupError
from cachewall_backend.model.config import ModelConfig
from cachewall_backend.model.files import read_json

TensorSource = Callable[[str, tuple[int, ...]], Tensor]  # loads a tensor by its name and its expected shape


class Layer(NamedTuple):
    """The weights of one transformer layer."""

    attention_norm: Tensor
    qkv: Tensor
    qkv_bias: Tensor  # zeros, if the model has none
    qk_norm: Tensor  # of a query head and of a key head; ones, if it has none
    out: Tensor
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor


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

    def embedding(self) -> Tensor:
        """Load the token embeddings."""
        return self.source("model.embed_tokens.weight", (self.config.vocab_size, self.config.hidden_size))

    def head(self) -> Tensor:
        """Load the output projection, which a model with tied embeddings does not have."""
        return self.source("lm_head.weight", (self.config.vocab_size, self.config.hidden_size))

    def norm(self) -> Tensor:
        """Load the weight of the final norm."""
        return self.source("model.norm.weight", (self.config.hidden_size,))

    def layer(self, index: int) -> Layer:
        """Load one layer, and fuse its query, key and value projections, and its gate and up projections."""
        config = self.config
        hidden = config.hidden_size
        inner = config.intermediate_size
        head_dim = config.kv.head_dim
        widths = {"q": config.query_width, "k": config.kv.width // 2, "v": config.kv.width // 2}

        def load(name: str, *shape: int) -> Tensor:
            return self.source(f"model.layers.{index}.{name}", shape)

        if config.qkv_bias:
            qkv_bias = torch.cat([load(f"self_attn.{part}_proj.bias", width) for part, width in widths.items()])
        else:
            qkv_bias = torch.zeros(sum(widths.values()))
        if config.qk_norm:
            qk_norm = torch.stack([load(f"self_attn.{part}_norm.weight", head_dim) for part in ("q", "k")])
        else:
            qk_norm = torch.ones(2, head_dim)
        return Layer(
            attention_norm=load("input_layernorm.weight", hidden),
            qkv=torch.cat([load(f"self_attn.{part}_proj.weight", width, hidden) for part, width in widths.items()]),
            qkv_bias=qkv_bias,
            qk_norm=qk_norm,
            out=load("self_attn.o_proj.weight", hidden, config.query_width),
            mlp_norm=load("post_attention_layernorm.weight", hidden),
            gate_up=torch.cat([load(f"mlp.{part}_proj.weight", inner, hidden) for part in ("gate", "up")]),
            down=load("mlp.down_proj.weight", hidden, inner),
        )
