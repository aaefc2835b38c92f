"""Starting a batch: OpenAI's from a file whose lines have passed the walls, and Anthropic's from its body."""

import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec

from cachewall.config.policy import name_in
from cachewall.dialects.batch_splitting import RequestSplitter
from cachewall.dialects.json_values import Json
from cachewall.dialects.upstream_errors import malformed_reply
from cachewall.proxy.files.accounts import Account, MissingError, batches_path, id_in, route_for_upload
from cachewall.proxy.files.charges import most_tokens_and_nanos
from cachewall.proxy.files.following import delete_settled
from cachewall.proxy.files.lines import (
    BATCH_LIMITS,
    OUTPUT_TOKENS_WITHOUT_LIMIT,
    BatchWalls,
    WalledBatch,
    dialect_at,
    settings_digest,
    upstream_endpoint,
)
from cachewall.proxy.files.quotas import check_room, has_expired, lifetime_s, over_limit, present_files, seconds_in
from cachewall.proxy.files.request import FileRequest
from cachewall.proxy.files.views import show_batch
from cachewall.proxy.plan import check_has_prices
from cachewall.proxy.request import parse, read
from cachewall.proxy.spend_labels import key_label, read_tags
from cachewall.state.file_records import BATCH_INPUT, BatchContent, BatchRecord, FileRecord, Progress
from cachewall.state.store import StoreError
from cachewall.telemetry.logs import fields as log_fields
from cachewall.telemetry.logs import log
from cachewall.upstreams.http_call import HttpCall
from cachewall.upstreams.routes import Route
from cachewall.upstreams.transport import StreamedBody, UnreachableError
from cachewall_wire.disconnect import UntilClientLeaves
from cachewall_wire.errors import ApiError, invalid

_KNOWN_FIELDS = ("input_file_id", "endpoint", "completion_window", "metadata", "output_expires_after")
_MAX_METADATA_PAIRS = 16
_MAX_METADATA_KEY_CHARACTERS = 64
_MAX_METADATA_VALUE_CHARACTERS = 512
_KEPT_S = 30 * 86400
_MAX_KEPT = 1000


class _Details(NamedTuple):
    """What only OpenAI's batches have."""

    input_file_id: str = ""
    endpoint: str = ""
    metadata: dict[str, str] | None = None
    output_lifetime_s: int | None = None
    hidden_ids: Sequence[str] = ()  # the upstream's own, in the call


async def create_openai_batch(request: FileRequest) -> Json:
    """Serve `POST /batches`."""
    client = request.client
    _check_may_batch(request)
    fields = (await parse(client, await read(client))).body.fields
    request.report_dropped([key for key in fields if key not in _KNOWN_FIELDS])
    file, content = await _input_file(request, fields.get("input_file_id"))
    route = _route_if_walls_are_current(request, content)
    dialect = dialect_at(fields.get("endpoint"))
    if dialect is None or dialect.name != content.dialect:
        raise invalid("`endpoint` must be the `url` that the file's lines have.", "endpoint")
    if fields.get("completion_window") != "24h":
        raise invalid("`completion_window` must be 24h.", "completion_window")
    metadata = _metadata_in(fields)
    asked = seconds_in(fields.get("output_expires_after"), "output_expires_after")
    seconds = lifetime_s(request, route, asked, "output_expires_after.seconds")
    check_room(request, await present_files(request), size_bytes=0)  # for its results

    body: Json = {
        "input_file_id": file.upstream_id,
        "endpoint": upstream_endpoint(route, dialect, file.azure_version),
        "completion_window": "24h",
    }
    if seconds:
        body["output_expires_after"] = {"anchor": "created_at", "seconds": seconds}
    call = HttpCall(batches_path("openai"), msgspec.json.encode(body), api_version=file.azure_version)
    details = _Details(request.ids.seal(file), fields["endpoint"], metadata, seconds, hidden_ids=[file.upstream_id])
    return await _start(request, WalledBatch(request.account_of(file), content, {}), call, None, details)


async def create_anthropic_batch(request: FileRequest) -> Json:
    """Serve `POST /messages/batches`."""
    _check_may_batch(request)
    resources = request.client.resources
    with resources.scratch_file() as rebuilt:
        with resources.scratch_file() as received:
            async for piece in request.body_pieces(BATCH_LIMITS["anthropic"].size_bytes):
                await received.append(piece)
            with UntilClientLeaves(request.client.receive):
                batch = await BatchWalls(request, rebuilt).rebuild(received.pieces(), RequestSplitter())
        call = request.version_for(batch.account.route).apply_to(HttpCall(batches_path("anthropic")))
        body = StreamedBody(rebuilt.size_bytes, rebuilt.pieces)
        return await _start(request, batch, call, body, _Details(hidden_ids=batch.stored_ids))


def _check_may_batch(request: FileRequest) -> None:
    route_for_upload(request.gateway, request.policy, request.api, None)
    if not request.policy.storage.open_batches:
        raise ApiError("forbidden", "This tenant may run no batches.")


async def _input_file(request: FileRequest, sealed_id: object) -> tuple[FileRecord, BatchContent]:
    if not isinstance(sealed_id, str):
        raise invalid("`input_file_id` is required, and must be a string.", "input_file_id")
    file = await request.find(request.gateway.state.file_index.files, sealed_id, "input_file_id")
    if has_expired(file):
        raise MissingError("input_file_id")
    if file.purpose != BATCH_INPUT or file.content is None:  # Its lines have passed no wall.
        raise invalid("`input_file_id` must be a file that was uploaded with the purpose batch.", "input_file_id")
    return file, file.content


def _route_if_walls_are_current(request: FileRequest, content: BatchContent) -> Route:
    """Return the route of a file's model. Raises if its lines would no longer be given the same walls."""
    snapshot = request.client.snapshot
    route = snapshot.route(request.policy, next(iter(content.models)))
    request.client.log.model = route.model
    check_has_prices(snapshot, request.policy, route)
    if content.settings_digest != settings_digest(snapshot, request.policy, route):
        raise invalid("Your policy or the model has changed since the file was uploaded. Upload it again.")
    return route


def _metadata_in(fields: Json) -> dict[str, str] | None:
    """Return a batch's metadata, which stays with the gateway."""
    metadata = fields.get("metadata")
    if metadata is None:
        return None
    is_valid = (
        isinstance(metadata, dict)
        and len(metadata) <= _MAX_METADATA_PAIRS
        and all(len(key) <= _MAX_METADATA_KEY_CHARACTERS for key in metadata)
        and all(isinstance(value, str) and len(value) <= _MAX_METADATA_VALUE_CHARACTERS for value in metadata.values())
    )
    if not is_valid:
        limits = f"keys of {_MAX_METADATA_KEY_CHARACTERS} characters and strings of {_MAX_METADATA_VALUE_CHARACTERS}"
        raise invalid(f"`metadata` has at most {_MAX_METADATA_PAIRS} pairs, with {limits}.", "metadata")
    return dict(metadata)


async def _start(
    request: FileRequest, batch: WalledBatch, call: HttpCall, body: StreamedBody | None, details: _Details
) -> Json:
    """Send a batch and record it. This goes on if the client leaves, so that no batch runs uncharged."""
    account = batch.account
    index = request.gateway.state.file_index
    tags = read_tags(request.client)
    async with index.adding(account.identity):
        records = await index.batches.all(account.identity)
        await _forget_old(request, records)
        _check_queue(request, batch.content, records)
        _check_budgets(request, batch.content, records)
        reply = await _create_upstream(account, call, details.hidden_ids, body)
        record = BatchRecord(
            identity=account.identity,
            upstream_id=id_in(reply),
            origin=account.origin,
            api=account.api,
            created=time.time(),
            headers=dict(call.headers),
            azure_version=call.api_version,
            id=secrets.token_hex(16),
            content=batch.content,
            progress=Progress(status="validating"),
            input_file_id=details.input_file_id,
            endpoint=details.endpoint,
            metadata=details.metadata,
            output_lifetime_s=details.output_lifetime_s,
            key_label=key_label(request.caller),
            tags=tags,
        )
        try:
            is_new = await index.open_batch(record, batch.line_models)
        except StoreError:
            with suppress(ApiError):
                await account.cancel(record)
            raise
    if not is_new:
        raise malformed_reply().because("it gave a new batch the id of an earlier one")
    with suppress(ApiError, StoreError):  # It has begun, so the client must get its id.
        record = await request.follower.refreshed(record, account, reply)
    return show_batch(record, request.ids)


async def _create_upstream(account: Account, call: HttpCall, ids: Sequence[str], body: StreamedBody | None) -> Json:
    """Send a new batch. If it may have begun although the call failed, the SDKs are told not to send it again."""
    try:
        return await account.ask(call, ids, body)
    except ApiError as error:
        if error.status in (502, 504) and not isinstance(error, UnreachableError):
            values = log_fields(tenant=name_in(account.identity), replica=account.replica.name)
            log.warning("a batch may have begun, although the provider did not say so", extra=values)
            error.headers = {**error.headers, "x-should-retry": "false"}
        raise


async def _forget_old(request: FileRequest, records: list[BatchRecord]) -> None:
    """Forget a tenant's oldest batches. OpenAI's results are files, which stay; Anthropic's are deleted."""
    settled = [record for record in records if record.is_settled]
    settled.sort(key=lambda record: record.created, reverse=True)
    for place, record in enumerate(settled):
        if place >= _MAX_KEPT or time.time() - record.created > _KEPT_S:
            if record.api == "anthropic":
                with suppress(ApiError):  # They expire there after 29 days.
                    await delete_settled(record, request.account_of(record))
            await request.gateway.state.file_index.remove_batch(record)


def _check_queue(request: FileRequest, content: BatchContent, records: list[BatchRecord]) -> None:
    """Raise unless the tenant's `storage` has room for a new batch beside its open ones."""
    storage = request.policy.storage
    contents = [content, *(record.content for record in records if not record.is_settled)]
    if len(contents) > storage.open_batches:
        raise over_limit(request, "open_batches", f"The limit of {storage.open_batches} open batches is reached.")
    if storage.queued_tokens and sum(each.prompt_tokens for each in contents) > storage.queued_tokens:
        message = f"Your open batches would have more than {storage.queued_tokens} tokens of prompts."
        raise over_limit(request, "queued_tokens", message)


def _check_budgets(request: FileRequest, content: BatchContent, records: list[BatchRecord]) -> None:
    """Raise unless the tenant's budgets have room for a new batch beside those that they do not show yet."""
    contents = [content]
    for record in records:
        # What was charged since this request was admitted is not in the figures that it was admitted with.
        was_just_charged = record.charge is not None and record.charge.at > request.client.log.arrived
        if not record.is_settled or was_just_charged:
            contents.append(record.content)
    most = [most_tokens_and_nanos(each, request.client.snapshot.settings) for each in contents]
    try:
        request.admission.check_budgets(sum(tokens for tokens, _ in most), sum(nanos for _, nanos in most))
    except ApiError as error:
        error.message += (
            " Each open batch counts with all the output that its requests allow,"
            f" and with {OUTPUT_TOKENS_WITHOUT_LIMIT} tokens for each that sets no limit."
        )
        raise
