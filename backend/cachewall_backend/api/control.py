"""The routes that operators and other workers call: erasing an owner, and the hand-off."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request as HttpRequest

from cachewall_backend.engine.engine import Engine
from cachewall_backend.handoff.courier import Courier
from cachewall_backend.handoff.messages import Erase, Join, Order, Ping, Prefilled, Pull
from cachewall_backend.handoff.supplier import Supplier
from cachewall_wire.body import read_body
from cachewall_wire.disconnect import UntilClientLeaves
from cachewall_wire.errors import invalid
from cachewall_wire.reply import Reply, event

Handler = Callable[[HttpRequest, Reply], Awaitable[None]]
Message = TypeVar("Message")


def control_routes(engine: Engine, role: Courier | Supplier | None) -> dict[tuple[str, str], Handler]:
    async def erase(message: Erase) -> dict[str, int]:
        pages = await asyncio.wrap_future(engine.call(lambda: engine.erase(message.cache_owner)))
        return {"erased_pages": pages + (await role.erase(message.cache_owner) if isinstance(role, Courier) else 0)}

    routes = {"/erase": _answering(Erase, erase)}
    if isinstance(role, Supplier):
        routes |= {
            "/handoff/join": _answering(Join, role.join),
            "/handoff/ping": _answering(Ping, role.ping),
            "/handoff/pull": _answering(Pull, role.pull),
            "/handoff/order": _ordering(role),
        }
    return {("POST", path): handler for path, handler in routes.items()}


def _answering(kind: type[Message], answer: Callable[[Message], Awaitable[Any]]) -> Handler:
    async def handler(http: HttpRequest, reply: Reply) -> None:
        await reply.json(await answer(await _read(http, kind)))

    return handler


def _ordering(supplier: Supplier) -> Handler:
    async def handler(http: HttpRequest, reply: Reply) -> None:
        order = await _read(http, Order)
        with UntilClientLeaves(http.scope):
            async with supplier.prefilled(order) as cached_tokens:
                await reply.events(event(Prefilled(cached_tokens)))
                await asyncio.Future()  # until the decode worker hangs up, or goes silent

    return handler


async def _read(http: HttpRequest, kind: type[Message]) -> Message:
    try:
        return msgspec.json.decode(await read_body(http.scope, http.receive), type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise invalid(f"{error!s:.300}.") from None
