"""Draws the README's chart from the recording of `make bench-headline`."""

import json
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from benchmarks.paths import RECORDED_DIR, ROOT

RECORDING, CHART = RECORDED_DIR / "headline.json", ROOT / "docs/images/headline.svg"
PEERS = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}
MODELS = {
    "resnet18": "ResNet-18",
    "resnet50": "ResNet-50",
    "mobilenet_v2": "MobileNet v2",
    "minilm": "MiniLM",
    "distilbert": "DistilBERT",
    "vit": "ViT-base",
}
MEAN = "mean"
_ROWS = MODELS | {MEAN: "geometric mean"}
_COLOURS = {"onnxruntime": "#2f6fb3", "openvino": "#e39b2d"}
# In pixels. A panel has the bars of one precision, and then their labels.
_NAMES, _BARS, _LABELS, _TOP, _ROW, _BAR, _BOTTOM = 115, 175, 155, 78, 38, 13, 46
_TICK = 0.25


def with_spread(ratios: Sequence[float]) -> str:
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}–{max(ratios):.2f})"


def means_of(cases: Mapping[str, Any]) -> dict[str, Any]:
    """One more case for each precision, with each timing's geometric mean over the models."""
    means: dict[str, Any] = {}
    for kind in _precisions(cases):
        each = [cases[f"{name}-{kind}"] for name in MODELS]
        means[f"{MEAN}-{kind}"] = mean = {}
        for peer in (peer for peer in PEERS if peer in each[0]):
            timings = zip(*(case[peer]["ratios"] for case in each), strict=True)
            mean[peer] = {
                "ratios": [statistics.geometric_mean(timing) for timing in timings],
                "accurate": all(case[peer]["accurate"] for case in each),
            }
    return means


def _precisions(cases: Mapping[str, Any]) -> list[str]:
    return list(dict.fromkeys(case.split("-")[1] for case in cases))


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" style="{style}">{words}</text>'


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height}" fill="{colour}"/>'


def _bar(left: float, y: float, scale: float, peer: str, found: Mapping[str, Any]) -> Iterator[str]:
    ratios = found["ratios"]
    yield _box(left, y, scale * statistics.median(ratios), _BAR, _COLOURS[peer])
    low, high = left + scale * min(ratios), left + scale * max(ratios)
    yield f'<path d="M{low:.1f} {y + 3}v7m0-3.5H{high:.1f}m0-3.5v7" stroke="#111" fill="none"/>'
    label = with_spread(ratios) + ("" if found["accurate"] else " †")
    style = "fill:#b3261e;font-weight:bold" if statistics.median(ratios) > 1 else ""
    yield _text(left + _BARS + 8, y + _BAR - 2, label, style)


def _panel(left: float, kind: str, cases: Mapping[str, Any], ticks: int) -> Iterator[str]:
    scale, height = _BARS / (ticks * _TICK), _ROW * len(_ROWS)
    yield _text(left, _TOP - 12, kind, "font-weight:bold;font-size:14px")
    for ratio in (tick * _TICK for tick in range(ticks + 1)):
        yield _box(left + scale * ratio, _TOP - 5, 1, height, "#111" if ratio == 1 else "#ddd")
        yield _text(left + scale * ratio, _TOP + height + 9, f"{ratio:g}", "text-anchor:middle")
    for row, name in enumerate(_ROWS):
        for place, peer in enumerate(PEERS):
            if found := cases[f"{name}-{kind}"].get(peer):
                yield from _bar(left, _TOP + row * _ROW + place * (_BAR + 1), scale, peer, found)


def draw(recording: Mapping[str, Any]) -> str:
    """For each precision a panel, with each model's time over each peer's."""
    cases = recording["cases"] | means_of(recording["cases"])
    kinds = _precisions(cases)
    found = [case[peer] for case in cases.values() for peer in PEERS if peer in case]
    ticks = math.ceil(max(1, *(max(each["ratios"]) for each in found)) / _TICK)
    width, height = _NAMES + len(kinds) * (_BARS + _LABELS), _TOP + len(_ROWS) * _ROW + _BOTTOM
    title = "trimfleet's latency ÷ the peer's, at equal precision. Under 1 is faster."
    parts = [_box(0, 0, width, height, "#fff"), _text(10, 20, title, "font-size:15px")]
    for place, (peer, name) in enumerate(PEERS.items()):
        parts.append(_box(10 + 170 * place, 32, _BAR, _BAR, _COLOURS[peer]))
        parts.append(_text(28 + 170 * place, 43, f"against {name}"))
    for row, name in enumerate(_ROWS.values()):
        parts.append(_text(_NAMES - 8, _TOP + row * _ROW + 18, name, "text-anchor:end"))
    for column, kind in enumerate(kinds):
        parts += _panel(_NAMES + column * (_BARS + _LABELS), kind, cases, ticks)
    footnote = "The median of three timings, with the lowest and the highest."
    if not all(each["accurate"] for each in found):
        footnote += " † The peer's sums overflow on this CPU, so its answers are less accurate."
    parts.append(_text(10, height - 10, footnote, "fill:#555"))
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}"'
    return "\n".join([f'{head} font-family="sans-serif" font-size="12">', *parts, "</svg>\n"])


if __name__ == "__main__":
    CHART.write_text(draw(json.loads(RECORDING.read_text())), "utf-8")
