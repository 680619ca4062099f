"""What survey and ranking save the classic tuners, in replay; and live, how budgets are kept."""

import bisect
import functools
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import threadpoolctl

from benchmarks import harness, subspaces, survey_live
from benchmarks.paths import ROOT
from benchmarks.record import HELD_OUT
from benchmarks.replayed_jobs import ReplayedJob, Site, replay
from benchmarks.replayed_search import Table
from trimfleet.core.budget import Budget
from trimfleet.core.model import Roofline
from trimfleet.core.tune_spec import Search, StopRule, Strategy
from trimfleet.filter.network import Network

SEEDS = range(5)
RACERS, TUNERS = (
    ("random", "grid", "genetic", "annealing"),
    ("random", "genetic", "annealing"),
)
RACE_TARGET, MODELS_TARGET, WITHIN = 0.41, 0.25, 1.02
SETTINGS, LONG_RUN = (1, 2, 3, 4, 6, 8, 12, 16, 20, 24, 28, 32, 40, 48, 64, 80, 96, 128), 150
# The recording has no roofline. These are its own best rates, Winograd's aside.
ROOFLINE = Roofline(gflops=490, weight_gb_per_s=120, cache_gb_per_s=165)
MEASURING_S = 0.25


@dataclass(frozen=True)
class Way:
    """With `each`, every task gets that many trials."""

    search: Search
    filtered: bool = False
    ranked: bool = False
    each: int = 0


@dataclass(frozen=True)
class Outcome:
    """Means over the seeds. `latency` is over the best that was recorded."""

    cpu_s: float
    latency: float
    costs: list[float]
    measuring: float


@functools.cache
def _networks() -> dict[str, list[Table]]:
    """In the order in which each network runs them."""
    tables, networks = map(Table, subspaces.read("subspaces").tasks), {}
    for name, count in HELD_OUT.items():
        own = [next(tables) for _ in range(count)]
        networks[name] = sorted(
            own, key=lambda t: int("".join(filter(str.isdigit, t.task.name.split("_")[0])))
        )
    return networks


def _halves() -> dict[str, list[Table]]:
    """Four models that share no workload."""
    return {
        f"{name} {part}": tables
        for name, whole in _networks().items()
        for part, tables in enumerate((whole[: len(whole) // 2], whole[len(whole) // 2 :]))
    }


@functools.cache
def _site(agents: int, *, filtered: bool) -> Site:
    threadpoolctl.threadpool_limits(1)
    network = Network.from_bytes((ROOT / "filter/pretrained.safetensors").read_bytes())
    device = subspaces.read("subspaces").device
    return Site(device, agents, ROOFLINE, network if filtered else None, MEASURING_S)


def _over_best(job: ReplayedJob) -> float:
    return job.latency_us / sum(table.task.weight * table.best_us for table in job.tables)


def _figures(jobs: Sequence[ReplayedJob], latency: float) -> tuple[float, float, float]:
    return sum(job.cpu_s for job in jobs), latency, max(j.measuring_s / j.cpu_s for j in jobs)


def _models(way: Way, seed: int) -> tuple[float, float, float]:
    jobs = [ReplayedJob(name, tables, way.search) for name, tables in _halves().items()]
    site = _site(1, filtered=way.filtered)
    for job in jobs if way.each else ():
        replay([job], site, Budget(trials=way.each * len(job.tables)), seed)
    if not way.each:
        replay(jobs, site, Budget(), seed, ranked=way.ranked)
    return _figures(jobs, statistics.geometric_mean(map(_over_best, jobs)))


def _race(model: str, ranked: bool, seed: int) -> tuple[float, float, float]:
    jobs = [ReplayedJob(name, _networks()[model], Search(name), model) for name in RACERS]
    replay(jobs, _site(len(RACERS), filtered=True), Budget(), seed, ranked=ranked)
    return _figures(jobs, min(map(_over_best, jobs)))


@functools.cache
def _pool() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(harness.THREADS)


@functools.cache
def _outcome(run: Callable[..., tuple[float, float, float]], *args: object) -> Outcome:
    costs, latencies, shares = zip(*_pool().map(functools.partial(run, *args), SEEDS), strict=True)
    return Outcome(statistics.mean(costs), statistics.mean(latencies), list(costs), max(shares))


def _saving(ours: Outcome, theirs: Outcome) -> harness.Figures:
    each = [1 - a / b for a, b in zip(ours.costs, theirs.costs, strict=True)]
    return {
        "cpu_s": ours.cpu_s,
        "baseline_cpu_s": theirs.cpu_s,
        "saving": 1 - ours.cpu_s / theirs.cpu_s,
        "saving_sd": statistics.stdev(each),
        "latency_ratio": ours.latency / theirs.latency,
    }


def race(model: str) -> harness.Figures:
    ours, theirs = _outcome(_race, model, True), _outcome(_race, model, False)
    return _saving(ours, theirs) | {"target": RACE_TARGET}


def _least(way: Callable[[int], Way], latency: float) -> tuple[int, Outcome]:
    """The lowest setting that reaches the latency; else the highest."""
    at = bisect.bisect_left(
        SETTINGS, True, key=lambda n: _outcome(_models, way(n)).latency <= latency
    )
    setting = SETTINGS[min(at, len(SETTINGS) - 1)]
    return setting, _outcome(_models, way(setting))


def models(tuner: str) -> harness.Figures:
    """A baseline's best setting is its cheapest that ends within 2% of a long run."""

    def early(patience: int, *, filtered: bool = False) -> Way:
        return Way(Search(tuner, strategy=Strategy.SEQUENTIAL, patience=patience), filtered)

    def fixed(each: int) -> Way:
        return Way(Search(tuner, strategy=Strategy.SEQUENTIAL, stop=StopRule.BUDGET), each=each)

    long = _outcome(_models, fixed(LONG_RUN)).latency
    (patience, baseline), (each, evenly) = (_least(way, WITHIN * long) for way in (early, fixed))
    ours = _outcome(_models, Way(Search(tuner), filtered=True, ranked=True))
    steps = {
        "filter": _least(functools.partial(early, filtered=True), WITHIN * long)[1],
        "survey": _outcome(_models, Way(Search(tuner), filtered=True)),
        "ranking": ours,
    }
    figures, before = _saving(ours, baseline) | {"target": MODELS_TARGET}, baseline
    for name, after in steps.items():
        figures[f"{name}_share"] = (before.cpu_s - after.cpu_s) / baseline.cpu_s
        figures[f"{name}_over_long"], before = after.latency / long, after
    published = _outcome(_models, Way(Search(tuner, stop=StopRule.PUBLISHED), filtered=True))
    return figures | {
        "patience": patience,
        "baseline_over_long": baseline.latency / long,
        "saving_at_equal_latency": 1 - ours.cpu_s / _least(early, ours.latency)[1].cpu_s,
        "fixed_trials": each,
        "saving_over_fixed": 1 - ours.cpu_s / evenly.cpu_s,
        "published_cpu_s": published.cpu_s,
        "published_over_long": published.latency / long,
        "measuring_share": ours.measuring,
    }


def measure(case: str) -> harness.Figures:
    if case == "live-budgets":
        return survey_live.budgets()
    kind, _, which = case.partition("-")
    return {"race": race, "models": models}[kind](which)


if __name__ == "__main__":
    replays = [*(f"race-{name}" for name in HELD_OUT), *(f"models-{name}" for name in TUNERS)]
    harness.report(harness.run_cases("survey", [*replays, "live-budgets"], measure))
