"""From an imported model to its calls, and to the object files that no candidate changes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from tvm import relax

from trimfleet.compiler.build import compile_functions
from trimfleet.compiler.gpu.attention import WIDEST_HEAD
from trimfleet.compiler.graph.dimensions import shape_in
from trimfleet.compiler.graph.fusion import fuse
from trimfleet.compiler.graph.generic import promote
from trimfleet.compiler.graph.nodes import Foreign
from trimfleet.compiler.graph.reader import Reader, operator_of, static_shape
from trimfleet.compiler.graph.zeros import needing_direct_kernels
from trimfleet.compiler.live.formulas import shape_at
from trimfleet.compiler.live.inputs import Live, Point, Requirement, Values
from trimfleet.compiler.loop_nests.default_schedule import scheduled
from trimfleet.compiler.narrow_floats import NARROW_FLOATS
from trimfleet.compiler.patterns import apply_gpu_patterns, apply_patterns
from trimfleet.compiler.patterns.rewriting import Graph
from trimfleet.compiler.plan import foreign, vm
from trimfleet.compiler.plan.addressing import Ranged
from trimfleet.compiler.plan.concatenation import parts_in_place
from trimfleet.compiler.plan.execution_plan import ExecutionPlan
from trimfleet.compiler.plan.narrow_values import narrow_values
from trimfleet.compiler.plan.planner import Planner
from trimfleet.compiler.plan.program import Program
from trimfleet.compiler.plan.top_k import LOW_LEVEL
from trimfleet.compiler.plan.vm_program import VmProgram
from trimfleet.compiler.target import Target
from trimfleet.core.manifest import WHOLE, Port
from trimfleet.core.model import SpaceKind
from trimfleet.core.precision import Precision


@dataclass(frozen=True)
class Compiled:
    """A compiled entry.

    A GPU's model has no `plan`. It runs on TVM's VM, which may replay a `cuda_graph`.
    """

    program: Program
    plan: ExecutionPlan | None = None
    cuda_graph: bool = False
    live: Live | None = None
    scales: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Sampled:
    """An entry's live sizes, with its symbols' values in its first sample and where it is timed."""

    live: Live
    first: Values
    points: Sequence[Point]


def _has_fixed_ports(main: Any, outputs: Sequence[Port], first: Values = ()) -> bool:
    """A plan writes to memory that the caller sized by `outputs`, so its own must be those."""
    results = vm.result_types(main)
    for ty in (*(var.ty for var in main.params), *results):
        if not (isinstance(ty, relax.TensorType) and foreign.has_fixed_size(ty)):
            return False
    if not outputs:
        return bool(results)
    found = [(shape_at(shape_in(ty) or (), first), str(ty.dtype.dtype)) for ty in results]
    return found == [(port.shape, port.dtype) for port in outputs]


def _ranged(main: Any, sampled: Sampled, requirements: Sequence[Requirement]) -> Ranged:
    results = vm.result_types(main)
    live = replace(sampled.live, outputs=tuple(shape_in(ty) or () for ty in results))
    types = (*(var.ty for var in main.params), *results)
    itemsizes = [np.dtype(str(ty.dtype.dtype)).itemsize for ty in types]
    return Ranged(live, sampled.points, requirements, itemsizes)


def _compile_loop_nests(
    functions: Mapping[str, Any], target: Target, folder: Path, entry: str
) -> None:
    ready = {name: each for name, each in functions.items() if LOW_LEVEL in each.attrs}
    nests = {name: scheduled(each, target) for name, each in functions.items() if name not in ready}
    for name, some in (("ready", ready), ("nests", nests)):
        if some:
            compiled = compile_functions(some, target.for_tvm(), low_level=some is ready)
            compiled.write_to_file(str(folder / f"{entry}.{name}.o"), "o")


def _normalised(module: Any) -> Any:
    return relax.transform.ToNonDataflow()(relax.transform.DecomposeOpsForInference()(module))


def takes_any_workload(target: Target, space: SpaceKind) -> bool:
    """Only our own CPU sketches take every workload: of any type, and with gaps in its output."""
    return target.gpu is None and space is SpaceKind.OWN


def plain_operators_of(module: Any, target: Target, space: SpaceKind) -> set[str] | None:
    """Those that have no sketch. None if no plan can hold the module."""
    module = _normalised(module)
    nodes, _ = Reader(module, typed=takes_any_workload(target, space)).read()
    foreigns = [node for node in nodes if isinstance(node.op, Foreign)]
    if not _has_fixed_ports(module["main"], ()):
        return None
    if foreigns and not foreign.legalised(module, nodes, target):
        return None
    names = set(map(operator_of, foreigns))
    return names | {name.rpartition(".")[2] for name in names}  # As a task's is shortened.


def compile_model(
    module: Any,
    target: Target,
    folder: Path,
    space: SpaceKind,
    outputs: Sequence[Port] = (),
    *,
    entry: str = WHOLE,
    precision: Precision = Precision.FLOAT32,
    sampled: Sampled | None = None,
) -> Compiled | None:
    """Writes the object files into `folder`. A GPU's products multiply in `precision`.

    None for a CPU's model that no plan can hold, since its sizes or branches depend on the data.
    """
    module, any_workload = _normalised(module), takes_any_workload(target, space)
    main, reader = module["main"], Reader(module, typed=any_workload)
    nodes, results = reader.read()
    promote(nodes, module, reader)
    graph = Graph(nodes, results, reader.named)
    has_gpu_sketches = target.gpu is not None and space is SpaceKind.OWN
    apply_patterns(graph, typed=any_workload)
    if has_gpu_sketches:
        apply_gpu_patterns(graph, WIDEST_HEAD)
    nodes, results = graph.nodes, graph.outputs
    direct = needing_direct_kernels(nodes)
    groups = fuse(nodes, results)
    if target.gpu:
        narrows = has_gpu_sketches and precision in NARROW_FLOATS
        narrow = narrow_values(groups, results) if narrows else set()
        program = VmProgram(precision=precision, direct=direct, narrow=narrow)
        cuda_graph = vm.compile_program(program.write(module, groups, results), target, folder)
        return Compiled(program, cuda_graph=cuda_graph)
    has_ports = _has_fixed_ports(main, outputs, sampled.first if sampled else ())
    legalised = has_ports and foreign.legalised(module, nodes, target)
    if not legalised:
        return None
    in_place = parts_in_place(groups, results) if any_workload else {}
    planner = Planner(*legalised, in_place, direct, entry)
    ranged = _ranged(main, sampled, reader.requirements) if sampled else None
    plan = planner.plan(main.params, groups, results, graph.named, ranged)
    _compile_loop_nests(planner.loop_nests, target, folder, entry)
    if ranged:
        return Compiled(planner, plan, live=ranged.live, scales=planner.scales)
    if entry == WHOLE:
        vm.compile_program(vm.one_call_program(main, entry), target, folder)
    return Compiled(planner, plan)


@relax.expr_functor.mutator
class _WithoutEmptyConstants(relax.PyExprMutator):  # type: ignore[misc]
    """Replaces empty constants, since TVM cannot read one back from a library."""

    def visit_generic_const_(self, constant: Any) -> Any:
        shape = static_shape(constant.ty) or ()
        if 0 not in shape:
            return constant
        return self.builder_.emit(relax.op.zeros(shape, str(constant.ty.dtype.dtype)))


def compile_plain(module: Any, target: Target, folder: Path) -> None:
    """Writes the object files of a program for TVM's VM, in which all operators are plain code."""
    module = _normalised(module)
    module["main"] = _WithoutEmptyConstants(module).visit_expr(module["main"])
    vm.compile_program(module, target, folder)
