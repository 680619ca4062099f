"""Tuned models under load on one device: what is asked of an agent, and what it finds."""

from msgspec import Struct

from trimfleet.core.cost import EnergySource

GPU_CLOCK, MEMORY_CLOCK, POWER_LIMIT = "gpu_clock_mhz", "memory_clock_mhz", "power_limit_w"
CPU_CLOCK, THREADS, BATCH = "cpu_clock_mhz", "threads", "batch"
CLOCKS = (GPU_CLOCK, MEMORY_CLOCK, POWER_LIMIT, CPU_CLOCK)
"""The controls that change the hardware. The highest value of each leaves it as it is."""


class Control(Struct, frozen=True):
    """Something that throttling may set, such as a clock. Its `values` are in rising order."""

    name: str
    values: tuple[int, ...]


class Tenant(Struct, frozen=True):
    """One model under load, and the calls that it gets.

    `files` has the model's blob digests. With no `rate`, each call follows the last. `gaps` are
    between arrivals, in units of 1 / `rate`. Without them, arrivals are Poisson. A model with
    ranges is called at the `sizes`, and at its heaviest usual size for the rest. `target_ms` is
    the latency that an engine aims at.
    """

    files: dict[str, str]
    rate: float = 0.0
    gaps: tuple[float, ...] = ()
    seed: int = 0
    sizes: dict[str, int] = {}
    target_ms: float = 0.0


class Lane(Struct, frozen=True):
    """Cores that some tenants share: in one queue of calls, or in the server's `engine`."""

    threads: int
    tenants: tuple[Tenant, ...]
    engine: bool = False


class Load(Struct, frozen=True):
    """One run of models on a device. The `clocks` are set for as long as it lasts."""

    lanes: tuple[Lane, ...]
    seconds: float
    percentile: float = 99.0
    clocks: dict[str, int] = {}


class Served(Struct, frozen=True):
    """How one tenant's calls went in a run.

    A latency runs from the intended arrival, also for an unanswered call. `service_ms` are the
    calls' own times, in order, without waiting. In an engine they are from lone calls before the
    load, and `busy_ms` is the time between answers while such calls keep all its cores busy.
    """

    calls: int
    per_second: float
    median_ms: float
    tail_ms: float
    service_ms: tuple[float, ...] = ()
    busy_ms: float | None = None


class Loaded(Struct, frozen=True):
    """What an agent measured in a `Load`.

    `energy_mj` is for one call, over all tenants. The prices are this device's.
    """

    served: tuple[Served, ...]
    energy_mj: float | None = None
    energy_source: EnergySource = EnergySource.ABSENT
    price_per_hour: float | None = None
    price_per_kwh: float | None = None
