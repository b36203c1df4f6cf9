import numpy as np
import pytest
from scipy import stats

from qforest import QForestError
from qforest.experiments.comparison import ComparisonResult
from tests.experiments.helpers import make_result_from_returns, make_result_from_scores, make_series

DISTRIBUTIONS = {
    "skewed": lambda rng, size: rng.lognormal(sigma=2, size=size),
    "censored": lambda rng, size: np.minimum(rng.normal(550, 150, size), 500),
}


def compare_scores(**scores):
    return ComparisonResult(
        [make_result_from_scores(make_series(label, len(values)), values) for label, values in scores.items()]
    )


@pytest.mark.parametrize(("agent_count", "distribution"), [*((2, name) for name in DISTRIBUTIONS), (3, "skewed")])
def test_false_positive_rate_matches_the_significance_level(agent_count, distribution):
    rng, study_count, restart_count = np.random.default_rng(0), 1000, 20
    all_series = [make_series(f"agent {index}", restart_count) for index in range(agent_count)]
    draw_scores = DISTRIBUTIONS[distribution]
    false_positive_count = 0
    for _ in range(study_count):
        results = [make_result_from_scores(series, draw_scores(rng, restart_count)) for series in all_series]
        false_positive_count += " beats " in ComparisonResult(results).verdict
    low, high = stats.binom.interval(0.99, study_count, 0.05)
    assert low <= false_positive_count <= high


def test_verdict_is_independent_of_the_agent_order():
    low, high = [1, 2, 3, 4, 5], [6, 7, 8, 9, 10]
    expected = "good beats bad (p = 0.008, 5 paired restarts)."  # 2 orderings of the 252
    assert compare_scores(good=high, bad=low).verdict == compare_scores(bad=low, good=high).verdict == expected


def test_holm_correction_counts_the_pairs_on_every_environment():
    scores = {"good": range(10, 15), "bad": range(5)}
    results = [
        make_result_from_scores(make_series(label, 5, env), scores[label])
        for env in ("first", "second")
        for label in scores
    ]
    assert ComparisonResult(results).verdict.splitlines() == [
        "first: good beats bad (p = 0.016, 5 paired restarts).",
        "second: good beats bad (p = 0.016, 5 paired restarts).",
    ]


def test_three_restarts_are_never_significant_even_with_a_constant_difference():
    comparison = compare_scores(good=[500] * 3, bad=[9] * 3)
    assert comparison.pairs[0].winner is None
    assert "each agent needs 4 or more" in comparison.verdict


def test_score_at_an_episode_is_the_mean_of_the_preceding_window():
    comparison = ComparisonResult([make_result_from_returns("a", [np.arange(1, 11), np.arange(11, 21)])], window=4)
    assert comparison.scores("a", episode=6).tolist() == [4.5, 14.5]
    assert comparison.scores("a", episode=2).tolist() == [1.5, 11.5]


def test_no_score_at_an_episode_unless_every_restart_reaches_it():
    comparison = ComparisonResult(
        [make_result_from_returns("a", [range(9), range(9), range(4)]), make_result_from_returns("b", [range(9)])],
        at=[5],
    )
    assert "In 1 of 3 restarts, a completed too few episodes" in comparison.metric_summaries[1].pairs[0].t_test.note
    with pytest.raises(QForestError, match="too few episodes"):
        comparison.scores("a", episode=5)
