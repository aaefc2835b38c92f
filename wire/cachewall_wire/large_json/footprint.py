"""Measuring decoded JSON."""

import math
from sys import getsizeof
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import astuple

from cachewall_wire.long_job import checkpoint

_BATCH = 1024
_SCALARS = frozenset([str, int, float, bool, type(None)])


class Footprint(NamedTuple):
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
        batch, depth = pending.pop()
        memory_bytes += sum(map(getsizeof, batch))
        values += len(batch)
        if memory_bytes > most_bytes:
            break
        containers = [item for item in batch if type(item) not in _SCALARS]
        if containers:
            deepest = max(deepest, depth + 1)
            children = _children_of(containers)
            for start in range(0, len(children), _BATCH):
                pending.append((children[start : start + _BATCH], depth + 1))
        checkpoint()
    return Footprint(memory_bytes, values, deepest)


def _children_of(containers: list[Any]) -> list[Any]:
    children: list[Any] = []
    for container in containers:
        if isinstance(container, Struct):
            children += [value for value in astuple(container) if value is not None]
        elif isinstance(container, dict):
            children += container
            children += container.values()
        elif isinstance(container, list | tuple):
            children += container
    return children
