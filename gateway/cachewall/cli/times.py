"""Times as the commands take and print them: in UTC, unless an offset is given."""

import re
import time
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from cachewall.cli.output import UsageError

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_FAR_FUTURE = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


class Window(NamedTuple):
    since: float
    until: float


def window_of(since: str | None, until: str | None) -> Window:
    """Both ends count: a day or a month as `until` means its last moment."""
    window = Window(_span(since).since if since else 0, _span(until).until if until else _FAR_FUTURE)
    if window.since > window.until:
        raise UsageError("--since is later than --until")
    return window


def iso(moment: float | None) -> str | None:
    if moment is None:
        return None
    return datetime.fromtimestamp(moment, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _span(text: str) -> Window:
    if ago := re.fullmatch(r"([0-9]{1,4})([smhd])", text):
        return Window(*[time.time() - int(ago[1]) * _UNITS[ago[2]]] * 2)
    try:
        start = datetime.fromisoformat(text + "-01" if re.fullmatch(r"\d{4}-\d\d", text) else text)
        end = start = start if start.tzinfo else start.replace(tzinfo=UTC)
        if len(text) <= len("2026-12-25"):
            end = (start + timedelta(days=32)).replace(day=1) if len(text) == 7 else start + timedelta(days=1)
            end -= timedelta(microseconds=1)
        return Window(max(0, start.timestamp()), min(_FAR_FUTURE, end.timestamp()))
    except (ValueError, OverflowError):
        raise UsageError(f"{text!r} is not a time such as 2026-12, 2026-12-25, 2026-12-25T14:00 or 2h (ago)") from None
