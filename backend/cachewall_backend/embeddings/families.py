"""The families of encoders. All have BERT's layers, and they differ in names and in how they count positions."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple


class LayerNames(NamedTuple):
    """What a checkpoint calls the parts of one layer."""

    query: str = "attention.self.query"
    key: str = "attention.self.key"
    value: str = "attention.self.value"
    out: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    mlp_norm: str = "output.LayerNorm"


@dataclass(frozen=True, kw_only=True)
class Family:
    """How one `model_type` differs from BERT."""

    prefix: str  # of every tensor's name, in a checkpoint that was saved with a head
    layers: str = "encoder.layer"
    names: LayerNames = field(default_factory=LayerNames)
    renamed_settings: Mapping[str, str] = field(default_factory=dict)  # its keys in config.json, by BERT's
    has_token_types: bool = True
    counts_from_padding: bool = False  # Its first position is the one after the padding token's id.
    has_relative_bias: bool = False


_ROBERTA = Family(prefix="roberta", counts_from_padding=True)

FAMILIES: Mapping[str, Family] = {
    "bert": Family(prefix="bert"),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "mpnet": replace(
        _ROBERTA,
        prefix="mpnet",
        names=LayerNames(
            query="attention.attn.q",
            key="attention.attn.k",
            value="attention.attn.v",
            out="attention.attn.o",
            attention_norm="attention.LayerNorm",
        ),
        has_token_types=False,
        has_relative_bias=True,
    ),
    "distilbert": Family(
        prefix="distilbert",
        layers="transformer.layer",
        names=LayerNames(
            query="attention.q_lin",
            key="attention.k_lin",
            value="attention.v_lin",
            out="attention.out_lin",
            attention_norm="sa_layer_norm",
            up="ffn.lin1",
            down="ffn.lin2",
            mlp_norm="output_layer_norm",
        ),
        renamed_settings={
            "hidden_size": "dim",
            "intermediate_size": "hidden_dim",
            "num_hidden_layers": "n_layers",
            "num_attention_heads": "n_heads",
            "hidden_act": "activation",
        },
        has_token_types=False,
    ),
}
