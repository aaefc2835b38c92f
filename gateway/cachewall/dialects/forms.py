"""The form of a request: what a probe must have tried before a proof covers it."""

import re
from collections.abc import Collection, Sequence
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
SYSTEM_PARTS = "a part of a system message that is not text"
TOOL_NAME = "a tool's name that is not a plain identifier"
BUILT_IN_TOOL = "a built-in or deferred tool"
LATE_TOOL = "a tool that is defined within the conversation"
FREE_SETTING = "a setting with free text"

_IDENTIFIER = re.compile(r"[A-Za-z0-9_.-]{0,64}")
_TEXT_PARTS = frozenset(["text", "input_text"])
_MEDIA_PARTS = frozenset(
    ["image", "image_url", "input_image", "audio_url", "input_audio", "video_url", "file", "input_file"]
)
_MARKED_OR_UNPRINTED = frozenset(["role", "content", "name", "type", "id"])  # of a message
# The top-level fields that are marked, that are the gateway's own, or that no template prints.
_NOT_SETTINGS = frozenset(
    """model messages input system instructions tools functions response_format output_format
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


class Form(NamedTuple):
    shapes: tuple[str, ...]  # in the order of `SHAPES`
    layout: str
    uncovered: str = ""  # what of the tenant's may come ahead of the marker, if anything


def shapes_of(*, tools: object, schema: object, media: object) -> tuple[str, ...]:
    present = (True, tools, schema, media)
    return tuple(shape for shape, has_it in zip(SHAPES, present, strict=True) if has_it)


def layout_of(
    turns: Sequence[Json], rendering: Rendering, *, system_leads: bool, continues: bool = False
) -> tuple[str, str]:
    """The layout of a conversation, and what the marker cannot cover in it.

    With `system_leads`, there is a system text apart from the turns. With `continues`, stored turns come first.
    """
    systems = [turn for turn in turns if turn.get("role") in SYSTEM_ROLES]
    starts_with_system = system_leads or (bool(systems) and systems[0] is turns[0])
    has_one_system = system_leads + len(systems) == 1 and starts_with_system
    if systems and systems[0]["role"] != "system" and not rendering.keeps_order:
        has_one_system = False  # A template may not know the role `developer`.
    uncovered = "" if all(_is_plain(system, _TEXT_PARTS) for system in systems) else SYSTEM_PARTS

    if continues or not _opens_plainly(turns):
        is_covered = has_one_system or (starts_with_system and rendering.keeps_order)
        return BEHIND_SYSTEM, uncovered if is_covered else OPENING_TURN
    if has_one_system:
        return SYSTEM_FIRST, uncovered
    return MIXED_SYSTEM if systems or system_leads else USER_FIRST, uncovered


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


def uncovered_settings(request: Json) -> str:
    settings = [value for key, value in request.items() if key not in _NOT_SETTINGS]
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
    return all(_is_plain(turn, _TEXT_PARTS | _MEDIA_PARTS) for turn in opening_user_turns(turns))


def _is_plain(message: Json, part_types: Collection[str]) -> bool:
    content = message.get("content")
    if isinstance(content, list) and not all(part.get("type") in part_types for part in content):
        return False
    if message.get("type") not in (None, "message"):
        return False
    return all(_has_only_words(value) for key, value in message.items() if key not in _MARKED_OR_UNPRINTED)


def _has_only_words(value: Any) -> bool:
    """Whether a value holds no more than a choice among a provider's own options."""
    if isinstance(value, str):
        return is_word(value)
    if isinstance(value, dict):
        return "schema" in value or all(map(_has_only_words, value.values()))  # An output schema is marked.
    if isinstance(value, list):
        return len(value) <= 4 and all(map(_has_only_words, value))
    return True
