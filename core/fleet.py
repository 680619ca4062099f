"""Agents, as they describe themselves and as the scheduler lists them."""

from enum import StrEnum, auto

from msgspec import Struct, field

from trimfleet.core.cost import EnergySource
from trimfleet.core.device import Device

PROTOCOL = 1
"""Rises only when an older peer would misunderstand this one. Added fields do not raise it."""


class Versions(Struct, frozen=True):
    """The versions of an agent's software.

    Agents with equal `sketches` make the same tasks from a model and read knobs alike.
    """

    protocol: int = 0
    trimfleet: str = ""
    compiler: str = ""
    driver: str = ""
    sketches: dict[str, int] = {}


class Description(Struct, frozen=True):
    """What an agent tells the scheduler about itself.

    `instance` differs for each start. `problem` says why the agent cannot work, if so. `isolation`
    says which restraints were seen to hold in one of its children. `energy_note` names its CPUs'
    meters, or says why it has none; `metered_gpus` are the GPUs that have one. `max_batch` is how
    many attempts may be queued on a stream, or 0 if the agent does not say. `runs_engine` says that
    it can run a load in the server's engine.
    """

    name: str
    instance: str = ""
    devices: tuple[Device, ...] = ()
    labels: dict[str, str] = {}
    versions: Versions = field(default_factory=Versions)
    isolation: dict[str, bool] = {}
    problem: str = ""
    energy_source: EnergySource = EnergySource.ABSENT
    energy_note: str = ""
    metered_gpus: tuple[str, ...] = ()
    revocable: bool = False
    allows_clocks: bool = False
    max_batch: int = 0
    runs_engine: bool = False
    currency: str = ""
    """The code or symbol of its prices' currency. If it is empty, they are in the scheduler's."""
    unpriced: bool = False
    """Its work costs no money. An older agent does not say."""


class DeviceState(StrEnum):
    """Whether a device can take work, and if not, why."""

    READY = auto()
    SET_ASIDE = auto()
    """Slow or noisy: it gets only work that no other device can do."""
    BACKED_OFF = auto()
    DRAINING = auto()
    UNFIT = auto()
    UNREACHABLE = auto()


class DeviceStatus(Struct, frozen=True):
    """One device, as the scheduler lists it."""

    id: str
    device_class: str
    state: DeviceState
    reason: str = ""
    queued: int = 0
    trials: int = 0


class AgentStatus(Struct, frozen=True):
    """One agent, as the scheduler lists it. Its `state` is that of its most usable device."""

    name: str
    address: str
    state: DeviceState
    reason: str = ""
    devices: tuple[DeviceStatus, ...] = ()
    description: Description | None = None


class PoolStatus(Struct, frozen=True):
    """One Slurm pool, as the scheduler lists it.

    `start_up_s` and `lifetime_s` are as observed, over the allocations that are remembered. `money`
    is those allocations' time at the pool's price, and `reason` is in Slurm's words.
    """

    name: str
    partition: str
    revocable: bool
    price_per_hour: float
    max_agents: int
    wanted: int = 0
    starting: int = 0
    ready: int = 0
    revocations: int = 0
    start_up_s: float | None = None
    lifetime_s: float | None = None
    money: float = 0.0
    retry_in_s: float = 0.0
    reason: str = ""
    currency: str = ""
