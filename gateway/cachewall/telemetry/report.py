"""What may be told of a request. There is no place here for a prompt, a reply, a credential or a salt."""

import os
import time
from collections.abc import Callable, Iterable, Mapping

from msgspec import Struct, field

from cachewall.dialects.base import Usage

Readings = Callable[[], Iterable[tuple[float, Mapping[str, str]]]]  # a gauge's values, each with its labels


class Attempt(Struct, gc=False):
    """One send to one replica."""

    provider: str
    model: str
    upstream_model: str
    replica: str
    url: str
    started: float = field(default_factory=time.time)
    first_chunk: float | None = None
    first_token: float | None = None
    ended: float = 0
    error: str | None = None
    usage: Usage | None = None


class Report:
    def __init__(self, method: str, http_route: str | None, operation: str) -> None:
        self.id = os.urandom(16).hex()
        self.arrived = time.time()
        self.method = method
        self.http_route = http_route
        self.operation = operation
        self.traceparent: str | None = None
        self.tenant: str | None = None
        self.model: str | None = None
        self.streamed = False
        self.attempts: list[Attempt] = []
        self.first_byte: float | None = None  # of the generated reply, as the tenant got it
        self.ended = 0.0
        self.status: int | None = None
        self.outcome = "ok"  # or `client_gone`, or an error's code
        self.limit: str | None = None  # the one that refused it
        self.cost_nanos = 0
        self.held_reason: str | None = None  # why it is held, or need not be
        self.deadline_seconds: float | None = None
        self.deadline_source: str | None = None
        self.held_seconds: float | None = None
        self.overran: bool | None = None  # its deadline, if it was held that long

    @property
    def usage(self) -> Usage | None:
        """Of all attempts, since one that failed may have been billed."""
        if len(self.attempts) == 1:
            return self.attempts[0].usage
        counted = [attempt.usage for attempt in self.attempts if attempt.usage]
        return Usage(*map(sum, zip(*counted, strict=True))) if counted else None
