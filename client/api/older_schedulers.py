"""Refusals for a scheduler that is older than the client.

Such a scheduler drops the fields that it does not know, without an error. So each call looks in
the answer for what it asked, rather than deliver something else.
"""

from collections.abc import Sequence

from trimfleet.core.errors import UnsuitableHostError
from trimfleet.core.job import Job
from trimfleet.core.tune_spec import TuneSpec


def too_old_for_ranges(who: str = "the scheduler") -> UnsuitableHostError:
    return UnsuitableHostError(f"{who} is too old for ranges of sizes. Upgrade it.")


def too_old_for_totals(by: str) -> UnsuitableHostError:
    return UnsuitableHostError(f"the scheduler is too old for totals by {by}. Upgrade it.")


def _newer_features(specs: Sequence[TuneSpec]) -> list[str]:
    """Those that any of the `specs` uses, each in the words that follow "too old"."""
    found = []
    if any(spec.search.exclude_sketches for spec in specs):
        found.append("to exclude sketches, and tunes with all of them")
    if any(spec.options.precision.narrows for spec in specs):
        found.append("for --precision, and tunes the model in its own types")
    if any(spec.source.ranges for spec in specs):
        found.append("for ranges of sizes, and tunes the model for one size")
    if any(spec.search.versions > 1 for spec in specs):
        found.append("for --versions, and keeps one kernel for each operator")
    return found


def _too_old(feature: str, jobs: Sequence[Job]) -> UnsuitableHostError:
    return UnsuitableHostError(
        f"the scheduler is too old {feature}. Run "
        f"`trimfleet cancel {' '.join(job.id for job in jobs)}`, and upgrade it."
    )


def require_features_kept(asked: Sequence[TuneSpec], jobs: Sequence[Job]) -> None:
    """Raises if the `jobs` that a submission started lack something that it asked for."""
    kept = _newer_features([job.tuning for job in jobs])
    for feature in _newer_features(asked):
        if feature not in kept:
            raise _too_old(feature, jobs)


def require_tags_kept(asked: bool, jobs: Sequence[Job]) -> None:
    if asked and not any(job.tags for job in jobs):
        raise _too_old("for --tag, and runs the job without tags", jobs)
