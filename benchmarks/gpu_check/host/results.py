"""What a visit finds. Each finding is appended to a file at once, so a crash loses none."""

from pathlib import Path

import msgspec
from msgspec import Struct

from trimfleet.core.trial import Trial
from trimfleet.scheduler.data import records

RESULTS, RECORDS, REPORT, LOG = "results.jsonl", "records.jsonl", "report.txt", "log.txt"
OURS, CONTROL, EAGER, COMPILED = "ours", "control", "torch", "torch.compile"
"""The contenders. The control is ours again, in a process of its own."""


class _Finding(Struct, tag_field="finding", tag=str.lower, omit_defaults=True):
    """One line of the results."""


class Problem(_Finding):
    """Something that is wrong. The visit then exits 1."""

    stage: str
    text: str


class Absent(_Finding):
    """Why something was not measured, where we are not at fault. `slow` names a late peer."""

    stage: str
    text: str
    slow: str = ""


class Finished(_Finding):
    stage: str
    seconds: float


class RunnerWorks(_Finding):
    """The agent's runner has run a sound kernel, inside its sandbox or else outside."""

    sandboxed: bool


class Checked(_Finding):
    """A kernel's outputs were compared with the reference's. `us` is absent if they were wrong."""

    group: str
    task: str
    candidate: str
    us: float | None = None
    resources: dict[str, int] = {}


class Sanitized(_Finding):
    """So many of a group's kernels ran under a tool of compute-sanitizer."""

    group: str
    tool: str
    kernels: int
    clean: bool


class Timed(_Finding):
    """A contender's median time for a suite's model, or for one call of a `task`.

    `spread` is the interquartile range as a share of the median. `ratio` is the median over the
    rounds of our time divided by this one. `candidate` won among so many `trials`.
    """

    suite: str
    contender: str
    us: float
    spread: float
    ratio: float | None = None
    task: str = ""
    calls: int = 1
    candidate: str = ""
    trials: int | None = None


class Compared(_Finding):
    """The relative RMS error of a contender's output. It is absent if that is not finite."""

    suite: str
    contender: str
    against: str
    right: bool
    error: float | None = None


class Metered(_Finding):
    """The whole board's energy for one inference, while they follow each other without a pause."""

    suite: str
    contender: str
    mj: float
    watts: float


Finding = (
    Problem | Absent | Finished | RunnerWorks | Checked | Sanitized | Timed | Compared | Metered
)


class Results:
    """The output folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def clear(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        for name in (RESULTS, RECORDS, REPORT, LOG):
            (self.folder / name).write_bytes(b"")

    def _append(self, name: str, lines: bytes) -> None:
        with open(self.folder / name, "ab", buffering=0) as file:
            file.write(lines)

    def add(self, finding: Finding) -> None:
        self._append(RESULTS, msgspec.json.encode(finding) + b"\n")

    def add_record(self, record: records.Record) -> None:
        self._append(RECORDS, records.to_lines([record]))

    def findings(self) -> list[Finding]:
        return msgspec.json.Decoder(Finding).decode_lines((self.folder / RESULTS).read_bytes())

    def trials(self, workload: str) -> list[Trial]:
        lines = (self.folder / RECORDS).read_bytes()
        found = msgspec.json.Decoder(records.Record).decode_lines(lines)
        return [record.trial for record in found if record.subject.workload == workload]
