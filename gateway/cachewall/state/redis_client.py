"""A Redis client with timeouts and a circuit breaker."""

import asyncio
from functools import cache
from hashlib import sha1
from typing import Any

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import NoScriptError, RedisError

from cachewall.state.store import StoreDownError, StoreFormatError

_DEFAULT_TIMEOUT_S = 5.0
_MAX_CONNECTIONS = 32


class RedisClient:
    """Sends commands to Redis, and turns every failure into `StoreDownError`.

    After one failure every call fails at once, until the owner clears `failure`. So an outage delays few requests.
    """

    def __init__(self, url: str) -> None:
        try:
            pool = BlockingConnectionPool.from_url(
                url, max_connections=_MAX_CONNECTIONS, timeout=None, retry=Retry(NoBackoff(), 0), protocol=2
            )
            pool.make_connection()  # type: ignore[no-untyped-call]  # This checks the URL's options.
        except (ValueError, TypeError, RedisError) as error:
            raise StoreFormatError(f"its URL is not valid: {error}") from None
        self._redis = Redis.from_pool(pool)
        self.failure: str | None = "it has not been reached yet"

    async def call(
        self, *command: object, timeout_seconds: float = _DEFAULT_TIMEOUT_S, reconnecting: bool = False
    ) -> Any:
        """Send one command and return its reply. With `reconnecting`, it is sent even after a failure."""
        if self.failure and not reconnecting:
            raise StoreDownError(self.failure)
        try:
            # redis-py closes a connection whose command is cancelled, so no reply reaches the next caller.
            async with asyncio.timeout(timeout_seconds):
                return await self._redis.execute_command(*command)  # type: ignore[no-untyped-call]
        except NoScriptError:
            raise
        except (RedisError, OSError) as error:
            self.failure = str(error) or "it did not answer in time"
            raise StoreDownError(self.failure) from None

    async def run_script(self, script: str, *arguments: object, timeout_seconds: float = _DEFAULT_TIMEOUT_S) -> Any:
        """Run a Lua script by its digest, and send its text only if Redis does not have it."""
        try:
            return await self.call("EVALSHA", _script_digest(script), 0, *arguments, timeout_seconds=timeout_seconds)
        except NoScriptError:
            return await self.call("EVAL", script, 0, *arguments, timeout_seconds=timeout_seconds)

    async def drop_idle_connections(self) -> None:
        """Close the pooled connections that are not in use, which an outage may have left dead."""
        await self._redis.connection_pool.disconnect(inuse_connections=False)

    async def aclose(self) -> None:
        """Close all connections."""
        await self._redis.aclose()


@cache
def _script_digest(script: str) -> str:
    return sha1(script.encode(), usedforsecurity=False).hexdigest()
