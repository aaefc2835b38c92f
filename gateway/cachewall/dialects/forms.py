"""The form of a request: what a probe must have tried before a proof covers it."""

import re
from collections.abc import Collection, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from cachewall.dialects.shapes import Json, is_word

SYSTEM_ROLES = ("system", "developer")

# A shape is a part that an upstream may handle in code of its own. Every request has the first.
SHAPES = ("plain", "tools", "schema", "media")

# A layout is the way in which a conversation opens.
USER_FIRST = "user first"  # There is no system text.
SYSTEM_FIRST = "system first"  # There is one, and then the user speaks.
MIXED_SYSTEM = "mixed system"  # There are several, or one that comes late.
BEHIND_SYSTEM = "behind system"  # There is one, and then a turn that no marker of its own can cover.
LAYOUTS_WITH_SYSTEM = (SYSTEM_FIRST, MIXED_SYSTEM, BEHIND_SYSTEM)

# Those of a raw prompt.
TEXT, TOKEN_IDS, BATCH = "text", "token ids", "batch"

# What a chat template may print ahead of the marker. Each is followed by "may come ahead of the marker".
OPENING_TURN = "an opening turn that is not the user's plain text"
LATER_TURN = "a later turn, once the upstream has dropped the oldest,"
UNLED_MEDIA = "an image or a file that no `system` message leads"
SYSTEM_PARTS = "a part of a system message that is not text"
TOOL_NAME = "a tool's name that is not a plain identifier"
BUILT_IN_TOOL = "a built-in or deferred tool"
UNLED_TOOLS = "a tool in a conversation that does not open with its `system` message"
LATE_TOOL = "a tool that is defined within the conversation"
FREE_SETTING = "a setting with free text"

_IDENTIFIER = re.compile(r"[A-Za-z0-9_.-]{0,64}")
_DATE = re.compile(r"_\d{8}$")  # as in `code_execution_20250825`
_KEY = re.compile(r"[a-z0-9_]{1,32}")
_MOST_WORDS = 12  # in one setting
_TEXT_PARTS = frozenset(["text", "input_text"])
_IMAGE_PARTS = frozenset(["image", "image_url", "input_image"])  # the only media that a probe sends
_MARKED_OR_UNPRINTED = frozenset(["role", "content", "name", "type", "id"])  # of a message
# The top-level fields that are marked, that are the gateway's own, or that no template prints.
_NOT_SETTINGS = frozenset(
    """model messages input system instructions tools functions response_format
    tool_choice function_call stop stop_sequences stop_token_ids logit_bias metadata prediction include
    context_management compaction cache_control container
    previous_response_id conversation background_options user safety_identifier
    prompt_cache_key""".split()  # noqa: SIM905
)


class Rendering(NamedTuple):
    """What is known of how an upstream turns a request into a prompt."""

    keeps_order: bool = False  # It documents that the tools keep their order, and the turns follow the system text.
    caches_at_breakpoints: bool = False  # No cache entry ends but where the request asks for one.
    drops_turns: bool = False  # It shortens a conversation, and keeps only the system messages for sure.
    takes_system: bool = False  # It takes a system message even if the model's template has none.


class Form(NamedTuple):
    shapes: tuple[str, ...]  # in the order of `SHAPES`
    layout: str
    uncovered: str = ""  # what of the tenant's may come ahead of the marker, if anything


def shapes_of(*, tools: object, schema: object, media: object) -> tuple[str, ...]:
    present = (True, tools, schema, media)
    return tuple(shape for shape, has_it in zip(SHAPES, present, strict=True) if has_it)


def layout_of(
    turns: Sequence[Json],
    rendering: Rendering,
    *,
    system_leads: bool,
    has_media: bool,
    defines_tools: bool,
    continues: bool = False,
) -> tuple[str, str]:
    """The layout of a conversation, and what the marker cannot cover in it.

    With `system_leads`, there is a system text apart from the turns. With `continues`, stored turns come first.
    """
    systems = [turn for turn in turns if turn.get("role") in SYSTEM_ROLES]
    others = [turn for turn in turns if turn.get("role") not in SYSTEM_ROLES]
    # A template may not know the role `developer`.
    known_roles = SYSTEM_ROLES if rendering.keeps_order else ("system",)
    starts_with_system = system_leads or (bool(turns) and turns[0].get("role") in known_roles)
    has_one_system = starts_with_system and system_leads + len(systems) == 1
    uncovered = "" if all(_is_plain(system, _TEXT_PARTS) for system in systems) else SYSTEM_PARTS

    if rendering.drops_turns and len(others) > 1:  # Any of them may come to be the first.
        has_late_system = any(turn.get("role") in SYSTEM_ROLES for turn in turns[len(systems) :])
        has_stray_calls = any(map(is_call_or_result, others)) and not defines_tools
        return BEHIND_SYSTEM, LATER_TURN if has_late_system or has_stray_calls else uncovered
    if continues or not _opens_plainly(turns):
        if rendering.keeps_order:
            is_covered = starts_with_system
        else:
            is_covered = has_one_system and (continues or _opens_with_speech(others))
        return BEHIND_SYSTEM, uncovered if is_covered else OPENING_TURN
    if has_one_system:
        return SYSTEM_FIRST, uncovered
    if not systems:
        return USER_FIRST, uncovered
    if has_media and not starts_with_system and not rendering.keeps_order:
        return MIXED_SYSTEM, UNLED_MEDIA  # In a probe of this layout, a system message does lead the image.
    return MIXED_SYSTEM, uncovered


def is_call_or_result(turn: Json) -> bool:
    """Whether a turn of any dialect calls a tool, or answers such a call."""
    if turn.get("role") in ("tool", "function") or any(map(turn.get, ["tool_calls", "function_call", "call_id"])):
        return True
    content = turn.get("content")
    return isinstance(content, list) and any(part.get("type") in ("tool_use", "tool_result") for part in content)


def opening_user_turns(turns: Sequence[Json]) -> list[Json]:
    """The user's first turn, and those that follow it before anyone else speaks."""
    found: list[Json] = []
    for turn in turns:
        role = turn.get("role")
        if role == "user":
            found.append(turn)
        elif found and role not in SYSTEM_ROLES:
            break
    return found


def uncovered_names(names: Collection[object]) -> str:
    """A name cannot carry the marker, so it must be too plain to spell out what follows it in another's prompt."""
    return "" if all(is_identifier(name) for name in names) else TOOL_NAME


def uncovered_tool_settings(built_in: Sequence[Json], own: Sequence[Json]) -> str:
    """Where no order is documented, a built-in tool may come first, and sorted keys put a tool's callers first."""
    if not all(_has_only_words(_without(tool, "type", "name")) for tool in built_in):
        return BUILT_IN_TOOL
    return "" if all(_has_only_words(tool.get("allowed_callers")) for tool in own) else FREE_SETTING


def uncovered_settings(request: Json) -> str:
    settings = [_without_schema(key, value) for key, value in request.items() if key not in _NOT_SETTINGS]
    choices = [request.get("tool_choice"), request.get("function_call")]
    if all(map(_has_only_words, settings)) and all(map(is_identifier, strings_in(choices))):
        return ""
    return FREE_SETTING


def is_identifier(name: object) -> bool:
    return name is None or (isinstance(name, str) and _IDENTIFIER.fullmatch(name) is not None)


def strings_in(value: Any) -> list[str]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [text for element in value for text in strings_in(element)]
    return [value] if isinstance(value, str) else []


def _opens_plainly(turns: Sequence[Json]) -> bool:
    first = next((turn for turn in turns if turn.get("role") not in SYSTEM_ROLES), None)
    if first is None:
        return True
    if first.get("role") != "user":
        return False
    return all(_is_plain(turn, _TEXT_PARTS | _IMAGE_PARTS) for turn in opening_user_turns(turns))


def _opens_with_speech(turns: Sequence[Json]) -> bool:
    """Whether only the assistant's words come before the user's.

    A template may fold the system text into the user's turn, and refuse or drop a probe's greeting but not a call.
    """
    greetings = list(takewhile(lambda turn: turn.get("role") != "user", turns))
    opening = turns[: len(greetings) + 1]
    if any(turn.get("role") not in ("user", "assistant") or is_call_or_result(turn) for turn in opening):
        return False
    return all(_has_plain_fields(turn) for turn in opening if turn["role"] == "user")


def _is_plain(message: Json, part_types: Collection[str]) -> bool:
    content = message.get("content")
    if isinstance(content, list) and not all(part.get("type") in part_types for part in content):
        return False
    return _has_plain_fields(message)


def _has_plain_fields(message: Json) -> bool:
    if message.get("type") not in (None, "message"):
        return False
    return all(_has_only_words(value) for key, value in message.items() if key not in _MARKED_OR_UNPRINTED)


def _without(value: Json, *keys: str) -> Json:
    return {key: element for key, element in value.items() if key not in keys}


def _without_schema(field: str, value: Any) -> Any:
    """A setting, less the parts of an output schema, which are marked."""
    if field == "output_format" and isinstance(value, dict):
        return _without(value, "name", "description", "schema")
    if field in ("text", "output_config") and isinstance(value, dict):
        return value | {"format": _without_schema("output_format", value.get("format"))}
    return value


def _has_only_words(value: Any) -> bool:
    """Whether a value holds no more than a choice among a provider's own options."""
    words = strings_in(value)
    return len(words) <= _MOST_WORDS and all(is_word(_DATE.sub("", word)) for word in words) and _is_small(value)


def _is_small(value: Any) -> bool:
    """In a document the keys are the tenant's text too, and so is a long list of numbers."""
    if isinstance(value, dict):
        return len(value) <= _MOST_WORDS and all(map(_KEY.fullmatch, value)) and all(map(_is_small, value.values()))
    if isinstance(value, list):
        return len(value) <= 4 and all(map(_is_small, value))
    return True
