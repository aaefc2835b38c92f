"""The reply of a route that counts tokens."""

from msgspec import Struct

from cachewall.dialects.base import ReplyBuilder, Tokens, convert, decode_object
from cachewall.dialects.shapes import Json


class _Count(Struct):
    input_tokens: Tokens


def count_builder(head: Json) -> type[ReplyBuilder]:
    class Builder(ReplyBuilder):
        def whole(self, body: bytes) -> object:
            return head | {"input_tokens": convert(decode_object(body), _Count).input_tokens}

    return Builder
