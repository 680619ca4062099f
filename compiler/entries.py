"""Makes one entry of an ONNX model: the user's whole one, or a region as a model of its own."""

import bisect
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx

from trimfleet.compiler.check import checking, runtimes
from trimfleet.compiler.graph import source
from trimfleet.compiler.graph.importer import Importing
from trimfleet.compiler.graph.support import refusal, require_supported
from trimfleet.compiler.live.choosing import around
from trimfleet.compiler.live.inputs import Live, Point, with_shapes
from trimfleet.compiler.lowered import Entry, Slot, save_constant
from trimfleet.compiler.plan.compiling import (
    Compiled,
    Sampled,
    compile_model,
    compile_plain,
    takes_any_workload,
)
from trimfleet.compiler.target import Target
from trimfleet.core.errors import TrimfleetError
from trimfleet.core.manifest import Port
from trimfleet.core.model import SpaceKind
from trimfleet.core.precision import Precision

_Compile = Callable[[Any, Path], Compiled | None]


def _first_uncompilable(importing: Importing, compile_into: _Compile) -> str:
    """Describes the first node that TVM's passes fail on. Their own errors name no node."""

    def fails(count: int) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            try:
                compile_into(importing.first_nodes(count)[0], Path(folder))
            except (MemoryError, OSError):
                raise
            except Exception:
                return True
        return False

    count = len(importing.model.graph.node)
    return importing.first_nodes(bisect.bisect_left(range(count), True, 1, key=fails))[1]


def _passes(check: checking.Check, run: runtimes.Run) -> bool:
    try:
        check.every_variation(run)
    except MemoryError:
        raise
    except Exception:  # It is wrong, or ONNX Runtime fails on what its rewrites made.
        return False
    return True


@dataclass(frozen=True)
class Compiler:
    """Writes object files and constants into `folder`. What it cannot compile, it refuses by name.

    `blobs` is the folder of the external weights, and `scratch` one for those of rewritten models.
    The layers in `bfloat16` may round their operands to that type.
    """

    target: Target
    space: SpaceKind
    folder: Path
    blobs: Path
    scratch: Path
    bfloat16: tuple[str, ...] = ()

    def importing(
        self,
        model: onnx.ModelProto,
        inputs: Sequence[Port],
        check: Callable[[], checking.Check],
        live: Live | None = None,
    ) -> tuple[Importing, checking.Check]:
        """The simplified model if it passes the check, which is made only if the model is
        supported; otherwise the model as it is.
        """
        simpler, run = source.simplified(model, self.blobs, self.scratch) or (model, None)
        require_supported(simpler)
        made = check()
        made.record_narrow(model, self.bfloat16)
        if run is not None and not _passes(made, run):
            require_supported(simpler := model)
        typed = takes_any_workload(self.target, self.space)
        ports = with_shapes(inputs, live.inputs) if live else inputs
        folders = (self.scratch, self.blobs)
        seen = [tuple(each.sizes.values()) for each in made.sizes]
        return Importing(simpler, ports, folders, None, typed, self.bfloat16, seen), made

    def _compiled(
        self, importing: Importing, outputs: Sequence[Port], whole: _Compile, some: _Compile
    ) -> Compiled | None:
        try:
            return whole(importing.whole(outputs), self.folder)
        except (TrimfleetError, MemoryError, OSError):
            raise
        except Exception as error:  # TVM's passes raise every kind.
            raise refusal([_first_uncompilable(importing, some)]) from error

    def compiled(
        self,
        importing: Importing,
        check: checking.Check,
        bare: Entry,
        *,
        precision: Precision = Precision.FLOAT32,
    ) -> Compiled | None:
        """None if its sizes or branches depend on the data, unless it is for a GPU."""
        target, space, outputs = self.target, self.space, bare.outputs
        timed = (each for each in check.sizes if each.weight is not None)
        points = [Point(tuple(each.sizes.values()), each.weight or 0.0) for each in timed]
        sampled = Sampled(bare.live, tuple(importing.seen[0]), points) if bare.live else None

        def whole(module: Any, folder: Path) -> Compiled | None:
            return compile_model(
                module,
                target,
                folder,
                space,
                outputs,
                entry=bare.name,
                precision=precision,
                sampled=sampled,
            )

        def some(module: Any, folder: Path) -> Compiled | None:
            return compile_model(module, target, folder, space, sampled=sampled)

        compiled = self._compiled(importing, outputs, whole, some)
        if compiled and compiled.live and compiled.plan and (sizing := compiled.plan.sizing):
            values = [point.values for point in points]
            sides = (side for n in sizing.changes for side in around(sizing.work, n, values))
            check.add_sizes(compiled.live, list(sides), self.bfloat16)
        return compiled

    def compile_plain(self, importing: Importing, outputs: Sequence[Port]) -> None:
        def plain(module: Any, folder: Path) -> None:
            compile_plain(module, self.target, folder)

        self._compiled(importing, outputs, plain, plain)

    def entry(self, bare: Entry, compiled: Compiled) -> Entry:
        """`bare` has only the name, the ports and the operators."""
        program = compiled.program
        arrays = {id(each.array): each.array for each in program.weights}  # Versions share theirs.
        digests = {key: save_constant(self.folder, array) for key, array in arrays.items()}
        slots = (
            Slot(digests[id(each.array)], each.workload, each.arg, each.array.nbytes)
            for each in program.weights
        )
        return replace(
            bare,
            calls=tuple(program.calls),
            slots=tuple(slots),
            plain_operators=tuple(sorted(program.foreign)),
            plan=compiled.plan,
            live=compiled.live,
            scales=compiled.scales,
        )
