"""The behaviour that chat completions and legacy completions share."""

from typing import ClassVar

from cachewall.dialects.base import Dialect, GenerationOptions, longest_stop_bytes
from cachewall.dialects.choices.fields import BINDING_FIELDS
from cachewall.dialects.choices.reply import ChoicesBuilder, ChoicesEncoder, reply_heading
from cachewall.dialects.json_values import Json
from cachewall.dialects.replies import ReplyContext, ReplyEncoder


class ChoicesDialect(Dialect):
    """A dialect whose replies are lists of choices."""

    binding = BINDING_FIELDS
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
