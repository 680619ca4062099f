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
    """One `[[pools]]` table.

    `start_up` and `lifetime` are guesses, which give way to what is observed.
    `python`, `agent_config` and `logs` are paths on the nodes.
    """

    name: str
    partition: str = ""
    gres: str = ""
    cores: Count = 0
    options: tuple[str, ...] = ()
    min_agents: Count = 0
    max_agents: Count = 8
    price_per_hour: Price = Price(0)
    revocable: bool = False
    labels: dict[str, str] = {}
    time: Seconds = Seconds(4 * 3600)
    queue_time: Seconds = Seconds(3600)
    idle: Seconds = Seconds(120)
    start_up: Seconds = Seconds(60)
    lifetime: Seconds = Seconds(2 * 3600)
    python: str = sys.executable
    agent_config: str = ""
    logs: str = ""
    memory: Bytes | None = None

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
