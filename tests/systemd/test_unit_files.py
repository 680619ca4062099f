"""The files in systemd/, and the daemons' side of what the units expect."""

import os
import re
import socket
from pathlib import Path

import pytest

from support import programs
from support.native import wide_model
from support.processes import TRIMFLEET
from trimfleet.agent.config import AgentConfig
from trimfleet.core.text.config import read_config
from trimfleet.core.text.units import parse_seconds
from trimfleet.scheduler.config import SchedulerConfig
from trimfleet.server.daemon.config import ServerConfig

FOLDER = Path(__file__).parents[2] / "systemd"
CONFIGS = {"agent": AgentConfig, "scheduler": SchedulerConfig, "server": ServerConfig}

pytestmark = pytest.mark.parametrize("role", CONFIGS)


def unit(role):
    return FOLDER / f"trimfleet-{role}.service"


def setting(role, key):
    (value,) = re.findall(f"^{key}=(.*)", unit(role).read_text(), re.MULTILINE)
    return value


def test_the_unit_verifies_without_a_warning(role):
    programs.require("systemd-analyze")
    done = programs.run("systemd-analyze", "verify", "--recursive-errors=no", unit(role))
    assert done.stdout + done.stderr == ""


def test_the_unit_s_exposure_is_under_three(role):
    programs.require("systemd-analyze")
    report = programs.run("systemd-analyze", "security", "--offline=true", unit(role)).stdout
    assert float(re.search(r"Overall exposure level for \S+ (\d+\.\d)", report)[1]) < 3.0


def test_the_gpu_drop_in_verifies_and_stays_under_three(role, tmp_path):
    programs.require("systemd-analyze")
    joined = tmp_path / unit(role).name
    joined.write_text(unit(role).read_text() + (FOLDER / "gpu.conf").read_text())
    loader = FOLDER / "trimfleet-nvidia.service"
    done = programs.run("systemd-analyze", "verify", "--recursive-errors=no", joined, loader)
    assert done.stdout + done.stderr == ""
    programs.run("systemd-analyze", "security", "--offline=true", "--threshold=30", joined)


def test_nvidia_s_modules_are_loaded_outside_the_unit_s_device_policy(role):
    lines = (unit(role).read_text() + (FOLDER / "gpu.conf").read_text()).splitlines()
    assert {"Wants=trimfleet-nvidia.service", "After=trimfleet-nvidia.service"} <= set(lines)
    assert not [line for line in lines if line.startswith("Exec") and "nvidia" in line]
    assert setting("nvidia", "Type") == "oneshot"


def test_the_clocks_drop_in_verifies(role, tmp_path):
    programs.require("systemd-analyze")
    drop_in = (
        (FOLDER / "clocks.conf").read_text().replace("/opt/trimfleet/bin/trimfleet", TRIMFLEET)
    )
    (joined := tmp_path / unit(role).name).write_text(unit(role).read_text() + drop_in)
    done = programs.run("systemd-analyze", "verify", "--recursive-errors=no", joined)
    assert done.stdout + done.stderr == ""


def test_sysusers_creates_the_unit_s_user(role, tmp_path):
    programs.require("systemd-sysusers")
    (tmp_path / "etc").mkdir()
    flags = ("--dry-run", f"--root={tmp_path}", FOLDER / "trimfleet.sysusers")
    done = programs.run("systemd-sysusers", *flags)
    (line,) = re.findall(f"Creating user '{setting(role, 'User')}'.*", done.stderr)
    if role == "scheduler":  # Hosts share its blobs, so none may choose the id for itself.
        assert "UID 60741 and GID 60741" in line


def test_the_example_config_fits_the_unit(role):
    config = read_config(CONFIGS[role], FOLDER / f"{role}.toml", {})
    assert config.tls and not config.insecure
    if role != "server":  # It keeps no files.
        assert config.state == Path("/var/lib", setting(role, "StateDirectory"))
    assert config.drain_time < parse_seconds(setting(role, "TimeoutStopSec"))


def test_the_example_s_commented_keys_are_valid(role, tmp_path):
    path = tmp_path / "all.toml"
    path.write_text(re.sub(r"(?m)^#(?=[\w\[])", "", (FOLDER / f"{role}.toml").read_text()))
    assert read_config(CONFIGS[role], path, {}).tls.deny == tmp_path / "deny.txt"


def test_the_daemon_notifies_systemd(role, tmp_path):
    own = (role, "--state", tmp_path)
    if role == "server":
        own = ("serve", wide_model(tmp_path), "--http", "off")
    command = (TRIMFLEET, *own, "--listen", programs.free_address())
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind("")  # The kernel picks an abstract name, free of the limit on a path's length.
        manager.settimeout(30)
        address = "@" + manager.getsockname()[1:].decode()
        env = os.environ | {"NOTIFY_SOCKET": address, "WATCHDOG_USEC": "400000"}
        with programs.serving(tmp_path / "log", *command, env=env) as daemon:
            heard = [manager.recv(256) for _ in range(3)]
            assert heard == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]
            daemon.terminate()
            while (last := manager.recv(256)) == b"WATCHDOG=1":
                pass
            assert last == b"STOPPING=1"
            assert daemon.wait(30) == 0
