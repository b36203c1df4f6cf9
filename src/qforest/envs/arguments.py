"""Validate the arguments of the built-in environments."""

import math
import numbers

from qforest._core.exceptions import QForestError


def validate_positive(name: str, value: object) -> float:
    """Return `value` as a float, or raise QForestError unless it is a finite number > 0."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 < float(value) < math.inf:
        return float(value)
    raise QForestError(f"{name} must be a finite number > 0, got {value!r}.")
