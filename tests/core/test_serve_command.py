import shlex

import pytest

from trimfleet.core.serving import ServedModel, Variant
from trimfleet.core.wording.serve_command import serve_command


def model(name, *folders, slo_ms=20.0):
    return ServedModel(name, tuple(Variant({}, folder) for folder in folders), slo_ms)


def test_a_shell_gives_back_the_folders_and_the_targets():
    models = [
        model("it's $a", "/m/it's $a"),
        model("-b", "-b", slo_ms=3.6e6),
        model("c=d", "/m/c=d", slo_ms=1e3 * 0.0041),
    ]
    assert shlex.split(serve_command(models)) == [
        *("trimfleet", "serve", "/m/it's $a", "./-b", "/m/c=d"),
        *("--slo", "it's $a=20ms", "--slo=-b=3600000ms", "--slo", "c=d=4.1ms"),
    ]


@pytest.mark.parametrize(
    "served",
    [
        model("a", "/m/a/one class"),
        model("renamed", "/m/a/one class", "/m/a/another"),
        model("renamed", "/m/a"),
    ],
)
def test_a_model_goes_by_the_folder_that_was_given(served):
    assert serve_command([served]) == "trimfleet serve /m/a --slo a=20ms"


def test_folders_that_name_no_model_or_two_give_no_command():
    assert serve_command([model("a", "")]) == ""
    assert serve_command([model("a", "/x/out"), model("b", "/y/out")]) == ""
