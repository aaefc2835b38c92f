"""The routes that operators and other workers call: erasing an owner, and the control messages of KV transfer."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request as HttpRequest

from cachewall_backend.engine.engine import Engine
from cachewall_backend.kv_transfer.messages import (
    EraseRequest,
    JoinRequest,
    Ping,
    PrefillReply,
    PrefillRequest,
    PullRequest,
)
from cachewall_backend.kv_transfer.receiver import KVReceiver
from cachewall_backend.kv_transfer.sender import KVSender
from cachewall_wire.body import read_body
from cachewall_wire.disconnect import UntilClientLeaves
from cachewall_wire.errors import invalid
from cachewall_wire.reply import Reply, event

Handler = Callable[[HttpRequest, Reply], Awaitable[None]]
Message = TypeVar("Message")


def control_routes(
    engine: Engine, sender: KVSender | None, receiver: KVReceiver | None
) -> dict[tuple[str, str], Handler]:
    """Return the handlers by method and path. A prefill worker has a `sender`, and a decode worker a `receiver`."""
    routes = {("POST", "/erase"): _json_handler(EraseRequest, partial(_erase, engine, receiver))}
    if sender:
        routes["POST", "/handoff/join"] = _json_handler(JoinRequest, sender.join)
        routes["POST", "/handoff/ping"] = _json_handler(Ping, sender.ping)
        routes["POST", "/handoff/pull"] = _json_handler(PullRequest, sender.pull)
        routes["POST", "/handoff/order"] = partial(_prefill, sender)
    return routes


async def _erase(engine: Engine, receiver: KVReceiver | None, message: EraseRequest) -> dict[str, int]:
    """Erase an owner here and, from a decode worker, on its prefill workers too."""
    erasing = engine.call_between_steps(partial(engine.erase, message.cache_owner))
    erased_pages = await asyncio.wrap_future(erasing)
    if receiver:
        erased_pages += await receiver.erase(message.cache_owner)
    return {"erased_pages": erased_pages}


async def _prefill(sender: KVSender, http: HttpRequest, reply: Reply) -> None:
    """Compute a prompt for a decode worker, and hold its pages for as long as the connection is open."""
    message = await _read_message(http, PrefillRequest)
    with UntilClientLeaves(http.receive):
        async with sender.prefill(message) as cached_tokens:
            await reply.events(event(PrefillReply(cached_tokens)))
            await asyncio.Future()  # until the decode worker hangs up, or goes silent


def _json_handler(message_type: type[Message], respond: Callable[[Message], Awaitable[Any]]) -> Handler:
    """Make a handler of a function that takes a message and returns the reply's body."""

    async def handler(http: HttpRequest, reply: Reply) -> None:
        message = await _read_message(http, message_type)
        await reply.json(await respond(message))

    return handler


async def _read_message(http: HttpRequest, message_type: type[Message]) -> Message:
    try:
        body = await read_body(http.scope, http.receive)
        return msgspec.json.decode(body, type=message_type)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise invalid(f"{error!s:.300}.") from None
