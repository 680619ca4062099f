"""Records: trials with their subjects, as JSON lines that move between sites."""

import itertools
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import msgspec

from trimfleet.core.subject import Subject
from trimfleet.core.text.user_text import decoded
from trimfleet.core.trial import Outcome, Trial

VERSION = 1
_LONGEST_LINE, _LONGEST_NAME = 2**20, 256
_SMALLEST, _LARGEST = 1e-9, 1e12


class Record(msgspec.Struct, frozen=True):
    """A trial with its subject, as one line of an export.

    Each stands alone, so a damaged line costs only itself. `id` is its attempt's.
    """

    id: str
    at: float
    subject: Subject
    trial: Trial
    version: int = VERSION


class _Versioned(msgspec.Struct):
    version: int


def to_lines(records: Iterable[Record]) -> bytes:
    return msgspec.json.Encoder().encode_lines(records)


def _problem(record: Record) -> str:
    subject, trial = record.subject, record.trial
    names = (record.id, subject.workload, subject.device_class, subject.kind)
    if not all(0 < len(name) <= _LONGEST_NAME for name in names):
        return "its id, workload, device class or kind is empty or too long"
    if not all(name.isprintable() for name in names):
        return "its id, workload, device class or kind has a control character"
    if subject.workload != trial.candidate.workload:
        return "its trial is of another workload than its subject"
    if trial.outcome is Outcome.OK and not trial.measurements:
        return "its trial is ok, but has no measurement"
    figures = (n for m in trial.measurements for n in (m.latency_us, m.ratio, m.energy_ratio))
    if not all(figure is None or _SMALLEST < figure < _LARGEST for figure in figures):
        return "it has a latency or a ratio that cannot have been measured"
    return ""


def _parsed(line: str) -> Record | str:
    try:
        if (version := msgspec.json.decode(line, type=_Versioned).version) != VERSION:
            return f"it has version {version}, and this trimfleet reads {VERSION}"
        record = msgspec.json.decode(line, type=Record)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        return str(error)[:200]
    return _problem(record) or record


def from_lines(file: BinaryIO) -> Iterator[Record | str]:
    """For each line that is not blank, its record, or its number and what is wrong with it."""
    zeroed = file.read(4) == bytes(4)
    file.seek(0)
    if zeroed:  # By a failing disk, which must not cost the lines that it spared.
        file.readline()
        yield "line 1: it starts with zero bytes"
    text = decoded(file, "backslashreplace")  # JSON has no \x, so a damaged byte spoils its line.
    for number in itertools.count(2 if zeroed else 1):
        if not (line := text.readline(_LONGEST_LINE)):
            return
        if len(line) == _LONGEST_LINE:
            while line and not line.endswith("\n"):
                line = text.readline(_LONGEST_LINE)
            yield f"line {number}: it is too long for a record"
        elif line := line.removeprefix("\ufeff").strip():  # Joined files have several BOMs.
            found = _parsed(line)
            yield f"line {number}: {found}" if isinstance(found, str) else found
