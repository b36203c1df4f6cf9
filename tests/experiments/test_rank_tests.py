import math

import numpy as np
import pytest
from scipy import stats

from qforest.experiments.rank_tests import compute_mann_whitney, compute_signed_rank

ENUMERATION = stats.PermutationMethod(n_resamples=np.inf)

parametrize_alternative = pytest.mark.parametrize("alternative", ["greater", "two-sided"])


@parametrize_alternative
@pytest.mark.parametrize("sizes", [(3, 3), (2, 7), (6, 4), (5, 5)])
@pytest.mark.parametrize("level_count", [2, 4, 1000])
def test_mann_whitney_matches_the_enumeration_of_all_permutations(alternative, sizes, level_count):
    rng = np.random.default_rng(level_count)
    first, second = (rng.integers(level_count, size=size).astype(float) for size in sizes)
    expected = stats.mannwhitneyu(first, second, alternative=alternative, method=ENUMERATION)
    assert compute_mann_whitney(first, second, two_sided=alternative == "two-sided") == pytest.approx(tuple(expected))


def test_mann_whitney_is_exact_for_two_constant_samples():
    assert compute_mann_whitney(np.full(3, 200.0), np.full(3, 8.0), two_sided=True) == pytest.approx((9, 0.1))


def test_mann_whitney_on_large_binary_samples_is_fishers_exact_test():
    first, second = np.repeat([1.0, 0.0], [800, 0]), np.repeat([1.0, 0.0], [596, 4])
    expected = stats.fisher_exact([[800, 0], [596, 4]], alternative="greater").pvalue
    _, p_value = compute_mann_whitney(first, second, two_sided=False)
    assert p_value == pytest.approx(expected)


@parametrize_alternative
@pytest.mark.parametrize("values", [(-2, -1, 0, 1, 2, 3), (-1, 1, 1), range(-300, 700)])
def test_signed_rank_matches_the_enumeration_of_all_signs(alternative, values):
    differences = np.random.default_rng(1).choice(values, 8).astype(float)
    expected = stats.wilcoxon(differences, alternative=alternative, method=ENUMERATION).pvalue
    _, p_value = compute_signed_rank(differences, two_sided=alternative == "two-sided")
    assert p_value == pytest.approx(expected)


def test_signed_rank_on_equal_magnitudes_is_the_sign_test():
    result = compute_signed_rank(np.repeat([1.0, -1.0, 0.0], [25, 15, 9]), two_sided=True)
    assert result == pytest.approx((10 * 41 / 2, stats.binomtest(25, 40).pvalue))


def test_large_samples_use_the_normal_approximation():
    first, second = np.random.default_rng(2).normal([[0.1], [0]], size=(2, 1000))
    u_statistic, u_p_value = compute_mann_whitney(first, second, two_sided=False)
    rank_sum, rank_p_value = compute_signed_rank(first - second, two_sided=False)
    u_score = (u_statistic - 1000**2 / 2) / math.sqrt(1000**2 * 2001 / 12)
    signed_rank_score = rank_sum / math.sqrt(1000 * 1001 * 2001 / 6)
    assert [u_p_value, rank_p_value] == pytest.approx(stats.norm.sf([u_score, signed_rank_score]), rel=0.01)
