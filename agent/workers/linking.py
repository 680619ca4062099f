"""Links the selections of a whole model, which every `ModelStep` begins with."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from trimfleet.agent.workers import sandbox
from trimfleet.agent.workers.narrow_checks import check_quantised, record_precision
from trimfleet.agent.workers.placing import Sessions
from trimfleet.agent.workers.steps import (
    RESULT,
    Built,
    BuiltModel,
    DeliverUnchecked,
    LinkUnchecked,
)
from trimfleet.compiler.check.checking import Check
from trimfleet.compiler.kernel_versions import OtherKernel
from trimfleet.compiler.linking import Chosen, Linker
from trimfleet.compiler.live.size_tensors import Measures
from trimfleet.compiler.lowered import Entry, Lowered
from trimfleet.compiler.target import Target
from trimfleet.core.manifest import WHOLE
from trimfleet.core.model import Evaluation
from trimfleet.runtime import Model


@dataclass(frozen=True)
class Linked:
    """One selection, linked into `folder`. A model's selections share `linker` and `checks`."""

    linker: Linker
    checks: Mapping[str, Check]
    chosen: Chosen
    folder: Path

    @property
    def is_partitioned(self) -> bool:
        """Whether ONNX Runtime runs the model, and calls our regions."""
        lowered = self.linker.lowered
        return lowered.partition is not None and lowered.for_onnx_runtime

    @property
    def tuned_entries(self) -> list[Entry]:
        """Those whose time tuning should lower: the regions, or else the whole model."""
        if self.is_partitioned:
            return [entry for entry in self.linker.entries if entry.name != WHOLE]
        return [entry for entry in self.linker.entries if entry.name == WHOLE]

    @property
    def sessions(self) -> Sessions:
        return Sessions(self.linker, self.chosen, self.folder)

    def load_entries(self) -> dict[str, Model]:
        return self.linker.load_entries(self.chosen, self.folder)

    def check_quantised(self) -> None:
        check_quantised(self.linker, self.chosen, self.folder, self.checks)


def _linker(
    model: BuiltModel, target: Target, *, checked: bool, kept: tuple[str, ...] | None = None
) -> Linker:
    folder, prepared, source = Path(model.lowered), Path(model.prepared), Path(model.source)
    linker = Linker(
        Lowered.read(folder), folder, prepared, target, model.device_class, source, checked, kept
    )
    versions = tuple(OtherKernel(each.candidate, Path(each.path)) for each in model.versions)
    return replace(linker, versions=versions, profiles=model.profiles)


def _chosen(selection: tuple[Built, ...]) -> Chosen:
    return {built.candidate.workload: built.candidate for built in selection}


def _link(linker: Linker, selection: tuple[Built, ...], out: Path) -> Chosen:
    chosen = _chosen(selection)
    out.mkdir()
    linker.link(chosen, [Path(built.path) for built in selection], out)
    return chosen


def _checks(linker: Linker) -> dict[str, Check]:
    """For the whole model, and for each region in the library."""
    lowered = linker.lowered
    sizes = lowered.partition.sizes if lowered.partition else Measures()
    checks = {e.name: linker.graph.check(e, sizes) for e in linker.entries if e.name != WHOLE}
    return checks | {WHOLE: lowered.check(linker.source, linker.folder)}


def link_selections(
    model: BuiltModel,
    target: Target,
    kept: tuple[str, ...] | None = None,
    *,
    to_deliver: bool = False,
) -> list[Linked]:
    """Links each selection. They share their weights, unless one of them is to be delivered.

    From then on the child can start no process, since it is about to run the model's code.
    """
    linker = _linker(model, target, checked=True, kept=kept)
    if not to_deliver:
        linker = replace(linker, together=tuple(map(_chosen, model.selections)))
    folders = [Path(str(index)) for index in range(len(model.selections))]
    chosen = [_link(linker, *each) for each in zip(model.selections, folders, strict=True)]
    sandbox.forbid_processes()
    checks = _checks(linker)
    return [Linked(linker, checks, *each) for each in zip(chosen, folders, strict=True)]


def link_unchecked(step: LinkUnchecked, target: Target) -> Evaluation:
    _link(_linker(step.model, target, checked=False), step.model.selections[0], Path(RESULT))
    return Evaluation(unchecked=True)


def deliver_unchecked(step: DeliverUnchecked, target: Target) -> Evaluation:
    linker, out = _linker(step.model, target, checked=False), Path(RESULT)
    chosen = _link(linker, step.model.selections[0], out)
    linker.complete(chosen, out)
    found = Evaluation(unchecked=True, layers=linker.layers(chosen, [WHOLE]))
    record_precision(out, found)
    return found
