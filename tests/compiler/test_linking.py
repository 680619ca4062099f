"""The block of weights: its cache, and selections that share one."""

import dataclasses

import numpy as np
import pytest

from benchmarks.damage import WAYS, spoil
from support.kernels import TARGET
from support.models import save
from trimfleet.compiler import linking
from trimfleet.compiler.build import build_kernel
from trimfleet.compiler.linking import Linker
from trimfleet.compiler.lowered import Lowered
from trimfleet.compiler.lowering import lower
from trimfleet.compiler.spaces import space_of
from trimfleet.core.system import seals

TWO_LAYERS = """g (float[1,32,16,16] x) => (float[1,16,16,16] y) {
    a = Conv<pads=[1,1,1,1]>(x, wide)
    y = Conv(a, narrow)
}"""


class Selections:
    """A model with two selections, whose first layers are `tiled` and `winograd`."""

    def __init__(self, folder):
        self.folder, path = folder, folder / "model.onnx"
        save(path, TWO_LAYERS, wide=(32, 32, 3, 3), narrow=(16, 32, 1, 1))
        for name in ("lowered", "prepared"):
            (folder / name).mkdir()
        lower(path, (), TARGET, folder / "lowered")
        lowered = Lowered.read(folder / "lowered")
        self.linker = Linker(lowered, folder / "lowered", folder / "prepared", TARGET, "test", path)
        self.check = lowered.check(path, folder / "lowered")
        self.tiled, self.winograd = self._preferring("tiled"), self._preferring("winograd")

    def _preferring(self, sketch):
        chosen = {}
        for digest, workload in self.linker.lowered.workloads.items():
            starts = space_of(workload, TARGET).starts
            chosen[digest] = next((each for each in starts if each.sketch == sketch), starts[0])
            build_kernel(workload, chosen[digest], TARGET, self._object(chosen[digest]))
        return chosen

    def _object(self, candidate):
        return self.folder / f"{candidate.workload}-{candidate.sketch}.o"

    def load(self, linker, chosen, out):
        out.mkdir()
        linker.link(chosen, list(map(self._object, chosen.values())), out)
        return linker.load(chosen, out)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Selections(tmp_path_factory.mktemp("linking"))


@pytest.fixture
def reads(monkeypatch):
    """The digest of each constant that is read in order to be packed."""
    seen, read = [], linking.read_constant

    def counted(folder, digest):
        seen.append(digest)
        return read(folder, digest)

    monkeypatch.setattr(linking, "read_constant", counted)
    return seen


def test_selections_that_are_loaded_together_pack_a_common_weight_once(model, reads, tmp_path):
    both = model.tiled, model.winograd
    linker = dataclasses.replace(model.linker, prepared=tmp_path, together=both)
    for number, chosen in enumerate(both):
        model.check.every_sample(model.load(linker, chosen, tmp_path / str(number)).run)
    assert sorted(map(reads.count, set(reads))) == [1, 2]


def test_only_transformed_weights_are_cached(model, reads, tmp_path):
    linker = dataclasses.replace(model.linker, prepared=tmp_path)
    for name in ("first", "second"):
        model.check.every_sample(model.load(linker, model.winograd, tmp_path / name).run)
    assert sorted(map(reads.count, set(reads))) == [1, 2]


@pytest.mark.parametrize("way", WAYS)
def test_spoilt_cached_weights_are_packed_again(model, way, tmp_path):
    linker = dataclasses.replace(model.linker, prepared=tmp_path)
    sound = linker.weights_of(model.winograd, linker.lowered.whole)
    (cached,) = (path for path in tmp_path.iterdir() if path.suffix != seals.SUFFIX)
    spoil(cached, way)
    np.testing.assert_equal(linker.weights_of(model.winograd, linker.lowered.whole), sound)
    assert seals.is_sound(cached)
