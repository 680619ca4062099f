"""What the comparisons' figures lead to."""

import pytest

from trimfleet.agent.workers.parts import parts_of
from trimfleet.agent.workers.placing import attainable
from trimfleet.agent.workers.steps import EntryComparison, Placement
from trimfleet.compiler.lowered import Entry, Lowered, Partition


def test_only_regions_within_reach_count_towards_what_tuning_could_gain():
    # With both regions the model takes 14 s: 2 in the first, 10 in the second, and 2 in the rest.
    comparisons = {"Region1": EntryComparison(0.5, 1.0), "Region2": EntryComparison(0.1, 1.0)}
    assert attainable(comparisons, 14.0) == pytest.approx(1 / 4)
    assert attainable({}, 1.0) == 0


def test_every_node_is_in_one_part_and_the_shares_make_the_whole():
    regions = Entry("Region1", (), (), {"Conv": 3, "Relu": 2}), Entry("Region2", (), (), {"Add": 1})
    left = {"random": {"Bernoulli": 1}, "not supported": {"LSTM": 2}}
    lowered = Lowered((), (), None, Partition(regions, {}, left))
    comparisons = {"Region1": EntryComparison(2.0, 10.0), "Region2": EntryComparison(0.8, 1.0)}
    parts = parts_of(lowered, Placement(("Region1",), comparisons), {"Region1": 0.5}, 10.0)
    assert [(p.name, p.tuned, p.nodes, p.why) for p in parts] == [
        (
            "region 1 (Conv, Relu)",
            True,
            5,
            "in ONNX Runtime it takes 0.50 of the original nodes' time",
        ),
        ("region 2 (Add)", False, 1, "our kernels take 1.25 times as long as ONNX Runtime"),
        ("the rest", False, 3, "not supported: LSTM; random: Bernoulli"),
    ]
    assert [part.share for part in parts] == pytest.approx([0.5, 0.1, 0.4])
