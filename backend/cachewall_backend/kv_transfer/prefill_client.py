"""A decode worker's client for one prefill worker."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import TypeVar

import aiohttp
import msgspec

from cachewall_backend.engine.engine import Engine
from cachewall_backend.engine.transfer import transfer_failed
from cachewall_backend.kv_transfer.channel import TIMEOUT, Channel
from cachewall_backend.kv_transfer.messages import JoinReply, JoinRequest, Ping, kv_layout
from cachewall_wire.errors import STATUS, ApiError

ReplyMessage = TypeVar("ReplyMessage")

log = logging.getLogger(__name__)

_MAX_REPLY_BYTES = 64 * 1024
_CONNECT_TIMEOUT_S = 5


class RefusedError(ApiError):
    """The prefill worker replied with an error, so it did nothing. After any other error, that is not known."""


class _ErrorDetail(msgspec.Struct):
    code: str
    message: str


@dataclass
class Pair:
    """A session between this worker and a prefill worker. After a failure or a restart, they form a new one."""

    id: str
    channel: Channel
    channel_lock: asyncio.Lock = field(default_factory=asyncio.Lock)  # One piece is in the channel at a time.


class PrefillClient:
    """Keeps a pair with one prefill worker alive, and sends it control messages."""

    def __init__(self, url: str, session: aiohttp.ClientSession) -> None:
        self.url = url
        self.max_model_len: int | None = None  # It stays known while the worker is down.
        self.open_transfers = 0
        self._session = session
        self._pair: Pair | None = None
        self._last_logged_error = ""

    @property
    def pair(self) -> Pair | None:
        """The present pair, or None if the worker is not joined."""
        if self._pair is None or self._pair.channel.closed:
            return None
        return self._pair

    async def ping_or_join(self, engine: Engine, address: str) -> None:
        """Ping the worker if it is joined, and join it if not. A failure closes the pair, and is logged once."""
        try:
            if pair := self.pair:
                await self.call("/handoff/ping", Ping(pair.id), Ping)
            else:
                await self._join(engine, address)
        except ApiError as error:
            self.close_pair()
            if error.message != self._last_logged_error:
                log.warning("the prefill worker %s is not in use: %s", self.url, error.message)
            self._last_logged_error = error.message

    def close_pair(self) -> None:
        """Close the channel to the worker, if there is one."""
        if self._pair:
            self._pair.channel.close()

    async def call(self, path: str, message: object, reply_type: type[ReplyMessage]) -> ReplyMessage:
        """Send a control message, and return its reply."""
        async with self.open_call(path, message, reply_type, timeout_s=TIMEOUT.total_seconds()) as reply:
            return reply

    @asynccontextmanager
    async def open_call(
        self, path: str, message: object, reply_type: type[ReplyMessage], *, timeout_s: float | None
    ) -> AsyncIterator[ReplyMessage]:
        """Send a control message and yield the response's first line. The connection stays open during the block."""
        body = msgspec.json.encode(message)
        timeout = aiohttp.ClientTimeout(total=timeout_s, connect=_CONNECT_TIMEOUT_S)
        url = self.url + path
        try:
            async with self._session.post(url, data=body, timeout=timeout, allow_redirects=False) as response:
                line = await response.content.readline()
                reply_json = line[:_MAX_REPLY_BYTES].removeprefix(b"data: ")
                if response.status != 200:
                    raise _parse_refusal(reply_json)
                yield msgspec.json.decode(reply_json, type=reply_type)
        except (aiohttp.ClientError, TimeoutError):
            raise transfer_failed("the prefill worker does not answer") from None
        except (ValueError, KeyError):
            raise transfer_failed("the prefill worker's answer cannot be read") from None

    async def _join(self, engine: Engine, address: str) -> None:
        reply = await self.call("/handoff/join", JoinRequest(kv_layout(engine)), JoinReply)
        channel = Channel(engine.model.device, address)
        await channel.connect(reply.pair, reply.host, reply.port)
        self._pair = Pair(reply.pair, channel)
        self.max_model_len = reply.max_model_len
        self._last_logged_error = ""
        log.info("joined the prefill worker %s, which takes %d tokens", self.url, reply.max_model_len)


def _parse_refusal(body: bytes) -> RefusedError:
    detail = msgspec.json.decode(body, type=dict[str, _ErrorDetail])["error"]
    if detail.code in STATUS:
        return RefusedError(detail.code, detail.message)
    return RefusedError("kv_transfer_failed", detail.message)
