import dataclasses
import enum

import msgspec
import pytest

from trimfleet.core import (
    budget,
    cost,
    device,
    fleet,
    forecast,
    history,
    job,
    knowledge,
    load,
    model,
    precision,
    ranges,
    ranking,
    serving,
    space,
    trial,
    tune_spec,
)
from trimfleet.core.errors import BadInputError
from trimfleet.proto.convert import message, parse
from trimfleet.proto.v1 import (
    history_pb2,
    knowledge_pb2,
    scheduler_pb2,
    serving_pb2,
    site_pb2,
    types_pb2,
)

TYPES = [
    kind
    for module in (budget, cost, device, fleet, forecast, history, job, knowledge, load, model)
    + (precision, ranking, serving, space, trial, tune_spec)
    for kind in vars(module).values()
    if isinstance(kind, type) and kind.__module__ == module.__name__
]


@pytest.mark.parametrize("kind", TYPES, ids=lambda kind: kind.__name__)
def test_every_core_type_has_its_mirror(kind):
    name = "SubmitJobRequest" if kind is job.Submission else kind.__name__
    modules = (types_pb2, scheduler_pb2, knowledge_pb2, history_pb2, site_pb2, serving_pb2)
    (mirror,) = (getattr(module, name) for module in modules if hasattr(module, name))
    if issubclass(kind, enum.Enum):
        unspecified, *names = mirror.keys()
        prefix = unspecified.removesuffix("UNSPECIFIED")
        assert {name.removeprefix(prefix) for name in names} == set(kind.__members__)
    else:
        fields = {field.encode_name for field in msgspec.structs.fields(kind)}
        assert fields == set(mirror.DESCRIPTOR.fields_by_name)


def test_a_job_survives_the_wire():
    source = model.Source("d", (model.InputShape("x", (1, 2**40)),))
    sent = job.Job("id", "näme", tune_spec.TuneSpec(source, budget.Budget(trials=0)), 1.5)
    sent.result = job.Result(model.Evaluation(files={"a": "b"}), job.StopReason.NOTHING_TO_TUNE, 2)
    wire = message(scheduler_pb2.GetJobResponse, job=sent).SerializeToString()
    assert parse(scheduler_pb2.GetJobResponse.FromString(wire).job, job.Job) == sent


@pytest.mark.parametrize(
    ("kind", "mirror"),
    [
        (ranges.Axis, types_pb2.Axis),
        (ranges.Range, types_pb2.SizeRange),
        (ranges.Usual, types_pb2.Usual),
    ],
)
def test_the_types_of_ranges_have_their_mirrors(kind, mirror):
    assert {each.name for each in dataclasses.fields(kind)} == set(mirror.DESCRIPTOR.fields_by_name)


def test_ranges_survive_the_wire_and_the_store():
    past = ranges.Range("past", 0, 9, (ranges.Axis("x", 0),))
    total = ranges.Range("total", 1, 10, (ranges.Axis("mask", 1),), ("past", "1"))
    sent = model.Source("d", ranges=(past, total), usual=(ranges.Usual({"past": 0}, 2.5),))
    assert parse(message(scheduler_pb2.TuneSpec, source=sent).source, model.Source) == sent
    assert msgspec.json.decode(msgspec.json.encode(sent), type=model.Source) == sent
    assert parse(types_pb2.Usual(sizes={"n": 1}), ranges.Usual).weight == 1


def test_what_is_left_out_gets_its_default_or_is_named():
    spec = parse(
        scheduler_pb2.TuneSpec(source={"blob": "d"}, limits={"timeout_s": 2}), tune_spec.TuneSpec
    )
    assert spec == tune_spec.TuneSpec(model.Source("d"), limits=trial.Limits(timeout_s=2))
    with pytest.raises(BadInputError, match="source"):
        parse(scheduler_pb2.TuneSpec(), tune_spec.TuneSpec)


def test_an_enum_value_of_a_later_release_asks_for_an_upgrade():
    with pytest.raises(BadInputError, match="bad Job: `state` is 99.*upgrade this one"):
        parse(scheduler_pb2.Job(id="id", name="name", state=99), job.Job)
