"""Questions about serving tuned models, and their answers."""

from collections import Counter

from msgspec import Struct, field

from trimfleet.core.budget import Budget, require_positive
from trimfleet.core.cost import EnergySource
from trimfleet.core.errors import BadInputError, LimitError
from trimfleet.core.load import Control, Served
from trimfleet.core.manifest import require_runnable
from trimfleet.core.range_rules import MAX_RANGES

MOST_MODELS, MOST_VARIANTS, _LONGEST_NAME, _LONGEST_PATH = 8, 64, 256, 4096
_SAMPLE_S, _MOST_SAMPLES, _HIGHEST_RATE = (0.2, 60), 200, 1e7


class Variant(Struct, frozen=True):
    """A tuned model: blob digests by file name, its owner's folder, and what its manifest says.

    One with ranges is called at the `sizes`, so one folder may give a variant for each batch.
    """

    files: dict[str, str]
    folder: str = ""
    batch: int = 1
    threads: int = 1
    device_class: str = ""
    gpu: bool = False
    sizes: dict[str, int] = {}


class ServedModel(Struct, frozen=True):
    """A model as it is served: its tuned variants, its SLO and its traffic.

    Its `variants` differ in batch size or device class. `rate` is in calls a second. `trace` is a
    blob of float64 gaps between arrivals, whose mean is 1. Without, they are Poisson.
    """

    name: str
    variants: tuple[Variant, ...]
    slo_ms: float
    rate: float = 0.0
    trace: str = ""

    def validate(self) -> None:
        require_positive(slo_ms=self.slo_ms)
        for files in [each.files for each in self.variants] or [{}]:
            require_runnable(files)
        names = (self.name, *(each.device_class for each in self.variants))
        names += tuple(name for each in self.variants for name in each.sizes)
        long = max(map(len, names)) > _LONGEST_NAME or any(
            len(v.folder) > _LONGEST_PATH for v in self.variants
        )
        if len(self.variants) > MOST_VARIANTS or long:
            raise LimitError(
                f"give at most {MOST_VARIANTS} folders for a model, and {_LONGEST_NAME} "
                "characters a name"
            )
        for each in self.variants:
            require_positive(batch=each.batch, threads=each.threads)
            if len(each.sizes) > MAX_RANGES or min(each.sizes.values(), default=0) < 0:
                raise BadInputError(f"give at most {MAX_RANGES} sizes, and none below zero")


class Sampling(Struct, frozen=True):
    """How latency under load is measured.

    An SLO bounds this `percentile` of the latency. One measurement lasts about `seconds`.
    """

    percentile: float = 99.0
    seconds: float = 2.0
    seed: int = 0

    @property
    def least_calls(self) -> int:
        """The calls that a run needs. With fewer, the percentile is merely the slowest call."""
        return round(100 / (100 - self.percentile))

    def validate(self) -> None:
        if not 50 <= self.percentile < 100:
            raise BadInputError(
                f"the percentile must be from 50 to under 100, not {self.percentile}"
            )
        if not _SAMPLE_S[0] <= self.seconds <= _SAMPLE_S[1]:
            raise BadInputError(f"a sample must last from {_SAMPLE_S[0]} s to {_SAMPLE_S[1]} s")


def _validate_budget(budget: Budget) -> None:
    budget.validate()
    if budget.goal_ms or budget.inferences:
        raise BadInputError("a goal and a number of inferences are for tuning. Leave them out.")


def _blobs(*models: ServedModel) -> tuple[str, ...]:
    files = (
        digest for model in models for each in model.variants for digest in each.files.values()
    )
    return *files, *(model.trace for model in models if model.trace)


class ThrottleSpec(Struct, frozen=True):
    """A request to find the setting that serves a model within its SLO on the least energy.

    The budget's `trials` are settings to sample.
    """

    model: ServedModel
    budget: Budget = field(default_factory=Budget)
    sampling: Sampling = field(default_factory=Sampling)

    @property
    def models(self) -> tuple[ServedModel, ...]:
        return (self.model,)

    @property
    def blobs(self) -> tuple[str, ...]:
        return _blobs(self.model)

    def validate(self) -> None:
        for part in (self.model, self.sampling):
            part.validate()
        _validate_budget(self.budget)
        if self.budget.trials is not None and not 1 <= self.budget.trials <= _MOST_SAMPLES:
            raise BadInputError(f"take from 1 to {_MOST_SAMPLES} samples")


class ColocateSpec(Struct, frozen=True):
    """A request to find the cheapest placement of several models within their SLOs.

    Without `device_classes`, the job looks at every connected class.
    """

    models: tuple[ServedModel, ...]
    device_classes: tuple[str, ...] = ()
    budget: Budget = field(default_factory=Budget)
    sampling: Sampling = field(default_factory=Sampling)

    @property
    def blobs(self) -> tuple[str, ...]:
        return _blobs(*self.models)

    def validate(self) -> None:
        if not 1 <= len(self.models) <= MOST_MODELS:
            raise BadInputError(f"give from 1 to {MOST_MODELS} models")
        if twice := [name for name, n in Counter(m.name for m in self.models).items() if n > 1]:
            raise BadInputError(f"more than one model is named {twice[0]!r}. Rename a folder.")
        for model in self.models:
            model.validate()
            if not 0 < model.rate <= _HIGHEST_RATE:
                raise BadInputError(
                    f"{model.name} needs a rate, above zero and up to {_HIGHEST_RATE:,.0f} a second"
                )
        self.sampling.validate()
        _validate_budget(self.budget)
        if self.budget.trials is not None:
            raise BadInputError("colocating takes no number of trials. Limit its time instead.")


class Point(Struct, frozen=True):
    """One setting, as measured. Latencies are a whole batch's; the rest is for single inferences.

    A `confirmed` one is from a longer run.
    """

    setting: dict[str, int]
    median_ms: float
    tail_ms: float
    per_second: float
    energy_mj: float
    calls: int
    confirmed: bool = False


class Throttled(Struct, frozen=True):
    """What a throttling job has found.

    `best` has the least energy within the SLO, or else the least latency. `left_out` says why a
    control was not searched. `saving` is a share of the `default`'s energy. `apply` and `undo` are
    shell commands for the clocks; `folder` holds the model to load. If that has ranges, `sizes` are
    those of the best setting, its batch included.
    """

    agent: str
    controls: tuple[Control, ...]
    left_out: dict[str, str]
    energy_source: EnergySource
    points: tuple[Point, ...] = ()
    default: Point | None = None
    best: Point | None = None
    meets_slo: bool = False
    saving: float | None = None
    front: tuple[Point, ...] = ()
    folder: str = ""
    apply: tuple[str, ...] = ()
    undo: tuple[str, ...] = ()
    sizes: dict[str, int] = {}


class Share(Struct, frozen=True):
    """Models on so many of a device's threads: in the server's `engine`, or else in turns."""

    models: tuple[str, ...]
    threads: int
    engine: bool = False


class Run(Struct, frozen=True):
    """One device under load, at `scale` times each model's rate. `money` is for a million calls."""

    scale: float
    models: tuple[str, ...]
    served: tuple[Served, ...]
    meets_slo: bool
    energy_mj: float | None = None
    energy_source: EnergySource = EnergySource.ABSENT
    money: float | None = None


class Arrangement(Struct, frozen=True):
    """Some models on one device. It carries `scale` times their rates: 0 if it meets no SLO.

    `run` is the highest measured load that met the SLOs, or else the lowest that was tried.
    `service_ms` has each model's median time for a call.
    """

    device_class: str
    shares: tuple[Share, ...]
    scale: float
    run: Run
    service_ms: dict[str, float] = {}
    price_per_hour: float | None = None

    @property
    def models(self) -> tuple[str, ...]:
        return tuple(name for share in self.shares for name in share.models)

    @property
    def engine(self) -> bool:
        return any(share.engine for share in self.shares)


class Placed(Struct, frozen=True):
    """An arrangement on so many devices, which split the traffic evenly.

    `confirmation` is a longer run at one device's part, and `measured_scale` the most that longer
    runs found a device to carry. `command` serves the models on one device, in the server's engine,
    so the figures are its own only if the arrangement is the engine's.
    """

    arrangement: Arrangement
    devices: int
    confirmation: Run | None = None
    measured_scale: float | None = None
    command: str = ""


class Colocated(Struct, frozen=True):
    """What a colocating job has found.

    `cost` is that of the placement, and `apart_cost` that of giving each model devices of its own.
    Both are the price of an hour if `priced`, and otherwise a number of devices. The `placement` is
    empty while some model has no arrangement that meets its SLO.
    """

    arrangements: tuple[Arrangement, ...] = ()
    placement: tuple[Placed, ...] = ()
    confirmed: bool = False
    priced: bool = False
    cost: float | None = None
    apart_cost: float | None = None
    notes: tuple[str, ...] = ()
