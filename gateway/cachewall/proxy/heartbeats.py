"""Keeping a silent stream open through load balancers."""

import asyncio

from cachewall.proxy.downstream import Downstream


class Heartbeats:
    """While its block runs, sends the dialect's keep-alive whenever a stream has been silent for one interval.

    The intervals count from entry, whatever the upstream does, so a heartbeat's time tells nothing of the cache.
    """

    def __init__(self, client: Downstream, *, streamed: bool) -> None:
        self._client = client
        self._streamed = streamed
        self._writes_seen = 0
        self._timer: asyncio.TimerHandle | None = None
        self._sending: asyncio.Task[None] | None = None

    def __enter__(self) -> None:
        if self._streamed:
            self._start_interval()

    def __exit__(self, *_: object) -> None:
        if self._timer:
            self._timer.cancel()
        if self._sending:
            self._sending.cancel()
        self._timer = None
        self._sending = None

    def _start_interval(self) -> None:
        self._writes_seen = self._client.reply.writes
        interval_s = self._client.snapshot.settings.heartbeat_seconds
        self._timer = asyncio.get_running_loop().call_later(interval_s, self._end_interval)

    def _end_interval(self) -> None:
        was_silent = self._client.reply.writes == self._writes_seen
        is_sending = self._sending is not None and not self._sending.done()
        if was_silent and not is_sending:
            self._sending = asyncio.create_task(self._send())
        self._start_interval()

    async def _send(self) -> None:
        client = self._client
        if not client.reply.open_writes:  # It would land inside an event.
            heartbeat = client.dialect.heartbeat(client.header("x-stainless-lang"), has_output=client.has_output)
            await client.reply.events(heartbeat)
        self._writes_seen = client.reply.writes
