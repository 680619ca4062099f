"""Triton's own gRPC and HTTP clients, several at once."""

import platform
from pathlib import Path

import pytest

from support.triton import right_answers
from support.versioned import versioned_model

FORMAT_1 = Path(__file__).parents[1] / "compatibility/releases/0.1.0/tuned"


@pytest.mark.sweep
def test_they_get_right_answers(fixed, ranged, tmp_path):
    folders = {"fixed": fixed, "ranged": ranged, "versions": versioned_model(tmp_path / "built")}
    if platform.machine() == "x86_64":  # The release's model was built there.
        folders["format-1"] = FORMAT_1
    count, metrics = right_answers(tmp_path, folders, "--slo=1min")
    answered = [each.value for each in metrics if each.name.endswith("request_seconds_count")]
    assert count == sum(answered) == 160 * len(folders)
    (others,) = (each.value for each in metrics if each.name.endswith("version_calls_total"))
    assert others > 0
