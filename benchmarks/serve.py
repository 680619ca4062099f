"""Several models on one CPU: the highest rate at which each meets its target, by way of serving."""

import math
import sys
from collections.abc import Mapping
from contextlib import ExitStack

from benchmarks import harness, serve_loadgen, serve_overhead
from benchmarks import serve_ways as ways
from benchmarks.harness import THREADS, Figures
from benchmarks.serve_load import STEP, Ladder, Traffic, climb
from benchmarks.serve_models import SETS, Tenant, shares, tenant
from benchmarks.serve_simulation import Simulation, extrapolated
from trimfleet.server import Engine, Rules

_ROUNDS, _SETTING_RUNS = 6, 2
# A run lasts this many times the longest target, and at least so many seconds.
_TARGETS_A_RUN, _LEAST_S = 18, 1.5
_SIMULATED_CORES = 64
_DEFAULT, _VERSIONS = "fixed blocks: 1 call", "adaptive blocks with versions"
_LEFT_OUT = "adaptive, "
_SIMULATED = {
    "layer by layer, as published": Rules(1, False, lends_cores=False, late_go_last=False),
    "adaptive blocks, as published": ways.AS_PUBLISHED,
    "layer by layer": ways.FIXED_BLOCKS["1 call"],
    "adaptive blocks": ways.ADAPTIVE,
}


def _traffic(tenants: list[Tenant]) -> Traffic:
    targets = [each.target_s for each in tenants]
    seconds = max(_LEAST_S, _TARGETS_A_RUN * max(targets))
    costs_s = [each.figures["one_core_ms"] / 1e3 for each in tenants]
    return Traffic(targets, shares(tenants), seconds, costs_s)


def _rung_at(load: float, tenants: list[Tenant], figure: str) -> int:
    """The rung of the rate that would use this share of the cores, at the latencies alone."""
    pairs = zip(tenants, shares(tenants), strict=True)
    mean_s = sum(each.figures[figure] / 1e3 * share for each, share in pairs)
    return round(math.log(load / mean_s, STEP))


def _ranked(ladders: Mapping[str, Ladder], rung: int) -> list[str]:
    """A peer's settings, by their requests in time at a rate that is too much for them all."""
    for ladder in [*ladders.values()] * _SETTING_RUNS:
        ladder.run(rung)
    in_time = {name: round(each.in_time(rung), 3) for name, each in ladders.items()}
    print(in_time, file=sys.stderr)
    return sorted(in_time, key=lambda name: -in_time[name])


def _engines(case: str) -> dict[str, Rules]:
    fixed = {f"fixed blocks: {name}": rules for name, rules in ways.FIXED_BLOCKS.items()}
    found = fixed | {"adaptive blocks": ways.ADAPTIVE}
    found |= dict.fromkeys((_VERSIONS, "control"), ways.WITH_VERSIONS)
    if case == "mixed":
        found |= {_LEFT_OUT + name: rules for name, rules in ways.LEFT_OUT.items()}
    return found


def _measure_set(case: str) -> Figures:
    tenants = list(map(tenant, SETS[case]))
    traffic, ladders, firsts = _traffic(tenants), dict[str, Ladder](), dict[str, int]()
    with ExitStack() as stack:
        peers = (
            ("ONNX Runtime", ways.onnx_runtime, "onnxruntime_ms", 1),
            ("first come", ways.first_come, "ours_ms", 2),
        )
        too_much = 0.55 if case == "mixed" else 0.8
        for peer, settings, figure, finalists in peers:
            own = {f"{peer}: {k}": Ladder(v, traffic) for k, v in settings(tenants, stack).items()}
            for best in _ranked(own, _rung_at(too_much, tenants, figure))[:finalists]:
                ladders[best], firsts[best] = own[best], _rung_at(too_much - 0.15, tenants, figure)
        engines = {k: stack.enter_context(Engine(rules=v)) for k, v in _engines(case).items()}
        ours = {
            name: Ladder(ways.through(each, tenants), traffic) for name, each in engines.items()
        }
        slow = {name: each for name, each in ours.items() if name.startswith(_LEFT_OUT)}
        firsts |= dict.fromkeys(slow, _rung_at(0.45, tenants, "ours_ms"))
        firsts = climb(ladders | slow, firsts, 1)
        firsts |= {name: _rung_at(0.8, tenants, "ours_ms") for name in ours.keys() - slow}
        ladders |= ours
        for ladder in ladders.values():  # The runs that chose where to begin count for nothing.
            ladder.runs.clear()
        rungs = climb(ladders, firsts, _ROUNDS)
        common = max(rung for name, rung in rungs.items() if name.startswith("first come"))
        again = {name: Ladder(each.way, traffic) for name, each in ladders.items()}
        for ladder in again.values():
            ladder.run(common)
        rows = {
            name: {
                "rate": each.rate_above(rungs[name]),
                "mean_ms": each.mean_ms(rungs[name]),
                "at_rate": STEP ** rungs[name],
                "mean_ms_at_common_rate": again[name].mean_ms(common),
                "common_rate": STEP**common,
                "runs": sum(len(each.runs[rungs[name] + n]) for n in (0, 1)),
                "undisturbed": sum(len(each.undisturbed(rungs[name] + n)) for n in (0, 1)),
            }
            for name, each in ladders.items()
        }
        for name, engine in engines.items():
            done = engine.activity()
            rows[name] |= {"other_versions": done.other_versions}
            rows[name] |= {"deciding_us": 1e6 * done.deciding_s / done.blocks}
    return rows


def _gains(rows: Figures) -> Figures:
    def best(prefix: str) -> float:
        return float(max(row["rate"] for name, row in rows.items() if name.startswith(prefix)))

    ours = best(_DEFAULT)
    return {
        "gain_over_fcfs": ours / best("first come") - 1,
        "gain_over_onnxruntime": ours / best("ONNX Runtime") - 1,
        "control": best("control") / best(_VERSIONS),
    }


def _measure_loadgen(mixed: Figures) -> Figures:
    """From the mixed set's highest rate that passed, downwards until LoadGen agrees."""
    tenants, rows = list(map(tenant, SETS["mixed"])), {}
    with Engine() as engine:
        way = ways.through(engine, tenants)
        for below in range(4):
            rate = mixed[_DEFAULT]["at_rate"] / STEP**below
            rows[f"{rate:.0f} a second"] = row = serve_loadgen.judged(way, _traffic(tenants), rate)
            if row["verdict"] == "VALID":
                break
    return rows


def _measure_simulated(mixed: Figures) -> Figures:
    """Each target shrinks as the model's latency does, so that a request needs several cores."""
    if THREADS < 2:
        sys.exit("the simulation needs times on two cores")
    tenants, rows = list(map(tenant, SETS["mixed"])), {}
    with Engine(2) as engine:
        real = [engine.add(each.name, each.folder).costs.of(0)[0] for each in tenants]
    profiles = [extrapolated(each.seconds[0], each.seconds[1], _SIMULATED_CORES) for each in real]
    trios = zip(tenants, profiles, real, strict=True)
    targets = [each.target_s * many.least_s / two.least_s for each, many, two in trios]
    parts = [1 / target / sum(1 / other for other in targets) for target in targets]
    deciding_s = mixed[_DEFAULT]["deciding_us"] / 1e6
    simulation = Simulation(profiles, targets, parts, _SIMULATED_CORES, deciding_s)
    for name, rules in _SIMULATED.items():
        outcome = simulation.run(rules, rate := simulation.highest_rate(rules))
        rows[f"{name} (extrapolated)"] = {
            "rate": rate,
            "of_capacity": rate / simulation.capacity,
            "mean_ms": outcome.mean_ms,
            "blocks_a_request": outcome.blocks_a_request,
        }
    return rows


def measure(case: str) -> Figures:
    """Rows of figures, by their names."""
    if case == "models":
        return {name: tenant(name).figures for name in SETS["mixed"]}
    if case in SETS:
        return _measure_set(case)
    if case == "overhead":
        return serve_overhead.measure()
    mixed = harness.saved_case("serve", "mixed", measure)
    return _measure_loadgen(mixed) if case == "loadgen" else _measure_simulated(mixed)


if __name__ == "__main__":
    cases = ("models", *SETS, "loadgen", "simulated", "overhead")
    results = harness.run_cases("serve", cases, measure)
    tables = [{f"{case}: {k}": row for k, row in rows.items()} for case, rows in results.items()]
    harness.report(*tables, {case: _gains(results[case]) for case in SETS if case in results})
