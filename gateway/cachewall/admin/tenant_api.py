"""The admin port's API for tenants, their keys, their usage and their evidence. `openapi.py` describes it."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import cast, get_args

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from cachewall.admin.api import (
    PRIVATE_HEADERS,
    Handlers,
    author_of,
    body_of,
    json_response,
    require_admin,
    with_api_errors,
)
from cachewall.admin.queries import allow_only, choice, whole_number
from cachewall.config.document import Document
from cachewall.config.json_document import parse_json_document
from cachewall.config.nodes import Node
from cachewall.config.policy import ManagedPolicy
from cachewall.config.reader import read_as
from cachewall.proxy.gateway import Gateway
from cachewall.reports.evidence import gather_evidence
from cachewall.reports.evidence_text import render_evidence
from cachewall.reports.rows import encode_json
from cachewall.reports.tenants import changes_table, keys_table, own_policy, source_of, tenant_names, tenants_table
from cachewall.reports.times import Window, window_of
from cachewall.reports.usage import Grouping, UsageFilter, read_ledger, usage_table
from cachewall.state.store import StoreError
from cachewall.state.tenant_records import TenantRecord
from cachewall.telemetry.logs import fields, log
from cachewall.tenants.managed.editor import NewKey, TenantEditor, etag_of, no_such_tenant
from cachewall.tenants.managed.stored_policy import shown_file_policy, shown_policy
from cachewall_wire.errors import ApiError
from cachewall_wire.job_thread import JobThread

PAGE_SIZE = 1000
MAX_PAGE_SIZE = 100_000

_MAX_USAGE_ROWS = 200_000
_PAGE_HEADERS = {"content-security-policy": "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'"}


class TenantApi:
    """The handlers. A change is in force in this process before it is acknowledged."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._state = gateway.state
        self._editor = TenantEditor(gateway.state.store, lambda: gateway.snapshot.config)
        self._thread = JobThread("admin reports")

    def handlers(self) -> Handlers:
        """Return the handlers by path and method. Each raises only `ApiError`."""
        by_path: Handlers = {
            "/api/tenants": {"GET": self._list_tenants},
            "/api/tenants/{tenant}": {
                "GET": self._show_tenant,
                "PUT": self._put_tenant,
                "PATCH": self._patch_tenant,
                "DELETE": self._remove_tenant,
            },
            "/api/tenants/{tenant}/keys": {"GET": self._list_keys, "POST": self._add_key},
            "/api/tenants/{tenant}/keys/{key}": {"DELETE": self._revoke_key},
            "/api/tenants/{tenant}/evidence": {"GET": self._evidence},
            "/api/usage": {"GET": self._usage},
            "/api/changes": {"GET": self._changes},
        }
        return with_api_errors(self._state, by_path)

    async def _catch_up(self) -> None:
        """Put the latest changes in force, of this process or another. If the store is down, the copy will do."""
        with suppress(StoreError):
            await self._state.sync_tenants()

    async def _list_tenants(self, request: Request) -> Response:
        allow_only(request, "offset", "limit")
        offset = whole_number(request, "offset", 0)
        limit = min(whole_number(request, "limit", PAGE_SIZE), MAX_PAGE_SIZE)
        await self._catch_up()
        config = self._gateway.snapshot.config

        def page() -> Response:
            names = tenant_names(config)
            return json_response(
                {**tenants_table(config, names[offset : offset + limit]).as_json(), "total": len(names)}
            )

        return await self._thread.run(page)

    async def _show_tenant(self, request: Request) -> Response:
        await self._catch_up()
        policy = own_policy(self._gateway.snapshot.config, request.path_params["tenant"])
        record = self._state.tenants.records.get(policy.tenant)
        if isinstance(policy, ManagedPolicy) and record:
            return _policy_response(record, 200)
        return json_response(shown_file_policy(policy), headers={"x-cachewall-source": source_of(policy)})

    async def _put_tenant(self, request: Request) -> Response:
        document = await self._read_json(request)
        precondition = partial(_check_preconditions, request)
        saved = await self._editor.put(request.path_params["tenant"], document, author_of(request), precondition)
        await self._catch_up()
        return _policy_response(saved.record, 201 if saved.is_new else 200)

    async def _patch_tenant(self, request: Request) -> Response:
        tenant = request.path_params["tenant"]
        patch = await self._read_json(request)
        await self._state.sync_tenants()
        self._editor.refuse_file_tenant(tenant)
        record = self._state.tenants.records.get(tenant)
        if record is None or record.removed:
            raise no_such_tenant(tenant)

        def precondition(stored: TenantRecord | None) -> None:
            _check_preconditions(request, stored)
            if stored is None or etag_of(stored) != etag_of(record):
                raise ApiError("conflict", "The tenant changed meanwhile; try again.", status=409)

        policy = parse_json_document(encode_json(shown_policy(record)))
        document = replace(patch, root=_merged(policy.root, patch.root))
        saved = await self._editor.put(tenant, document, author_of(request), precondition)
        await self._catch_up()
        return _policy_response(saved.record, 200)

    async def _remove_tenant(self, request: Request) -> Response:
        await self._editor.remove(
            request.path_params["tenant"], author_of(request), partial(_check_preconditions, request)
        )
        await self._catch_up()
        return Response(status_code=204)

    async def _list_keys(self, request: Request) -> Response:
        await self._catch_up()
        policy = own_policy(self._gateway.snapshot.config, request.path_params["tenant"])
        return json_response((await keys_table(self._state.store, policy, self._state.tenants.records)).as_json())

    async def _add_key(self, request: Request) -> Response:
        wanted = read_as(NewKey, await self._read_json(request), defaults={})
        secret = await self._editor.add_key(request.path_params["tenant"], wanted, author_of(request))
        await self._catch_up()
        return json_response({"key": secret, "name": wanted.name, "expires": wanted.expires}, 201)

    async def _revoke_key(self, request: Request) -> Response:
        await self._editor.revoke_key(request.path_params["tenant"], request.path_params["key"], author_of(request))
        await self._catch_up()
        return Response(status_code=204)

    async def _evidence(self, request: Request) -> Response:
        require_admin(request)
        allow_only(request, "since", "until", "format")
        as_html = choice(request, "format", ("json", "html")) == "html"
        await self._catch_up()
        evidence = await gather_evidence(self._gateway, request.path_params["tenant"], _window(request))
        log.info("evidence was given out", extra=fields(tenant=request.path_params["tenant"], who=author_of(request)))
        if as_html:
            page = await self._thread.run(partial(render_evidence, evidence))
            return HTMLResponse(page, headers=PRIVATE_HEADERS | _PAGE_HEADERS)
        return json_response(evidence)

    async def _usage(self, request: Request) -> Response:
        allow_only(request, "since", "until", "tenant", "model", "by", "format")
        by = cast(Grouping | None, choice(request, "by", get_args(Grouping)))
        as_csv = choice(request, "format", ("json", "csv")) == "csv"
        query = request.query_params
        usage_filter = UsageFilter(_window(request), query.get("tenant"), query.get("model"))
        ledger = await read_ledger(
            self._state.store, usage_filter, with_tallies=by is not None, most_rows=_MAX_USAGE_ROWS
        )

        def report() -> Response:
            table = usage_table(ledger, usage_filter, by)
            if as_csv:
                return Response(table.as_csv(), headers=PRIVATE_HEADERS, media_type="text/csv")
            return json_response(table.as_json())

        return await self._thread.run(report)

    async def _changes(self, request: Request) -> Response:
        allow_only(request, "tenant", "after", "limit")
        after = whole_number(request, "after", 0)
        limit = min(whole_number(request, "limit", PAGE_SIZE), MAX_PAGE_SIZE)
        table = await changes_table(self._state.store, request.query_params.get("tenant"), after, limit)
        return json_response(table.as_json())

    async def _read_json(self, request: Request) -> Document:
        return await self._thread.run(partial(parse_json_document, await body_of(request)))


def _policy_response(record: TenantRecord, status: int) -> Response:
    return json_response(shown_policy(record), status, {"etag": etag_of(record), "x-cachewall-source": "managed"})


def _window(request: Request) -> Window:
    return window_of(request.query_params.get("since"), request.query_params.get("until"))


def _merged(policy: Node, patch: Node) -> Node:
    """Apply a JSON merge patch: an object is merged key by key, `null` removes a key, and all else replaces."""
    if not isinstance(patch.value, dict):
        return patch
    entries = dict(policy.value) if isinstance(policy.value, dict) else {}
    for key, value in patch.value.items():
        if value.is_null:
            entries.pop(key, None)
        else:
            entries[key] = _merged(entries.get(key, Node({}, patch.line)), value)
    return Node(entries, patch.line)


def _check_preconditions(request: Request, record: TenantRecord | None) -> None:
    """Raise a 412 unless a tenant, or its absence, meets the request's `If-Match` and `If-None-Match`."""

    def matches(header: str) -> bool:
        tags = [tag.strip() for value in request.headers.getlist(header) for tag in value.split(",")]
        return record is not None and ("*" in tags or etag_of(record) in tags)

    if "if-match" in request.headers and not matches("if-match"):
        raise ApiError("precondition_failed", "The tenant has changed since it was read; read it again.", status=412)
    if matches("if-none-match"):
        raise ApiError("precondition_failed", "The tenant exists already.", status=412)
