"""OpenAI's image generation: what a request may hold, and how its reply is rebuilt."""

import re

from cachewall.dialects.decoding import decode_object
from cachewall.dialects.events import WholeReply
from cachewall.dialects.json_values import Json, object_at
from cachewall.dialects.rebuilders import (
    BOOLEAN,
    HINT,
    INTEGER,
    NUMBER,
    OPAQUE,
    STRING,
    TEXT,
    array_of,
    fields_of,
    object_of,
)
from cachewall.dialects.single_purpose.base import SinglePurpose, StreamingBuilder
from cachewall.dialects.usage import Units
from cachewall.dialects.visitors import Visitor
from cachewall_wire.errors import invalid

_MAX_IMAGES = 100
_DEFAULT_PIXELS = 1024 * 1024
_MAX_PIXELS = 4096 * 4096
_PIXELS_PER_HOLD_TOKEN = 32
_SIZE = re.compile(r"([0-9]{1,5})x([0-9]{1,5})")

_IMAGE_FIELDS = {"b64_json": OPAQUE, "url": OPAQUE, "revised_prompt": TEXT}
_SETTINGS = fields_of(STRING, "background output_format quality size")
_IMAGES = array_of(object_of(_IMAGE_FIELDS))
_REPLY_SETTINGS = object_of(_SETTINGS)
_EVENT = object_of({"type": STRING, "partial_image_index": INTEGER, **_IMAGE_FIELDS, **_SETTINGS})
_TOKEN_DETAILS = object_of(fields_of(INTEGER, "image_tokens text_tokens"))
_COMPLETED = "image_generation.completed"


def _another_model(value: object, visitor: Visitor) -> object:
    raise visitor.refusal("names a second model, which no policy has allowed and no price covers", "forbidden")


class ImagesBuilder(StreamingBuilder):
    """Rebuilds a list of images, dated from the request's arrival."""

    def whole(self, body: bytes) -> WholeReply:
        reply = decode_object(body)
        images = _IMAGES(reply.get("data"), self._visitor)
        self.units = Units(images=len(images))
        settings = _REPLY_SETTINGS(reply, self._visitor)
        return WholeReply({"created": self.context.created, "data": images, **settings, **self._usage_field(reply)})

    def _rebuild_event(self, upstream_event: Json) -> list[Json]:
        if upstream_event.get("type") not in ("image_generation.partial_image", _COMPLETED):
            return []
        self._is_complete |= upstream_event["type"] == _COMPLETED
        earlier_usage = self.usage
        rebuilt = _EVENT(upstream_event, self._visitor) | self._usage_field(upstream_event)
        if earlier_usage and self.usage and self.usage is not earlier_usage:  # Each image has its own.
            self.usage = self.usage.plus(earlier_usage)
        return [rebuilt | {"created_at": self.context.created}]

    def _events_of_whole(self, body: bytes) -> list[Json]:
        reply = decode_object(body)
        settings = _REPLY_SETTINGS(reply, self._visitor)
        events = [{"type": _COMPLETED, **settings, **image} for image in _IMAGES(reply.get("data"), self._visitor)]
        if events:
            events[-1]["usage"] = reply.get("usage")
        return events

    def _usage_field(self, reply: Json) -> Json:
        tokens = self._take_tokens(reply.get("usage"))
        if tokens is None:
            return {}
        for key in ("input_tokens_details", "output_tokens_details"):
            details = object_at(reply["usage"], key)
            if details and self.context.prompt_tokens is None:
                tokens[key] = _TOKEN_DETAILS(details, self._visitor)
        return {"usage": tokens}


class Images(SinglePurpose):
    """The dialect of `/v1/images/generations`."""

    name = work = "images"
    operation = "generate_content"
    path = "/images/generations"
    required = ("model", "prompt")
    builder = ImagesBuilder
    names_events = True
    default_model_word = "image"
    gaps = "a picture is not scanned for canaries"
    optional = frozenset(["safety_identifier"])
    request_fields = {
        "model": OPAQUE,
        "stream": BOOLEAN,
        "guidance_scale": NUMBER,
        **_SETTINGS,
        **fields_of(HINT, "user safety_identifier"),
        **fields_of(TEXT, "prompt negative_prompt"),
        **fields_of(STRING, "complexity moderation response_format style"),
        **fields_of(INTEGER, "n output_compression partial_images frame_count frame_duration_ms"),
        **fields_of(INTEGER, "width height steps seed"),
        "svg": _another_model,
    }

    def check(self, request: Json) -> None:
        if not 1 <= _count_of(request) <= _MAX_IMAGES:
            raise invalid(f"`n` must be from 1 to {_MAX_IMAGES}.", "n")

    def asks_for_stream(self, request: Json) -> bool:
        return request.get("stream") is True

    def prompts(self, request: Json) -> list[str | list[int]]:
        return [request["prompt"] + (request.get("negative_prompt") or "")]

    def units(self, request: Json) -> Units:
        return Units(images=_count_of(request))

    def tokens_beside_text(self, request: Json) -> int:
        pixels = _DEFAULT_PIXELS
        if size := _SIZE.fullmatch(request.get("size") or ""):
            pixels = min(int(size[1]) * int(size[2]), _MAX_PIXELS)
        return _count_of(request) * pixels // _PIXELS_PER_HOLD_TOKEN


def _count_of(request: Json) -> int:
    """Return how many images a request asks for."""
    if request.get("n") is None:
        return 1
    return int(request["n"])
