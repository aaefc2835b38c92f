"""The decode worker's side of KV transfer: it carries out the transfers that the scheduler begins.

Only `_pull_piece` writes to the pages, and a transfer's pages go back to the scheduler only once no `_pull_piece` of it
is running. So a cancellation or a timeout fails the request at once, and frees nothing. A prefill worker that hangs is
fenced off: its channel is closed, and what it may yet send goes to a buffer that nobody reads.
"""

import asyncio
import hashlib
import logging
import secrets
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import aiohttp
from torch import Tensor

from cachewall_backend.engine.engine import Engine
from cachewall_backend.engine.transfer import Transfer, transfer_failed
from cachewall_backend.kv_transfer.checksum import checksum_of
from cachewall_backend.kv_transfer.messages import (
    PING_EVERY_S,
    EraseRequest,
    PrefillReply,
    PrefillRequest,
    PullReply,
    PullRequest,
    ownership_violation,
    piece_tokens,
)
from cachewall_backend.kv_transfer.piece_budget import worker_budget
from cachewall_backend.kv_transfer.prefill_client import Pair, PrefillClient, RefusedError
from cachewall_backend.memory.copying import copy_in
from cachewall_backend.memory.layout import PAGE_TOKENS, Span
from cachewall_backend.memory.store import OwnershipError
from cachewall_backend.states import TransferState
from cachewall_wire.errors import ApiError

log = logging.getLogger(__name__)

TRANSFER_TIMEOUT_S = 900.0  # with the wait in the prefill worker's queue
_LOAD_SLACK_TRANSFERS = 2  # by which the worker that has a partition's prefixes may be busier than the idlest
_FORWARDED_CODES = ("context_length_exceeded", "overloaded")  # the refusals that a tenant can act on


class _Source(NamedTuple):
    """A joined prefill worker."""

    client: PrefillClient
    pair: Pair


class _Attempt(NamedTuple):
    """A transfer's try at one prefill worker, with the timeout that ends it."""

    pair: Pair
    timeout: asyncio.Timeout

    def abort(self) -> None:
        if not self.timeout.expired():
            self.timeout.reschedule(0)


@dataclass
class _Job:
    """A transfer, and the pulls of its pieces, which may outlive the attempt that began them."""

    transfer: Transfer
    pulls: list[asyncio.Task[None]] = field(default_factory=list)


class KVReceiver:
    """Has prefill workers compute a decode worker's prompts, and writes the KV that they send to its pages."""

    def __init__(self, engine: Engine, urls: Sequence[str], api_key: str, address: str) -> None:
        self._engine = engine
        self._address = address
        self._own_max_model_len = engine.capacity.max_model_len
        self._session = aiohttp.ClientSession(
            headers={"authorization": f"Bearer {api_key}"},
            connector=aiohttp.TCPConnector(limit=0, use_dns_cache=False),  # --max-running bounds the connections
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        self._clients = [PrefillClient(url, self._session) for url in urls]
        self._tasks: dict[Transfer, asyncio.Task[None]] = {}
        self._attempts: dict[Transfer, _Attempt] = {}
        self._budget = worker_budget()

        loop = asyncio.get_running_loop()
        engine.scheduler.transfer_id_prefix = secrets.token_hex(8)
        engine.on_transfer_started = lambda transfer: loop.call_soon_threadsafe(self._start_transfer, transfer)
        engine.on_transfer_unwanted = lambda transfer: loop.call_soon_threadsafe(self._abort_transfer, transfer)

    @property
    def joined_workers(self) -> int:
        """The number of prefill workers that can be used now."""
        return len(_joined(self._clients))

    async def run(self) -> None:
        """Keep every prefill worker joined, until cancelled. When this ends, no write is in flight."""
        try:
            await asyncio.gather(*(self._keep_joined(client) for client in self._clients))
        finally:
            for client in self._clients:
                client.close_pair()
            await self._session.close()
            await asyncio.gather(*self._tasks.values())

    async def erase(self, owner: str) -> int:
        """Erase an owner on every prefill worker, joined or not, and return how many pages. Raises if any could not."""
        calls = [client.call("/erase", EraseRequest(owner), dict[str, int]) for client in self._clients]
        replies = await asyncio.gather(*calls, return_exceptions=True)
        erased_pages = 0
        failed_urls = []
        for client, reply in zip(self._clients, replies, strict=True):
            if isinstance(reply, dict):
                erased_pages += reply.get("erased_pages", 0)
            else:
                failed_urls.append(client.url)
        if failed_urls:
            raise ApiError("overloaded", f"It was erased here, but not on {', '.join(failed_urls)}.")
        return erased_pages

    async def _keep_joined(self, client: PrefillClient) -> None:
        while True:
            await client.ping_or_join(self._engine, self._address)
            self._update_max_model_len()
            for attempt in list(self._attempts.values()):
                if attempt.pair.channel.closed:
                    attempt.abort()
            await asyncio.sleep(PING_EVERY_S)

    def _update_max_model_len(self) -> None:
        """Make the engine advertise and admit only what every worker can hold."""
        known_lengths = [client.max_model_len for client in self._clients if client.max_model_len]
        shortest = min([self._own_max_model_len, *known_lengths])
        if shortest != self._engine.capacity.max_model_len:
            log.info("max_model_len is now %d, the least of all workers", shortest)
            self._engine.capacity = replace(self._engine.capacity, max_model_len=shortest)

    def _start_transfer(self, transfer: Transfer) -> None:
        self._tasks[transfer] = asyncio.create_task(self._run_transfer(transfer))

    def _abort_transfer(self, transfer: Transfer) -> None:
        if transfer in self._attempts:
            self._attempts[transfer].abort()

    async def _run_transfer(self, transfer: Transfer) -> None:
        """Fetch a prompt's KV or fail its request, and give the pages back once nothing can write to them."""
        job = _Job(transfer)
        try:
            await self._fetch_from_any(job)
        except ApiError as error:
            self._engine.fail_transfer(transfer, _error_for_tenant(error))
        finally:
            await asyncio.gather(*job.pulls, return_exceptions=True)
            transfer.end()
            self._engine.end_transfer(transfer)
            del self._tasks[transfer]

    async def _fetch_from_any(self, job: _Job) -> None:
        """Try the prefill workers in turn. Once one has computed the prompt, no other is asked."""
        transfer = job.transfer
        untried = list(self._clients)
        last_error = transfer_failed("no prefill worker has joined")
        deadline = asyncio.get_running_loop().time() + TRANSFER_TIMEOUT_S
        while transfer.wanted and transfer.state is TransferState.REQUESTED:
            source = _choose_source(untried, transfer)
            if source is None:
                break
            untried.remove(source.client)
            try:
                return await self._fetch_from(source, job, deadline)
            except ApiError as error:
                last_error = error
        raise last_error

    async def _fetch_from(self, source: _Source, job: _Job, deadline: float) -> None:
        """Have one worker compute the prompt, and pull its pieces while that worker keeps the pages."""
        client, pair = source
        transfer = job.transfer
        request = PrefillRequest(
            pair=pair.id,
            transfer=transfer.id,
            tokens=transfer.tokens,
            partition=transfer.partition.root,
            lasting=transfer.partition.cacheable,
            owner=transfer.owner,
            public=transfer.partition.public,
        )
        client.open_transfers += 1
        try:
            async with asyncio.timeout_at(deadline) as timeout:
                self._attempts[transfer] = _Attempt(pair, timeout)
                async with client.open_call("/handoff/order", request, PrefillReply, timeout_s=None) as reply:
                    transfer.begin_pulling(reply.cached_tokens)
                    await self._pull_pieces(source, job)
        except TimeoutError:
            raise transfer_failed("the prefill worker is gone, or took too long") from None
        finally:
            del self._attempts[transfer]
            client.open_transfers -= 1

    async def _pull_pieces(self, source: _Source, job: _Job) -> None:
        """Pull the pieces two at a time, so that one travels while the one before is checked and written.

        The pulls are shielded, since a piece cut off in the channel would cost the whole pair.
        """
        previous = None
        for piece in job.transfer.pieces_left(piece_tokens(self._engine)):
            pull = asyncio.create_task(self._pull_piece(source, job.transfer, piece, previous))
            job.pulls.append(pull)
            if previous is not None:
                await asyncio.shield(previous)
            previous = pull
        if previous is not None:
            await asyncio.shield(previous)

    async def _pull_piece(
        self, source: _Source, transfer: Transfer, piece: Span, previous: asyncio.Task[None] | None
    ) -> None:
        """Receive a piece into a buffer of its own, and write it to the pages if the previous one has been written.

        The buffer is zeroed whatever happens.
        """
        kv = self._engine.model.config.kv
        shape = (kv.layers, len(piece.written_pages), PAGE_TOKENS, kv.width)
        with ExitStack() as held:
            async with source.pair.channel_lock:
                await self._budget.acquire()  # under the lock, so that no piece gets a place before the previous one
                held.callback(self._budget.release)
                if not transfer.wanted or source.pair.channel.closed:
                    raise transfer_failed("the prefill worker is gone")
                buffer = await asyncio.to_thread(self._engine.store.data.new_zeros, shape)
                try:
                    reply = await _receive_piece(source, transfer, piece, buffer)
                except BaseException:
                    buffer.zero_()
                    raise
            try:
                if previous is not None:
                    await previous
                await asyncio.to_thread(self._write_piece, transfer, piece, reply, buffer)
            finally:
                await asyncio.to_thread(buffer.zero_)

    def _write_piece(self, transfer: Transfer, piece: Span, reply: PullReply, buffer: Tensor) -> None:
        """Check a piece against its manifest, and copy it to the pages."""
        written_tokens = 0
        transfer.begin_write(piece, reply.manifest, checksum_of(buffer, reply.checksum_key))
        try:
            with suppress(OwnershipError):
                copy_in(self._engine.store, piece, buffer)
                written_tokens = piece.length
        finally:
            transfer.end_write(written_tokens)
        if not written_tokens:
            self._engine.counts["ownership_violations"] += 1
            raise ownership_violation()


async def _receive_piece(source: _Source, transfer: Transfer, piece: Span, buffer: Tensor) -> PullReply:
    """Ask for a piece, and fill the buffer with it. The caller holds the channel's lock."""
    client, pair = source
    request = PullRequest(pair=pair.id, transfer=transfer.id, start=piece.start, end=piece.end)
    try:
        reply = await client.call("/handoff/pull", request, PullReply)
        if reply.manifest.end - reply.manifest.start != piece.length:
            raise transfer_failed("a piece has the wrong length")
        await pair.channel.receive(buffer)
    except ApiError as error:
        if not isinstance(error, RefusedError):  # Nobody knows what is left in the channel.
            pair.channel.close()
        raise
    return reply


def _error_for_tenant(error: ApiError) -> ApiError:
    """Replace a prefill worker's refusal, unless it is one that the tenant can act on."""
    if isinstance(error, RefusedError) and error.code not in _FORWARDED_CODES:
        return transfer_failed("the prefill worker refused it")
    return error


def _joined(clients: list[PrefillClient]) -> list[_Source]:
    sources = []
    for client in clients:
        pair = client.pair
        if pair is not None:
            sources.append(_Source(client, pair))
    return sources


def _choose_source(clients: list[PrefillClient], transfer: Transfer) -> _Source | None:
    """Choose a joined prefill worker, preferring one that can hold the prompt, and then one that is not busy.

    Rendezvous hashing breaks the tie, so that a partition keeps going to the worker that has its prefixes.
    """
    sources = _joined(clients)
    if not sources:
        return None
    max_open_transfers = min(source.client.open_transfers for source in sources) + _LOAD_SLACK_TRANSFERS

    def rank(source: _Source) -> tuple[bool, bool, bytes]:
        client = source.client
        is_too_small = len(transfer.tokens) >= (client.max_model_len or 0)
        is_busy = client.open_transfers > max_open_transfers
        rendezvous_hash = hashlib.sha256(transfer.span.partition + client.url.encode()).digest()
        return is_too_small, is_busy, rendezvous_hash

    return min(sources, key=rank)
