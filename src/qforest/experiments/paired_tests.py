"""Confidence intervals and hypothesis tests on the scores of two agents that share their evaluation seeds."""

import dataclasses
import functools
import math

import numpy as np
from scipy import stats

from qforest._core.arrays import Floats
from qforest.experiments import statistics
from qforest.experiments.rank_tests import compute_signed_rank
from qforest.experiments.statistics import SIGNIFICANCE_LEVEL, IntervalEstimate, ScoreSample, SignificanceResult


class PairedSamples:
    """The scores of the restarts that both agents finished.

    They are matched by restart index, so a failed restart removes one pair and shifts no other.
    """

    def __init__(self, first: ScoreSample, second: ScoreSample) -> None:
        _, *indices = np.intersect1d(first.restart_indices, second.restart_indices, return_indices=True)
        first_values, second_values = first.values[indices[0]], second.values[indices[1]]
        self._samples = first._replace(values=first_values), second._replace(values=second_values)
        self._sizes = len(first_values), len(second_values)
        # Rounding error is set to 0, or a rank test would count its sign.
        is_tie = np.isclose(first_values, second_values, rtol=1e-12, atol=0)
        self._differences: Floats = np.where(is_tie, 0.0, first_values - second_values)
        self._names = f"{first.name} and {second.name}"

    @property
    def is_testable(self) -> bool:
        """Whether the scores differ in at least one pair."""
        return bool(self._differences.any())

    def estimate_difference(self) -> IntervalEstimate:
        """Return the mean of the first score minus the second, with Student's t interval."""
        estimate = statistics.estimate_mean(ScoreSample("", self._differences))
        quantity = f"mean of {self._samples[0].name} minus that of {self._samples[1].name}"
        return dataclasses.replace(estimate, quantity=quantity, sizes=self._sizes, note=self._explain_no_variance())

    def estimate_improvement(self) -> IntervalEstimate:
        """Return the fraction of pairs with a higher first score, a tie counting half, with Wilson's interval."""
        quantity = f"probability that {statistics.describe_alternative(*self._samples)}"
        if note := statistics.explain_too_small(1, "A comparison", *self._samples):
            return IntervalEstimate(quantity, self._sizes, note=note)
        fraction = float(np.sign(self._differences).mean() + 1) / 2
        weight = stats.norm.isf(SIGNIFICANCE_LEVEL / 2) ** 2 / len(self._differences)  # z² / n
        margin = math.sqrt(weight * (fraction * (1 - fraction) + weight / 4))
        low, high = (float((fraction + weight / 2 + offset) / (1 + weight)) for offset in (-margin, margin))
        return IntervalEstimate(quantity, self._sizes, fraction, (max(low, 0.0), min(high, 1.0)))

    def run_t_test(self, *, two_sided: bool = False) -> SignificanceResult:
        """Return the paired t-test, for the alternative that the first mean is higher or, if `two_sided`, differs."""
        direction = "two-sided" if two_sided else "greater"
        run = functools.partial(stats.ttest_1samp, self._differences, 0, alternative=direction)
        alternative = statistics.describe_alternative(*self._samples, two_sided)
        return statistics.run_test("Paired t-test", alternative, run, self._explain_no_variance(), *self._samples)

    def run_signed_rank_test(self, *, two_sided: bool = False) -> SignificanceResult:
        """Return Wilcoxon's signed-rank test, for the same alternatives as `run_t_test`."""
        note = statistics.explain_too_small(1, "A paired test", *self._samples)
        if not note and not self.is_testable:
            note = f"{self._names} have the same score in every restart."
        run = functools.partial(compute_signed_rank, self._differences, two_sided=two_sided)
        alternative = statistics.describe_alternative(*self._samples, two_sided)
        return statistics.run_test("Wilcoxon signed-rank", alternative, run, note, *self._samples)

    def run_verdict_test(self, test_count: int) -> SignificanceResult:
        """Return the two-sided test for a family of `test_count` tests. A positive statistic favors the first agent.

        It is the signed-rank test, unless its smallest p-value, 2 / 2ⁿ for n pairs, is too large to ever reject.
        Then it is the t-test, whose p-value is bounded below by the null probability that two samples of this size do
        not overlap, because a few bimodal scores often have equal differences and so an infinite t statistic.
        """
        if not self.is_testable or 2 * 0.5 ** len(self._differences) * test_count < SIGNIFICANCE_LEVEL:
            return self.run_signed_rank_test(two_sided=True)
        test = self.run_t_test(two_sided=True)
        statistic = float(np.sign(self._differences[0])) if test.statistic is None else test.statistic
        p_value = max(test.p_value or 0, statistics.compute_min_p_value(*self._sizes))
        return dataclasses.replace(test, statistic=statistic, p_value=p_value, note="")

    def _explain_no_variance(self) -> str:
        """Return the note on why the differences have no sample variance, or "" if they have one."""
        note = statistics.explain_too_small(2, "A paired interval or t-test", *self._samples)
        if not note and statistics.is_constant(self._differences):
            return f"The difference between {self._names} does not vary, so there is no interval or t-test."
        return note
