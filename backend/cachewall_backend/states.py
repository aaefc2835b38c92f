"""The lives of a KV page, a sequence and a transfer, as data. A move that is not in a table raises."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import TypeVar

from cachewall_backend.errors import InvariantError


class PageState(Enum):
    FREE = auto()  # all zeros
    PRIVATE = auto()  # held by one sequence, which may append to it
    SHARED = auto()  # full, in the prefix cache, held by one or more sequences
    CACHED = auto()  # full, in the prefix cache, held by none
    INCOMING = auto()  # held by one sequence, with another worker's write in flight
    ABANDONED = auto()  # given up, with that write still in flight
    DIRTY = auto()  # given up, not yet zeroed


class SequenceState(Enum):
    NEW = auto()
    REJECTED = auto()
    WAITING = auto()  # holds no pages
    RECEIVING = auto()  # its prompt is prefilled by another worker
    PREFILL = auto()
    DECODE = auto()
    PARKED = auto()  # prefilled for another worker, which is fetching it
    FINISHED = auto()
    CANCELLED = auto()
    FAILED = auto()


class TransferState(Enum):
    ORDERED = auto()
    PULLING = auto()
    WRITING = auto()  # a piece that passed its checks is being copied into the pages
    ENDED = auto()


_P, _S, _T = PageState, SequenceState, TransferState

PAGE_MOVES: Mapping[PageState, set[PageState]] = {
    _P.FREE: {_P.PRIVATE},
    _P.PRIVATE: {_P.SHARED, _P.INCOMING, _P.DIRTY},
    _P.INCOMING: {_P.PRIVATE, _P.ABANDONED},
    _P.ABANDONED: {_P.DIRTY},
    _P.SHARED: {_P.CACHED, _P.DIRTY},
    _P.CACHED: {_P.SHARED, _P.DIRTY},
    _P.DIRTY: {_P.FREE},
}

SEQUENCE_MOVES: Mapping[SequenceState, set[SequenceState]] = {
    _S.NEW: {_S.WAITING, _S.REJECTED},
    _S.WAITING: {_S.PREFILL, _S.RECEIVING, _S.CANCELLED, _S.FAILED},
    _S.RECEIVING: {_S.PREFILL, _S.CANCELLED, _S.FAILED},
    _S.PREFILL: {_S.DECODE, _S.WAITING, _S.CANCELLED, _S.FAILED},
    _S.DECODE: {_S.FINISHED, _S.PARKED, _S.WAITING, _S.CANCELLED, _S.FAILED},
    _S.PARKED: {_S.CANCELLED, _S.FAILED},
    _S.REJECTED: set(),
    _S.FINISHED: set(),
    _S.CANCELLED: set(),
    _S.FAILED: set(),
}

TRANSFER_MOVES: Mapping[TransferState, set[TransferState]] = {
    _T.ORDERED: {_T.PULLING, _T.ENDED},
    _T.PULLING: {_T.WRITING, _T.ENDED},
    _T.WRITING: {_T.PULLING},
    _T.ENDED: set(),
}

State = TypeVar("State", bound=Enum)


def move(moves: Mapping[State, set[State]], current: State, target: State) -> State:
    if target not in moves[current]:
        raise InvariantError(f"there is no move from {current} to {target}")
    return target
