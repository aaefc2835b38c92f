"""Writes logs to standard error, as one JSON object a line."""

import asyncio
import logging
import time
import traceback
from contextlib import suppress
from functools import lru_cache
from typing import TextIO

import msgspec

log = logging.getLogger("cachewall")

_LINES_PER_WRITE = 6  # Workers share one pipe, which keeps only short writes whole.


def configure_logging(level: str) -> None:
    """Send all logs to standard error as JSON: cachewall's from `level` up, and other libraries' from warnings up."""
    logging.basicConfig(handlers=[_BatchingHandler()], level=logging.WARNING, force=True)
    log.setLevel(level.upper())


def fields(**values: object) -> dict[str, object]:
    """Build the `extra` argument of a logging call, which adds members to the line's object."""
    return {"fields": values}


def log_request(moment: float, values: dict[str, object]) -> None:
    """Log a finished request. This bypasses `logging`, for speed, unless someone else has set up a handler."""
    handlers = logging.root.handlers
    if len(handlers) == 1 and isinstance(handlers[0], _BatchingHandler):
        handlers[0].queue_line({"time": _format_time(moment), "level": "info", "message": "request", **values})
    else:
        log.info("request", extra=fields(**values))


class JsonFormatter(logging.Formatter):
    """Formats a record as a JSON object, with the members that `fields` gave it."""

    def format(self, record: logging.LogRecord) -> str:
        """Encode one record. Of an exception only the type and frames are written: its message may quote a request."""
        line: dict[str, object] = {
            "time": _format_time(record.created),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            exception_type, _, stack = record.exc_info
            if exception_type is not None:
                frames = traceback.extract_tb(stack)
                line["exception"] = exception_type.__name__
                line["frames"] = [f"{frame.filename}:{frame.lineno} {frame.name}" for frame in frames]
        return msgspec.json.encode(line, enc_hook=str).decode()


class _BatchingHandler(logging.StreamHandler[TextIO]):
    """A stream handler that can also take lines without a `LogRecord`, and writes those together."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(JsonFormatter())
        self._queued_lines: list[bytes] = []

    def queue_line(self, line: dict[str, object]) -> None:
        """Have a line written on the event loop's next turn."""
        if not self._queued_lines:
            asyncio.get_running_loop().call_soon(self._write_queued_lines)
        self._queued_lines.append(msgspec.json.encode(line))

    def _write_queued_lines(self) -> None:
        lines = self._queued_lines
        self._queued_lines = []
        with suppress(OSError, ValueError):  # A closed stream must not stop the gateway.
            for start in range(0, len(lines), _LINES_PER_WRITE):
                text = b"\n".join(lines[start : start + _LINES_PER_WRITE]).decode()
                self.stream.write(text + "\n")
                self.stream.flush()


def _format_time(moment: float) -> str:
    """Write a Unix time in ISO 8601, in UTC and to the millisecond."""
    milliseconds = int(moment % 1 * 1000)
    return f"{_format_second(int(moment))}.{milliseconds:03}+00:00"


@lru_cache(maxsize=2)
def _format_second(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))
