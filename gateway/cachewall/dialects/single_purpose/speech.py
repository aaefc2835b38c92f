"""OpenAI's text to speech: what a request may hold, and how its reply is passed on."""

import base64

from cachewall.dialects.error_bodies import raise_if_error
from cachewall.dialects.events import RawReply
from cachewall.dialects.json_values import Json
from cachewall.dialects.rebuilders import (
    INTEGER,
    NUMBER,
    OPAQUE,
    STORED_ID,
    STRING,
    TEXT,
    WORD,
    by_json_type,
    fields_of,
    object_of,
    one_of,
)
from cachewall.dialects.single_purpose.base import SinglePurpose, StreamingBuilder
from cachewall.dialects.upstream_errors import malformed_reply
from cachewall.dialects.usage import Units

_HOLD_TOKENS_PER_CHARACTER = 8
_MEDIA_TYPES = {
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
    "ogg": "audio/ogg",
    "aac": "audio/aac",
    "flac": "audio/flac",
    "wav": "audio/wav",
    "pcm": "audio/pcm",
}
_DELTA = object_of({"type": STRING, "audio": OPAQUE})


class SpeechBuilder(StreamingBuilder):
    """Passes sound on as it came, since nothing can be scanned in it."""

    takes_any_bytes = True

    def whole(self, body: bytes) -> RawReply:
        _check_is_sound(body)
        sound_format = self.request.get("response_format") or "mp3"
        return RawReply(body, _MEDIA_TYPES.get(sound_format, "application/octet-stream"))

    def _rebuild_event(self, upstream_event: Json) -> list[Json]:
        if upstream_event.get("type") == "speech.audio.delta":
            return [_DELTA(upstream_event, self._visitor)]
        if upstream_event.get("type") != "speech.audio.done":
            return []
        self._is_complete = True
        last_event: Json = {"type": "speech.audio.done"}
        if tokens := self._take_tokens(upstream_event.get("usage")):
            last_event["usage"] = tokens
        return [last_event]

    def _events_of_whole(self, body: bytes) -> list[Json]:
        _check_is_sound(body)
        return [{"type": "speech.audio.delta", "audio": base64.b64encode(body).decode()}, {"type": "speech.audio.done"}]


class Speech(SinglePurpose):
    """The dialect of `/v1/audio/speech`."""

    name = operation = work = "speech"
    path = "/audio/speech"
    required = ("model", "input")
    builder = SpeechBuilder
    gaps = "the sound is not scanned for canaries"
    request_fields = {
        "model": OPAQUE,
        "voice": by_json_type({str: STRING, dict: object_of({"id": STORED_ID}, required=["id"])}),
        "speed": NUMBER,
        "sample_rate": INTEGER,
        "stream_format": one_of("sse", "audio"),
        "language": STRING,
        "response_format": WORD,
        **fields_of(TEXT, "input instructions"),
    }

    def asks_for_stream(self, request: Json) -> bool:
        return request.get("stream_format") == "sse"

    def prompts(self, request: Json) -> list[str | list[int]]:
        return [(request.get("instructions") or "") + request["input"]]

    def units(self, request: Json) -> Units:
        return Units(characters=len(request["input"]))

    def tokens_beside_text(self, request: Json) -> int:
        return _HOLD_TOKENS_PER_CHARACTER * len(request["input"])


def _check_is_sound(body: bytes) -> None:
    """Raise if a reply is empty, or is JSON, whose fields would pass unchecked."""
    if not body or (body.startswith(b'{"') and body.rstrip().endswith(b"}")):
        raise_if_error(body)
        raise malformed_reply()
