"""The typed events of a rebuilt reply. A `ReplyBuilder` makes them, and a `ReplyEncoder` turns them into bytes."""

from typing import Any

from msgspec import Struct


class WholeReply(Struct, gc=False):
    """A complete reply that is not a stream, in any dialect."""

    body: object


class RawReply(Struct, gc=False):
    """A complete reply that is not JSON, such as a sound or subtitles."""

    data: bytes
    media_type: str


class JsonEvent(Struct, gc=False):
    """One event of a single-purpose route's stream."""

    body: dict[str, Any]


class ChoicesChunk(Struct, gc=False):
    """One chunk of a chat or completions stream, with the next piece of one or more choices."""

    choices: list[Any]
    extras: dict[str, Any] | None = None  # the fields beside them, such as `citations`


class UsageChunk(Struct, gc=False):
    """The chunk of a chat or completions stream that gives the token counts, as the tenant may see them."""

    usage: dict[str, Any]


class StreamEnd(Struct, gc=False):
    """The `[DONE]` that closes a chat or completions stream."""


class MessagesEvent(Struct, gc=False):
    """One event of a Messages stream. Its body includes its `type`."""

    body: dict[str, Any]


class ResponsesEvent(Struct, gc=False):
    """One event of a Responses stream. It gets its sequence number when it is encoded."""

    type: str
    fields: dict[str, Any]


ReplyEvent = WholeReply | RawReply | JsonEvent | ChoicesChunk | UsageChunk | StreamEnd | MessagesEvent | ResponsesEvent
