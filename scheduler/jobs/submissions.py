"""Checks a submission, and says which jobs it asks for."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from trimfleet.core.budget import Budget
from trimfleet.core.errors import BadInputError, LimitError, WrongStateError
from trimfleet.core.job import Job, Member, Selector, Spec, Submission
from trimfleet.core.job_tags import validate_tags
from trimfleet.core.precision_rules import why_gpu_lacks
from trimfleet.core.serving import ColocateSpec, ThrottleSpec
from trimfleet.core.text.currencies import require_currency
from trimfleet.core.tune_spec import TuneSpec
from trimfleet.scheduler.data.tags import asked_tags
from trimfleet.scheduler.dispatch.fleet import Fleet
from trimfleet.scheduler.jobs.tuning import sketches
from trimfleet.scheduler.tuners import tuner_named

_MAX_TEXT, _MAX_ENTRIES, _MAX_SHAPES = 256, 64, 256
_KINDS = {TuneSpec: "tune", ThrottleSpec: "throttle", ColocateSpec: "colocate"}


@dataclass(frozen=True)
class Wanted:
    """One job that a submission asks for, before it has an id."""

    name: str
    spec: Spec
    selector: Selector
    racing: bool = False

    def describes(self, job: Job) -> bool:
        return self == Wanted(job.name, job.spec, job.selector, job.racing)

    def job(self, job_id: str, now: float, owner: str, group: str) -> Job:
        kind: dict[str, Any] = {_KINDS[type(self.spec)]: self.spec}
        return Job(
            job_id,
            self.name,
            created_at=now,
            owner=owner,
            group=group,
            selector=self.selector,
            racing=self.racing,
            **kind,
        )


def _require_small(texts: Iterable[str], lists: Iterable[Sized], files: int = 0) -> None:
    if (
        max(map(len, texts)) > _MAX_TEXT
        or max(map(len, lists)) > _MAX_ENTRIES
        or files > _MAX_SHAPES
    ):
        raise LimitError(
            f"give at most {_MAX_ENTRIES} labels, classes, sketches and sizes of a shape, "
            f"{_MAX_SHAPES} shapes and files of weights, and {_MAX_TEXT} characters a name"
        )


def _validate_advice(asked: Submission) -> None:
    classes = (*asked.device_classes, *(asked.colocate.device_classes if asked.colocate else ()))
    labels = asked.labels
    _require_small(
        (asked.request_id, asked.name, *classes, *labels, *labels.values()), (labels, classes)
    )
    if asked.others or asked.every_class or len(asked.device_classes) > bool(asked.throttle):
        raise BadInputError(
            "throttling takes at most one device class; colocating has its own list of them"
        )
    asked.spec.validate()


def _validate_member(member: Member, asked: Submission) -> None:
    spec, labels, excluded = member.tune, member.labels, member.tune.search.exclude_sketches
    shapes = [shape.name for shape in spec.source.shapes]
    texts = (asked.request_id, *asked.device_classes, member.name, *labels, *labels.values())
    texts += (*shapes, spec.options.target, spec.search.tuner, *excluded)
    texts += tuple(each.name for each in spec.source.ranges)
    sizes = (shape.sizes for shape in spec.source.shapes)
    lists = (labels, asked.device_classes, excluded, *sizes)
    _require_small(texts, lists, max(len(shapes), len(spec.source.weights)))
    if len(set(shapes)) < len(shapes):
        raise BadInputError("an input is given two shapes")
    if spec.budget.limits != asked.spec.budget.limits:
        raise BadInputError(
            "the models of a submission share its time, trials, energy and money. Give each the "
            "same, or submit them separately."
        )
    spec.validate()


async def validate(asked: Submission) -> None:
    if not asked.request_id:
        raise BadInputError("request_id is empty. Give a unique one, such as a UUID.")
    if asked.every_class and asked.device_classes:
        raise BadInputError("name device classes or ask for every class, not both")
    if not 0 <= asked.spent_s < 2**31:
        raise BadInputError("spent_s must be a number of seconds, 0 or more")
    for tags in (asked.tags, *(member.tags for member in asked.others)):
        validate_tags(tags)
    for name, count in Counter(member.name for member in asked.members).items():
        if count > 1:
            raise BadInputError(f"more than one model is named {name!r}. Name each differently.")
    for member in asked.members:
        _validate_member(member, asked)
    if not asked.tune:
        _validate_advice(asked)
    for name in {name for member in asked.members for name in member.tune.search.tuners}:
        await asyncio.to_thread(tuner_named, name)


def _unsigned(budget: Budget) -> Budget:
    """A job has its own currency, so `--money 5` and `--money '$5'` ask for the same job."""
    return replace(budget, currency="")


def _wanted(member: Member, classes: Sequence[str]) -> list[Wanted]:
    search = member.tune.search
    options, budget = member.tune.options.canonical(), _unsigned(member.tune.budget)
    tune = replace(member.tune, options=options, budget=budget)
    specs = [replace(tune, search=replace(search, tuner=name)) for name in search.tuners]
    return [
        Wanted(member.name, spec, Selector(device_class, member.labels), len(specs) > 1)
        for device_class in dict.fromkeys(classes)
        for spec in specs
    ]


def _advice(asked: Submission) -> list[Wanted]:
    selector = Selector("".join(asked.device_classes), asked.labels)
    spec = replace(asked.spec, budget=_unsigned(asked.spec.budget))
    return [] if asked.tune else [Wanted(asked.name, spec, selector)]


def _classes_for(spec: TuneSpec, tags: frozenset[str], fleet: Fleet) -> list[str]:
    """Without the GPUs that are too old for its precision."""
    devices = (link.device for link in fleet.links.values())
    too_old = {each.device_class() for each in devices if why_gpu_lacks(each.gpu, spec.options)}
    return [name for name in fleet.classes(tags, spec.threads) if name not in too_old]


def wanted_jobs(asked: Submission, fleet: Fleet) -> list[Wanted]:
    for spec in (asked.spec, *(member.tune for member in asked.others)):
        require_currency(spec.budget.currency[:_MAX_TEXT], fleet.currency, "--money")
    wanted = _advice(asked)
    for member in asked.members:
        needs = (member.labels, member.tune.objective, member.tune.options.target)
        fleet.require_meter(*needs)
        sketches.require_known(fleet, member.tune.search.exclude_sketches)
        classes = list(asked.device_classes) or [""]
        if asked.every_class:
            classes = _classes_for(member.tune, asked_tags(*needs), fleet)
            if not classes:
                raise WrongStateError(
                    "no connected agent fits this job, so there is no device class to tune for. "
                    "See `trimfleet agents`."
                )
        wanted += _wanted(member, classes)
    return wanted


def is_repeat(asked: Submission, known: Sequence[Job]) -> bool:
    wanted = _advice(asked)
    for member in asked.members:
        theirs = [job.selector.device_class for job in known if job.name == member.name]
        wanted += _wanted(member, (theirs if asked.every_class else asked.device_classes) or [""])
    tagged = all(asked.tags_for(job.name).keys() <= job.tags.keys() for job in known)
    return tagged and describe(wanted, known)


def describe(wanted: Sequence[Wanted], jobs: Sequence[Job], deleted: int = 0) -> bool:
    """Whether `jobs` are the wanted ones, but for so many that were `deleted`.

    A group may hold a failed job beside its second try.
    """
    matches = [[each.describes(job) for job in jobs] for each in wanted]
    missing = sum(not any(row) for row in matches)
    return missing <= deleted and all(map(any, zip(*matches, strict=True)))
