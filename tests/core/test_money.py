import pytest

from trimfleet.core.errors import BadInputError
from trimfleet.core.forecast import Forecast, Range, remaining
from trimfleet.core.text.currencies import stands_for
from trimfleet.core.text.units import format_money, parse_money, parse_price


@pytest.mark.parametrize(
    ("amount", "currency", "text"),
    [
        (0, "USD", "$0.00"),
        (0.02, "USD", "$0.02"),
        (0.5, "", "$0.50"),
        (0.125, "GBP", "£0.125"),
        (0.99996, "USD", "$1.00"),
        (4.9e-05, "USD", "$0.000049"),
        (1.23456e-9, "EUR", "€0.00000000123"),
        (1204.5, "USD", "$1,204.50"),
        (1e16, "USD", "$10,000,000,000,000,000.00"),
        (3.2, "CHF", "CHF 3.20"),
        (1204.4, "JPY", "¥1,204"),
        (0.4, "JPY", "¥0.4"),
    ],
)
def test_money_has_no_exponent_and_only_nothing_reads_as_zero(amount, currency, text):
    assert format_money(amount, currency) == text
    if amount < 1e12:
        typed = parse_price(text)
        assert typed.amount == pytest.approx(amount, rel=0.005)
        assert stands_for(typed.sign, currency or "USD")


@pytest.mark.parametrize(
    ("text", "amount", "sign"),
    [
        ("5", 5, ""),
        ("1e-3", 0.001, ""),
        (" $ .50", 0.5, "$"),
        ("0,400 €", 0.4, "€"),
        ("12,50€", 12.5, "€"),
        ("$1,200", 1200, "$"),
        ("5eur", 5, "EUR"),
        ("US$5", 5, "USD"),
    ],
)
def test_money_is_read_as_people_type_it(text, amount, sign):
    assert parse_money(text) == (amount, sign)


@pytest.mark.parametrize(
    "text", ["", "$", "0", "-$5", "nan", "inf", "$5 EUR", "bash.50", "1.200,50", "1e999", "5k"]
)
def test_what_is_no_amount_is_refused(text):
    with pytest.raises(BadInputError, match="not an amount of money"):
        parse_money(text)


def test_a_comma_that_may_mean_either_is_refused():
    with pytest.raises(BadInputError, match="decimal comma, or thousands"):
        parse_money("1,200 €")


def test_a_bare_dollar_sign_fits_any_dollar():
    assert stands_for("$", "CAD")
    assert not stands_for("$", "EUR")
    assert not stands_for("USD", "CAD")


def test_a_forecast_names_its_currency():
    forecast = Forecast(9, Range(5, 5, 5), money=Range(3.1e-5, 4.93e-5, 7e-5))
    assert (
        remaining(forecast, "EUR")
        == "about 5 s left. Still to spend: €0.000049 (€0.000031 to €0.00007)."
    )
