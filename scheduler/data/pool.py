"""A kind of Slurm allocation, as the scheduler's config describes it."""

import re
import sys
from typing import Annotated

from msgspec import Meta

from trimfleet.core.errors import BadInputError
from trimfleet.core.text.config import Bytes, Price, Seconds, Section

Count = Annotated[int, Meta(ge=0, le=100_000)]
# An agent hears that it is wanted only when it registers, every few seconds.
_SHORTEST_IDLE_S = 10


class Pool(Section, frozen=True):
    """One `[[pools]]` table."""

    name: str
    """The pool's name, which is also its agents' label `pool`."""
    partition: str = ""
    """The partition to submit to. Default: Slurm's."""
    gres: str = ""
    """Slurm's generic resources. A pool with GPUs is started only for GPU jobs."""
    cores: Count = 0
    """The cores of each agent. Sharing a node disturbs timings and RAPL. Default: a whole node,
    exclusively."""
    options: tuple[str, ...] = ()
    """More flags for `sbatch`. Keep a pool to one kind of machine, since a job uses one device
    class."""
    min_agents: Count = 0
    """The agents that stay when there is no work."""
    max_agents: Count = 8
    """The most agents at once."""
    price_per_hour: Price = Price(0)
    """The price of one agent."""
    revocable: bool = False
    """Whether its machines may be taken back."""
    labels: dict[str, str] = {}
    """Keys and values by which jobs select its agents."""
    time: Seconds = Seconds(4 * 3600)
    """Slurm's time limit for an allocation."""
    queue_time: Seconds = Seconds(3600)
    """How long a request may wait in the queue before it is made again."""
    idle: Seconds = Seconds(120)
    """How long an agent stays without work; at least `10s`."""
    start_up: Seconds = Seconds(60)
    """A guess at an agent's time to start, until that is observed."""
    lifetime: Seconds = Seconds(2 * 3600)
    """A guess at the mean time to a revocation, until that is observed."""
    python: str = sys.executable
    """The path, on the nodes, of a Python that has trimfleet. Default: the scheduler's own."""
    agent_config: str = ""
    """The path, on the nodes, of an agent's config, for watts, `isa` and the like."""
    logs: str = ""
    """A folder on the nodes for the agents' logs. Default: none are kept."""
    memory: Bytes | None = None
    """The memory of each agent; at least `1GiB`. See docs/pools.md#memory. Default: the whole
    node's; with `cores`, 4 GiB and 512 MiB a core."""

    @property
    def has_memory_option(self) -> bool:
        return any(re.match("--mem(-per-[cg]pu)?[= ]", each) for each in self.options)

    @property
    def has_gpus(self) -> bool:
        return "gpu" in self.gres or any(each.startswith("--gpus") for each in self.options)

    @property
    def all_labels(self) -> dict[str, str]:
        return {"pool": self.name} | self.labels

    def _problem(self) -> str:
        if not re.fullmatch("[A-Za-z0-9][A-Za-z0-9_-]{0,31}", self.name):
            return "a name has up to 32 letters, digits, - and _"
        if self.min_agents > self.max_agents:
            return f"`min_agents` is above `max_agents`, which is {self.max_agents}"
        if self.idle < _SHORTEST_IDLE_S:
            return f"`idle` must be at least {_SHORTEST_IDLE_S}s"
        if not all(each.startswith("-") for each in self.options):
            return 'each of `options` is one flag of sbatch, as in "--account=ml"'
        if self.memory and self.has_memory_option:
            return "both `memory` and `options` ask for memory. Keep one"
        if self.memory and self.memory < 2**30:
            return "`memory` is under 1GiB, too little for an agent and its compiler"
        texts = (
            self.partition,
            self.gres,
            self.python,
            self.agent_config,
            self.logs,
            *self.options,
        )
        if odd := [text for text in texts if not text.isprintable()]:
            return f"{odd[0]!r} has a control or invisible character"
        if any(
            path and not path.startswith("/")
            for path in (self.python, self.agent_config, self.logs)
        ):
            return "`python`, `agent_config` and `logs` are on the nodes, and must start with /"
        return ""

    def validate(self) -> None:
        if problem := self._problem():
            raise BadInputError(f"pool {self.name!r}: {problem}")
