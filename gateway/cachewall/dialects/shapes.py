"""Declaring what a request may hold, and rebuilding one from only that.

A shape takes a decoded value and returns a new one. Objects keep the keys that they declare, in the order
that they came, and note the rest as dropped.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from cachewall_wire.errors import ApiError

Json = dict[str, Any]

_MAX_DROPPED = 64
_TYPE_NAMES = {
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "a boolean",
    list: "an array",
    dict: "an object",
}


@dataclass(slots=True)
class Walk:
    """What the route permits, and what was found on the way."""

    remote_media: bool = False
    media: int = 0
    media_bytes: int = 0
    dropped: dict[str, None] = field(default_factory=dict)  # an ordered set of dotted names
    path: list[str | int] = field(default_factory=list)

    def drop(self, key: str) -> None:
        if len(self.dropped) < _MAX_DROPPED:
            self.dropped[".".join([*(part for part in self.path if isinstance(part, str)), key[:64]])] = None

    def refuse(self, reason: str, code: str = "invalid_request") -> ApiError:
        where = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in self.path)[1:]
        return ApiError(code, f"`{where}` {reason}.", param=where)


Shape = Callable[[Any, Walk], Any]


def data(value: Any, walk: Walk) -> Any:
    """The tenant's own data, such as a tool's schema. It has no fields of ours."""
    return value


def either(shapes: Mapping[type, Shape]) -> Shape:
    """A shape chosen by the value's JSON type."""
    expected = " or ".join(_TYPE_NAMES[kind] for kind in shapes if kind is not int or float not in shapes)

    def rebuild(value: Any, walk: Walk) -> Any:
        if (shape := shapes.get(type(value))) is None:
            raise walk.refuse(f"must be {expected}")
        return shape(value, walk)

    return rebuild


STRING = either({str: data})
INTEGER = either({int: data})
NUMBER = either({int: data, float: data})
BOOLEAN = either({bool: data})
OBJECT = either({dict: data})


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
        return {key: item(element, walk) for key, element in OBJECT(value, walk).items()}

    return rebuild


def fields(shapes: Mapping[str, Shape], required: Collection[str] = ()) -> Shape:
    """An object. Null is kept as it came, except where a value is required."""

    def rebuild(value: Any, walk: Walk) -> Json:
        if type(value) is not dict:
            raise walk.refuse("must be an object")
        rebuilt: Json = {}
        for key, element in value.items():
            shape = shapes.get(key)
            if element is None:
                if shape is not None and shape is not reference:
                    rebuilt[key] = None
            elif shape is None:
                walk.drop(key)
            else:
                walk.path.append(key)
                rebuilt[key] = shape(element, walk)
                walk.path.pop()
        for key in required:
            if rebuilt.get(key) is None:
                walk.path.append(key)
                raise walk.refuse("is required")
        return rebuilt

    return rebuild


def tagged(variants: Mapping[str, Mapping[str, Shape]], default: str | None = None) -> Shape:
    """An object whose `type` says what it holds. Leaving out an unknown one would change the prompt."""
    shapes = {tag: fields({"type": STRING, **variant}) for tag, variant in variants.items()}

    def rebuild(value: Any, walk: Walk) -> Any:
        tag = OBJECT(value, walk).get("type") or default
        if not isinstance(tag, str) or tag not in shapes:
            walk.path.append("type")
            raise walk.refuse("must be one of " + ", ".join(shapes))
        return shapes[tag](value, walk)

    return rebuild


def reference(value: Any, walk: Walk) -> Any:
    """The name of something stored upstream, which may be anyone's."""
    raise walk.refuse("names a stored object, which is not allowed on a shared upstream", "forbidden")


def media_url(value: Any, walk: Walk) -> Any:
    """A self-hosted engine would fetch a remote URL from inside the operator's network."""
    scheme = STRING(value, walk)[:8].lower()
    if not scheme.startswith(("data:", "http://", "https://") if walk.remote_media else "data:"):
        raise walk.refuse("must be a data: URL" + (" or an http(s) URL" if walk.remote_media else " on this model"))
    walk.media += 1
    walk.media_bytes += len(value)
    return value


def text_of(content: Any) -> str:
    """The text of a valid message's content, whether it is a string or a list of parts."""
    if isinstance(content, list):
        return "".join(text for part in content if isinstance(text := part.get("text"), str))
    return content if isinstance(content, str) else ""
