"""Remembering which of the gateway's own fields an upstream has refused, so that later requests leave them out."""

import time
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from cachewall.dialects.json_values import Json
from cachewall.upstreams.routes import Route

REMEMBER_S = 3600

# An upstream may refuse a stream only together with one of these.
_FEATURES = ("tools", "response_format", "text", "n", "logprobs", "modalities")


class _Traffic(NamedTuple):
    """One sender's requests of one sort."""

    sender: str  # a tenant, or the probes
    route_key: str
    dialect_name: str
    features: tuple[str, ...]


class _Entry(NamedTuple):
    fields: frozenset[str]
    expires_at: float


class RefusedFields:
    """The refusals of the last hour.

    A tenant can provoke one, so each has entries of its own, and none makes room for another's. They are bounded all
    the same: a tenant has only so many routes, dialects and combinations of features.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._entries: OrderedDict[_Traffic, _Entry] = OrderedDict()  # the oldest first

    def recall(self, sender: str, route: Route, dialect_name: str, request: Json) -> frozenset[str]:
        """Return the fields to leave out of a request."""
        if not self._entries:
            return frozenset()
        entry = self._entries.get(_traffic_of(sender, route, dialect_name, request))
        if entry is None or entry.expires_at <= self._clock():
            return frozenset()
        return entry.fields

    def remember(self, sender: str, route: Route, dialect_name: str, request: Json, fields: frozenset[str]) -> None:
        """Note that a request was refused with these fields, and served without them."""
        now = self._clock()
        self._drop_expired(now)
        traffic = _traffic_of(sender, route, dialect_name, request)
        self._entries[traffic] = _Entry(fields, now + REMEMBER_S)
        self._entries.move_to_end(traffic)

    def _drop_expired(self, now: float) -> None:
        while self._entries:
            oldest = next(iter(self._entries.values()))
            if oldest.expires_at > now:
                return
            self._entries.popitem(last=False)


def _traffic_of(sender: str, route: Route, dialect_name: str, request: Json) -> _Traffic:
    features = tuple(name for name in _FEATURES if request.get(name))
    return _Traffic(sender, route.key, dialect_name, features)
