"""One contract for every meter: RAPL on a tree of files, NVML through its real binding."""

import ctypes
import functools
import random
import time

import pynvml
import pytest

from support.gpus import build_nvml, put_gpu, require_gpu
from support.powercap import Zone
from trimfleet.agent.gpus import configured_cards, find_cards
from trimfleet.agent.meters.nvml import meter_of
from trimfleet.agent.meters.rapl import find_rapl
from trimfleet.core.errors import BadInputError


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return ctypes.CDLL(str(build_nvml(tmp_path_factory.mktemp("nvml"))))


@pytest.fixture
def gpus(library, tmp_path, monkeypatch):
    """Returns a function that sets a GPU's readings."""
    monkeypatch.setenv("FAKE_NVML", str(tmp_path))
    monkeypatch.setattr(pynvml, "nvmlLib", library)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    return functools.partial(put_gpu, tmp_path)


def gpu_meters():
    return [meter for card in find_cards().cards if (meter := meter_of(card)[0])]


class Rig:
    """Hardware that draws a given power on a clock that the test moves."""

    def __init__(self, kind, root, gpus, monkeypatch):
        self.now, self.joules, self.kind, self._root, self._gpus = 0.0, 0.0, kind, root, gpus
        monkeypatch.setattr(time, "monotonic", lambda: self.now)
        self._zone = Zone(root, "intel-rapl:0", "package-0")
        self.draw(100, 1)
        (self.meter,) = find_rapl(root).meters if kind == "rapl" else gpu_meters()

    def draw(self, watts, seconds):
        self.now += seconds
        self.joules += watts * seconds
        self._zone.spend(watts * seconds)
        self._gpus(0, joules=self.joules if self.kind == "nvml counter" else -1, watts=watts)

    def vanish(self):
        (self._root / "0").unlink()
        (self._zone.path / "energy_uj").unlink()


@pytest.fixture(params=["rapl", "nvml counter", "nvml sampled power"])
def rig(request, tmp_path, gpus, monkeypatch):
    return Rig(request.param, tmp_path, gpus, monkeypatch)


def test_the_total_is_within_two_percent_through_many_wraps(rig):
    draws, before, total = random.Random(0), rig.joules, 0.0
    for _ in range(300):
        rig.draw(draws.uniform(20, 400), 0.1)
        total += rig.meter.read()
    assert total == pytest.approx(rig.joules - before, rel=0.02)
    assert rig.meter.method == rig.kind


def test_a_meter_that_fails_gives_nothing_rather_than_zero_and_recovers(rig):
    rig.vanish()
    assert rig.meter.read() is None
    rig.draw(100, 0.1)
    assert rig.meter.read() is None
    rig.draw(100, 0.1)
    assert rig.meter.read() == pytest.approx(10, rel=0.02)


@pytest.mark.parametrize("known_range", [True, False])
def test_a_counter_that_was_reset_is_dropped(tmp_path, known_range):
    zone = Zone(tmp_path, "intel-rapl:0", "package-0", range_j=262_143)
    zone.spend(1000)
    if not known_range:
        (zone.path / "max_energy_range_uj").unlink()
    (meter,) = find_rapl(tmp_path).meters
    zone.spend(-999)
    assert meter.read() is None
    zone.spend(5)
    assert meter.read() == pytest.approx(5)


def test_a_driver_that_was_loaded_again_is_dropped(gpus):
    gpus(0, joules=500)
    (meter,) = gpu_meters()
    gpus(0, joules=1)
    assert meter.read() is None


@pytest.mark.parametrize(
    ("zones", "used"),
    [
        (
            {
                ":0": "package-0",
                ":0:0": "core",
                ":0:1": "uncore",
                ":0:2": "dram",
                ":1": "psys",
                "-mmio:0": "package-0",
            },
            ["package-0", "package-0/dram"],
        ),
        (
            {":0": "package-0-die-0", ":1": "package-0-die-1", ":2": "package-1-die-0"},
            ["package-0", "package-1"],
        ),
    ],
)
def test_nothing_is_counted_twice(tmp_path, zones, used):
    for suffix, name in zones.items():
        Zone(tmp_path, f"intel-rapl{suffix}", name)
    assert [meter.name for meter in find_rapl(tmp_path).meters] == used


def test_no_zones_or_unreadable_ones_give_the_reason(tmp_path):
    assert "no RAPL zones" in find_rapl(tmp_path).problem
    Zone(tmp_path, "intel-rapl:0", "package-0")
    (Zone(tmp_path, "intel-rapl:1", "package-1").path / "energy_uj").unlink()
    found = find_rapl(tmp_path)
    assert (found.meters, "rapl.rules" in found.fix) == ([], True)


def test_gpus_are_keyed_by_uuid_and_mig_gives_no_figure(gpus):
    gpus(0, "GPU-b", joules=0)
    gpus(1, "GPU-mig", mig=1, joules=0)
    gpus(2, "GPU-a", mig=0, joules=0)
    gpus(3, "GPU-mute")
    meters, problems = zip(*map(meter_of, find_cards().cards), strict=True)
    gpus(2, "GPU-a", joules=7)
    assert {meter.name: meter.read() for meter in meters if meter} == {"GPU-b": 0, "GPU-a": 7}
    assert "MIG slice" in problems[1]
    assert "reports neither" in problems[3]


def test_each_gpu_or_slice_is_a_device_and_the_config_chooses_among_them(gpus, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    gpus(0, "GPU-a", sm=80)
    gpus(1, "GPU-old", sm=70)
    gpus(2, "GPU-sliced", mig=2)
    found = configured_cards(None)
    assert [card.uuid for card in found.cards] == ["GPU-a", "MIG-103", "MIG-203"]
    assert (found.cards[0].gpu.arch, found.cards[0].gpu.multiprocessors) == ("sm_80", 8)
    assert "1g.10gb" in found.cards[1].gpu.model
    assert found.problems == ["GPU 1 is sm_70, and CUDA 13 needs sm_75 or later"]
    assert [card.uuid for card in configured_cards((" gpu-A",)).cards] == ["GPU-a"]
    assert configured_cards(()).cards == []
    with pytest.raises(BadInputError, match=r"'0', which is no UUID of this host \(GPU-a, "):
        configured_cards(("0",))


@pytest.mark.gpu
def test_a_real_gpu_draws_a_believable_power():
    require_gpu()
    if not (meters := gpu_meters()):
        pytest.skip("no GPU here has a meter")
    time.sleep(1)
    assert all(1 < meter.read() < 2000 for meter in meters)
