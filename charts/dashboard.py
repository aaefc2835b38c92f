"""Writes the chart's Grafana dashboard. A test runs each of its queries against a real gateway's metrics.

Run it as `python -m charts.dashboard`.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

from cachewall.state.incidents import LEAK_KINDS

PATH = Path(__file__).parent / "cachewall" / "dashboard.json"

_OWN = 'job=~"$job", namespace=~"$namespace"'
_SOURCE = {"type": "prometheus", "uid": "${source}"}
_COLUMNS = 24
_LEAKS = "|".join(LEAK_KINDS)


class Panel(NamedTuple):
    """One query. In it, `OWN` stands for the labels that pick one gateway."""

    title: str
    query: str
    legend: str = ""
    unit: str = "short"
    alarm: str = ""  # the colour of a figure above zero


def rate(metric: str, labels: str = "", by: str = "model") -> str:
    """Return the query for a counter's rate, summed by some labels."""
    selector = f"OWN, {labels}" if labels else "OWN"
    return f"sum by ({by}) (rate({metric}{{{selector}}}[$__rate_interval]))"


def percentile(share: float, histogram: str, by: str) -> str:
    """Return the query for a percentile of a histogram."""
    return f"histogram_quantile({share}, {rate(histogram + '_bucket', by=f'le, {by}')})"


def or_zero(query: str) -> str:
    """Let a count be zero if it has no series, but only while the gateway is being scraped."""
    return f"{query} or 0 * max(cachewall_tenants{{OWN}})"


def tenants_at(level: str) -> str:
    """Return the query for the number of tenants that have a level on some model."""
    return or_zero(f'count(max by (tenant) (cachewall_isolation{{OWN, level="{level}"}}))')


def unresolved(kinds: str) -> str:
    """Return the query for the number of incidents that are not resolved."""
    return or_zero(f"sum(max by (kind) (cachewall_incidents_unresolved{{OWN, {kinds}}}))")


FIGURES = [
    Panel("Leaks not resolved", unresolved(f'kind=~"{_LEAKS}"'), alarm="red"),
    Panel("Tenants exposed", tenants_at("exposed"), alarm="red"),
    Panel("Tenants held", tenants_at("held"), alarm="orange"),
    Panel("Other incidents", unresolved(f'kind!~"{_LEAKS}"'), alarm="orange"),
    Panel("Replicas quarantined", "sum(max by (replica) (cachewall_replica_quarantined{OWN}))", alarm="orange"),
    Panel("Replicas down", "sum(1 - max by (replica) (cachewall_replica_up{OWN}))", alarm="red"),
    Panel("Store down", "1 - min(cachewall_state_up{OWN})", alarm="red"),
    Panel("Configuration wrong", "1 - min(cachewall_config_valid{OWN})", alarm="red"),
]

_TOKENS = "cachewall_tokens_total"
_MODEL = "gen_ai_request_model"
PLOTS = [
    Panel("Requests", rate("cachewall_requests_total"), "{{model}}", "reqps"),
    Panel("Errors", rate("cachewall_requests_total", 'outcome!~"ok|client_gone"', "outcome"), "{{outcome}}", "reqps"),
    Panel("Failed attempts", rate("cachewall_upstream_failures_total", by="replica"), "{{replica}}", "reqps"),
    Panel(
        "Whole replies, 95th percentile",
        percentile(0.95, "gen_ai_server_request_duration_seconds", _MODEL),
        "{{gen_ai_request_model}}",
        "s",
    ),
    Panel(
        "First token, 95th percentile",
        percentile(0.95, "gen_ai_server_time_to_first_token_seconds", _MODEL),
        "{{gen_ai_request_model}}",
        "s",
    ),
    Panel(
        "Hit rate, where hits are reported",
        rate(_TOKENS, 'type="cache_read"') + " / " + rate(_TOKENS, 'type!="output"'),
        "{{model}}",
        "percentunit",
    ),
    Panel(
        "Share of replies held",
        rate("cachewall_hold_delay_seconds_count") + " / " + rate("cachewall_requests_total"),
        "{{model}}",
        "percentunit",
    ),
    Panel(
        "Delay that the hold adds",
        rate("cachewall_hold_delay_seconds_sum") + " / " + rate("cachewall_hold_delay_seconds_count"),
        "{{model}}",
        "s",
    ),
    Panel(
        "Memory used of its budget",
        "max(cachewall_memory_bytes{OWN} / cachewall_memory_limit_bytes{OWN})",
        "most",
        "percentunit",
    ),
    Panel("Busiest tenants", f"topk(10, {rate('cachewall_requests_total', by='tenant')})", "{{tenant}}", "reqps"),
    Panel("Spend an hour", f"topk(10, 3600 * {rate('cachewall_cost_total', by='tenant')})", "{{tenant}}"),
    Panel(
        "Refused by a limit",
        f"topk(10, {rate('cachewall_limited_total', by='tenant, limit')})",
        "{{tenant}} {{limit}}",
        "reqps",
    ),
]


def panel_json(panel: Panel, number: int, position: dict[str, int]) -> dict[str, Any]:
    """Describe a panel as Grafana has it."""
    defaults: dict[str, Any] = {"unit": panel.unit, "min": 0}
    target = {"refId": "A", "expr": panel.query.replace("OWN", _OWN), "legendFormat": panel.legend}
    if panel.alarm:
        steps = [{"color": "green", "value": None}, {"color": panel.alarm, "value": 1}]
        unknown = {"type": "special", "options": {"match": "null", "result": {"text": "unknown", "color": "text"}}}
        defaults |= {"thresholds": {"mode": "absolute", "steps": steps}, "mappings": [unknown], "noValue": "unknown"}
    return {
        "id": number,
        "type": "stat" if panel.alarm else "timeseries",
        "title": panel.title,
        "datasource": _SOURCE,
        "gridPos": position,
        "fieldConfig": {"defaults": defaults, "overrides": []},
        "targets": [target | {"instant": bool(panel.alarm), "range": not panel.alarm}],
    }


def dashboard() -> dict[str, Any]:
    """Return the dashboard: a row of figures, and then the plots in rows of three."""
    width = _COLUMNS // len(FIGURES)
    placed = [(panel, {"x": width * place, "y": 0, "w": width, "h": 4}) for place, panel in enumerate(FIGURES)]
    for place, panel in enumerate(PLOTS):
        row, column = divmod(place, 3)
        placed.append((panel, {"x": 8 * column, "y": 4 + 8 * row, "w": 8, "h": 8}))
    variables: list[dict[str, Any]] = [{"name": "source", "type": "datasource", "query": "prometheus"}]
    for label in ("namespace", "job"):
        query = f"label_values(cachewall_tenants, {label})"
        choices = {"includeAll": True, "allValue": ".*", "refresh": 2}
        variables.append({"name": label, "type": "query", "datasource": _SOURCE, "query": query, **choices})
    return {
        "uid": "cachewall",
        "title": "cachewall",
        "schemaVersion": 39,
        "refresh": "30s",
        "time": {"from": "now-6h", "to": "now"},
        "templating": {"list": variables},
        "panels": [panel_json(panel, number, position) for number, (panel, position) in enumerate(placed, start=1)],
    }


if __name__ == "__main__":
    PATH.write_text(json.dumps(dashboard(), indent=1) + "\n")
