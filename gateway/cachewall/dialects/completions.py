"""OpenAI's legacy completions."""

from collections.abc import Hashable
from typing import Any

import msgspec

from cachewall.dialects import forms
from cachewall.dialects.base import Pacing
from cachewall.dialects.choices import (
    COMMON,
    ENGINE_SAMPLING,
    Choice,
    ChoicesBuilder,
    ChoicesDialect,
    WireReply,
    join_lists,
    last,
)
from cachewall.dialects.shapes import BOOLEAN, INTEGER, TEXT, Json, Shape, array, either
from cachewall.dialects.walk import Walk


def _token_ids(value: list[Any], walk: Walk) -> list[Any]:
    if set(map(type, value)) != {int}:
        raise walk.refuse("must be a string, token ids, or an array of one of those")
    return value


def _prompt_array(value: list[Any], walk: Walk) -> Any:
    batch: dict[type, Shape] = {str: array(TEXT), list: array(either({list: _token_ids}))}
    return batch.get(type(value[0]) if value else int, _token_ids)(value, walk)


PROMPTS = either({str: TEXT, list: _prompt_array})


class _Logprobs(msgspec.Struct, gc=False):
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float] | None] | None = None
    text_offset: list[int] | None = None


class _Choice(Choice, kw_only=True):
    text: str = ""
    logprobs: _Logprobs | None = None


class _Builder(ChoicesBuilder):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"
    whole_decoder = chunk_decoder = msgspec.json.Decoder(WireReply[_Choice])

    def _screen_whole(self, choice: _Choice) -> None:
        self._watch_logprobs(choice)
        self._count(choice.text)
        choice.text = self.screen.whole(choice.text)

    def _watch_logprobs(self, choice: _Choice) -> None:
        if choice.logprobs:
            self.screen.watch(choice.index, "".join(choice.logprobs.tokens or ()))

    def _screen_chunk(self, choice: _Choice) -> list[Hashable] | None:
        self._watch_logprobs(choice)
        if not choice.text:
            return [(choice.index,)] if choice.logprobs else None
        self._count(choice.text)
        choice.text = self.screen.feed((choice.index,), choice.text)
        return [(choice.index,)]

    def _chunk_of(self, channel: tuple[int], text: str) -> Choice:
        return _Choice(index=channel[0], text=text)

    def _join(self, chunks: list[_Choice]) -> Choice:
        text, logprobs = "".join(chunk.text for chunk in chunks), join_lists([chunk.logprobs for chunk in chunks])
        return _Choice(index=chunks[0].index, finish_reason=last(chunks, "finish_reason"), text=text, logprobs=logprobs)


class Completions(ChoicesDialect):
    name = "completions"
    operation = "text_completion"
    path = "/completions"
    required = ("model", "prompt")
    optional = frozenset(ENGINE_SAMPLING)
    builder = _Builder
    layouts = (forms.TEXT, forms.TOKEN_IDS, forms.BATCH)
    shapes = {
        **COMMON,
        **ENGINE_SAMPLING,
        "prompt": PROMPTS,
        "suffix": TEXT,
        "echo": BOOLEAN,
        "best_of": INTEGER,
        "logprobs": INTEGER,
    }

    def form(self, request: Json, rendering: forms.Rendering, *, has_media: bool) -> forms.Form:
        prompt = request["prompt"]
        if isinstance(prompt, str):
            return forms.Form(("plain",), forms.TEXT)
        return forms.Form(("plain",), forms.TOKEN_IDS if type(prompt[0]) is int else forms.BATCH)

    def pacing(self, request: Json) -> Pacing:
        prompt = request["prompt"]
        is_batch = isinstance(prompt, list) and type(prompt[0]) is not int
        return super().pacing(request)._replace(prompts=len(prompt) if is_batch else 1)

    def logprobs_field(self, request: Json) -> str | None:
        return None if request.get("logprobs") is None else "logprobs"

    def opening(self, request: Json) -> tuple[str, str]:
        prompt = request["prompt"]
        return "", prompt if isinstance(prompt, str) else str(prompt[:256])
