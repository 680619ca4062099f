import io
import json
import math
import os
import sys

from trimfleet.cli.output.json_lines import print_json
from trimfleet.core.forecast import Range


def test_a_line_is_json_in_any_locale_and_for_any_name_or_figure(monkeypatch):
    out = io.TextIOWrapper(io.BytesIO(), "ascii", "backslashreplace")
    monkeypatch.setattr(sys, "stdout", out)
    names = ["süd 🙂", os.fsdecode(b"\xff"), "NaN"]
    print_json({"names": names, "time_s": Range(math.nan, 1.5, math.inf)})
    expected = {"names": names, "time_s": {"low": None, "likely": 1.5, "high": None}}
    assert json.loads(out.buffer.getvalue()) == expected
