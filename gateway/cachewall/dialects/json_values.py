"""Small helpers for reading decoded JSON."""

import re
from typing import Any

Json = dict[str, Any]  # a decoded JSON object

_WORD = re.compile(r"[a-z_]{0,20}")


class UnknownObject(dict[str, Any]):
    """A rebuilt item or block of a type that the gateway does not know. Its fields may hold anything."""

    text = ""  # all of it that a model might read, for counting its tokens


def is_word(text: str) -> bool:
    """Return whether `text` is one short word in lower case, as a provider's own options are."""
    return _WORD.fullmatch(text) is not None


def strings_in(value: Any) -> list[str]:
    """Return every string in a value, at any depth. Keys are not included."""
    if isinstance(value, str):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    strings = []
    if isinstance(value, list):
        for element in value:
            strings += strings_in(element)
    return strings


def text_of(content: Any) -> str:
    """Return the text of a valid message's content, which is a string or a list of parts."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        return ""
    texts = [part.get("text") for part in content if isinstance(part, dict)]
    return "".join(text for text in texts if isinstance(text, str))


def object_at(parent: Json, key: str) -> Json:
    """Return the object under `key`, or an empty one if the key is absent or holds anything else."""
    value = parent.get(key)
    if isinstance(value, dict):
        return value
    return {}


def list_at(parent: Json, key: str) -> list[Any]:
    """Return the list under `key`, or an empty one if the key is absent or holds anything else."""
    value = parent.get(key)
    if isinstance(value, list):
        return value
    return []


def without(value: Json, *keys: str) -> Json:
    """Return a copy of an object that lacks `keys`."""
    return {key: element for key, element in value.items() if key not in keys}
