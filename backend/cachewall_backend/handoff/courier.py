"""A decode worker's side: it carries out the transfers that the scheduler begins.

A piece lands only from `_move`, and a transfer is handed back only once no `_move` of it is left. So a cancellation
or a timeout fails the request at once, and frees nothing. A peer that hangs is fenced off: its channel is closed, and
what it may yet send goes to a buffer that nobody reads.
"""

import asyncio
import hashlib
import logging
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import aiohttp
from torch import Tensor

from cachewall_backend.engine.engine import Engine
from cachewall_backend.engine.transfer import Transfer, broken
from cachewall_backend.handoff.channel import checksum_of
from cachewall_backend.handoff.messages import PING_EVERY_S, Erase, Order, Prefilled, Pull, Sending, piece_tokens
from cachewall_backend.handoff.peer import Pair, Peer, RefusedError
from cachewall_backend.memory.layout import Span
from cachewall_backend.memory.store import OwnershipError
from cachewall_backend.memory.transit import land
from cachewall_backend.states import TransferState
from cachewall_wire.errors import ApiError

log = logging.getLogger(__name__)

TRANSFER_TIMEOUT_S = 900.0  # with the wait in the prefill worker's queue
_LOAD_SLACK = 2  # transfers by which the worker that has a partition's prefixes may be busier than the idlest


class Courier:
    def __init__(self, engine: Engine, urls: Sequence[str], api_key: str, address: str) -> None:
        self._engine = engine
        self._address = address
        self._own_length = engine.capacity.max_model_len
        self._session = aiohttp.ClientSession(
            headers={"authorization": f"Bearer {api_key}"},
            connector=aiohttp.TCPConnector(limit=0, use_dns_cache=False),  # --max-running bounds them
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        self.peers = [Peer(url, self._session) for url in urls]
        self._carrying: dict[Transfer, asyncio.Task[None]] = {}
        self._deadlines: dict[Transfer, tuple[asyncio.Timeout, Pair]] = {}
        engine.scheduler.transfer_prefix = secrets.token_hex(8)
        loop = asyncio.get_running_loop()
        engine.on_transfer = lambda transfer, is_new: loop.call_soon_threadsafe(self._notice, transfer, is_new)

    @property
    def joined(self) -> int:
        return sum(peer.pair is not None for peer in self.peers)

    async def watch(self) -> None:
        """Join each prefill worker, and join it again after a restart. When this ends, no write is in flight."""
        try:
            await asyncio.gather(*map(self._watch, self.peers))
        finally:
            for peer in self.peers:
                peer.leave()
            await self._session.close()
            await asyncio.gather(*self._carrying.values())

    async def erase(self, owner: str) -> int:
        """On every prefill worker, joined or not. Raises if any of them could not."""
        asked = (peer.ask("/erase", Erase(owner), dict[str, int]) for peer in self.peers)
        answers = await asyncio.gather(*asked, return_exceptions=True)
        if failed := [peer.url for peer, one in zip(self.peers, answers, strict=True) if not isinstance(one, dict)]:
            raise ApiError("overloaded", f"It was erased here, but not on {', '.join(failed)}.")
        return sum(answer.get("erased_pages", 0) for answer in answers if isinstance(answer, dict))

    async def _watch(self, peer: Peer) -> None:
        while True:
            await peer.keep_joined(self._engine, self._address)
            self._advertise()
            for deadline, pair in list(self._deadlines.values()):
                if pair.channel.closed and not deadline.expired():
                    deadline.reschedule(0)
            await asyncio.sleep(PING_EVERY_S)

    def _advertise(self) -> None:
        least = min([self._own_length, *(peer.max_model_len for peer in self.peers if peer.max_model_len)])
        if least != self._engine.capacity.max_model_len:
            log.info("max_model_len is now %d, the least of all workers", least)
            self._engine.capacity = replace(self._engine.capacity, max_model_len=least)

    def _notice(self, transfer: Transfer, is_new: bool) -> None:
        if is_new:
            self._carrying[transfer] = asyncio.create_task(self._carry(transfer))
        elif transfer in self._deadlines and not (deadline := self._deadlines[transfer][0]).expired():
            deadline.reschedule(0)

    async def _carry(self, transfer: Transfer) -> None:
        moves: list[asyncio.Task[None]] = []
        try:
            await self._fetch_anywhere(transfer, moves)
        except ApiError as error:
            # Only what a tenant can act on is passed as the other worker said it.
            passed = not isinstance(error, RefusedError) or error.code in ("context_length_exceeded", "overloaded")
            self._engine.give_up(transfer, error if passed else broken("the prefill worker refused it"))
        finally:
            await asyncio.gather(*moves, return_exceptions=True)
            transfer.end()
            self._engine.hand_back(transfer)
            del self._carrying[transfer]

    async def _fetch_anywhere(self, transfer: Transfer, moves: list[asyncio.Task[None]]) -> None:
        """Until one worker has prefilled it, another may be asked."""
        untried, failure = list(self.peers), broken("no prefill worker has joined")
        give_up_at = asyncio.get_running_loop().time() + TRANSFER_TIMEOUT_S
        while transfer.wanted and transfer.state is TransferState.ORDERED and (chosen := _choose(untried, transfer)):
            untried.remove(chosen[0])
            try:
                return await self._fetch(*chosen, transfer, moves, give_up_at)
            except ApiError as error:
                failure = error
        raise failure

    async def _fetch(
        self, peer: Peer, pair: Pair, transfer: Transfer, moves: list[asyncio.Task[None]], give_up_at: float
    ) -> None:
        order = Order(pair.name, transfer.id, transfer.tokens, *transfer.partition, transfer.owner)
        peer.open_transfers += 1
        try:
            async with asyncio.timeout_at(give_up_at) as deadline:
                self._deadlines[transfer] = deadline, pair
                async with peer.asking("/handoff/order", order, Prefilled, None) as prefilled:
                    transfer.prefilled(prefilled.cached_tokens)
                    while not transfer.is_complete:
                        moves[:] = [asyncio.create_task(self._move(peer, pair, transfer))]
                        await asyncio.shield(moves[0])  # A piece cut off in the channel would cost the whole pair.
        except TimeoutError:
            raise broken("the prefill worker is gone, or took too long") from None
        finally:
            del self._deadlines[transfer]
            peer.open_transfers -= 1

    async def _move(self, peer: Peer, pair: Pair, transfer: Transfer) -> None:
        piece, data = transfer.next_piece(piece_tokens(self._engine)), self._engine.store.data
        async with pair.turn:
            if not transfer.wanted or pair.channel.closed:
                raise broken("the prefill worker is gone")
            values = data.new_zeros(len(data), piece.end - piece.start, data.shape[-1])
            try:
                sending = await peer.ask("/handoff/pull", Pull(pair.name, transfer.id, piece.start, piece.end), Sending)
                if sending.manifest.end - sending.manifest.start != piece.end - piece.start:
                    raise broken("a piece has the wrong length")
                await pair.channel.receive(values)
            except ApiError as error:
                if not isinstance(error, RefusedError):  # Nobody knows what is left in the channel.
                    pair.channel.close()
                raise
        await asyncio.to_thread(self._land, transfer, piece, sending, values)

    def _land(self, transfer: Transfer, piece: Span, sending: Sending, values: Tensor) -> None:
        landed_tokens = 0
        try:
            transfer.begin_write(piece, sending.manifest, checksum_of(values, sending.checksum_key))
            try:
                with suppress(OwnershipError):
                    land(self._engine.store, piece, values)
                    landed_tokens = piece.end - piece.start
            finally:
                transfer.end_write(landed_tokens)
        finally:
            values.zero_()
        if not landed_tokens:
            self._engine.counts["ownership_violations"] += 1
            raise ApiError("kv_ownership_violation", "A page's stamp disagrees with the block table.")


def _choose(peers: list[Peer], transfer: Transfer) -> tuple[Peer, Pair] | None:
    joined = [(peer, pair) for peer in peers if (pair := peer.pair)]
    most = min((peer.open_transfers for peer, _ in joined), default=0) + _LOAD_SLACK

    def rank(peer: Peer) -> tuple[bool, bool, bytes]:
        weight = hashlib.sha256(transfer.span.partition + peer.url.encode()).digest()
        return len(transfer.tokens) >= (peer.max_model_len or 0), peer.open_transfers > most, weight

    return min(joined, key=lambda one: rank(one[0]), default=None)
