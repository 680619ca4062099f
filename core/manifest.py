"""The description of a tuned model. Standard library only: the runtime reads it."""

import json
import os
from collections.abc import Collection
from dataclasses import MISSING, asdict, dataclass, field, fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

from trimfleet.core.errors import BadInputError
from trimfleet.core.ranges import Range, Shapes, Usual, sizes_of
from trimfleet.core.system.files import digest_of

__all__ = ["Manifest", "Port", "Version", "Versions"]

FORMAT = "trimfleet.tuned-model"
VM_VERSION, NATIVE_VERSION, RANGED_VERSION = 1, 2, 3
"""A model of format 1 runs on TVM's virtual machine, and one of format 2 on its own C runtime.
Format 3 is format 2 with ranges, which an older reader would take for fixed sizes."""

MANIFEST = "manifest.json"
LIBRARY = "model.so"
WEIGHTS = "weights.npz"
HEADER = "model.h"
DROP_IN = "model.onnx"
PRODUCER = "trimfleet"
"""The `producer_name` of a model.onnx that is ours."""
TRIALS = "trials.jsonl"
REPORT = "report.html"
RUNNABLE = (MANIFEST, LIBRARY, WEIGHTS)
"""What it takes to run a model. A partitioned one needs `DROP_IN` too."""
PLAN, VIRTUAL_MACHINE = "plan", "tvm"
WHOLE = "Region"
"""The name of the entry that is the whole model. Smaller regions have a number after it."""
MAIN_ENTRY, GRAPH_ENTRY = "main", "main_graph"
"""The library's Relax functions. 0.1.0's runtime calls the second if `cuda_graph` is set."""
WEIGHTS_OFFSET = 4096
"""Where a native model's weights begin in their file."""
ELEMENT_TYPES = {
    **{"float32": 1, "uint8": 2, "int8": 3, "uint16": 4, "int16": 5, "int32": 6, "int64": 7},
    **{"bool": 9, "float16": 10, "float64": 11, "uint32": 12, "uint64": 13},
}
"""The types of a native model's inputs and outputs, with their numbers in ONNX and in model.h."""
STRING, NO_TENSOR = "string", "object"
"""Only a partitioned model has ports of these types. The second is a sequence or a map."""
LEAST_NOISE = 0.03
"""However steady its timings are, a version must save this share of a kernel's time to count."""


@dataclass(frozen=True)
class Port:
    """An input or output. Where a size has a range or depends on the data, it is the sample's."""

    name: str
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Version:
    """One of the kernels that are kept for a workload, and its measured times.

    `seconds` has a row for each of the `Versions.pressures`, and in it a time for each of the
    `Versions.cores`.
    """

    candidate: str
    seconds: tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class Versions:
    """A workload's kernels. The first is the plan's own, and `trimfleet_version_1` has the rest.

    They were timed on each count of `cores`, under each of the `pressures`. Those rise from 0, an
    idle machine, to 1, the most that a neighbour took of the cache and the memory. All of a model's
    workloads have the same of both. A version may save the share `noise` of the first's time by
    chance.
    """

    cores: tuple[int, ...]
    pressures: tuple[float, ...]
    kept: tuple[Version, ...]
    noise: float = LEAST_NOISE


@dataclass(frozen=True)
class Manifest:
    """A tuned model's manifest.json: its inputs and outputs, its files, and what it needs.

    `gpu` is the architecture of a CUDA model. One that is not `checked` has never run. The host
    must have the `machine`, `cpu_flags` and `gpu`, and for format `version` 1 the `tvm_version`.
    `source_sha256` is the digest of the ONNX file that was uploaded, which holds those of any
    weights outside it.

    In format 2, `whole` says what runs the whole model without ONNX Runtime: a `PLAN`, TVM's
    `VIRTUAL_MACHINE`, or nothing. A `partitioned` model is at its best inside ONNX Runtime. Its
    `small_inputs` are the sample's, since a size or a speed among them decides what it does.

    A model with `ranges` is of format 3. It takes every size in them, and was tuned for the `usual`
    ones.

    `versions` are by the kernels' symbols. Only `tune --versions` measures any.

    `precision` is the type that does most of the arithmetic, and is empty if version 0.1.0 tuned
    the model. `relative_error` is a narrow model's against its source, if that was measured.
    """

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    threads: int
    machine: str
    cpu_flags: list[str]
    device_class: str
    tvm_version: str
    source_sha256: str
    sha256: dict[str, str]
    kernels: list[dict[str, Any]]
    gpu: str
    cuda_graph: bool
    checked: bool
    version: int = VM_VERSION
    whole: str = PLAN
    partitioned: bool = False
    small_inputs: dict[str, Any] = field(default_factory=dict)
    ranges: tuple[Range, ...] = ()
    usual: tuple[Usual, ...] = ()
    versions: dict[str, Versions] = field(default_factory=dict)
    precision: str = ""
    relative_error: float | None = None

    @property
    def runs_on_tvm(self) -> bool:
        """Whether it needs TVM, unless it runs inside ONNX Runtime."""
        return self.version == VM_VERSION or self.whole == VIRTUAL_MACHINE

    @property
    def input_shapes(self) -> Shapes:
        return {port.name: port.shape for port in self.inputs}

    @property
    def commonest_sizes(self) -> dict[str, int]:
        """A size for each free range: that of the heaviest usual size, or else the sample's."""
        heaviest = max(self.usual, key=lambda each: each.weight, default=Usual({}))
        return sizes_of(self.ranges, self.input_shapes) | heaviest.sizes

    def dumps(self) -> str:
        head = {"format": FORMAT, "version": self.version}
        return json.dumps(head | asdict(self), indent=1) + "\n"


def require_runnable(names: Collection[str]) -> None:
    if sorted(name for name in names if name != DROP_IN) != sorted(RUNNABLE):
        raise BadInputError(
            f"a tuned model needs exactly the files {', '.join(RUNNABLE)}, and {DROP_IN} if it "
            "is partitioned"
        )


def places_of(folder: Path, name: str) -> list[Path]:
    """The two paths that `HEADER` or `DROP_IN` may have in a folder.

    The second is used if a file of the user's own is at the first.
    """
    return [folder / name, folder / f"trimfleet_{name}"]


def drop_in_of(folder: Path, manifest: Manifest) -> Path:
    """The folder's model.onnx, under whichever name it has, once it is known to be whole."""
    for path in reversed(places_of(folder, DROP_IN)):
        if (
            path.is_file()
            and os.access(path, os.R_OK)
            and digest_of(path) == manifest.sha256.get(DROP_IN)
        ):
            return path
    raise BadInputError(f"{folder / DROP_IN} is missing or damaged. Copy or tune the model again.")


def batch_of(manifest: Manifest) -> int:
    """The batch size: the first size of the first input, or 1 if that has under two axes."""
    shape = manifest.inputs[0].shape if manifest.inputs else ()
    return shape[0] if len(shape) > 1 else 1


def read_raw(folder: Path) -> dict[str, Any]:
    """The manifest's JSON, of any version, once it is known to be trimfleet's."""
    path = folder / MANIFEST
    try:
        raw = json.loads(path.read_bytes())
    except OSError as error:
        raise BadInputError(
            f"{folder} is not a tuned model: cannot read {MANIFEST} ({error.strerror}). "
            "Give the folder that `trimfleet tune --out` wrote."
        ) from None
    except ValueError as error:
        raise BadInputError(f"{path} is damaged ({error}). Copy or tune the model again.") from None
    if not isinstance(raw, dict) or raw.get("format") != FORMAT:
        raise BadInputError(f"{path} is not the manifest of a trimfleet model.")
    return raw


def _typed(within: Any, key: Any, kind: Any) -> Any:
    """`within[key]`, once it is known to be of that kind. By hand, as the runtime lacks msgspec."""
    value, outer, inner = within[key], get_origin(kind) or kind, get_args(kind)
    if outer is Any:
        return value
    if outer is UnionType:  # Of one type and None.
        return None if value is None else _typed(within, key, inner[0])
    if type(value) is not (dict if is_dataclass(kind) else {tuple: list}.get(outer, outer)):
        raise TypeError(f"{key} is {str(value)[:40]}")
    if is_dataclass(kind):
        return outer(*(_typed(value, each.name, each.type) for each in fields(kind)))
    if outer is dict:
        return {name: _typed(value, name, inner[1]) for name in value}
    return outer(_typed(value, n, inner[0]) for n in range(len(value))) if inner else value


def read_manifest(folder: Path) -> Manifest:
    raw = read_raw(folder)
    if raw.get("version") not in (VM_VERSION, NATIVE_VERSION, RANGED_VERSION):
        raise BadInputError(
            f"{folder} has format version {raw.get('version')}, and this trimfleet reads up to "
            f"version {RANGED_VERSION}. Upgrade trimfleet."
        )
    try:
        required = {f.name for f in fields(Manifest) if f.default is f.default_factory is MISSING}
        given = (f for f in fields(Manifest) if f.name in raw or f.name in required)
        values = {each.name: _typed(raw, each.name, each.type) for each in given}
    except (KeyError, TypeError) as error:
        raise BadInputError(
            f"{folder / MANIFEST} is damaged ({error!r}). Copy or tune the model again."
        ) from None
    return Manifest(**values)
