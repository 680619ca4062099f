"""Native models with other versions of their kernels, built in this process."""

import dataclasses

from msgspec.structs import replace

from support import models
from support.kernels import TARGET, link_model
from support.native import WIDE
from trimfleet.compiler.build import build_kernel, symbol_of
from trimfleet.compiler.kernel_versions import OtherKernel
from trimfleet.core.manifest import Version, Versions

CORES, PRESSURES = (1, 2), (0.0, 1.0)


def wide_source(folder):
    folder.mkdir(exist_ok=True)
    return models.save(folder / "m.onnx", WIDE, w1=(32, 16, 3, 3), w2=(32, 32, 3, 3))


def with_knobs(candidate, **knobs):
    return replace(candidate, knobs=candidate.knobs | knobs)


def others_of(linker, chosen, folder):
    """Two for each product: one with the other order of loops, and one that is serial."""
    others = []
    for digest, own in chosen.items():
        if "panels_outer" in own.knobs:
            for knobs in ({"panels_outer": 1 - own.knobs["panels_outer"]}, {"shares": 0}):
                candidate, path = with_knobs(own, **knobs), folder / f"v{len(others)}.o"
                build_kernel(linker.lowered.workloads[digest], candidate, TARGET, path)
                others.append(OtherKernel(candidate, path))
    return others


def _made_up(candidates):
    """A profile in which version 1 is the fastest on one core, and version 2 on two."""
    rows = [(4e-4, 4e-4), (1e-4, 2e-4), (2e-4, 1e-4)]
    kept = (Version(each.key, (row, row)) for each, row in zip(candidates, rows, strict=False))
    return Versions(CORES, PRESSURES, tuple(kept))


def linked_with(linker, chosen, others, folder):
    """Writes the tuned model into folder/versioned, after `link_model` into `folder`."""
    profiles = {
        symbol_of(workload): _made_up(
            [chosen[digest], *(e.candidate for e in others if e.candidate.workload == digest)]
        )
        for digest, workload in linker.lowered.workloads.items()
    }
    linker = dataclasses.replace(linker, versions=tuple(others), profiles=profiles)
    (out := folder / "versioned").mkdir(exist_ok=True)
    linker.link(chosen, [folder / f"{digest}.o" for digest in chosen], out)
    linker.complete(chosen, out)
    return out


def versioned_model(folder):
    """A tuned model's folder, whose made-up profiles have a server run only other versions.

    It takes `support.native.X`. Its source is beside it, as m.onnx.
    """
    linker, chosen = link_model(wide_source(folder), folder)
    return linked_with(linker, chosen, others_of(linker, chosen, folder), folder)
