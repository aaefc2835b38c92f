"""A Redis client with timeouts and a circuit breaker."""

import asyncio
import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from hashlib import sha1
from typing import Any

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import NoScriptError, RedisError

from cachewall.config.redis_url import split_redis_url
from cachewall.state.redis_discovery import Discovery, Primary
from cachewall.state.redis_errors import describe_error
from cachewall.state.redis_scripts import PREFIX
from cachewall.state.store import StoreDownError, StoreFormatError
from cachewall_wire.own_troubles import log_own_trouble, own_trouble

_DEFAULT_TIMEOUT_S = 5.0
_DISCONNECT_TIMEOUT_S = 1.0
_CHECK_INTERVAL_S = 1.0
_CHECK_WAIT_S = 1.0
_REQUEST_CONNECTIONS = 32
_BACKGROUND_CONNECTIONS = 4


class RedisClient:
    """Sends commands to the primary, and turns every failure into `StoreDownError`.

    After one failure every call fails at once, until the owner clears `failure`. So an outage delays few requests.

    A call that a tenant's request waits for gives a timeout of its own. All other calls have separate connections, so
    that they never queue behind requests.
    """

    def __init__(self, url: str) -> None:
        self._location = split_redis_url(url)
        self.prefix = PREFIX  # of every key
        if self._location.topology == "cluster":
            self.prefix = f"{PREFIX}{{{self._location.database}}}:"
        self.failure: str | None = "it has not been reached yet"
        self._discovery = Discovery(self._location, self.prefix)
        self._primary = Primary(self._location.addresses[0], has_replica=False)
        self._open_pools()
        self._was_reached = False
        self._check: asyncio.Task[None] | None = None  # of which server is the primary
        self._checked_at = -math.inf

    async def call(self, *command: object, timeout_seconds: float | None = None, reconnecting: bool = False) -> Any:
        """Send one command and return its reply. With `reconnecting`, it is sent even after a failure."""
        return await self._send(lambda redis: redis.execute_command(*command), timeout_seconds, reconnecting)

    async def call_together(self, commands: Iterable[Sequence[object]], timeout_seconds: float | None = None) -> Any:
        """Send commands on one connection, and return their replies. An error of Redis's stands in place of one."""

        def send(redis: Any) -> Any:
            pipeline = redis.pipeline(transaction=False)
            for command in commands:
                pipeline.execute_command(*command)
            return pipeline.execute(raise_on_error=False)

        return await self._send(send, timeout_seconds, reconnecting=False)

    async def run_script(self, script: str, *arguments: object, timeout_seconds: float | None = None) -> Any:
        """Run a Lua script by its digest, and send its text only if Redis does not have it."""
        with_prefix = (1, self.prefix, *arguments)
        try:
            return await self.call("EVALSHA", _script_digest(script), *with_prefix, timeout_seconds=timeout_seconds)
        except NoScriptError:
            return await self.call("EVAL", script, *with_prefix, timeout_seconds=timeout_seconds)

    def raise_if_error(self, reply: object) -> None:
        """Raise `StoreDownError` if one of the replies of `call_together` is an error."""
        if isinstance(reply, Exception):
            raise StoreDownError(describe_error(reply, self._location, was_reached=True))

    async def reconnect(self) -> None:
        """Find the primary, and close the connections that an outage may have left dead. Raises `StoreDownError`."""
        try:
            primary = await self._discovery.find_primary()
        except StoreDownError as error:
            self.failure = error.reason
            raise
        old_pools = (self._for_requests, self._for_background)
        has_moved = primary.address != self._primary.address
        self._primary = primary
        self._checked_at = time.monotonic()
        if has_moved:
            self._open_pools()
        for redis in old_pools:
            with suppress(RedisError, OSError):  # The end of a TLS session waits for the other side.
                async with asyncio.timeout(_DISCONNECT_TIMEOUT_S):
                    await redis.connection_pool.disconnect(inuse_connections=has_moved)

    def watch_primary(self) -> None:
        """Ask the sentinels now and then, in the background, since a primary that they have replaced may not know it.

        A cluster's node says so itself.
        """
        if self._location.topology == "sentinel":
            self._start_check_if_due()

    async def count_replicas(self) -> int:
        """Return how many replicas must have a write before it counts as safe from a failover."""
        if self._location.replicas is not None:
            return self._location.replicas
        if self._location.topology != "single" and not self.failure:
            self._start_check_if_due()
            if self._check:
                await asyncio.wait([self._check], timeout=_CHECK_WAIT_S)
        return 1 if self._primary.has_replica else 0

    async def aclose(self) -> None:
        """Close all connections."""
        if self._check:
            self._check.cancel()
            await asyncio.wait([self._check])
        await self._for_requests.aclose()
        await self._for_background.aclose()
        await self._discovery.aclose()

    def _open_pools(self) -> None:
        url = self._location.server_url(self._primary.address)
        self._for_requests = _open_pool(url, _REQUEST_CONNECTIONS)
        self._for_background = _open_pool(url, _BACKGROUND_CONNECTIONS)

    def _start_check_if_due(self) -> None:
        is_running = self._check is not None and not self._check.done()
        if not is_running and time.monotonic() - self._checked_at >= _CHECK_INTERVAL_S:
            self._check = asyncio.create_task(self._check_primary())

    async def _check_primary(self) -> None:
        """Find the primary anew, and set `failure` if it is another server."""
        with suppress(StoreDownError):  # A primary that answers is of use even if nobody vouches for it.
            primary = await self._discovery.find_primary()
            if primary.address == self._primary.address:
                self._primary = primary
            else:
                self.failure = "another server has become the primary"
        self._checked_at = time.monotonic()

    async def _send(self, send: Callable[[Any], Any], timeout_seconds: float | None, reconnecting: bool) -> Any:
        """Call `send` with a pool, within the timeout. An error sets `failure`, unless it is this process's own."""
        if self.failure and not reconnecting:
            raise StoreDownError(self.failure)
        redis = self._for_requests
        if timeout_seconds is None:
            redis = self._for_background
            timeout_seconds = _DEFAULT_TIMEOUT_S
        try:
            # redis-py closes a connection whose command is cancelled, so no reply reaches the next caller.
            async with asyncio.timeout(timeout_seconds):
                reply = await send(redis)
        except NoScriptError:
            raise
        except (RedisError, OSError) as error:
            trouble = own_trouble(error)
            if trouble is not None:  # Redis is well, and the connections that are open go on working.
                log_own_trouble(trouble, "no new connection to the state store can be opened")
                raise StoreDownError(str(error), own_trouble=trouble) from None
            self.failure = describe_error(error, self._location, was_reached=self._was_reached)
            raise StoreDownError(self.failure) from None
        self._was_reached = True
        return reply


def _open_pool(url: str, max_connections: int) -> Redis:
    try:
        pool = BlockingConnectionPool.from_url(
            url, max_connections=max_connections, timeout=None, retry=Retry(NoBackoff(), 0), protocol=2
        )
        # Each call has its own timeout. redis-py's uses `asyncio.wait_for`, which in Python 3.11 can lose a task's
        # cancellation, so that a background loop never ends.
        pool.connection_kwargs["socket_timeout"] = None
        pool.make_connection()  # type: ignore[no-untyped-call]  # This checks the URL's options.
    except (ValueError, TypeError, RedisError) as error:
        raise StoreFormatError(f"its URL is not valid: {error}") from None
    return Redis.from_pool(pool)


@cache
def _script_digest(script: str) -> str:
    return sha1(script.encode(), usedforsecurity=False).hexdigest()
