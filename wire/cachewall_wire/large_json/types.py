"""Finding the types inside a type that msgspec decodes into."""

from functools import cache
from types import UnionType
from typing import Any, Union, get_args, get_origin

import msgspec


@cache
def item_type(expected: Any) -> Any:
    """Return the type of the items of an array that stands where `expected` is."""
    for variant in _variants(expected):
        if get_origin(variant) in (list, tuple):
            return get_args(variant)[0]
    return Any


@cache
def struct_in(expected: Any) -> Any:
    """Return the struct that an object becomes where `expected` is, or None if it stays a dictionary."""
    for variant in _variants(expected):
        plain = get_origin(variant) or variant
        if isinstance(plain, type) and issubclass(plain, msgspec.Struct):
            return variant
    return None


@cache
def field_types(struct: Any) -> dict[str, Any]:
    """Return the types of a struct's fields, by their names in JSON."""
    return {field.encode_name: field.type for field in msgspec.structs.fields(struct)}


def _variants(expected: Any) -> tuple[Any, ...]:
    if get_origin(expected) in (Union, UnionType):
        return get_args(expected)
    return (expected,)
