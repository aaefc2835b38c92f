"""Rebuilding an item, a block or an event of a type that the gateway does not know.

A provider's new type should not end a conversation, so it passes. Nothing is known of its fields, so each is judged by
its name and its value, and taken for the most dangerous thing that it could be.
"""

import re
from typing import Any

from cachewall.dialects.json_values import Json, UnknownObject
from cachewall.dialects.media import MediaKind, is_base64, url_has_scheme
from cachewall.dialects.visitors import DROP, Visitor
from cachewall.walls.field_names import snake_case
from cachewall_wire.long_job import checkpoint

_TYPE_NAME = re.compile(r"[A-Za-z][\w.:/-]{0,127}", re.ASCII)
_MAX_NAME_CHARACTERS = 256  # A longer string is no id, and only so much of a key is judged.

# Keys, in snake case, and values that name a stored object, whatever the type that they are in.
_STORED_KEY = re.compile(
    r"(^|_)(file|container|vector_?store|response|conversation|skill|batch|memory_store)_?ids?$"
    r"|^(container|conversation|cached_?content)$"
)
_STORED_VALUE = re.compile(
    r"(file|resp|conv|vs|cntr|container|batch|msgbatch|asst|thread|skill|pmpt|upload|memstore)[-_](?=.*[0-9A-Z])[\w-]{6,}"
    r"|(cachedContents|files)/[a-z0-9-]+",
    re.ASCII,
)
_ID_KEY = re.compile(r"(^|_)(ids?|refs?)$")
_CALL_ID_KEYS = ("call_id", "tool_use_id", "tool_call_id")  # They pair a result with its call, within one request.

_FETCHED_KEY = re.compile(r"(^|_)(ur[il]s?|src|href)$|^(image|audio|video)(s|_paths?|_files?)?$")
_FETCHED_KEY_OF_MEDIA = re.compile(r"paths?|files?|source")  # in an object that is named as an image or the like
_BASE64_KEY_OF_MEDIA = re.compile(r"(^|_)(data|bytes|base64|b64|b64_json)$")
_LEAST_BASE64_CHARACTERS = 64  # Anything shorter may as well be text.
_URL_START = re.compile(r"[a-z][a-z0-9+.-]{1,15}://|file:/", re.IGNORECASE)
_DATA_URL_START = re.compile(r"data:([^,]{0,256};base64),", re.IGNORECASE)
_MEDIA_KINDS: tuple[MediaKind, ...] = ("image", "audio", "video")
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


def rebuild_unknown_source(value: Any, visitor: Visitor) -> Any:
    """Rebuild a source or a verdict of a shape that is not known. Its URLs and its ids are only cited."""
    walker = _Walker(visitor, is_allowed=False, only_cites=True)
    rebuilt = walker.value("", value, None)
    if isinstance(rebuilt, dict):
        rebuilt = UnknownObject(rebuilt)
        rebuilt.text = " ".join(walker.readable)
    return rebuilt


class _Walker:
    """Copies the fields of one unknown object. With `is_allowed`, the operator has vouched for its ids and URLs.

    The `kind` that its methods take is that of the media which the enclosing keys and types speak of, if they do.
    """

    def __init__(self, visitor: Visitor, *, is_allowed: bool, only_cites: bool = False) -> None:
        visitor.has_unknown = True
        self._visitor = visitor
        self._is_allowed = is_allowed
        self._only_cites = only_cites
        self.readable: list[str] = []  # every key and value that a model might be shown as text

    def fields(self, value: Json, kind: MediaKind | None = None, *, has_own_id: bool = False) -> Json:
        """Copy an object. With `has_own_id`, its `id` names the object itself, and refers to nothing else."""
        visitor = self._visitor
        if has_plain_type(value):
            kind = _kind_in(value["type"]) or kind
        rebuilt: Json = {}
        for key, element in value.items():
            checkpoint()
            key_end = key[-_MAX_NAME_CHARACTERS:]
            name = snake_case(key_end)
            rebuilt_element = DROP
            if not _ENGINE_KEY.search(name) and not visitor.hides_unknown_field(name, is_allowed=self._is_allowed):
                element_kind = _kind_in(name) or kind
                if has_own_id and key == "id":
                    name = ""  # so that it is judged by its value alone
                visitor.path.append(key_end)
                rebuilt_element = self.value(name, element, element_kind)
                visitor.path.pop()
            if rebuilt_element is DROP:
                visitor.note_dropped(key)
            else:
                rebuilt[self._text(key)] = rebuilt_element
        return rebuilt

    def value(self, name: str, value: Any, kind: MediaKind | None) -> Any:
        """Copy the value of a field whose key, in snake case, is `name`."""
        checkpoint()
        if isinstance(value, dict):
            return self.fields(value, kind)
        if isinstance(value, list):
            elements = [self.value(name, element, kind) for element in value]
            return DROP if any(element is DROP for element in elements) else elements
        if isinstance(value, str):
            return self._string(name, value, kind)
        if type(value) is not int:
            self.readable.append(str(value))
            return value
        digits = self._id_or_none(name, str(value)) or self._text(str(value))  # It can be an id, or a card's number.
        return value if digits == str(value) else digits

    def _string(self, name: str, value: str, kind: MediaKind | None) -> Any:
        visitor = self._visitor
        if name == "encrypted_content":
            return visitor.encrypted(value)
        if not value:
            return value
        if (rebuilt_id := self._id_or_none(name, value)) is not None:
            return rebuilt_id

        data_url = _DATA_URL_START.match(value)
        if data_url and is_base64(value, data_url.end()):
            return visitor.media(_kind_in(data_url[1]) or kind or "file", value)
        if kind and _BASE64_KEY_OF_MEDIA.search(name) and len(value) >= _LEAST_BASE64_CHARACTERS and is_base64(value):
            return visitor.media(kind, value)
        if self._may_be_fetched(name, value, kind):
            if not self._is_allowed:
                visitor.url(value)
            if kind and url_has_scheme(value, "data:", "http://", "https://"):
                visitor.media(kind, value)  # It may be shown as text all the same.
        return self._text(value)

    def _id_or_none(self, name: str, value: str) -> Any:
        """Return what stands in the place of an id, or None if the value is not taken for one."""
        if name == "type" or name in _CALL_ID_KEYS:
            return None
        if _STORED_KEY.search(name):
            return self._visitor.stored_id(value)
        if self._is_allowed or self._only_cites or len(value) > _MAX_NAME_CHARACTERS:
            return None
        if _STORED_VALUE.fullmatch(value):
            return self._visitor.stored_id(value)
        if _ID_KEY.search(name):
            return self._visitor.possible_id(value)
        return None

    def _may_be_fetched(self, name: str, value: str, kind: MediaKind | None) -> bool:
        if self._only_cites:
            return self._visitor.path[-1:] == ["image_url"] or self._visitor.path[-2:] == ["image_url", "url"]
        if kind and _FETCHED_KEY_OF_MEDIA.fullmatch(name):
            return True
        return _FETCHED_KEY.search(name) is not None or _is_url(value)

    def _text(self, value: str) -> str:
        text = self._visitor.provider_text(value)
        self.readable.append(text)
        return text


def _kind_in(name: str) -> MediaKind | None:
    """Return the kind of media that a key, a type or a media type speaks of."""
    name = name.lower()
    for kind in _MEDIA_KINDS:
        if kind in name:
            return kind
    return None


def _is_url(value: str) -> bool:
    """Return whether a value is a URL and nothing more. Parsers of URLs skip the blanks around one."""
    start = value[:_MAX_NAME_CHARACTERS].strip()
    return _URL_START.match(start) is not None and " " not in start
