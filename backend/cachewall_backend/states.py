"""The lives of a KV page and of a sequence, as data. A move that is not in a table raises."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import TypeVar

from cachewall_backend.errors import InvariantError


class PageState(Enum):
    FREE = auto()  # all zeros
    PRIVATE = auto()  # held by one sequence, which may append to it
    SHARED = auto()  # full, in the prefix cache, held by one or more sequences
    CACHED = auto()  # full, in the prefix cache, held by none
    DIRTY = auto()  # given up, not yet zeroed


class SequenceState(Enum):
    NEW = auto()
    REJECTED = auto()
    WAITING = auto()  # holds no pages
    PREFILL = auto()
    DECODE = auto()
    FINISHED = auto()
    CANCELLED = auto()
    FAILED = auto()


_P, _S = PageState, SequenceState

PAGE_MOVES: Mapping[PageState, set[PageState]] = {
    _P.FREE: {_P.PRIVATE},
    _P.PRIVATE: {_P.SHARED, _P.DIRTY},
    _P.SHARED: {_P.CACHED, _P.DIRTY},
    _P.CACHED: {_P.SHARED, _P.DIRTY},
    _P.DIRTY: {_P.FREE},
}

SEQUENCE_MOVES: Mapping[SequenceState, set[SequenceState]] = {
    _S.NEW: {_S.WAITING, _S.REJECTED},
    _S.WAITING: {_S.PREFILL, _S.CANCELLED, _S.FAILED},
    _S.PREFILL: {_S.DECODE, _S.WAITING, _S.CANCELLED, _S.FAILED},
    _S.DECODE: {_S.FINISHED, _S.WAITING, _S.CANCELLED, _S.FAILED},
    _S.REJECTED: set(),
    _S.FINISHED: set(),
    _S.CANCELLED: set(),
    _S.FAILED: set(),
}

State = TypeVar("State", bound=Enum)


def move(moves: Mapping[State, set[State]], current: State, target: State) -> State:
    if target not in moves[current]:
        raise InvariantError(f"there is no move from {current} to {target}")
    return target
