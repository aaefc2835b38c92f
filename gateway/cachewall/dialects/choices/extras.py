"""The fields that providers add beside a reply's choices, and beside a choice's text, and how a stream's add up."""

from typing import Any

from cachewall.dialects.choices.sources import SOURCE_KEYS, provider_data
from cachewall.dialects.choices.structs import Choice, UpstreamReply
from cachewall.dialects.json_values import Json
from cachewall.dialects.rebuilders import Rebuilder
from cachewall.dialects.unknown_types import rebuild_unknown_source
from cachewall.dialects.visitors import Visitor
from cachewall_wire.long_job import checkpoint

_FILTER_RESULTS = provider_data(
    """prompt_index content_filter_results content_filter_result hate self_harm sexual violence profanity jailbreak
    indirect_attack protected_material_text protected_material_code custom_blocklists ungrounded_material
    personally_identifiable_information sub_categories sub_category task_adherence filtered detected redacted severity
    details id citation URL license completion_start_offset completion_end_offset error code message"""
)
_SEVERITIES = ("safe", "low", "medium", "high")
_SOURCES = provider_data(
    SOURCE_KEYS + " image_url origin_url thumbnail_url thumbnail_width thumbnail_height width height"
)
_STOP = provider_data("")

_REPLY_FIELDS: dict[str, Rebuilder] = {
    "citations": _SOURCES,
    "search_results": _SOURCES,
    "web_search": _SOURCES,
    "images": _SOURCES,
    "videos": _SOURCES,
    "related_questions": _SOURCES,
    "prompt_filter_results": _FILTER_RESULTS,
    "moderation": rebuild_unknown_source,  # Its keys are categories, which change with the model.
}
_CHOICE_FIELDS: dict[str, Rebuilder] = {
    "stop_reason": _STOP,
    "matched_stop": _STOP,
    "native_finish_reason": _STOP,
    "seed": _STOP,
    "content_filter_results": _FILTER_RESULTS,
    "content_filter_result": _FILTER_RESULTS,
    "content_filter_offsets": provider_data("check_offset start_offset end_offset"),
}
_FINISH_FIELDS = ("finish_reason", "stop_reason", "matched_stop", "native_finish_reason")


def reply_extras(reply: UpstreamReply[Any], visitor: Visitor) -> Json:
    """Return the rebuilt fields that a reply or a chunk has beside its choices."""
    extras = {}
    for name, rebuild in _REPLY_FIELDS.items():
        value = getattr(reply, name)
        if value is not None:
            extras[name] = rebuild(value, visitor)
    return extras


def rebuild_choice_extras(choice: Choice, visitor: Visitor) -> bool:
    """Rebuild, in place, the fields that a choice has beside its text. Returns whether any of them says something."""
    has_news = False
    for name, rebuild in _CHOICE_FIELDS.items():
        value = getattr(choice, name)
        if value is not None:
            rebuilt = rebuild(value, visitor)
            setattr(choice, name, rebuilt)
            if rebuilt:
                has_news = True
    return has_news


def move_finish(source: Choice, target: Choice) -> None:
    """Move the reasons why a choice ended from one chunk to a later one."""
    for name in _FINISH_FIELDS:
        setattr(target, name, getattr(source, name))
        setattr(source, name, None)


def add_reply_extras(extras: Json, later: Json) -> None:
    """Add a chunk's fields to those of the chunks before it."""
    for name, value in later.items():
        earlier = extras.get(name)
        if isinstance(earlier, list) and isinstance(value, list):
            extend_or_replace(earlier, value)
        elif isinstance(earlier, dict) and isinstance(value, dict):
            earlier.update((key, element) for key, element in value.items() if element is not None)
        elif isinstance(value, list | dict):
            extras[name] = value.copy()
        else:
            extras[name] = value


def extend_or_replace(entries: list[Any], later: list[Any]) -> None:
    """Add a chunk's entries to a list. Some providers send only the new ones, and some all of them each time."""
    repeated = 0
    if len(later) >= len(entries):
        for earlier_entry, later_entry in zip(entries, later, strict=False):
            checkpoint()
            if earlier_entry != later_entry:
                repeated = 0
                break
            repeated += 1
    entries += later[repeated:]


def join_choice_extras(chunks: list[Any], whole: Choice) -> None:
    """Give a whole choice the fields that its chunks had beside their text."""
    for chunk in chunks:
        checkpoint()
        if chunk.has_extras():
            for name in _CHOICE_FIELDS.keys() - {"content_filter_offsets"}:  # Only a stream has those.
                setattr(whole, name, _graver(getattr(whole, name), getattr(chunk, name)))


def _graver(earlier: Any, later: Any) -> Any:
    """Return the later value, unless the earlier is a filter's graver verdict on another part of the text."""
    if isinstance(earlier, dict) and isinstance(later, dict):
        return earlier | {key: _graver(earlier.get(key), value) for key, value in later.items()}
    if earlier in _SEVERITIES and later in _SEVERITIES:
        return max(earlier, later, key=_SEVERITIES.index)
    if earlier is True or later is None or (earlier and later == []):
        return earlier
    return later
