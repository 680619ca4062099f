"""The summary's rows, for results that are made up."""

import json
import re

import pytest

from trimfleet.cli.output import summary
from trimfleet.core.job import Filtering, Job, Result, StopReason
from trimfleet.core.manifest import FORMAT, MANIFEST, RANGED_VERSION
from trimfleet.core.model import Evaluation, Source
from trimfleet.core.precision import Layer, Precision
from trimfleet.core.tune_spec import TuneSpec


def job_with(reason=StopReason.CONVERGED, **found):
    result = Result(Evaluation(latency_ms=1.0, **found), reason, threads=1)
    return Job("id", "tiny", TuneSpec(Source("")), result=result)


def rows_of(job, out=None):
    lines = summary.as_text(job, out).plain.splitlines()
    return dict(re.split(" {2,}", line, maxsplit=1) for line in lines)


@pytest.mark.parametrize(
    ("precisions", "allowed"),
    [
        ([], "tolerance"),
        (["float32"], "tolerance"),
        (["float32", "int8", "int8"], "the rounding noise of int8"),
        (["int8", "bfloat16"], "the rounding noise of bfloat16 and int8"),
    ],
)
def test_the_check_says_why_its_difference_is_accepted(precisions, allowed):
    layers = tuple(Layer("matmul", Precision(name), 1, 100) for name in precisions)
    assert rows_of(job_with(layers=layers, max_error=0.1))["check"] == (
        f"matches ONNX Runtime within {allowed}; largest absolute difference 1.0e-01"
    )


@pytest.mark.parametrize("reason", StopReason)
def test_every_reason_to_stop_has_words(reason):
    assert rows_of(job_with(reason))["stopped"]


def test_the_filter_has_a_row_only_if_it_acted():
    job = job_with()
    assert "filter" not in rows_of(job)
    job.progress.filtering = Filtering(dropped=40, audited=20, audited_cold=4, stepped_back=True)
    assert rows_of(job)["filter"] == (
        "dropped 40 candidates predicted to be slow; an audit measured 20 more, and confirmed 4, "
        "so the filter stopped dropping"
    )


@pytest.mark.parametrize(
    "manifest", [json.dumps({"format": FORMAT, "version": RANGED_VERSION + 1}), "{", None]
)
def test_a_manifest_that_cannot_be_read_costs_only_the_row_of_inputs(manifest, tmp_path):
    if manifest is not None:
        (tmp_path / MANIFEST).write_text(manifest)
    rows = rows_of(job_with(), tmp_path)
    assert "inputs" not in rows
    assert rows["model"] == f"tiny, written to {tmp_path}"
    assert {"latency", "check", "to run it"} <= rows.keys()
