"""A whole model as agents see it: what to analyze, and what evaluating it gives."""

from enum import StrEnum, auto

from msgspec import Struct
from msgspec.structs import replace

from trimfleet.core.cost import EnergySource
from trimfleet.core.precision import (
    DEFAULT_MAX_ERROR,
    TENSOR_CORE_TYPES,
    Accuracy,
    Layer,
    Offer,
    Precision,
)
from trimfleet.core.ranges import Range, Usual
from trimfleet.core.space import Candidate, Task
from trimfleet.core.versions import VersionsKept


class InputShape(Struct, frozen=True):
    """The shape of one of a model's inputs."""

    name: str
    sizes: tuple[int, ...]


EVERY_NODE = "*"


class LeftOut(Struct, frozen=True):
    """What stays ONNX although it can be imported, as evaluations have named it.

    `wrong_nodes` are outputs of the exposed model, or `EVERY_NODE`.
    """

    wrong_nodes: tuple[str, ...] = ()
    slow_operators: tuple[str, ...] = ()


def numbered_key(number: int, name: str) -> str:
    """The array of one sample of one input, in a calibration file. Samples count from 0."""
    return f"{number}/{name}"


class Source(Struct, frozen=True):
    """A model to tune, as the digests of its blobs, with the shapes of its inputs.

    `blob` is the digest of an ONNX file. Its external weights have one of the `weights` digests as
    their location. `sample` is that of an .npz file with inputs for the check. `calibration` is
    that of one with more inputs, each with a leading axis of samples. Samples of different sizes
    are there one by one instead, under `numbered_key`. An `exposed` model has every node's result
    as an output. With `ranges`, the `shapes` are the sample's, and tuning favours the `usual`
    sizes.
    """

    blob: str
    shapes: tuple[InputShape, ...] = ()
    weights: tuple[str, ...] = ()
    sample: str = ""
    exposed: bool = False
    calibration: str = ""
    ranges: tuple[Range, ...] = ()
    usual: tuple[Usual, ...] = ()

    @property
    def blobs(self) -> tuple[str, ...]:
        return self.blob, *self.weights, *filter(None, [self.sample, self.calibration])


class SpaceKind(StrEnum):
    """Where candidates come from: trimfleet's own sketches, or TVM's MetaSchedule."""

    OWN = auto()
    METASCHEDULE = auto()


class Options(Struct, frozen=True):
    """How to compile. `target` is "cpu", "cuda", or one architecture such as "cuda:sm_90".

    On a CPU, `precision` may narrow a float model's layers, as far as the relative RMS error of
    each float output stays within `max_error`. On a GPU every product takes the `precision`, and a
    model that misses `max_error` is refused. `reduced_precision` is another name for float16.
    """

    target: str = "cpu"
    space: SpaceKind = SpaceKind.OWN
    reduced_precision: bool = False
    precision: Precision = Precision.OWN
    max_error: float = DEFAULT_MAX_ERROR

    @property
    def arch(self) -> str:
        return self.target.partition(":")[2]

    @property
    def asked_precision(self) -> Precision:
        """The precision, under whichever name it was given."""
        return Precision.FLOAT16 if self.reduced_precision else Precision(self.precision)

    @property
    def on_tensor_cores(self) -> Precision:
        """The type that a GPU's products were asked to take. It is float32 if none was."""
        if self.target != "cpu" and self.asked_precision in TENSOR_CORE_TYPES:
            return self.asked_precision
        return Precision.FLOAT32

    def canonical(self) -> "Options":
        """The same options, with float16 under the name that version 0.1.0 knows and has stored."""
        if self.asked_precision is Precision.FLOAT16:
            return replace(self, reduced_precision=True, precision=Precision.OWN)
        return self


class Analysis(Struct, frozen=True):
    """What importing a model finds: above all, its tasks.

    `plain_operators` have no sketch, and are compiled once with a plain parallel schedule. An
    analysis that was asked for `offers` has those, and no tasks. `ranged` says that the source's
    ranges were heeded: an older agent would not know of them. `precision` is the type of a GPU's
    products, which an older agent leaves at `OWN`.
    """

    tasks: tuple[Task, ...]
    weight_bytes: int
    plain_operators: tuple[str, ...] = ()
    offers: tuple[Offer, ...] = ()
    ranged: bool = False
    precision: Precision = Precision.OWN


class Selection(Struct, frozen=True):
    """One candidate for each of a model's workloads."""

    candidates: tuple[Candidate, ...]


class Part(Struct, frozen=True):
    """Nodes of model.onnx that run in one place: in our kernels if `tuned`, else in ONNX Runtime.

    `why` gives the reason, and `share` their part of the model's time, from 0 to 1.
    """

    name: str
    tuned: bool
    nodes: int
    why: str
    share: float


class SizeTiming(Struct, frozen=True):
    """A model with ranges, and ONNX Runtime, at one size. The weights of all sizes add up to 1."""

    sizes: dict[str, int]
    weight: float
    latency_ms: float
    reference_ms: float | None = None

    @property
    def ratio(self) -> float | None:
        """The model's time over ONNX Runtime's."""
        return self.latency_ms / self.reference_ms if self.reference_ms else None


class Evaluation(Struct, frozen=True):
    """The outcome of building, checking and timing a whole model.

    Of the selections offered, `chosen` indexes the best; the rest describes that one. `problem` is
    empty unless a selection failed to build, to run or to match ONNX Runtime; `wrong` says that it
    was the last. `reference_ms`, `files` (name to blob digest) and the energy of one inference are
    set when the model is delivered. An `unchecked` model was built for an absent GPU and never ran,
    so it has no figures. `turn_speedups` has ONNX Runtime's time over the model's for each turn of
    the delivery's timing. `parts` are a delivered CPU model's. One that was checked `by_region` has
    outputs that no two correct runs agree on.

    `left_out` names what should go back to ONNX Runtime. `attainable` is the share of ONNX
    Runtime's time that lies in regions which might beat it, if the model is partitioned.

    `layers` are set when a model is delivered. `accuracy` is set when a narrowed model, or one for
    tensor cores, is assessed or delivered.

    With ranges, each time is the weighted mean over the usual sizes. On delivery, `by_size` has
    those and some others, and `checked_sizes` all at which the model was checked.

    When two selections are timed, `ratio` is the first's time over the second's. For each workload
    in which they differ, `changes` has the share of the second's time that the first's kernel adds.

    `versions` answers an offer of them. If none was kept, nothing else is set.

    For a GPU, `reference_note` says how ONNX Runtime ran, or why it was not timed.
    """

    problem: str = ""
    wrong: bool = False
    chosen: int = 0
    latency_ms: float = 0.0
    spread_ms: float = 0.0
    max_error: float = 0.0
    reference_ms: float | None = None
    files: dict[str, str] = {}
    energy_mj: float | None = None
    energy_source: EnergySource = EnergySource.ABSENT
    unchecked: bool = False
    checked_against: str = "ONNX Runtime"
    turn_speedups: tuple[float, ...] = ()
    parts: tuple[Part, ...] = ()
    by_region: bool = False
    left_out: LeftOut = LeftOut()
    attainable: float | None = None
    layers: tuple[Layer, ...] = ()
    accuracy: Accuracy | None = None
    by_size: tuple[SizeTiming, ...] = ()
    checked_sizes: tuple[str, ...] = ()
    ratio: float | None = None
    changes: dict[str, float] = {}
    versions: VersionsKept | None = None
    reference_note: str = ""

    @property
    def verdict(self) -> str:
        """What the check of the outputs found, in words."""
        return f"matches {self.checked_against}{' region by region' if self.by_region else ''}"

    @property
    def placing(self) -> str:
        """What runs where in model.onnx, in one line."""
        tuned = [part.share for part in self.parts if part.tuned]
        if tuned:
            return f"{sum(tuned):.1%} of its time is in our kernels"
        return "nothing gains from our kernels, so all its nodes stay ONNX" if self.parts else ""

    @property
    def saved_ms(self) -> float:
        """The time that one inference saves against ONNX Runtime."""
        return (self.reference_ms or self.latency_ms) - self.latency_ms


class Roofline(Struct, frozen=True):
    """A device's measured peaks of arithmetic and bandwidth.

    Weights are read from memory as large as the model's, the rest from cache.
    """

    gflops: float
    weight_gb_per_s: float
    cache_gb_per_s: float
    narrow_gflops: dict[str, float] = {}

    def limit(
        self, flops: int, weight_bytes: int, activation_bytes: int, precision: str = "float32"
    ) -> tuple[float, str]:
        """The least microseconds that one call could take, and what bounds it."""
        compute = flops / self.narrow_gflops.get(precision, self.gflops)
        memory = weight_bytes / self.weight_gb_per_s + activation_bytes / self.cache_gb_per_s
        return max(compute, memory) / 1e3, "compute" if compute >= memory else "memory"


class KernelTime(Struct, frozen=True):
    """The time of all of a kernel's calls in one inference.

    `of_roofline` is the least time that its `bound`, "compute" or "memory", allows, over its own.
    """

    name: str
    candidate: str
    calls: int
    total_us: float
    of_roofline: float | None = None
    bound: str = ""


class Performance(Struct, frozen=True):
    """A tuned model's speed and energy, as measured on one device.

    `energy_note` names the meter, or says why there is none. A profile also has the `kernels`,
    slowest first, and on a CPU the `roofline`. A model with ranges was run at the `sizes`.
    """

    agent: str
    device_class: str
    latency_ms: float
    p99_ms: float
    per_second: float
    energy_mj: float | None = None
    energy_source: EnergySource = EnergySource.ABSENT
    energy_note: str = ""
    kernels: tuple[KernelTime, ...] = ()
    roofline: Roofline | None = None
    sizes: dict[str, int] = {}
