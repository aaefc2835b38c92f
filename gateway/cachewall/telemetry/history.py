"""The last two hours of each model's hits and holds, by the minute, for the console's plots."""

from collections import defaultdict, deque
from dataclasses import dataclass

from cachewall.telemetry.report import Report

MINUTES = 120


@dataclass(slots=True)
class Minute:
    start: int
    prompt_tokens: int = 0
    cached_tokens: int = 0
    held: int = 0
    held_seconds: float = 0
    overruns: int = 0


class History:
    def __init__(self) -> None:
        self.by_model: dict[str, deque[Minute]] = defaultdict(lambda: deque(maxlen=MINUTES))

    def record(self, report: Report) -> None:
        if report.model is None or not report.attempts:
            return
        minutes, start = self.by_model[report.model], int(report.ended) // 60 * 60
        if not minutes or minutes[-1].start < start:
            minutes.append(Minute(start))
        minute = minutes[-1]
        if usage := report.usage:
            minute.prompt_tokens += usage.prompt
            minute.cached_tokens += usage.cache_read
        if report.held_seconds is not None:
            minute.held += 1
            minute.held_seconds += report.held_seconds
            minute.overruns += bool(report.overran)
