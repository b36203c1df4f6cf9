"""Estimates with confidence intervals: the mean of a sample, and the linear trend of a series."""

import dataclasses
import math
from typing import Any

import numpy as np

from qforest._core.arrays import Floats
from qforest._core.formatting import compute_decimal_count

_UPPER_QUANTILE = 0.975  # of a two-sided 95% interval


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class MeanEstimate:
    """The mean of one value for each episode.

    Parameters
    ----------
    values : numpy.ndarray
        The value of each episode. NaN marks a missing one, which is left out.
    """

    values: Floats

    @property
    def mean(self) -> float:
        """The sample mean, or NaN if every value is missing."""
        return float(self._observed_values.mean()) if len(self._observed_values) else math.nan

    @property
    def standard_error(self) -> float:
        """The standard error of the mean. It is infinite for fewer than two values."""
        values = self._observed_values
        return float(values.std(ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else math.inf

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% confidence interval of the mean. It is unbounded for fewer than two values."""
        margin = self.compute_margin(_UPPER_QUANTILE)
        return self.mean - margin, self.mean + margin

    def compute_margin(self, quantile: float) -> float:
        """Return the standard error times the `quantile` of Student's t distribution."""
        count = len(self._observed_values)
        return self.standard_error * compute_t_quantile(count - 1, quantile) if count > 1 else math.inf

    @property
    def decimals(self) -> int:
        """The decimal places that show four significant digits of the mean absolute value."""
        values = self._observed_values
        return compute_decimal_count(float(np.abs(values).mean()), 4) if values.any() else 2

    def to_json(self) -> dict[str, Any]:
        count = len(self._observed_values)
        return {"mean": self.mean if count else None, "interval": list(self.interval) if count > 1 else None}

    def __repr__(self) -> str:
        return format_estimate(self.mean, self.interval)

    @property
    def _observed_values(self) -> Floats:
        return self.values[~np.isnan(self.values)]


class PairedDifference(MeanEstimate):
    """The mean difference between two policies on common seeds, from its value in each episode."""

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% confidence interval: Student's, widened to include that of Hall's transformation for skewness.

        Policies that differ in few episodes have skewed differences, on which Student's interval alone is too short.
        """
        sample, (low, high) = self._observed_values, super().interval
        if not 0 < self.standard_error < math.inf:
            return low, high
        count, deviation = len(sample), float(sample.std(ddof=1))
        skewness = float(np.mean(((sample - self.mean) / deviation) ** 3))
        quantiles = np.array([1, -1]) * compute_t_quantile(count - 1, _UPPER_QUANTILE)
        shifted = quantiles / math.sqrt(count) - skewness / (6 * count)
        roots = np.cbrt(1 + skewness * shifted)
        # The inverse transformation is 3 * (roots - 1) / skewness. This form of it holds at a skewness of 0 too.
        skewed_low, skewed_high = (self.mean - deviation * 3 * shifted / (roots**2 + roots + 1)).tolist()
        return min(low, skewed_low), max(high, skewed_high)


class ReturnSample:
    """The base class of a result that has the `returns` of a policy's episodes."""

    returns: Floats

    @property
    def episodes(self) -> int:
        return len(self.returns)

    @property
    def estimate(self) -> MeanEstimate:
        return MeanEstimate(self.returns)

    @property
    def mean(self) -> float:
        return self.estimate.mean

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% confidence interval of the mean."""
        return self.estimate.interval

    def to_json(self) -> dict[str, Any]:
        return self.estimate.to_json() | {"episodes": self.episodes}


def estimate_linear_change(x: Floats, y: Floats) -> tuple[float, tuple[float, float]]:
    """Return the change of the least-squares line from the first of `x` to the last, and its 95% interval."""
    positions, values = (x - x.mean()) / (x[-1] - x[0]), y - y[0]  # so that a constant `y` gives exactly 0
    change = float(positions @ values / (positions @ positions))
    residuals = values - values.mean() - change * positions
    standard_error = math.sqrt(residuals @ residuals / (len(x) - 2) / (positions @ positions))
    margin = standard_error * compute_t_quantile(len(x) - 2, _UPPER_QUANTILE)
    return change, (change - margin, change + margin)


def compute_t_quantile(degrees_of_freedom: int, quantile: float) -> float:
    from scipy.special import stdtrit  # the import takes 0.1 s, which training without evaluation avoids

    return float(stdtrit(degrees_of_freedom, quantile))


def format_estimate(value: float, interval: tuple[float, float]) -> str:
    """Format `value` with its interval, to three significant digits of the interval's width."""
    low, high = interval
    if not math.isfinite(high - low):
        return f"{value:z,.4g}"
    decimals = compute_decimal_count(max(high - low, abs(value) / 1000), 3)
    return f"{value:z,.{decimals}f} (95% interval {low:z,.{decimals}f} to {high:z,.{decimals}f})"
