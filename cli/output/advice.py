"""What a throttling or a colocating job found, for people."""

from collections.abc import Sequence

from rich.console import RenderableType

from trimfleet.cli.output.listing import aligned, print_table
from trimfleet.cli.output.progress import console
from trimfleet.cli.output.summary import cost_in_words
from trimfleet.core.job import Job
from trimfleet.core.load import THREADS
from trimfleet.core.serving import (
    Colocated,
    ColocateSpec,
    Placed,
    Point,
    Run,
    Throttled,
    ThrottleSpec,
)
from trimfleet.core.text.units import format_joules, format_money, format_rate
from trimfleet.core.wording.advice import (
    control_in_words,
    setting_in_words,
    shares_in_words,
    sizes_in_words,
)

_Shown = tuple[list[tuple[str, str]], str, Sequence[Sequence[str]]]
"""Labelled lines, then a table's head and rows."""


def _throttled(spec: ThrottleSpec, found: Throttled, best: Point, default: Point) -> _Shown:
    def words(point: Point) -> str:
        return setting_in_words(point.setting, found.controls)

    slo = f"the SLO of {spec.model.slo_ms:g} ms"
    how = (
        f"confirmed over {best.calls:,} calls"
        if best.confirmed
        else "NOT CONFIRMED by a longer run"
    )
    if best.calls < spec.sampling.least_calls:
        how += ", too few for that percentile: raise --sample-time"
    within = f", within {slo}" if found.meets_slo else ""
    saving = found.saving or 0.0
    versus = (
        f"{abs(saving):.0%} {'less' if saving >= 0 else 'more'} than the default's "
        f"{default.energy_mj:.3g} mJ"
    )
    lines = [
        (
            "setting",
            words(best) if found.meets_slo else f"NONE meets {slo}. The closest: {words(best)}",
        ),
        (
            "latency",
            f"{best.tail_ms:.3g} ms at percentile {spec.sampling.percentile:g}{within}; {how}",
        ),
        ("energy", f"{best.energy_mj:.3g} mJ an inference, {found.energy_source}"),
        (
            "saving",
            "none: this is the default" if best == default else f"{versus} ({words(default)})",
        ),
        ("throughput", f"{format_rate(best.per_second)} inferences a second, on {found.agent}"),
        ("to apply", f"load({found.folder!r}, threads={best.setting[THREADS]})"),
        ("call it at", sizes_in_words(found.sizes)),
        *(("as root", command) for command in found.apply),
        *(("to undo", command) for command in found.undo),
        *(
            ("left out", f"{control_in_words(name)}: {why}")
            for name, why in sorted(found.left_out.items())
        ),
    ]
    rows = [
        (words(p), f"{p.tail_ms:.3g} ms", f"{p.energy_mj:.3g} mJ", format_rate(p.per_second))
        for p in found.front
    ]
    return lines, "PARETO-FRONT TAIL ENERGY PER-SECOND", rows


def _tails(run: Run) -> str:
    return ", ".join(f"{each.tail_ms:.3g}" for each in run.served) + " ms"


def _figures(run: Run, currency: str) -> list[str]:
    return [
        " + ".join(
            f"{each.per_second:.3g}" if each.per_second < 999 else f"{each.per_second:.0f}"
            for each in run.served
        ),
        _tails(run),
        f"{format_joules(1e3 * run.energy_mj)} {run.energy_source}" if run.energy_mj else "",
        "" if run.money is None else format_money(run.money, currency),
    ]


def _placed(placed: Placed) -> str:
    arrangement, run, devices = placed.arrangement, placed.confirmation, placed.devices
    said = f"{devices} × {arrangement.device_class}: {shares_in_words(arrangement.shares)}; "
    said += f"room for {devices * arrangement.scale:.2f} times the given rates"
    said += f" (measured: {devices * placed.measured_scale:.2f})" if placed.measured_scale else ""
    return said + (
        f"; confirmed over {sum(s.calls for s in run.served):,} calls, with tails of {_tails(run)}"
        if run and run.meets_slo
        else "; NOT CONFIRMED"
    )


def _part(placed: Placed) -> list[tuple[str, str]]:
    lines = [("placement", _placed(placed))]
    if not placed.command:
        return lines
    if placed.arrangement.engine:
        return [*lines, ("to serve", placed.command)]
    caution = (
        "the figures above were measured with first-come queues, not with `trimfleet serve`. To "
        "try the server anyway:"
    )
    return [*lines, ("note", caution), ("NOT MEASURED", placed.command)]


def _colocated(spec: ColocateSpec, found: Colocated, currency: str) -> _Shown:
    lines = [line for each in found.placement for line in _part(each)] or [("placement", "NONE")]
    if found.cost:
        devices = "devices" if found.cost > 1 else "device"
        said, apart = f"{found.cost:g} {devices}", f"{found.apart_cost or 0:g}"
        if found.priced:
            said = f"{format_money(found.cost, currency)} an hour"
            apart = format_money(found.apart_cost or 0, currency)
        if found.apart_cost:
            saved = 1 - found.cost / found.apart_cost
            said += f", against {apart} with no device shared: {saved:.0%} saved"
        lines.append(("serving", said))
    for model in spec.models:
        if sizes := model.variants[0].sizes:
            lines.append(("sizes", f"{model.name}: {sizes_in_words(sizes)}"))
    rows = [
        (
            shares_in_words(each.shares),
            each.device_class,
            f"{each.run.scale:.2f}" if each.scale else "none",
            *_figures(each.run, currency),
        )
        for each in found.arrangements
    ]
    head = "ON-ONE-DEVICE CLASS TIMES-THE-RATES PER-SECOND TAIL ENERGY/MILLION MONEY/MILLION"
    return lines + [("note", note) for note in found.notes], head, rows


def show(job: Job, *, stderr: bool = False) -> None:
    found = job.throttled
    if job.throttle and found and found.best and found.default:
        lines, head, rows = _throttled(job.throttle, found, found.best, found.default)
    elif job.colocate and job.colocated:
        lines, head, rows = _colocated(job.colocate, job.colocated, job.currency)
    else:
        return
    text: RenderableType = aligned([*lines, ("cost", cost_in_words(job)), ("job", job.id)])
    console(stderr=stderr).print(text, "", soft_wrap=True, sep="\n")
    print_table(head, rows, stderr=stderr)
