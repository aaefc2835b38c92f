"""Declaring what a provider puts beside a model's text: sources, the results of its tools, and filters' verdicts."""

from collections.abc import Collection
from typing import Any

from cachewall.dialects.json_values import Json
from cachewall.dialects.rebuilders import Rebuilder, free_json
from cachewall.dialects.visitors import Visitor
from cachewall_wire.long_job import checkpoint

SOURCE_KEYS = """type id index url uri title name text content snippet description source date last_updated
    published_date published_at author score favicon icon link media refer publish_date site_name domain start_index
    end_index"""

_STORED_KEYS = ("file_id", "container_id")


def provider_data(keys: str) -> Rebuilder:
    """Declare objects and arrays, nested in any way, whose strings a provider may have written.

    Only `keys` pass, which are separated by spaces. A URL in such data is only cited, and no upstream fetches it,
    unless it is an `image_url`'s.
    """
    known_keys = frozenset(keys.split())
    return lambda value, visitor: _rebuild(value, visitor, known_keys)


def _rebuild(value: Any, visitor: Visitor, known_keys: Collection[str]) -> Any:
    checkpoint()
    if type(value) is str:
        return visitor.provider_text(value)
    if type(value) is list:
        return [_rebuild(element, visitor, known_keys) for element in value]
    if type(value) is not dict:
        return free_json(value, visitor)

    rebuilt: Json = {}
    for key, element in value.items():
        if key not in known_keys:
            checkpoint()
            visitor.note_dropped(key)
            continue
        is_image = key == "image_url" or (key == "url" and visitor.path[-1:] == ["image_url"])
        visitor.path.append(key)
        if type(element) is str and key in _STORED_KEYS:
            rebuilt[key] = visitor.stored_id(element)
        elif type(element) is str and is_image:
            rebuilt[key] = visitor.media("image", visitor.url(element))
        else:
            rebuilt[key] = _rebuild(element, visitor, known_keys)
        visitor.path.pop()
    return rebuilt
