"""Compiles a Relax program, giving operators without a sketch their default schedule."""

import shutil
from pathlib import Path
from typing import Any

from tvm import relax, tirx
from tvm.relax import transform

from trimfleet.compiler.gpu import packaging
from trimfleet.compiler.graph.importer import symbol_for_tvm, weights_parameter
from trimfleet.compiler.graph.legalising import LOOP_NESTS
from trimfleet.compiler.loop_nests.default_schedule import scheduled
from trimfleet.compiler.target import Target
from trimfleet.core.manifest import GRAPH_ENTRY, MAIN_ENTRY


def _can_be_captured(main: Any) -> bool:
    """A CUDA graph can hold kernels of fixed sizes, but nothing that the host has to look at."""
    for binding in (binding for block in main.body.blocks for binding in block.bindings):
        value = binding.value
        if isinstance(binding, relax.MatchCast) or isinstance(value, relax.If):
            return False
        if isinstance(value, relax.Call):
            name = str(getattr(value.op, "name", "")).removeprefix("relax.")
            if name == "call_pure_packed":
                name = str(value.args[0].global_symbol)
            if name not in ("call_tir", "call_dps_packed", "vm.builtin.reshape"):
                return False
    return True


def _with_graph_entry(module: Any) -> Any:
    """Adds a copy of the program, under the name that 0.1.0's runtime calls."""
    same = relax.utils.copy_with_new_vars(module[MAIN_ENTRY])
    module[GRAPH_ENTRY] = same.with_attr("global_symbol", GRAPH_ENTRY)
    return module


def _lowered(module: Any, target: Target) -> tuple[Any, bool]:
    module = relax.backend.DispatchSortScan()(module)
    module = transform.LegalizeOps(LOOP_NESTS)(module)
    for name, function in list(module.functions_items()):
        if isinstance(function, tirx.PrimFunc):
            module[name] = scheduled(function, target)
    graph = target.gpu is not None and _can_be_captured(module[MAIN_ENTRY])
    for lower in (
        transform.RemovePurityChecking(),
        transform.CallTIRRewrite(),
        transform.StaticPlanBlockMemory(),
        _with_graph_entry if graph else lambda same: same,
        transform.LowerAllocTensor(),
        transform.KillAfterLastUse(),
        transform.LowerRuntimeBuiltin(),
        transform.ComputePrimValue(),
        transform.VMShapeLower(),
        transform.AttachGlobalSymbol(),
    ):
        module = lower(module)
    return module, graph


def one_call_program(main: Any, entry: str) -> Any:
    """A program with the inputs and outputs of `main`, which runs a native model's whole plan.

    TVM alone runs such a model through it.
    """
    params = [relax.Var(f"input{number}", var.ty) for number, var in enumerate(main.params)]
    weights = weights_parameter()
    builder, types = relax.BlockBuilder(), result_types(main)
    with builder.function(MAIN_ENTRY, [*params, weights]):
        args = relax.Tuple([*params, builder.emit(weights[0])])
        found = builder.emit(relax.call_dps_packed(symbol_for_tvm(entry), args, types))
        builder.emit_func_output(found if len(types) > 1 else relax.Tuple([found]))
    return builder.get()


def result_types(main: Any) -> list[Any]:
    ty = main.body.body.ty
    return list(ty.fields) if isinstance(ty, relax.TupleType) else [ty]


def compile_program(module: Any, target: Target, folder: Path) -> bool:
    """Writes object files into `folder`; linked with the kernels they are a Relax executable.

    Returns whether a run of it can be captured as a CUDA graph.
    """
    with target.for_tvm():
        module, graph = _lowered(module, target)
    # The VM looks kernels up in its native library, which exists only if there is a function.
    anchor = tirx.PrimFunc([], tirx.Evaluate(0)).with_attr("global_symbol", "trimfleet_anchor")
    module["trimfleet_anchor"] = anchor

    def keep(_library: str, objects: list[str], **_: object) -> None:
        for path in filter(None, objects):
            shutil.copy(path, folder)

    def keep_tree(root: Any, *_: object) -> None:
        assert target.gpu is not None
        (folder / packaging.TREE).write_bytes(packaging.compiled_tree(root, target.gpu.arch)[0])

    relax.build(module, target.for_tvm(), relax_pipeline=None).mod.export_library(
        str(folder / "unused.so"), fcompile=keep, fpack_imports=keep_tree if target.gpu else None
    )
    return graph
