"""A prefill worker, as a decode worker sees it."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import TypeVar

import aiohttp
import msgspec

from cachewall_backend.engine.engine import Engine
from cachewall_backend.engine.transfer import broken
from cachewall_backend.handoff.channel import TIMEOUT, Channel
from cachewall_backend.handoff.messages import Join, Ping, Welcome, layout_of
from cachewall_wire.errors import STATUS, ApiError

Answer = TypeVar("Answer")

log = logging.getLogger(__name__)

_MAX_ANSWER_BYTES = 64 * 1024


class RefusedError(ApiError):
    """The worker said no, so it did nothing. After any other error, that is not known."""


class _Refusal(msgspec.Struct):
    code: str
    message: str


@dataclass
class Pair:
    """One meeting of the two. After a failure or a restart, they form a new one."""

    name: str
    channel: Channel
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)  # One piece is in the channel at a time.


@dataclass(eq=False)
class Peer:
    url: str
    session: aiohttp.ClientSession
    max_model_len: int | None = None  # It stays known while the worker is down.
    open_transfers: int = 0
    _pair: Pair | None = None
    _problem: str = ""

    @property
    def pair(self) -> Pair | None:
        return None if self._pair is None or self._pair.channel.closed else self._pair

    async def keep_joined(self, engine: Engine, address: str) -> None:
        try:
            if pair := self.pair:
                await self.ask("/handoff/ping", Ping(pair.name), Ping)
            else:
                await self._join(engine, address)
        except ApiError as error:
            self.leave()
            if error.message != self._problem:
                log.warning("the prefill worker %s is not in use: %s", self.url, error.message)
            self._problem = error.message

    def leave(self) -> None:
        if self._pair:
            self._pair.channel.close()

    async def ask(self, path: str, message: object, kind: type[Answer]) -> Answer:
        async with self.asking(path, message, kind, TIMEOUT.total_seconds()) as answer:
            return answer

    @asynccontextmanager
    async def asking(
        self, path: str, message: object, kind: type[Answer], limit_s: float | None
    ) -> AsyncIterator[Answer]:
        """Gives the reply's first line, and keeps the connection open."""
        body, timeout = msgspec.json.encode(message), aiohttp.ClientTimeout(total=limit_s, connect=5)
        try:
            async with self.session.post(self.url + path, data=body, timeout=timeout, allow_redirects=False) as reply:
                line = (await reply.content.readline())[:_MAX_ANSWER_BYTES].removeprefix(b"data: ")
                if reply.status != 200:
                    said = msgspec.json.decode(line, type=dict[str, _Refusal])["error"]
                    raise RefusedError(said.code if said.code in STATUS else "kv_transfer_failed", said.message)
                yield msgspec.json.decode(line, type=kind)
        except (aiohttp.ClientError, TimeoutError):
            raise broken("the prefill worker does not answer") from None
        except (ValueError, KeyError):
            raise broken("the prefill worker's answer cannot be read") from None

    async def _join(self, engine: Engine, address: str) -> None:
        welcome = await self.ask("/handoff/join", Join(layout_of(engine)), Welcome)
        await (channel := Channel(engine.model.device, address)).connect(welcome.pair, welcome.host, welcome.port)
        self._pair, self.max_model_len, self._problem = Pair(welcome.pair, channel), welcome.max_model_len, ""
        log.info("joined the prefill worker %s, which takes %d tokens", self.url, welcome.max_model_len)
