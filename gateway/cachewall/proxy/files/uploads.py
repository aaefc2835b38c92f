"""Taking a tenant's file. It is received whole into a scratch file, and only then sent on."""

from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial

from cachewall.dialects.batch_splitting import SavedLineSplitter
from cachewall.dialects.json_values import Json
from cachewall.dialects.multipart import PIECE_BYTES, FormFile, FormReader, frame_of
from cachewall.dialects.upstream_errors import malformed_reply
from cachewall.proxy.files.accounts import Account, account_for, file_status_in, id_in, route_for_upload
from cachewall.proxy.files.lines import BATCH_LIMITS, BatchWalls
from cachewall.proxy.files.quotas import check_room, lifetime_s, present_files, seconds_in
from cachewall.proxy.files.request import FileRequest
from cachewall.proxy.files.views import show_file
from cachewall.sharing.scratch import ScratchFile
from cachewall.state.file_records import BATCH_INPUT, BatchContent, FileRecord
from cachewall.state.store import StoreError
from cachewall.upstreams.http_call import HttpCall
from cachewall.upstreams.transport import StreamedBody
from cachewall_wire.disconnect import UntilClientLeaves
from cachewall_wire.errors import ApiError, invalid

_MODEL_HEADER = "x-cachewall-model"
_MAX_FILE_BYTES = 512 * 2**20
_MAX_FIELD_BYTES = 64 * 1024
_PURPOSES = ("user_data", "vision", BATCH_INPUT)  # Any other feeds something that the whole account shares.
_KNOWN_FIELDS = {
    "openai": ("file", "model", "purpose", "expires_after"),
    "anthropic": ("file", "model", "expires_in_seconds"),
}


async def upload_file(request: FileRequest) -> Json:
    """Serve `POST /files`."""
    client = request.client
    route_for_upload(request.gateway, request.policy, request.api, None)  # before a large body is read in vain
    check_room(request, await present_files(request), size_bytes=0)
    with client.resources.scratch_file() as received:
        fields = await _receive_form(request, received)
        _check_fields(request, fields)
        check_room(request, await present_files(request), received.size_bytes)
        if fields.get("purpose") == BATCH_INPUT and request.api == "openai":
            record = await _send_batch_input(request, fields, received)
        else:
            model = fields.get("model") or request.query.get("model") or client.header(_MODEL_HEADER) or None
            route = route_for_upload(request.gateway, request.policy, request.api, model)
            account = account_for(request.gateway, request.policy.identity, route, client.resources)
            record = await _send(request, account, fields, received, received.size_bytes, None)
    return show_file(record, request.ids.seal(record))


async def _receive_form(request: FileRequest, file: ScratchFile) -> Json:
    reader = FormReader(request.client.header("content-type"), _MAX_FIELD_BYTES)
    async for piece in request.body_pieces(_MAX_FILE_BYTES + _MAX_FIELD_BYTES):
        for start in range(0, len(piece), PIECE_BYTES):
            reading = partial(reader.feed, piece[start : start + PIECE_BYTES])
            await file.append(await request.client.resources.run(reading, is_long=False))
    return reader.finish()


def _check_fields(request: FileRequest, fields: Json) -> None:
    if not isinstance(fields.get("file"), FormFile):
        raise invalid("`file` is required, and must be an uploaded file.", "file")
    if not isinstance(fields.get("model", ""), str):
        raise invalid("`model` must be a string.", "model")
    if request.api == "openai" and fields.get("purpose") not in _PURPOSES:
        raise invalid(f"`purpose` must be one of {', '.join(_PURPOSES)}.", "purpose")
    request.report_dropped([name for name in fields if name not in _KNOWN_FIELDS[request.api]])


async def _send_batch_input(request: FileRequest, fields: Json, received: ScratchFile) -> FileRecord:
    limit_bytes = BATCH_LIMITS["openai"].size_bytes
    if received.size_bytes > limit_bytes:
        raise ApiError("too_large", f"A batch's file has at most {limit_bytes} bytes.")
    with request.client.resources.scratch_file() as rebuilt:
        with UntilClientLeaves(request.client.receive):
            batch = await BatchWalls(request, rebuilt).rebuild(received.pieces(), SavedLineSplitter())
        return await _send(request, batch.account, fields, rebuilt, received.size_bytes, batch.content)


async def _send(
    request: FileRequest,
    account: Account,
    fields: Json,
    data: ScratchFile,
    given_bytes: int,
    content: BatchContent | None,
) -> FileRecord:
    """Upload a file and record it. This goes on if the client leaves, so that no file is left without an owner."""
    file: FormFile = fields["file"]
    form, expires_after_s = _upstream_form(request, account, fields)
    frame = frame_of(form | {"file": FormFile("batch.jsonl", "application/jsonl") if content else file})

    async def pieces() -> AsyncIterator[bytes]:
        yield frame.start
        async for piece in data.pieces():
            yield piece
        yield frame.end

    version = request.version_for(account.route)
    call = version.apply_to(HttpCall("/files", headers={"content-type": frame.content_type}))
    reply = await account.ask(call, body=StreamedBody(len(frame.start) + data.size_bytes + len(frame.end), pieces))
    created = request.client.log.arrived
    record = FileRecord(
        identity=account.identity,
        upstream_id=id_in(reply),
        origin=account.origin,
        api=account.api,
        created=created,
        headers=dict(version.headers),
        azure_version=version.azure_version,
        name=file.name,
        purpose=form.get("purpose", ""),
        size_bytes=given_bytes,
        media_type=file.media_type,
        expires=created + expires_after_s if expires_after_s else None,
        downloadable=reply.get("downloadable") is True,
        status=file_status_in(reply),
        content=content,
    )
    await _record(request, account, record)
    return record


def _upstream_form(request: FileRequest, account: Account, fields: Json) -> tuple[Json, int | None]:
    """Return the fields that go upstream beside the file, and the seconds after which it expires."""
    if request.api == "anthropic":
        seconds = lifetime_s(request, account.route, fields.get("expires_in_seconds"), "expires_in_seconds")
        return {"expires_in_seconds": seconds}, seconds
    asked = seconds_in(fields.get("expires_after"), "expires_after")
    seconds = lifetime_s(request, account.route, asked, "expires_after.seconds")
    expiry = {"anchor": "created_at", "seconds": seconds} if seconds else None
    return {"purpose": fields["purpose"], "expires_after": expiry}, seconds


async def _record(request: FileRequest, account: Account, record: FileRecord) -> None:
    """Store a file's record. If that fails, or other uploads have meanwhile taken its room, delete the file again."""
    files = request.gateway.state.file_index.files
    try:
        async with request.gateway.state.file_index.adding(record.identity):
            check_room(request, await present_files(request), record.size_bytes)
            is_new = await files.add(record)
    except (ApiError, StoreError):
        with suppress(ApiError):
            await account.delete(record)
        raise
    if not is_new:
        raise malformed_reply().because("it gave a new file the id of an earlier one")
