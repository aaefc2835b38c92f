"""Declaring what a message may hold, and rebuilding one from only that.

A shape takes a decoded value and returns a new one. Objects keep the keys that they declare, in the order
that they came, and note the rest as dropped. What happens to text, media and ids is up to the `Walk`, so one
declaration serves a request and the reply that it may quote.
"""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import msgspec

from cachewall.dialects.media import MediaKind
from cachewall.dialects.walk import DROP, Walk

Json = dict[str, Any]
Shape = Callable[[Any, Walk], Any]

_WORD = re.compile(r"[a-z_]{0,20}")
_DATE = re.compile(r"(_\d{4}_?\d\d_?\d\d)?$")

_TYPE_NAMES = {
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "a boolean",
    list: "an array",
    dict: "an object",
}
_UNCHANGED: dict[Shape, set[type]] = {}  # the types that each shape returns as they are
_TEXTS: set[Shape] = set()  # those for which a string is text, and so unchanged unless the walk reads text


def data(value: Any, walk: Walk) -> Any:
    return value


def _text(value: str, walk: Walk) -> str:
    return walk.text(value)


def _string(value: str, walk: Walk) -> str:
    return walk.string(value)


def either(shapes: Mapping[type, Shape]) -> Shape:
    """A shape chosen by the value's JSON type."""
    expected = " or ".join(_TYPE_NAMES[kind] for kind in shapes if kind is not int or float not in shapes)

    def rebuild(value: Any, walk: Walk) -> Any:
        if (shape := shapes.get(type(value))) is None:
            raise walk.refuse(f"must be {expected}")
        return shape(value, walk)

    _UNCHANGED[rebuild] = {kind for kind, shape in shapes.items() if shape is data}
    if shapes.get(str) in (_text, _string) or shapes.get(str) in _TEXTS:
        _TEXTS.add(rebuild)
    return rebuild


STRING = either({str: _string})  # a name, an id or a setting
OPAQUE = either({str: data})  # a signature or a credential, of which no byte may change
INTEGER = either({int: data})
NUMBER = either({int: data, float: data})
BOOLEAN = either({bool: data})
OBJECT = either({dict: data})
SCALAR = either({str: _string, int: data, float: data, bool: data})

TEXT = either({str: _text})  # that a model reads or wrote
SIGNED = either({str: lambda value, walk: walk.signed(value)})  # text that must not change
ENCRYPTED = either({str: lambda value, walk: walk.encrypted(value)})  # that only its own account can read
URL = either({str: lambda value, walk: walk.url(value)})  # that the upstream would fetch
HINT = either({str: lambda value, walk: walk.hint(value)})  # by which an upstream routes, or knows a user
OWNED = either({str: lambda value, walk: walk.owned(value)})  # a stored response or item
STORED = either({str: lambda value, walk: walk.stored(value)})  # a file, a container or the like
LABEL = either({str: lambda value, walk: walk.label(value)})  # the id of an item that is given in full


def media_data(kind: MediaKind) -> Shape:
    """An image, a sound, a video or a file, in base64."""
    return either({str: lambda value, walk: walk.media(kind, value)})


def media_url(kind: MediaKind) -> Shape:
    """The same as a URL, which may be a `data:` one."""
    return either({str: lambda value, walk: walk.media(kind, walk.url(value))})


def one_of(*words: str) -> Shape:
    """A string from a fixed list, such as a role. A chat template may print it ahead of the marker."""

    def rebuild(value: str, walk: Walk) -> str:
        return value if value in words else walk.unexpected(value, "must be one of " + ", ".join(words))

    return either({str: rebuild})


def _word(value: str, walk: Walk) -> str:
    return value if is_word(value) else walk.unexpected(value, "must be one short word in lower case")


def is_word(text: str) -> bool:
    return _WORD.fullmatch(text) is not None


WORD = either({str: _word})  # a setting whose values differ by provider, and which a template may print


def document(value: Any, walk: Walk) -> Any:
    """The tenant's own JSON, such as a tool's schema. It has text, and no fields of ours."""
    if not walk.reads_text:
        return value
    if type(value) is str:
        return walk.text(value)
    if type(value) is list:
        return [document(element, walk) for element in value]
    if type(value) is dict:
        rebuilt: Json = {}
        for key, element in value.items():
            name = walk.text(key)
            rebuilt[f"{name} {len(rebuilt)}" if name in rebuilt else name] = document(element, walk)
        return rebuilt
    if type(value) is int and value >= 10**12 and (digits := walk.text(str(value))) != str(value):
        return digits  # a card number
    return value


DOCUMENT = either({dict: document})


def _arguments(value: str, walk: Walk) -> str:
    """JSON in a string. It is encoded again only if something in it has to change."""
    if not walk.reads_text:
        return value
    try:
        decoded = msgspec.json.decode(value)
        rebuilt = document(decoded, walk)
    except (msgspec.DecodeError, RecursionError):
        return walk.text(value)
    return walk.text(value) if rebuilt == decoded else msgspec.json.encode(rebuilt).decode()


ARGUMENTS = either({str: _arguments, dict: document})


def signed_by(signature: str, shape: Shape, *texts: str) -> Shape:
    """An object whose `texts` must not change if it has a signature. Without one they are text like any other."""

    def rebuild(value: Any, walk: Walk) -> Any:
        rebuilt = shape(value, walk)
        if isinstance(rebuilt, dict) and not rebuilt.get(signature):
            rebuilt |= {key: walk.text(rebuilt[key]) for key in texts if isinstance(rebuilt.get(key), str)}
        return rebuilt

    return rebuild


def forbidden(value: Any, walk: Walk) -> Any:
    """State inside an upstream that no tenant can be shown to own."""
    raise walk.refuse("names state inside the upstream, which no tenant may use", "forbidden")


def array(item: Shape, *, least: int = 0) -> Shape:
    def rebuild(value: Any, walk: Walk) -> list[Any]:
        if type(value) is not list:
            raise walk.refuse("must be an array")
        if len(value) < least:
            raise walk.refuse("must not be empty")
        rebuilt = []
        walk.path.append(0)
        for walk.path[-1], element in enumerate(value):
            rebuilt.append(item(element, walk))
        walk.path.pop()
        return rebuilt

    return rebuild


def values(item: Shape) -> Shape:
    """An object whose keys are the tenant's."""

    def rebuild(value: Any, walk: Walk) -> Json:
        return {walk.string(key): item(element, walk) for key, element in OBJECT(value, walk).items()}

    return rebuild


def fields(shapes: Mapping[str, Shape], required: Collection[str] = ()) -> Shape:
    """An object. Null is kept as it came, except where a value is required or a reference would stand."""
    unchanged = {(key, kind) for key, shape in shapes.items() for kind in _UNCHANGED.get(shape, ())}
    unread = unchanged | {(key, str) for key, shape in shapes.items() if shape in _TEXTS}

    def rebuild(value: Any, walk: Walk) -> Json:
        if type(value) is not dict:
            raise walk.refuse("must be an object")
        rebuilt: Json = {}
        withheld, path, kept = walk.withheld, walk.path, unchanged if walk.reads_text else unread
        for key, element in value.items():
            if (key, type(element)) in kept and key not in withheld:
                rebuilt[key] = element
                continue
            shape = None if key in withheld else shapes.get(key)
            if element is None:
                if shape is not None and shape is not forbidden and shape is not STORED:
                    rebuilt[key] = None
            elif shape is None:
                walk.drop(key)
            else:
                path.append(key)
                element = shape(element, walk)
                path.pop()
                if element is DROP:
                    walk.drop(key)
                else:
                    rebuilt[key] = element
        for key in required:
            if rebuilt.get(key) is None:
                path.append(key)
                walk.missing()
                path.pop()
        return rebuilt

    return rebuild


def tagged(variants: Mapping[str, Mapping[str, Shape]], default: str | None = None, **common: Shape) -> Shape:
    """An object whose `type` says what it holds. A name that ends in `*` also covers its dated forms."""
    shapes = {
        tag: fields({"type": STRING, **common, **variant}) for tags, variant in variants.items() for tag in tags.split()
    }

    def rebuild(value: Any, walk: Walk) -> Any:
        tag = OBJECT(value, walk).get("type") or default
        if isinstance(tag, str) and (shape := shapes.get(tag) or shapes.get(_DATE.sub("*", tag, count=1))):
            return shape(value, walk)
        return walk.unknown_type(value, shapes)

    return rebuild


def nested(plain: str = "", text: str = "", **special: Shape) -> Shape:
    """Objects and arrays, nested in any way, that use only these keys."""

    def tree(leaf: Shape) -> Shape:
        def rebuild(value: Any, walk: Walk) -> Any:
            if type(value) is dict:
                return objects(value, walk)
            if type(value) is list:
                return arrays(value, walk)
            return leaf(value, walk) if type(value) is str else value

        arrays = array(rebuild)
        return rebuild

    anything, texts = tree(STRING), tree(TEXT)
    objects = fields(dict.fromkeys(plain.split(), anything) | dict.fromkeys(text.split(), texts) | special)
    return anything


def text_of(content: Any) -> str:
    """The text of a valid message's content, whether it is a string or a list of parts."""
    if isinstance(content, list):
        return "".join(text for part in content if isinstance(part, dict) and isinstance(text := part.get("text"), str))
    return content if isinstance(content, str) else ""
