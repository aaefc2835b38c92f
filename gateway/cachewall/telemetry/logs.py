"""Writes logs to standard error, as one JSON object a line."""

import logging
import time
import traceback
from functools import lru_cache

import msgspec

from cachewall.telemetry.log_writer import LogWriter
from cachewall_wire.own_troubles import own_trouble

log = logging.getLogger("cachewall")

_STANDARD_ERROR = 2
_FLUSH_WAIT_S = 2.0


def configure_logging(level: str) -> None:
    """Send all logs to standard error as JSON: cachewall's from `level` up, and other libraries' from warnings up."""
    logging.basicConfig(handlers=[_QueuingHandler()], level=logging.WARNING, force=True)
    log.setLevel(level.upper())


def flush_log() -> None:
    """Wait a moment for the queued lines to be written. Python does so itself at a normal exit."""
    log_writer.flush(_FLUSH_WAIT_S)


def fields(**values: object) -> dict[str, object]:
    """Build the `extra` argument of a logging call, which adds members to the line's object."""
    return {"fields": values}


def log_request(moment: float, values: dict[str, object]) -> None:
    """Log a finished request. This bypasses `logging`, for speed, unless someone else has set up a handler."""
    handlers = logging.root.handlers
    if len(handlers) == 1 and isinstance(handlers[0], _QueuingHandler):
        line = {"time": _format_time(moment), "level": "info", "message": "request", **values}
        log_writer.write(msgspec.json.encode(line) + b"\n", important=False)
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
            _, error, stack = record.exc_info
            if error is not None:
                line["exception"] = type(error).__name__
                line["frames"] = [
                    f"{frame.f_code.co_filename}:{line_number} {frame.f_code.co_name}"
                    for frame, line_number in traceback.walk_tb(stack)
                ]
                trouble = own_trouble(error)
                if trouble is not None:
                    line["reason"] = f"this process is {trouble}"
        return msgspec.json.encode(line, enc_hook=str).decode()


class _QueuingHandler(logging.Handler):
    """Hands each record to `log_writer`."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(JsonFormatter())

    def emit(self, record: logging.LogRecord) -> None:
        try:
            log_writer.write(self.format(record).encode() + b"\n", important=True)
        except Exception:  # noqa: BLE001 (as every handler of `logging` does)
            self.handleError(record)

    def flush(self) -> None:
        flush_log()


def _describe_loss(dropped_lines: int) -> bytes:
    message = "the log was not read in time, and lines were dropped"
    line = {"time": _format_time(time.time()), "level": "error", "message": message, "lines": dropped_lines}
    return msgspec.json.encode(line) + b"\n"


log_writer = LogWriter(_STANDARD_ERROR, _describe_loss)


def _format_time(moment: float) -> str:
    """Write a Unix time in ISO 8601, in UTC and to the millisecond."""
    milliseconds = int(moment % 1 * 1000)
    return f"{_format_second(int(moment))}.{milliseconds:03}+00:00"


@lru_cache(maxsize=2)
def _format_second(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))
