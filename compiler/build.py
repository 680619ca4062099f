"""From a candidate to machine code."""

import dataclasses
import json
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.tirx import transform
from tvm.tirx.build import split_host_device_mods

from trimfleet.compiler.gpu import inspecting, packaging
from trimfleet.compiler.kernel import settings
from trimfleet.compiler.kernel.base import BaseSketch, InvalidCandidateError, Knobs, Packing
from trimfleet.compiler.sketches import BUILT_IN
from trimfleet.compiler.spaces import PLAIN_SKETCHES, all_sketches
from trimfleet.compiler.target import Target
from trimfleet.compiler.toolchain import link
from trimfleet.compiler.workload import Conv, Workload
from trimfleet.core.history import Code
from trimfleet.core.space import PLAIN, Candidate
from trimfleet.core.system.seals import read_sealed, write_sealed

HOST_OBJECT, LIBRARY, RESOURCES = "host.o", "kernel.so", "resources.json"
"""With `packaging.TREE`, the members of a GPU kernel's archive."""
_MOST_CODE = 10**6  # Two such texts fit a gRPC message.


def symbol_of(workload: Workload) -> str:
    """The same for every candidate, so that a new best needs only a relink."""
    return f"{workload.kind}_{workload.digest[:16]}"


def resolve(
    workload: Workload, candidate: Candidate, target: Target
) -> tuple[BaseSketch, Target, Knobs]:
    if candidate.workload != workload.digest:
        raise InvalidCandidateError("the candidate belongs to another workload")
    if candidate.sketch == PLAIN:
        sketch = next(sketch for sketch in PLAIN_SKETCHES if sketch.serves(workload, target))
        scalar = dataclasses.replace(target, lanes=1)
        knobs = {name: values[0] for name, values in sketch.knobs(workload, scalar).items()}
        return sketch, scalar, knobs | {"shares": 1}
    for sketch in all_sketches():
        wanted = (sketch.name, sketch.version) == (candidate.sketch, candidate.version)
        if wanted and sketch.takes(workload) and sketch.serves(workload, target):
            offered = sketch.knobs(workload, target)
            for name in sorted(offered.keys() | candidate.knobs.keys()):
                if candidate.knobs.get(name) not in offered.get(name, ()):
                    raise InvalidCandidateError(
                        f"knob {name} takes {offered.get(name, 'nothing')}, "
                        f"not {candidate.knobs.get(name)}"
                    )
            return sketch, target, candidate.knobs
    raise InvalidCandidateError(
        f"no sketch {candidate.sketch} v{candidate.version} fits this workload and device. "
        "The candidate may come from another release of trimfleet, or from a plug-in."
    )


def packings_of(workload: Workload, candidate: Candidate, target: Target) -> dict[int, Packing]:
    sketch, target, knobs = resolve(workload, candidate, target)
    return sketch.prepare(workload, target, knobs)


def split_low_level(module: Any, tvm_target: Any) -> tuple[Any, dict[Any, Any]]:
    """The host's functions and each device's, ready for code generation."""
    module = transform.BindTarget(tvm_target)(module)
    if tvm_target.kind.name != "llvm":
        module = transform.SplitHostDevice()(s_tir.transform.InferFragment()(module))
    host, devices = split_host_device_mods(transform.MakePackedAPI()(module))
    # Kernels take tensors of any shape as flat memory; the model checks its own inputs.
    host = transform.LowerTVMBuiltin()(transform.SkipAssert()(host))
    lower = transform.LowerIntrin()
    return lower(host), {device: lower(functions) for device, functions in devices.items()}


def generate(module: Any, tvm_target: Any) -> Any:
    return tvm.get_global_func(f"target.build.{tvm_target.kind.name}")(module, tvm_target)


def _without_alignment(function: Any) -> Any:
    """TVM assumes that tensors begin on a cache line, and a caller's own memory may not."""

    def dropped(attribute: Any) -> Any:
        return attribute.body if attribute.attr_key == "storage_alignment" else attribute

    return tvm_ffi.structural_map(function, (tirx.AttrStmt, dropped))


def _split_loop_nests(module: Any, tvm_target: Any) -> tuple[Any, dict[Any, Any]]:
    """As `split_low_level`, through all of TVM's lowering."""
    with tvm.transform.PassContext(config={"tirx.disable_assert": True}):
        pipeline, *finishers = tirx.get_tir_pipeline("default")
        host, devices = split_host_device_mods(pipeline(transform.BindTarget(tvm_target)(module)))
    for var, function in host.functions_items():
        # Every kernel would define the library's one entry point.
        host[var] = _without_alignment(function.without_attr("tirx.is_entry_func"))
    host = finishers[0]()(transform.SkipAssert()(host))
    return host, {device: finishers[1]()(functions) for device, functions in devices.items()}


def compile_functions(functions: Mapping[str, Any], tvm_target: Any, *, low_level: bool) -> Any:
    """A TVM module of machine code, from TIR functions by their symbols."""
    named = {name: each.with_attr("global_symbol", name) for name, each in functions.items()}
    split = split_low_level if low_level else _split_loop_nests
    host, devices = split(tvm.IRModule(named), tvm_target)
    compiled = generate(host, tvm_target.host)
    for device, kernels in devices.items():
        compiled.import_module(generate(kernels, device))
    return compiled


def _function(workload: Workload, candidate: Candidate, target: Target) -> Any:
    sketch, target, knobs = resolve(workload, candidate, target)
    return sketch.function(workload, target, knobs)


def _opt_level(sketch: BaseSketch, workload: Workload) -> int:
    """LLVM's level. Built-in sketches vectorise and unroll their own loops, so they need little."""
    if not sketch.low_level:
        return 3
    # A convolution whose channels are not last runs 5% slower at the first level.
    is_planar = isinstance(workload.core, Conv) and workload.args[0].strides[1] != 1
    return 1 if sketch in BUILT_IN and not is_planar else 2


def _compiled(workload: Workload, candidate: Candidate, target: Target, function: Any) -> Any:
    sketch, target, _ = resolve(workload, candidate, target)
    opt_level = 3 if candidate.sketch == PLAIN else _opt_level(sketch, workload)
    functions = {symbol_of(workload): function}
    tvm_target = target.for_tvm(opt_level, sketch.flags)
    return compile_functions(functions, tvm_target, low_level=sketch.low_level)


def build_kernel(workload: Workload, candidate: Candidate, target: Target, path: Path) -> None:
    """Writes one TVM function that takes the workload's tensors.

    For a CPU that is an object file. For a GPU it is an archive, which also holds the kernel as
    a library: the child that runs GPU kernels lives too long to be allowed a linker.
    """
    function = _function(workload, candidate, target)
    compiled = _compiled(workload, candidate, target, function)
    if target.gpu is None:
        compiled.write_to_file(str(path), "o")
        return
    tree, resources = packaging.compiled_tree(compiled, target.gpu.arch)
    if resolve(workload, candidate, target)[0].low_level:
        resources = inspecting.resources_of(function, resources, target.gpu.arch)
    with tempfile.TemporaryDirectory() as name, zipfile.ZipFile(path, "w") as archive:
        folder = Path(name)
        compiled.write_to_file(str(folder / HOST_OBJECT), "o")
        link([folder / HOST_OBJECT, packaging.as_source(tree, folder)], folder / LIBRARY)
        for member in (HOST_OBJECT, packaging.TREE, LIBRARY):
            archive.write(folder / member, member)
        archive.writestr(RESOURCES, json.dumps(resources))


def build_with_templates(
    workload: Workload, candidate: Candidate, target: Target, path: Path, templates: Path
) -> None:
    """As `build_kernel` for a CPU, but compiles only code that the folder `templates` lacks.

    A template is an earlier candidate's object file, named by a hash of its TIR without the
    settings. The folder must serve one workload, target and compiler.
    """
    function = _function(workload, candidate, target)
    code, values = settings.detached(function)
    template = templates / f"{candidate.sketch}-{tvm_ffi.structural_hash(code):x}.o"
    if (object_file := read_sealed(template)) is not None:
        path.write_bytes(settings.rewritten(object_file, values))
        return
    _compiled(workload, candidate, target, function).write_to_file(str(path), "o")
    # With a blank table, so that two builds that race write the same bytes.
    write_sealed(template, settings.rewritten(path.read_bytes(), [0] * len(values)))


def code_of(workload: Workload, candidate: Candidate, target: Target) -> Code:
    tir = _function(workload, candidate, target)
    compiled = _compiled(workload, candidate, target, tir)
    machine = "".join(str(device.inspect_source()) for device in compiled.imports)
    texts = (str(tir.script()), machine or str(compiled.inspect_source("asm")))
    return Code(*(text[:_MOST_CODE] for text in texts))


def member_of(kernel: Path, member: str) -> bytes:
    with zipfile.ZipFile(kernel) as archive:
        return archive.read(member)
