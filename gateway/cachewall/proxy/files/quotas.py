"""Keeping a tenant within its policy's `storage`, since a provider's own quotas are for all tenants together."""

import time
from contextlib import suppress

from cachewall.proxy.files.accounts import account_at
from cachewall.proxy.files.request import FileRequest
from cachewall.state.file_records import FileRecord
from cachewall.upstreams.routes import Route
from cachewall_wire.errors import ApiError, invalid

_DAY_S = 86400
_LEAST_LIFETIME_S = 3600
_MAX_LIFETIMES_S = {"openai": 30 * _DAY_S, "anthropic": 90 * _DAY_S}


async def present_files(request: FileRequest) -> list[FileRecord]:
    """Return the tenant's files, and forget those that have expired."""
    files = request.gateway.state.file_index.files
    present = []
    for record in await files.all(request.policy.identity):
        if has_expired(record):
            await files.remove(record)
        else:
            present.append(record)
    return present


def has_expired(record: FileRecord) -> bool:
    """Return whether the provider has deleted a file by itself."""
    return record.expires is not None and record.expires <= time.time()


def check_room(request: FileRequest, files: list[FileRecord], size_bytes: int) -> None:
    """Raise unless the tenant may have one more file, of this size, beside these."""
    storage = request.policy.storage
    if not storage.files:
        raise ApiError("forbidden", "This tenant may store no files.")
    files = _within_reach(request, files)
    if len(files) >= storage.files:
        raise over_limit(request, "files", f"The limit of {storage.files} files is reached. Delete some.")
    if storage.bytes and sum(file.size_bytes for file in files) + size_bytes > storage.bytes:
        raise over_limit(request, "bytes", f"Your files would take more than {storage.bytes} bytes. Delete some.")


def _within_reach(request: FileRequest, files: list[FileRecord]) -> list[FileRecord]:
    """Leave out the files on an upstream that is no longer configured, since their tenant cannot delete them."""
    reached = set()
    for origin in {file.origin for file in files}:
        with suppress(ApiError):
            reached.add(account_at(request.gateway, request.policy.identity, origin, request.client.resources).origin)
    return [file for file in files if file.origin in reached]


def over_limit(request: FileRequest, key: str, message: str) -> ApiError:
    """Return the error for a limit of `storage`. The SDKs are told not to try again, since no short wait helps."""
    request.client.log.limit = f"storage.{key}"
    return ApiError("rate_limit_exceeded", message, headers={"x-should-retry": "false"})


def lifetime_s(request: FileRequest, route: Route, asked: object, param: str) -> int | None:
    """Return how long a new file is kept: as the tenant asks, or else as long as its policy allows."""
    days = None if route.owner else request.policy.storage.days
    if asked is None:
        return days * _DAY_S if days else None
    most_s = days * _DAY_S if days else _MAX_LIFETIMES_S[request.api]
    text = str(asked).strip()
    if not (text.isascii() and text.isdigit() and len(text) < 10 and _LEAST_LIFETIME_S <= int(text) <= most_s):
        raise invalid(f"`{param}` must be from {_LEAST_LIFETIME_S} to {most_s}.", param)
    return int(text)


def seconds_in(expiry: object, name: str) -> object:
    """Return the `seconds` of OpenAI's object for an expiry, if there is one."""
    if expiry is None:
        return None
    if not isinstance(expiry, dict) or "seconds" not in expiry or expiry.get("anchor", "created_at") != "created_at":
        raise invalid(f"`{name}` must have `seconds`, and the `anchor` created_at.", name)
    return expiry["seconds"]
