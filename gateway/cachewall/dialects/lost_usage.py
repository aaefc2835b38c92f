"""Reading the token counts of a whole reply that cannot be passed on, so that it is charged all the same."""

from typing import Any

import msgspec

from cachewall.dialects.choices.structs import UpstreamUsage
from cachewall.dialects.decoding import convert, decode
from cachewall.dialects.messages.usage import MessageUsage
from cachewall.dialects.replies import ReplyContext
from cachewall.dialects.responses.usage import ResponseUsage
from cachewall.dialects.upstream_errors import UnusableReplyError
from cachewall.dialects.usage import Usage


class _OnlyUsage(msgspec.Struct):
    usage: dict[str, Any]


_DECODER = msgspec.json.Decoder(_OnlyUsage)


def usage_in(dialect_name: str, body: bytes, context: ReplyContext) -> Usage | None:
    """Return the counts in a body, whatever else is wrong with it, or None if they cannot be read either."""
    try:
        reported = decode(_DECODER, body).usage
        if dialect_name == "messages":
            return convert(reported, MessageUsage).true_counts(context)
        if dialect_name == "responses":
            return convert(reported, ResponseUsage).true_counts(context)
        return convert(reported, UpstreamUsage).true_counts(context)
    except UnusableReplyError:
        return None
