import math
import os
import pwd
from pathlib import Path

import pytest

from trimfleet.core.errors import BadInputError
from trimfleet.core.system.host import cpu_quota, default_state, ensure_home


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000"}, 1.5),
        ("0::/outside", {"cpu.max": "400000 100000"}, 4),
        ("0::/", {}, math.inf),
        (
            "3:memory:/a\n2:cpu,cpuacct:/a",
            {"cpu,cpuacct/cpu.cfs_quota_us": "200000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            2,
        ),
    ],
)
def test_the_tightest_quota_counts(membership, files, cores, tmp_path):
    named = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{n}": v for n, v in files.items()}
    for name, text in named.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpu_quota(tmp_path) == cores


@pytest.fixture
def homeless(monkeypatch):
    """A user id with no passwd entry and no HOME."""
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)


def test_a_user_without_a_home_is_asked_for_a_state_folder(homeless):
    with pytest.raises(BadInputError, match="no home folder.*Give --state"):
        default_state()
    os.environ["XDG_STATE_HOME"] = "/state"
    assert default_state() == Path("/state/trimfleet")


def test_only_a_user_without_a_home_is_given_one(homeless):
    ensure_home()
    assert Path.home() == Path("/")
    os.environ["HOME"] = "/home/ann"
    ensure_home()
    assert default_state() == Path("/home/ann/.local/state/trimfleet")
