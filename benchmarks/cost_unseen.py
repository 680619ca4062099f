"""Checks that the shipped network was trained on no shape that a benchmark's model has."""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks import harness, subspaces
from benchmarks.cost_models import TOKENS, Model
from benchmarks.generated import shape_of
from benchmarks.paths import RECORDED_DIR
from trimfleet.agent.devices import discover_cpu
from trimfleet.compiler.lowered import Lowered
from trimfleet.compiler.lowering import lower
from trimfleet.compiler.target import Target
from trimfleet.core.model import InputShape, LeftOut, SpaceKind
from trimfleet.core.ranges import Axis, Range
from trimfleet.core.space import Task


def tasks_of(model: Model) -> tuple[Task, ...]:
    """Those of a job on this host. A model with a range has it on axis 1 of every input."""
    host, shapes, ranges = discover_cpu(), [], []
    target = Target.of(host.cpu, harness.THREADS, extensions=host.extensions)
    if model.most_tokens:
        session = harness.session_of(model.path)
        sample = model.feeds(session)[-1]
        shapes = [InputShape(name, array.shape) for name, array in sample.items()]
        ranges = [Range(TOKENS, 1, model.most_tokens, tuple(Axis(name, 1) for name in sample))]
    with tempfile.TemporaryDirectory() as folder:
        lower(model.path, shapes, target, Path(folder), left_out=LeftOut(), ranges=ranges)
        return Lowered.read(Path(folder)).analysis(target, SpaceKind.OWN).tasks


def require_unseen(models: Sequence[Model]) -> None:
    """Exits if any task of these models has the shape of one in a training recording."""
    names = (path.name.removesuffix(".json.xz") for path in RECORDED_DIR.glob("training-*.json.xz"))
    trained = {shape_of(each.task): name for name in names for each in subspaces.read(name).tasks}
    seen = [
        f"{model.name}'s {task.name} has the shape of a task in {trained[shape_of(task)]}"
        for model in models
        for task in tasks_of(model)
        if shape_of(task) in trained
    ]
    if seen:
        sys.exit("\n".join(seen))
