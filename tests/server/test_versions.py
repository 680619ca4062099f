"""The engine with a model that has versions of its kernels."""

import pytest

from support.native import X
from support.ranged_models import assert_right
from support.versioned import versioned_model
from trimfleet.core.manifest import Version, Versions
from trimfleet.server import Engine, Rules
from trimfleet.server.engine.policy import choose_versions


@pytest.fixture(scope="module")
def versioned(tmp_path_factory):
    return versioned_model(tmp_path_factory.mktemp("versioned"))


@pytest.mark.parametrize("picks", [True, False])
def test_other_versions_run_and_give_right_answers(versioned, picks):
    with Engine(rules=Rules(picks_versions=picks)) as engine:
        engine.add("m", versioned)

        def run(feed):
            return engine.submit("m", feed).result(30)

        assert_right(run, versioned.parent / "m.onnx", [{"x": X * n} for n in (1, -1, 3)])
        assert (engine.activity().other_versions > 0) == picks


@pytest.mark.parametrize(("noise", "chosen"), [(0.03, [0, 1]), (0.2, [0, 0])])
def test_a_call_leaves_its_own_kernel_only_for_more_than_the_noise(noise, chosen):
    kept = Version("own", ((1.0,), (2.0,))), Version("other", ((0.98,), (1.8,)))
    choice = choose_versions(["k"], {"k": Versions((1,), (0.0, 1.0), kept, noise)}, 1)
    assert choice.versions[:, 0, 0].tolist() == chosen
