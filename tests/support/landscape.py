"""A made-up family of tasks with known costs, for tuners and the filter to work on."""

import itertools
import math

from trimfleet.core.device import Cpu, Device
from trimfleet.core.space import PLAIN, Candidate, Knob, Sketch, Space, Task
from trimfleet.core.subject import subject_of
from trimfleet.core.trial import Conditions, Limits, Measurement, Outcome, Purpose, Trial
from trimfleet.scheduler.data.records import Record

DEVICE = Device("cpu0", Cpu("made up", "x86-64", 1, 1, 1), (0,), 1, "none")
ROWS, VECTORS = (1, 2, 3, 4, 6, 8, 12, 16), (1, 2, 3, 4, 6)


def task(name="t", width=4, rows=ROWS, version=1):
    knobs = (Knob("rows", rows), Knob("vectors", VECTORS), Knob("unroll", (1, 2, 4, 8)))
    starts = tuple(
        Candidate(name, "tiled", version, {"rows": n, "vectors": 1, "unroll": 1}) for n in rows[:2]
    )
    space = Space((Sketch("tiled", version, knobs),), starts, Candidate(name, PLAIN, 1))
    return Task(name, name, b"", "conv", 1, 1000, 1000, space, {"width": width})


def subject(of, device=DEVICE):
    return subject_of(of, device, 1)


def everything(of):
    for sketch in of.space.sketches:
        for values in itertools.product(*(knob.values for knob in sketch.knobs)):
            knobs = {knob.name: v for knob, v in zip(sketch.knobs, values, strict=True)}
            yield Candidate(of.workload, sketch.name, sketch.version, knobs)


def cost(of, candidate):
    """Least at the task's width in rows, 2 vectors and 4 copies. Large tiles fail."""
    best = {"rows": of.arguments["width"], "vectors": 2, "unroll": 4}
    if candidate.knobs["rows"] * candidate.knobs["vectors"] > 24:
        return None
    return 100 * math.exp(sum(0.3 * abs(math.log(candidate.knobs[k] / best[k])) for k in best))


def trial(of, candidate, rival=None, cost=cost, agent="a"):
    latency, how = cost(of, candidate), (Conditions(1), Limits(), agent)
    if latency is None:
        return Trial(candidate, Outcome.INVALID, *how, rival=rival)
    measured = Measurement(Purpose.CONFIRM, latency, 1, rival and latency / cost(of, rival))
    return Trial(candidate, Outcome.OK, *how, "", (measured,), rival)


def records(of, at=0.0, agent="a"):
    first, *others = everything(of)
    trials = [trial(of, first, agent=agent), *(trial(of, c, first, agent=agent) for c in others)]
    return [Record(f"{of.name}{n}", at, subject(of), each) for n, each in enumerate(trials)]


def play(search, trials, cost=cost):
    """Returns the candidates in the order in which they were tried."""
    tried = []
    while len(tried) < trials and (batch := search.propose(4 if search.standings.best else 1)):
        rival = search.standings.best
        for candidate in batch:
            search.record(trial(search.task, candidate, rival, cost), own=True)
        tried += batch
    return tried
