"""Rendering a page of the console as HTML. Every value is escaped."""

import time
from collections.abc import Mapping
from decimal import Decimal
from functools import cache
from importlib.resources import files
from urllib.parse import quote, urlencode

import jinja2

from cachewall.admin.console.plots import plot_of
from cachewall.admin.figures import RECENT_MINUTES
from cachewall.reports.incidents import title_of
from cachewall.state.incidents import LEAK_KINDS, QUARANTINE_KINDS

ASSETS = {"style.css": "text/css", "console.js": "text/javascript"}  # with their media types

_UNKNOWN = "unknown"


def render(template: str, values: Mapping[str, object]) -> str:
    """Render one of the templates."""
    return _templates().get_template(template).render(values)


def asset(name: str) -> bytes:
    """Return the content of one of `ASSETS`."""
    return (files(__package__) / "templates" / name).read_bytes()


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cachewall.admin.console"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "count": _count,
        "percent": _percent,
        "duration": _duration,
        "money": _money,
        "age": _age,
        "utc": lambda moment: time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(moment)),
        "segment": lambda text: quote(text, safe=""),
        "incident_title": title_of,
    }
    environment.globals |= {
        "link": lambda page, **query: f"{page}?{urlencode(query)}",
        "plot_of": plot_of,
        "LEAK_KINDS": LEAK_KINDS,
        "QUARANTINE_KINDS": QUARANTINE_KINDS,
        "RECENT_MINUTES": RECENT_MINUTES,
    }
    return environment


def _count(number: int | None) -> str:
    return _UNKNOWN if number is None else f"{number:,}"


def _percent(share: float | None) -> str:
    """Format a share. Only none at all is 0%, and only all is 100%."""
    if share is None:
        return _UNKNOWN
    if 0 < share < 0.005:
        return "<1%"
    if 0.995 <= share < 1:
        return ">99%"
    return f"{share:.0%}"


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return _UNKNOWN
    if seconds < 0.9995:
        return f"{1000 * seconds:.0f} ms"
    return f"{seconds:.1f} s"


def _money(amount: Decimal | None) -> str:
    if amount is None:
        return _UNKNOWN
    if 0 < amount < Decimal("0.00005"):
        return "<0.0001"
    return f"{amount:,.4f}" if 0 < amount < 1 else f"{amount:,.2f}"


def _age(moment: float) -> str:
    seconds = time.time() - moment
    for unit, unit_s in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= unit_s:
            return f"{int(seconds // unit_s)} {unit} ago"
    return "just now"
