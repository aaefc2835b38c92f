"""OpenAI's legacy completions: what a request may hold, and how its reply is rebuilt."""

from typing import Any

import msgspec
from msgspec.structs import replace

from cachewall.dialects import forms
from cachewall.dialects.base import GenerationOptions, Opening
from cachewall.dialects.choices.fields import COMMON_FIELDS, OPTIONAL_COMMON_FIELDS
from cachewall.dialects.choices.reply import ChoicesBuilder, finish_reason_of, join_logprobs
from cachewall.dialects.choices.request import ChoicesDialect
from cachewall.dialects.choices.structs import Choice, Logprobs, UpstreamReply, written_if_null
from cachewall.dialects.forms import Form
from cachewall.dialects.json_values import Json
from cachewall.dialects.rebuilders import BOOLEAN, INTEGER, TEXT, array_of, by_json_type
from cachewall.dialects.visitors import Visitor
from cachewall.providers.kinds import Rendering

OPENING_LENGTH = 256  # how many elements of a raw prompt count as its opening


def _token_ids(value: list[Any], visitor: Visitor) -> list[Any]:
    if set(map(type, value)) != {int}:
        raise visitor.refusal("must be a string, token ids, or an array of one of those")
    return value


_TEXT_BATCH = array_of(TEXT)
_TOKEN_IDS_BATCH = array_of(by_json_type({list: _token_ids}))


def _prompt_array(value: list[Any], visitor: Visitor) -> Any:
    """Rebuild one prompt of token ids, or a batch of prompts. The first element says which it is."""
    if value and type(value[0]) is str:
        return _TEXT_BATCH(value, visitor)
    if value and type(value[0]) is list:
        return _TOKEN_IDS_BATCH(value, visitor)
    return _token_ids(value, visitor)


PROMPTS = by_json_type({str: TEXT, list: _prompt_array})


class _Logprobs(Logprobs):
    tokens: list[str] | None = written_if_null()
    token_logprobs: list[float | None] | None = written_if_null()
    top_logprobs: list[dict[str, float] | None] | None = written_if_null()
    text_offset: list[int] | None = written_if_null()


class _TextChoice(Choice, kw_only=True):
    text: str | None = msgspec.field(default_factory=str)  # so that an empty one is written
    logprobs: _Logprobs | None = written_if_null()


class CompletionBuilder(ChoicesBuilder):
    """Rebuilds a legacy completion. A choice has one text, so its index alone makes its channel."""

    id_prefix = "cmpl-"
    whole_object = "text_completion"
    whole_decoder = msgspec.json.Decoder(UpstreamReply[_TextChoice])
    chunk_decoder = whole_decoder

    def _scan_whole(self, choice: _TextChoice) -> None:
        self._count_output(choice.text or "")
        choice.text = self.scanner.whole(choice.text or "")

    def _scan_chunk(self, choice: _TextChoice) -> bool:
        if not choice.text:
            return False
        self._count_output(choice.text)
        choice.text = self.scanner.feed((choice.index,), choice.text)
        return True

    def _chunk_with_text(self, channel: tuple[int], text: str) -> Choice:
        return _TextChoice(index=channel[0], text=text)

    def _join_chunks(self, chunks: list[_TextChoice]) -> Choice:
        return _TextChoice(
            index=chunks[0].index,
            finish_reason=finish_reason_of(chunks),
            text="".join(chunk.text or "" for chunk in chunks),
            logprobs=join_logprobs([chunk.logprobs for chunk in chunks]),
        )


class Completions(ChoicesDialect):
    """The dialect of `/v1/completions`. A raw prompt has no place for the marker."""

    name = "completions"
    operation = "text_completion"
    path = "/completions"
    required = ("model", "prompt")
    optional = frozenset(OPTIONAL_COMMON_FIELDS)
    builder = CompletionBuilder
    chunk_object = "text_completion"
    layouts = (forms.TEXT, forms.TOKEN_IDS, forms.BATCH)
    request_fields = {
        **COMMON_FIELDS,
        **OPTIONAL_COMMON_FIELDS,
        "prompt": PROMPTS,
        "suffix": TEXT,
        "echo": BOOLEAN,
        "best_of": INTEGER,
        "logprobs": INTEGER,
    }

    def form(self, request: Json, rendering: Rendering, *, has_media: bool) -> Form:
        return Form(("plain",), _layout_of(request["prompt"]))

    def generation_options(self, request: Json) -> GenerationOptions:
        options = super().generation_options(request)
        if _layout_of(request["prompt"]) == forms.BATCH:
            return replace(options, prompts=len(request["prompt"]))
        return options

    def logprobs_field(self, request: Json) -> str | None:
        if request.get("logprobs") is None:  # Even 0 asks for those of the tokens chosen.
            return None
        return "logprobs"

    def opening(self, request: Json) -> Opening:
        prompt = request["prompt"]
        if not isinstance(prompt, str):
            prompt = str(prompt[:OPENING_LENGTH])
        return Opening(system_text="", first_turn=prompt)


def _layout_of(prompt: str | list[Any]) -> str:
    if isinstance(prompt, str):
        return forms.TEXT
    if type(prompt[0]) is int:
        return forms.TOKEN_IDS
    return forms.BATCH
