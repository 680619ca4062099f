"""What a job may spend."""

from msgspec import Struct

from trimfleet.core.errors import BadInputError


def require_positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not 0 < value < 2**62:
            raise BadInputError(f"{name} must be above zero and finite, not {value}")


class Budget(Struct, frozen=True):
    """The limits and goals that end a job.

    A job stops at whichever comes first, or when gains end. The jobs of a group share the `limits`.
    `goal_ms` and `inferences` are each job's own. `deadline_s` stops nothing: pools are sized to
    meet it.
    """

    time_s: float | None = None
    trials: int | None = None
    goal_ms: float | None = None
    energy_j: float | None = None
    money: float | None = None
    inferences: int | None = None
    deadline_s: float | None = None
    currency: str = ""
    """The code or symbol that `money` was given with, if any. It must be the scheduler's."""

    @property
    def limits(self) -> "Budget":
        return Budget(self.time_s, self.trials, energy_j=self.energy_j, money=self.money)

    def validate(self) -> None:
        require_positive(time_s=self.time_s, goal_ms=self.goal_ms, energy_j=self.energy_j)
        require_positive(money=self.money, inferences=self.inferences, deadline_s=self.deadline_s)
        if self.trials is not None and self.trials < 0:
            raise BadInputError("trials cannot be negative")
