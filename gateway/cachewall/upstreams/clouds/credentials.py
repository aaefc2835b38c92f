"""Keeping each upstream's short-lived credential fresh, so that no request waits for one."""

import asyncio
import math
import time
from collections.abc import Hashable, Iterable
from typing import NamedTuple, Protocol

from cachewall.config.settings import Upstream
from cachewall.telemetry.logs import fields, log
from cachewall.upstreams.http_call import AddressedCall
from cachewall.upstreams.tasks import BackgroundTasks
from cachewall_wire.errors import ApiError

_RENEW_BEFORE_EXPIRY_S = 220
_TIMEOUT_S = 10
_RETRY_S = 5


class Signer(Protocol):
    """A credential that can sign requests."""

    def sign(self, call: AddressedCall, upstream: Upstream) -> dict[str, str]:
        """Return the headers that sign a call. It may read the whole body, but does no I/O."""


class BearerToken:
    """An OAuth access token."""

    def __init__(self, token: str) -> None:
        self._token = token

    def sign(self, call: AddressedCall, upstream: Upstream) -> dict[str, str]:
        """Return the header that carries the token."""
        return {"authorization": f"Bearer {self._token}"}


class Credential(NamedTuple):
    """A credential as it was issued."""

    signer: Signer
    expires_at: float  # in Unix seconds


class Source(Protocol):
    """Where one upstream's credentials come from."""

    name: str  # for the log

    async def fetch(self) -> Credential:
        """Get a credential, or raise."""

    async def aclose(self) -> None:
        """Close any connections."""


class _Renewal:
    """The latest credential of one source."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.latest: Credential | None = None
        self.due_at = -math.inf

    def valid_signer(self) -> Signer | None:
        if self.latest is None or time.time() >= self.latest.expires_at:
            return None
        return self.latest.signer

    async def renew(self) -> None:
        """Fetch a credential, and set the time of the next try. A failure keeps the last credential."""
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                self.latest = await self.source.fetch()
        except Exception as error:  # noqa: BLE001 (The libraries raise many types, and their words may hold a secret.)
            log.error(f"{self.source.name} gave no token", extra=fields(reason=type(error).__name__))
        expires_at = self.latest.expires_at if self.latest else 0
        self.due_at = max(time.time() + _RETRY_S, expires_at - _RENEW_BEFORE_EXPIRY_S)


class CloudCredentials:
    """The credentials of all upstreams that sign in to a cloud. It outlives reloads."""

    def __init__(self) -> None:
        self._renewals: dict[Hashable, _Renewal] = {}
        self._tasks = BackgroundTasks()

    async def signer(self, upstream: Upstream) -> Signer:
        """Return a valid credential. It waits only if there is none, as at the start. Raises `ApiError`."""
        renewal = self._renewal_of(upstream)
        renewing = self._renew_if_due(renewal)
        if renewing and renewal.valid_signer() is None:
            await asyncio.wait([renewing])
        signer = renewal.valid_signer()
        if signer is None:
            error = ApiError("upstream_error", "The gateway has no token for its own account.")
            raise error.because(f"{renewal.source.name} gave the gateway no token")
        return signer

    async def keep_fresh(self, upstreams: Iterable[Upstream]) -> None:
        """Start the renewals that are due, and forget the sources that no upstream has any more."""
        in_use = [self._renewal_of(upstream) for upstream in upstreams if signs_in(upstream)]
        for renewal in in_use:
            self._renew_if_due(renewal)
        unused_keys = [key for key, renewal in self._renewals.items() if renewal not in in_use]
        for key in unused_keys:
            unused = self._renewals.pop(key)
            await unused.source.aclose()

    async def aclose(self) -> None:
        """Stop the renewals, and close their connections."""
        await self._tasks.aclose()
        await self.keep_fresh([])

    def _renewal_of(self, upstream: Upstream) -> _Renewal:
        key = (upstream.aws, upstream.google, upstream.proxy, upstream.region, upstream.urls[0].url)
        if key not in self._renewals:
            self._renewals[key] = _Renewal(_source_for(upstream))
        return self._renewals[key]

    def _renew_if_due(self, renewal: _Renewal) -> asyncio.Task[None] | None:
        if time.time() < renewal.due_at:
            return None
        return self._tasks.start(renewal, renewal.renew)


def signs_in(upstream: Upstream) -> bool:
    """Return whether an upstream has a cloud's credentials in place of a key."""
    return bool(upstream.entra or upstream.aws or upstream.google)


def _source_for(upstream: Upstream) -> Source:
    if upstream.aws:
        from cachewall.upstreams.clouds.aws import AwsSource

        return AwsSource(upstream.aws, upstream)
    if upstream.google:
        from cachewall.upstreams.clouds.google import GoogleSource

        return GoogleSource(upstream.google, upstream.proxy)
    from cachewall.upstreams.clouds.entra import EntraSource

    return EntraSource()
