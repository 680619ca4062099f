"""A library with several kernels for a workload."""

import numpy as np
import pytest

from support import programs
from support.kernels import link_model
from support.native import X
from support.ranged_models import assert_right
from support.versioned import linked_with, others_of, wide_source, with_knobs
from trimfleet.agent.workers.versions.checks import check_delivered, wrong_versions
from trimfleet.compiler.build import symbol_of
from trimfleet.compiler.check.reference import MismatchError
from trimfleet.compiler.kernel_versions import OtherKernel
from trimfleet.runtime import load
from trimfleet.runtime.native import Internals
from trimfleet.runtime.versions import VersionedModel

FAILING = "int __tvm_ffi_%s(void) { return -1; }"
WRONG = """struct any { long type; float **data; };
int __tvm_ffi_%s(void *unused, struct any *args, int count) {
    **args[count - 1].data = 1000;
    return 0;
}"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("versions")
    linker, chosen = link_model(wide_source(folder), folder)
    linker.complete(chosen, folder / "out")
    return linker, chosen, others_of(linker, chosen, folder), folder


def with_last_version_from(source, built):
    """The model, and the symbol whose version 2 is compiled from that C."""
    linker, chosen, (*others, last), folder = built
    symbol = symbol_of(linker.lowered.workloads[last.candidate.workload])
    (folder / "own.c").write_text(source % symbol)
    programs.run("cc", "-c", "-fPIC", folder / "own.c", "-o", folder / "own.o")
    others.append(OtherKernel(last.candidate, folder / "own.o"))
    return load(linked_with(linker, chosen, others, folder)), symbol


def test_each_version_is_right_on_the_same_weights(built):
    out, folder = linked_with(*built), built[-1]
    assert (out / "weights.npz").read_bytes() == (folder / "out/weights.npz").read_bytes()
    assert not hasattr(Internals(load(folder / "out")).library, "trimfleet_version_1")
    model = load(out)
    assert set(model.manifest.versions) <= set(Internals(model).call_names)
    symbols = [symbol for symbol, each in model.manifest.versions.items() if len(each.kept) == 3]
    assert len(symbols) == 2
    versioned = VersionedModel(model, 2)
    for version in range(3):
        versioned.use(dict.fromkeys(symbols, version))
        assert_right(versioned.run, folder / "m.onnx", [{"x": X * (version + 1)}])
    with pytest.raises(LookupError, match="no version 3"):
        versioned.use({symbols[0]: 3})


def test_a_version_runs_only_where_it_is_asked_for(built):
    model, symbol = with_last_version_from(FAILING, built)
    versioned = VersionedModel(model, 1)
    versioned.use({symbol: 2})
    with pytest.raises(Exception, match=f"in the kernel {symbol}"):
        versioned.run({"x": X})
    versioned.use({symbol: 1})
    np.testing.assert_allclose(versioned.run({"x": X})[0], model.run({"x": X})[0], 1e-4, 1e-4)


def test_a_wrong_version_is_told_from_those_that_run_with_it(built):
    linker, (model, symbol) = built[0], with_last_version_from(WRONG, built)
    check = linker.lowered.check(linker.source, linker.folder)
    listed = {name: range(len(each.kept)) for name, each in model.manifest.versions.items()}
    assert wrong_versions(model, check, 2, listed) == {(symbol, 2)}
    with pytest.raises(MismatchError, match=f"version 2 of {symbol}"):
        check_delivered(model, check, 2)


def test_a_kernel_that_packs_otherwise_is_refused(built):
    linker, chosen, (*_, last), folder = built
    other = with_knobs(last.candidate, vectors=1 + (last.candidate.knobs["vectors"] == 1))
    with pytest.raises(ValueError, match="needs other weights"):
        linked_with(linker, chosen, [OtherKernel(other, last.path)], folder)
