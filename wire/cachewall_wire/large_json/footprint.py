"""Measuring decoded JSON."""

import math
from collections.abc import Iterator
from itertools import chain, islice
from sys import getsizeof
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple

from cachewall_wire.long_job import checkpoint

_BATCH = 2048
_CONTAINERS = (dict, list, tuple, Struct)
_FIXED_BYTES = {type(None): 0, bool: 0, float: getsizeof(0.0)}


class Footprint(Struct, frozen=True):
    """The size of a decoded value, with all that is in it."""

    memory_bytes: int
    values: int  # keys included
    depth: int  # of its objects and arrays


def footprint_of(value: object, most_bytes: float = math.inf) -> Footprint:
    """Measure a value. It stops early once the memory is more than `most_bytes`."""
    memory_bytes = 0
    values = 0
    deepest = 0
    pending = [([value], 0)]
    while pending:
        checkpoint()
        batch, depth = pending.pop()
        values += len(batch)
        for kind, group in _by_type(batch).items():
            memory_bytes += _own_bytes(kind, group)
            if memory_bytes > most_bytes:
                return Footprint(memory_bytes, values, deepest)
            if issubclass(kind, _CONTAINERS):
                deepest = max(deepest, depth + 1)
                children = _children_of(kind, group)
                while next_batch := list(islice(children, _BATCH)):
                    pending.append((next_batch, depth + 1))
                    checkpoint()
    return Footprint(memory_bytes, values, deepest)


def _by_type(values: list[Any]) -> dict[type[Any], list[Any]]:
    """Group values by their types. A group can be measured and opened without a step of Python for each value."""
    kinds = set(map(type, values))
    if len(kinds) == 1:
        return {kinds.pop(): values}
    groups: dict[type[Any], list[Any]] = {kind: [] for kind in kinds}
    for value in values:
        groups[type(value)].append(value)
    return groups


def _own_bytes(kind: type[Any], group: list[Any]) -> int:
    """Return the memory of some values of one type, without that of the values in them."""
    if kind in _FIXED_BYTES:
        return _FIXED_BYTES[kind] * len(group)
    size_of: Any = kind.__sizeof__  # several times quicker than `getsizeof`
    header_bytes = getsizeof(group[0]) - group[0].__sizeof__()  # the collector's
    return int(sum(map(size_of, group)) + header_bytes * len(group))


def _children_of(kind: type[Any], group: list[Any]) -> Iterator[Any]:
    """Return the values, and the keys, in some containers of one type."""
    if issubclass(kind, Struct):
        return chain.from_iterable(map(astuple, group))
    if issubclass(kind, dict):
        return chain.from_iterable(chain(group, map(dict.values, group)))
    return chain.from_iterable(group)
