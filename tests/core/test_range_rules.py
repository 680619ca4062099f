"""What the scheduler makes of ranges from a client in another language."""

import dataclasses

import pytest
from msgspec.structs import replace

from trimfleet.core.errors import BadInputError
from trimfleet.core.model import InputShape, Options, Source
from trimfleet.core.ranges import Axis, Range, Usual
from trimfleet.core.text.size_text import Between, Sum, parse_dim, parse_shape, parse_usual
from trimfleet.core.tune_spec import TuneSpec

PAST = Range("past", 0, 9, (Axis("x", 1),))
TOTAL = Range("total", 1, 10, (Axis("mask", 0),), ("past", "1"))
SHAPES = (InputShape("x", (2, 0)), InputShape("mask", (1,)))
SOURCE = Source("", SHAPES, ranges=(PAST, TOTAL), usual=(Usual({"past": 9}),))


def with_total(**changes):
    return {"ranges": (PAST, dataclasses.replace(TOTAL, **changes))}


def test_a_size_may_be_zero_only_within_a_range():
    TuneSpec(SOURCE).validate()
    with pytest.raises(BadInputError, match="must be positive"):
        TuneSpec(Source("", SHAPES)).validate()
    with pytest.raises(BadInputError, match="not supported with --target cuda"):
        TuneSpec(SOURCE, options=Options("cuda:sm_90")).validate()


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        (with_total(axes=()), "has no axis"),
        (with_total(axes=(Axis("mask", 1),)), "shapes lack"),
        (with_total(axes=(Axis("mask", -1),)), "shapes lack"),
        (with_total(axes=(Axis("y", 0),)), "shapes lack"),
        (with_total(axes=PAST.axes), "a range twice"),
        (with_total(terms=("total",)), "the term 'total'"),
        (with_total(terms=("past", "²")), "the term '²'"),
        (with_total(high=11), "its terms make it 1..10"),
        (with_total(name="past"), "its own name"),
        (with_total(name="1"), "its own name"),
        (with_total(terms=(), low=5, high=4), "reversed"),
        (with_total(terms=(), low=1, high=1), "has one size"),
        (with_total(terms=(), low=2), "total=1, which is outside"),
        (with_total(terms=()), "lacks 'total'"),
        ({"shapes": (SHAPES[0], InputShape("mask", (2,)))}, "make total 1"),
        ({"ranges": (PAST,) * 17}, "at most 16"),
        ({"usual": SOURCE.usual * 9}, "at most 8"),
        ({"usual": (Usual({"past": 10}),)}, "outside the range"),
        ({"usual": (Usual({"past": 1}, float("nan")),)}, "finite"),
        ({"usual": (Usual({"past": 1}, 1e308),) * 2}, "finite"),
    ],
)
def test_what_makes_no_sense_is_named(changes, said):
    with pytest.raises(BadInputError, match=said):
        TuneSpec(replace(SOURCE, **changes)).validate()


def test_sizes_as_people_type_them():
    assert parse_shape("in:0=a=1X3 x 224") == ("in:0=a", (1, 3, 224))
    assert parse_shape("x=[1, 3..3, 0 .. 9]") == ("x", (1, 3, Between(0, 9)))
    assert parse_dim("a + 1 = a + b") == ("a + 1", Sum(("a", "b")))
    assert parse_usual("in:0.2=24, n = 0 : 2.5") == Usual({"in:0.2": 24, "n": 0}, 2.5)
    for text in ("n=1-8", "n=1:8", "n=1,8", "n=1...8", "n=1..", "n=..8", "n=1..8k", "n=a+"):
        with pytest.raises(BadInputError, match="such as"):
            parse_dim(text)
    for text in ("24", "n=1..8", "n=1,n=2", "n=1:5,m=2", "n=1:0,5", "n=-1"):
        with pytest.raises(BadInputError):
            parse_usual(text)
