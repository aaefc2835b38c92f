"""The facts about one request that logs, metrics and traces may tell.

There is no place here for a prompt, a reply, a credential or a salt. Points in time are Unix seconds.
"""

import os
import time
from collections.abc import Callable, Iterable, Mapping

from msgspec import Struct, field

from cachewall.dialects.usage import Units, Usage

Readings = Callable[[], Iterable[tuple[float, Mapping[str, str]]]]  # returns a gauge's values, each with its labels


class Attempt(Struct, gc=False):
    """One try at sending a request to one replica."""

    provider: str
    model: str  # the name that tenants use
    upstream_model: str
    replica: str
    url: str
    started: float = field(default_factory=time.time)
    first_chunk: float | None = None
    first_token: float | None = None
    ended: float = 0
    error: str | None = None  # a status, `timeout` or an error's code
    cause: str | None = None  # why it failed, in the gateway's own words
    usage: Usage | None = None
    units: Units | None = None  # if the reply says
    accepted: bool = False  # The upstream answered with a 2xx.
    lost_output_tokens: int | None = None  # an estimate, if it generated a reply that could not be passed on


def _new_id() -> str:
    return os.urandom(16).hex()


class RequestLog(Struct, eq=False):
    """The record of one request. The request path fills it in, and `Telemetry.record` reads it at the end."""

    # What was asked
    method: str
    http_route: str | None
    operation: str
    id: str = field(default_factory=_new_id)
    arrived: float = field(default_factory=time.time)
    client_ids: dict[str, str] = {}  # the client's own names for the request, by their fields in the log
    tenant: str | None = None
    model: str | None = None
    streamed: bool = False

    # How it went
    attempts: list[Attempt] = []
    queued_seconds: float = 0.0  # spent waiting for turns at upstreams
    first_byte: float | None = None  # of the generated reply, as the tenant got it
    ended: float = 0.0
    status: int | None = None
    outcome: str = "ok"  # or `client_gone`, or an error's code
    cause: str | None = None  # of that error, in the gateway's own words
    limit: str | None = None  # the one that refused it
    cost_nanos: int = 0

    # The cache
    public_prefix: str | None = None  # the name of the one that it shares
    public_prefix_miss: str | None = None  # why it does not share one that it comes close to

    # The hold
    held_reason: str | None = None  # why it is held, or need not be
    deadline_seconds: float | None = None
    deadline_source: str | None = None
    held_seconds: float | None = None  # None if it was not held
    overran: bool | None = None  # whether it missed its deadline; None if it was not held that long

    @property
    def usage(self) -> Usage | None:
        """The tokens of all attempts together, since one that failed may have been billed. None if none has a count."""
        if len(self.attempts) == 1:
            return self.attempts[0].usage
        usages = [attempt.usage for attempt in self.attempts if attempt.usage is not None]
        if not usages:
            return None
        return Usage._make(sum(column) for column in zip(*usages, strict=True))
