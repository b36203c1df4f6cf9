"""Format numbers to a count of significant digits."""

import math


def compute_decimal_count(magnitude: float, digits: int) -> int:
    """Return the number of decimal places, at least 0, that shows `digits` significant digits of `magnitude`."""
    return max(_compute_rounding_position(magnitude, digits), 0)


def format_significant(value: float, magnitude: float, digits: int, *, round_integers: bool = False) -> str:
    """Format `value` with the decimal places that show `digits` significant digits of `magnitude`.

    With `round_integers`, a large `magnitude` also rounds `value` to tens, hundreds and so on.
    """
    if round_integers:
        value = round(value, _compute_rounding_position(magnitude, digits))
    return f"{value:z,.{compute_decimal_count(magnitude, digits)}f}"


def format_scaled(value: float, scale: float) -> str:
    """Format a feature's `value` to about a thousandth of its spread, `1 / scale`, with no trailing zeros."""
    return f"{round(float(value), 3 + math.floor(math.log10(scale))):z,.12g}"


def _compute_rounding_position(magnitude: float, digits: int) -> int:
    """Return the `ndigits` with which `round` keeps `digits` significant digits of `magnitude`, or 0 for 0."""
    return digits - 1 - math.floor(math.log10(magnitude)) if magnitude else 0
