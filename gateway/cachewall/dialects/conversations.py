"""Finding the layout of a conversation, in any dialect. A turn is a message, or an item of the Responses API."""

from collections.abc import Collection, Iterable, Sequence

from msgspec import Struct

from cachewall.dialects import forms
from cachewall.dialects.json_values import Json
from cachewall.dialects.marker_coverage import has_only_words
from cachewall.providers.kinds import Rendering

SYSTEM_ROLES = ("system", "developer")

_TEXT_PARTS = frozenset(["text", "input_text"])
_TEXT_AND_IMAGE_PARTS = _TEXT_PARTS | {"image", "image_url", "input_image"}  # A probe sends no other media.
_MARKED_OR_UNPRINTED_KEYS = frozenset(["role", "content", "name", "type", "id"])  # of a message


class ConversationLayout(Struct, frozen=True):
    """How a conversation opens."""

    name: str  # one of the layouts in `forms`
    uncovered: str  # what in the turns may come ahead of the marker, if anything


def layout_of(
    turns: Sequence[Json],
    rendering: Rendering,
    *,
    has_separate_system: bool,
    has_media: bool,
    defines_tools: bool,
    continues_stored: bool = False,
) -> ConversationLayout:
    """Return the layout of a conversation, and what the marker cannot cover in it.

    With `has_separate_system`, a system text comes ahead of the turns. With `continues_stored`, stored turns do.
    """
    system_turns = [turn for turn in turns if turn.get("role") in SYSTEM_ROLES]
    other_turns = [turn for turn in turns if turn.get("role") not in SYSTEM_ROLES]
    if has_separate_system:
        starts_with_system = True
        has_one_system = not system_turns
    else:
        starts_with_system = _first_turn_is_system(turns, rendering)
        has_one_system = starts_with_system and len(system_turns) == 1

    uncovered = ""
    if not all(_is_plain_message(turn, _TEXT_PARTS) for turn in system_turns):
        uncovered = forms.SYSTEM_PARTS

    if rendering.drops_turns and len(other_turns) > 1:  # Any of them may come to be the first.
        has_late_system = any(turn.get("role") in SYSTEM_ROLES for turn in turns[len(system_turns) :])
        has_stray_calls = not defines_tools and any(map(is_call_or_result, other_turns))
        if has_late_system or has_stray_calls:
            uncovered = forms.LATER_TURN
        return ConversationLayout(forms.BEHIND_SYSTEM, uncovered)

    if continues_stored or not _opens_with_plain_user_turns(other_turns):
        if rendering.keeps_order:
            system_covers_turns = starts_with_system
        else:
            system_covers_turns = has_one_system and (continues_stored or _opens_with_speech(other_turns))
        if not system_covers_turns:
            uncovered = forms.OPENING_TURN
        return ConversationLayout(forms.BEHIND_SYSTEM, uncovered)

    if has_one_system:
        return ConversationLayout(forms.SYSTEM_FIRST, uncovered)
    if not system_turns:
        return ConversationLayout(forms.USER_FIRST, uncovered)
    if has_media and not starts_with_system and not rendering.keeps_order:
        uncovered = forms.UNLED_MEDIA  # In a probe of this layout, a system message does lead the image.
    return ConversationLayout(forms.MIXED_SYSTEM, uncovered)


def is_message(turn: Json) -> bool:
    """Return whether a turn is a message, and not another item of the Responses API."""
    return turn.get("type") in (None, "message")


def is_call_or_result(turn: Json) -> bool:
    """Return whether a turn calls a tool, or answers such a call."""
    if turn.get("role") in ("tool", "function"):
        return True
    if turn.get("tool_calls") or turn.get("function_call") or turn.get("call_id"):
        return True
    content = turn.get("content")
    if not isinstance(content, list) or not is_message(turn):
        return False
    return any(part.get("type") in ("tool_use", "tool_result") for part in content)


def opening_user_turns(turns: Iterable[Json]) -> list[Json]:
    """Return the user's first turn, and the user's turns that follow it before the assistant or a tool speaks."""
    user_turns: list[Json] = []
    for turn in turns:
        role = turn.get("role")
        if role == "user":
            user_turns.append(turn)
        elif user_turns and role not in SYSTEM_ROLES:
            break
    return user_turns


def _first_turn_is_system(turns: Sequence[Json], rendering: Rendering) -> bool:
    if not turns:
        return False
    if rendering.keeps_order:
        return turns[0].get("role") in SYSTEM_ROLES
    return turns[0].get("role") == "system"  # A template may not know the role `developer`.


def _opens_with_plain_user_turns(non_system_turns: Sequence[Json]) -> bool:
    """Return whether the user speaks first, if anyone does, and in nothing but text and images."""
    if not non_system_turns:
        return True
    if non_system_turns[0].get("role") != "user":
        return False
    return all(_is_plain_message(turn, _TEXT_AND_IMAGE_PARTS) for turn in opening_user_turns(non_system_turns))


def _opens_with_speech(non_system_turns: Sequence[Json]) -> bool:
    """Return whether only the assistant's words come before the user's.

    A template may fold the system text into the user's turn, and refuse or drop a probe's greeting but not a call.
    """
    for turn in non_system_turns:
        if turn.get("role") not in ("user", "assistant") or is_call_or_result(turn):
            return False
        if turn["role"] == "user":
            return _has_plain_fields(turn)
    return True


def _is_plain_message(turn: Json, allowed_part_types: Collection[str]) -> bool:
    if not _has_plain_fields(turn):
        return False
    content = turn.get("content")
    return not isinstance(content, list) or all(part.get("type") in allowed_part_types for part in content)


def _has_plain_fields(turn: Json) -> bool:
    """Return whether a turn is a message with no free text outside the fields that are marked."""
    if not is_message(turn):
        return False
    if turn.keys() <= _MARKED_OR_UNPRINTED_KEYS:  # as nearly always
        return True
    return all(has_only_words(value) for key, value in turn.items() if key not in _MARKED_OR_UNPRINTED_KEYS)
