"""Paging through a tenant's own files or batches. A cursor is one of its own ids, so it tells nothing of others."""

from collections.abc import Callable
from typing import Generic, NamedTuple

from cachewall.dialects.json_values import Json
from cachewall.proxy.files.accounts import MissingError
from cachewall.proxy.files.ids import Position, position_of
from cachewall.proxy.files.request import FileRequest
from cachewall.state.file_index import Record
from cachewall_wire.errors import invalid
from cachewall_wire.long_job import checkpoint

_MAX_LIMIT_DIGITS = 6


class Page(NamedTuple, Generic[Record]):
    """Some records, and whether more lie beyond them."""

    records: list[Record]
    has_more: bool


def page_of(request: FileRequest, records: list[Record], *, default_limit: int, max_limit: int) -> Page[Record]:
    """Return the page that the query asks for. Raises `ApiError`."""
    order = request.query.get("order") or "desc"
    if order not in ("asc", "desc"):
        raise invalid("`order` must be asc or desc.", "order")
    limit = _limit(request.query.get("limit") or str(default_limit), max_limit)
    records = sorted((each for each in records if each.api == request.api), key=position_of, reverse=order == "desc")

    def follows(later: Position, earlier: Position) -> bool:
        return later < earlier if order == "desc" else later > earlier

    for name in ("after", "after_id", "page"):
        if cursor := _cursor(request, name):
            records = [record for record in records if follows(position_of(record), cursor)]
    if cursor := _cursor(request, "before_id"):
        records = [record for record in records if follows(cursor, position_of(record))]
        return Page(records[-limit:], len(records) > limit)
    return Page(records[:limit], len(records) > limit)


async def show_page(request: FileRequest, page: Page[Record], show: Callable[[Record], Json]) -> Json:
    """Return a list's object, with the cursors of each version of the API."""

    def show_in_turn(record: Record) -> Json:
        checkpoint()
        return show(record)

    objects = await request.client.resources.run(lambda: list(map(show_in_turn, page.records)), is_long=True)
    first_id = objects[0]["id"] if objects else None
    last_id = objects[-1]["id"] if objects else None
    shown = {"data": objects, "first_id": first_id, "last_id": last_id, "has_more": page.has_more}
    if request.api == "anthropic":
        return shown | {"next_page": last_id if page.has_more else None}
    return {"object": "list", **shown}


def _limit(text: str, max_limit: int) -> int:
    if not (text.isascii() and text.isdigit() and len(text) <= _MAX_LIMIT_DIGITS and 1 <= int(text) <= max_limit):
        raise invalid(f"`limit` must be from 1 to {max_limit}.", "limit")
    return int(text)


def _cursor(request: FileRequest, name: str) -> Position | None:
    if not request.query.get(name):
        return None
    unsealed = request.ids.open(request.query[name])
    if unsealed is None:
        raise MissingError(name)
    return Position(unsealed.created, unsealed.upstream_id)
