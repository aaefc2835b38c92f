"""Logs as one JSON object a line, on standard error."""

import asyncio
import logging
import time
import traceback
from contextlib import suppress
from functools import lru_cache
from typing import TextIO

import msgspec

log = logging.getLogger("cachewall")

_LINES_A_WRITE = 6


def fields(**values: object) -> dict[str, object]:
    """For a logging call's `extra`: more members of the line's object."""
    return {"fields": values}


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, object] = {
            "time": _time(record.created),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info and record.exc_info[0]:
            # An exception's own message may quote a request, so only its type and its frames are written.
            frames = traceback.extract_tb(record.exc_info[2])
            line["exception"] = record.exc_info[0].__name__
            line["frames"] = [f"{frame.filename}:{frame.lineno} {frame.name}" for frame in frames]
        return msgspec.json.encode(line, enc_hook=str).decode()


class _Handler(logging.StreamHandler[TextIO]):
    """It writes the lines of requests together, once a turn of the loop, and without a `LogRecord` for each."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(JsonFormatter())
        self._waiting: list[bytes] = []

    def add(self, line: dict[str, object]) -> None:
        if not self._waiting:
            asyncio.get_running_loop().call_soon(self._write_waiting)
        self._waiting.append(msgspec.json.encode(line))

    def _write_waiting(self) -> None:
        """A pipe keeps only short writes whole, and workers share one."""
        lines, self._waiting = self._waiting, []
        with suppress(OSError, ValueError):
            for start in range(0, len(lines), _LINES_A_WRITE):
                self.stream.write(b"\n".join([*lines[start : start + _LINES_A_WRITE], b""]).decode())
                self.stream.flush()


def log_request(moment: float, values: dict[str, object]) -> None:
    if isinstance(handler := next(iter(logging.root.handlers), None), _Handler) and len(logging.root.handlers) == 1:
        handler.add({"time": _time(moment), "level": "info", "message": "request", **values})
    else:
        log.info("request", extra=fields(**values))


def configure_logging(level: str) -> None:
    logging.basicConfig(handlers=[_Handler()], level=logging.WARNING, force=True)
    log.setLevel(level.upper())


def _time(moment: float) -> str:
    return f"{_second(int(moment))}.{int(moment % 1 * 1000):03}+00:00"


@lru_cache(maxsize=2)
def _second(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))
