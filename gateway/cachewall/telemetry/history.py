"""The last two hours of each model's cache hits and holds, by the minute, for the console's plots."""

from collections import defaultdict, deque
from dataclasses import dataclass

from cachewall.telemetry.request_log import RequestLog

MINUTES = 120


@dataclass(slots=True)
class Minute:
    """The sums over one model's requests that ended in one minute."""

    start: int  # in Unix seconds
    prompt_tokens: int = 0
    cached_tokens: int = 0
    held: int = 0  # requests
    held_seconds: float = 0
    overruns: int = 0  # held requests that missed their deadline


class History:
    """Keeps each model's latest minutes, oldest first. A minute without requests has no entry."""

    def __init__(self) -> None:
        self.by_model: dict[str, deque[Minute]] = defaultdict(lambda: deque(maxlen=MINUTES))

    def record(self, request: RequestLog) -> None:
        """Add a finished request, if it was sent to an upstream."""
        if request.model is None or not request.attempts:
            return
        minutes = self.by_model[request.model]
        minute_start = int(request.ended) // 60 * 60
        if not minutes or minutes[-1].start < minute_start:
            minutes.append(Minute(minute_start))

        minute = minutes[-1]
        usage = request.usage
        if usage is not None:
            minute.prompt_tokens += usage.prompt
            minute.cached_tokens += usage.cache_read
        if request.held_seconds is not None:
            minute.held += 1
            minute.held_seconds += request.held_seconds
            if request.overran:
                minute.overruns += 1
