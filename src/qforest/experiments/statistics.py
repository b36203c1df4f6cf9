"""Confidence intervals and hypothesis tests on the scores of independent restarts.

If a sample is too small or constant, the result has a `note` that says so, and no interval or p-value.
"""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special, stats

from qforest._core.arrays import Floats
from qforest._core.formatting import format_significant
from qforest.experiments.rank_tests import compute_mann_whitney
from qforest.training.statistics import MeanEstimate

type _TestFunction = Callable[[], tuple[float, float]]  # returns the statistic and the p-value

SIGNIFICANCE_LEVEL = 0.05
RESAMPLE_COUNT = 2_000

_MIN_BOOTSTRAP_SIZE = 5
_MAX_SHAPIRO_WILK_SIZE = 5_000
_MAX_BATCH_VALUES = 2**22  # bounds the memory of the bootstrap


class ScoreSample(NamedTuple):
    """The scores of one agent, one per restart."""

    name: str
    values: Floats
    empty_reason: str = ""
    restart_indices: Sequence[int] = ()

    @property
    def size(self) -> int:
        return len(self.values)


@dataclasses.dataclass(frozen=True)
class IntervalEstimate:
    """A point estimate with its 95% confidence interval.

    Parameters
    ----------
    quantity : str
        What is estimated, such as "mean of forest-q".
    sizes : tuple of int
        The number of restarts in each sample.
    value : float or None
        The point estimate.
    interval : tuple of float, or None
        The lower and upper bound.
    note : str
        Why `value` or `interval` is None.
    """

    quantity: str
    sizes: tuple[int, ...]
    value: float | None = None
    interval: tuple[float, float] | None = None
    note: str = ""

    @property
    def formatted_value(self) -> str:
        """The value and interval, to three significant digits of the larger bound, or more for a narrow interval."""
        if self.value is None:
            return "-"
        low, high = self.interval or (self.value, self.value)
        magnitude = min(max(abs(low), abs(high)), 10 * (high - low) or math.inf) or 1
        value, *bounds = (format_significant(number, magnitude, 3) for number in (self.value, low, high))
        return f"{value} ({' to '.join(bounds)})" if self.interval else value

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        sizes = format_sample_sizes(self)
        return f"The {self.quantity} is {self.formatted_value}, from {sizes} restarts. {self.note}".strip()


@dataclasses.dataclass(frozen=True)
class SignificanceResult:
    """The result of a hypothesis test.

    Parameters
    ----------
    test : str
        The name of the test.
    alternative : str
        The alternative hypothesis.
    sizes : tuple of int
        The number of restarts in each sample.
    statistic, p_value : float or None
        Both are None if the test is not applicable.
    note : str
        Why the test is not applicable.
    """

    test: str
    alternative: str
    sizes: tuple[int, ...]
    statistic: float | None = None
    p_value: float | None = None
    note: str = ""

    @property
    def is_significant(self) -> bool:
        return self.p_value is not None and self.p_value < SIGNIFICANCE_LEVEL

    @property
    def formatted_value(self) -> str:
        """The p-value, in scientific notation below 0.001."""
        if self.p_value is None:
            return "-"
        return f"{self.p_value:.3f}" if self.p_value >= 0.001 else f"{max(self.p_value, 1e-300):.1e}"

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        sizes = format_sample_sizes(self)
        return self.note or f"{self.test} that {self.alternative}: p = {self.formatted_value}, from {sizes} restarts."


def format_sample_sizes(result: IntervalEstimate | SignificanceResult) -> str:
    return " and ".join(f"{size:,}" for size in result.sizes)


def estimate_mean(sample: ScoreSample) -> IntervalEstimate:
    """Return the sample mean, with Student's t interval."""
    value = float(sample.values.mean()) if sample.size else None
    note = _explain_degenerate(2, "An interval", sample)
    interval = None if note else MeanEstimate(sample.values).interval
    return IntervalEstimate(f"mean of {sample.name}", (sample.size,), value, interval, note)


def estimate_interquartile_mean(sample: ScoreSample) -> IntervalEstimate:
    """Return the 25% trimmed mean, with a percentile bootstrap interval (Agarwal et al., 2021)."""
    statistic = functools.partial(stats.trim_mean, proportiontocut=0.25)
    note = _explain_degenerate(_MIN_BOOTSTRAP_SIZE, "A bootstrap", sample)
    return _run_bootstrap(f"interquartile mean of {sample.name}", statistic, note, sample)


def estimate_improvement_probability(first: ScoreSample, second: ScoreSample) -> IntervalEstimate:
    """Return P(X > Y) + P(X = Y) / 2 for scores X of `first` and Y of `second`, with a bootstrap interval."""

    def compute_win_rate(first_values: Floats, second_values: Floats) -> float:
        queries, reference = np.sort(first_values), np.sort(second_values)
        doubled_wins = reference.searchsorted(queries, "left") + reference.searchsorted(queries, "right")
        return float(doubled_wins.mean() / (2 * len(reference)))

    note = _explain_degenerate(_MIN_BOOTSTRAP_SIZE, "A bootstrap", first, second)
    if not note and compute_win_rate(first.values, second.values) in (0, 1):
        note = "If two agents' scores do not overlap, the bootstrap gives no interval."
    quantity = f"probability that {describe_alternative(first, second)}"
    return _run_bootstrap(quantity, compute_win_rate, note, first, second)


def estimate_mean_difference(first: ScoreSample, second: ScoreSample) -> IntervalEstimate:
    """Return the mean of `first` minus the mean of `second`, with Welch's interval."""
    quantity, sizes = f"mean of {first.name} minus that of {second.name}", (first.size, second.size)
    value = float(first.values.mean() - second.values.mean()) if all(sizes) else None
    if note := _explain_degenerate(2, "An interval", first, second):
        return IntervalEstimate(quantity, sizes, value, note=note)
    low, high = _compute_welch(first, second, "two-sided").confidence_interval(1 - SIGNIFICANCE_LEVEL)
    return IntervalEstimate(quantity, sizes, value, (float(low), float(high)))


def run_shapiro_wilk_test(sample: ScoreSample) -> SignificanceResult:
    """Return the Shapiro-Wilk test of the null hypothesis that the scores are normally distributed."""
    note = _explain_degenerate(3, "Shapiro-Wilk", sample, omitted="test of normality")
    if not note and sample.size > _MAX_SHAPIRO_WILK_SIZE:
        note = f"Shapiro-Wilk is not accurate beyond {_MAX_SHAPIRO_WILK_SIZE:,} restarts."
    return run_test("Shapiro-Wilk", f"{sample.name} is not normal", lambda: stats.shapiro(sample.values), note, sample)


def run_welch_t_test(first: ScoreSample, second: ScoreSample) -> SignificanceResult:
    """Return Welch's one-sided t-test, for the alternative that `first` has the higher mean."""
    note = _explain_degenerate(2, "A t-test", first, second, omitted="t-test")
    alternative = describe_alternative(first, second)
    return run_test("t-test", alternative, lambda: _compute_welch(first, second, "greater"), note, first, second)


def run_mann_whitney_test(first: ScoreSample, second: ScoreSample, *, two_sided: bool = False) -> SignificanceResult:
    """Return the Mann-Whitney U test, for the alternative that `first` scores higher or, if `two_sided`, differs."""
    note = explain_too_small(1, "Mann-Whitney U", first, second)
    if not note and is_constant(np.concatenate([first.values, second.values])):
        note = f"Every restart of {first.name} and {second.name} has the same score, so there is nothing to rank."
    compute = functools.partial(compute_mann_whitney, first.values, second.values, two_sided=two_sided)
    return run_test("Mann-Whitney U", describe_alternative(first, second, two_sided), compute, note, first, second)


def run_test(name: str, alternative: str, run: _TestFunction, note: str, *samples: ScoreSample) -> SignificanceResult:
    """Return the result of `run`, which is skipped if there is a `note` on why the test is not applicable."""
    statistic, p_value = (None, None) if note else map(float, run())
    return SignificanceResult(name, alternative, tuple(sample.size for sample in samples), statistic, p_value, note)


def compute_min_p_value(first_size: int, second_size: int) -> float:
    """Return the smallest two-sided Mann-Whitney p-value: the null probability that the samples do not overlap."""
    return 2 / float(special.comb(first_size + second_size, first_size))


def is_rejection_possible(first_size: int, second_size: int, test_count: int) -> bool:
    """Return whether the smallest p-value for these sample sizes is significant in a family of `test_count` tests."""
    p_value = compute_min_p_value(first_size, second_size)
    return bool(first_size and second_size) and p_value * test_count < SIGNIFICANCE_LEVEL


def compute_min_sample_size(test_count: int) -> int:
    """Return the smallest number of restarts per agent from which on `is_rejection_possible` is true."""
    return 1 + max(size for size in range(1, 50) if not is_rejection_possible(size, size, test_count))


def apply_holm_correction(tests: Sequence[SignificanceResult]) -> list[SignificanceResult]:
    """Return `tests` with p-values that are adjusted to control the family-wise error rate (Holm, 1979)."""
    ranked = sorted((test.p_value, index) for index, test in enumerate(tests) if test.p_value is not None)
    corrected, adjusted_p_value = list(tests), 0.0
    for rank, (p_value, index) in enumerate(ranked):
        adjusted_p_value = min(max(adjusted_p_value, (len(ranked) - rank) * p_value), 1.0)
        corrected[index] = dataclasses.replace(tests[index], p_value=adjusted_p_value)
    return corrected


def is_constant(values: Floats) -> bool:
    """Return whether all `values` are equal, to within rounding error."""
    return bool(np.ptp(values) <= 1e-12 * np.abs(values).max())


def describe_alternative(first: ScoreSample, second: ScoreSample, two_sided: bool = False) -> str:
    return f"{first.name} and {second.name} differ" if two_sided else f"{first.name} scores higher than {second.name}"


def explain_too_small(min_size: int, method: str, *samples: ScoreSample) -> str:
    """Return the note for a sample with fewer than `min_size` scores, or "" if there is no such sample."""
    smallest = min(samples, key=lambda sample: sample.size)
    note = f"{method} needs {min_size} or more restarts, and {smallest.name} has {smallest.size or 'none'}."
    return (smallest.empty_reason or note) if smallest.size < min_size else ""


def _explain_degenerate(min_size: int, method: str, *samples: ScoreSample, omitted: str = "interval") -> str:
    """Return the note for `samples` of which one is too small or all are constant, or "" otherwise."""
    note = explain_too_small(min_size, method, *samples)
    if not note and all(is_constant(sample.values) for sample in samples):
        return f"The scores of {' and '.join(sample.name for sample in samples)} do not vary, so there is no {omitted}."
    return note


def _compute_welch(first: ScoreSample, second: ScoreSample, alternative: str) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Precision loss")  # in the variance of a constant sample, which is 0 anyway
        return stats.ttest_ind(first.values, second.values, equal_var=False, alternative=alternative)


def _run_bootstrap(quantity: str, statistic: Callable[..., Any], note: str, *samples: ScoreSample) -> IntervalEstimate:
    """Return `statistic` of the samples' values, with a percentile bootstrap interval unless there is a `note`."""
    sizes, data = tuple(sample.size for sample in samples), [sample.values for sample in samples]
    value = float(statistic(*data)) if all(sizes) else None
    if note:
        return IntervalEstimate(quantity, sizes, value, note=note)
    batch_size = _MAX_BATCH_VALUES // sum(sizes) + 1
    result = stats.bootstrap(data, statistic, n_resamples=RESAMPLE_COUNT, batch=batch_size, method="percentile", rng=0)
    low, high = result.confidence_interval
    return IntervalEstimate(quantity, sizes, value, (float(low), float(high)))
