"""Encoding an upstream's rebuilt reply in the client's dialect."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from cachewall.dialects.base import Dialect
from cachewall.dialects.events import ReplyEvent, WholeReply
from cachewall.dialects.json_values import Json
from cachewall.dialects.replies import ReplyContext, ReplyEncoder
from cachewall.dialects.usage import BYTES_PER_TOKEN, Usage
from cachewall.translate.replies.from_chat import ChatReader
from cachewall.translate.replies.from_messages import MessagesReader
from cachewall.translate.replies.from_responses import ResponsesReader
from cachewall.translate.replies.parts import Outcome, Writer
from cachewall.translate.replies.reader import Reader
from cachewall.translate.replies.sequencer import Sequencer
from cachewall.translate.replies.to_chat import ChatWriter
from cachewall.translate.replies.to_messages import MessagesWriter
from cachewall.translate.replies.to_responses import ResponsesWriter
from cachewall.translate.target import Target
from cachewall.translate.tool_names import ToolNames
from cachewall_wire.errors import ApiError
from cachewall_wire.long_job import checkpoint

_READERS: dict[str, type[Reader]] = {"chat": ChatReader, "messages": MessagesReader, "responses": ResponsesReader}
_WRITERS: dict[str, type[Writer]] = {"chat": ChatWriter, "messages": MessagesWriter, "responses": ResponsesWriter}


class TranslatingEncoder(ReplyEncoder):
    """Takes the events of the upstream's dialect, and gives the bytes of the client's."""

    def __init__(
        self,
        client_dialect: Dialect,
        client_request: Json,
        target: Target,
        upstream_request: Json,
        names: ToolNames,
        context: ReplyContext,
        prompt_tokens: int,
    ) -> None:
        """`prompt_tokens` is the gateway's own count, for where the upstream's has not come."""
        self._target = target
        self._upstream_request = upstream_request
        self._names = names
        self._context = context
        self._encoder = client_dialect.encoder(client_request, context)
        self._writer = _WRITERS[client_dialect.name](client_request, context, prompt_tokens)
        self._stream_reader: Reader | None = None
        self._discarded_encoder: ReplyEncoder | None = None
        self.is_slow = self._encoder.is_slow

    @property
    def kept_bytes(self) -> int:
        reader = self._stream_reader
        return reader.kept_bytes + reader.sequencer.kept_bytes if reader else 0

    def encode(self, events: Sequence[ReplyEvent]) -> bytes:
        if not events:
            return b""
        if isinstance(events[0], WholeReply):
            return self._encode_whole(events[0].body)
        if self._context.assemble:  # These bytes are only measured and scanned. The whole reply comes after them.
            if self._discarded_encoder is None:
                self._discarded_encoder = self._target.dialect.encoder(self._upstream_request, self._context)
            return self._discarded_encoder.encode(events)

        if self._stream_reader is None:
            self._stream_reader = self._new_reader(self._writer)
        reader = self._stream_reader
        for event in events:
            checkpoint()
            if reader.read_event(event):
                self._finish(reader)
        written, self._writer.events = self._writer.events, []
        return self._encoder.encode(written)

    def encode_error(self, error: ApiError) -> bytes:
        return self._encoder.encode_error(error)

    def _encode_whole(self, body: Any) -> bytes:
        reader = self._new_reader(writer=None)
        reader.read_whole(body)
        outcome = self._finish(reader)
        return self._encoder.encode([WholeReply(self._writer.whole(reader.sequencer.parts, outcome))])

    def _new_reader(self, writer: Writer | None) -> Reader:
        dialect_name = self._target.dialect.name
        sequencer = Sequencer(writer, self._names, partial(self._target.seal.seal, dialect_name), self._context.id)
        return _READERS[dialect_name](sequencer, self._upstream_request)

    def _finish(self, reader: Reader) -> Outcome:
        """End the reply. Its counts are estimated if the upstream gave none, since agents compact by them."""
        outcome = reader.outcome
        if not outcome.usage.prompt:
            output_tokens = outcome.usage.output or reader.sequencer.characters // BYTES_PER_TOKEN
            outcome.usage = Usage(uncached=self._writer.prompt_tokens, output=output_tokens)
        reader.sequencer.finish(outcome)
        return outcome
