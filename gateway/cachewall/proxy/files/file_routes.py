"""Listing, describing, downloading and deleting a tenant's files."""

from contextlib import suppress

import msgspec

from cachewall.dialects.decoding import convert
from cachewall.dialects.json_values import Json
from cachewall.proxy.files.accounts import (
    MissingError,
    account_at,
    account_for,
    call_about,
    file_status_in,
    is_upstream_id,
    pieces_of,
)
from cachewall.proxy.files.ids import is_from_reply
from cachewall.proxy.files.pages import page_of, show_page
from cachewall.proxy.files.quotas import has_expired, present_files
from cachewall.proxy.files.request import FileRequest
from cachewall.proxy.files.results import BatchResults
from cachewall.proxy.files.views import show_file
from cachewall.sharing.resources import Use
from cachewall.sharing.scratch import TRANSFER_BYTES
from cachewall.state.file_records import BATCH_INPUT, FileRecord
from cachewall.upstreams.http_call import HttpCall
from cachewall_wire.disconnect import UntilClientLeaves
from cachewall_wire.errors import ApiError, invalid

_GENERATED = "assistants_output"  # the purpose of a file that a model's tool has made
_MAX_LIMIT = 10_000
_DEFAULT_LIMITS = {"openai": _MAX_LIMIT, "anthropic": 20}


class _UpstreamFile(msgspec.Struct):
    filename: str = ""
    mime_type: str = "application/octet-stream"
    size_bytes: int | None = None
    bytes: int | None = None
    downloadable: bool | None = None


async def list_files(request: FileRequest) -> Json:
    """Serve `GET /files`."""
    query = request.query
    if "scope_id" in query:
        raise invalid("`scope_id` names something that the gateway does not keep.", "scope_id")
    records = await present_files(request)
    if query.get("purpose"):
        records = [record for record in records if record.purpose == query["purpose"]]
    if wanted_ids := ",".join(query.getlist("ids") + query.getlist("ids[]")):
        opened = filter(None, map(request.ids.open, wanted_ids.split(",")))
        upstream_ids = {unsealed.upstream_id for unsealed in opened}
        records = [record for record in records if record.upstream_id in upstream_ids]
    page = page_of(request, records, default_limit=_DEFAULT_LIMITS[request.api], max_limit=_MAX_LIMIT)
    return await show_page(request, page, lambda record: show_file(record, request.ids.seal(record)))


async def describe_file(request: FileRequest) -> Json:
    """Serve `GET /files/ID`."""
    record = await _find_file(request)
    if record.purpose == _GENERATED:
        reply = await request.account_of(record).ask_about(record)
        file = convert(reply, _UpstreamFile)
        record = msgspec.structs.replace(
            record,
            name=file.filename,
            media_type=file.mime_type,
            size_bytes=file.size_bytes or file.bytes or 0,
            downloadable=bool(file.downloadable),
        )
    elif record.status in ("pending", "running"):
        status = file_status_in(await request.account_of(record).ask_about(record))
        files = request.gateway.state.file_index.files
        record = await files.update(record, lambda stored: msgspec.structs.replace(stored, status=status)) or record
    return show_file(record, request.client.path_params["id"])


async def delete_file(request: FileRequest) -> Json:
    """Serve `DELETE /files/ID`."""
    record = await _find_file(request)
    account = request.account_of(record)
    if record.purpose == _GENERATED:  # Only the provider knows whether there is one.
        await account.ask_about(record, "DELETE")
    else:
        await account.delete_file(record)
    sealed_id = request.client.path_params["id"]
    if request.api == "anthropic":
        return {"id": sealed_id, "type": "file_deleted"}
    return {"id": sealed_id, "object": "file", "deleted": True}


async def download_file(request: FileRequest) -> None:
    """Serve `GET /files/ID/content`."""
    client = request.client
    record = await _find_file(request)
    if record.purpose == BATCH_INPUT:
        raise ApiError("forbidden", "A batch's input cannot be downloaded, since it holds what the gateway has added.")
    account = request.account_of(record)
    call = call_about(record, "GET", "/content")
    if record.content:
        results = BatchResults(account, record.content, record.batch_id, record.batch_created)
        await send_results(request, results, call, record.upstream_id)
        return
    client.resources.set_memory(Use.TRANSFER, TRANSFER_BYTES)
    with UntilClientLeaves(client.receive):
        async with account.open(call, [record.upstream_id]) as response:
            await client.write_file(pieces_of(response), None)
    await client.end_file()


async def send_results(request: FileRequest, results: BatchResults, call: HttpCall, upstream_id: str) -> None:
    """Rebuild all of a file of results, and then send it."""
    client = request.client
    with UntilClientLeaves(client.receive), client.resources.scratch_file() as rebuilt:
        spans = await results.write_sorted(call, upstream_id, rebuilt)
        await client.write_file(rebuilt.pieces_at(spans), rebuilt.size_bytes)
    await client.end_file()


async def _find_file(request: FileRequest) -> FileRecord:
    """Return the file in the path: one that the tenant uploaded, a batch's output, or one that a tool made for it."""
    given_id = request.client.path_params["id"]
    with suppress(MissingError):
        record = await request.find(request.gateway.state.file_index.files, given_id)
        if not has_expired(record):
            return record
    unsealed = request.ids.open(given_id)
    if unsealed and is_from_reply(unsealed):
        return _generated_file(request, unsealed.upstream_id, unsealed.origin)
    if unsealed is None:  # On a dedicated account, a reply has the upstream's own ids.
        for model in request.client.snapshot.models_of(request.policy):
            route = request.client.snapshot.route(request.policy, model)
            if route.dedicated and route.kind.stores == request.api:
                account = account_for(request.gateway, request.policy.identity, route, request.client.resources)
                return _generated_file(request, given_id, account.origin)
    raise MissingError


def _generated_file(request: FileRequest, upstream_id: str, origin: bytes) -> FileRecord:
    if not upstream_id.startswith("file") or not is_upstream_id(upstream_id):
        raise MissingError
    account = account_at(request.gateway, request.policy.identity, origin, request.client.resources)
    return FileRecord(
        identity=request.policy.identity,
        upstream_id=upstream_id,
        origin=origin,
        api=request.api,
        created=request.client.log.arrived,  # Its true time would show when a held reply was made.
        headers=dict(request.version_for(account.route).headers),
        azure_version=request.version.azure_version,
        name="",
        purpose=_GENERATED,
        size_bytes=0,
    )
