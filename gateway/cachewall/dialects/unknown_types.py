"""Rebuilding an item, a block or an event of a type that the gateway does not know.

A provider's new type should not end a conversation, so it passes. Nothing is known of its fields, so each is judged by
its name and its value, and taken for the most dangerous thing that it could be.
"""

import re
from typing import Any

from cachewall.dialects.json_values import Json, UnknownObject
from cachewall.dialects.media import MediaKind
from cachewall.dialects.visitors import DROP, Visitor
from cachewall_wire.long_job import checkpoint

_TYPE_NAME = re.compile(r"[A-Za-z][\w.:/-]{0,127}", re.ASCII)
_MAX_NAME_CHARACTERS = 256  # A longer string is no id, and only so much of a key is judged.

# Keys and values that name a stored object, whatever the type that they are in.
_STORED_KEY = re.compile(
    r"(^|_)(file|container|vector_?store|response|conversation|skill|batch|memory_store)_?ids?$"
    r"|^(container|conversation|cached_?content)$",
    re.IGNORECASE,
)
_STORED_VALUE = re.compile(
    r"(file|resp|conv|vs|cntr|container|batch|msgbatch|asst|thread|skill|pmpt|upload|memstore)[-_](?=.*[0-9A-Z])[\w-]{6,}"
    r"|(cachedContents|files)/[a-z0-9-]+",
    re.ASCII,
)
_ID_KEY = re.compile(r"(^|_)(ids?|refs?)$|[a-z]Ids?$")
_CALL_ID_KEYS = ("call_id", "tool_use_id", "tool_call_id")  # They pair a result with its call, within one request.

_FETCHED_KEY = re.compile(r"(^|_)ur[il]s?$|[a-z]Ur[il]s?$|^(image|audio|video)s?$")
_URL_START = re.compile(r"[a-z][a-z0-9+.-]{1,15}://", re.IGNORECASE)
_MEDIA_STARTS: dict[str, MediaKind] = {
    "data:image/": "image",
    "data:audio/": "audio",
    "data:video/": "video",
    "data:application/pdf": "file",
}
_ENGINE_KEY = re.compile(r"^uuid$|_salt$|_embeds$")  # An engine keys a cache by these, or loads them as tensors.


def has_plain_type(value: Json) -> bool:
    """Return whether an object's `type` is a name that a provider might give, so that it can be passed on."""
    type_name = value.get("type")
    return isinstance(type_name, str) and bool(_TYPE_NAME.fullmatch(type_name)) and not _ENGINE_KEY.search(type_name)


def rebuild_unknown(value: Json, visitor: Visitor) -> UnknownObject:
    """Rebuild an object whose `type` is not known."""
    walker = _Walker(visitor, is_allowed=value["type"] in visitor.allowed_types)
    is_reference = value.keys() <= {"type", "id"}
    rebuilt = UnknownObject(walker.fields(value, has_own_id=not is_reference))
    if "id" in value and "id" not in rebuilt and is_reference:
        visitor.stored_id(str(value["id"]))  # Without its id nothing is left of it, so it is refused.
    rebuilt.text = " ".join(walker.readable)
    return rebuilt


def rebuild_unknown_field(key: str, value: Any, visitor: Visitor) -> Json:
    """Rebuild one field that its object does not declare. Returns an object with that field, or an empty one."""
    return _Walker(visitor, is_allowed=False).fields({key: value})


class _Walker:
    """Copies the fields of one unknown object. With `is_allowed`, the operator has vouched for its ids and URLs."""

    def __init__(self, visitor: Visitor, *, is_allowed: bool) -> None:
        visitor.has_unknown = True
        self._visitor = visitor
        self._is_allowed = is_allowed
        self.readable: list[str] = []  # every key and value that a model might be shown as text

    def fields(self, value: Json, *, has_own_id: bool = False) -> Json:
        """Copy an object. With `has_own_id`, its `id` names the object itself, and refers to nothing else."""
        visitor = self._visitor
        rebuilt: Json = {}
        for key, element in value.items():
            checkpoint()
            name = key[-_MAX_NAME_CHARACTERS:]
            rebuilt_element = DROP
            if not _ENGINE_KEY.search(name) and not visitor.hides_unknown_field(name, is_allowed=self._is_allowed):
                visitor.path.append(name)
                rebuilt_element = self._value("" if has_own_id and key == "id" else name, element)
                visitor.path.pop()
            if rebuilt_element is DROP:
                visitor.note_dropped(key)
            else:
                rebuilt[self._text(key)] = rebuilt_element
        return rebuilt

    def _value(self, key: str, value: Any) -> Any:
        checkpoint()
        if isinstance(value, dict):
            return self.fields(value)
        if isinstance(value, list):
            elements = [self._value(key, element) for element in value]
            return DROP if any(element is DROP for element in elements) else elements
        if isinstance(value, str):
            return self._string(key, value)
        if type(value) is not int:
            self.readable.append(str(value))
            return value
        digits = self._string(key, str(value))  # A number can be an id, or a card's.
        return value if digits == str(value) else digits

    def _string(self, key: str, value: str) -> Any:
        visitor = self._visitor
        if key == "encrypted_content":
            return visitor.encrypted(value)
        if not value or key in _CALL_ID_KEYS:
            return self._text(value)
        if _STORED_KEY.search(key):
            return visitor.stored_id(value)
        if not self._is_allowed and len(value) <= _MAX_NAME_CHARACTERS:
            if _STORED_VALUE.fullmatch(value):
                return visitor.stored_id(value)
            if _ID_KEY.search(key):
                return visitor.possible_id(value)

        for start, kind in _MEDIA_STARTS.items():
            if value.startswith(start):
                return visitor.media(kind, value)
        if not self._is_allowed and (_FETCHED_KEY.search(key) or _is_url(value)):
            visitor.url(value)
        return self._text(value)

    def _text(self, value: str) -> str:
        text = self._visitor.provider_text(value)
        self.readable.append(text)
        return text


def _is_url(value: str) -> bool:
    return _URL_START.match(value) is not None and " " not in value
