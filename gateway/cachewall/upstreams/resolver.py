"""Looking up upstreams' host names, so that a new connection seldom waits for a lookup.

The operator's hosts are looked up again on a timer, whoever calls them, so a lookup's delay does not show a tenant
whether another has just called. A tenant's own hosts are remembered for that tenant alone, and are looked up on other
threads, one at a time: its name server may be slow on purpose.
"""

import asyncio
import ipaddress
import socket
import time
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

from cachewall.upstreams.threads import FairThreads

FRESH_S = 5.0

_USABLE_S = 60.0  # while a newer answer is on its way, or the name server fails
_KEEP_OPERATORS_S = 86400.0  # since its last use
_OPERATOR_THREADS = 4
_TENANT_THREADS = 32


class Address(NamedTuple):
    """One IP address of a host."""

    family: socket.AddressFamily
    ip: str


class _Name(NamedTuple):
    host: str
    owner: str | None  # the tenant whose own URL has it, or None for the operator


@dataclass(slots=True)
class _Answer:
    addresses: list[Address]
    found_at: float
    used_at: float


class Resolver:
    """Resolves host names, with at most one lookup of each at a time."""

    def __init__(self) -> None:
        self._answers: dict[_Name, _Answer] = {}
        self._lookups: dict[_Name, asyncio.Task[list[Address]]] = {}
        self._operator_threads = FairThreads("lookup", _OPERATOR_THREADS)
        self._tenant_threads = FairThreads("tenant-lookup", _TENANT_THREADS, threads_per_owner=1)
        self._timer: asyncio.TimerHandle | None = None

    async def resolve(self, host: str, owner: str | None) -> list[Address]:
        """Return a host's addresses, from a recent answer if there is one. Raises `OSError` or `UnicodeError`."""
        literal = _literal_address(host)
        if literal:
            return [literal]
        name = _Name(host, owner)
        answer = self._answers.get(name)
        now = time.monotonic()
        if answer is None or now - answer.found_at > _USABLE_S:
            return await self.look_up(host, owner)
        answer.used_at = now
        if owner is not None and now - answer.found_at > FRESH_S:
            self._start_lookup(name)
        return answer.addresses

    async def look_up(self, host: str, owner: str | None) -> list[Address]:
        """Return a host's addresses from a new answer. Raises `OSError` or `UnicodeError`."""
        return await asyncio.shield(self._start_lookup(_Name(host, owner)))

    def forget(self, host: str, owner: str | None) -> None:
        """Drop an answer whose addresses could not be reached, since the host may have moved."""
        self._answers.pop(_Name(host, owner), None)

    async def aclose(self) -> None:
        """Stop looking anything up."""
        if self._timer:
            self._timer.cancel()
        lookups = list(self._lookups.values())
        for lookup in lookups:
            lookup.cancel()
        await asyncio.gather(*lookups, return_exceptions=True)
        self._operator_threads.close()
        self._tenant_threads.close()

    def _start_lookup(self, name: _Name) -> asyncio.Task[list[Address]]:
        if name not in self._lookups:
            self._lookups[name] = asyncio.create_task(self._look_up(name))
            self._lookups[name].add_done_callback(partial(self._on_lookup_done, name))
        return self._lookups[name]

    async def _look_up(self, name: _Name) -> list[Address]:
        threads = self._operator_threads if name.owner is None else self._tenant_threads
        addresses = await threads.run(name.owner or "", partial(_addresses_of, name.host))
        now = time.monotonic()
        previous = self._answers.get(name)
        used_at = previous.used_at if previous else now
        self._answers[name] = _Answer(addresses, found_at=now, used_at=used_at)
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(FRESH_S, self._refresh)
        return addresses

    def _on_lookup_done(self, name: _Name, lookup: asyncio.Task[list[Address]]) -> None:
        del self._lookups[name]
        if lookup.cancelled():
            return
        error = lookup.exception()
        if isinstance(error, socket.gaierror) and error.errno == socket.EAI_NONAME:
            self._answers.pop(name, None)

    def _refresh(self) -> None:
        """Look up the operator's hosts again, and forget the answers that nobody needs."""
        now = time.monotonic()
        for name, answer in list(self._answers.items()):
            keep_s = _KEEP_OPERATORS_S if name.owner is None else _USABLE_S
            if now - answer.used_at > keep_s:
                del self._answers[name]
            elif name.owner is None:
                self._start_lookup(name)
        self._timer = None
        if self._answers:
            self._timer = asyncio.get_running_loop().call_later(FRESH_S, self._refresh)


@lru_cache(maxsize=4096)
def _literal_address(host: str) -> Address | None:
    try:
        version = ipaddress.ip_address(host).version
    except ValueError:
        return None
    return Address(socket.AF_INET if version == 4 else socket.AF_INET6, host)


def _addresses_of(host: str) -> list[Address]:
    """Ask the system's resolver. This blocks."""
    try:
        answers = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except socket.gaierror:
        # Without a free descriptor, the resolver says that the name is unknown. Then this raises the true cause.
        socket.socket().close()
        raise
    addresses = [Address(family, str(address[0])) for family, _, _, _, address in answers]
    return list(dict.fromkeys(addresses))
