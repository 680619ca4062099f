"""Candidates that differ only in their settings share one compilation."""

import msgspec
import pytest

from support.kernels import TARGET, run_kernel
from trimfleet.compiler import build
from trimfleet.compiler import workload as w
from trimfleet.compiler.check.reference import reference
from trimfleet.compiler.cpu import tiled
from trimfleet.compiler.kernel.base import InvalidCandidateError
from trimfleet.compiler.kernel.stealing import STEAL
from trimfleet.compiler.spaces import space_of

ARGS = (w.Arg.dense((2, 301, 1024)), w.Arg.dense((2, 1024, 72), constant=True))
PRODUCT = w.Workload(w.Matmul(), ARGS, (w.Step("core"),), w.Arg.dense((2, 301, 72)))
FIRST = {"rows": 4, "vectors": 2, "block": 2, "depth": 0, "panels_outer": 0, "prefetch": 0}


def candidate(**knobs):
    start = space_of(PRODUCT, TARGET).starts[0]
    return msgspec.structs.replace(start, knobs=start.knobs | FIRST | {"shares": 1} | knobs)


@pytest.fixture
def built(tmp_path, monkeypatch):
    """Builds with one folder of templates: the object file, and whether LLVM ran."""
    runs, generate, kernel = [], build.generate, tmp_path / "kernel.o"
    monkeypatch.setattr(build, "generate", lambda *args: runs.append(1) or generate(*args))
    (tmp_path / "templates").mkdir()

    def object_file(**knobs):
        runs.clear()
        build.build_with_templates(
            PRODUCT, candidate(**knobs), TARGET, kernel, tmp_path / "templates"
        )
        return kernel.read_bytes(), bool(runs)

    return object_file


@pytest.mark.parametrize(
    "knobs",
    [
        {"block": 16, "shares": 2},
        {"panels_outer": 1, "shares": STEAL},
        {"block": 8, "panels_outer": 1, "shares": 4, "depth": 512},
    ],
)
def test_other_settings_compile_nothing_and_are_right(knobs, built, tmp_path):
    first, _ = built(depth=knobs.get("depth", 0))
    second, was_compiled = built(**knobs)
    assert not was_compiled
    assert second != first
    build.build_kernel(PRODUCT, candidate(**knobs), TARGET, tmp_path / "alone.o")
    assert second == (tmp_path / "alone.o").read_bytes()
    expected = reference(PRODUCT)
    assert expected.mismatch(run_kernel(PRODUCT, candidate(**knobs), expected.inputs)) == ""


def test_other_code_is_compiled(built):
    built(unroll=1)
    for knobs in ({"unroll": 2}, {"unroll": 1, "shares": 0}, {"unroll": 1, "prefetch": 1}):
        assert built(**knobs)[1], knobs


def test_a_damaged_template_is_compiled_again(built, tmp_path):
    sound, _ = built()
    (template,) = (tmp_path / "templates").glob("*.o")
    template.write_bytes(template.read_bytes()[:-1])
    assert built() == (sound, True)
    assert built() == (sound, False)


def test_a_template_does_not_admit_an_invalid_candidate(built, monkeypatch):
    monkeypatch.setattr(tiled, "MAX_STACK_WORDS", 2 * 4 * 2 * TARGET.lanes)
    built(depth=512, block=2)
    with pytest.raises(InvalidCandidateError, match="stack"):
        built(depth=512, block=4)
