"""Currencies: their ISO 4217 codes, and the signs that people write for them."""

import re

from trimfleet.core.errors import BadInputError

DEFAULT_CURRENCY = "USD"
SYMBOLS = {
    **{"USD": "$", "EUR": "€", "GBP": "£", "JPY": "¥", "CNY": "CN¥", "INR": "₹", "KRW": "₩"},
    **{"CAD": "CA$", "AUD": "A$", "NZD": "NZ$", "HKD": "HK$", "SGD": "S$", "TWD": "NT$"},
    **{"BRL": "R$", "MXN": "MX$", "ILS": "₪"},
}
WITHOUT_CENTS = frozenset({"JPY", "KRW"})


def parse_currency(text: str) -> str:
    if not re.fullmatch("[A-Za-z]{3}", text.strip()):
        raise BadInputError(f"{text!r} is not a currency's ISO code, such as USD, EUR or CHF")
    return text.strip().upper()


def stands_for(sign: str, currency: str) -> bool:
    """Whether an amount that was typed with the `sign` can be in the `currency`.

    A bare $ or ¥ stands for every currency whose symbol ends with it. No sign fits them all.
    """
    symbol = SYMBOLS.get(currency, currency)
    return sign in ("", currency, symbol) or (sign in ("$", "¥") and symbol.endswith(sign))


def currency_of(sign: str) -> str:
    """The currency that a symbol or a code most often means. No sign means the default."""
    codes = {symbol: code for code, symbol in SYMBOLS.items()}
    return codes.get(sign, sign or DEFAULT_CURRENCY)


def require_currency(sign: str, currency: str, what: str) -> None:
    if not stands_for(sign, currency):
        raise BadInputError(
            f"{what} is in {sign}, but `currency` is {currency}, and nothing is converted. "
            f"Give the amount in {currency}, or set `currency` in the config."
        )
