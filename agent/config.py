"""An agent's settings. `make reference` copies the keys' docstrings to docs/config.md."""

import socket
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from trimfleet.core.errors import BadInputError
from trimfleet.core.text.config import (
    Bytes,
    Cores,
    Currency,
    DaemonConfig,
    Price,
    Prices,
    Seconds,
    require_prices_in,
)
from trimfleet.core.text.currencies import currency_of
from trimfleet.daemons import web
from trimfleet.transport import channels

Watts = Annotated[float, Meta(gt=0, le=10_000)]
Count = Annotated[int, Meta(ge=1)]


class AgentConfig(DaemonConfig, frozen=True):
    name: str = ""
    """What people call it. Default: the host's name and the port."""
    labels: dict[str, str] = {}
    """Keys and values by which jobs select it. See docs/fleet.md#choosing-devices."""
    schedulers: tuple[str, ...] = ()
    """The addresses of the schedulers to register with."""
    advertise: str = ""
    """The address at which those should dial it. Default: from `listen`."""
    cores: Cores | None = None
    """The cores to use, as `"0-3,8"`. Default: all that it may use."""
    devices: Count = 1
    """Splits the cores into this many equal devices."""
    isa: str = ""
    """An older instruction set to tune for, such as `x86-64-v3` (AVX2), so that its models load on
    more hosts. Default: the host's newest."""
    gpus: tuple[str, ...] | None = None
    """The UUIDs of the GPUs to use, or `[]` for none. Default: all that `CUDA_VISIBLE_DEVICES`
    shows."""
    memory: Bytes | None = None
    """The memory for all its children together. It also caps each candidate's limit. Default: no
    limit."""
    cache: Bytes = Bytes(4 * 2**30)
    """The size of its cache. See docs/fleet.md#the-agents-cache."""
    shared_host: bool = False
    """Whether to back off while other programs use its cores."""
    revocable: bool = False
    """Whether its machine may be taken back. It then hands its queue back on SIGTERM."""
    leave_when_idle: Seconds | None = None
    """It exits after this long without work. Default: never."""
    share_gpus: bool = False
    """Whether to use a GPU that other processes hold. See docs/gpus.md#timing."""
    max_nodes: Count = 200_000
    """The most nodes that a graph may have."""
    max_batch: Count = 1024
    """The most attempts that one stream may queue."""
    powercap: Path = Path("/sys/class/powercap")
    """The folder of RAPL's counters."""
    allow_clocks: bool = False
    """Whether `throttle` may change clocks. See docs/throttle.md#changing-clocks."""
    cpufreq: Path = Path("/sys/devices/system/cpu/cpufreq")
    """The folder through which it changes CPU clocks."""
    watts_per_core: Watts | None = None
    """The power of a busy core, for estimates of energy where there is no meter."""
    watts_per_gpu: Watts | None = None
    """The same for a busy GPU."""
    price_per_kwh: Price | None = None
    """The price of energy, measured or estimated."""
    price_per_hour: Price | None = None
    """The price of one device's time. Builds that share the device pay a share each."""
    price_per_gpu_hour: Price | None = None
    """The same for a GPU. Default: `price_per_hour`."""
    metrics: str = web.OFF
    """The address for Prometheus, or `off`. See docs/monitoring.md#metrics."""
    expose_metrics: bool = False
    """Whether that address may be beyond loopback."""
    extensions: tuple[str, ...] | None = None
    """The CPU flags for narrow types that its models may need, such as `["avx512_vnni"]`. See
    docs/precision.md#microkernels. Default: all the host's, or none if `isa` is set."""
    currency: Currency | None = None
    """The ISO code of its prices. Default: the scheduler's."""

    def currency_sign(self) -> str:
        prices = (self.price_per_hour, self.price_per_gpu_hour, self.price_per_kwh)
        return Prices(self.currency, *prices).sign

    def own_name(self) -> str:
        path = channels.socket_path(self.listen)
        place = path.name if path else self.listen.rpartition(":")[2]
        return self.name or f"{socket.gethostname()}:{place}"

    def own_address(self) -> str:
        """Where schedulers should dial."""
        return self.advertise or channels.reachable(self.listen)

    def validate(self) -> None:
        for address in (self.listen, self.own_address()):
            channels.socket_path(address)
        channels.addresses_in(self.schedulers)
        require_prices_in(currency_of(self.currency_sign()), self)
        web.require_private(self.metrics, "metrics", exposed=self.expose_metrics or self.insecure)
        if self.memory is not None and self.memory < 2**29:
            raise BadInputError(
                "`memory` is under 512MiB, too little for the compiler. Raise it, or remove it."
            )
