"""Checking the tools and settings that cannot carry the marker for text of the tenant's choosing.

Each `uncovered_` function returns one of the reasons in `forms`, or an empty string if it finds none.
"""

import re
from collections.abc import Collection, Sequence
from typing import Any

from cachewall.dialects import forms
from cachewall.dialects.json_values import Json, is_word, strings_in, without

_IDENTIFIER = re.compile(r"[A-Za-z0-9_.-]{0,64}")
_DATE_SUFFIX = re.compile(r"_\d{8}$")  # as in `code_execution_20250825`
_PLAIN_KEY = re.compile(r"[a-z0-9_]{1,32}")

# The bounds on one setting.
_MAX_WORDS = 12
_MAX_WORD_CHARACTERS = 64
_MAX_KEYS = 12
_MAX_LIST_LENGTH = 4

# The top-level fields that are marked, that are the gateway's own, or that no template prints.
_NOT_SETTINGS = frozenset(
    """model messages input system instructions tools functions response_format
    tool_choice function_call stop stop_sequences stop_token_ids logit_bias metadata prediction include
    context_management compaction cache_control container
    previous_response_id conversation background_options user safety_identifier
    prompt_cache_key prompt_cache_options prompt_cache_retention moderation session_id provider extra_body google
    safety_settings safety_model image_config allowed_token_ids bad_words stop_regex samplers
    dry_sequence_breakers""".split()  # noqa: SIM905
)


def uncovered_tool_names(tools: Collection[Json]) -> str:
    """Check that each tool's name is too plain to spell out what follows it in another tenant's prompt."""
    if all(is_identifier(tool.get("name")) for tool in tools):
        return ""
    return forms.TOOL_NAME


def uncovered_tool_settings(*, built_in_tools: Sequence[Json], custom_tools: Sequence[Json]) -> str:
    """Check the settings of tools, for an upstream that documents no order.

    There a built-in tool may come first, and sorted keys put a tool's `allowed_callers` ahead of its description.
    """
    if not all(has_only_words(without(tool, "type", "name")) for tool in built_in_tools):
        return forms.BUILT_IN_TOOL
    if not all(has_only_words(tool.get("allowed_callers")) for tool in custom_tools):
        return forms.FREE_SETTING
    return ""


def uncovered_settings(request: Json) -> str:
    """Check a request's top-level settings, and its choice of tool."""
    if request.get("plugins"):  # OpenRouter's may put what they find ahead of the conversation.
        return forms.BUILT_IN_TOOL
    for field, value in request.items():
        if field not in _NOT_SETTINGS and not has_only_words(_without_schema(field, value)):
            return forms.FREE_SETTING
    for field in ("tool_choice", "function_call"):
        if field in request and not all(map(is_identifier, strings_in(request[field]))):
            return forms.FREE_SETTING
    return ""


def is_identifier(name: object) -> bool:
    """Return whether a name is absent or a plain identifier."""
    if name is None:
        return True
    return isinstance(name, str) and _IDENTIFIER.fullmatch(name) is not None


def has_only_words(value: Any) -> bool:
    """Return whether a value holds no more than a choice among a provider's own options."""
    if value is None or isinstance(value, (int, float)):
        return True
    strings = strings_in(value)
    if len(strings) > _MAX_WORDS or any(len(string) > _MAX_WORD_CHARACTERS for string in strings):
        return False
    return all(is_word(_DATE_SUFFIX.sub("", string)) for string in strings) and _is_small(value)


def _is_small(value: Any) -> bool:
    """Return whether a value has few and plain keys, and short lists. Keys and lists of numbers can carry text too."""
    if isinstance(value, dict):
        has_plain_keys = len(value) <= _MAX_KEYS and all(map(_PLAIN_KEY.fullmatch, value))
        return has_plain_keys and all(map(_is_small, value.values()))
    if isinstance(value, list):
        return len(value) <= _MAX_LIST_LENGTH and all(map(_is_small, value))
    return True


def _without_schema(field: str, value: Any) -> Any:
    """Return a setting without the parts of an output schema, which are marked."""
    if not isinstance(value, dict):
        return value
    if field == "output_format":
        return without(value, "name", "description", "schema")
    if field in ("text", "output_config"):
        return value | {"format": _without_schema("output_format", value.get("format"))}
    return value
