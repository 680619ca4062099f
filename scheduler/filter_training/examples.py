"""From records to what the filter learns from and is judged on."""

from collections import defaultdict
from collections.abc import Iterable

from trimfleet.core.cost import Objective
from trimfleet.filter.features import Example
from trimfleet.scheduler.data.records import Record
from trimfleet.scheduler.tuners.standings import Standings


def examples_of(records: Iterable[Record]) -> list[Example]:
    grouped = defaultdict(list)
    for record in records:
        if record.trial.conditions.objective is Objective.LATENCY and not record.trial.is_doubtful:
            grouped[record.subject.device_class, record.subject.workload].append(record)
    return [
        (
            each[0].subject.inside(each[0].trial.conditions.footprint_bytes),
            Standings.of(record.trial for record in each).history,
        )
        for each in grouped.values()
    ]
