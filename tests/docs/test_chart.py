"""The README's chart and its means are those of the recording of `make bench-headline`."""

import json

import pytest

from benchmarks import headline_chart
from support.manual import ROOT

RECORDING = json.loads(headline_chart.RECORDING.read_text())


def test_the_chart_is_current():
    drawn = headline_chart.draw(RECORDING)
    assert headline_chart.CHART.read_text("utf-8") == drawn, "python -m benchmarks.headline_chart"


@pytest.mark.parametrize("page", ["README.md", "docs/benchmarks.md"])
def test_the_means_are_quoted_with_their_spread(page):
    text = (ROOT / page).read_text("utf-8")
    means = headline_chart.means_of(RECORDING["cases"]).values()
    quoted = [headline_chart.with_spread(each["ratios"]) for m in means for each in m.values()]
    assert quoted and [each for each in quoted if each not in text] == []


def test_a_mean_is_taken_within_each_timing_and_a_loss_is_marked():
    rows = [[1, 4, 2]] * 3 + [[4, 4, 0.5]] * 3
    cases = {
        f"{name}-int8": {"openvino": {"ratios": ratios, "accurate": True}}
        for name, ratios in zip(headline_chart.MODELS, rows, strict=True)
    }
    (mean,) = headline_chart.means_of(cases).values()
    assert mean["openvino"]["ratios"] == pytest.approx([2, 4, 1])
    assert 'bold">2.00 (1.00–4.00)<' in headline_chart.draw({"cases": cases})
