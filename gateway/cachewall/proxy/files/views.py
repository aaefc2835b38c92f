"""Files and batches as each API shows them. All of it comes from the gateway's own records."""

from datetime import UTC, datetime

from cachewall.dialects.json_values import Json
from cachewall.proxy.files.ids import Ids
from cachewall.proxy.files.progress import CANCELLING, OUTCOMES
from cachewall.state.file_records import BatchCharge, BatchFault, BatchRecord, FileRecord

_BATCH_LIFETIME_S = 86400
_LEAST_PROGRESS_STEP = 100  # requests
_PROGRESS_STEPS = 10


def show_file(record: FileRecord, sealed_id: str) -> Json:
    """Return a file's object."""
    if record.api == "anthropic":
        return {
            "id": sealed_id,
            "type": "file",
            "filename": record.name,
            "mime_type": record.media_type,
            "size_bytes": record.size_bytes,
            "created_at": _iso(record.created),
            "expires_at": _iso(record.expires),
            "downloadable": record.downloadable,
        }
    return {
        "id": sealed_id,
        "object": "file",
        "filename": record.name,
        "purpose": record.purpose,
        "bytes": record.size_bytes,
        "created_at": _unix(record.created),
        "expires_at": _unix(record.expires),
        "status": record.status,
    }


def show_batch(record: BatchRecord, ids: Ids) -> Json:
    """Return a batch's object. It has not ended for its tenant until it is settled."""
    if record.api == "anthropic":
        return _anthropic_batch(record, ids.seal(record))
    return _openai_batch(record, ids)


def _anthropic_batch(record: BatchRecord, sealed_id: str) -> Json:
    progress = record.progress
    status = CANCELLING["anthropic"] if progress.cancelling_at else "in_progress"
    counts = dict.fromkeys(OUTCOMES["anthropic"], 0) | {"processing": record.content.lines}
    if record.is_settled:
        status = "ended"
        counts |= progress.counts | {"processing": 0}
    return {
        "id": sealed_id,
        "type": "message_batch",
        "processing_status": status,
        "request_counts": counts,
        "created_at": _iso(record.created),
        "expires_at": _iso(record.created + _BATCH_LIFETIME_S),
        "ended_at": _iso(record.shown_time(progress.ended_at)) if record.is_settled else None,
        "cancel_initiated_at": _iso(record.shown_time(progress.cancelling_at)),
        "archived_at": None,
        # The SDK sends its key to this URL, and takes a relative one as below its base URL.
        "results_url": f"/v1/messages/batches/{sealed_id}/results" if record.is_settled else None,
    }


def _openai_batch(record: BatchRecord, ids: Ids) -> Json:
    progress = record.progress
    status = progress.status
    if progress.ended_at and not record.is_settled:
        status = CANCELLING["openai"] if progress.cancelling_at else "finalizing"
    step = 1 if record.is_settled else max(_LEAST_PROGRESS_STEP, record.content.lines // _PROGRESS_STEPS)
    counts = {outcome: progress.counts.get(outcome, 0) // step * step for outcome in OUTCOMES["openai"]}
    ended_at = record.shown_time(progress.ended_at)
    charge = record.charge if record.is_settled else None
    errors = None
    if charge and progress.faults:
        errors = {"object": "list", "data": list(map(_fault, progress.faults))}

    def file_id(upstream_id: str | None) -> str | None:
        if charge is None or upstream_id not in charge.file_bytes:
            return None
        return ids.seal_upstream_id(upstream_id, record.origin, ended_at or record.created)

    shown: Json = {
        "id": ids.seal(record),
        "object": "batch",
        "endpoint": record.endpoint,
        "model": next(iter(record.content.models)),
        "input_file_id": record.input_file_id,
        "completion_window": "24h",
        "status": status,
        "output_file_id": file_id(progress.output_file),
        "error_file_id": file_id(progress.error_file),
        "errors": errors,
        "request_counts": {"total": record.content.lines, **counts},
        "usage": _usage(charge, show_cache=record.content.show_cache) if charge else None,
        "metadata": record.metadata,
        "created_at": _unix(record.created),
        "in_progress_at": None if status in ("validating", "failed") else _unix(record.created),
        "expires_at": _unix(record.created + _BATCH_LIFETIME_S),
        "cancelling_at": _unix(record.shown_time(progress.cancelling_at)),
        "finalizing_at": _unix(ended_at) if status == "completed" else None,
    }
    for ending in ("completed", "failed", "expired", "cancelled"):
        shown[f"{ending}_at"] = _unix(ended_at) if status == ending else None
    return shown


def _fault(fault: BatchFault) -> Json:
    message = f"The upstream refused the batch: {(fault.code or 'it gave no code').replace('_', ' ')}."
    return {"code": fault.code, "line": fault.line, "message": message, "param": None}


def _usage(charge: BatchCharge, *, show_cache: bool) -> Json:
    counts = [each.counts for each in charge.models.values()]
    total_tokens = sum(each.quota_tokens for each in counts)
    output_tokens = sum(each.output_tokens for each in counts)
    return {
        "input_tokens": total_tokens - output_tokens,
        "input_tokens_details": {"cached_tokens": sum(each.cache_read_tokens for each in counts) if show_cache else 0},
        "output_tokens": output_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},  # The ledger has them only within the output.
        "total_tokens": total_tokens,
    }


def _unix(moment: float | None) -> int | None:
    return None if moment is None else int(moment)


def _iso(moment: float | None) -> str | None:
    if moment is None:
        return None
    return datetime.fromtimestamp(int(moment), UTC).isoformat().replace("+00:00", "Z")
