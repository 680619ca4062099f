"""What a job gains from the ones before it: with new weights, and at another resolution."""

import shutil
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks import harness
from trimfleet.scheduler.tuners.standings import Standings

FIRST, NEW_WEIGHTS, RESIZED = "resnet18", "resnet18_pretrained", "resnet18-r160"


def _trials_needed(folder: Path) -> int:
    """After how many the sum of the tasks' best times came within 1% of where it ended."""
    tasks: dict[str, Standings] = defaultdict(Standings)
    sums = []
    for trial in harness.trials_in(folder):
        tasks[trial.candidate.workload].add(trial)
        sums.append((len(tasks), sum(each.best_us for each in tasks.values())))
    count, last_us = sums[-1]
    return next(n for n, (seen, us) in enumerate(sums, 1) if seen == count and us <= 1.01 * last_us)


def new_weights(state: Path) -> harness.Figures:
    shutil.rmtree(state / "agent")  # No compiled kernel is left over.
    _, job, cost = harness.tune(NEW_WEIGHTS, state=state)
    return {"trials": job["trials"], "wall_s": cost.wall_s, "checked": job["checked"]}


def resized(state: Path) -> harness.Figures:
    cold, whole, _ = harness.tune(RESIZED, label="cold")
    needed = _trials_needed(cold)
    budget = ("--trials", str((needed - 1) // 2))
    warm, job, _ = harness.tune(RESIZED, *budget, state=state, label="warm")
    control = harness.tune(RESIZED, *budget, label="control")[0]
    cold_ms, warm_ms, control_ms = harness.tuned_in_turns(RESIZED, [cold, warm, control])
    return {
        "cold_trials": whole["trials"],
        "cold_trials_needed": needed,
        "cold_ms": cold_ms,
        "trials": job["trials"],
        "latency_ms": warm_ms,
        "ratio": warm_ms / cold_ms,
        "cold_at_as_many_ms": control_ms,
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        harness.tune(FIRST, state=Path(folder))
        harness.report({case.__name__: case(Path(folder)) for case in (new_weights, resized)})
