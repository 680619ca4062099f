"""Which sizes and batches a tuned folder is run at."""

import pytest

from support.tuned_folders import BATCH, LENGTH, tuned_folder
from trimfleet.client.delivery.variants import colocated_variants, throttled_variants
from trimfleet.core.errors import BadInputError
from trimfleet.core.ranges import Axis, Range, Usual
from trimfleet.core.run_sizes import batches_in
from trimfleet.core.serving import MOST_VARIANTS


def searched(*folders, sizes=None, batch=""):
    variants = throttled_variants(folders, sizes, batch).values()
    return [(each.batch, each.sizes) for own in variants for each in own]


@pytest.mark.parametrize(
    ("low", "high", "usual", "batches"),
    [
        (0, 5, 0, [1, 2, 3, 4, 5]),
        (1, 32, 1, [1, 2, 3, 4, 6, 8, 12, 16, 24, 32]),
        (5, 1000, 100, [5, 8, 16, 32, 64, 100, 128, 256, 512, 1000]),
        (1, 2**16, 1, [4**n for n in range(9)]),
    ],
)
def test_batches_are_few_and_span_the_range(low, high, usual, batches):
    assert batches_in(Range("n", low, high, ()), usual) == batches


def test_one_folder_has_a_variant_for_each_batch(tmp_path):
    folder, batches = tuned_folder(tmp_path), (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32)
    assert searched(folder) == [(n, {"batch": n, "length": 24}) for n in batches]
    assert searched(folder, sizes={"length": 9})[-1] == (32, {"batch": 32, "length": 9})
    assert searched(folder, sizes={"batch": 7}) == [(7, {"batch": 7, "length": 24})]
    assert searched(folder, batch="length")[-1] == (256, {"batch": 5, "length": 256})


def test_a_wide_fan_out_has_fewer_batches(tmp_path):
    for name in "abcdefgh":
        tuned_folder(tmp_path / name, device_class=name)
    assert 8 * 3 < len(searched(tmp_path)) <= MOST_VARIANTS


def test_folders_of_fixed_batches_are_run_at_the_same_length(tmp_path):
    for batch in (1, 4):
        usual = (Usual({"length": 10 * batch}),)
        tuned_folder(tmp_path / str(batch), (LENGTH,), usual, x=(batch, batch + 1))
    assert searched(tmp_path) == [(1, {"length": 10}), (4, {"length": 10})]


def test_an_unclear_batch_must_be_named(tmp_path):
    boxes = Range("boxes", 1, 3, (Axis("y", 0),))
    folder = tuned_folder(tmp_path, (BATCH, boxes), (), x=(2, 7), y=(3, 4))
    with pytest.raises(BadInputError, match=r"'batch', 'boxes'.*--batch"):
        searched(folder)
    assert searched(folder, batch="boxes") == [(n, {"batch": 2, "boxes": n}) for n in (1, 2, 3)]
    assert searched(folder, sizes={"boxes": 1})[-1] == (32, {"batch": 32, "boxes": 1})


def test_the_length_of_a_vector_is_no_batch(tmp_path):
    assert searched(tuned_folder(tmp_path, (BATCH,), (), x=(9,))) == [(1, {"batch": 9})]


def test_a_colocated_model_has_one_size(tmp_path):
    ((variant,),) = colocated_variants(tuned_folder(tmp_path), {"length": 3}).values()
    assert variant.sizes == {"batch": 5, "length": 3}


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({"sizes": {"length": 257}}, "length=257 is outside the range 1..256"),
        ({"sizes": {"width": 1}}, "'width', which has no range. The ranges are 'batch', 'length'"),
        ({"sizes": {"length": 2.5}}, "whole number"),
        ({"batch": "n"}, "--batch names 'n'"),
    ],
)
def test_bad_sizes_are_named(tmp_path, asked, cause):
    with pytest.raises(BadInputError, match=cause):
        searched(tuned_folder(tmp_path), **asked)


def test_a_fixed_model_takes_no_sizes_and_no_ranged_sibling(tmp_path):
    fixed = tuned_folder(tmp_path / "fixed", (), ())
    assert searched(fixed) == [(2, {})]
    for asked in ({"sizes": {"batch": 2}}, {"batch": "batch"}):
        with pytest.raises(BadInputError, match="tuned for fixed sizes"):
            searched(fixed, **asked)
    with pytest.raises(BadInputError, match="the same ranges"):
        searched(fixed, tuned_folder(tmp_path / "ranged"))
