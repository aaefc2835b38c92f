"""Line charts of the recent past, as points for the template to draw."""

import math
import time
from typing import NamedTuple

from cachewall.dialects.json_values import Json

Point = tuple[float, float]  # in the SVG's own units

_WIDTH = 300
_HEIGHT = 80
_MIN_WINDOW_S = 600
_MIN_TOP = 0.125
_MAX_LINES = 6


class Plot(NamedTuple):
    """One chart."""

    lines: dict[str, list[list[Point]]]  # by model. A line breaks where a minute has no value.
    top: float  # the value at the upper edge
    minutes: int  # how far back the left edge is


def plot_of(history: dict[str, list[Json]], measure: str, top: float | None = None, *, is_count: bool = False) -> Plot:
    """Plot one measure for the busiest models, which are in the same order in every plot.

    Without `top`, the scale ends at the first power of two that fits all values. A count leaves out the minute that has
    not ended until it is above the one before, since it would look like a fall.
    """
    now = time.time()
    requests = {model: sum(minute["requests"] for minute in minutes) for model, minutes in history.items()}
    busiest = sorted(sorted(history, key=lambda model: -requests[model])[:_MAX_LINES])
    minutes = [minute for model in busiest for minute in history[model]]
    window_s = max([_MIN_WINDOW_S, *(now - minute["time"] for minute in minutes)])
    if top is None:
        highest = max([1 if is_count else _MIN_TOP, *(minute[measure] or 0 for minute in minutes)])
        top = math.pow(2, math.ceil(math.log2(highest)))

    lines: dict[str, list[list[Point]]] = {model: [] for model in busiest}
    for model, runs in lines.items():
        previous_time = previous_value = 0
        for minute in history[model]:
            if minute[measure] is None:
                continue
            if minute["time"] - previous_time > 60:
                runs.append([])
            elif is_count and now - minute["time"] < 60 and minute[measure] <= previous_value:
                continue
            previous_time, previous_value = minute["time"], minute[measure]
            x = _WIDTH * (1 - (now - minute["time"]) / window_s)
            runs[-1].append((round(x, 1), round(_HEIGHT * (1 - minute[measure] / top), 1)))
    return Plot(lines, top, round(window_s / 60))
