"""Listing, describing, cancelling and deleting a tenant's batches, and sending Anthropic's results."""

from contextlib import suppress

from cachewall.dialects.json_values import Json
from cachewall.proxy.files.accounts import call_about
from cachewall.proxy.files.file_routes import send_results
from cachewall.proxy.files.following import delete_settled
from cachewall.proxy.files.pages import page_of, show_page
from cachewall.proxy.files.request import FileRequest
from cachewall.proxy.files.results import BatchResults
from cachewall.proxy.files.views import show_batch
from cachewall.state.file_records import BatchRecord
from cachewall_wire.errors import ApiError, invalid

_DEFAULT_LIMIT = 20
_MAX_LIMITS = {"openai": 100, "anthropic": 1000}
_MAX_REFRESHED = 4  # of the open batches in a list. The others are as they were last seen.


async def list_batches(request: FileRequest) -> Json:
    """Serve `GET /batches`."""
    records = await request.gateway.state.file_index.batches.all(request.policy.identity)
    page = page_of(request, records, default_limit=_DEFAULT_LIMIT, max_limit=_MAX_LIMITS[request.api])
    open_places = [place for place, record in enumerate(page.records) if not record.is_settled]
    for place in open_places[:_MAX_REFRESHED]:
        with suppress(ApiError):
            page.records[place] = await _refreshed(request, page.records[place])
    return await show_page(request, page, lambda record: show_batch(record, request.ids))


async def describe_batch(request: FileRequest) -> Json:
    """Serve `GET /batches/ID`."""
    return show_batch(await _refreshed(request, await _find_batch(request)), request.ids)


async def cancel_batch(request: FileRequest) -> Json:
    """Serve `POST /batches/ID/cancel`."""
    record = await _find_batch(request)
    account = request.account_of(record)
    reply = await account.cancel(record)
    return show_batch(await request.follower.refreshed(record, account, reply), request.ids)


async def delete_batch(request: FileRequest) -> Json:
    """Serve Anthropic's `DELETE /messages/batches/ID`."""
    record = await _ended_batch(request)
    await delete_settled(record, request.account_of(record))
    sealed_id = request.client.path_params["id"]
    return {"id": sealed_id, "message_batch_id": sealed_id, "type": "message_batch_deleted"}


async def download_results(request: FileRequest) -> None:
    """Serve Anthropic's `GET /messages/batches/ID/results`."""
    record = await _ended_batch(request)
    results = BatchResults(request.account_of(record), record.content, record.id, record.created)
    await send_results(request, results, call_about(record, "GET", "/results"), record.upstream_id)


async def _find_batch(request: FileRequest) -> BatchRecord:
    return await request.find(request.gateway.state.file_index.batches, request.client.path_params["id"])


async def _ended_batch(request: FileRequest) -> BatchRecord:
    record = await _refreshed(request, await _find_batch(request))
    if not record.is_settled:
        raise invalid("The batch has not ended yet.")
    return record


async def _refreshed(request: FileRequest, record: BatchRecord) -> BatchRecord:
    if record.is_settled:
        return record
    return await request.follower.refreshed(record, request.account_of(record))
