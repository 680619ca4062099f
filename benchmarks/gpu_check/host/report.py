"""Words a visit's findings as tables, and as one line of JSON. A dash is a figure not measured."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from benchmarks.gpu_check.host import results as r
from benchmarks.gpu_check.host.sanitizing import MEMCHECK, RACECHECK
from benchmarks.gpu_check.plan import Plan

_MOST_LISTED, _LONGEST_LINE = 12, 300
T = TypeVar("T")


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    def cell(value: object) -> str:
        if isinstance(value, float):
            return f"{value:.3g}" if value < 100 else f"{value:.0f}"
        return "-" if value is None else str(value)

    cells = [list(map(cell, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    return [*lines, ""] if len(lines) > 1 else []


def _listed(title: str, findings: Sequence[r.Problem | r.Absent]) -> list[str]:
    """Stages that say the same share a line."""
    stages: dict[str, list[str]] = {}
    for each in findings:
        stages.setdefault(each.text, []).append(each.stage)
    lines = []
    for text, (first, *others) in list(stages.items())[:_MOST_LISTED]:
        where = f"{first}, and {len(others)} more" if others else first
        lines.append(f"{title} ({where}): {text}"[:_LONGEST_LINE])
    if len(stages) > _MOST_LISTED:
        lines.append(f"{title}: {len(stages) - _MOST_LISTED} more, in {r.RESULTS}")
    return lines


class Report:
    """The findings so far, for a host that is described as `device`."""

    def __init__(self, plan: Plan, device: str, findings: Sequence[r.Finding]) -> None:
        self._plan, self._device, self._findings = plan, device, findings
        self.ok = not self._all(r.Problem)

    def _all(self, kind: type[T], **fields: object) -> list[T]:
        return [
            each
            for each in self._findings
            if isinstance(each, kind) and all(getattr(each, k) == v for k, v in fields.items())
        ]

    def _layers(self, suite: str) -> list[str]:
        rows = []
        for ours in self._all(r.Timed, suite=suite, contender=r.OURS):
            if ours.task:
                peer = self._all(r.Timed, suite=suite, contender=r.EAGER, task=ours.task)
                theirs = (peer[0].us, peer[0].ratio) if peer else (None, None)
                rows.append((ours.task, ours.calls, ours.us, *theirs, ours.trials, ours.candidate))
        return _table((suite, "calls", "us", "torch's core", "ratio", "trials", "winner"), rows)

    def _sketches(self) -> list[str]:
        rows = []
        for group, cases in self._plan.groups.items():
            checked = self._all(r.Checked, group=group)
            wrong = sum(each.us is None for each in checked)
            row: list[object] = [group, len(cases), len(checked) - wrong, wrong]
            for tool in (MEMCHECK, RACECHECK):
                found = self._all(r.Sanitized, group=group, tool=tool)
                row.append((found[0].kernels if found[0].clean else "FAILED") if found else None)
            rows.append(row)
        return _table(("sketch", "kernels", "right", "wrong", MEMCHECK, RACECHECK), rows)

    def _models(self) -> list[dict[str, Any]]:
        models = []
        for suite in self._plan.suites:
            for timed in self._all(r.Timed, suite=suite.name, task=""):
                whose = {"suite": suite.name, "contender": timed.contender}
                model: dict[str, Any] = {**whose, "us": timed.us, "spread": timed.spread}
                model["ratio"] = timed.ratio
                for metered in self._all(r.Metered, **whose):
                    model |= {"mj": metered.mj, "watts": metered.watts}
                if compared := self._all(r.Compared, **whose):
                    model |= {"error": compared[0].error, "right": all(x.right for x in compared)}
                models.append({key: value for key, value in model.items() if value is not None})
        return models

    def _summary(self) -> str:
        def short(value: object) -> object:
            return float(f"{value:.4g}") if isinstance(value, float) else value

        checked = self._all(r.Checked)
        summary = {
            "device": self._device,
            "ok": self.ok,
            "problems": len(self._all(r.Problem)),
            "absent": len(self._all(r.Absent)),
            "kernels": len(self._plan.cases),
            "right": sum(each.us is not None for each in checked),
            "models": [{key: short(x) for key, x in each.items()} for each in self._models()],
        }
        for tool in (MEMCHECK, RACECHECK):
            if found := self._all(r.Sanitized, tool=tool):
                summary[f"{tool}_clean"] = sum(each.kernels for each in found if each.clean)
        return json.dumps(summary)

    def __str__(self) -> str:
        """What matters most comes last, where a log that is cut still shows it."""
        keys = ("suite", "contender", "us", "spread", "ratio", "mj", "watts", "error", "right")
        header = ("model", "in", "us", "spread", "ours / it", "mJ", "W", "error", "right")
        lines = [line for suite in self._plan.suites for line in self._layers(suite.name)]
        lines += self._sketches()
        lines += _table(header, ([model.get(key) for key in keys] for model in self._models()))
        lines += _listed("not measured", self._all(r.Absent))
        lines += _listed("FAILED", self._all(r.Problem))
        verdict = "nothing that was checked is wrong" if self.ok else "FAILED"
        return "\n".join([*lines, f"{self._device}: {verdict}", self._summary()])
