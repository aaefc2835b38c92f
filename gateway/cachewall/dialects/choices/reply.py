"""Rebuilding and encoding a reply that is made of choices: whole, streamed, or assembled from a stream."""

from abc import abstractmethod
from collections.abc import Collection, Hashable, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, ClassVar

import msgspec

from cachewall.dialects import sse
from cachewall.dialects.choices import extras
from cachewall.dialects.choices.structs import Choice, Logprobs, UpstreamReply, UpstreamUsage
from cachewall.dialects.decoding import decode
from cachewall.dialects.events import ChoicesChunk, ReplyEvent, StreamEnd, UsageChunk, WholeReply
from cachewall.dialects.json_values import Json, object_at
from cachewall.dialects.replies import ErrorEncoder, ReplyBuilder, ReplyContext, ReplyEncoder
from cachewall.dialects.upstream_errors import RawUpstreamError, incomplete_stream, malformed_reply
from cachewall.dialects.visitors import ReplyVisitor
from cachewall_wire.large_json.encode import encode_json
from cachewall_wire.large_json.footprint import footprint_of
from cachewall_wire.long_job import checkpoint
from cachewall_wire.reply import DONE, event

_MEASURE_EVERY_BYTES = 4096


class ChoicesBuilder(ReplyBuilder):
    """Keeps track of a reply's choices and its usage. A subclass knows where the text in a choice is.

    Each text of a choice goes through the scanner on a channel of its own: a tuple that starts with the choice's index.
    """

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]  # the `object` of a whole reply
    whole_decoder: ClassVar[msgspec.json.Decoder[UpstreamReply[Any]]]
    chunk_decoder: ClassVar[msgspec.json.Decoder[UpstreamReply[Any]]]

    def __init__(self, request: Json, context: ReplyContext) -> None:
        super().__init__(request, context)
        self._upstream_usage: UpstreamUsage | None = None
        self._has_own_usage = False  # It came in its usual place, which outranks the others.
        self._is_finished: dict[int, bool] = {}  # by index, for each choice that has begun
        self._kept_chunks: dict[int, list[Any]] = {}  # by index, for assembly
        self._released: list[Choice] = []  # held text that must leave ahead of the chunk at hand
        self._extras: Json = {}  # the fields beside the choices, of the whole reply so far
        self._unsent_extras: Json = {}  # They wait for a chunk with a choice, so that they add no chunk of their own.
        self._sent_extras: Json = {}
        self._clean_verdict: object = None  # the latest `content_filter_results`, rebuilt
        self._latest_extras: Json = {}  # those of the latest chunk that had any
        self._unmeasured: list[Choice] = []  # the latest of the kept chunks, which `kept_bytes` lacks
        self._unmeasured_event_bytes = 0

    @abstractmethod
    def _scan_whole(self, choice: Any) -> None:
        """Scan the text of a whole choice, in place."""

    @abstractmethod
    def _scan_chunk(self, choice: Any) -> bool:
        """Scan a chunk's choice, in place, and return whether it has any output."""

    @abstractmethod
    def _chunk_with_text(self, channel: Any, text: str) -> Choice:
        """Return a chunk's choice that carries text which the scanner held back on `channel`."""

    @abstractmethod
    def _join_chunks(self, chunks: list[Any]) -> Choice:
        """Return the whole choice that these chunks add up to."""

    def _may_precede_prefill(self, choice: Any) -> bool:
        """Return whether an empty chunk is of the kind that an upstream may send before its prefill has ended."""
        return False

    @property
    def longest_choice_tokens(self) -> int:
        tokens_per_choice = super().longest_choice_tokens // max(1, len(self._is_finished))
        most_chunks = max(map(len, self._kept_chunks.values()), default=0)
        return max(most_chunks, tokens_per_choice)

    @property
    def only_usage_left(self) -> bool:
        return bool(self._is_finished) and all(self._is_finished.values())

    def whole(self, body: bytes) -> WholeReply:
        choices = self._decode_choices(self.whole_decoder, body)
        if not choices:
            raise malformed_reply()
        for choice in choices:
            checkpoint()
            self._rebuild_whole(choice)
        return self._whole_reply(choices)

    def feed(self, sse_event: sse.Event) -> list[ReplyEvent]:
        body = sse_event.data.strip()
        if body == b"[DONE]":
            self.done = True
            return []
        if sse_event.name == b"error":
            raise RawUpstreamError(body)
        if sse_event.name not in (b"", b"message") or not body:
            return []

        if self.context.assemble:
            self._measure_now_and_then(len(body))
        choices: list[Choice] = []
        released_after: list[Choice] = []
        for choice in self._decode_choices(self.chunk_decoder, body):
            checkpoint()
            if not self._rebuild_chunk(choice):
                continue  # How many empty chunks come may tell of a hit.
            choices.append(choice)
            if choice.finish_reason:
                self._is_finished[choice.index] = True
                if self.scanner.holding:
                    released_after += self._release_at_finish(choice)
            elif choice.index not in self._is_finished:
                self._is_finished[choice.index] = False

        if self._released or released_after:
            in_order = [*self._released, *choices, *released_after]
            self._released = []
            return [self._emit([choice]) for choice in in_order]
        if not choices:
            return []
        return [self._emit(choices)]

    def finish(self) -> list[ReplyEvent]:
        if not self._is_finished:
            raise incomplete_stream()
        if not self.done and not all(self._is_finished.values()):
            raise incomplete_stream()
        events = []
        for index in self._is_finished:
            for choice in self._release_held_text(index):
                events.append(self._emit([choice]))
        if any(self._sent_extras.get(name) != value for name, value in self._unsent_extras.items()):
            events.append(self._emit([]))
        return events + self._stream_ending()

    def assembled(self) -> list[ReplyEvent]:
        """Return all of the reply. In a stream one choice follows another, since interleaving shows when each began."""
        chunks_by_choice = [self._kept_chunks[index] for index in sorted(self._kept_chunks)]
        if self.request.get("stream"):
            chunks = [ChoicesChunk([choice]) for choice in chain.from_iterable(chunks_by_choice)]
            chunks[-1].extras = self._extras
            return [*chunks, *self._stream_ending()]
        choices = []
        for kept_chunks in chunks_by_choice:
            choice = self._join_chunks(kept_chunks)
            extras.join_choice_extras(kept_chunks, choice)
            choices.append(choice)
        return [self._whole_reply(choices)]

    @cached_property
    def _visitor(self) -> ReplyVisitor:
        return self.context.visitor()

    def _decode_choices(self, decoder: msgspec.json.Decoder[UpstreamReply[Any]], body: bytes) -> list[Any]:
        """Return the choices of a reply or a chunk, and note the rest. Raises the upstream's error, if it is one."""
        reply = decode(decoder, body)
        if reply.error or reply.object == "error":
            raise RawUpstreamError(body)
        if reply.usage is not None:
            self._has_own_usage = True
            self._note_usage(reply.usage)
        if groq := reply.x_groq:
            if groq.usage is not None and not self._has_own_usage:
                self._note_usage(groq.usage)
            if groq.error:
                raise RawUpstreamError(encode_json({"error": groq.error}))
        if reply.has_extras():
            self._note_extras(reply)
        return reply.choices or []

    def _note_usage(self, usage: UpstreamUsage) -> None:
        self._upstream_usage = usage
        self.usage = usage.true_counts(self.context)

    def _note_extras(self, reply: UpstreamReply[Any]) -> None:
        try:
            rebuilt = extras.reply_extras(reply, self._visitor)
        except RecursionError:
            raise malformed_reply() from None
        is_new = rebuilt != self._latest_extras  # Some providers repeat them on every chunk.
        self._latest_extras = rebuilt
        if is_new:
            self.kept_bytes += footprint_of(rebuilt).memory_bytes
            extras.add_reply_extras(self._extras, rebuilt)
        if is_new or not self.context.assemble:
            extras.add_reply_extras(self._unsent_extras, rebuilt)

    def _rebuild_whole(self, choice: Any) -> None:
        try:
            self._rebuild_extras(choice)
            self._watch_logprobs(choice.index, choice.logprobs)
            self._scan_whole(choice)
        except RecursionError:
            raise malformed_reply() from None

    def _rebuild_chunk(self, choice: Any) -> bool:
        """Rebuild a chunk's choice, in place, and return whether it is worth sending."""
        try:
            has_news = choice.has_extras() and self._rebuild_extras(choice)
            if choice.logprobs is not None:
                self._watch_logprobs(choice.index, choice.logprobs)
            if self._scan_chunk(choice) or choice.logprobs is not None:
                return True
        except RecursionError:
            raise malformed_reply() from None
        if choice.finish_reason:
            if self.scanner.holding:
                self._release_others(choice.index, ())
            return True
        if choice.index not in self._is_finished:
            return True
        if not self.has_first_token and not self._may_precede_prefill(choice):
            self.has_textless_token = True
        return bool(has_news)

    def _rebuild_extras(self, choice: Choice) -> bool:
        """Rebuild what a choice has beside its text, and return whether that says anything."""
        if not choice.has_extras():
            return False
        if choice.usage is not None and not self._has_own_usage:
            self._note_usage(choice.usage)
        if choice.error:
            raise RawUpstreamError(encode_json({"error": choice.error}))
        choice.usage = choice.error = None
        verdict = choice.content_filter_results
        if verdict and verdict == self._clean_verdict:  # Azure repeats its verdict on every chunk.
            choice.content_filter_results = None
            if choice.has_extras():
                extras.rebuild_choice_extras(choice, self._visitor)
            choice.content_filter_results = self._clean_verdict
            return True
        has_news = extras.rebuild_choice_extras(choice, self._visitor)
        self._clean_verdict = choice.content_filter_results
        return has_news

    def _watch_logprobs(self, index: int, logprobs: Logprobs | None) -> None:
        """Look for a canary in the log probabilities, whose tokens spell the reply out again as text and as bytes."""
        if logprobs is None:
            return
        tokens = []
        ascii_codes = bytearray()
        for entry in chain(logprobs.content or (), logprobs.refusal or ()):
            checkpoint()
            tokens.append(entry.token)
            ascii_codes.extend(code for code in entry.bytes or () if 0 <= code < 128)
        self.scanner.watch((index, "tokens"), "".join(tokens))
        self.scanner.watch((index, "bytes"), ascii_codes.decode())
        self.scanner.watch((index, "legacy tokens"), "".join(logprobs.tokens or ()))

    def _measure_now_and_then(self, event_bytes: int) -> None:
        """Add the latest kept chunks to `kept_bytes` once there are some, since measuring each alone costs more."""
        if self._unmeasured_event_bytes > _MEASURE_EVERY_BYTES:
            self.kept_bytes += footprint_of(self._unmeasured).memory_bytes
            self._unmeasured.clear()
            self._unmeasured_event_bytes = 0
        self._unmeasured_event_bytes += event_bytes

    def _release_others(self, index: int, channels: Collection[Hashable]) -> None:
        """Release a choice's held text, but for that on `channels`. Call this before those are fed.

        A client may take a text as whole once another begins, or the choice ends.
        """
        self._released += self._release_held_text(index, except_channels=channels)

    def _release_held_text(self, index: int, except_channels: Collection[Hashable] = ()) -> list[Choice]:
        """Return the text that the scanner holds back for one choice, as a chunk for each channel."""
        held_texts = self.scanner.flush(lambda channel: channel[0] == index and channel not in except_channels)
        return [self._chunk_with_text(channel, text) for channel, text in held_texts]

    def _release_at_finish(self, choice: Choice) -> list[Choice]:
        """Return the held text of a choice that has ended. Its finish reason moves to the last of these chunks."""
        released = self._release_held_text(choice.index)
        if released:
            extras.move_finish(choice, released[-1])
        return released

    def _emit(self, choices: list[Choice]) -> ReplyEvent:
        """Return the event for one chunk, and keep its choices if the reply is being assembled."""
        if self.context.assemble:
            self._unmeasured += choices
            for choice in choices:
                self._kept_chunks.setdefault(choice.index, []).append(choice)
        if not self._unsent_extras:
            return ChoicesChunk(choices)
        chunk = ChoicesChunk(choices, self._unsent_extras)
        self._sent_extras |= self._unsent_extras
        self._unsent_extras = {}
        return chunk

    def _stream_ending(self) -> list[ReplyEvent]:
        wants_usage = object_at(self.request, "stream_options").get("include_usage")
        if wants_usage and self._upstream_usage and self.usage:
            return [UsageChunk(self._upstream_usage.for_tenant(self.context, self.usage)), StreamEnd()]
        return [StreamEnd()]

    def _whole_reply(self, choices: list[Any]) -> WholeReply:
        body = reply_heading(self.context, self.id_prefix, self.whole_object)
        body["choices"] = choices
        body.update(self._extras)
        if self._upstream_usage and self.usage:
            body["usage"] = self._upstream_usage.for_tenant(self.context, self.usage)
        return WholeReply(body)


class ChoicesEncoder(ReplyEncoder):
    """Encodes a chat or completions stream. Every chunk starts with the same heading, which is encoded once."""

    def __init__(self, error_event: ErrorEncoder, heading: Json) -> None:
        super().__init__(error_event)
        self._heading = heading
        self._chunk_start = event(heading | {"choices": []}).removesuffix(b"[]}\n\n")

    def _encode_event(self, reply_event: ReplyEvent) -> bytes:
        if isinstance(reply_event, ChoicesChunk):
            if reply_event.extras:
                chunk = self._heading | {"choices": reply_event.choices} | reply_event.extras
                return b"data: %b\n\n" % encode_json(chunk)
            return b"%b%b}\n\n" % (self._chunk_start, encode_json(reply_event.choices))
        if isinstance(reply_event, UsageChunk):
            return event(self._heading | {"choices": [], "usage": reply_event.usage})
        if isinstance(reply_event, StreamEnd):
            return DONE
        return super()._encode_event(reply_event)


def reply_heading(context: ReplyContext, id_prefix: str, object_name: str) -> Json:
    """Return the fields that come ahead of the choices. None of them is the upstream's."""
    return {"id": id_prefix + context.id, "object": object_name, "created": context.created, "model": context.model}


def join_logprobs(logprobs_of_chunks: list[Any]) -> Any:
    """Join structs whose fields are lists, field by field. A field that is None in all of them stays None."""
    structs = [logprobs for logprobs in logprobs_of_chunks if logprobs is not None]
    if not structs:
        return None
    joined: dict[str, list[Any]] = {}
    for struct in structs:
        for name, entries in msgspec.structs.asdict(struct).items():
            if entries is not None:
                joined.setdefault(name, []).extend(entries)
    struct_type = type(structs[0])
    return struct_type(**joined)


def finish_reason_of(chunks: Sequence[Choice]) -> str | None:
    """Return why a choice ended. Some providers say `stop` on other chunks too, so any other reason outranks it."""
    reasons = [chunk.finish_reason for chunk in chunks if chunk.finish_reason]
    for reason in reversed(reasons):
        if reason != "stop":
            return reason
    return "stop" if reasons else None
