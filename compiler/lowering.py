"""Lowers a model once, into a folder from which any selection of candidates can be linked."""

import hashlib
import math
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
from tvm import relax

from trimfleet.compiler import checking
from trimfleet.compiler.gpu import nvrtc
from trimfleet.compiler.graph import source
from trimfleet.compiler.graph.exposing import expose_nodes
from trimfleet.compiler.graph.fusion import fuse
from trimfleet.compiler.graph.generic import promote
from trimfleet.compiler.graph.importer import to_relax
from trimfleet.compiler.graph.plain import compile_program
from trimfleet.compiler.graph.program import Program
from trimfleet.compiler.graph.reader import Reader
from trimfleet.compiler.spaces import task_of
from trimfleet.compiler.target import Target
from trimfleet.compiler.workload import Workload
from trimfleet.core.errors import BadInputError, brief
from trimfleet.core.manifest import Port
from trimfleet.core.model import Analysis, InputShape, SpaceKind
from trimfleet.runtime.tensors import Array

LOWERING_VERSION = 2
"""Raise it when a model would give other workloads, or a workload another definition."""
_INDEX = "lowered.json"


@dataclass(frozen=True)
class Slot:
    """An entry of the weights tuple, unpacked; see `program.Weight`."""

    digest: str
    workload: str
    arg: int


@dataclass(frozen=True)
class Lowered:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    calls: tuple[Workload, ...]
    slots: tuple[Slot, ...]
    weight_bytes: int
    plain_operators: tuple[str, ...]
    cuda_graph: bool
    reduced: bool

    @staticmethod
    def read(folder: Path) -> "Lowered":
        return msgspec.json.decode((folder / _INDEX).read_bytes(), type=Lowered)

    @property
    def workloads(self) -> dict[str, Workload]:
        return {workload.digest: workload for workload in self.calls}

    def analysis(self, target: Target, kind: SpaceKind) -> Analysis:
        counts = Counter(workload.digest for workload in self.calls)
        tasks = (
            task_of(number, workload, counts[digest], target, kind)
            for number, (digest, workload) in enumerate(self.workloads.items(), 1)
        )
        return Analysis(tuple(tasks), self.weight_bytes, self.plain_operators)


def _save_constant(folder: Path, constant: Array) -> str:
    array = np.asarray(constant, order="C")
    digest = hashlib.sha256(repr((array.shape, array.dtype)).encode())
    digest.update(array.reshape(-1).data)
    np.save(folder / f"{digest.hexdigest()}.npy", array)
    return digest.hexdigest()


def read_constant(folder: Path, slot: Slot) -> Array:
    array: Array = np.load(folder / f"{slot.digest}.npy", mmap_mode="r")
    return array


def lower(
    path: Path,
    shapes: Sequence[InputShape],
    target: Target,
    folder: Path,
    max_nodes: float = math.inf,
    *,
    reduced_precision: bool = False,
    sample: Path | None = None,
    exposed: bool = False,
) -> None:
    if target.gpu:
        nvrtc.require_arch(target.gpu.arch)
    model = source.open_model(path, max_nodes)
    # The importer widens a float16 model to float32, so rounding it back loses nothing.
    reduced = target.gpu is not None and (reduced_precision or source.is_float16(model))
    inputs = source.fix_shapes(model, shapes)
    model, original = source.upgraded(model), model
    if exposed:
        expose_nodes(model)
    scratch = tempfile.TemporaryDirectory()
    simplified = source.simplified(model, path.parent, Path(scratch.name))
    changed = model.SerializeToString() if exposed or model is not original else None
    half = source.uses_float16(model)
    outputs = checking.record_sample(path, inputs, folder, sample, changed, half=half)
    del model, original, changed
    program = Program(reduced=reduced)
    try:
        with scratch:
            module = to_relax(simplified, inputs, outputs, Path(scratch.name), path.parent)
        del simplified
        module = relax.transform.DecomposeOpsForInference()(module)
        module = relax.transform.ToNonDataflow()(module)
        reader = Reader()
        nodes, results = reader.read(module["main"])
        promote(nodes, module, reader)
        module = program.write(module, fuse(nodes, results), results)
        cuda_graph = compile_program(module, target, folder)
    except (BadInputError, MemoryError, OSError):
        raise
    except Exception as error:  # TVM's passes raise every kind.
        raise BadInputError(f"TVM cannot compile the model: {brief(error)}") from error
    slots = (Slot(_save_constant(folder, w.array), w.workload, w.arg) for w in program.weights)
    lowered = Lowered(
        inputs=inputs,
        outputs=outputs,
        calls=tuple(program.calls),
        slots=tuple(slots),
        weight_bytes=sum(weight.array.nbytes for weight in program.weights),
        plain_operators=tuple(sorted(program.foreign)),
        cuda_graph=cuda_graph,
        reduced=reduced,
    )
    (folder / _INDEX).write_bytes(msgspec.json.encode(lowered))
