"""What a quantised or narrowed model must pass, beside the check of its outputs."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from trimfleet.agent.workers.harness import addresses_of, kernel_of
from trimfleet.compiler.check.checking import Check
from trimfleet.compiler.check.layers import check_layers
from trimfleet.compiler.check.runtimes import Run
from trimfleet.compiler.linking import Chosen, Linker
from trimfleet.compiler.precision.narrowed import measured_accuracy
from trimfleet.core.manifest import LIBRARY
from trimfleet.core.precision import Accuracy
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


def accuracy_of(linker: Linker, run: Run) -> Accuracy | None:
    return measured_accuracy(linker.folder, linker.lowered.inputs, linker.lowered.outputs, run)
