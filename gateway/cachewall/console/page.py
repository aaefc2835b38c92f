"""The console as HTML. It has no script, and every value is escaped."""

import math
from functools import cache
from importlib.resources import files
from typing import NamedTuple
from urllib.parse import urlencode

import jinja2

from cachewall.console.status import Query
from cachewall.console.tenants import Json

_WIDTH, _HEIGHT = 440, 110
_LEAST_WINDOW_S = 600
_MAX_LINES = 6


class Plot(NamedTuple):
    lines: dict[str, list[tuple[float, float]]]  # by model, in the SVG's own units
    top: float
    minutes: int


def render_console(status: Json, query: Query) -> str:
    def link(offset: int) -> str:
        return "?" + urlencode({"q": query.text, "offset": max(0, offset)})

    plots = {"hit_rate": _plot(status, "hit_rate", 1), "added_seconds": _plot(status, "added_seconds", None)}
    return (
        _templates()
        .get_template("console.html")
        .render(**status, query=query, link=link, plots=plots, age=lambda then: _age(status["time"] - then))
    )


def render_login(*, refused: bool) -> str:
    return _templates().get_template("login.html").render(refused=refused)


@cache
def stylesheet() -> bytes:
    return (files("cachewall.console") / "templates" / "style.css").read_bytes()


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("cachewall.console")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["grouped"] = lambda number: "unknown" if number is None else f"{number:,}"
    return environment


def _plot(status: Json, key: str, top: float | None) -> Plot:
    """The busiest models, in the same order in both plots."""
    busiest = sorted(status["history"].items(), key=lambda item: (-len(item[1]), item[0]))[:_MAX_LINES]
    series = {model: [(one["time"], one[key]) for one in minutes if one[key] is not None] for model, minutes in busiest}
    window = max([_LEAST_WINDOW_S, *(status["time"] - minutes[0]["time"] for _, minutes in busiest if minutes)])
    most = max((value for points in series.values() for _, value in points), default=0)
    scale = top or math.pow(2, math.ceil(math.log2(max(most, 0.125))))
    lines = {
        model: [
            (round(_WIDTH * (1 - (status["time"] - at) / window), 1), round(_HEIGHT * (1 - value / scale), 1))
            for at, value in points
        ]
        for model, points in series.items()
    }
    return Plot(lines, scale, round(window / 60))


def _age(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= size:
            return f"{int(seconds // size)} {unit} ago"
    return f"{max(0, int(seconds))} s ago"
