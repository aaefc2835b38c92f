"""The request bodies. A field that is not declared here is refused, never ignored."""

import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from cachewall_wire.errors import invalid

MAX_CHOICES = 128

Penalty = Annotated[float, Meta(ge=-2, le=2)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
Positive = Annotated[int, Meta(ge=1)]
Label = Annotated[str, Meta(max_length=1024)]
Stop = Annotated[str, Meta(min_length=1, max_length=256)]

# Parameters that are not implemented, with the values at which they ask for nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "modalities": (["text"],),
    "parallel_tool_calls": (True, False),
    "response_format": ({"type": "text"},),
    "service_tier": ("auto", "default"),
    "store": (False,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
}


class Strict(Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class TextPart(Strict):
    type: Literal["text"]
    text: str


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]
    name: str | None = None

    def for_template(self) -> dict[str, str]:
        text = self.content if isinstance(self.content, str) else "\n".join(p.text for p in self.content)
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": text} | ({"name": self.name} if self.name else {})


class StreamOptions(Strict):
    include_usage: bool | None = None


class Generation(Strict, kw_only=True):
    model: str
    max_tokens: Positive | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=16)] = []
    stop_token_ids: list[int] = []
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] = {}
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions | None = None
    cache_salt: Label | None = None
    cache_owner: Label = ""
    user: str | None = None  # a label for the caller's own use; it partitions nothing


class ChatRequest(Generation, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: Positive | None = None
    logprobs: bool = False
    top_logprobs: Alternatives | None = None


class CompletionRequest(Generation, kw_only=True):
    prompt: str | list[int | str | list[int]]
    logprobs: Alternatives | None = None


class TokenizeRequest(Strict):
    model: str | None = None
    prompt: str | None = None
    messages: Annotated[list[Message], Meta(min_length=1)] | None = None
    add_generation_prompt: bool = True
    add_special_tokens: bool | None = None


Body = TypeVar("Body", bound=Strict)


def parse(body: dict[str, Any], schema: type[Body]) -> Body:
    """Null stands for the default, as in OpenAI's API."""
    fields = {key: value for key, value in body.items() if not _asks_nothing(key, value)}
    if isinstance(messages := fields.get("messages"), list):
        # Clients send an earlier reply back as it came, with its empty fields.
        fields["messages"] = [
            {k: v for k, v in message.items() if v not in (None, [])} if isinstance(message, dict) else message
            for message in messages
        ]
    try:
        return msgspec.convert(fields, schema, str_keys=True)
    except msgspec.ValidationError as error:
        detail = str(error)[:300].replace("`$.", "`")
        detail = detail.replace("Object contains unknown field", "This server does not support the parameter")
        named = re.search(r"at `(\w+)", detail) or re.search(r"(?:parameter|field) `(\w+)", detail)
        raise invalid(f"{detail}.", named[1] if named else None) from None


def _asks_nothing(key: str, value: object) -> bool:
    return value is None or value in _NEUTRAL.get(key, ())
