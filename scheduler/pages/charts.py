"""Charts as inline SVG, with no script or style of their own: the page's sheet colours them."""

from collections.abc import Mapping, Sequence
from typing import Any

import pygal
from markupsafe import Markup
from pygal.style import Style

from trimfleet.core import serving
from trimfleet.scheduler.pages.figures import number

_XY = tuple[float, float]
_FONT_PX, _LONGEST_LABEL, _ROW_PX, _MOST_DOTS = 11, 26, 26, 80


def _config(**settings: Any) -> Any:
    sizes = ("label_font_size", "major_label_font_size", "title_font_size")
    return pygal.Config(
        js=[],
        css=[],
        style=Style(**dict.fromkeys(sizes, _FONT_PX)),
        disable_xml_declaration=True,
        no_prefix=True,
        show_legend=False,
        margin=10,
        max_scale=7,
        min_scale=3,
        value_formatter=number,
        x_value_formatter=number,
        **settings,
    )


def _svg(chart: Any, summary: str) -> Markup:
    def bare(root: Any) -> Any:
        for parent in list(root.iter()):
            for child in list(parent):
                tooltip = "tooltip-overlay" in (child.get("class") or "")
                if tooltip or callable(child.tag) or child.tag in ("defs", "desc", "title"):
                    parent.remove(child)
        for unused in ("id", "xmlns"):
            root.attrib.pop(unused, None)
        root.attrib.update({"class": "chart", "role": "img", "aria-label": summary})
        return root

    chart.add_xml_filter(bare)
    return Markup(chart.render(is_unicode=True))  # An XML writer made it, and escaped every text.


def latency_against_cost(
    points: Sequence[_XY], delivered: _XY | None, reference_ms: float | None
) -> Markup | None:
    """The chart of latency over the course of tuning. Points are CPU seconds and milliseconds."""
    if not (every := [*points, *filter(None, [delivered])]):
        return None
    right = 1.02 * max(x for x, _ in every) or 1.0
    top = 1.12 * max(reference_ms or 0, *(y for _, y in every)) or 1.0
    titles = {"x_title": "cost so far (CPU seconds)", "y_title": "latency (ms)"}
    chart = pygal.XY(_config(width=1000, height=270, xrange=(0, right), range=(0, top), **titles))
    chart.add("epochs", list(points), dots_size=4, show_dots=len(points) <= _MOST_DOTS)
    line = [(0, reference_ms), (right, reference_ms)] if reference_ms else []
    chart.add("reference", line, show_dots=False)
    chart.add("delivered", [delivered] if delivered else [], dots_size=6, stroke=False)
    return _svg(chart, "The model's latency against the cost of tuning")


def energy_against_latency(
    points: Sequence[serving.Point],
    front: Sequence[serving.Point],
    best: serving.Point,
    slo_ms: float,
) -> Markup:
    def places(*some: serving.Point) -> list[_XY]:
        return [(point.tail_ms, point.energy_mj) for point in some]

    right = 1.05 * max(slo_ms, *(p.tail_ms for p in points))
    top = 1.12 * max(p.energy_mj for p in points)
    titles = {"x_title": "tail latency (ms)", "y_title": "mJ an inference"}
    chart = pygal.XY(_config(width=1000, height=270, xrange=(0, right), range=(0, top), **titles))
    chart.add("front", places(*front), dots_size=4)
    chart.add("slo", [(slo_ms, 0), (slo_ms, top)], show_dots=False)
    chart.add("best", places(best), dots_size=6, stroke=False)
    chart.add("others", places(*(p for p in points if p not in front)), dots_size=3, stroke=False)
    return _svg(chart, "The energy of each setting against its latency")


def bars(
    labels: Sequence[str], series: Mapping[str, Sequence[float]], unit: str, summary: str
) -> Markup | None:
    """A stacked bar for each label, from the top."""
    if not any(value > 0 for values in series.values() for value in values):
        return None
    size = {"width": 480, "height": 70 + _ROW_PX * len(labels)}
    chart = pygal.HorizontalStackedBar(_config(x_title=unit, truncate_label=_LONGEST_LABEL, **size))
    chart.x_labels = ["".join(filter(str.isprintable, label)) for label in reversed(labels)]
    for name, values in series.items():
        chart.add(name, list(reversed(values)))
    return _svg(chart, summary)
