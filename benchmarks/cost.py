"""What tuning costs: beside MetaSchedule's recorded runs, and for a trial, --help and memory."""

import json
import statistics

from benchmarks import harness, metaschedule
from benchmarks.cost_meter import metered
from benchmarks.paths import TRIMFLEET
from trimfleet.runtime import load

PEER_TRIALS = {"smallcnn": 384, "resnet18": 2000, "mobilenet_v1": 2000}


def against_peer(name: str) -> harness.Figures:
    """The peer's final latency becomes --goal; both models are then timed in turns."""
    run = metaschedule.folder_of(name) / "run.json"
    if not run.exists():
        metaschedule.record(name, PEER_TRIALS[name])
    peer_run, peer = json.loads(run.read_text()), metaschedule.rebuild(name)
    feed, theirs = harness.onnx_runtime(name)
    (goal_ms,) = harness.in_turns([lambda: peer(feed["x"])], rounds=5)
    folder, job, cost = harness.tune(name, "--goal", f"{goal_ms:.4f}ms")
    model = load(folder)
    ours_ms, peer_ms, onnxruntime_ms = harness.in_turns(
        [lambda: model.run(feed), lambda: peer(feed["x"]), theirs]
    )
    return {
        "latency_ms": ours_ms,
        "metaschedule_ms": peer_ms,
        "onnxruntime_ms": onnxruntime_ms,
        "matched": ours_ms <= peer_ms,
        "trials": job["trials"],
        "metaschedule_trials": peer_run["trials"],
        "cpu_s": cost.cpu_s,
        "reported_cpu_s": job["cpu_s"],
        "metaschedule_cpu_s": peer_run["cpu_s"],
        "metaschedule_recorded_on": peer_run["cpu"],
        "times_cheaper": peer_run["cpu_s"] / cost.cpu_s,
    }


def overheads() -> harness.Figures:
    """A whole ResNet-18 job. Its wall time over its trials includes start-up and delivery."""
    folder, job, cost = harness.tune("resnet18", watch_memory=True)
    trials = map(json.loads, (folder / "trials.jsonl").read_text().splitlines())
    convolutions = [t for t in trials if t["task"].startswith("conv") and t["outcome"] == "ok"]
    helps = [metered([TRIMFLEET, "--help"]).wall_s for _ in range(9)]
    return {
        "trials": job["trials"],
        "cpu_s": cost.cpu_s,
        "reported_cpu_s": job["cpu_s"],
        "wall_s": cost.wall_s,
        "conv_trial_s": cost.wall_s / len(convolutions),
        "peak_mib": cost.peak_mib,
        "help_s": statistics.median(helps),
    }


def measure(case: str) -> harness.Figures:
    return against_peer(case) if case in PEER_TRIALS else overheads()


if __name__ == "__main__":
    harness.report(harness.run_cases("cost", [*PEER_TRIALS, "overheads"], measure))
