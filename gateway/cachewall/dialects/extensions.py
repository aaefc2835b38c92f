"""Request fields that providers add to more than one dialect, and of which only a part is safe."""

import re
from collections.abc import Mapping
from typing import Any

from cachewall.dialects.json_values import Json, is_word
from cachewall.dialects.rebuilders import (
    BOOLEAN,
    OBJECT,
    WORD,
    Rebuilder,
    array_of,
    fields_of,
    forbidden,
    free_json,
    object_of,
)
from cachewall.dialects.visitors import DROP, Visitor
from cachewall.providers.unsafe_fields import why_unsafe
from cachewall_wire.long_job import checkpoint

_ASK_THE_OPERATOR = "which passes only if the operator has named `{}` in this upstream's `allow_fields`"

# Arguments that replace the template, the conversation or its special tokens, or that have the tokenizer cut it.
_UNSAFE_TEMPLATE_ARGUMENT = re.compile(
    r"messages|conversation|prompt|(xml_|python_|custom_)?tools|.*template|(bos|eos|pad|unk|sep|cls)_token"
    r"|tokenize|tokenizer_kwargs|max_length|padding|padding_side"
)
_PLAIN_ARGUMENT = re.compile(r"[a-z][a-z0-9_]{0,31}")
_ARGUMENT_WITH_OPTIONS = re.compile(r".*(reasoning|think|effort|verbosity).*")
_MAX_NAME_CHARACTERS = 64

_PROVIDER_KEYS = """zdr data_collection tee enforce_distillable_text only ignore order allow_fallbacks
    require_parameters quantizations max_price sort preferred_max_latency preferred_min_throughput"""
_PLUGINS_OF_ONE_MODEL = ("web", "web-fetch", "file-parser", "response-healing", "moderation")

_GOOGLE_KEYS = "safety_settings safetySettings thinking_config thinkingConfig image_config imageConfig"
_GOOGLE = object_of(
    {
        **fields_of(free_json, _GOOGLE_KEYS),
        **fields_of(forbidden, "cached_content cachedContent"),
        "thought_tag_marker": WORD,
        "stream_function_call_arguments": BOOLEAN,
    }
)


def _template_arguments(*, takes_text: bool) -> Rebuilder:
    """Declare `chat_template_kwargs`. Without `takes_text` it has only switches, numbers and levels of reasoning."""

    def rebuild(value: Any, visitor: Visitor) -> Json:
        rebuilt = {}
        for key, element in OBJECT(value, visitor).items():
            checkpoint()
            if len(key) > _MAX_NAME_CHARACTERS or why_unsafe(key) or _UNSAFE_TEMPLATE_ARGUMENT.fullmatch(key):
                visitor.note_dropped(key)
            elif takes_text or _is_switch(key, element):
                rebuilt[visitor.text(key)] = free_json(element, visitor)
            else:
                raise visitor.refusal("has free text, " + _ASK_THE_OPERATOR.format("chat_template_kwargs"))
        return rebuilt

    return rebuild


def _is_switch(key: str, value: Any) -> bool:
    if not _PLAIN_ARGUMENT.fullmatch(key):
        return False
    if isinstance(value, str):
        return is_word(value) and _ARGUMENT_WITH_OPTIONS.fullmatch(key) is not None
    return value is None or isinstance(value, int | float)


def _any_keys_but(*unsafe_keys: str) -> Rebuilder:
    """Declare an object of free JSON, from which these keys are dropped."""

    def rebuild(value: Any, visitor: Visitor) -> Any:
        kept = dict(OBJECT(value, visitor))
        for key in unsafe_keys:
            if kept.pop(key, None) is not None:
                visitor.note_dropped(key)
        return free_json(kept, visitor)

    return rebuild


def _plugin(value: Any, visitor: Visitor) -> Any:
    """Rebuild one of OpenRouter's plugins. The others pick another model or shorten the prompt."""
    if OBJECT(value, visitor).get("id") not in _PLUGINS_OF_ONE_MODEL and value.get("enabled") is not False:
        raise visitor.refusal("is a plugin " + _ASK_THE_OPERATOR.format("plugins"))
    return free_json(value, visitor)


def only_these(fields: Mapping[str, Rebuilder]) -> Rebuilder:
    """Declare an object that is left out unless it has one of these fields."""
    rebuild_object = object_of(fields)

    def rebuild(value: Any, visitor: Visitor) -> Any:
        if isinstance(value, dict) and any(key in value for key in fields):
            return rebuild_object(value, visitor)
        return DROP

    return rebuild


def refused_unless_empty(name: str) -> Rebuilder:
    """Declare a field that this upstream is not sent, and without which it would answer something else."""

    def rebuild(value: Any, visitor: Visitor) -> Any:
        if value:
            raise visitor.refusal("is a field " + _ASK_THE_OPERATOR.format(name))
        return DROP

    return rebuild


CHAT_TEMPLATE_KWARGS = _template_arguments(takes_text=False)
PLUGINS = array_of(_plugin)

# OpenRouter's limits on where a prompt may go. Its `options` would reach the provider that it picks, unchecked.
PROVIDER = only_these(fields_of(free_json, _PROVIDER_KEYS))

# Gemini's own settings. Its SDK examples put them in a field named `extra_body`, and Vertex AI's at the top level.
GOOGLE_FIELDS = {"extra_body": only_these({"google": _GOOGLE}), "google": _GOOGLE}

# What passes of a field that the operator has named in `allow_fields`, where that is more than without, yet not all.
WHEN_ALLOWED: Mapping[str, Rebuilder] = {
    **GOOGLE_FIELDS,
    "chat_template_kwargs": _template_arguments(takes_text=True),
    "provider": _any_keys_but("options"),
    "plugins": array_of(free_json),
    "compound_custom": free_json,  # with its choice of models
}
