"""What `make bench-cost` tunes, with which budgets, and where it keeps the results."""

import json
from dataclasses import dataclass
from pathlib import Path

from benchmarks import cost_jobs
from benchmarks.cost_models import Model
from benchmarks.harness import Figures


@dataclass(frozen=True)
class Plan:
    """One run of the benchmark. A test makes a small one, and caps every job by `flags`.

    The `yardstick` is the model for the cost of a trial and for the peer, whose recordings are in
    `peer_folder`. Without `peer_trials`, a recording of any budget will do.
    """

    models: tuple[Model, ...]
    yardstick: Model
    folder: Path
    peer_folder: Path
    peer_trials: int | None = None
    seeds: tuple[int, ...] = (0, 1)
    long_trials: int = 800
    overhead_trials: int = 300
    timing_s: float = 25
    flags: tuple[str, ...] = ()

    @property
    def kept(self) -> Path:
        """Jobs that are made once for each CPU."""
        return self.folder / "kept"

    @property
    def current(self) -> Path:
        """The figures of finished cases, and the jobs that have yet to be timed."""
        return self.folder / "current"

    def tune(
        self, label: str, model: Model, *flags: str, watch_memory: bool = False
    ) -> cost_jobs.Job:
        folder, words = self.current / f"{model.name}-{label}", (*model.flags, *self.flags, *flags)
        return cost_jobs.tune(folder, model.path, *words, watch_memory=watch_memory)

    def saved(self, name: str) -> Figures | None:
        path = self.current / f"{name}.json"
        return json.loads(path.read_text()) if path.exists() else None

    def save(self, name: str, figures: Figures) -> None:
        (self.current / f"{name}.json").write_text(json.dumps(figures))

    def forget(self, name: str) -> None:
        (self.current / f"{name}.json").unlink(missing_ok=True)
