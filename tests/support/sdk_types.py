"""Walking an SDK's types, to make one small example for each field and each type of item that they can hold."""

import collections.abc
import types
from datetime import datetime
from functools import cache
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

import pydantic
import typing_extensions

from tests.support.requests import IMAGE

_LISTS = (list, collections.abc.Iterable, collections.abc.Sequence)
_WRAPPERS = (Annotated, typing_extensions.Required, typing_extensions.NotRequired)
_SCALARS = {
    int: 1,
    float: 0.5,
    bool: True,
    datetime: "2026-01-01T00:00:00Z",
    object: {"key": "word"},
    Any: {"key": "word"},
}


class Example(NamedTuple):
    name: str  # such as `input[function_call].arguments`, with the `type` of each object in brackets
    value: object  # a message that has this field, and little else
    path: tuple  # the keys and indexes that lead to the field


class Field(NamedTuple):
    annotation: object
    required: bool


def examples_of(annotation, an_id, key="", enclosing=()):
    """Yield an example for each field below a type. The first is the type's smallest value. Ids are all `an_id`."""
    for choice in _choices(annotation):
        origin = get_origin(choice)
        if _is_object(choice):
            if choice not in enclosing:
                yield from _object_examples(choice, an_id, enclosing)
        elif origin in _LISTS or getattr(origin, "__name__", "") == "SequenceNotStr":
            for name, value, path in examples_of(get_args(choice)[0], an_id, key, enclosing):
                yield Example(name, [value], (0, *path))
        elif origin is dict:
            for name, value, path in examples_of(get_args(choice)[1], an_id, "", enclosing):
                yield Example(name, {"key": value}, ("key", *path))
        elif origin is Literal:
            yield Example("", get_args(choice)[0], ())
        elif choice is str:
            yield Example("", _string_for(key, an_id), ())
        elif choice in _SCALARS:
            yield Example("", _SCALARS[choice], ())
        elif not _is_upload(choice):
            raise TypeError(f"no example can be made of {choice}")


def _object_examples(object_type, an_id, enclosing):
    fields = _fields_of(object_type)
    enclosing = (*enclosing, object_type)
    smallest = {}
    for key, field in fields.items():
        if field.required or key == "type":
            smallest[key] = next(examples_of(field.annotation, an_id, key, enclosing), Example("", [], ())).value

    for type_name in _type_names(fields):
        tag = ""
        if type_name:
            tag = f"[{type_name}]"
            smallest = smallest | {"type": type_name}
        yield Example(tag, smallest, ())
        for key, field in fields.items():
            if key != "type" or not type_name:
                for name, value, path in examples_of(field.annotation, an_id, key, enclosing):
                    yield Example(f"{tag}.{key}{name}", smallest | {key: value}, (key, *path))


def _type_names(fields):
    """The values that an object's `type` can have, or just None if they are not listed."""
    choices = _choices(fields["type"].annotation) if "type" in fields else []
    return [name for choice in choices if get_origin(choice) is Literal for name in get_args(choice)] or [None]


@cache
def _fields_of(object_type):
    if issubclass(object_type, pydantic.BaseModel):
        object_type.model_rebuild()
        fields = object_type.model_fields.items()
        return {field.alias or key: Field(field.annotation, field.is_required()) for key, field in fields}
    hints = typing_extensions.get_type_hints(object_type, include_extras=True)
    return {key: Field(hint, get_origin(hint) is typing_extensions.Required) for key, hint in hints.items()}


def _choices(annotation):
    """The types that a value may have, but for None."""
    if isinstance(annotation, typing_extensions.TypeAliasType):
        return _choices(annotation.__value__)
    origin = get_origin(annotation)
    if origin in _WRAPPERS:
        return _choices(get_args(annotation)[0])
    if origin in (Union, types.UnionType):
        return [choice for member in get_args(annotation) for choice in _choices(member)]
    return [] if annotation is type(None) else [annotation]


def _is_object(annotation):
    is_model = isinstance(annotation, type) and issubclass(annotation, pydantic.BaseModel)
    return is_model or typing_extensions.is_typeddict(annotation)


def _is_upload(annotation):
    """Whether it is a file or a path, which the SDK turns into a string."""
    return getattr(get_origin(annotation) or annotation, "__name__", "") in ("IO", "PathLike")


def _string_for(key, an_id):
    if key in ("id", "conversation", "container") or key.endswith(("_id", "_ids")):
        return an_id
    return IMAGE if key.endswith("url") else "word"
