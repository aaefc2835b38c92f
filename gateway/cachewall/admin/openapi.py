"""The OpenAPI description of the admin API. The policy's schema is made from the gateway's own classes."""

import dataclasses
from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated, Any, Literal, get_args, get_origin

from cachewall.admin.api import ACTOR_HEADER
from cachewall.admin.incident_api import Release, Remark
from cachewall.admin.tenant_api import MAX_PAGE_SIZE, PAGE_SIZE
from cachewall.config.policy import Policy
from cachewall.config.reader import fields_of
from cachewall.config.values import Secret
from cachewall.dialects.json_values import Json
from cachewall.reports.incidents import STATES
from cachewall.reports.usage import COUNT_COLUMNS, Grouping
from cachewall.tenants.managed.editor import NewKey
from cachewall.tenants.managed.stored_policy import STORED_KEY

_JSON_TYPES = {str: "string", int: "integer", bool: "boolean", Decimal: "number", float: "number"}
_TEXT: Json = {"type": "string"}
_OPTIONAL_TEXT: Json = {"type": ["string", "null"]}
_COUNT = {"type": "integer", "minimum": 0}
_FLAG = {"type": "boolean"}
_ERRORS = {
    400: "The request is wrong. `error.param` says where.",
    401: "The admin token is missing or wrong.",
    403: "The read-only token cannot do this.",
    404: "There is no such tenant, key, incident or replica.",
    409: "It cannot be done as things stand. `error.message` says why.",
    412: "`If-Match` or `If-None-Match` does not hold.",
    503: "The state store is down. A change may or may not have been made.",
}


def openapi_document() -> Json:
    """Return the description."""
    return {
        "openapi": "3.1.0",
        "info": {"title": "cachewall admin API", "version": "1"},
        "security": [{"adminToken": []}],
        "paths": _tenant_paths() | _incident_paths(),
        "components": {"securitySchemes": {"adminToken": {"type": "http", "scheme": "bearer"}}, "schemas": _schemas()},
    }


def _tenant_paths() -> Json:
    tenant = _parameter("path", "tenant", "The tenant's name.")
    actor = _parameter("header", ACTOR_HEADER, "On whose behalf the change is made, for the log of changes.")
    if_match = _parameter("header", "If-Match", "The `ETag` that the tenant must still have.")
    if_none_match = _parameter("header", "If-None-Match", "`*` refuses to replace a tenant that exists.")
    limit = _parameter("query", "limit", f"{PAGE_SIZE} by default, and {MAX_PAGE_SIZE} at most.", _COUNT)
    only_tenant = _parameter("query", "tenant", "Only this tenant.")
    window = [
        _parameter("query", "since", "A time in UTC: 2026-12, 2026-12-25, 2026-12-25T14:00 or 2h (ago)."),
        _parameter("query", "until", "The same. A day or a month counts to its end."),
    ]
    offset = _parameter("query", "offset", "How many to skip.", _COUNT)
    key = _parameter("path", "key", "The key's name.")
    after = _parameter("query", "after", "The number of the last change that is already known.", _COUNT)
    evidence_format = _parameter("query", "format", "`html` gives one page.", {"enum": ["json", "html"]})
    usage_parameters = [
        *window,
        only_tenant,
        _parameter("query", "model", "Only this model."),
        _parameter("query", "by", "Divide each row further.", {"enum": list(get_args(Grouping))}),
        _parameter("query", "format", "The reply's format.", {"enum": ["json", "csv"]}),
    ]
    put_replies = {200: "Policy", 201: "Policy"}
    return {
        "/api/tenants": {"get": _operation("listTenants", "List tenants", [offset, limit], {200: "Tenants"}, [400])},
        "/api/tenants/{tenant}": {
            "get": _operation("getTenant", "Read a policy, with its ETag", [tenant], {200: "Policy"}, [404]),
            "put": _operation(
                "putTenant",
                "Add a tenant, or replace its policy",
                [tenant, if_match, if_none_match, actor],
                put_replies,
                [400, 409, 412],
                body="Policy",
            ),
            "patch": _operation(
                "patchTenant",
                "Change some keys of a policy; null removes one",
                [tenant, if_match, actor],
                {200: "Policy"},
                [400, 404, 409, 412],
                body="Policy",
            ),
            "delete": _operation("removeTenant", "Remove a tenant", [tenant, if_match, actor], {}, [404, 409, 412]),
        },
        "/api/tenants/{tenant}/keys": {
            "get": _operation("listKeys", "List a tenant's keys", [tenant], {200: "Keys"}, [404]),
            "post": _operation(
                "addKey", "Make a key, shown once", [tenant, actor], {201: "IssuedKey"}, [400, 404, 409], body="NewKey"
            ),
        },
        "/api/tenants/{tenant}/keys/{key}": {
            "delete": _operation("revokeKey", "Revoke a key", [tenant, key, actor], {}, [404, 409])
        },
        "/api/tenants/{tenant}/evidence": {
            "get": _operation(
                "getEvidence", "Get evidence", [tenant, *window, evidence_format], {200: "Evidence"}, [400, 404]
            )
        },
        "/api/usage": {"get": _operation("getUsage", "Sum up usage", usage_parameters, {200: "Usage"}, [400])},
        "/api/changes": {
            "get": _operation("listChanges", "List changes", [only_tenant, after, limit], {200: "Changes"}, [400])
        },
        "/api/status": {"get": _operation("getStatus", "Get what the console shows", [], {200: "Status"}, [400])},
    }


def _incident_paths() -> Json:
    incident = _parameter("path", "id", "The incident's id.")
    replica = _parameter("path", "replica", "The replica's full name, such as pool/vllm-0:8000.")
    actor = _parameter("header", ACTOR_HEADER, "On whose behalf it is done, for the incident's history.")
    filters = [
        _parameter("query", "state", "Only those in this state.", {"enum": list(STATES)}),
        _parameter("query", "offset", "How many to skip.", _COUNT),
        _parameter("query", "limit", "100 by default.", _COUNT),
    ]
    paths = {
        "/api/incidents": {"get": _operation("listIncidents", "List incidents", filters, {200: "Incidents"}, [400])},
        "/api/incidents/{id}": {"get": _operation("getIncident", "Read one", [incident], {200: "Incident"}, [404])},
    }
    errors = [400, 404, 409]
    for verb, summary in (("acknowledge", "Say that it is being dealt with"), ("resolve", "End it")):
        operation = _operation(f"{verb}Incident", summary, [incident, actor], {200: "Incident"}, errors, "Remark")
        paths[f"/api/incidents/{{id}}/{verb}"] = {"post": operation}
    for verb, summary, status, body in (
        ("quarantine", "Take it out of service", 200, "Remark"),
        ("release", "Put it back if a probe is clean", 200, "Release"),
        ("probe", "Start all probes of it", 202, ""),
    ):
        operation = _operation(f"{verb}Replica", summary, [replica, actor], {status: "Outcome"}, errors, body)
        paths[f"/api/replicas/{{replica}}/{verb}"] = {"post": operation}
    return paths


def _schemas() -> Json:
    usage_row = dict.fromkeys(["day", "tenant", "model", *get_args(Grouping)], _TEXT)
    usage_row |= {column: {"type": "number"} for column in COUNT_COLUMNS}
    usage_row |= {"budget_cost": {"type": ["number", "null"]}}
    tenant_row = {"tenant": _TEXT, "source": {"enum": ["file", "managed"]}, "enabled": _FLAG, "profile": _TEXT}
    key_row = {"name": _TEXT, "expired": _FLAG} | dict.fromkeys(["created", "expires", "last_used"], _OPTIONAL_TEXT)
    change_row = {"number": _COUNT} | dict.fromkeys(["time", "who", "tenant", "action", "detail"], _TEXT)
    evidence = dict.fromkeys(["tenant", "generated", "since", "until"], _TEXT) | {
        "version": _COUNT,
        "removed": _FLAG,
        "requests": {"type": "object", "additionalProperties": _COUNT},
        "models": {"type": "object", "additionalProperties": _object({})},
        "incidents": _rows({}),
        "erasures": _rows({}),
        "not_covered": {"type": "array", "items": _TEXT},
    }
    incident = dict.fromkeys(["id", "kind", "replica", "model", "detail", "next_step", "command"], _TEXT) | {
        "state": {"enum": list(STATES)},
        "steps": _rows({"time": {"type": "number"}, "who": _TEXT, "what": _TEXT, "state": _OPTIONAL_TEXT}),
    }
    return {
        "Incident": _object(incident),
        "Incidents": _object({"incidents": _rows(incident), "total": _COUNT}),
        "Remark": _schema_of_class(Remark),
        "Release": _schema_of_class(Release),
        "Outcome": _object({"replica": _TEXT, "message": _TEXT}),
        "Policy": _schema_of_class(Policy, leave_out="api_keys"),
        "NewKey": _schema_of_class(NewKey) | {"required": ["name"]},
        "IssuedKey": _object({"key": _TEXT, "name": _TEXT, "expires": _OPTIONAL_TEXT}),
        "Tenants": _object({"tenants": _rows(tenant_row | {"keys": _COUNT}), "total": _COUNT}),
        "Keys": _object({"keys": _rows(key_row)}),
        "Usage": _object({"usage": _rows(usage_row)}),
        "Changes": _object({"changes": _rows(change_row)}),
        "Evidence": _object(evidence),
        "Status": _object({}),
        "Error": _object({"error": _object({"message": _TEXT, "code": _TEXT, "param": _OPTIONAL_TEXT})}),
    }


def _operation(
    name: str, summary: str, parameters: list[Json], replies: dict[int, str], errors: list[int], body: str = ""
) -> Json:
    """Describe one method of a path. `replies` and `body` name schemas; with no reply, it answers 204."""
    responses = {str(status): {"description": schema, **_content(schema)} for status, schema in replies.items()}
    if not replies:
        responses["204"] = {"description": "Done"}
    for status in sorted([*errors, 401, 403, 503]):
        responses[str(status)] = {"description": _ERRORS[status], **_content("Error")}
    operation = {"operationId": name, "summary": summary, "parameters": parameters, "responses": responses}
    if body:
        return operation | {"requestBody": {"required": True, **_content(body)}}
    return operation


def _parameter(place: str, name: str, description: str, schema: Json = _TEXT) -> Json:
    return {"name": name, "in": place, "required": place == "path", "description": description, "schema": schema}


def _content(schema_name: str) -> Json:
    return {"content": {"application/json": {"schema": {"$ref": f"#/components/schemas/{schema_name}"}}}}


def _object(properties: Mapping[str, object]) -> Json:
    return {"type": "object", "properties": properties}


def _rows(properties: Mapping[str, object]) -> Json:
    return {"type": "array", "items": _object(properties)}


def _schema_of_class(section: Any, leave_out: str = "") -> Json:
    properties = {name: _schema_of(hint) for name, hint in fields_of(section).hints.items() if name != leave_out}
    return _object(properties) | {"additionalProperties": False}


def _schema_of(hint: Any) -> Json:
    origin = get_origin(hint)
    arguments = get_args(hint)
    if origin is Annotated:
        return _schema_of(arguments[0])
    if origin is Literal:
        return {"enum": list(arguments)}
    if type(None) in arguments:
        return {"anyOf": [_schema_of(arguments[0]), {"type": "null"}]}
    if origin is tuple:
        return {"type": "array", "items": _schema_of(arguments[0])}
    if origin is Mapping:
        return {"type": "object", "additionalProperties": _schema_of(arguments[1])}
    if hint is Secret:
        return _TEXT | {"description": f"Never returned. `{STORED_KEY}` stands for it, and keeps it if given back."}
    if hasattr(hint, "SHORTHAND"):
        return {"anyOf": [_TEXT, _schema_of_class(hint)]}
    if dataclasses.is_dataclass(hint):
        return _schema_of_class(hint)
    return {"type": _JSON_TYPES[hint]}
