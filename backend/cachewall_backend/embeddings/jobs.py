"""Checking and tokenizing requests, in helper processes. Nothing here may import torch."""

import codecs
from array import array
from typing import Annotated, Literal, NamedTuple, cast

import msgspec
from msgspec import Meta, Struct

from cachewall_backend.api.schema import Label, StrictStruct, validate
from cachewall_backend.embeddings.config import EmbeddingConfig
from cachewall_backend.embeddings.tokenizer import EmbeddingTokenizer
from cachewall_wire.body import RawBody, parse_object
from cachewall_wire.errors import ApiError, invalid

# These two are OpenAI's limits on one request.
MAX_INPUTS = 2048
MAX_REQUEST_TOKENS = 300_000

EncodingFormat = Literal["float", "base64"]


class EmbeddingRequest(StrictStruct):
    """The body of `/v1/embeddings`."""

    model: str
    input: str | list[int | str | list[int]]
    encoding_format: EncodingFormat = "float"
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    output_dimension: Annotated[int, Meta(ge=1)] | None = None  # Mistral's and Voyage's name for it
    prompt_name: Label | None = None
    user: str | None = None  # a label for the caller's own use
    cache_salt: Label | None = None  # Nothing is cached, so there is nothing for it to partition.
    cache_owner: Label = ""

    def __post_init__(self) -> None:
        self.dimensions = self.dimensions or self.output_dimension


class TokenizeRequest(StrictStruct):
    """The body of `/tokenize`, for an embedding model."""

    prompt: str
    model: str | None = None
    add_special_tokens: bool = True
    cache_owner: Label = ""


class ModelAndOwner(Struct):
    """Which model a body is for, and whose it is."""

    model: Label | None = None
    cache_owner: Label | None = None


class Input(NamedTuple):
    """One thing to embed."""

    tokens: "array[int]"
    prompt_tokens: int  # how many of the first tokens are the prompt's


class PreparedRequest(NamedTuple):
    """All that the backend needs of a request for embeddings, once its body has been checked and tokenized."""

    inputs: list[Input]
    total_tokens: int
    dimensions: int | None
    encoding_format: EncodingFormat


class HelperState:
    """What the fork server loads for an embedding model, and so what each helper starts with."""

    def __init__(self, config: EmbeddingConfig, name: str) -> None:
        self.config = config
        self.name = name
        self.tokenizer = EmbeddingTokenizer(config)
        self.tokenizer.encode("Warm up.")  # The library builds some tables at their first use.


def model_and_owner_of(raw: RawBody) -> ModelAndOwner:
    """Return a body's model and owner, without building any other value. A malformed body has neither."""
    try:
        return msgspec.json.decode(raw.decompressed().removeprefix(codecs.BOM_UTF8), type=ModelAndOwner)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return ModelAndOwner()


def find_model_and_owner(state: HelperState, raw: RawBody) -> ModelAndOwner:
    """Return the model and owner of a body that is too large to be searched on the event loop."""
    return model_and_owner_of(raw)


def prepare(state: HelperState, raw: RawBody) -> PreparedRequest:
    """Parse, check and tokenize a request for embeddings."""
    body = validate(parse_object(raw.decompressed()), EmbeddingRequest)
    _check_model(state, body.model)
    if body.dimensions is not None and body.dimensions > state.config.dimensions:
        raise invalid(f"`dimensions` may be at most {state.config.dimensions} for this model.", "dimensions")
    prompt = _prompt_named(state.config, body.prompt_name)
    prompt_tokens = state.tokenizer.encode_prompt(prompt)

    inputs = []
    total_tokens = 0
    for index, item in enumerate(_split_inputs(body)):
        if not item:
            raise invalid(f"Input {index} is empty.", "input")
        if isinstance(item, str):
            tokens = state.tokenizer.encode(prompt + item)
            has_prompt = True
        else:
            tokens = item
            has_prompt = tokens[: len(prompt_tokens)] == prompt_tokens
        _check_tokens(state.config, index, tokens)
        total_tokens += len(tokens)
        if total_tokens > MAX_REQUEST_TOKENS:
            raise invalid(f"The inputs of one request may have at most {MAX_REQUEST_TOKENS} tokens in all.", "input")
        inputs.append(Input(array("i", tokens), len(prompt_tokens) if has_prompt else 0))
    return PreparedRequest(inputs, total_tokens, body.dimensions, body.encoding_format)


def tokenize(state: HelperState, raw: RawBody) -> bytes:
    """Return the body of the reply to a `/tokenize` request. It has the tokens that the text would be embedded as."""
    body = validate(parse_object(raw.decompressed()), TokenizeRequest)
    _check_model(state, body.model)
    tokens = state.tokenizer.encode(state.config.default_prompt + body.prompt, add_special=body.add_special_tokens)
    return msgspec.json.encode({"count": len(tokens), "max_model_len": state.config.max_tokens, "tokens": tokens})


def _check_model(state: HelperState, model: str | None) -> None:
    if model not in (None, state.name):
        raise ApiError("model_not_found", f"This server's only model for embeddings is {state.name}.", param="model")


def _prompt_named(config: EmbeddingConfig, name: str | None) -> str:
    if name is None:
        return config.default_prompt
    if name not in config.prompts:
        names = ", ".join(config.prompts) or "none"
        raise invalid(f"The model has no prompt of that name. It has: {names}.", "prompt_name")
    return config.prompts[name]


def _split_inputs(body: EmbeddingRequest) -> list[str | list[int]]:
    """Return `input` as a list of inputs, each a text or a list of token ids."""
    if isinstance(body.input, str):
        return [body.input]
    item_types = set(map(type, body.input))
    if len(item_types) != 1:
        raise invalid("`input` must be a text, a list of token ids, or a non-empty list of one of those.", "input")
    if item_types == {int}:
        return [cast(list[int], body.input)]
    if len(body.input) > MAX_INPUTS:
        raise invalid(f"One request may have at most {MAX_INPUTS} inputs.", "input")
    return cast(list[str | list[int]], body.input)


def _check_tokens(config: EmbeddingConfig, index: int, tokens: list[int]) -> None:
    if not tokens:
        raise invalid(f"Input {index} has no tokens.", "input")
    if len(tokens) > config.max_tokens:
        message = (
            f"This model's maximum context length is {config.max_tokens} tokens. "
            f"However, input {index} has {len(tokens)} tokens. Split it or shorten it."
        )
        raise ApiError("context_length_exceeded", message, param="input")
    vocab_size = config.encoder.vocab_size
    if min(tokens) < 0 or max(tokens) >= vocab_size:
        raise invalid(f"The token ids of input {index} must be between 0 and {vocab_size - 1}.", "input")
