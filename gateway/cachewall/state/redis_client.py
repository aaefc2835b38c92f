"""A Redis client with timeouts and a circuit breaker."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from hashlib import sha1
from typing import Any

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import NoScriptError, RedisError

from cachewall.state.store import StoreDownError, StoreFormatError
from cachewall_wire.own_troubles import log_own_trouble, own_trouble

_DEFAULT_TIMEOUT_S = 5.0
_DISCONNECT_TIMEOUT_S = 1.0
_REQUEST_CONNECTIONS = 32
_BACKGROUND_CONNECTIONS = 4


class RedisClient:
    """Sends commands to Redis, and turns every failure into `StoreDownError`.

    After one failure every call fails at once, until the owner clears `failure`. So an outage delays few requests.

    A call that a tenant's request waits for gives a timeout of its own. All other calls have separate connections, so
    that they never queue behind requests.
    """

    def __init__(self, url: str) -> None:
        self._for_requests = _open_pool(url, _REQUEST_CONNECTIONS)
        self._for_background = _open_pool(url, _BACKGROUND_CONNECTIONS)
        self.failure: str | None = "it has not been reached yet"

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
        try:
            return await self.call("EVALSHA", _script_digest(script), 0, *arguments, timeout_seconds=timeout_seconds)
        except NoScriptError:
            return await self.call("EVAL", script, 0, *arguments, timeout_seconds=timeout_seconds)

    async def drop_idle_connections(self) -> None:
        """Close the pooled connections that are not in use, which an outage may have left dead."""
        for redis in (self._for_requests, self._for_background):
            with suppress(TimeoutError):  # The end of a TLS session waits for the other side.
                async with asyncio.timeout(_DISCONNECT_TIMEOUT_S):
                    await redis.connection_pool.disconnect(inuse_connections=False)

    async def aclose(self) -> None:
        """Close all connections."""
        await self._for_requests.aclose()
        await self._for_background.aclose()

    async def _send(self, send: Callable[[Any], Any], timeout_seconds: float | None, reconnecting: bool) -> Any:
        if self.failure and not reconnecting:
            raise StoreDownError(self.failure)
        redis = self._for_requests
        if timeout_seconds is None:
            redis = self._for_background
            timeout_seconds = _DEFAULT_TIMEOUT_S
        try:
            # redis-py closes a connection whose command is cancelled, so no reply reaches the next caller.
            async with asyncio.timeout(timeout_seconds):
                return await send(redis)
        except NoScriptError:
            raise
        except (RedisError, OSError) as error:
            trouble = own_trouble(error)
            if trouble is not None:  # Redis is well, and the connections that are open go on working.
                log_own_trouble(trouble, "no new connection to the state store can be opened")
                raise StoreDownError(str(error), own_trouble=trouble) from None
            self.failure = str(error) or "it did not answer in time"
            raise StoreDownError(self.failure) from None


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
