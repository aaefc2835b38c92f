"""One self-contained page, with a column for each audit. It has no script, and every value is escaped."""

import base64
import io
import time
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import jinja2
from matplotlib.figure import Figure

from cachewall.audit.outcome import Audit, Outcome

_HIT, _MISS, _BINS = "#d95f02", "#2f7ed8", 36
_READING_ORDER = ("timing", "neighbour", "signals", "canary", "boundary")


def render(audits: Sequence[Audit]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("cachewall.audit"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    templates.filters |= {"figure": _figure, "plot": _plot}
    by_check = [{outcome.check: outcome for outcome in audit.outcomes} for audit in audits]
    return templates.get_template("report.html").render(
        audits=audits,
        checks={name: [each[name] for each in by_check] for name in _READING_ORDER if name in by_check[0]},
        made=time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()),
        version=version("cachewall"),
    )


def _figure(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:.3g}"
    return "none" if value is None else str(value)


def _plot(outcome: Outcome) -> str:
    """Histograms of the times, or bars of the hits, as a data URL. No text of the endpoint's is drawn."""
    figure = Figure(figsize=(5.6, 0.5 + 1.35 * max(1, len(outcome.samples))), layout="constrained")
    if outcome.samples:
        times = sorted(1000 * value for samples in outcome.samples.values() for kind in samples for value in kind)
        top = 1.1 * times[int(0.98 * (len(times) - 1))] or 1  # Slower ones are counted in the last bin.
        panels = figure.subplots(len(outcome.samples), sharex=True, squeeze=False)[:, 0]
        for panel, (key, samples) in zip(panels, outcome.samples.items(), strict=True):
            for values, colour, label in zip(samples, (_HIT, _MISS), ("sent before", "fresh"), strict=True):
                clipped = [min(top, 1000 * value) for value in values]
                panel.hist(clipped, _BINS, (0, top), color=colour, alpha=0.7, label=label)
            panel.set_title(f"Timed with the {key}" + " (the control)" * key.startswith("same"), size=10, loc="left")
            panel.set_ylabel("calls")
        panels[0].legend(frameon=False, fontsize=9)
        panels[-1].set_xlabel("milliseconds")
    else:
        panel, figures = figure.subplots(), outcome.figures
        bars = panel.barh(["fresh", "sent before"], [figures["control_hits"], figures["hits"]], color=[_MISS, _HIT])
        panel.bar_label(bars, padding=3)
        panel.set(xlim=(0, 1.08 * figures["trials"]), xlabel=f"hits of the other key, in {figures['trials']} trials")
    for panel in figure.axes:
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(image := io.BytesIO(), format="svg", metadata={"Creator": None, "Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
