"""A model as the engine serves it, and the batches of requests that wait for it."""

from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from trimfleet.core.errors import LimitError, NotFoundError
from trimfleet.core.manifest import Manifest
from trimfleet.runtime.tensors import Array
from trimfleet.server.engine.policy import Profile
from trimfleet.server.engine.profiling import Costs
from trimfleet.server.engine.runs import Run, Runnable

MOST_PENDING = 1024
# A model's queue holds this many times its target in work, and at least so many seconds.
_TARGETS_OF_BACKLOG, _LEAST_BACKLOG_S = 10, 0.25


class OverloadedError(LimitError):
    """The model's queue is full. The same request may be taken later."""


def no_such_model(quoted_name: str, names: Iterable[str]) -> NotFoundError:
    known = ", ".join(map(repr, names)) or "none"
    return NotFoundError(f"there is no model {quoted_name}. The models are: {known}.")


@dataclass(eq=False)
class LoadedModel:
    """A model that an engine has loaded and measured.

    `latency_s` is what it takes alone, at its usual size. `most_rows` is the largest batch that its
    requests are joined into, or 0. `pending` counts the requests that have no answer yet, and
    `backlog_s` their work on one core. `joinable` has the last batch of each shape of rows.
    """

    name: str
    target_s: float
    latency_s: float
    most_rows: int
    runnable: Runnable = field(repr=False)
    costs: Costs = field(repr=False)
    pending: int = 0
    backlog_s: float = 0.0
    joinable: "dict[object, Batch]" = field(default_factory=dict, repr=False)

    @property
    def manifest(self) -> Manifest:
        return self.runnable.manifest

    def require_room(self, cores: int) -> None:
        most_s = max(_TARGETS_OF_BACKLOG * self.target_s, _LEAST_BACKLOG_S)
        is_full = self.pending >= MOST_PENDING or self.backlog_s / cores > most_s
        if is_full and self.pending > cores:
            raise OverloadedError(
                f"model {self.name!r} is overloaded: {self.pending} requests are waiting. Try "
                "again later, or serve it on more cores."
            )


@dataclass(eq=False, slots=True)
class Batch:
    """The requests that share one run in the dispatcher. Most batches have only one.

    `answers` has each request's future and its rows. A batch that measures a model has no `served`
    yet, and gets the `seconds` of its calls. The dispatcher reads the `profile`, so the batch keeps
    it alive.
    """

    runnable: Runnable
    run: Run
    deadline: float
    answers: list[tuple[Future[Any], int]]
    served: LoadedModel | None = None
    seconds: Array | None = None
    ticket: int = 0
    profile: Profile | None = None
    cost_s: float = 0.0
    row_shapes: object = None

    @property
    def futures(self) -> list[Future[Any]]:
        return [future for future, _ in self.answers]

    @property
    def elements(self) -> int:
        return sum(array.size for array in self.run.inputs)

    def answer(self, error: Exception | None) -> None:
        """Completes the futures. Each of several requests gets a copy of its own rows."""
        first = 0
        for future, rows in self.answers:
            own = slice(first, first := first + rows)
            if not future.set_running_or_notify_cancel():
                continue
            if error:
                future.set_exception(error)
            elif len(self.answers) == 1:
                future.set_result(self.run.outputs)
            else:
                future.set_result([output[own].copy() for output in self.run.outputs])
