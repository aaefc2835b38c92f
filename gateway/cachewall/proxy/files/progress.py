"""Reading a provider's batch object. Its times, its usage and its `results_url` are never taken."""

import re
import time
from typing import Annotated

import msgspec
from msgspec.structs import replace

from cachewall.dialects.decoding import convert
from cachewall.dialects.json_values import Json
from cachewall.dialects.upstream_errors import malformed_reply
from cachewall.proxy.files.accounts import is_upstream_id
from cachewall.state.file_records import Api, BatchFault, Progress

OUTCOMES = {"openai": ("completed", "failed"), "anthropic": ("succeeded", "errored", "canceled", "expired")}
CANCELLING = {"openai": "cancelling", "anthropic": "canceling"}
GIVEN_UP = {"openai": "expired", "anthropic": "ended"}  # the status of a batch that its provider no longer has

_OPEN_STATUSES = ("validating", "in_progress", "finalizing", "cancelling", "canceling")
_ENDED_STATUSES = ("completed", "failed", "expired", "cancelled", "ended")
_MAX_FAULTS = 20
_CODE = re.compile(r"[a-z_]{1,64}")


class _Fault(msgspec.Struct):
    code: str | None = None
    line: int | None = None


class _Faults(msgspec.Struct):
    data: list[_Fault] | None = None


class _UpstreamBatch(msgspec.Struct):
    status: str | None = None
    processing_status: str | None = None
    request_counts: dict[str, Annotated[int, msgspec.Meta(ge=0, le=2**32)]] | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    errors: _Faults | None = None


def progress_in(reply: Json, api: Api, earlier: Progress) -> Progress:
    """Return what a reply says of a batch. One that has ended stays as it was. Raises `ApiError`."""
    if earlier.ended_at:
        return earlier
    batch = convert(reply, _UpstreamBatch)
    status = batch.status or batch.processing_status
    file_ids = [file_id for file_id in (batch.output_file_id, batch.error_file_id) if file_id]
    if status is None or not all(map(is_upstream_id, file_ids)):
        raise malformed_reply()
    progress = Progress(
        status=status if status in (*_OPEN_STATUSES, *_ENDED_STATUSES) else "in_progress",
        counts={outcome: (batch.request_counts or {}).get(outcome, 0) for outcome in OUTCOMES[api]},
        cancelling_at=earlier.cancelling_at,
    )
    if status in (CANCELLING[api], "cancelled") and not progress.cancelling_at:
        progress = replace(progress, cancelling_at=time.time())
    if status not in _ENDED_STATUSES:
        return progress
    faults = batch.errors.data if batch.errors and batch.errors.data else []
    return replace(
        progress,
        output_file=batch.output_file_id or None,  # Azure has "" for none.
        error_file=batch.error_file_id or None,
        faults=tuple(BatchFault(_plain_code(fault.code), fault.line) for fault in faults[:_MAX_FAULTS]),
        ended_at=time.time(),
    )


def _plain_code(code: str | None) -> str | None:
    return code if code and _CODE.fullmatch(code) else None
