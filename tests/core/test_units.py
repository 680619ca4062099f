import pytest
from hypothesis import given
from hypothesis import strategies as st

from trimfleet.core.errors import BadInputError
from trimfleet.core.text import units
from trimfleet.core.text.size_text import parse_shape


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), (" 12 MS ", 0.012), ("1h 30m", 5400), (".5min", 30), ("250µs", 250e-6)],
)
def test_durations(text, seconds):
    assert units.parse_seconds(text) == pytest.approx(seconds)


@pytest.mark.parametrize(
    "text", ["", "90", "s", "-1s", "0s", "1,5s", "1e3s", "nans", "1.2.3s", "9" * 400 + "s"]
)
def test_not_durations(text):
    with pytest.raises(BadInputError):
        units.parse_seconds(text)


def test_energies_and_counts():
    assert list(map(units.parse_joules, ["500J", "2 KJ", "1MJ", "0.5 kwh"])) == [
        500,
        2e3,
        1e6,
        1.8e6,
    ]
    assert {units.parse_count(t) for t in ("2000000", "2,000,000", "2e6", "2 M", "2_000k")} == {2e6}
    for text in ("5mJ", "5"):
        with pytest.raises(BadInputError):
            units.parse_joules(text)
    for text in ("1,5", "0", "-3", "inf", "1e99"):
        with pytest.raises(BadInputError):
            units.parse_count(text)


def test_sizes_and_shapes():
    assert units.parse_bytes("1.5 GiB") == 3 * 2**29
    assert units.parse_bytes("2gb") == 2 * 10**9


@given(st.text(alphabet="019.x=- smhGiB²٣", max_size=12))
def test_any_text_is_parsed_or_refused(text):
    for parse in (units.parse_seconds, units.parse_bytes, parse_shape, units.parse_count):
        try:
            assert parse(text)
        except BadInputError as error:
            assert repr(text) in str(error)
