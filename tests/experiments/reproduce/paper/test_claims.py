import numpy as np
import pytest
from scipy import stats

from qforest.experiments.reproduce.paper.claims import (
    ArmResults,
    BestSettingClaim,
    ForgettingMetric,
    HigherScoreClaim,
    NormalityClaim,
    RangeClaim,
)
from qforest.experiments.reproduce.paper.design import ExperimentArm
from qforest.experiments.results import TrainingReturn
from qforest.experiments.statistics import run_mann_whitney_test, run_welch_t_test
from tests.experiments.helpers import make_restart, make_result_from_returns

A, B, C = (ExperimentArm(label, "random", {}) for label in "abc")


def make_scores(center, restarts=10, distribution=stats.norm):
    """Return evenly spaced quantiles of `distribution` plus `center`: a sample with no sampling noise."""
    return center + distribution.ppf((np.arange(restarts) + 0.5) / restarts)


def make_arm_results(episodes=1000, **scores):
    constant_returns = {
        label: np.repeat(np.array(values)[:, None], episodes, axis=1) for label, values in scores.items()
    }
    return ArmResults({label: make_result_from_returns(label, returns) for label, returns in constant_returns.items()})


@pytest.mark.parametrize("test", [run_welch_t_test, run_mann_whitney_test])
@pytest.mark.parametrize(("difference", "status"), [(3, "holds"), (-3, "contradicted"), (0.1, "open")])
def test_a_higher_score_claim_follows_the_one_sided_test(test, difference, status):
    verdict = HigherScoreClaim(A, B, 300, test).evaluate_claim(
        make_arm_results(a=make_scores(difference), b=make_scores(0))
    )
    assert verdict.status == status
    assert verdict.measured.startswith(f"Lead {difference:.2f} (")
    assert verdict.measured.endswith("from 10 and 10 restarts.")


@pytest.mark.parametrize(
    ("difference", "restarts", "status"), [(0, 100, "holds"), (0, 10, "open"), (3, 10, "contradicted")]
)
def test_a_claim_of_no_significance_holds_only_at_the_papers_sample_size(difference, restarts, status):
    claim = HigherScoreClaim(A, B, 300, run_welch_t_test, is_significant=False)
    assert (
        claim.evaluate_claim(make_arm_results(a=make_scores(difference, restarts), b=make_scores(0, restarts))).status
        == status
    )


@pytest.mark.parametrize(
    ("claimed_arms", "centers", "status"),
    [
        ([A], (3, 0, 0), "holds"),
        ([A], (3, 2.9, 0), "open"),
        ([A], (3, 6, 0), "contradicted"),
        ([A, B], (0, 6, 3), "holds"),
        ([A, B], (0, 3, 3.1), "open"),
        ([A, B], (0, 3, 6), "contradicted"),
    ],
)
def test_a_best_setting_claim_requires_a_higher_score_than_every_other_setting(claimed_arms, centers, status):
    results = make_arm_results(**{label: make_scores(center) for label, center in zip("abc", centers, strict=True)})
    assert BestSettingClaim(claimed_arms, [A, B, C]).evaluate_claim(results).status == status


@pytest.mark.parametrize(
    ("scores", "status"),
    [(make_scores(5), "holds"), (make_scores(7), "open"), (make_scores(9), "contradicted"), ([5], "open")],
)
def test_a_range_claim_follows_the_confidence_interval(scores, status):
    assert RangeClaim(A, TrainingReturn(1000, 100), 3, 7).evaluate_claim(make_arm_results(a=scores)).status == status


@pytest.mark.parametrize(
    ("is_normal", "scores", "status"),
    [
        (True, make_scores(0, 100), "holds"),
        (True, make_scores(0, 10), "open"),
        (True, make_scores(0, 100, stats.expon), "contradicted"),
        (False, make_scores(0, 100, stats.expon), "holds"),
        (False, make_scores(0, 100), "open"),
        (False, [1, 2], "open"),
    ],
)
def test_a_normality_claim_follows_shapiro_wilk(is_normal, scores, status):
    assert NormalityClaim([A], [300, 1000], is_normal).evaluate_claim(make_arm_results(a=scores)).status == status


@pytest.mark.parametrize(
    "claim",
    [
        HigherScoreClaim(A, B, 1000, run_welch_t_test),
        BestSettingClaim([A], [A, B]),
        RangeClaim(A, ForgettingMetric()),
        NormalityClaim([A], [1000], False),
    ],
)
def test_claims_about_an_episode_that_was_not_reached_stay_open(claim):
    verdict = claim.evaluate_claim(make_arm_results(episodes=300, a=make_scores(9), b=make_scores(0)))
    assert (verdict.status, verdict.measured[:12]) == ("open", "Not measured")


def test_the_forgetting_metric_measures_a_drop_and_is_unbiased_on_noise():
    assert ForgettingMetric().compute_score(make_restart(0, np.repeat([0, 1, 9, 8, 7, 6, 5, 4, 3, 2], 100))) == 7
    drops = [
        ForgettingMetric().compute_score(make_restart(0, noise))
        for noise in np.random.default_rng(0).normal(size=(400, 1000))
    ]
    assert stats.ttest_1samp(drops, 0).pvalue > 0.01
