"""Rendering the console as HTML. It has no script, and every value is escaped."""

import math
from functools import cache
from importlib.resources import files
from typing import NamedTuple
from urllib.parse import urlencode

import jinja2

from cachewall.admin.status import TenantQuery
from cachewall.admin.tenants import Json

_PLOT_WIDTH = 440
_PLOT_HEIGHT = 110
_MIN_WINDOW_S = 600
_MIN_TOP = 0.125
_MAX_LINES = 6


class Plot(NamedTuple):
    """A line chart of the recent past, for the template to draw."""

    lines: dict[str, list[tuple[float, float]]]  # by model, in the SVG's own units
    top: float  # the value at the upper edge
    minutes: int  # how far back the left edge is


def render_console(status: Json, query: TenantQuery) -> str:
    """Render the console from what `status_of` returned."""

    def link(offset: int) -> str:
        return "?" + urlencode({"q": query.text, "offset": max(0, offset)})

    def age(moment: float) -> str:
        return _format_age(status["time"] - moment)

    plots = {"hit_rate": _plot(status, "hit_rate", top=1), "added_seconds": _plot(status, "added_seconds")}
    template = _templates().get_template("console.html")
    return template.render(**status, query=query, link=link, plots=plots, age=age)


def render_login(*, refused: bool) -> str:
    """Render the login form. With `refused`, it says that the token was wrong."""
    return _templates().get_template("login.html").render(refused=refused)


@cache
def stylesheet() -> bytes:
    """Return the CSS of both pages."""
    return (files("cachewall.admin") / "templates" / "style.css").read_bytes()


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cachewall.admin"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["grouped"] = _group_digits
    return environment


def _plot(status: Json, measure: str, top: float | None = None) -> Plot:
    """Plot one measure for the busiest models, which are in the same order in every plot.

    Without `top`, the scale ends at the first power of two that fits all values.
    """
    now = status["time"]
    history = status["history"]
    busiest = sorted(history, key=lambda model: (-len(history[model]), model))[:_MAX_LINES]

    window_s = _MIN_WINDOW_S
    highest = _MIN_TOP
    for model in busiest:
        for minute in history[model]:
            window_s = max(window_s, now - minute["time"])
            highest = max(highest, minute[measure] or 0)
    if top is None:
        top = math.pow(2, math.ceil(math.log2(highest)))

    lines: dict[str, list[tuple[float, float]]] = {model: [] for model in busiest}
    for model in busiest:
        for minute in history[model]:
            if minute[measure] is not None:
                x = _PLOT_WIDTH * (1 - (now - minute["time"]) / window_s)
                y = _PLOT_HEIGHT * (1 - minute[measure] / top)
                lines[model].append((round(x, 1), round(y, 1)))
    return Plot(lines, top, round(window_s / 60))


def _group_digits(number: int | None) -> str:
    if number is None:
        return "unknown"
    return f"{number:,}"


def _format_age(seconds: float) -> str:
    for unit, unit_s in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= unit_s:
            return f"{int(seconds // unit_s)} {unit} ago"
    return f"{max(0, int(seconds))} s ago"
