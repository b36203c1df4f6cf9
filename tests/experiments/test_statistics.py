import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from qforest.experiments import statistics
from qforest.experiments.statistics import IntervalEstimate, ScoreSample, SignificanceResult

score_lists = st.lists(st.integers(-3, 3).map(float) | st.floats(-1e9, 1e9, width=32), max_size=8)


def make_sample(name, values):
    return ScoreSample(name, np.array(values, float))


def test_welch_t_test_is_one_sided_and_matches_its_closed_form():
    # Both variances are 2, so t = 3 / √2 on 2 degrees of freedom, where the tail is (1 − t / √(2 + t²)) / 2.
    high, low, t = make_sample("high", [4, 6]), make_sample("low", [1, 3]), 3 / math.sqrt(2)
    result = statistics.run_welch_t_test(high, low)
    assert (result.statistic, result.p_value) == pytest.approx((t, (1 - t / math.sqrt(2 + t * t)) / 2))
    assert statistics.run_welch_t_test(low, high).p_value == pytest.approx(1 - result.p_value)
    assert str(result) == "t-test that high scores higher than low: p = 0.084, from 2 and 2 restarts."


def test_mean_difference_has_welchs_interval():
    result = statistics.estimate_mean_difference(make_sample("a", [4, 6]), make_sample("b", [1, 3]))
    margin = stats.t.ppf(0.975, 2) * math.sqrt(2)
    assert (result.value, *result.interval) == pytest.approx((3, 3 - margin, 3 + margin))


def test_mann_whitney_p_value_is_exact():
    high, low = make_sample("high", [5, 6, 7, 8]), make_sample("low", [1, 2, 3])
    result = statistics.run_mann_whitney_test(high, low)
    assert (result.statistic, result.p_value, result.sizes) == (12, pytest.approx(1 / math.comb(7, 3)), (4, 3))
    assert statistics.run_mann_whitney_test(low, high).p_value == 1
    assert statistics.run_mann_whitney_test(low, high, two_sided=True).p_value == pytest.approx(2 / math.comb(7, 3))


def test_shapiro_wilk_matches_the_published_example():
    weights = make_sample("weights", [148, 154, 158, 160, 161, 162, 166, 170, 182, 195, 236])
    result = statistics.run_shapiro_wilk_test(weights)
    assert result.statistic == pytest.approx(0.79, abs=0.005)
    assert result.p_value < 0.01


def test_interquartile_mean_ignores_the_outer_quartiles():
    assert statistics.estimate_interquartile_mean(make_sample("a", [-1e9, 0, 1, 2, 3, 6, 7, 1e9])).value == 3


def test_bootstrap_interval_matches_the_asymptotic_width():
    # For a uniform variable, the interquartile mean of n draws has variance 1 / 6n.
    low, high = statistics.estimate_interquartile_mean(make_sample("a", np.linspace(0, 1, 400))).interval
    assert (high - low) / 2 == pytest.approx(1.96 / math.sqrt(6 * 400), rel=0.07)
    assert low < 0.5 < high


def test_improvement_probability_interval_matches_the_null_variance():
    # For two samples of n from one distribution, its variance is (2n + 1) / 12n².
    values = np.linspace(0, 1, 200)
    low, high = statistics.estimate_improvement_probability(make_sample("a", values), make_sample("b", values)).interval
    assert (high - low) / 2 == pytest.approx(1.96 * math.sqrt(401 / 12) / 200, rel=0.07)


@given(score_lists.filter(len), score_lists.filter(len))
def test_improvement_probability_is_the_fraction_of_pairs_with_a_higher_score(first_scores, second_scores):
    expected = np.mean([(x > y) + (x == y) / 2 for x in first_scores[:4] for y in second_scores])
    first, second = make_sample("a", first_scores[:4]), make_sample("b", second_scores)
    assert statistics.estimate_improvement_probability(first, second).value == pytest.approx(expected)


def correct_p_values(p_values):
    tests = [SignificanceResult("", "", (), 0, p_value) for p_value in p_values]
    return [test.p_value for test in statistics.apply_holm_correction(tests)]


def test_holm_scales_each_p_value_by_the_number_of_remaining_tests():
    assert correct_p_values([0.01, None, 0.04, 0.03, 0.005]) == pytest.approx([0.03, None, 0.06, 0.06, 0.02])


@given(st.lists(st.floats(0, 0.1), max_size=8))
def test_holm_matches_the_step_down_procedure(p_values):
    remaining = sorted(p_values)
    while remaining and remaining[0] * len(remaining) < 0.05:
        remaining.pop(0)
    pairs = zip(p_values, correct_p_values(p_values), strict=True)
    assert sorted(p_value for p_value, adjusted in pairs if adjusted >= 0.05) == remaining


def test_min_sample_size_for_one_test_is_four():
    assert 2 / math.comb(6, 3) > 0.05 > 2 / math.comb(8, 4)
    assert statistics.compute_min_sample_size(1) == 4


@given(score_lists, score_lists)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_any_samples_give_finite_values_or_a_note(first_scores, second_scores):
    first, second = make_sample("a", first_scores), make_sample("b", second_scores)
    for result in [
        statistics.estimate_mean(first),
        statistics.estimate_interquartile_mean(first),
        statistics.run_shapiro_wilk_test(first),
        statistics.run_welch_t_test(first, second),
        statistics.run_mann_whitney_test(first, second),
        statistics.estimate_mean_difference(first, second),
    ]:
        json.dumps(result.to_json(), allow_nan=False)
        is_complete = (result.interval if isinstance(result, IntervalEstimate) else result.p_value) is not None
        assert is_complete != bool(result.note)


@pytest.mark.parametrize(
    ("result", "note"),
    [
        (
            statistics.run_shapiro_wilk_test(make_sample("a", [1, 2])),
            "Shapiro-Wilk needs 3 or more restarts, and a has 2.",
        ),
        (statistics.run_shapiro_wilk_test(make_sample("a", [0.1 + 0.2, 0.3, 0.3])), "The scores of a do not vary"),
        (
            statistics.run_welch_t_test(make_sample("a", [500] * 5), make_sample("b", [9] * 5)),
            "The scores of a and b do not vary",
        ),
        (statistics.run_mann_whitney_test(make_sample("a", [500] * 5), make_sample("b", [500] * 5)), "nothing to rank"),
        (statistics.estimate_mean(make_sample("a", [])), "a has none"),
    ],
)
def test_constant_or_small_sample_gets_a_note(result, note):
    assert note in str(result)


@pytest.mark.parametrize(
    ("value", "interval", "expected"),
    [
        (-0.15012, (-0.1701, -0.1302), "-0.150 (-0.170 to -0.130)"),
        (499.96, (499.81, 500.11), "499.96 (499.81 to 500.11)"),
        (12345.6, None, "12,346"),
    ],
)
def test_formatted_precision_follows_the_magnitude_and_interval_width(value, interval, expected):
    assert IntervalEstimate("", (), value, interval).formatted_value == expected
