"""What a bundle holds, as the packer tells it to the host. Files are named from its root."""

from pathlib import Path

import msgspec
from msgspec import Struct

from benchmarks.gpu_check.networks import Network
from trimfleet.core.device import Device
from trimfleet.core.precision import Precision
from trimfleet.core.space import Candidate, Task

PLAN = "plan.json"
ROOT = Path(__file__).parents[3]
"""On the host, the bundle's folder."""


class Kernel(Struct):
    """A candidate, and the file that it was built into."""

    candidate: Candidate
    file: str


class Case(Struct):
    """A kernel to check, with its task's name and its workload."""

    name: str
    precision: Precision
    definition: bytes
    kernel: Kernel

    @property
    def group(self) -> str:
        return f"{self.kernel.candidate.sketch}, {self.precision}"

    def __str__(self) -> str:
        return f"{self.name} in {self.precision}, {self.kernel.candidate.key}"


class Core(Struct):
    """A workload without its epilogue, as torch computes it. The peer has no TVM to read one with.

    `constant` is the place in `shapes` of the weights, if there are any.
    """

    op: str
    shapes: list[tuple[int, ...]]
    options: dict[str, int | tuple[int, ...]] = {}
    constant: int | None = None


class Layer(Struct):
    """A task, and its prebuilt candidates in the order in which to try them."""

    task: Task
    core: Core | None
    kernels: list[Kernel]


class Weight(Struct):
    """One of a linked model's weights, and the argument of the workload that takes it.

    It is the `part`th of `Network.parameters(value)`. One that lowering computed is in a `file`.
    """

    workload: str
    arg: int
    value: int = 0
    part: int = 0
    file: str = ""


class Suite(Struct):
    """A network in one precision. `expected` is a file with ONNX Runtime's float32 output.

    A GPU's `folder` has the model's manifest, and its library without any kernels. A CPU's has a
    whole model, made of each task's first candidate.
    """

    network: Network
    precision: Precision
    layers: list[Layer]
    folder: str
    weights: list[Weight]
    footprint_bytes: int
    expected: str

    @property
    def name(self) -> str:
        return f"{self.network.name}, {self.precision}"


class Plan(Struct):
    """All that a bundle holds. `device` is what its kernels were built for.

    The kernel `sound` is a trivial one, and `faulting` writes far outside its tensors. The first
    `leading` suites matter most.
    """

    device: Device
    sound: Case
    faulting: Case
    cases: list[Case]
    suites: list[Suite]
    leading: int

    @staticmethod
    def read() -> "Plan":
        return msgspec.json.decode((ROOT / PLAN).read_bytes(), type=Plan)

    @property
    def groups(self) -> dict[str, list[Case]]:
        """The cases of each sketch in each precision."""
        names = sorted({case.group for case in self.cases})
        return {name: [case for case in self.cases if case.group == name] for name in names}

    def kernel_of(self, candidate: Candidate) -> Kernel:
        layers = (layer for suite in self.suites for layer in suite.layers)
        return next(x for layer in layers for x in layer.kernels if x.candidate == candidate)
