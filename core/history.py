"""What jobs have done, for those who ask afterwards."""

from enum import StrEnum, auto

import msgspec
from msgspec import Struct

from trimfleet.core.errors import BadInputError
from trimfleet.core.space import Candidate
from trimfleet.core.trial import Trial

TRIAL_LINE_VERSION = 1


class Grouping(StrEnum):
    """What usage is added up by."""

    OWNER = auto()
    LABEL = auto()
    MODEL = auto()
    TEAM = auto()
    TAG = auto()


BY_KEY = (Grouping.LABEL, Grouping.TAG)
"""The groupings that can look at one key alone."""


def parse_grouping(text: str) -> tuple[Grouping, str]:
    """Reads `team` or `tag:project`. Returns the grouping, and the key if there is one."""
    name, colon, key = (part.strip() for part in text.partition(":"))
    by = Grouping.__members__.get(name.upper())
    if by is None or (colon and (by not in BY_KEY or not key or "=" in key)):
        raise BadInputError(
            f"usage cannot be totalled by {text!r}. Give owner, team, model, tag or label, or one "
            "key of the last two, as in tag:project."
        )
    return by, key


class UsageTotal(Struct):
    """What the jobs of one owner, team, model, label or tag have cost, whatever their state.

    `unmetered_s` is the agents' CPU time that has no energy figure.
    """

    key: str
    jobs: int = 0
    failed: int = 0
    trials: int = 0
    wall_s: float = 0.0
    device_s: float = 0.0
    cpu_s: float = 0.0
    measured_j: float | None = None
    estimated_j: float | None = None
    unmetered_s: float = 0.0
    money: float | None = None
    currency: str = ""


class JobTrial(Struct, frozen=True):
    """A trial with the name of its task, and its `number`, which counts from 1 within the job."""

    number: int
    task: str
    trial: Trial


def trial_line(each: JobTrial) -> bytes:
    """The trial as one line of trials.jsonl."""
    known = {"version": TRIAL_LINE_VERSION, "number": each.number, "task": each.task}
    line = known | {"latency_us": each.trial.latency_us} | msgspec.structs.asdict(each.trial)
    return msgspec.json.encode(line) + b"\n"


class Code(Struct, frozen=True):
    """A kernel's generated code. `machine` is assembly for a CPU, and CUDA C for a GPU."""

    tir: str = ""
    machine: str = ""


class Explanation(Struct, frozen=True):
    """A task's winner: the one in the delivered model, else the best so far.

    `over_first` is its time over that of the first candidate timed. `problem` says why there is
    no `code`.
    """

    task: str
    calls: int
    arguments: dict[str, int]
    winner: Candidate
    trials: int = 0
    latency_us: float | None = None
    over_first: float | None = None
    code: Code = Code()
    problem: str = ""
