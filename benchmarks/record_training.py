"""`python -m benchmarks.record_training TASKS` records the trials that the shipped network learns.

It measures so many more generated workloads, for every microkernel that this CPU runs, and adds
them to `recorded/training-*`. The network in `filter/` chooses half of the candidates, so that the
next one learns where this one errs. So record, train and record again.
"""

import contextlib
import functools
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from benchmarks import generated, subspaces
from benchmarks.paths import ROOT
from benchmarks.record import Recorder, recording
from benchmarks.subspaces import Recorded, Recordings
from trimfleet.compiler.target import Target
from trimfleet.core.cost import Cost
from trimfleet.core.space import Candidate, Task
from trimfleet.core.subject import Subject, subject_of
from trimfleet.core.trial import Attempt, Conditions, Trial
from trimfleet.filter.candidate_filter import CandidateFilter
from trimfleet.filter.network import Network
from trimfleet.scheduler.tuners.standings import Standings

_V4, _V3 = "x86-64-v4", "x86-64-v3"
# Candidates that differ only in these share their machine code, and so cost little.
_CHEAP_KNOBS = ("block", "panels_outer", "shares")
_SAVED_EVERY = 20


@dataclass(frozen=True)
class _Source:
    """Workloads of a family, for a CPU with an instruction set and extensions."""

    share: int
    family: str
    isa: str
    extensions: tuple[str, ...] = ()


_SOURCES = (
    _Source(28, "float32", _V4),
    _Source(18, "float32", _V3),
    _Source(14, "int8", _V4, ("avx512_vnni",)),
    _Source(4, "int8", _V4),
    _Source(5, "int8", _V3, ("avx_vnni",)),
    _Source(7, "int8", _V3),
    _Source(9, "bfloat16", _V4, ("avx512_bf16",)),
    _Source(10, "live", _V4, ("avx512_vnni",)),
    _Source(5, "live", _V3),
)


def _compact(trial: Trial) -> Trial:
    measurements = tuple(
        replace(m, latency_us=float(f"{m.latency_us:.4g}"), ratio=m.ratio and round(m.ratio, 4))
        for m in trial.measurements
    )
    return replace(trial, agent="recorded", cost=Cost(), measurements=measurements)


class _Study:
    """One task's trials. All are timed in turns with the first."""

    def __init__(self, recorder: Recorder, task: Task, network: Network) -> None:
        self._recorder, self._task, self._chance = recorder, task, random.Random(task.workload)
        device = recorder.device
        self._how = Conditions(device.threads, int(2 ** self._chance.uniform(22, 26)))
        subject = subject_of(task, device, device.threads).inside(self._how.footprint_bytes)
        chooser = CandidateFilter({task.workload: subject}, 0)
        chooser.ranker = network if network.ranks else None
        self._belief = chooser.belief_in(task)
        self._declines = functools.partial(_declines, network, subject)
        self._trials: list[Trial] = []

    def _measure(self, candidates: list[Candidate]) -> None:
        tried = {trial.candidate.key for trial in self._trials}
        rival = self._trials[0].candidate if self._trials else None
        fresh = {c.key: c for c in candidates if c.key not in tried}
        attempts = [
            Attempt(k, c, self._task.definition, self._how, rival=rival) for k, c in fresh.items()
        ]
        self._trials += map(_compact, self._recorder.trials(attempts) if attempts else ())

    def _redrawn(self, candidate: Candidate, count: int, *, cheap: bool) -> Candidate:
        """With new values for so many knobs. It is one that the sketch takes, if that is found."""
        sketch = self._task.space.sketch_of(candidate)
        assert sketch is not None
        knobs = [k for k in sketch.knobs if (k.name in _CHEAP_KNOBS) == cheap and k.values[1:]]
        for _ in range(10):
            drawn = self._chance.sample(knobs, min(count, len(knobs)))
            changes = {knob.name: self._chance.choice(knob.values) for knob in drawn}
            other = replace(candidate, knobs=candidate.knobs | changes)
            if other != candidate and not self._declines(other):
                return other
        return candidate

    def _with_variants(self, candidates: list[Candidate]) -> list[Candidate]:
        variants = [self._redrawn(c, n, cheap=True) for c in candidates for n in (1, 2)]
        return [*candidates, *variants]

    def run(self) -> Recorded:
        starts, belief, chance = self._task.space.starts, self._belief, self._chance
        self._measure([first := belief.likeliest if belief else starts[0]])
        if not self._trials[0].measurements:
            return Recorded(self._task, self._trials)
        own = [first, *{start.sketch: start for start in reversed(starts)}.values()]
        blind = [self._redrawn(chance.choice(starts), n, cheap=False) for n in (1, 2, 4)]
        self._measure(self._with_variants([*own, *blind]))
        standings = Standings.of(self._trials)
        best = standings.best or first
        near = [self._redrawn(best, 1, cheap=False) for _ in range(1 if belief else 3)]
        chances = belief.chances(standings.history, best, standings.tried, 5) if belief else ()
        self._measure([*self._with_variants([best, *near]), *(c.candidate for c in chances)])
        return Recorded(self._task, self._trials)


def _declines(network: Network, subject: Subject, candidate: Candidate) -> bool:
    return bool(network.encoder.encode(subject, [candidate]).declined[0])


def _earlier(recorder: Recorder) -> Recordings:
    name = f"training-{recorder.device.cpu.isa}"
    if not subspaces.path_of(name).exists():
        return Recordings(recorder.device, [])
    if (found := subspaces.read(name)).device.cpu != recorder.device.cpu:
        sys.exit(f"{name} is another CPU's. Rename it, and keep `training-` in front.")
    return found


def _tasks(source: _Source, recorder: Recorder, seed: int) -> Iterator[Task]:
    device = recorder.device
    target = Target.of(device.cpu, device.threads, None, source.extensions)
    return generated.workloads(source.family, target, seed)


def record(count: int) -> None:
    network = Network.from_bytes((ROOT / "filter/pretrained.safetensors").read_bytes())
    with contextlib.ExitStack() as stack:
        recorders = {isa: stack.enter_context(recording(isa)) for isa in (_V4, _V3)}
        made = {isa: _earlier(recorder) for isa, recorder in recorders.items()}
        seed = sum(len(each.tasks) for each in made.values())
        tasks = {s: _tasks(s, recorders[s.isa], 100 * seed + n) for n, s in enumerate(_SOURCES)}
        sources = random.Random(seed).choices(_SOURCES, [s.share for s in _SOURCES], k=count)
        for number, source in enumerate(sources, 1):
            study = _Study(recorders[source.isa], next(tasks[source]), network)
            made[source.isa].tasks.append(study.run())
            if number % _SAVED_EVERY == 0 or number == count:
                for isa, recordings in made.items():
                    subspaces.write(f"training-{isa}", recordings)
                print(f"{number} of {count} tasks", file=sys.stderr)


if __name__ == "__main__":
    if len(sys.argv) != 2 or not sys.argv[1].isdigit():
        sys.exit(__doc__)
    record(int(sys.argv[1]))
