"""The request fields and the behaviour that chat completions and legacy completions share."""

from typing import ClassVar

from cachewall.dialects.base import ENGINE_STATE_FIELDS, Dialect, GenerationOptions, longest_stop_bytes
from cachewall.dialects.choices.reply import ChoicesBuilder, ChoicesEncoder, reply_heading
from cachewall.dialects.json_values import Json
from cachewall.dialects.rebuilders import (
    BOOLEAN,
    HINT,
    INTEGER,
    NUMBER,
    OPAQUE,
    STRING,
    Rebuilder,
    array_of,
    by_json_type,
    forbidden,
    map_of,
    object_of,
)
from cachewall.dialects.replies import ReplyContext, ReplyEncoder

COMMON_FIELDS: dict[str, Rebuilder] = {
    "model": OPAQUE,
    "stream": BOOLEAN,
    "stream_options": object_of({"include_usage": BOOLEAN}),
    "max_tokens": INTEGER,
    "n": INTEGER,
    "temperature": NUMBER,
    "top_p": NUMBER,
    "seed": INTEGER,
    "stop": by_json_type({str: STRING, list: array_of(STRING)}),
    "presence_penalty": NUMBER,
    "frequency_penalty": NUMBER,
    "logit_bias": map_of(NUMBER),
    "user": HINT,
    **ENGINE_STATE_FIELDS,
    "previous_response_id": forbidden,
    "conversation": forbidden,
    "data_sources": forbidden,
}

# The sampling settings that self-hosted engines add to OpenAI's.
ENGINE_SAMPLING_FIELDS: dict[str, Rebuilder] = {
    "top_k": INTEGER,
    "min_p": NUMBER,
    "repetition_penalty": NUMBER,
    "min_tokens": INTEGER,
    "ignore_eos": BOOLEAN,
    "stop_token_ids": array_of(INTEGER),
    "skip_special_tokens": BOOLEAN,
}


class ChoicesDialect(Dialect):
    """A dialect whose replies are lists of choices."""

    builder: ClassVar[type[ChoicesBuilder]]
    chunk_object: ClassVar[str]  # the `object` of a stream's chunks

    def output_tokens(self, request: Json) -> int:
        return int(request.get("max_completion_tokens") or request.get("max_tokens") or 0)

    def generation_options(self, request: Json) -> GenerationOptions:
        choices = max(1, request.get("n") or 1, request.get("best_of") or 1)
        return GenerationOptions(choices=choices, stop_bytes=longest_stop_bytes(request.get("stop")))

    def add_gateway_fields(self, request: Json) -> None:
        """Ask for a stream's usage, whether or not the tenant did."""
        if request.get("stream"):
            request["stream_options"] = {"include_usage": True}
        else:
            request.pop("stream_options", None)

    def encoder(self, request: Json, context: ReplyContext) -> ReplyEncoder:
        return ChoicesEncoder(self.error_event, reply_heading(context, self.builder.id_prefix, self.chunk_object))
