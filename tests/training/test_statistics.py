import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from qforest.training.history import EvaluationRecord, History
from qforest.training.statistics import PairedDifference, estimate_linear_change
from qforest.training.trend import estimate_trend


@given(st.integers(0, 10**6), st.integers(3, 30))
def test_the_linear_change_and_its_interval_match_scipy(seed, count):
    generator = np.random.default_rng(seed)
    x, y = np.sort(generator.uniform(0, 1e5, count)), generator.normal(size=count)
    fit, (change, interval) = stats.linregress(x, y), estimate_linear_change(x, y)
    expected = stats.t.interval(0.95, count - 2, fit.slope, fit.stderr)
    assert np.array([change, *interval]) / np.ptp(x) == pytest.approx([fit.slope, *expected])


@pytest.mark.parametrize(
    ("curve", "direction"), [(lambda x: x, "rising"), (lambda x: np.minimum(x, 400), "flat"), (lambda x: -x, "falling")]
)
def test_the_trend_describes_the_second_half_of_training(curve, direction):
    history, steps = History(), np.arange(10, 1_001, 10)
    history.extend(curve(steps) + np.random.default_rng(0).normal(size=100), np.full(100, 10), steps)
    assert estimate_trend(history, 1_000)[0] == "training return"
    assert estimate_trend(history, 1_000).direction == direction


def test_the_evaluation_trend_ignores_seeds_that_only_later_evaluations_have():
    history = History()
    history.evaluations = [EvaluationRecord(steps, np.arange(steps // 100), {}) for steps in (500, 600, 800, 1_000)]
    assert estimate_trend(history, 1_000) == ("evaluation return", 0, (0, 0))
    assert estimate_trend(history, 1_200) is None


@pytest.mark.parametrize("probability", [1, 0.2, 0.05])
def test_the_paired_interval_covers_the_mean_of_rare_exponential_differences(probability):
    generator = np.random.default_rng(0)
    samples = generator.exponential(size=(1_000, 100)) * (generator.random((1_000, 100)) < probability)
    lows, highs = np.array([PairedDifference(sample).interval for sample in samples]).T
    assert 0.93 <= np.mean((lows <= probability) & (probability <= highs)) <= 0.985


@given(st.lists(st.integers(-100, 100), min_size=1, max_size=20, unique=True).filter(any))
def test_the_paired_interval_of_a_symmetric_sample_is_students(values):
    sample = 7.0 + np.concat([values, np.negative(values)])
    assert PairedDifference(sample).interval == pytest.approx(stats.ttest_1samp(sample, 0).confidence_interval())
