"""Reading what a sentence-transformers folder says of its model, and refusing by name what is not implemented."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from cachewall_backend.embeddings.families import FAMILIES, Family
from cachewall_backend.errors import StartupError
from cachewall_backend.model.files import read_json

MODULES_FILE = "modules.json"
SETTINGS_FILES = (
    MODULES_FILE,
    "config.json",
    "config_sentence_transformers.json",
    "sentence_*_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "[0-9]*/*.json",
)

Positive = Annotated[int, Meta(ge=1)]
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Parsed = TypeVar("Parsed")

# Before the library had `pooling_mode`, it had a flag for each mode. Their vectors are joined in this order.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_DENSE_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid", "SiLU")
_UNSUPPORTED_INPUT_SETTINGS = (
    "model_args",
    "model_kwargs",
    "config_args",
    "config_kwargs",
    "tokenizer_args",
    "processor_kwargs",
    "processing_kwargs",
    "tokenizer_name_or_path",
    "query_expansion",
)


class EncoderConfig(Struct, frozen=True):
    """The encoder's `config.json`, under BERT's names."""

    vocab_size: Positive
    hidden_size: Positive
    intermediate_size: Positive
    num_hidden_layers: Positive
    num_attention_heads: Positive
    max_position_embeddings: Positive
    type_vocab_size: int = 2
    pad_token_id: Annotated[int, Meta(ge=0)] = 1
    layer_norm_eps: float = 1e-12
    hidden_act: Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "silu"] = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    relative_attention_num_buckets: Literal[32] = 32
    is_decoder: bool = False


class Pooling(Struct, frozen=True):
    """How the tokens' vectors become one."""

    pooling_mode: Annotated[tuple[PoolingMode, ...], Meta(min_length=1)]
    include_prompt: bool = True


class Dense(Struct, frozen=True):
    """A linear layer and an activation, on the pooled vector."""

    path: str
    in_features: Positive
    out_features: Positive
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] = "sentence_embedding"

    @property
    def activation(self) -> str:
        """The name of the activation's class in `torch.nn`."""
        return self.activation_function.rpartition(".")[2]


class Normalize(Struct, frozen=True):
    """Scaling the pooled vector to a length of 1."""

    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] = "sentence_embedding"


class _Module(Struct):
    path: str
    type: str

    @property
    def name(self) -> str:
        """Its class, whose package differs between the library's releases. A foreign class keeps its whole name."""
        if self.type.startswith("sentence_transformers."):
            return self.type.rpartition(".")[2]
        return self.type


class _InputSettings(Struct):
    max_seq_length: Positive | None = None
    do_lower_case: bool = False
    transformer_task: Literal["feature-extraction"] = "feature-extraction"
    module_output_name: Literal["token_embeddings"] = "token_embeddings"


class _ModelSettings(Struct):
    model_type: Literal["SentenceTransformer"] = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: Positive | None = None


class _TokenizerSettings(Struct):
    model_max_length: Annotated[float, Meta(ge=1)] = float("inf")


@dataclass(frozen=True)
class EmbeddingConfig:
    """All of an embedding model but its weights and its vocabulary."""

    folder: Path
    encoder_path: str  # the encoder's and the tokenizer's folder, within the model's
    family: Family
    encoder: EncoderConfig
    pooling: Pooling
    steps: tuple[Dense | Normalize, ...]  # what follows the pooling
    dimensions: int
    max_tokens: int  # of one input, with its prompt and its special tokens
    lower_case: bool
    prompts: dict[str, str]  # by name
    default_prompt: str


def is_embedding_model(folder: Path) -> bool:
    """Return whether a folder is in sentence-transformers' format."""
    return (folder / MODULES_FILE).exists()


def load_embedding_config(folder: Path) -> EmbeddingConfig:
    """Read a model's settings, or raise `StartupError`."""
    transformer, pooler, *later_modules = _read_modules(folder)
    encoder_folder = folder / transformer.path
    family, encoder = _read_encoder(encoder_folder)
    if not (encoder_folder / "tokenizer.json").exists():
        raise StartupError(f"{encoder_folder} has no tokenizer.json; saving it with sentence-transformers writes one")
    inputs = _read_input_settings(encoder_folder)
    pooling = _read_pooling(folder / pooler.path)
    steps = tuple(_read_step(folder, module) for module in later_modules)

    settings = _read(folder, "config_sentence_transformers.json", _ModelSettings)
    prompts = {name: prompt or "" for name, prompt in settings.prompts.items()}
    default_prompt = ""
    if settings.default_prompt_name is not None:
        if settings.default_prompt_name not in prompts:
            raise StartupError(f"the default prompt {settings.default_prompt_name!r} is not among the model's prompts")
        default_prompt = prompts[settings.default_prompt_name]

    dimensions = _width_after(steps, encoder.hidden_size * len(pooling.pooling_mode))
    positions = encoder.max_position_embeddings
    if family.counts_from_padding:
        positions -= encoder.pad_token_id + 1
    tokenizer = _read(encoder_folder, "tokenizer_config.json", _TokenizerSettings)
    return EmbeddingConfig(
        folder=folder,
        encoder_path=transformer.path,
        family=family,
        encoder=encoder,
        pooling=pooling,
        steps=steps,
        dimensions=min(dimensions, settings.truncate_dim or dimensions),
        max_tokens=int(min(positions, inputs.max_seq_length or tokenizer.model_max_length)),
        lower_case=inputs.do_lower_case,
        prompts=prompts,
        default_prompt=default_prompt,
    )


def _read_modules(folder: Path) -> list[_Module]:
    path = folder / MODULES_FILE
    if not is_embedding_model(folder):
        raise StartupError(f"{folder} has no {MODULES_FILE}, so it is not a sentence-transformers model")
    try:
        modules = msgspec.json.decode(path.read_bytes(), type=list[_Module])
    except (OSError, msgspec.DecodeError, UnicodeError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error
    names = [module.name for module in modules]
    if names[:2] != ["Transformer", "Pooling"] or not set(names[2:]) <= {"Dense", "Normalize"}:
        raise StartupError(
            f"the modules [{', '.join(names)}] are not supported; "
            "an embedding model must have Transformer, Pooling, and then only Dense or Normalize"
        )
    for module in modules:
        if Path(module.path).is_absolute() or ".." in Path(module.path).parts:
            raise StartupError(f"{path} names {module.path}, which is outside the model's folder")
    return modules


def _read_encoder(folder: Path) -> tuple[Family, EncoderConfig]:
    fields = read_json(folder, "config.json")
    model_type = str(fields.get("model_type"))
    if model_type not in FAMILIES:
        raise StartupError(
            f"the encoder {model_type} is not supported for embeddings; these are: {', '.join(FAMILIES)}"
        )
    if fields.get("auto_map"):
        raise StartupError(f"this {model_type} has code of its own (auto_map in config.json), which is not supported")
    family = FAMILIES[model_type]
    for name, own_name in family.renamed_settings.items():
        fields[name] = fields.get(own_name)
    encoder = _convert(fields, EncoderConfig, folder / "config.json")
    if encoder.is_decoder:
        raise StartupError("is_decoder in config.json is not supported for embeddings")
    if encoder.hidden_size % encoder.num_attention_heads:
        raise StartupError("the hidden size in config.json is not a multiple of the number of heads")
    return family, encoder


def _read_input_settings(folder: Path) -> _InputSettings:
    """Read `sentence_bert_config.json`, which early releases of the library named after the family."""
    path = min(folder.glob("sentence_*_config.json"), default=folder / "sentence_bert_config.json")
    fields = read_json(folder, path.name, required=False)
    for name in _UNSUPPORTED_INPUT_SETTINGS:
        if fields.get(name):
            raise StartupError(f"{name} in {path} is not supported")
    return _convert(fields, _InputSettings, path)


def _read_pooling(folder: Path) -> Pooling:
    fields = read_json(folder, "config.json")
    modes = fields.get("pooling_mode")
    if modes is None:
        modes = [mode for flag, mode in _POOLING_FLAGS.items() if fields.get(flag)] or ["mean"]
    elif isinstance(modes, str):
        modes = [modes]
    return _convert(fields | {"pooling_mode": modes}, Pooling, folder / "config.json")


def _read_step(folder: Path, module: _Module) -> Dense | Normalize:
    own_folder = folder / module.path
    if module.name == "Normalize":
        return _read(own_folder, "config.json", Normalize)
    dense = _convert(read_json(own_folder, "config.json") | {"path": module.path}, Dense, own_folder / "config.json")
    if not dense.activation_function.startswith("torch.") or dense.activation not in _DENSE_ACTIVATIONS:
        raise StartupError(f"the activation {dense.activation_function} of {module.path} is not supported")
    return dense


def _width_after(steps: tuple[Dense | Normalize, ...], width: int) -> int:
    for step in steps:
        if isinstance(step, Dense):
            if step.in_features != width:
                raise StartupError(f"{step.path} takes {step.in_features} numbers, but would be given {width}")
            width = step.out_features
    return width


def _read(folder: Path, name: str, schema: type[Parsed]) -> Parsed:
    """Read a file that may be missing."""
    return _convert(read_json(folder, name, required=False), schema, folder / name)


def _convert(fields: dict[str, Any], schema: type[Parsed], path: Path) -> Parsed:
    """Check a file's settings, in which null stands for the default."""
    try:
        return msgspec.convert({name: value for name, value in fields.items() if value is not None}, schema)
    except msgspec.ValidationError as error:
        raise StartupError(f"{path} has a setting that is not supported: {error}") from error
