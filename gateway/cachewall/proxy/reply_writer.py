"""Passing a reply's encoded events on to the client. `hold.py` has the writer that delays them."""

import asyncio
from collections.abc import Awaitable, Callable

from cachewall.calls.relay import Ending
from cachewall.dialects.replies import ReplyBuilder, ReplyEncoder
from cachewall.proxy.downstream import Downstream
from cachewall.sharing.resources import Resources

Attempts = Callable[[], Awaitable[Ending]]

_USAGE_WAIT_S = 0.5


class ReplyWriter:
    """Writes each piece of one model's reply to the client as it comes."""

    gathers = False  # Whether the builder must keep the stream back, and give all of its choices at the end.
    delays_opening = True  # Whether the events that precede the first token should come here only with it.

    def __init__(self, client: Downstream) -> None:
        self.begun = False  # Some of a reply has come, so the call cannot be tried again.
        self.resources = client.resources  # with which the reply is read
        self._client = client
        self._builder: ReplyBuilder | None = None
        self._first_token_out = asyncio.Event()  # The client has had the first token, or could have had it.

    @property
    def output_tokens(self) -> int:
        """An estimate of the tokens that the upstream has generated so far."""
        return self._builder.output_tokens if self._builder else 0

    async def deliver(self, attempts: Attempts) -> Ending:
        """Run `attempts`, which write here, and return their ending once all before it has been passed on."""
        try:
            return await attempts()
        finally:
            self._first_token_out.set()  # After a failure none will come, and `linger` must not wait for it.

    def start_attempt(self, builder: ReplyBuilder, encoder: ReplyEncoder) -> None:
        """Say which builder and encoder the writes from now on come from."""
        self._builder = builder
        self._client.encoder = encoder

    async def write(self, events: bytes, builder: ReplyBuilder) -> None:
        """Take a stream's next events. They are not sent if the builder is assembling a whole reply from them."""
        if builder.has_first_token:
            self._first_token_out.set()
        if events and not builder.context.assemble:
            self.begun = True
            await self._client.write_events(events, builder.output_tokens)

    async def wait_until_end_is_due(self) -> Resources:
        """Wait until long work on a reply that has all arrived may begin, and return the resources for it."""
        return self._client.resources

    def note_whole_reply(self, size_bytes: int) -> None:
        """Take note of a reply that came all at once. It does nothing unless the reply is held."""

    async def linger(self, *, for_first_token: bool) -> None:
        """Wait, once the client has left, until the upstream request may be cancelled."""
        if for_first_token:
            await self._first_token_out.wait()
        if self._builder and self._builder.only_usage_left:  # so that the ledger gets the true counts
            await asyncio.sleep(_USAGE_WAIT_S)
