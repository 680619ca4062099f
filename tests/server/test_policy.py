"""The policy and the dispatcher, which are C, and the profiles that Python gives them."""

import re
from pathlib import Path

import numpy as np
import pytest

from support import programs
from support.native import STRICT
from trimfleet.compiler.toolchain import RUNTIME_SOURCE
from trimfleet.server.engine import batching
from trimfleet.server.engine.dispatcher import SOURCES
from trimfleet.server.engine.policy import Profile
from trimfleet.server.engine.profiling import Costs

HERE = Path(__file__).parent
CHECKS = re.findall(r"^    CHECK\((\w+)\);", (HERE / "policy_checks.c").read_text(), re.MULTILINE)


def built(name, folder, *flags):
    includes = (f"-I{SOURCES}", f"-I{RUNTIME_SOURCE}")
    programs.run("cc", *STRICT, *includes, *flags, HERE / f"{name}.c", "-o", folder / name)
    return folder / name


@pytest.fixture(scope="module")
def policy_checks(tmp_path_factory):
    return built("policy_checks", tmp_path_factory.mktemp("policy"), "-Wno-unused-function")


@pytest.mark.parametrize("check", CHECKS)
def test_the_policy(policy_checks, check):
    assert programs.run(policy_checks, check).stdout == "passed\n"


def test_the_policy_calls_nothing_outside_itself(tmp_path):
    flags = ("-O0", "-fno-stack-protector", "-fkeep-static-functions", "-nostdlib", "-shared")
    programs.run("cc", *flags, SOURCES / "policy.c", "-o", tmp_path / "policy.so")
    symbols = programs.run("nm", tmp_path / "policy.so").stdout
    assert "policy_next" in symbols
    assert set(re.findall(r" U (\w+)", symbols)) <= {"memset", "memcpy"}


def test_the_dispatcher_is_clean_under_a_sanitiser(tmp_path, sanitiser):
    flags = ("-O1", *sanitiser, "-pthread")
    assert programs.run(built("dispatcher_checks", tmp_path, *flags)).stdout == "passed\n"


def test_times_between_measured_counts_follow_amdahl_and_never_rise():
    profile = Profile({1: np.array([8.0, 1.0]), 4: np.array([5.0, 3.0])})
    np.testing.assert_allclose(profile.seconds, [[8, 1], [6, 1], [16 / 3, 1], [5, 1]])


def costs_of(seconds_by_elements):
    return Costs({n: Profile({1: np.array([s])}) for n, s in seconds_by_elements.items()})


def test_a_size_between_profiles_is_interpolated_and_one_beyond_them_is_in_proportion():
    costs = costs_of({10: 2.0, 110: 7.0})
    found = [costs.on_one_core_s(elements) for elements in (1, 10, 30, 90, 110, 220)]
    assert found == pytest.approx([2, 2, 3, 6, 7, 14])


@pytest.mark.parametrize(
    ("large_s", "slack_s", "joins"),
    [(7, 6, True), (7, 4, False), (7, 1, True), (22, 100, False)],
    ids=["with time to spare", "not if that makes it late", "if it is late anyway", "no gain"],
)
def test_a_request_joins_a_batch(large_s, slack_s, joins):
    assert batching.should_join(costs_of({10: 2.0, 110: large_s}), 10, 10, slack_s, 20) == joins
