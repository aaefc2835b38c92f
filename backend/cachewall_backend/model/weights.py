"""A model's tensors, from one or more safetensors files, with each layer's projections fused."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from cachewall_backend.errors import StartupError
from cachewall_backend.model.config import ModelConfig
from cachewall_backend.model.files import read_json

Source = Callable[[str, tuple[int, ...]], Tensor]  # a tensor by its name and its expected shape


class Layer(NamedTuple):
    attention_norm: Tensor
    qkv: Tensor
    qkv_bias: Tensor  # zeros, if the model has none
    qk_norm: Tensor  # of a query head and of a key head; ones, if it has none
    out: Tensor
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor


def checkpoint(folder: Path) -> Source:
    """Each file is mapped only while a tensor of it is in use, so that loading does not double the memory."""
    index = read_json(folder, "model.safetensors.index.json", required=False)
    files = index.get("weight_map", {})

    def get(name: str, shape: tuple[int, ...]) -> Tensor:
        try:
            with safe_open(folder / files.get(name, "model.safetensors"), framework="pt") as file:
                tensor: Tensor = file.get_tensor(name)
        except (OSError, SafetensorError) as error:
            raise StartupError(f"cannot read {name} from the weights in {folder}: {error}") from error
        if tensor.shape != shape or tensor.dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise StartupError(
                f"{name} is {tensor.dtype} of shape {tuple(tensor.shape)}; config.json implies floats of {shape}"
            )
        return tensor

    return get


class Weights(NamedTuple):
    config: ModelConfig
    source: Source

    def embedding(self) -> Tensor:
        return self.source("model.embed_tokens.weight", (self.config.vocab_size, self.config.hidden_size))

    def head(self) -> Tensor:
        return self.source("lm_head.weight", (self.config.vocab_size, self.config.hidden_size))

    def norm(self) -> Tensor:
        return self.source("model.norm.weight", (self.config.hidden_size,))

    def layer(self, index: int) -> Layer:
        config = self.config
        hidden, inner, head_dim = config.hidden_size, config.intermediate_size, config.kv.head_dim
        widths = {"q": config.query_width, "k": config.kv.width // 2, "v": config.kv.width // 2}

        def get(name: str, *shape: int) -> Tensor:
            return self.source(f"model.layers.{index}.{name}", shape)

        biases = [get(f"self_attn.{part}_proj.bias", width) for part, width in widths.items() if config.qkv_bias]
        norms = [get(f"self_attn.{part}_norm.weight", head_dim) for part in "qk" if config.qk_norm]
        return Layer(
            attention_norm=get("input_layernorm.weight", hidden),
            qkv=torch.cat([get(f"self_attn.{part}_proj.weight", width, hidden) for part, width in widths.items()]),
            qkv_bias=torch.cat(biases) if biases else torch.zeros(sum(widths.values())),
            qk_norm=torch.stack(norms) if norms else torch.ones(2, head_dim),
            out=get("self_attn.o_proj.weight", hidden, config.query_width),
            mlp_norm=get("post_attention_layernorm.weight", hidden),
            gate_up=torch.cat([get(f"mlp.{part}_proj.weight", inner, hidden) for part in ("gate", "up")]),
            down=get("mlp.down_proj.weight", hidden, inner),
        )
