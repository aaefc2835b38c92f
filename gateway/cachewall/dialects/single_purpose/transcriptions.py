"""OpenAI's transcriptions: what the form may hold, and how the transcript is rebuilt."""

import math
from typing import Any

from cachewall.dialects.decoding import decode_object
from cachewall.dialects.events import RawReply, WholeReply
from cachewall.dialects.json_values import Json, object_at
from cachewall.dialects.media import wav_rates
from cachewall.dialects.multipart import FormFile
from cachewall.dialects.rebuilders import (
    BOOLEAN,
    OPAQUE,
    STRING,
    TEXT,
    array_of,
    by_json_type,
    fields_of,
    media_data,
    object_of,
    tree_of,
)
from cachewall.dialects.single_purpose.base import SinglePurpose, StreamingBuilder
from cachewall.dialects.usage import Units
from cachewall.dialects.visitors import Visitor

_TEXT_FORMATS = ("text", "srt", "vtt")
_USUAL_BYTES_PER_S = 16_000  # 128 kbit/s
_TOKENS_PER_S = 17
_HOLD_TOKENS_PER_S = 50
_MAX_SECONDS = 10**6
_DELTA = "transcript.text.delta"
_DONE = "transcript.text.done"

_STRINGS = by_json_type({str: STRING, list: array_of(STRING)})
_TRANSCRIPT = tree_of(
    """type task language languages code duration segments words id seek start end speaker tokens temperature
    avg_logprob compression_ratio no_speech_prob logprobs logprob bytes segment_id""",
    text_keys="text word token",
)
_CHOICES = array_of(object_of({"delta": object_of({"content": STRING}), "finish_reason": STRING}))


def _sound(value: Any, visitor: Visitor) -> FormFile:
    if not isinstance(value, FormFile):
        raise visitor.refusal("must be an uploaded file")
    return value


class TranscriptionsBuilder(StreamingBuilder):
    """Rebuilds a transcript: JSON, plain text, subtitles, or OpenAI's or vLLM's stream."""

    def whole(self, body: bytes) -> WholeReply | RawReply:
        if self.request.get("response_format") not in _TEXT_FORMATS:
            return WholeReply(self._rebuild_transcript(decode_object(body)))
        text = self.scanner.whole(self._text_in(body))
        return RawReply(text.encode(), "text/plain; charset=utf-8")

    def _text_in(self, body: bytes) -> str:
        """Return a plain transcript. vLLM sends JSON even then."""
        if body.startswith(b'{"'):
            return str(self._rebuild_transcript(decode_object(body)).get("text") or "")
        return body.decode(errors="replace")

    def _rebuild_event(self, upstream_event: Json) -> list[Json]:
        event_type = upstream_event.get("type")
        if "choices" in upstream_event:
            return self._rebuild_chunk(upstream_event)
        if event_type not in (_DELTA, _DONE, "transcript.text.segment"):
            return []
        self._is_complete |= event_type == _DONE
        rebuilt = self._rebuild_transcript(upstream_event)
        if event_type == _DELTA:
            rebuilt["delta"] = self._watched(upstream_event.get("delta") or "")
        return [rebuilt]

    def _rebuild_chunk(self, chunk: Json) -> list[Json]:
        self._take_usage(chunk)
        choices = []
        for choice in _CHOICES(chunk["choices"], self._visitor):
            text = self._watched(object_at(choice, "delta").get("content") or "")
            self._is_complete |= bool(choice.get("finish_reason"))
            choices.append({"delta": {"content": text}, "finish_reason": choice.get("finish_reason")})
        if not choices:
            return []
        heading = {"id": f"trsc-{self.context.id}", "created": self.context.created, "model": self.context.model}
        return [{**heading, "object": "transcription.chunk", "choices": choices}]

    def _events_of_whole(self, body: bytes) -> list[Json]:
        if self.request.get("response_format") in _TEXT_FORMATS:
            return [{"type": _DONE, "text": self._text_in(body)}]
        return [decode_object(body) | {"type": _DONE}]

    def _watched(self, piece: object) -> str:
        """Scan a piece of the text with those before it. No canary was planted, so there is none to remove."""
        text: str = STRING(piece, self._visitor)
        self.scanner.watch("text", text)
        return text

    def _rebuild_transcript(self, transcript: Json) -> Json:
        rebuilt: Json = _TRANSCRIPT(transcript, self._visitor)
        if usage := self._take_usage(transcript):
            rebuilt["usage"] = usage
        return rebuilt

    def _take_usage(self, transcript: Json) -> Json | None:
        """Note the tokens or the seconds that a reply reports, and return what the tenant may see of them."""
        usage = object_at(transcript, "usage")
        seconds: Any = usage.get("seconds", transcript.get("duration"))
        has_seconds = isinstance(seconds, int | float) and 0 <= seconds <= _MAX_SECONDS
        if has_seconds:
            self.units = Units(audio_seconds=math.ceil(seconds))
        if tokens := self._take_tokens(usage):
            return {"type": "tokens", **tokens}
        if has_seconds and usage:
            return {"type": "duration", "seconds": seconds}
        return None


class Transcriptions(SinglePurpose):
    """The dialect of `/v1/audio/transcriptions`. Its request is a form, so even its numbers are strings."""

    name = operation = work = "transcriptions"
    path = "/audio/transcriptions"
    required = ("model", "file")
    builder = TranscriptionsBuilder
    takes_form = True
    gaps = "the sound is neither redacted nor counted at the door"
    request_fields = {
        "model": OPAQUE,
        "file": _sound,
        "prompt": TEXT,
        "stream": BOOLEAN,
        "chunking_strategy": tree_of("type prefix_padding_ms silence_duration_ms threshold"),
        "known_speaker_references": array_of(media_data("audio")),
        **fields_of(STRING, "language response_format temperature"),
        **fields_of(_STRINGS, "include keywords known_speaker_names languages timestamp_granularities"),
    }

    def asks_for_stream(self, request: Json) -> bool:
        return request.get("stream") is True

    def logprobs_field(self, request: Json) -> str | None:
        return "include" if "logprobs" in str(request.get("include")) else None

    def prompts(self, request: Json) -> list[str | list[int]]:
        return [request.get("prompt") or ""]

    def rough_tokens(self, request: Json) -> int:
        return super().rough_tokens(request) + _TOKENS_PER_S * self.units(request).audio_seconds

    def units(self, request: Json) -> Units:
        """Work out the length of a WAV file, and estimate that of any other from its size."""
        data = request["file"].data
        rates = wav_rates(data)
        bytes_per_s = rates.of_samples if rates and rates.of_samples else _USUAL_BYTES_PER_S
        seconds = max(1, round(len(data) / bytes_per_s))
        return Units(audio_seconds=min(seconds, _MAX_SECONDS))

    def tokens_beside_text(self, request: Json) -> int:
        return _HOLD_TOKENS_PER_S * self.units(request).audio_seconds
