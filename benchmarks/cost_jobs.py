"""Runs `trimfleet tune` from an empty store, and keeps the result until it is discarded."""

import json
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.cost_meter import metered
from benchmarks.cost_models import TOKENS, Model
from benchmarks.paths import TRIMFLEET

_SAVED = "job.json"


@dataclass(frozen=True)
class Job:
    """A finished command: its cost over all processes, and the JSON line of each of its models."""

    folder: Path
    cpu_s: float
    wall_s: float
    peak_mib: float
    lines: list[dict[str, Any]]

    @property
    def out(self) -> Path:
        """The tuned model; or for a group, the folder of its models by name."""
        return self.folder / "out"

    @property
    def trials(self) -> int:
        return sum(line["trials"] for line in self.lines)

    def discard(self) -> None:
        shutil.rmtree(self.folder)


def tune(
    folder: Path,
    source: Path,
    *flags: str,
    command: Sequence[str] = (TRIMFLEET,),
    watch_memory: bool = False,
) -> Job:
    """Tunes a model or a job file, unless the `folder` already holds the finished job."""
    if not (folder / _SAVED).exists():
        shutil.rmtree(folder, ignore_errors=True)
        print(f"== {folder.name}", file=sys.stderr)
        places = ["--out", str(folder / "out"), "--state", str(folder / "state")]
        words = [*command, "tune", str(source), "--json", *flags, *places]
        cost = metered(words, watch_memory=watch_memory)
        lines = [json.loads(line) for line in cost.stdout.splitlines()]
        figures = {"cpu_s": cost.cpu_s, "wall_s": cost.wall_s, "peak_mib": cost.peak_mib}
        (folder / _SAVED).write_text(json.dumps(figures | {"lines": lines}))
        shutil.rmtree(folder / "state", ignore_errors=True)
    return Job(folder, **json.loads((folder / _SAVED).read_text()))


def write_job_file(models: Sequence[Model], path: Path) -> None:
    """A group needs one, to give a range to only some of its models."""
    lines = []
    for model in models:
        lines += ["[[model]]", f"path = {json.dumps(str(model.path))}"]
        if model.most_tokens:
            lines.append(f'dims = {{ {TOKENS} = "{model.token_range}" }}')
    path.write_text("\n".join(lines) + "\n")
