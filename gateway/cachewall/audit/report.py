"""Rendering audits as one self-contained HTML page. It has no script, and every value is escaped."""

import base64
import io
import time
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import jinja2
from matplotlib.figure import Figure

from cachewall.audit.outcome import Audit, Outcome, Samples

_HIT_COLOUR = "#d95f02"
_MISS_COLOUR = "#2f7ed8"
_BINS = 36
_READING_ORDER = ("timing", "neighbour", "signals", "canary", "boundary")


def render(audits: Sequence[Audit]) -> str:
    """Render the page, with a column for each audit. All of them must have run the same checks."""
    outcomes: dict[str, list[Outcome]] = {}
    for audit in audits:
        for outcome in audit.outcomes:
            outcomes.setdefault(outcome.check, []).append(outcome)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("cachewall.audit"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    templates.filters |= {"figure": _format_figure, "plot": _plot}
    return templates.get_template("report.html").render(
        audits=audits,
        checks={name: outcomes[name] for name in _READING_ORDER if name in outcomes},
        made=time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()),
        version=version("cachewall"),
    )


def _format_figure(value: Any) -> str:
    if value is None:
        return "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:.3g}"
    return str(value)


def _plot(outcome: Outcome) -> str:
    """Draw histograms of the times, or bars of the hits, as a data URL. No text of the endpoint's is drawn."""
    panel_count = max(1, len(outcome.samples))
    figure = Figure(figsize=(5.6, 0.5 + 1.35 * panel_count), layout="constrained")
    if outcome.samples:
        _draw_histograms(figure, outcome.samples)
    else:
        _draw_hit_bars(figure, outcome.figures)
    for panel in figure.axes:
        panel.spines[["top", "right"]].set_visible(False)
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Creator": None, "Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def _draw_histograms(figure: Figure, samples_by_key: dict[str, Samples]) -> None:
    axis_end_ms = _axis_end_ms(samples_by_key)
    panels = figure.subplots(len(samples_by_key), sharex=True, squeeze=False)[:, 0]
    for panel, (key, samples) in zip(panels, samples_by_key.items(), strict=True):
        series = [(samples.hits, _HIT_COLOUR, "sent before"), (samples.misses, _MISS_COLOUR, "fresh")]
        for times_s, colour, label in series:
            times_ms = [min(axis_end_ms, 1000 * seconds) for seconds in times_s]
            panel.hist(times_ms, bins=_BINS, range=(0, axis_end_ms), color=colour, alpha=0.7, label=label)
        title = f"Timed with the {key}"
        if key.startswith("same"):
            title += " (the control)"
        panel.set_title(title, size=10, loc="left")
        panel.set_ylabel("calls")
    panels[0].legend(frameon=False, fontsize=9)
    panels[-1].set_xlabel("milliseconds")


def _axis_end_ms(samples_by_key: dict[str, Samples]) -> float:
    """Return a little more than the 98th percentile of all times. Slower ones are counted in the last bin."""
    times_s = []
    for samples in samples_by_key.values():
        times_s += samples.hits + samples.misses
    times_s.sort()
    percentile_ms = 1000 * times_s[int(0.98 * (len(times_s) - 1))]
    return 1.1 * percentile_ms or 1


def _draw_hit_bars(figure: Figure, figures: dict[str, Any]) -> None:
    panel = figure.subplots()
    trials = figures["trials"]
    hits = [figures["control_hits"], figures["hits"]]
    bars = panel.barh(["fresh", "sent before"], hits, color=[_MISS_COLOUR, _HIT_COLOUR])
    panel.bar_label(bars, padding=3)
    panel.set(xlim=(0, 1.08 * trials), xlabel=f"hits of the other key, in {trials} trials")
