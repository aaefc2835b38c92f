"""Times as the commands and the admin API take and print them: in UTC, unless an offset is given."""

import re
import time
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from cachewall.config.problems import UsageError

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_FAR_FUTURE = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


class Window(NamedTuple):
    """A span of Unix time. Both ends count."""

    since: float
    until: float


def window_of(since: str | None, until: str | None) -> Window:
    """Parse `--since` and `--until`. A day or a month as `until` means its last moment."""
    start = 0.0
    if since:
        start = _parse_span(since).since
    end = _FAR_FUTURE
    if until:
        end = _parse_span(until).until
    if start > end:
        raise UsageError("--since is later than --until")
    return Window(start, end)


def iso(moment: float | None) -> str | None:
    """Format a Unix time as ISO 8601 in UTC, to the millisecond."""
    if moment is None:
        return None
    return datetime.fromtimestamp(moment, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _parse_span(text: str) -> Window:
    """Return the span that a text names: a month, a day, a moment, or a moment some time ago."""
    if ago := re.fullmatch(r"([0-9]{1,4})([smhd])", text):
        amount, unit = ago.groups()
        moment = time.time() - int(amount) * _UNIT_SECONDS[unit]
        return Window(moment, moment)
    try:
        start = _parse_start(text)
        end = _last_moment(text, start)
        return Window(max(0, start.timestamp()), min(_FAR_FUTURE, end.timestamp()))
    except (ValueError, OverflowError):
        raise UsageError(f"{text!r} is not a time such as 2026-12, 2026-12-25, 2026-12-25T14:00 or 2h (ago)") from None


def _parse_start(text: str) -> datetime:
    if re.fullmatch(r"\d{4}-\d\d", text):
        text += "-01"
    start = datetime.fromisoformat(text)
    if start.tzinfo is None:
        return start.replace(tzinfo=UTC)
    return start


def _last_moment(text: str, start: datetime) -> datetime:
    if len(text) > len("2026-12-25"):
        return start
    if len(text) == len("2026-12"):
        in_next_month = start + timedelta(days=32)
        next_start = in_next_month.replace(day=1)
    else:
        next_start = start + timedelta(days=1)
    return next_start - timedelta(microseconds=1)
