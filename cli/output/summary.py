"""What a job delivered, for people and for scripts."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import asdict
from rich.text import Text

from trimfleet.cli.output.deploying import deploying_rows, inputs_in_words
from trimfleet.cli.output.json_lines import print_json
from trimfleet.cli.output.listing import aligned
from trimfleet.cli.output.progress import console
from trimfleet.client.delivery.destination import DELIVERED, delivered_as
from trimfleet.core.comparison import Verdict, compare
from trimfleet.core.cost import Component, EnergySource
from trimfleet.core.job import Filtering, Job, StopReason
from trimfleet.core.manifest import DROP_IN, REPORT
from trimfleet.core.model import Evaluation, SizeTiming
from trimfleet.core.ranges import Range, format_sizes
from trimfleet.core.space import SketchFailure
from trimfleet.core.text.units import counted, format_money, format_share
from trimfleet.core.text.user_text import listed
from trimfleet.core.wording.layers import accuracy_in_words, layers_in_words, main_precision
from trimfleet.core.wording.ranges import MEAN, ranges_in_words

_REASONS = {
    StopReason.TIME: "the time budget was reached",
    StopReason.TRIALS: "the trial budget was reached",
    StopReason.GOAL: "the latency goal was met",
    StopReason.CONVERGED: "converged: more trials were unlikely to make it faster",
    StopReason.NOTHING_TO_TUNE: "nothing to tune: no kernel of ours could make it faster",
    StopReason.INTERRUPTED: "interrupted",
    StopReason.ENERGY: "the energy budget was reached",
    StopReason.MONEY: "the money budget was reached",
    StopReason.BREAK_EVEN: "more tuning would cost more than it saves",
    StopReason.PUBLISHED_RULE: "the rate of gain fell by a quarter, the rule of --stop published",
    StopReason.PLATEAU: "it had plateaued, so it left the devices to other jobs",
    StopReason.OUTRACED: "another tuner was ahead in the race",
    StopReason.UNFINISHED: "not yet: this is the best so far",
}
_MAX_NAMES, _MAX_SIZES = 8, 4


def _listed(names: Sequence[str]) -> str:
    return listed(names, _MAX_NAMES)


def _explained(names: Sequence[str], why: str) -> str:
    return f"{_listed(names)} ({why})" if names else ""


def _failures(failures: Sequence[SketchFailure]) -> list[str]:
    said = [str(failure) for failure in failures[:_MAX_NAMES]]
    if len(failures) > _MAX_NAMES:
        said.append(f"and {len(failures) - _MAX_NAMES} more, which --json lists")
    return said


def _versus(found: Evaluation) -> str:
    if (comparison := compare(found)) is None:
        why = "see the note" if found.reference_note else "it cannot run this model here"
        return f"not measured: {why}"
    takes = f"{found.reference_ms:.3g} ms; the tuned model takes"
    if comparison.verdict is Verdict.TOO_NOISY:
        between = f"{1 / comparison.high:.2f} to {1 / comparison.low:.2f}"
        return f"{takes} {between} times that (too noisy to tell: measure on a quieter host)"
    return f"{takes} {1 / comparison.speedup:.2f} times that ({comparison.verdict})"


def _check(found: Evaluation) -> str:
    """Says why the difference is accepted: a narrow type's may be large, and still be right."""
    narrow = sorted({layer.precision for layer in found.layers if layer.precision.narrows})
    allowed = f"the rounding noise of {' and '.join(narrow)}" if narrow else "tolerance"
    return f"{found.verdict} within {allowed}; largest absolute difference {found.max_error:.1e}"


def _placed(found: Evaluation) -> list[tuple[str, str]]:
    """What runs where in model.onnx, the largest parts first."""
    parts = sorted(found.parts, key=lambda part: -part.share)
    rows = [(DROP_IN, found.placing)]
    for part in parts[:_MAX_NAMES]:
        said = f"{part.share:.1%} {part.name}, {counted(part.nodes, 'node')}: {part.why}"
        rows.append(("  tuned" if part.tuned else "  stays ONNX", said))
    if len(parts) > _MAX_NAMES:
        rows.append(("", f"and {len(parts) - _MAX_NAMES} more, which the report and --json list"))
    return rows


def _at_size(timing: SizeTiming, ranges: Sequence[Range]) -> str:
    said = f"{format_sizes(timing.sizes, ranges)}: {timing.latency_ms:.3g} ms"
    if timing.ratio is not None:
        said += f", {timing.ratio:.2f} times ONNX Runtime's {timing.reference_ms:.3g} ms"
    return f"{said} (weight {format_share(timing.weight)})" if timing.weight else said


def _by_size(found: Evaluation, ranges: Sequence[Range]) -> list[tuple[str, str]]:
    lines = (_at_size(each, ranges) for each in found.by_size)
    return [("" if number else "by size", line) for number, line in enumerate(lines)]


def _checked_at(sizes: Sequence[str]) -> str:
    if not sizes:
        return ""
    rest = len(sizes) - _MAX_SIZES
    more = f"; and {rest} more, which the report and --json list" if rest > 0 else ""
    return f"{counted(len(sizes), 'size')}: {'; '.join(sizes[:_MAX_SIZES])}{more}"


def per_inference(energy_mj: float | None, source: EnergySource) -> str:
    return "" if energy_mj is None else f"{energy_mj:.3g} mJ an inference, {source}"


def cost_in_words(job: Job) -> str:
    usage, spent = job.usage, job.usage.agents.money
    gpu = [each for each in usage.energy if each.component is Component.GPU]
    energy = "energy unavailable"
    if usage.energy_j is not None:
        energy = f"{usage.energy_j:.0f} J {usage.energy_source}"
    elif gpu:
        energy = f"{sum(each.joules for each in gpu):.0f} J {gpu[0].source} on the GPU alone"
    money = "" if spent is None else f", {format_money(spent, job.currency)}"
    return f"{usage.wall_s:.0f} s, {usage.cpu_s:.0f} CPU s, {energy}{money}"


def _payback(job: Job) -> str:
    assert job.result is not None
    payback, inferences = job.result.payback, job.tuning.budget.inferences
    if (comparison := compare(job.result.evaluation)) is None:
        return ""
    if comparison.verdict is Verdict.TOO_NOISY:
        return "unknown: the timing was too noisy"
    if payback is None:
        return "never: ONNX Runtime is at least as fast"
    late = (
        f", which is more than the {inferences:,} expected"
        if payback > (inferences or payback)
        else ""
    )
    return f"after {payback:,} inferences, against ONNX Runtime{late}"


def _filtered(did: Filtering) -> str:
    if not (did.dropped or did.audited):
        return ""
    said = f"dropped {counted(did.dropped, 'candidate')} predicted to be slow"
    if did.audited:
        said += f"; an audit measured {did.audited} more, and confirmed {did.audited_cold}"
    return f"{said}, so the filter stopped dropping" if did.stepped_back else said


def _report_in(out: Path | None) -> str:
    return str(out / REPORT) if out and (out / REPORT).exists() else ""


def _renamed(out: Path | None) -> list[str]:
    places = {name: delivered_as(out, name) for name in DELIVERED} if out else {}
    return [
        f"the folder's own {name} stays, and the tuned model's is {path.name}"
        for name, path in places.items()
        if path and path.name != name
    ]


def as_text(job: Job, out: Path | None) -> Text:
    result, goal_ms = job.result, job.tuning.budget.goal_ms
    assert result is not None
    found = result.evaluation
    where = f"written to {shlex.quote(str(out))}" if out else f"ready: trimfleet download {job.id}"
    threads = counted(result.threads, "thread")
    device = threads if job.tuning.options.target == "cpu" else job.device_class
    outcomes = ", ".join(
        f"{n} {o.replace('_', ' ')}" for o, n in sorted(job.progress.outcomes.items())
    )
    missed = (
        f"; it is above the goal of {goal_ms:g} ms"
        if goal_ms and found.latency_ms > goal_ms
        else ""
    )
    max_error, ranges = job.tuning.options.max_error, job.tuning.source.ranges
    latency = f"{found.latency_ms:.3g} ms (spread {found.spread_ms:.2g} ms) on {device}"
    precision = layers_in_words(found.layers) or ("float32" if found.layers else "")
    measured = [
        ("ranges", ranges_in_words(ranges)),
        ("latency", f"{latency}, as {MEAN}{missed}" if ranges else f"{latency}{missed}"),
        ("energy", per_inference(found.energy_mj, found.energy_source)),
        ("ONNX Runtime", _versus(found)),
        *_by_size(found, ranges),
        ("check", _check(found)),
        ("checked at", _checked_at(found.checked_sizes)),
        ("precision", precision),
        ("accuracy", accuracy_in_words(found.accuracy, max_error) if found.accuracy else ""),
        ("versions", str(found.versions or "")),
        *_placed(found),
    ]
    unchecked = [
        ("check", f"UNCHECKED: built for {job.tuning.options.target}, and never run"),
        ("precision", precision),
    ]
    rows = [
        ("model", f"{job.title}, {where}"),
        ("inputs", inputs_in_words(out) if out else ""),
        *(unchecked if found.unchecked else measured),
        ("cost", cost_in_words(job)),
        ("payback", _payback(job)),
        ("trials", f"{job.progress.trials}{f' ({outcomes})' if outcomes else ''}"),
        ("filter", _filtered(job.progress.filtering)),
        ("stopped", _REASONS[result.stop_reason]),
        ("not measured", _explained(result.untuned, "no trial ran, so they are untuned")),
        ("fell back to plain code", _listed(result.fallbacks)),
        ("without a sketch", _explained(result.plain_operators, "compiled, but not tuned")),
        ("excluded sketches", _listed(job.tuning.search.exclude_sketches)),
        *(("failed sketch", text) for text in _failures(result.sketch_failures)),
        *(("note", note) for note in (*result.notes, *_renamed(out))),
        ("job", job.id),
        ("report", _report_in(out) and shlex.quote(_report_in(out))),
        *(deploying_rows(out) if out else ()),
    ]
    return aligned(rows)


def speedup_figures(job: Job, required: float | None) -> dict[str, object]:
    found = compare(job.result.evaluation) if job.result else None
    met = None if required is None else found is not None and found.speedup >= required
    return {
        "speedup": found and found.speedup,
        "speedup_range": found and (found.low, found.high),
        "speedup_verdict": found and found.verdict,
        "speedup_met": met,
    }


def as_json_line(
    job: Job, model: Path | None, out: Path, required: float | None
) -> dict[str, object]:
    result, usage = job.result, job.usage
    assert result is not None
    measured = ("latency_ms", "spread_ms", "reference_ms", "max_error")
    checked, accuracy = not result.evaluation.unchecked, result.evaluation.accuracy
    return {
        "model": str(model or job.name),
        "out": str(out),
        "job": job.id,
        "report": _report_in(out) or None,
        "device_class": job.device_class,
        "threads": result.threads,
        "checked": checked,
        "checked_against": result.evaluation.checked_against if checked else None,
        **{name: getattr(result.evaluation, name) if checked else None for name in measured},
        "checked_by_region": result.evaluation.by_region,
        "ranges": job.tuning.source.ranges,
        "by_size": [asdict(each) | {"ratio": each.ratio} for each in result.evaluation.by_size],
        "checked_sizes": result.evaluation.checked_sizes,
        "parts": result.evaluation.parts,
        "precision": main_precision(result.evaluation.layers),
        "relative_error": accuracy and accuracy.relative_error,
        "top1_agreement": accuracy and accuracy.top1_agreement,
        "layers": result.evaluation.layers,
        "versions": result.evaluation.versions,
        "first_ms": job.progress.first_ms,
        "trials": job.progress.trials,
        "outcomes": job.progress.outcomes,
        "tuner": job.tuning.search.tuner,
        "filter": job.tuning.search.filter,
        "filtering": job.progress.filtering,
        "wall_s": usage.wall_s,
        "cpu_s": usage.cpu_s,
        "energy_j": usage.energy_j,
        "energy_source": usage.energy_source,
        "energy": usage.energy,
        "money": usage.agents.money,
        "currency": job.currency or None,
        "inference_mj": result.evaluation.energy_mj,
        "inference_energy_source": result.evaluation.energy_source,
        "objective": job.tuning.objective,
        "stop_reason": result.stop_reason,
        "epochs": job.progress.epoch,
        "measuring_s": job.progress.measuring_s,
        "payback_inferences": result.payback,
        "untuned": result.untuned,
        "fallbacks": result.fallbacks,
        "plain_operators": result.plain_operators,
        "exclude_sketches": job.tuning.search.exclude_sketches,
        "sketch_failures": result.sketch_failures,
        "notes": (*result.notes, *_renamed(out)),
        **speedup_figures(job, required),
    }


def report(
    job: Job, model: Path | None, out: Path, required: float | None, *, as_json: bool
) -> None:
    """With JSON on standard output, the text goes to standard error."""
    if as_json:
        print_json(as_json_line(job, model, out, required))
    console(stderr=as_json).print(as_text(job, out), soft_wrap=True)
