import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from qforest.experiments.comparison import ComparisonResult
from tests.experiments.helpers import make_result_from_scores, make_series

SERIES = [make_series(label, 30) for label in "abcd"]


def compare_scores(*all_scores):
    """Return the comparison of one list of final scores per agent. A score of None is a failed restart."""
    return ComparisonResult([make_result_from_scores(SERIES[index], scores) for index, scores in enumerate(all_scores)])


@pytest.mark.parametrize(("count", "verdict_test"), [(5, stats.ttest_rel), (12, stats.wilcoxon)])
def test_paired_results_match_scipy(count, verdict_test):
    rng = np.random.default_rng(3)
    first, second = rng.normal(0, 80, count) + rng.normal([[0.8], [0]], size=(2, count))
    (pair,) = compare_scores(first, second).pairs
    assert pair.difference.p_value == pytest.approx(verdict_test(first, second).pvalue)
    assert pair.t_test.p_value == pytest.approx(stats.ttest_rel(first, second, alternative="greater").pvalue)
    assert pair.rank_test.p_value == pytest.approx(stats.wilcoxon(first, second, alternative="greater").pvalue)
    assert pair.mean_difference.interval == pytest.approx(stats.ttest_rel(first, second).confidence_interval())
    sign_test = stats.binomtest(int((first > second).sum()), count)
    assert pair.improvement.value == pytest.approx(sign_test.statistic)
    assert pair.improvement.interval == pytest.approx(sign_test.proportion_ci(method="wilson"))


def test_failed_restart_removes_only_its_own_pair():
    first, second = ([100.0 * index + offset for index in range(9)] for offset in (0, 3))
    first[0] = second[8] = None
    comparison = compare_scores(first, second)
    assert comparison.verdict == "b beats a (p = 0.016, 7 paired restarts)."
    assert comparison.pairs[0].mean_difference.value == -3
    assert comparison.to_json()["scoreboards"][0]["agents"][0]["restarts"] == list(range(2, 10))


def test_rounding_error_counts_as_a_tie():
    assert "same score in every restart" in compare_scores([0.1 + 0.2] * 10, [0.3] * 10).verdict


@pytest.mark.parametrize(("agent_count", "restart_count"), [(2, 4), (4, 5)])
@pytest.mark.parametrize(
    "draw_noise", [lambda rng, size: rng.normal(size=size), lambda rng, size: rng.integers(2, size=size)]
)
def test_false_positive_rate_is_controlled_with_few_restarts(agent_count, restart_count, draw_noise):
    rng, study_count = np.random.default_rng(4), 600 // agent_count
    studies = 50 * rng.integers(9, size=(study_count, 1, restart_count)) + draw_noise(
        rng, (study_count, agent_count, restart_count)
    )
    false_positive_count = sum(" beats " in compare_scores(*scores).verdict for scores in studies.astype(float))
    assert false_positive_count <= stats.binom.ppf(0.99, study_count, 0.05)


@given(*[st.lists(st.none() | st.integers(-2, 2).map(float), max_size=7)] * 2)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_any_scores_give_finite_values_or_a_note(first, second):
    (pair,) = compare_scores(first, second).pairs
    results = json.loads(json.dumps(pair.to_json(), allow_nan=False))
    for name in ("difference", "t_test", "rank_test", "mean_difference", "improvement"):
        assert (results[name].get("p_value", results[name].get("interval")) is None) == bool(results[name]["note"])
