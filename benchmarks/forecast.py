"""How well forecasts hold on live jobs, and what revocable machines save in a simulation."""

import contextlib
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks import harness, revocations
from benchmarks.daemons import Daemon
from benchmarks.paths import RESULTS_DIR, model_path
from trimfleet.client import Budget, Client, Entry, JobState, Search, StopRule

# The store's history, each with its trials; then the models that are forecast.
PAST = {
    "smallcnn": 60,
    "resnet18": 120,
    "encoder": 100,
    "mobilenet_v1": 100,
    "minilm": 60,
    "alexnet": 50,
}
UNSEEN = (
    "oddcnn",
    "mobilenet_v2",
    "resnet50",
    "minilm-b8",
    "densenet121",
    "resnet18-b8",
    "resnet18-r160",
    "vgg16",
)
TRIALS = 120


def _tuned(client: Client, name: str, trials: int) -> harness.Figures:
    """The forecast is `plan`'s, from before the job was submitted."""
    entries = [Entry(model_path(name))]
    budget, search = Budget(trials=trials), Search(stop=StopRule.BUDGET)
    (plan,) = client.plan(entries, budget=budget, search=search) if name in UNSEEN else (None,)
    began = time.monotonic()
    job = client.wait(client.submit_group(entries, budget=budget, search=search)[0].id)
    took_s = time.monotonic() - began
    assert job.state is JobState.DONE, job
    if plan is None:
        return {}
    forecast = plan.mixes[0].time_s
    return {
        "trials": job.progress.trials,
        "forecast_s": forecast.likely,
        "low_s": forecast.low,
        "high_s": forecast.high,
        "took_s": took_s,
        "error": forecast.likely / took_s - 1,
    }


def live() -> dict[str, harness.Figures]:
    for name in (*PAST, *UNSEEN):
        model_path(name)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        agent = Daemon(folder, "agent", "agent").start()
        scheduler = Daemon(folder, "scheduler", "scheduler", f"--agent={agent.address}").start()
        for daemon in (agent, scheduler):
            stack.callback(daemon.stop)
        client = stack.enter_context(scheduler.ready_client(agents=1))
        for name, trials in PAST.items():
            _tuned(client, name, trials)
        jobs = {name: _tuned(client, name, TRIALS) for name in UNSEEN}
        RESULTS_DIR.mkdir(parents=True, exist_ok=True)
        timings = (str(body) for (body,) in scheduler.rows("select body from timings"))
        (RESULTS_DIR / "timings.jsonl").write_text("\n".join(timings))
    overall = {
        "mape": statistics.fmean(abs(job["error"]) for job in jobs.values()),
        "in_range": statistics.fmean(
            j["low_s"] <= j["took_s"] <= j["high_s"] for j in jobs.values()
        ),
    }
    return jobs | {"live": overall}


if __name__ == "__main__":
    cases = {"live": live, "simulated": revocations.simulated}
    results = harness.run_cases("forecast", cases, lambda case: cases[case]())
    harness.report({row: figures for case in results.values() for row, figures in case.items()})
