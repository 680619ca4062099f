"""From a candidate to machine code."""

import dataclasses
import json
import os
import shlex
import subprocess
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tvm
from tvm import s_tir
from tvm.tirx import transform
from tvm.tirx.build import split_host_device_mods

from trimfleet.compiler.gpu import packaging
from trimfleet.compiler.sketches.base import BaseSketch, InvalidCandidateError, Knobs, Packing
from trimfleet.compiler.spaces import PLAIN_SKETCHES, all_sketches
from trimfleet.compiler.target import Target
from trimfleet.compiler.workload import Workload
from trimfleet.core.errors import UnsuitableHostError
from trimfleet.core.history import Code
from trimfleet.core.space import PLAIN, Candidate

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
        if wanted and sketch.serves(workload, target):
            offered = sketch.knobs(workload, target)
            for name in sorted(offered.keys() | candidate.knobs.keys()):
                if candidate.knobs.get(name) not in offered.get(name, ()):
                    raise InvalidCandidateError(f"knob {name} takes {offered.get(name, 'nothing')}")
            return sketch, target, candidate.knobs
    raise InvalidCandidateError(f"no sketch {candidate.sketch} v{candidate.version} fits")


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


def _compiled(workload: Workload, candidate: Candidate, target: Target) -> Any:
    sketch, target, knobs = resolve(workload, candidate, target)
    # A tuned sketch has vectorised and unrolled its own loops. LLVM's third level would take
    # 40% longer over it, and leave it no faster.
    opt_level = 2 if sketch.low_level and candidate.sketch != PLAIN else 3
    symbol, tvm_target = symbol_of(workload), target.for_tvm(opt_level)
    function = sketch.function(workload, target, knobs).with_attr("global_symbol", symbol)
    module = tvm.IRModule({symbol: function})
    if not sketch.low_level:
        with tvm.transform.PassContext(config={"tirx.disable_assert": True}):
            pipeline, *finishers = tvm.tirx.get_tir_pipeline("default")
            host, devices = split_host_device_mods(
                pipeline(transform.BindTarget(tvm_target)(module))
            )
        # Every kernel would define the library's one entry point.
        host[symbol] = host[symbol].without_attr("tirx.is_entry_func")
        host = finishers[0]()(transform.SkipAssert()(host))
        devices = {device: finishers[1]()(functions) for device, functions in devices.items()}
    else:
        host, devices = split_low_level(module, tvm_target)
    compiled = generate(host, tvm_target.host)
    for device, functions in devices.items():
        compiled.import_module(generate(functions, device))
    return compiled


def build_kernel(workload: Workload, candidate: Candidate, target: Target, path: Path) -> None:
    """Writes one TVM function that takes the workload's tensors.

    For a CPU that is an object file. For a GPU it is an archive, which also holds the kernel as
    a library: the child that runs GPU kernels lives too long to be allowed a linker.
    """
    compiled = _compiled(workload, candidate, target)
    if target.gpu is None:
        compiled.write_to_file(str(path), "o")
        return
    tree, resources = packaging.compiled_tree(compiled, target.gpu.arch)
    with tempfile.TemporaryDirectory() as name, zipfile.ZipFile(path, "w") as archive:
        folder = Path(name)
        compiled.write_to_file(str(folder / HOST_OBJECT), "o")
        link([folder / HOST_OBJECT, packaging.as_source(tree, folder)], folder / LIBRARY)
        for member in (HOST_OBJECT, packaging.TREE, LIBRARY):
            archive.write(folder / member, member)
        archive.writestr(RESOURCES, json.dumps(resources))


def code_of(workload: Workload, candidate: Candidate, target: Target) -> Code:
    sketch, own_target, knobs = resolve(workload, candidate, target)
    tir, compiled = (
        sketch.function(workload, own_target, knobs),
        _compiled(workload, candidate, target),
    )
    machine = "".join(str(device.inspect_source()) for device in compiled.imports)
    texts = (str(tir.script()), machine or str(compiled.inspect_source("asm")))
    return Code(*(text[:_MOST_CODE] for text in texts))


def member_of(kernel: Path, member: str) -> bytes:
    with zipfile.ZipFile(kernel) as archive:
        return archive.read(member)


def link(objects: Sequence[Path], library: Path) -> None:
    linker = shlex.split(os.environ.get("CC") or "cc")
    command = [*linker, "-shared", "-s", "-o", str(library), *map(str, objects), "-lm"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    except OSError as error:
        problem = f"{linker[0]}: {error.strerror}"
    else:
        if done.returncode == 0:
            return
        problem = done.stderr.strip() or f"{linker[0]} exited with status {done.returncode}"
        # Any library links on a sound host, so only the empty one can blame the host.
        if objects:
            link([], library)
            raise RuntimeError(f"linking failed: {problem}")
    raise UnsuitableHostError(
        f"the linker does not work ({problem}). Install a C compiler, for example with "
        "`apt install gcc`, or name one in the CC variable."
    )
