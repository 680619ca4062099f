"""The steps that an agent's children perform, and the answer to each."""

from typing import ClassVar

from msgspec import Struct
from msgspec.structs import replace

from trimfleet.core.device import Cpu, Gpu
from trimfleet.core.load import Load, Served
from trimfleet.core.manifest import Versions
from trimfleet.core.model import Evaluation, InputShape, KernelTime, LeftOut, Options, Roofline
from trimfleet.core.precision import Narrowing, Precision
from trimfleet.core.ranges import Range, Usual
from trimfleet.core.space import Candidate
from trimfleet.core.trial import Measurement

RESULT = "result"
"""The one entry of its scratch folder that a child can hand over; see `_BaseStep.result`."""


class Built(Struct, frozen=True):
    """A candidate, and the file of its compiled kernel."""

    candidate: Candidate
    path: str


_CPU_ENERGY_WINDOW_S = 0.4
GPU_ENERGY_WINDOW_S = 1.2
"""A `RunWindow` this long spans enough steps of a GPU's energy counter to be within 3%."""


class RunWindow(Struct, frozen=True):
    """One call repeated, between two readings of the host's monotonic clock."""

    began: float
    ended: float
    runs: int
    cpu_s: float


class _ForDevice(Struct, frozen=True, kw_only=True):
    """The keyword fields that every step has."""

    gpu: Gpu | None = None
    extensions: tuple[str, ...] = ()


class _BaseStep(_ForDevice, frozen=True, tag=True):
    """A piece of work for one child.

    A timed step has its device to itself; others share the cores, one step to a core.

    On a GPU, `resident` steps follow each other in one child. A step that `takes_trial_limits` has
    limits that grow with the user's --trial-timeout and --trial-memory.
    """

    timed: ClassVar[bool] = False
    resident: ClassVar[bool] = False
    takes_trial_limits: ClassVar[bool] = False
    cpu: Cpu
    threads: int

    def reads(self) -> list[str]:
        """What the child may read, beside the system's files."""
        return []

    def writes(self) -> list[str]:
        """Where it may write, beside its scratch folder."""
        return []

    def result(self) -> str:
        """Where its scratch folder's entry `RESULT` goes, if it leaves one and ends well."""
        return ""


class Probe(_BaseStep, frozen=True):
    """Tries what a child can do, and answers with `Probed`. The two files should not open."""

    key: str
    state_file: str


class Probed(Struct, frozen=True):
    """The sketches' versions, and which kinds of isolation hold."""

    sketches: dict[str, int]
    isolation: dict[str, bool]


class BuildStandard(_BaseStep, frozen=True):
    """Compiles the fixed kernel that `Calibrate` times, into the file `kernel`."""

    kernel: str

    def result(self) -> str:
        return self.kernel


class Calibrate(_BaseStep, frozen=True):
    """Times a fixed kernel.

    Answers with a `Calibration`. A GPU needs the `kernel` that `BuildStandard` made.
    """

    timed: ClassVar[bool] = True
    resident: ClassVar[bool] = True
    kernel: str = ""

    def reads(self) -> list[str]:
        return [self.kernel] if self.kernel else []


class _Import(_BaseStep, frozen=True, kw_only=True):
    """A step that opens the ONNX file `model`. A file that was not given has an empty path."""

    takes_trial_limits: ClassVar[bool] = True
    model: str
    shapes: tuple[InputShape, ...]
    options: Options
    max_nodes: int
    weights: tuple[str, ...] = ()
    sample: str = ""
    calibration: str = ""
    ranges: tuple[Range, ...] = ()

    def reads(self) -> list[str]:
        return [self.model, *self.weights, *filter(None, (self.sample, self.calibration))]


class Lower(_Import, frozen=True, kw_only=True):
    """Fills the folder `lowered` unless it exists, and answers with an `Analysis`."""

    lowered: str
    exposed: bool = False
    left_out: LeftOut = LeftOut()
    narrowing: Narrowing = Narrowing()
    usual: tuple[Usual, ...] = ()

    def reads(self) -> list[str]:
        return [*super().reads(), self.lowered]

    def result(self) -> str:
        return self.lowered


class Narrow(_Import, frozen=True):
    """Finds which layers could be narrow, and answers with an `Analysis` that has only offers."""


class Build(_BaseStep, frozen=True):
    """Compiles one candidate of the workload `definition`.

    The folder `templates` keeps machine code that several of the workload's candidates share.
    """

    takes_trial_limits: ClassVar[bool] = True
    definition: bytes
    kernel: Built
    templates: str = ""

    def writes(self) -> list[str]:
        return [self.templates] if self.templates else []

    def result(self) -> str:
        return self.kernel.path


class ShowCode(_BaseStep, frozen=True):
    """Compiles one candidate, and answers with its `Code`."""

    definition: bytes
    candidate: Candidate


class Run(_BaseStep, frozen=True):
    """Checks and times a kernel, and answers with `Timings`. `for_energy` adds windows."""

    timed: ClassVar[bool] = True
    resident: ClassVar[bool] = True
    takes_trial_limits: ClassVar[bool] = True
    definition: bytes
    kernel: Built
    rival: Built | None
    footprint_bytes: int
    reference: str
    for_energy: bool = False

    @property
    def window_s(self) -> float:
        """Of each energy window. The kernel has two, and so has its rival."""
        return GPU_ENERGY_WINDOW_S if self.gpu else _CPU_ENERGY_WINDOW_S

    def reads(self) -> list[str]:
        return [self.reference, *(built.path for built in (self.kernel, self.rival) if built)]

    def result(self) -> str:
        return self.reference


class Timings(Struct, frozen=True):
    """A kernel's measurements. `windows` are the kernel's, then its rival's."""

    measurements: list[Measurement]
    windows: list[list[RunWindow]] = []
    resources: dict[str, int] = {}
    flags: tuple[str, ...] = ()


class RunTogether(_BaseStep, frozen=True):
    """As `Run`, for several kernels on a CPU. Answers with a `Turn` for each one that it reached.

    It reaches the first kernel always, and no further one once `start_within_s` have passed.
    """

    timed: ClassVar[bool] = True
    definition: bytes
    kernels: tuple[Built, ...]
    rival: Built | None
    footprint_bytes: int
    reference: str
    start_within_s: float

    def reads(self) -> list[str]:
        return [self.reference, *(built.path for built in (*self.kernels, self.rival) if built)]

    def result(self) -> str:
        return self.reference


class Turn(Struct, frozen=True):
    """What came of one of `RunTogether.kernels`, by its index. A wrong one has no `timings`."""

    kernel: int
    timings: Timings | None
    seconds: float


class Exercised(Struct, frozen=True):
    """A tuned model's latency, and the runs that it was measured over."""

    latency_ms: float
    p99_ms: float
    window: RunWindow
    sizes: dict[str, int] = {}


class Exercise(_BaseStep, frozen=True):
    """Runs a tuned model, given as paths by file name, and answers with `Exercised`."""

    timed: ClassVar[bool] = True
    files: dict[str, str]
    sizes: dict[str, int] = {}

    def reads(self) -> list[str]:
        return list(self.files.values())


class Profile(Exercise, frozen=True):
    """Times each kernel inside a tuned model, and answers with `Profiled`."""


class Profiled(Struct, frozen=True):
    kernels: tuple[KernelTime, ...]
    roofline: Roofline | None = None


class Serve(_BaseStep, frozen=True):
    """Runs tuned models under a load.

    Answers with `ServedAll`. Tenants' files are paths. If `held`, a keeper has the device.
    """

    timed: ClassVar[bool] = True
    load: Load
    held: bool = False

    @property
    def in_engine(self) -> bool:
        return any(lane.engine for lane in self.load.lanes)

    def reads(self) -> list[str]:
        return [path for lane in self.load.lanes for t in lane.tenants for path in t.files.values()]


class ServedAll(Struct, frozen=True):
    """Each tenant's figures, and the window of the whole load."""

    served: tuple[Served, ...]
    window: RunWindow


class MeasureRoofline(_BaseStep, frozen=True):
    """Measures a CPU's peaks, and answers with a `Roofline`."""

    timed: ClassVar[bool] = True
    weight_bytes: int


class BuiltModel(Struct, frozen=True):
    """A lowered model, with the kernels of each selection. Files and folders are given as paths.

    `source` is the user's ONNX file. `prepared` caches packed weights between links. `versions` are
    more kernels for the first selection's workloads, and `profiles` their times, by symbol.
    """

    source: str
    weights: tuple[str, ...]
    lowered: str
    prepared: str
    device_class: str
    selections: tuple[tuple[Built, ...], ...]
    versions: tuple[Built, ...] = ()
    profiles: dict[str, Versions] = {}

    def only(self, index: int) -> "BuiltModel":
        return replace(self, selections=(self.selections[index],))


class ModelStep(_BaseStep, frozen=True):
    """A step that links a whole model. Each subclass does that for one purpose."""

    timed: ClassVar[bool] = True
    takes_trial_limits: ClassVar[bool] = True
    model: BuiltModel

    def reads(self) -> list[str]:
        lists = (*self.model.selections, self.model.versions)
        kernels = (built.path for each in lists for built in each)
        return [self.model.source, *self.model.weights, self.model.lowered, *kernels]

    def writes(self) -> list[str]:
        return [self.model.prepared]


class TimeModel(ModelStep, frozen=True):
    """Checks and times the selections, and answers with the fastest one's `Evaluation`."""


class AssessModel(ModelStep, frozen=True):
    """As `TimeModel`, on every sample. The `Evaluation` also names what is wrong or slow."""


class MeterModel(ModelStep, frozen=True):
    """Checks each selection and runs it for `window_s`. Answers with each one's `RunWindow`s."""

    window_s: float


class TimeVersions(ModelStep, frozen=True):
    """Times the model's versions, and answers with `TimedVersions`. A workload keeps `most`.

    It keeps so many of the device's `cores` busy, its neighbour's included.
    """

    most: int
    cores: int


class TimedVersions(Struct, frozen=True):
    """By symbol, the profile of each kernel that ran, and the other versions that it `kept`.

    So many other versions were `timed`, and so many gave `wrong` outputs.
    """

    profiles: dict[str, Versions] = {}
    kept: dict[str, list[Built]] = {}
    timed: int = 0
    wrong: int = 0


class EntryComparison(Struct, frozen=True):
    """An entry against ONNX Runtime's own nodes: their time over its, and their time."""

    speedup: float
    theirs_s: float


class Placement(Struct, frozen=True):
    """The entries that model.onnx calls, and the comparisons that were made, by entry."""

    kept: tuple[str, ...]
    comparisons: dict[str, EntryComparison]


class Deliver(ModelStep, frozen=True):
    """Writes the fastest selection as a tuned model in `out`, and answers with `Delivered`.

    It runs that model for `window_s`, for the meters. `placement` is an earlier step's answer.
    On a GPU, ONNX Runtime is timed in `precision`.
    """

    out: str
    window_s: float
    placement: Placement | None = None
    precision: Precision = Precision.FLOAT32

    def result(self) -> str:
        return self.out


class Delivered(Struct, frozen=True):
    """A tuned model's figures.

    With a `placement`, nothing was delivered yet: the step is to be repeated with that.
    """

    evaluation: Evaluation
    windows: list[RunWindow] = []
    placement: Placement | None = None


class LinkUnchecked(ModelStep, frozen=True):
    """Links the first selection for an absent GPU, and answers with an unchecked `Evaluation`."""

    timed: ClassVar[bool] = False


class DeliverUnchecked(LinkUnchecked, frozen=True):
    """As `LinkUnchecked`, and writes the tuned model in `out`."""

    out: str

    def result(self) -> str:
        return self.out


AnyStep = (
    Probe
    | BuildStandard
    | Calibrate
    | Lower
    | Narrow
    | Build
    | ShowCode
    | Run
    | RunTogether
    | TimeModel
    | AssessModel
    | MeterModel
    | TimeVersions
    | Deliver
    | LinkUnchecked
    | DeliverUnchecked
    | Exercise
    | Profile
    | MeasureRoofline
    | Serve
)
