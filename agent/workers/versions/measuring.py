"""The step `TimeVersions`: screens the offered kernels, then confirms the best on fresh turns."""

import os
from pathlib import Path

from msgspec.structs import replace

from trimfleet.agent.workers.linking import link_selections
from trimfleet.agent.workers.steps import Built, TimedVersions, TimeVersions
from trimfleet.agent.workers.versions import choice
from trimfleet.agent.workers.versions.checks import wrong_versions
from trimfleet.agent.workers.versions.turns import PRESSURES, VersionTimer
from trimfleet.compiler.build import symbol_of
from trimfleet.compiler.kernel_versions import can_stand_in
from trimfleet.compiler.lowered import Lowered
from trimfleet.compiler.target import Target
from trimfleet.core.manifest import WHOLE, Version, Versions
from trimfleet.runtime.native import NativeModel
from trimfleet.runtime.tensors import Array

_SCREEN_ROUNDS, _SCREEN_S = 5, 4.0
_CONFIRM_ROUNDS, _CONFIRM_S = 9, 5.0


def _kernels(step: TimeVersions, target: Target) -> dict[str, list[Built]]:
    """By symbol, each of the whole plan's own kernels, and then those that can stand in for it."""
    lowered, found = Lowered.read(Path(step.model.lowered)), {}
    called = {call.digest for call in lowered.whole.calls} if lowered.whole and lowered.plan else ()
    for own in step.model.selections[0]:
        if (digest := own.candidate.workload) in called:
            workload = lowered.workloads[digest]
            offered = (each for each in step.model.versions if each.candidate.workload == digest)
            found[symbol_of(workload)] = [
                own,
                *(e for e in offered if can_stand_in(workload, e.candidate, own.candidate, target)),
            ]
    return found


def _profile(turns: Array, entrants: list[Built], most: int, cores: tuple[int, ...]) -> Versions:
    kept = choice.winners(turns, most, choice.CONFIRM_ERRORS)
    versions = (
        Version(entrants[n].candidate.key, tuple(map(tuple, choice.seconds_of(turns, n).tolist())))
        for n in kept
    )
    return Versions(cores, PRESSURES, tuple(versions), choice.noise_of(turns, kept))


def time_versions(step: TimeVersions, target: Target) -> TimedVersions:
    kernels = _kernels(step, target)
    if not (others := tuple(built for each in kernels.values() for built in each[1:])):
        return TimedVersions()
    (linked,) = link_selections(replace(step.model, versions=others), target)
    model, check = linked.load_entries()[WHOLE], linked.checks[WHOLE]
    assert isinstance(model, NativeModel)
    cores = sorted(os.sched_getaffinity(0))[: step.cores]
    timer = VersionTimer(model, check, step.threads, cores, step.cpu.l3_bytes)

    everyone = {symbol: range(len(each)) for symbol, each in kernels.items()}
    screened = timer.turns(everyone, _SCREEN_ROUNDS, _SCREEN_S)
    best = {s: choice.winners(t, step.most, choice.SCREEN_ERRORS) for s, t in screened.items()}
    wrong = wrong_versions(model, check, step.threads, best)
    finalists = {s: [n for n in each if (s, n) not in wrong] for s, each in best.items()}
    confirm_s = _CONFIRM_S if any(len(each) > 1 for each in finalists.values()) else 0.0
    profiles = {
        symbol: _profile(
            confirmed, [kernels[symbol][n] for n in finalists[symbol]], step.most, timer.counts
        )
        for symbol, confirmed in timer.turns(finalists, _CONFIRM_ROUNDS, confirm_s).items()
    }
    built = {(s, each.candidate.key): each for s in kernels for each in kernels[s]}
    kept = {s: [built[s, each.candidate] for each in p.kept[1:]] for s, p in profiles.items()}
    timed = sum(len(kernels[symbol]) - 1 for symbol in screened)
    return TimedVersions(profiles, kept, timed, len(wrong))
