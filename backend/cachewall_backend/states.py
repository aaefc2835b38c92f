"""The state machines of a KV page, a sequence and a KV transfer, written as tables.

Every change of state goes through `transition`, which raises for a change that its table does not list.
"""

from collections.abc import Mapping
from enum import Enum, auto
from typing import TypeVar

from cachewall_backend.errors import InvariantError


class PageState(Enum):
    """What a KV page is being used for."""

    FREE = auto()  # all zeros
    PRIVATE = auto()  # held by one sequence, which may append to it
    SHARED = auto()  # full, in the prefix cache, held by one or more sequences
    CACHED = auto()  # full, in the prefix cache, held by none
    INCOMING = auto()  # held by one sequence, with another worker's write in flight
    ABANDONED = auto()  # released, with that write still in flight
    DIRTY = auto()  # released, not yet zeroed


class SequenceState(Enum):
    """How far a sequence has come through the engine."""

    NEW = auto()
    REJECTED = auto()
    WAITING = auto()  # holds no pages
    RECEIVING = auto()  # its prompt is prefilled by another worker
    PREFILL = auto()
    DECODE = auto()
    SENDING = auto()  # prefilled for a decode worker, which is pulling its KV
    FINISHED = auto()
    CANCELLED = auto()
    FAILED = auto()


class TransferState(Enum):
    """How far a KV transfer has come, as the decode worker sees it."""

    REQUESTED = auto()  # no prefill worker has computed the prompt yet
    PULLING = auto()
    WRITING = auto()  # a piece that passed its checks is being copied into the pages
    ENDED = auto()


PAGE_TRANSITIONS: Mapping[PageState, set[PageState]] = {
    PageState.FREE: {PageState.PRIVATE},
    PageState.PRIVATE: {PageState.SHARED, PageState.INCOMING, PageState.DIRTY},
    PageState.INCOMING: {PageState.PRIVATE, PageState.ABANDONED},
    PageState.ABANDONED: {PageState.DIRTY},
    PageState.SHARED: {PageState.CACHED, PageState.DIRTY},
    PageState.CACHED: {PageState.SHARED, PageState.DIRTY},
    PageState.DIRTY: {PageState.FREE},
}

_ABORTED = {SequenceState.CANCELLED, SequenceState.FAILED}

SEQUENCE_TRANSITIONS: Mapping[SequenceState, set[SequenceState]] = {
    SequenceState.NEW: {SequenceState.WAITING, SequenceState.REJECTED},
    SequenceState.WAITING: {SequenceState.PREFILL, SequenceState.RECEIVING, *_ABORTED},
    SequenceState.RECEIVING: {SequenceState.PREFILL, *_ABORTED},
    SequenceState.PREFILL: {SequenceState.DECODE, SequenceState.WAITING, *_ABORTED},
    SequenceState.DECODE: {SequenceState.FINISHED, SequenceState.SENDING, SequenceState.WAITING, *_ABORTED},
    SequenceState.SENDING: {*_ABORTED},
    SequenceState.REJECTED: set(),
    SequenceState.FINISHED: set(),
    SequenceState.CANCELLED: set(),
    SequenceState.FAILED: set(),
}

TRANSFER_TRANSITIONS: Mapping[TransferState, set[TransferState]] = {
    TransferState.REQUESTED: {TransferState.PULLING, TransferState.ENDED},
    TransferState.PULLING: {TransferState.WRITING, TransferState.ENDED},
    TransferState.WRITING: {TransferState.PULLING},
    TransferState.ENDED: set(),
}

State = TypeVar("State", bound=Enum)


def transition(table: Mapping[State, set[State]], current: State, target: State) -> State:
    """Return `target` if the table allows it after `current`, and raise `InvariantError` if not."""
    if target not in table[current]:
        raise InvariantError(f"there is no transition from {current} to {target}")
    return target
