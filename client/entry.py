"""One model of a submission."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path


@dataclass(frozen=True)
class Entry:
    """`goal_ms` and `inferences` take the place of the budget's. `name` defaults to the stem."""

    model: str | os.PathLike[str]
    _: KW_ONLY
    name: str | None = None
    shapes: Mapping[str, Sequence[int]] | None = None
    labels: Mapping[str, str] | None = None
    goal_ms: float | None = None
    inferences: int | None = None
    priority: float = 1.0

    @property
    def title(self) -> str:
        return self.name or os.fsencode(Path(self.model).stem).decode(errors="replace")
