"""What the backend, the fork server and the helper processes send each other."""

import pickle
import socket
import struct
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

_LENGTH = struct.Struct("!Q")


class Command(IntEnum):
    """What the fork server can be told to do."""

    FORK = 1  # The new helper's end of a socket comes with it.
    DEMOTE = 2  # if the helper has used that much CPU time
    KILL = 3


COMMAND = struct.Struct("!BQd")  # a command, the number that the backend gave to the helper, and CPU seconds


class Call(NamedTuple):
    """Asks a helper for `function(state, *arguments)`, where `state` is its copy of what the fork server loaded."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    cpu_seconds: float
    memory_bytes: int  # beyond what the helper holds already


class Usage(NamedTuple):
    """What a helper has used since it was forked."""

    cpu_seconds: float = 0.0
    grown_bytes: int = 0
    is_demoted: bool = False


class Answer(NamedTuple):
    """The result of a call."""

    value: Any
    usage: Usage


class Refusal(NamedTuple):
    """The `ApiError` that a call raised."""

    code: str
    message: str
    status: int
    param: str | None
    usage: Usage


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
