"""What a scheduler tells an agent that it starts through Slurm."""

from typing import Literal

from msgspec import Struct


class Order(Struct, frozen=True):
    """The settings of an agent that runs in a Slurm allocation.

    `pems` are the TLS files by name. `config` is an agent's config file on the node.
    """

    allocation: str
    name: str
    schedulers: tuple[str, ...]
    labels: dict[str, str]
    idle_s: float
    revocable: bool
    gpus: bool
    price_per_hour: float | None = None
    pems: dict[str, str] = {}
    config: str = ""
    version: Literal[1] = 1
