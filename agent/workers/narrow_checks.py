"""What a quantised or narrowed model must pass, beside the check of its outputs."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from trimfleet.agent.workers.harness import addresses_of, kernel_of
from trimfleet.compiler.check.checking import Check
from trimfleet.compiler.check.layers import check_layers
from trimfleet.compiler.check.runtimes import Run
from trimfleet.compiler.check.samples import Origin
from trimfleet.compiler.linking import Chosen, Linker
from trimfleet.compiler.precision import accuracy
from trimfleet.compiler.precision.narrowed import measured_accuracy
from trimfleet.core.errors import BadInputError
from trimfleet.core.manifest import LIBRARY, MANIFEST, read_manifest
from trimfleet.core.model import Evaluation
from trimfleet.core.precision import Accuracy, capped
from trimfleet.core.wording.layers import main_precision
from trimfleet.runtime.native import open_library
from trimfleet.runtime.tensors import Array


def check_quantised(linker: Linker, chosen: Chosen, out: Path, checks: Mapping[str, Check]) -> None:
    """Checks each entry's layers one by one, in the library that was linked into `out`."""

    def call(symbol: str, memory: Sequence[Array], *sizes: Sequence[int]) -> None:
        kernel_of(library, symbol, linker.target.threads, *sizes)(addresses_of(memory))

    for entry in linker.entries:
        check = checks[entry.name]
        if entry.plan and entry.plan.checkpoints and (layers := check.layers()):
            library = open_library((out / LIBRARY).read_bytes(), out / LIBRARY)
            ports = list(check.first.feed.values()), entry.outputs
            symbols = entry.live.values_of(ports[0]) if entry.live else ()
            check_layers(entry.plan, call, linker.weights_of(chosen, entry), ports, layers, symbols)


def _on_tensor_cores(linker: Linker, run: Run) -> Accuracy:
    """On the first sample alone. The variations are extremes, which say little of real inputs."""
    check, origin = linker.lowered.check(linker.source, linker.folder), Origin.read(linker.folder)
    expected, found = [want for _, want in check.first.expected], run(check.first.feed)
    within_tolerance = check.within_tolerance(found)
    if origin.overflow and not within_tolerance:
        sample = "" if origin.given else " The input was random; give a real one with --inputs."
        raise BadInputError(
            f"float16 overflows: {origin.overflow!r} has values beyond 65504. Use --precision "
            f"bfloat16 or tf32, which have float32's range.{sample}"
        )
    measured = accuracy.accuracy_of([expected], [found], generated=not origin.given)
    error = capped(measured.relative_error)
    return replace(measured, relative_error=error, within_tolerance=within_tolerance)


def accuracy_of(linker: Linker, run: Run) -> Accuracy | None:
    """None unless the model was narrowed, or is for tensor cores."""
    if linker.lowered.precision.narrows:
        return _on_tensor_cores(linker, run)
    return measured_accuracy(linker.folder, linker.lowered.inputs, linker.lowered.outputs, run)


def record_precision(out: Path, delivered: Evaluation) -> None:
    """Adds to the manifest in `out` what is known only once the model has been measured."""
    described = dataclasses.replace(
        read_manifest(out),
        precision=main_precision(delivered.layers),
        relative_error=delivered.accuracy.relative_error if delivered.accuracy else None,
    )
    (out / MANIFEST).write_text(described.dumps())
