"""How a task's candidates compare, from its trials in order."""

from collections.abc import Iterable

from trimfleet.core.cost import Objective
from trimfleet.core.space import Candidate
from trimfleet.core.trial import Outcome, Purpose, Trial

# A challenger must win by this much, and only by more does the search count it as progress.
_WIN, _PROGRESS = 0.99, 0.98
_FLAGGED_WINS = 3


def _against_rival(trial: Trial) -> tuple[float | None, bool]:
    """The ratio in the trial's objective, and whether it is exact enough to win by."""
    last, objective = trial.measurements[-1], trial.conditions.objective
    if objective is Objective.LATENCY:
        # The less flattering timing counts: among many candidates, some get lucky once.
        return max(m.ratio or 0 for m in trial.measurements), last.purpose is Purpose.CONFIRM
    if last.energy_ratio and last.ratio:
        return last.energy_ratio * (last.ratio if objective is Objective.EDP else 1), True
    return last.ratio, False


class Standings:
    """One task's trials so far, with each candidate's cost and the best of them.

    A host's speed drifts, so times from different moments are never compared. A candidate's cost is
    its rival's times the ratio that the two showed in turns. The first one's is its latency, also
    under an energy objective, where that only sets the scale.

    A win in a flagged trial may be luck, so the candidate is `doubted` and should be timed again.
    It becomes the best by one clean win, or by three flagged ones in a row, since a fleet may have
    only shared GPUs.
    """

    def __init__(self) -> None:
        self.best: Candidate | None = None
        self.best_us = 0.0
        self.tried: set[str] = set()
        self.history: list[tuple[Candidate, float | None]] = []
        self.spent = self.timed = self.since_progress = 0
        self.gains: list[float] = []
        """For each trial that was built, the share of the time that it saved beyond noise."""
        self.device_s = 0.0
        self.doubted: dict[str, list[Trial]] = {}
        """By candidate, its flagged wins so far."""
        self._cost_us: dict[str, float] = {}

    @staticmethod
    def of(trials: Iterable[Trial]) -> "Standings":
        standings = Standings()
        for trial in trials:
            if standings.can_place(trial):
                standings.add(trial)
        return standings

    def renew_patience(self) -> None:
        self.spent = self.timed = self.since_progress = 0
        self.gains, self.device_s = [], 0.0

    def can_place(self, trial: Trial) -> bool:
        """Whether the trial can be compared with the others.

        Its ratio says nothing once its rival's own trial is pruned or outdated.
        """
        rival = trial.rival
        return trial.outcome is not Outcome.OK or rival is None or rival.key in self._cost_us

    def add(self, trial: Trial) -> None:
        self.tried.add(trial.candidate.key)
        wins = [*self.doubted.pop(trial.candidate.key, ()), trial]
        self.spent += 1
        self.device_s += trial.cost.device_s
        # Declining costs next to nothing, so it uses up no patience.
        if trial.outcome is not Outcome.INVALID:
            self.since_progress += 1
            self.gains.append(0.0)
        if trial.outcome is not Outcome.OK or not trial.measurements:
            self.history.append((trial.candidate, None))
            return
        rival_us = self._cost_us.get(trial.rival.key) if trial.rival else None
        ratio, confirmed = _against_rival(trial)
        cost_us = rival_us * ratio if rival_us and ratio else trial.measurements[-1].latency_us
        confirmed = confirmed and bool(rival_us and ratio)
        has_won = cost_us > 0 and (
            self.best is None or (confirmed and cost_us < _WIN * self.best_us)
        )
        self.timed += 1
        if has_won and self.best and trial.flags and len(wins) < _FLAGGED_WINS:
            self.doubted[trial.candidate.key] = wins
            return
        self._cost_us.setdefault(trial.candidate.key, cost_us)
        self.history.append((trial.candidate, cost_us or None))
        if has_won:
            if self.best is None or cost_us < _PROGRESS * self.best_us:
                self.since_progress = 0
                self.gains[-1] = 1 - cost_us / self.best_us if self.best else 0.0
            self.best, self.best_us = trial.candidate, cost_us
            self._cost_us[trial.candidate.key] = cost_us
