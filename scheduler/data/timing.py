"""Where one finished job's time went."""

from msgspec import Struct

from trimfleet.core.model import Analysis
from trimfleet.core.space import Task
from trimfleet.core.tune_spec import TuneSpec

IMPORTING, CHECKING, MEASURING, DELIVERING = "importing", "checking", "measuring", "delivering"
"""The phases of a job outside its trials."""


def family_of(spec: TuneSpec, device_class: str) -> str:
    """The key of a family: jobs whose trials cost about the same."""
    key = f"{device_class} {spec.options.space} {spec.objective} {spec.search.tuner}"
    precision = spec.options.asked_precision
    return f"{key} {precision}" if precision.narrows else key


class Size(Struct, frozen=True, array_like=True):
    """The size of a task or of a model. `activation_bytes` are those that are not constant."""

    kind: str
    tasks: int
    flops: int
    weight_bytes: int
    activation_bytes: int

    @staticmethod
    def of_task(task: Task) -> "Size":
        return Size(
            task.kind,
            1,
            task.flops,
            task.weight_bytes,
            max(0, task.moved_bytes - task.weight_bytes),
        )

    @staticmethod
    def of_model(analysis: Analysis) -> "Size":
        tasks = analysis.tasks
        flops = sum(task.scaled_weight * task.flops for task in tasks)
        moved = sum(task.scaled_weight * Size.of_task(task).activation_bytes for task in tasks)
        return Size("model", len(tasks), round(flops), analysis.weight_bytes, round(moved))


class TaskTiming(Struct, array_like=True):
    """The device seconds of all of one task's trials.

    `wait_s` is what the scheduler saw beyond the agent's own time. `first` says that one of the
    trials had no rival, and needed no build.
    """

    size: Size
    trials: int = 0
    build_s: float = 0.0
    run_s: float = 0.0
    wait_s: float = 0.0
    first: bool = False

    @property
    def seconds(self) -> float:
        return self.build_s + self.run_s + self.wait_s


class Timing(Struct, frozen=True):
    """Where one finished job's time went. Forecasts are fitted on these.

    `phases` are the seconds outside trials, by name; a resumed job has none. A job that was not
    `alone` had to wait for others, so its phases are only its device seconds. `trials_a_task` is
    set if it ran until its gains ended.
    """

    family: str
    size: Size
    tasks: tuple[TaskTiming, ...]
    phases: dict[str, float] = {}
    alone: bool = True
    search_s: float = 0.0
    store_s: float = 0.0
    trials_a_task: float | None = None
    watts: float | None = None

    @property
    def trials(self) -> int:
        return sum(task.trials for task in self.tasks)
