import shlex

import pytest

from trimfleet.cli.parser import parser
from trimfleet.core.serving import ServedModel, Variant
from trimfleet.core.wording.serve_command import serve_command


def model(name, *folders, slo_ms=20.0):
    return ServedModel(
        name, tuple(Variant({}, folder, device_class="one class") for folder in folders), slo_ms
    )


def test_serve_reads_the_folders_and_the_targets_through_a_shell():
    models = [
        model("it's $a", "/m/it's $a"),
        model("-b", "-b", slo_ms=3.6e6),
        model("c=d", "/m/c=d", slo_ms=1e3 * 0.0041),
    ]
    args = parser().parse_args(shlex.split(serve_command(models))[1:])
    assert list(map(str, args.folders)) == ["/m/it's $a", "-b", "/m/c=d"]
    assert dict(args.slo) == pytest.approx({"it's $a": 0.02, "-b": 3600, "c=d": 0.0041})


@pytest.mark.parametrize(
    "served",
    [
        model("a", "/m/a/one class"),
        model("renamed", "/m/a/one class", "/m/a/another"),
        model("renamed", "/m/a"),
        model("m", "/m/a"),
    ],
)
def test_a_model_goes_by_the_folder_that_was_given(served):
    assert serve_command([served]) == "trimfleet serve /m/a --slo a=20ms"


def test_folders_that_name_no_model_or_two_give_no_command():
    assert serve_command([model("a", "")]) == ""
    assert serve_command([model("a", "/x/out"), model("b", "/y/out")]) == ""
