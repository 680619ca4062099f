"""What a job gains from one before it, whose model had other weights."""

import shutil
import tempfile
from pathlib import Path

from benchmarks import harness

FIRST, NEW_WEIGHTS = "resnet18", "resnet18_pretrained"


def new_weights(state: Path) -> harness.Figures:
    shutil.rmtree(state / "agent")  # No compiled kernel is left over.
    _, job, cost = harness.tune(NEW_WEIGHTS, state=state)
    return {"trials": job["trials"], "wall_s": cost.wall_s, "checked": job["checked"]}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        harness.tune(FIRST, state=Path(folder))
        harness.report({"new_weights": new_weights(Path(folder))})
