"""Rebuilding the reply of a route that counts tokens."""

from typing import ClassVar

from msgspec import Struct

from cachewall.dialects.decoding import convert, decode_object
from cachewall.dialects.events import WholeReply
from cachewall.dialects.json_values import Json
from cachewall.dialects.replies import ReplyBuilder
from cachewall.dialects.usage import Tokens


class _Count(Struct):
    input_tokens: Tokens


class CountBuilder(ReplyBuilder):
    """Rebuilds a count from its `input_tokens` alone."""

    fixed_fields: ClassVar[Json] = {}  # what the dialect puts ahead of the count

    def whole(self, body: bytes) -> WholeReply:
        count = convert(decode_object(body), _Count)
        return WholeReply(self.fixed_fields | {"input_tokens": count.input_tokens})
