"""Chat replies passed through the builder and the encoder, without a socket."""

import json

from cachewall.calls.relay import builder_for
from cachewall.dialects.sse import EventParser
from cachewall.dialects.table import DIALECTS
from tests.support.rebuilding import build
from tests.support.requests import plain
from tests.support.standin import events_of, frame


def _parts(kind, *, force_stream=False, dialect="chat", **fields):
    request = plain(dialect, **fields)
    builder = builder_for(build(dialect, request, kind, force_stream=force_stream), request, "r", "id", 1)
    return builder, DIALECTS[dialect].encoder(request, builder.context)


def _encoded(builder, encoder, events):
    encoded = encoder.encode(events)
    builder.scanner.check(encoded)
    return encoded


def _feed(builder, encoder, chunks):
    events = EventParser().feed(b"".join(map(frame, [*chunks, "[DONE]"])))
    sent = [_encoded(builder, encoder, builder.feed(event)) for event in events]
    return b"".join([*sent, _encoded(builder, encoder, builder.finish())])


def chunks_of(*deltas, finish="stop"):
    """A stream with one choice."""
    choices = [{"delta": delta} for delta in deltas] + [{"delta": {}, "finish_reason": finish}]
    return [{"choices": [{"index": 0, "finish_reason": None} | choice]} for choice in choices]


def reply_of(message, finish="stop", **choice):
    message = {"role": "assistant", "content": None} | message
    return {"choices": [{"index": 0, "message": message, "finish_reason": finish, "logprobs": None, **choice}]}


def whole(reply, kind="generic", **fields):
    builder, encoder = _parts(kind, **fields)
    return json.loads(_encoded(builder, encoder, [builder.whole(json.dumps(reply).encode())]))


def streamed(chunks, kind="generic", **fields):
    return events_of(_feed(*_parts(kind, stream=True, **fields), chunks).decode())[:-1]


def assembled(chunks, kind="generic", **fields):
    builder, encoder = _parts(kind, force_stream=True, **fields)
    _feed(builder, encoder, chunks)
    return json.loads(_encoded(builder, encoder, builder.assembled()))


def deltas_in(chunks):
    return [choice["delta"] for chunk in chunks for choice in chunk["choices"] if choice["delta"]]
