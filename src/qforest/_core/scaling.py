"""Standard scores."""

import numpy as np

from qforest._core.arrays import Floats


def standardize(values: Floats, limit: float = np.inf) -> Floats:
    """Return z-scores along the first axis, clipped to ±`limit`, with 0 for NaN and for a constant column."""
    is_known, tiny = ~np.isnan(values), np.finfo(float).tiny
    # Subtracting a value of the column makes a constant one exactly 0. Its mean would leave a rounding error.
    deviations = np.where(is_known, values - np.fmin.reduce(values, dtype=np.float64, initial=np.inf), 0)
    deviations /= deviations.max(axis=0, initial=tiny)  # so that squares cannot overflow
    deviations -= is_known * (deviations.sum(axis=0) / is_known.sum(axis=0).clip(1))
    return (deviations / deviations.std(axis=0).clip(tiny)).clip(-limit, limit)
