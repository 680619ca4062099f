"""A lowered model: a folder from which any selection of candidates can be linked."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np

from trimfleet.compiler.check import checking
from trimfleet.compiler.live.inputs import Live
from trimfleet.compiler.live.size_tensors import Measures
from trimfleet.compiler.narrow_floats import NARROW_FLOATS
from trimfleet.compiler.plan.execution_plan import ExecutionPlan
from trimfleet.compiler.spaces import task_of
from trimfleet.compiler.target import Target
from trimfleet.compiler.workload import Workload
from trimfleet.core.manifest import Port
from trimfleet.core.model import Analysis, SpaceKind
from trimfleet.core.precision import Precision
from trimfleet.core.ranges import Range
from trimfleet.runtime.tensors import Array

_INDEX = "lowered.json"
INTERFACE = "interface.onnx"


@dataclass(frozen=True)
class Slot:
    """A weight of `size` bytes, unpacked; see `program.WeightArg`."""

    digest: str
    workload: str
    arg: int
    size: int


@dataclass(frozen=True)
class Entry:
    """The whole model or one region, with how many of the source's nodes it has of each operator.

    Without a `plan`, it runs on TVM's virtual machine. On a CPU, that calls the regions' plans.
    A `live` one's ports have its first sample's shapes, and `scales` has each `Task.scale`.
    """

    name: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    operators: dict[str, int]
    calls: tuple[Workload, ...] = ()
    slots: tuple[Slot, ...] = ()
    plain_operators: tuple[str, ...] = ()
    plan: ExecutionPlan | None = None
    live: Live | None = None
    scales: dict[str, float] = field(default_factory=dict)

    @property
    def declared(self) -> tuple[Sequence[Port], Sequence[Port]]:
        """Its inputs and outputs as an ONNX model has them."""
        if (live := self.live) is None:
            return self.inputs, self.outputs
        return live.declared(self.inputs, live.inputs), live.declared(self.outputs, live.outputs)


@dataclass(frozen=True)
class Partition:
    """A model's regions, and what is left to ONNX Runtime.

    `left` counts the nodes of no region, by the reason and then by the operator.

    A model is `steady` unless two correct runs of it differ, as they do with random operators.
    """

    regions: tuple[Entry, ...]
    sizes: Measures = field(default_factory=Measures)
    left: dict[str, dict[str, int]] = field(default_factory=dict)
    steady: bool = True


@dataclass(frozen=True)
class Lowered:
    """A model after lowering: the index of its folder.

    It has a `whole` entry if all of it can be compiled, and a `partition` if some of it may be
    better left to ONNX Runtime. It is `for_onnx_runtime` if that runs its source on this device. A
    `narrowed` one was compiled from a float source with some layers in a narrow type. `precision`
    is that of a GPU's products.
    """

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    whole: Entry | None
    partition: Partition | None = None
    for_onnx_runtime: bool = False
    cuda_graph: bool = False
    precision: Precision = Precision.FLOAT32
    narrowed: bool = False
    ranges: tuple[Range, ...] = ()

    @staticmethod
    def read(folder: Path) -> "Lowered":
        return msgspec.json.decode((folder / _INDEX).read_bytes(), type=Lowered)

    def write(self, folder: Path) -> None:
        (folder / _INDEX).write_bytes(msgspec.json.encode(self))

    @property
    def regions(self) -> tuple[Entry, ...]:
        return self.partition.regions if self.partition else ()

    @property
    def entries(self) -> tuple[Entry, ...]:
        return (*self.regions, self.whole) if self.whole else self.regions

    @property
    def plan(self) -> ExecutionPlan | None:
        """The whole model's."""
        return self.whole.plan if self.whole else None

    @property
    def calls(self) -> tuple[Workload, ...]:
        """Those of one run: the regions', and any more that the whole entry makes."""
        calls = [call for region in self.regions for call in region.calls]
        made = Counter(call.digest for call in calls)
        for call in self.whole.calls if self.whole else ():
            made[call.digest] -= 1
            if made[call.digest] < 0:
                calls.append(call)
        return tuple(calls)

    @property
    def workloads(self) -> dict[str, Workload]:
        return {workload.digest: workload for workload in self.calls}

    @property
    def scales(self) -> dict[str, float]:
        return {digest: scale for entry in self.entries for digest, scale in entry.scales.items()}

    @property
    def plain_operators(self) -> tuple[str, ...]:
        entries = self.regions if self.partition else self.entries
        return tuple(sorted({name for entry in entries for name in entry.plain_operators}))

    def check(self, path: Path, folder: Path) -> checking.Check:
        """Of the whole model, for the user's file and the folder that this was read from."""
        return checking.Check(path, folder, self.inputs, self.outputs)

    def analysis(self, target: Target, kind: SpaceKind) -> Analysis:
        counts = Counter(workload.digest for workload in self.calls)
        scales = self.scales
        versions = Counter(each.digest_at_any_size for each in self.workloads.values())
        tasks = (
            task_of(
                number,
                workload,
                counts[digest],
                target,
                kind,
                scales.get(digest),
                versions[workload.digest_at_any_size],
            )
            for number, (digest, workload) in enumerate(self.workloads.items(), 1)
        )
        slots = [slot for each in self.regions or self.entries for slot in each.slots]
        if self.ranges:  # Versions share theirs.
            slots = list({slot.digest: slot for slot in slots}.values())
        weight_bytes = sum(slot.size for slot in slots)
        if target.gpu:  # Its products' weights are stored in their precision.
            narrow = {name for name, w in self.workloads.items() if w.precision in NARROW_FLOATS}
            weight_bytes -= sum(s.size // 2 for s in slots if s.workload in narrow and s.arg == 1)
        return Analysis(
            tuple(tasks),
            weight_bytes,
            self.plain_operators,
            ranged=bool(self.ranges),
            precision=self.precision if target.gpu else Precision.OWN,
        )


def save_constant(folder: Path, constant: Array) -> str:
    array = np.asarray(constant, order="C")
    digest = hashlib.sha256(repr((array.shape, array.dtype)).encode())
    digest.update(array.reshape(-1).data)
    np.save(folder / f"{digest.hexdigest()}.npy", array)
    return digest.hexdigest()


def read_constant(folder: Path, digest: str) -> Array:
    array: Array = np.load(folder / f"{digest}.npy", mmap_mode="r")
    return array
