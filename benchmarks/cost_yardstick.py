"""The cases on ResNet-18: what a trial, `--help` and memory cost, and the job beside the peer's."""

import json
import statistics
import time

from benchmarks import harness, metaschedule
from benchmarks.cost_meter import metered
from benchmarks.cost_plan import Plan
from benchmarks.cost_timing import Call, paired_turns
from benchmarks.paths import TRIMFLEET
from trimfleet.runtime import load

PEER_TRIALS = 2000


def overheads(plan: Plan) -> harness.Figures:
    """A trial's figure is the job's whole wall time, so it includes start-up and delivery.

    Memory is that of a default job of its own, since watching it takes CPU time.
    """
    job = plan.tune("budget", plan.yardstick, "--stop=budget", f"--trials={plan.overhead_trials}")
    watched = plan.tune("watched", plan.yardstick, watch_memory=True)
    trials = map(json.loads, (job.out / "trials.jsonl").read_text().splitlines())
    timed = sum(each["task"].startswith("conv") and each["outcome"] == "ok" for each in trials)
    figures = {
        "trials": job.trials,
        "conv_trials": timed,
        "cpu_s": job.cpu_s,
        "reported_cpu_s": job.lines[0]["cpu_s"],
        "wall_s": job.wall_s,
        "conv_trial_s": job.wall_s / timed,
        "peak_mib": watched.peak_mib,
        "help_s": statistics.median(metered([TRIMFLEET, "--help"]).wall_s for _ in range(9)),
    }
    job.discard()
    watched.discard()
    return figures


def against_peer(plan: Plan) -> harness.Figures:
    """Whole job with whole job. MetaSchedule's is its recorded search, and its final build."""
    model = plan.yardstick
    folder = metaschedule.folder_of(model.path, plan.peer_folder)
    run = metaschedule.run_in(folder)
    if run is None or plan.peer_trials not in (None, run["budget"]):
        metaschedule.record(model.path, plan.peer_trials or PEER_TRIALS, folder)
        run = metaschedule.run_in(folder)
    assert run is not None
    job = plan.tune("default", model)
    before = time.process_time()
    peer = metaschedule.rebuild(model.path, folder)
    peer_cpu_s = run["cpu_s"] + time.process_time() - before
    session, ours = harness.session_of(model.path), load(job.out)
    (feed,) = model.feeds(session)
    calls: dict[str, Call] = {
        "ours": lambda: ours.run(feed)[0],
        "peer": lambda: peer(feed["x"]),
        "onnxruntime": lambda: session.run(None, feed)[0],
    }
    error = max(harness.relative_error(call(), calls["onnxruntime"]()) for call in calls.values())
    turns = paired_turns({label: [call] for label, call in calls.items()}, [1], plan.timing_s)
    job.discard()
    return {
        **{f"{label}_ms": turns.ms(label) for label in calls},
        "ours_to_peer": turns.ratio("ours", "peer"),
        "trials": job.trials,
        "peer_trials": run["trials"],
        "cpu_s": job.cpu_s,
        "peer_cpu_s": peer_cpu_s,
        "times_cheaper": peer_cpu_s / job.cpu_s,
        "error": error,
        "right": error < 1e-4,
    }
