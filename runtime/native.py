"""Runs a native model through the C runtime in its own library. Needs only numpy."""

import ctypes
import hashlib
import itertools
import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trimfleet.core.errors import BadInputError, TrimfleetError, UnsuitableHostError
from trimfleet.core.manifest import ELEMENT_TYPES, LIBRARY, MANIFEST, WEIGHTS, WHOLE, Manifest
from trimfleet.runtime.model import Model, validated
from trimfleet.runtime.tensors import Array

_MFD_CLOEXEC = 1
_libraries: dict[bytes, ctypes.CDLL] = {}


class _Tensor(ctypes.Structure):
    """An input or output: `trimfleet_tensor` of c/model.h."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("type", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("bytes", ctypes.c_size_t),
        ("data", ctypes.c_void_p),
    )


class _Sizing(ctypes.Structure):
    """The beginning of `struct sizing` in c/plan.h."""

    _fields_ = (("value_count", ctypes.c_size_t), ("ports", ctypes.POINTER(ctypes.c_size_t)))


class Plan(ctypes.Structure):
    """An execution plan: `struct plan` of c/plan.h."""

    _fields_ = (
        ("input_count", ctypes.c_size_t),
        ("output_count", ctypes.c_size_t),
        ("ports", ctypes.POINTER(_Tensor)),
        ("weight_bytes", ctypes.c_size_t),
        ("call_count", ctypes.c_size_t),
        ("call_names", ctypes.POINTER(ctypes.c_char_p)),
        ("calls", ctypes.c_void_p),
        ("arena_bytes", ctypes.c_size_t),
        ("threads", ctypes.c_int),
        ("cpu_flags", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("sizing", ctypes.POINTER(_Sizing)),
    )

    def timed(self, seconds: Iterable[float]) -> list[tuple[str, float]]:
        """Each call's name and seconds. With ranges, calls that did not run are left out."""
        calls = zip(map(os.fsdecode, self.call_names[: self.call_count]), seconds, strict=True)
        return [(name, took) for name, took in calls if took or not self.sizing]


def open_library(image: bytes, origin: Path) -> ctypes.CDLL:
    """Loads a library from its bytes, so that nothing that happens to its file can reach it.

    The dynamic loader knows libraries by name, and descriptors' numbers come round again. So the
    name spells the digest, in "./" and "//".
    """
    digest = hashlib.sha256(image).digest()
    if digest not in _libraries:
        spelt = f"{int.from_bytes(digest):0256b}".replace("0", "./").replace("1", "//")
        descriptors = os.path.realpath("/proc/self/fd")  # A debugger has another "self".
        try:
            # conda-forge's Python has no os.memfd_create.
            descriptor = ctypes.CDLL(None).memfd_create(b"model.so", _MFD_CLOEXEC)
            with open(descriptor, "wb") as file:
                file.write(image)
                file.flush()
                _libraries[digest] = ctypes.CDLL(f"{descriptors}/{spelt}{descriptor}")
        except (OSError, ValueError) as error:
            cause = str(error).replace(spelt, "")
            raise UnsuitableHostError(f"cannot load {origin}: {cause}") from None
    return _libraries[digest]


def function_of(library: ctypes.CDLL, name: str, result: Any, *args: Any) -> Any:
    """A C function of the library. ctypes releases the GIL while it runs."""
    return ctypes.CFUNCTYPE(result, *args)((name, library))


def plans_of(library: ctypes.CDLL) -> dict[str, Plan]:
    """The library's plans by their entries' names, in the order of their numbers."""
    entry = function_of(library, "trimfleet_entry_1", ctypes.POINTER(Plan), ctypes.c_size_t)
    pointers = itertools.takewhile(bool, map(entry, itertools.count()))
    return {pointer.contents.name.decode(): pointer.contents for pointer in pointers}


def _plan_of(library: ctypes.CDLL, entry: str, manifest: Manifest, weights: Array) -> Plan:
    """The entry's plan, checked against the manifest, which sizes the arrays that a run passes."""
    plan = plans_of(library).get(entry, Plan())
    ports = plan.ports[: plan.input_count + plan.output_count]
    described = [
        (port.name.partition("\0")[0], ELEMENT_TYPES.get(port.dtype), list(port.shape))
        for port in (*manifest.inputs, *manifest.outputs)
    ]
    built = [(port.name.decode(), port.type, port.shape[: port.rank]) for port in ports]
    if described != built or len(manifest.inputs) != plan.input_count:
        raise BadInputError(
            f"{MANIFEST} is damaged: its inputs and outputs differ from those of {LIBRARY}. "
            "Copy or tune the model again."
        )
    if weights.nbytes < plan.weight_bytes:
        raise BadInputError(f"{WEIGHTS} is cut short. Copy or tune the model again.")
    return plan


class _LiveSizes:
    """Works out the sizes of one run of a model with ranges, from its inputs' shapes."""

    def __init__(self, library: ctypes.CDLL, plan: Plan, manifest: Manifest) -> None:
        sizing, address = plan.sizing.contents, ctypes.c_void_p
        self._plan = ctypes.byref(plan)
        self._measure = function_of(library, "trimfleet_measure", ctypes.c_char_p, *[address] * 3)
        self._sizes = ctypes.c_int64 * sum(len(port.shape) for port in manifest.inputs)
        self._values = ctypes.c_int64 * sizing.value_count
        starts = sizing.ports[plan.input_count : plan.input_count + plan.output_count]
        self._outputs = [
            (slice(start, start + len(port.shape)), np.dtype(port.dtype))
            for start, port in zip(starts, manifest.outputs, strict=True)
        ]

    def of(self, inputs: Sequence[Array]) -> tuple[Any, list[Any]]:
        """A run's values, and each output's shape and type."""
        sizes, values = self._sizes(*[n for array in inputs for n in array.shape]), self._values()
        if problem := self._measure(self._plan, sizes, values):
            raise BadInputError(problem.decode(errors="replace"))
        return values, [(values[place], dtype) for place, dtype in self._outputs]


class Operands(NamedTuple):
    """The arrays of one run, and the `addresses` and `values` that c/plan.h's functions take."""

    inputs: list[Array]
    outputs: list[Array]
    addresses: Any
    values: Any


class NativeModel(Model):
    """Runs the plan of one `entry`, whose inputs and outputs are the manifest's.

    A `plan` is a changed copy of the entry's, and takes its place.
    """

    def __init__(
        self,
        manifest: Manifest,
        library: ctypes.CDLL,
        weights: Array,
        threads: int,
        entry: str = WHOLE,
        *,
        plan: Plan | None = None,
    ) -> None:
        super().__init__(manifest)
        self._plan, self._weights = plan or _plan_of(library, entry, manifest, weights), weights
        address, text = ctypes.c_void_p, ctypes.c_char_p
        attach = function_of(
            library, "trimfleet_attach", text, *[address] * 2, ctypes.c_int, address
        )
        self._library, self._engine = library, address()
        made = ctypes.byref(self._engine)
        if problem := attach(ctypes.byref(self._plan), weights.ctypes.data, threads, made):
            raise UnsuitableHostError(problem.decode())
        detach = function_of(library, "trimfleet_detach", None, address)
        # Not at exit, when a daemon thread may still be running the model.
        weakref.finalize(self, detach, self._engine).atexit = False
        self._execute = function_of(library, "trimfleet_execute", text, *[address] * 4)
        self._addresses = address * (len(manifest.inputs) + len(manifest.outputs))
        self._inputs = [(port, np.dtype(port.dtype)) for port in manifest.inputs]
        self._outputs = [(port.shape, np.dtype(port.dtype)) for port in manifest.outputs]
        is_live = manifest.ranges and self._plan.sizing  # An older library's plan has no `sizing`.
        self._sizes = _LiveSizes(library, self._plan, manifest) if is_live else None

    def _operands(self, values: Sequence[Any]) -> Operands:
        inputs = []
        for (port, dtype), value in zip(self._inputs, values, strict=True):
            array = np.asarray(value)
            fits = array.ndim == len(port.shape) if self._sizes else array.shape == port.shape
            if not fits or array.dtype != dtype:
                validated(port, array, self.manifest.ranges)
            flags = array.flags
            inputs.append(array if flags.c_contiguous and flags.aligned else array.copy())
        measured, described = self._sizes.of(inputs) if self._sizes else (None, self._outputs)
        outputs = [np.empty(shape, dtype) for shape, dtype in described]
        addresses = self._addresses(*[array.ctypes.data for array in inputs + outputs])
        return Operands(inputs, outputs, addresses, measured)

    def _run(self, values: Sequence[Any], seconds: Any = None) -> list[Any]:
        run = self._operands(values)
        if problem := self._execute(self._engine, run.addresses, seconds, run.values):
            raise TrimfleetError(problem.decode())
        return run.outputs

    def _timed(self, values: Sequence[Any]) -> list[tuple[str, float]]:
        self._run(values, seconds := (ctypes.c_double * self._plan.call_count)())
        return self._plan.timed(seconds)


class Internals:
    """What a caller that performs a native model's calls itself needs of it."""

    def __init__(self, model: NativeModel) -> None:
        self._model, self.library, self.engine = model, model._library, model._engine
        self.call_names = list(map(os.fsdecode, model._plan.call_names[: model._plan.call_count]))

    def operands(self, inputs: Mapping[str, Any]) -> Operands:
        """Checks the inputs and allocates the outputs."""
        return self._model._operands(self._model._in_order(inputs))
