"""OpenAI's moderations: what a request may hold, and how its reply is rebuilt."""

from cachewall.dialects.decoding import decode_object
from cachewall.dialects.events import WholeReply
from cachewall.dialects.json_values import Json
from cachewall.dialects.rebuilders import (
    BOOLEAN,
    FREE_OBJECT,
    OPAQUE,
    TEXT,
    array_of,
    by_json_type,
    media_url,
    object_of,
    tagged_union,
)
from cachewall.dialects.single_purpose.base import SinglePurpose, SinglePurposeBuilder

_PART = tagged_union(
    {"text": {"text": TEXT}, "image_url": {"image_url": object_of({"url": media_url("image")}, required=["url"])}}
)
_RESULT = object_of(
    {
        "flagged": BOOLEAN,
        "categories": FREE_OBJECT,
        "category_scores": FREE_OBJECT,
        "category_applied_input_types": FREE_OBJECT,
    }
)
_RESULTS = array_of(_RESULT)


class ModerationsBuilder(SinglePurposeBuilder):
    """Rebuilds a list of verdicts."""

    def whole(self, body: bytes) -> WholeReply:
        reply = decode_object(body)
        results = _RESULTS(reply.get("results"), self._visitor)
        self._take_tokens(reply.get("usage"))
        return WholeReply({"id": f"modr-{self.context.id}", "model": self.context.model, "results": results})


class Moderations(SinglePurpose):
    """The dialect of `/v1/moderations`."""

    name = operation = work = "moderations"
    path = "/moderations"
    required = ("model", "input")
    builder = ModerationsBuilder
    default_model_word = "moderation"
    gaps = "an image is not redacted"
    request_fields = {
        "model": OPAQUE,
        "input": by_json_type({str: TEXT, list: array_of(by_json_type({str: TEXT, dict: _PART}), non_empty=True)}),
    }

    def prompts(self, request: Json) -> list[str | list[int]]:
        if isinstance(request["input"], str):
            return [request["input"]]
        texts: list[str | list[int]] = []
        for part in request["input"]:
            if isinstance(part, str):
                texts.append(part)
            else:
                texts.append(part.get("text") or "")
        return texts
