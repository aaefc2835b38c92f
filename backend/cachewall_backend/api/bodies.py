"""Receiving a request's body within the budget for open requests."""

from starlette.requests import Request as HttpRequest

from cachewall_backend.api import budgets
from cachewall_backend.api.memory_budget import Holding
from cachewall_wire.body import MAX_BODY_BYTES, RawBody, receive_body

OWNER_HEADER = "x-cachewall-owner"

_MAX_OWNER_CHARACTERS = 256


async def receive_held_body(http: HttpRequest, holding: Holding) -> RawBody:
    """Read a request's body, and count it against its owner's share of memory as it arrives."""
    if owner := owner_in_header(http):
        holding.assign_to(owner)
    holding.add(budgets.REQUEST_BYTES)
    body = await receive_body(http.scope, http.receive, MAX_BODY_BYTES, holding.add)
    holding.add(held_size(body) - len(body.data))
    return body


def owner_in_header(http: HttpRequest) -> str:
    """Return the owner that the gateway has named, or an empty string."""
    return http.headers.get(OWNER_HEADER, "")[:_MAX_OWNER_CHARACTERS]


def held_size(body: RawBody) -> int:
    """Count a compressed body at its full size, so that the memory budget also bounds the work that is waiting."""
    return max(len(body.data), body.size_bytes)
