"""Charts, as the JSON that plotly.js draws. Plotly's Python classes take too long to import."""

import json
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from hydraspeed.report.markup import Html, tag
from hydraspeed.report.series import Series

Trace = dict[str, Any]

_COLOURS = ("#2563eb", "#ea7317", "#0f9d74", "#c2409a", "#7c5cd6", "#0ea5c6", "#a08400", "#64748b")
_DASHES = ("solid", "dash", "dot", "dashdot")
# A chart is some 500 pixels wide, so more bins would show nothing more. Its lines share them when many.
_BINS_PER_LINE, _BINS_PER_CHART = 500, 3000


def label(text: str) -> str:
    """Plotly reads tags and entities in every label."""
    return escape(text if len(text) <= 70 else f"{text[:69]}…", quote=False)


def stroke(index: int) -> dict[str, Any]:
    turn, place = divmod(index, len(_COLOURS))
    return {"color": _COLOURS[place], "dash": _DASHES[turn % len(_DASHES)], "width": 1.6}


def chart(title: str, traces: Sequence[Trace], **layout: Any) -> Html:
    if not traces:
        return Html()
    text = json.dumps({"data": traces, "layout": layout}, separators=(",", ":"), allow_nan=False)
    # Without a "<", no text can end the element.
    data = Html('<script type="application/json">' + text.replace("<", "\\u003c") + "</script>")
    return tag("figure", tag("figcaption", title), tag("div", style="chart"), data)


def over_steps(
    title: str,
    lines: Mapping[str, Series],
    legend: bool = True,
    best: tuple[float, float] | None = None,
    stops: Sequence[tuple[float, float]] = (),
    **yaxis: Any,
) -> Html:
    """A line's colour follows its place in `lines`, so that a run keeps it where another has no values."""
    bins = max(10, min(_BINS_PER_LINE, _BINS_PER_CHART // max(1, len(lines))))
    traces = []
    for index, (name, whole) in enumerate(lines.items()):
        series = whole.thinned(bins)
        if finite := series.finite:
            traces.append(
                {
                    "name": label(name),
                    "x": series.steps,
                    "y": [value and float(f"{value:.6g}") for value in series.values],
                    # A point between two gaps has no line to show it.
                    "mode": "lines" if 30 < len(finite) == len(series.values) else "lines+markers",
                    "line": stroke(index),
                    "marker": {"size": 5 if len(finite) <= 30 else 2},
                }
            )
    if stops:
        traces.append(_marks("stopped", stops, symbol="x", size=8, color="#1c2433"))
    if best is not None:
        traces.append(_marks("best", [best], symbol="star", size=13, color=_COLOURS[1]))
    xaxis = {"title": {"text": "step"}, "rangemode": "tozero"}
    return chart(title, traces, xaxis=xaxis, yaxis=yaxis, showlegend=legend)


def against(title: str, key: str, points: Mapping[str, tuple[list[Any], list[float]]]) -> Html:
    """Values over a key's settings, which are all numbers or all text."""
    traces, settings = [], [each for own, _ in points.values() for each in own]
    is_text = any(isinstance(each, str) for each in settings)
    for index, (name, (own, values)) in enumerate(points.items()):
        pairs = list(zip(map(label, own) if is_text else own, values, strict=True))
        traces.append(_marks(name, pairs, size=9, opacity=0.8, color=stroke(index)["color"]))
    is_wide = settings and not is_text and 0 < 8 * min(settings) < max(settings)
    xaxis: dict[str, Any] = {
        "title": {"text": label(key)},
        "type": "category" if is_text else "log" if is_wide else "linear",
    }
    if not is_text:
        xaxis |= {"tickvals": sorted(set(settings))} if len(set(settings)) <= 7 else {}
    return chart(title, traces, xaxis=xaxis | {"exponentformat": "e"}, showlegend=len(traces) > 1)


def _marks(name: str, points: Sequence[tuple[Any, float]], **marker: Any) -> Trace:
    x, y = zip(*points, strict=True)
    return {"name": name, "x": x, "y": y, "mode": "markers", "marker": marker}


def bars(title: str, lengths: Mapping[str, float], unit: str) -> Html:
    trace = {
        "type": "bar",
        "orientation": "h",
        "y": [label(name) for name in lengths],
        "x": list(lengths.values()),
        "marker": {"color": [stroke(index)["color"] for index in range(len(lengths))]},
        "texttemplate": "%{x:.3~r}",
        "hoverinfo": "skip",
    }
    axes = {"xaxis": {"title": {"text": unit}}, "yaxis": {"autorange": "reversed", "type": "category"}}
    return chart(title, [trace] if lengths else [], showlegend=False, **axes)
