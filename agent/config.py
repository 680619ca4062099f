"""An agent's settings. docs/fleet.md describes each key."""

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
    labels: dict[str, str] = {}
    schedulers: tuple[str, ...] = ()
    advertise: str = ""
    cores: Cores | None = None
    devices: Count = 1
    isa: str = ""
    gpus: tuple[str, ...] | None = None
    memory: Bytes | None = None
    cache: Bytes = Bytes(4 * 2**30)
    shared_host: bool = False
    revocable: bool = False
    leave_when_idle: Seconds | None = None
    share_gpus: bool = False
    max_nodes: Count = 200_000
    max_batch: Count = 1024
    powercap: Path = Path("/sys/class/powercap")
    allow_clocks: bool = False
    cpufreq: Path = Path("/sys/devices/system/cpu/cpufreq")
    watts_per_core: Watts | None = None
    watts_per_gpu: Watts | None = None
    price_per_kwh: Price | None = None
    price_per_hour: Price | None = None
    price_per_gpu_hour: Price | None = None
    metrics: str = web.OFF
    expose_metrics: bool = False
    extensions: tuple[str, ...] | None = None
    currency: Currency | None = None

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
            raise BadInputError("`memory` is under 512MiB, too little for the compiler")
