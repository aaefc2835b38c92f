"""A model's sizes and options, in terms that the runners understand. No family is named here or there."""

from dataclasses import dataclass
from typing import NamedTuple

from cachewall_backend.memory.layout import KVShape
from cachewall_backend.model.rope import Rope


class LayerConfig(NamedTuple):
    """What may differ from one layer to the next."""

    rope: Rope
    window: int = 0  # how many tokens a query sees, its own included; 0 for all
    has_experts: bool = False


class Experts(NamedTuple):
    """A mixture of experts: each token goes through a few of many small MLPs, which a router picks."""

    total: int
    per_token: int
    intermediate_size: int
    normalizes: bool  # The shares of the chosen ones are scaled to add up to 1.
    module: str = "mlp"  # These two are the checkpoint's names.
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class ModelConfig:
    """The sizes and options of a model that the forward pass needs."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    query_heads: int
    kv: KVShape
    layers: tuple[LayerConfig, ...]
    norm_eps: float
    max_positions: int
    tied_embeddings: bool
    eos_tokens: frozenset[int]
    attention_scale: float
    qkv_bias: bool = False
    qk_norm: bool = False
    experts: Experts | None = None
    embedding_scale: float = 1
    attention_cap: float = 0  # A cap of c turns x into c * tanh(x / c). With 0 there is none.
    logit_cap: float = 0
    gelu: bool = False  # in its tanh form, in place of SiLU
    output_norms: bool = False  # What attention and the MLP add to the residual stream is normalized first.
    norm_offset: float = 0  # that is added to the weights of each norm
    fused_projections: bool = False  # The checkpoint has `qkv_proj` and `gate_up_proj`.

    @property
    def query_width(self) -> int:
        """The number of values in one token's queries."""
        return self.query_heads * self.kv.head_dim

    @property
    def long_after_tokens(self) -> int | None:
        """The length beyond which all of a sequence is rotated by other frequencies, if the model has such."""
        return self.layers[0].rope.long_after_tokens
