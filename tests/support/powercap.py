"""A powercap tree of plain files, whose counters move and wrap."""

import contextlib
import threading
import time

import psutil

RANGE_J = 200
IDLE_WATTS, WATTS_PER_CORE, DRAM_WATTS = 20, 30, 3


def replace_text(path, text):
    path.with_name("new").write_text(str(text))
    path.with_name("new").replace(path)


class Zone:
    def __init__(self, root, folder, name, range_j=RANGE_J):
        self.path, self.joules, self._range_j = root / folder, 0.0, range_j
        self.path.mkdir(parents=True)
        (self.path / "name").write_text(f"{name}\n")
        (self.path / "max_energy_range_uj").write_text(f"{range_j * 10**6}\n")
        self.spend(0)

    def spend(self, joules):
        self.joules += joules
        replace_text(self.path / "energy_uj", int(self.joules % self._range_j * 1e6))


def busy_s():
    times = psutil.cpu_times()
    return times.user + times.nice + times.system + times.irq + times.softirq


@contextlib.contextmanager
def live_tree(root):
    """The package draws power by this host's real load. Yields it and the DRAM zone."""
    package, dram = Zone(root, "intel-rapl:0", "package-0"), Zone(root, "intel-rapl:0:0", "dram")
    stop = threading.Event()

    def run():
        then, busy_before = time.monotonic(), busy_s()
        while not stop.wait(0.005):
            now, busy = time.monotonic(), busy_s()
            package.spend(IDLE_WATTS * (now - then) + WATTS_PER_CORE * (busy - busy_before))
            dram.spend(DRAM_WATTS * (now - then))
            then, busy_before = now, busy

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield package, dram
    finally:
        stop.set()
        thread.join()


def cpufreq_tree(root, cores):
    """A policy for each core, whose limits an administrator has narrowed."""
    limits = {
        "cpuinfo_min_freq": 800_000,
        "scaling_min_freq": 2_000_000,
        "scaling_max_freq": 3_200_000,
    }
    for core in cores:
        (policy := root / f"policy{core}").mkdir(parents=True)
        for name, value in (limits | {"related_cpus": core}).items():
            (policy / name).write_text(f"{value}\n")
    return lambda: {path.read_text().strip() for path in root.glob("*/scaling_m*_freq")}
