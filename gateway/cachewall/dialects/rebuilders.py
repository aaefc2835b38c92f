"""Declaring what a JSON message may hold, and rebuilding a message from only that.

A rebuilder is a function that takes a decoded value and returns a checked copy. The functions here combine small
rebuilders into large ones:

    MESSAGE = object_of({"role": one_of("user", "assistant"), "content": TEXT}, required=["role"])
    rebuilt = MESSAGE(decoded, visitor)

An object keeps the keys that it declares, in the order that they came, and the rest are dropped. What happens to text,
media, ids and mistakes is up to the `Visitor`, so one declaration serves a request and the reply that may quote it.
"""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import msgspec

from cachewall.dialects.json_values import Json, is_word, without
from cachewall.dialects.media import MediaKind
from cachewall.dialects.unknown_types import has_plain_type, rebuild_unknown, rebuild_unknown_field
from cachewall.dialects.visitors import DROP, Visitor
from cachewall_wire.large_json.decode import decode_json
from cachewall_wire.large_json.encode import encode_json
from cachewall_wire.long_job import checkpoint

Rebuilder = Callable[[Any, Visitor], Any]

_DATE_OR_END = re.compile(r"(_\d{4}_?\d\d_?\d\d)?$")  # as in `web_search_20250305`
_SCHEME = re.compile(r"\s{256}|\s*[^:]{1,32}:")  # Base64 has no colon, and starts with no long gap.
_MAX_TYPE_CHARACTERS = 128
_ANY_KEY = "*"
_FEW_TEXTS = 8
_SMALLEST_CARD_NUMBER = 10**12
_TYPE_NAMES = {
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "a boolean",
    list: "an array",
    dict: "an object",
}

# These two let `object_of` copy most fields without calling their rebuilders.
_UNCHANGED_TYPES: dict[Rebuilder, set[type]] = {}  # the types that each rebuilder returns as they are
_TEXT_REBUILDERS: set[Rebuilder] = set()  # those that return a string as it is, unless the visitor reads text

_OMITTED_IF_NULL: set[Rebuilder] = set()


def by_json_type(rebuilders: Mapping[type, Rebuilder]) -> Rebuilder:
    """Declare a value that may have any of these JSON types, each with its own rebuilder."""
    allowed_types = list(rebuilders)
    if int in rebuilders and float in rebuilders:
        allowed_types.remove(int)  # "A number" says both.
    expected = " or ".join(_TYPE_NAMES[json_type] for json_type in allowed_types)

    def rebuild(value: Any, visitor: Visitor) -> Any:
        rebuilder = rebuilders.get(type(value))
        if rebuilder is None:
            raise visitor.refusal(f"must be {expected}")
        return rebuilder(value, visitor)

    _UNCHANGED_TYPES[rebuild] = {json_type for json_type in rebuilders if rebuilders[json_type] is unchanged}
    for_strings = rebuilders.get(str)
    if for_strings in (_text, _string) or for_strings in _TEXT_REBUILDERS:
        _TEXT_REBUILDERS.add(rebuild)
    return rebuild


def array_of(item: Rebuilder, *, non_empty: bool = False) -> Rebuilder:
    """Declare an array whose elements are all rebuilt by `item`."""

    def rebuild(value: Any, visitor: Visitor) -> list[Any]:
        if type(value) is not list:
            raise visitor.refusal("must be an array")
        if non_empty and not value:
            raise visitor.refusal("must not be empty")
        rebuilt = []
        path = visitor.path
        path.append(0)
        for index, element in enumerate(value):
            checkpoint()
            path[-1] = index
            rebuilt.append(item(element, visitor))
        path.pop()
        return rebuilt

    return rebuild


def map_of(item: Rebuilder) -> Rebuilder:
    """Declare an object whose keys the tenant chooses, and whose values are all rebuilt by `item`."""

    def rebuild(value: Any, visitor: Visitor) -> Json:
        entries = OBJECT(value, visitor).items()
        return {visitor.string(key): item(element, visitor) for key, element in entries}

    return rebuild


def object_of(fields: Mapping[str, Rebuilder], required: Collection[str] = ()) -> Rebuilder:
    """Declare an object with these fields.

    Null is kept as it came, except where a value is required or where a reference to stored state would stand.
    """
    # The pairs of a key and a JSON type that can be copied as they are.
    copied_always: set[tuple[str, type]] = set()
    for key, rebuilder in fields.items():
        copied_always.update((key, json_type) for json_type in _UNCHANGED_TYPES.get(rebuilder, ()))
    copied_unless_read = copied_always | {(key, str) for key in fields if fields[key] in _TEXT_REBUILDERS}
    keeps_other_fields = _ANY_KEY in fields
    fields = without(dict(fields), _ANY_KEY)

    def rebuild(value: Any, visitor: Visitor) -> Json:
        if type(value) is not dict:
            raise visitor.refusal("must be an object")
        copied = copied_always if visitor.reads_text else copied_unless_read
        withheld = visitor.withheld
        path = visitor.path
        rebuilt: Json = {}
        for key, element in value.items():
            if (key, type(element)) in copied and key not in withheld:
                rebuilt[key] = element
            elif key in withheld or key not in fields:
                checkpoint()
                if element is None:
                    continue
                if keeps_other_fields and key not in withheld:
                    rebuilt |= rebuild_unknown_field(key, element, visitor)
                else:
                    visitor.note_dropped(key)
            elif element is None:
                if fields[key] not in (forbidden, STORED_ID) and fields[key] not in _OMITTED_IF_NULL:
                    rebuilt[key] = None
            else:
                path.append(key)
                rebuilt_element = fields[key](element, visitor)
                path.pop()
                if rebuilt_element is DROP:
                    visitor.note_dropped(key)
                else:
                    rebuilt[key] = rebuilt_element
        for key in required:
            if rebuilt.get(key) is None:
                path.append(key)
                visitor.missing_field()
                path.pop()
        return rebuilt

    return rebuild


def tagged_union(
    variants: Mapping[str, Mapping[str, Rebuilder]],
    default_type: str | None = None,
    *,
    is_open: bool = False,
    **common_fields: Rebuilder,
) -> Rebuilder:
    """Declare an object whose `type` says which fields it has.

    A key of `variants` lists one or more types, separated by spaces. A type that ends in `*` covers its dated forms.
    With `is_open`, a request may have other types too. Without it, it may have those that the operator allows.
    """
    rebuilders: dict[str, Rebuilder] = {}
    for type_names, fields in variants.items():
        for type_name in type_names.split():
            rebuilders[type_name] = object_of({"type": STRING, **common_fields, **fields})

    def rebuild(value: Any, visitor: Visitor) -> Any:
        type_name = OBJECT(value, visitor).get("type") or default_type
        if isinstance(type_name, str) and len(type_name) <= _MAX_TYPE_CHARACTERS:
            rebuilder = rebuilders.get(type_name) or rebuilders.get(_DATE_OR_END.sub("*", type_name, count=1))
            if rebuilder:
                return rebuilder(value, visitor)
        if has_plain_type(value) and (is_open or visitor.takes_unknown_type(value["type"])):
            return rebuild_unknown(value, visitor)
        return visitor.unknown_type(value, rebuilders)

    return rebuild


def tree_of(keys: str = "", text_keys: str = "", *, is_open: bool = False, **special_fields: Rebuilder) -> Rebuilder:
    """Declare objects and arrays, nested in any way, that use only these keys.

    Both lists are separated by spaces. A string under one of `keys` is a `STRING`, and under one of `text_keys` `TEXT`.
    With `is_open`, other keys pass as `OTHER_FIELDS` do.
    """
    if is_open:
        special_fields |= OTHER_FIELDS

    def tree_with(string_rebuilder: Rebuilder) -> Rebuilder:
        def rebuild(value: Any, visitor: Visitor) -> Any:
            if type(value) is dict:
                return rebuild_object(value, visitor)
            if type(value) is list:
                return rebuild_array(value, visitor)
            if type(value) is str:
                return string_rebuilder(value, visitor)
            return value

        rebuild_array = array_of(rebuild)
        return rebuild

    string_tree = tree_with(STRING)
    text_tree = tree_with(TEXT)
    rebuild_object = object_of(fields_of(string_tree, keys) | fields_of(text_tree, text_keys) | special_fields)
    return string_tree


def omitted_if_null(rebuilder: Rebuilder) -> Rebuilder:
    """Declare a field for which an SDK writes null by itself, and which a strict upstream may not know."""
    _OMITTED_IF_NULL.add(rebuilder)
    return rebuilder


def fields_of(rebuilder: Rebuilder, keys: str) -> dict[str, Rebuilder]:
    """Declare several fields that have the same rebuilder. The keys are separated by spaces."""
    return dict.fromkeys(keys.split(), rebuilder)


def one_of(*words: str) -> Rebuilder:
    """Declare a string from a fixed list, such as a role, which a chat template may print ahead of the marker."""

    def rebuild(value: Any, visitor: Visitor) -> str:
        if type(value) is not str:
            raise visitor.refusal("must be a string")
        if value in words:
            return value
        return visitor.unexpected_value(value, "must be one of " + ", ".join(words))

    return rebuild


def media_data(kind: MediaKind) -> Rebuilder:
    """Declare an image, a sound, a video or a file that is given in base64."""

    def rebuild(value: str, visitor: Visitor) -> str:
        if _SCHEME.match(value):  # Some upstreams would fetch it, even from the account's own storage.
            value = visitor.url(value)
        return visitor.media(kind, value)

    return by_json_type({str: rebuild})


def media_url(kind: MediaKind) -> Rebuilder:
    """Declare an image, a sound, a video or a file that is given by a URL, which may be a `data:` one."""
    return by_json_type({str: lambda value, visitor: visitor.media(kind, visitor.url(value))})


def maybe_signed(rebuilder: Rebuilder, *, text_key: str) -> Rebuilder:
    """Declare an object whose text must not change if it has a `signature`. Without one it is text like any other."""

    def rebuild(value: Any, visitor: Visitor) -> Any:
        rebuilt = rebuilder(value, visitor)
        if isinstance(rebuilt, dict) and not rebuilt.get("signature") and isinstance(rebuilt.get(text_key), str):
            rebuilt[text_key] = visitor.text(rebuilt[text_key])
        return rebuilt

    return rebuild


def unchanged(value: Any, visitor: Visitor) -> Any:
    """Pass a value on as it is."""
    return value


def forbidden(value: Any, visitor: Visitor) -> Any:
    """Refuse a field that names state inside an upstream, which no tenant can be shown to own."""
    raise visitor.refusal("names state inside the upstream, which no tenant may use", "forbidden")


def free_json(value: Any, visitor: Visitor) -> Any:
    """Rebuild the tenant's own JSON, such as a tool's schema. Any key is allowed, and keys and strings are all text."""
    if not visitor.reads_text:
        return value
    checkpoint()
    if type(value) is str:
        return visitor.text(value)
    if type(value) is list:
        if len(value) > _FEW_TEXTS and set(map(type, value)) == {str}:
            return visitor.texts(value)
        return [free_json(element, visitor) for element in value]
    if type(value) is dict:
        rebuilt: Json = {}
        for key, element in value.items():
            rebuilt_key = visitor.text(key)
            if rebuilt_key in rebuilt:  # Two keys were redacted to the same words.
                rebuilt_key = f"{rebuilt_key} {len(rebuilt)}"
            rebuilt[rebuilt_key] = free_json(element, visitor)
        return rebuilt
    if type(value) is int and value >= _SMALLEST_CARD_NUMBER:
        digits = str(value)
        redacted = visitor.text(digits)
        if redacted != digits:
            return redacted
    return value


def _json_in_string(value: str, visitor: Visitor) -> str:
    """Rebuild JSON that is given as a string. It is encoded again only if something in it has to change."""
    if not visitor.reads_text:
        return value
    try:
        decoded: Any = decode_json(value.encode())
        rebuilt = free_json(decoded, visitor)
    except (msgspec.DecodeError, RecursionError):
        return visitor.text(value)
    if rebuilt == decoded:
        return visitor.text(value)
    return encode_json(rebuilt).decode()


def _text(value: str, visitor: Visitor) -> str:
    return visitor.text(value)


def _string(value: str, visitor: Visitor) -> str:
    return visitor.string(value)


def _word(value: str, visitor: Visitor) -> str:
    if is_word(value):
        return value
    return visitor.unexpected_value(value, "must be one short word in lower case")


INTEGER = by_json_type({int: unchanged})
NUMBER = by_json_type({int: unchanged, float: unchanged})
BOOLEAN = by_json_type({bool: unchanged})
OBJECT = by_json_type({dict: unchanged})
SCALAR = by_json_type({str: _string, int: unchanged, float: unchanged, bool: unchanged})
FREE_OBJECT = by_json_type({dict: free_json})
TOOL_ARGUMENTS = by_json_type({str: _json_in_string, dict: free_json})

# Among an object's fields, this has those that are not declared passed on, as `unknown_types.py` says.
OTHER_FIELDS: dict[str, Rebuilder] = {_ANY_KEY: unchanged}

OPAQUE = by_json_type({str: unchanged})  # a signature or a credential, of which no byte may change
WORD = by_json_type({str: _word})  # a setting whose values differ by provider, and which a template may print

# The method of `Visitor` that each of these calls says what it is for.
STRING = by_json_type({str: _string})
TEXT = by_json_type({str: _text})
PROVIDER_TEXT = by_json_type({str: lambda value, visitor: visitor.provider_text(value)})
SIGNED_TEXT = by_json_type({str: lambda value, visitor: visitor.signed_text(value)})
ENCRYPTED = by_json_type({str: lambda value, visitor: visitor.encrypted(value)})
URL = by_json_type({str: lambda value, visitor: visitor.url(value)})
HINT = by_json_type({str: lambda value, visitor: visitor.hint(value)})
OWNED_ID = by_json_type({str: lambda value, visitor: visitor.owned_id(value)})
STORED_ID = by_json_type({str: lambda value, visitor: visitor.stored_id(value)})
ITEM_ID = by_json_type({str: lambda value, visitor: visitor.item_id(value)})
