"""What the backend, the fork server and the helper processes send each other."""

import pickle
import socket
import struct
from collections.abc import Callable
from enum import IntEnum
from typing import Any, Generic, NamedTuple, TypeVar

Value = TypeVar("Value")

_LENGTH = struct.Struct("!Q")


class Command(IntEnum):
    """What the fork server can be told to do."""

    FORK = 1  # The new helper's end of a socket comes with it.
    DEMOTE = 2
    KILL = 3


COMMAND = struct.Struct("!BQ")  # a command, and the number that the backend gave to the helper


class Call(NamedTuple):
    """Asks a helper for `function(state, *arguments)`, where `state` is its copy of what the fork server loaded."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    cpu_seconds: float
    memory_bytes: int  # beyond what the helper holds already


class Answer(NamedTuple, Generic[Value]):
    """The result of a call, and what it cost."""

    value: Value
    cpu_seconds: float
    grown_bytes: int  # how much the helper's memory has grown since it was forked


class Refusal(NamedTuple):
    """The `ApiError` that a call raised."""

    code: str
    message: str
    status: int
    param: str | None
    grown_bytes: int


class Bug(NamedTuple):
    """Any other exception that a call raised. Its message is left out, since it may quote the request."""

    exception: str
    traceback: str


class Exit(NamedTuple):
    """The last message on a helper's socket, which the fork server writes once the helper is gone."""

    status: int  # negative for a signal


def encode(message: object) -> bytes:
    """Return a message as it goes over a socket."""
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(data)) + data


def read(connection: socket.socket) -> Any:
    """Wait for the next message, or raise `EOFError`."""
    (length,) = _LENGTH.unpack(_read_exactly(connection, _LENGTH.size))
    return pickle.loads(_read_exactly(connection, length))


def take(buffer: bytearray) -> Any:
    """Remove the first message from a buffer and return it, or return None if it has not all arrived."""
    if len(buffer) < _LENGTH.size:
        return None
    end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
    if len(buffer) < end:
        return None
    message = pickle.loads(buffer[_LENGTH.size : end])
    del buffer[:end]
    return message


def _read_exactly(connection: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    unfilled = memoryview(data)
    while unfilled:
        received = connection.recv_into(unfilled)
        if not received:
            raise EOFError
        unfilled = unfilled[received:]
    return data
