"""The one rounding rule: a half goes away from zero. static/js/numbers.js does the same."""

from decimal import ROUND_HALF_UP, Context, Decimal

_ANY_FLOAT = Context(prec=400, rounding=ROUND_HALF_UP)


def fixed(value: float, digits: int) -> Decimal:
    exact = _decimal(value)
    if not exact.is_finite():
        return exact
    return _ANY_FLOAT.plus(exact.quantize(Decimal(10) ** -digits, context=_ANY_FLOAT))  # `plus` drops the sign of −0


def significant(value: float, digits: int) -> str:
    return f"{float(Context(prec=digits, rounding=ROUND_HALF_UP).plus(_decimal(value))):.{digits}g}"


def percentage(share: float, digits: int) -> Decimal:
    """Never rounds up to 100 or down to 0."""
    shown, smallest = fixed(100 * share, digits), Decimal(10) ** -digits
    return min(max(shown, smallest), 100 - smallest) if 0 < share < 1 else shown


def any_size(value: float) -> str:
    """Four significant digits, but a whole number from a thousand up to a billion."""
    return f"{fixed(value, 0):,}" if 999.95 <= abs(value) < 1e9 else significant(value, 4)


def _decimal(value: float) -> Decimal:
    """Without the noise of binary fractions, which makes 100 × 0.145 a little less than 14.5."""
    return Decimal(f"{value:.12g}")
