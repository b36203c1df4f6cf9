"""The claims of Min and Elliott's supplement, and our hypotheses on ForestQ.

Each claim type runs hypothesis tests on the agents' scores, and returns "holds", "contradicted" or "open".
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from qforest.experiments import statistics
from qforest.experiments.reproduce.paper import design
from qforest.experiments.reproduce.paper.design import N_EPISODES, N_RESTARTS, TESTED_EPISODES, WINDOW, ExperimentArm
from qforest.experiments.restart import RestartResult
from qforest.experiments.results import ScoreMetric, SeriesResult, TrainingReturn
from qforest.experiments.statistics import IntervalEstimate, ScoreSample, SignificanceResult, format_sample_sizes

ClaimStatus = Literal["holds", "contradicted", "open"]
TwoSampleTest = Callable[[ScoreSample, ScoreSample], SignificanceResult]
type LabeledClaims = dict[str, HigherScoreClaim | BestSettingClaim | RangeClaim | NormalityClaim]  # by statement

LUNAR_LANDER_THRESHOLD = 200  # Gymnasium's threshold

CLAIM_CRITERIA = (
    "That one learner scores higher holds if the paper's one-sided test rejects at 5%, and is contradicted if the "
    "test of the opposite does. That a setting is the best holds if it beats every other by a t-test, and is "
    "contradicted if one beats it after Holm's correction. A claim about a level holds if the 95% interval lies "
    "inside the stated range, and is contradicted if it lies outside. A claim that a test finds nothing is "
    f"contradicted if it does find something, and holds only with the paper's {N_RESTARTS} restarts. All else is open. "
    "No correction is made for the number of claims."
)


@dataclasses.dataclass(frozen=True)
class ArmResults:
    by_label: Mapping[str, SeriesResult]

    def get_scores(self, arm: ExperimentArm, metric: ScoreMetric) -> ScoreSample:
        return self.by_label[arm.label].compute_scores(metric)

    def get_scores_at(self, arm: ExperimentArm, episode: int) -> ScoreSample:
        return self.get_scores(arm, TrainingReturn(episode, WINDOW))


class ClaimVerdict(NamedTuple):
    measured: str
    status: ClaimStatus


_UNMEASURED = ClaimVerdict("Not measured in this run.", "open")


class HigherScoreClaim(NamedTuple):
    """`first` scores higher than `second` at `episode` or, if not `is_significant`, `test` does not reject."""

    first: ExperimentArm
    second: ExperimentArm
    episode: int
    test: TwoSampleTest
    is_significant: bool = True

    def evaluate_claim(self, arm_results: ArmResults) -> ClaimVerdict:
        first = arm_results.get_scores_at(self.first, self.episode)
        second = arm_results.get_scores_at(self.second, self.episode)
        if not (first.size and second.size):
            return _UNMEASURED
        result = self.test(first, second)
        measured = _format_estimate("Lead", statistics.estimate_mean_difference(first, second), result)
        if self.is_significant:
            return ClaimVerdict(measured, _get_status(result.is_significant, self.test(second, first).is_significant))
        holds = not result.is_significant and _has_paper_sample_size(first, second)
        return ClaimVerdict(measured, _get_status(holds, result.is_significant))


class BestSettingClaim(NamedTuple):
    """At the last episode, the highest-scoring arm of `candidates` is in `claimed`."""

    claimed: Sequence[ExperimentArm]
    candidates: Sequence[ExperimentArm]

    def evaluate_claim(self, arm_results: ArmResults) -> ClaimVerdict:
        samples = {arm.label: arm_results.get_scores_at(arm, N_EPISODES) for arm in self.candidates}
        if not all(sample.size for sample in samples.values()):
            return _UNMEASURED
        ranked = sorted(samples.values(), key=lambda sample: -sample.values.mean())
        labels = [arm.label for arm in self.claimed]
        claimed = [sample for sample in ranked if sample.name in labels]
        others = [sample for sample in ranked if sample.name not in labels]
        is_highest = all(statistics.run_welch_t_test(claimed[0], other).is_significant for other in others)
        adjusted_tests = (
            statistics.apply_holm_correction([statistics.run_welch_t_test(other, sample) for other in others])
            for sample in claimed
        )
        is_outperformed = all(any(test.is_significant for test in tests) for tests in adjusted_tests)
        rank = 1 + [sample.name for sample in ranked].index(claimed[0].name)
        difference = _format_estimate(
            f"Lead over {others[0].name}:", statistics.estimate_mean_difference(claimed[0], others[0])
        )
        return ClaimVerdict(f"Place {rank} of {len(ranked)}. {difference}", _get_status(is_highest, is_outperformed))


class RangeClaim(NamedTuple):
    arm: ExperimentArm
    metric: ScoreMetric
    low: float = -math.inf
    high: float = math.inf

    def evaluate_claim(self, arm_results: ArmResults) -> ClaimVerdict:
        estimate = statistics.estimate_mean(arm_results.get_scores(self.arm, self.metric))
        if estimate.value is None:
            return _UNMEASURED
        low, high = estimate.interval or (-math.inf, math.inf)
        status = _get_status(self.low < low and high < self.high, high < self.low or self.high < low)
        return ClaimVerdict(_format_estimate("Mean", estimate), status)


class NormalityClaim(NamedTuple):
    """The scores of all `arms` at all `episodes` are normal or, if not `is_normal`, none of them are."""

    arms: Sequence[ExperimentArm]
    episodes: Sequence[int]
    is_normal: bool

    def evaluate_claim(self, arm_results: ArmResults) -> ClaimVerdict:
        samples = [arm_results.get_scores_at(arm, episode) for arm in self.arms for episode in self.episodes]
        if not all(sample.size for sample in samples):
            return _UNMEASURED
        tests = [statistics.run_shapiro_wilk_test(sample) for sample in samples]
        p_values = "; ".join(f"{test.formatted_value} from {format_sample_sizes(test)}" for test in tests)
        measured = next((test.note for test in tests if test.note), f"Shapiro-Wilk p: {p_values} restarts.")
        if not self.is_normal:
            return ClaimVerdict(measured, _get_status(all(test.is_significant for test in tests), False))
        is_refuted = any(test.is_significant for test in statistics.apply_holm_correction(tests))
        holds = not any(test.is_significant for test in tests) and _has_paper_sample_size(*samples)
        return ClaimVerdict(measured, _get_status(holds, is_refuted))


class ForgettingMetric:
    """The mean return of the best window of `WINDOW` episodes, minus that of the last window.

    Odd episodes select the best window and even ones estimate it, which avoids maximization bias.
    """

    name = description = "the fall from its best hundred episodes to its last"

    def compute_score(self, restart: RestartResult) -> float | None:
        if len(restart.episodes) < N_EPISODES:
            return None
        selection_means, held_out_means = (
            restart.episodes["return"][:N_EPISODES].reshape(-1, WINDOW // 2, 2).mean(axis=1).T
        )
        return float(held_out_means[np.argmax(selection_means)] - held_out_means[-1])


def list_blackjack_claims() -> LabeledClaims:
    test = statistics.run_welch_t_test
    rl_orf, dqn = design.BLACKJACK.rl_orf_arm, design.BLACKJACK.dqn_arm
    rl_orf_grid, dqn_grid = design.BLACKJACK.rl_orf_grid, design.BLACKJACK.dqn_grid
    widest_arms = [arm for arm in dqn_grid if arm.settings["width"] == 128]
    return {
        "Figure 1: a 128×128 network is the best DQN at episode 1,000.": BestSettingClaim(widest_arms, dqn_grid),
        "Figure 2: η 32 with expansion is the best RL-ORF at episode 1,000.": BestSettingClaim([rl_orf], rl_orf_grid),
        **_make_level_claims(3, "RL-ORF", rl_orf, {300: -0.15, 1000: -0.065}, margin=0.04),
        **_make_level_claims(3, "DQN", dqn, {300: -0.15, 1000: -0.15}, margin=0.04),
        "Table 1: the scores of both are normal.": NormalityClaim([dqn, rl_orf], TESTED_EPISODES, is_normal=True),
        "Table 2: RL-ORF is not found to beat DQN at episode 300.": HigherScoreClaim(
            rl_orf, dqn, 300, test, is_significant=False
        ),
        "Table 2: RL-ORF beats DQN at episode 1,000.": HigherScoreClaim(rl_orf, dqn, 1000, test),
    }


def list_cartpole_claims() -> LabeledClaims:
    test = statistics.run_mann_whitney_test
    rl_orf, dqn, unexpanded = design.CARTPOLE.rl_orf_arm, design.CARTPOLE.dqn_arm, design.UNEXPANDED_ARM
    rl_orf_grid, dqn_grid = design.CARTPOLE.rl_orf_grid, design.CARTPOLE.dqn_grid
    return {
        "Figure 4: 128×128 with α 0.005 is the best DQN.": BestSettingClaim([dqn], dqn_grid),
        "Figure 5: η 256 with expansion is the best RL-ORF at episode 1,000.": BestSettingClaim([rl_orf], rl_orf_grid),
        **_make_level_claims(6, "RL-ORF", rl_orf, {300: 185, 1000: 150}, margin=30),
        **_make_level_claims(6, "DQN", dqn, {300: 150, 1000: 125}, margin=30),
        "Table 3: RL-ORF's scores are not normal.": NormalityClaim(
            [rl_orf, unexpanded], TESTED_EPISODES, is_normal=False
        ),
        "Table 4: expansion is not found to help at episode 300.": HigherScoreClaim(
            rl_orf, unexpanded, 300, test, is_significant=False
        ),
        "Table 4: expansion helps at episode 1,000.": HigherScoreClaim(rl_orf, unexpanded, 1000, test),
        "Table 5: DQN's scores are not normal.": NormalityClaim([dqn], TESTED_EPISODES, is_normal=False),
        "Table 6: RL-ORF beats DQN at episode 300.": HigherScoreClaim(rl_orf, dqn, 300, test),
        "Table 6: RL-ORF beats DQN at episode 1,000.": HigherScoreClaim(rl_orf, dqn, 1000, test),
    }


def list_lunar_lander_claims() -> LabeledClaims:
    test = statistics.run_mann_whitney_test
    rl_orf, dqn = design.LUNAR_LANDER.rl_orf_arm, design.LUNAR_LANDER.dqn_arm
    return {
        **_make_lunar_lander_claims("RL-ORF", rl_orf, level=-245),
        **_make_lunar_lander_claims("DQN", dqn, level=-115),
        "Figure 7: DQN beats RL-ORF at episode 300.": HigherScoreClaim(dqn, rl_orf, 300, test),
        "Figure 7: DQN beats RL-ORF at episode 1,000.": HigherScoreClaim(dqn, rl_orf, 1000, test),
    }


def list_forest_q_claims(experiment: design.ExperimentDesign, test: TwoSampleTest) -> LabeledClaims:
    return {
        f"ForestQ beats {name} at episode {episode:,}.": HigherScoreClaim(design.FOREST_Q, baseline, episode, test)
        for episode in TESTED_EPISODES
        for name, baseline in (("RL-ORF", experiment.rl_orf_arm), ("DQN", experiment.dqn_arm))
    }


def _make_level_claims(
    figure: int, name: str, arm: ExperimentArm, levels: Mapping[int, float], margin: float
) -> LabeledClaims:
    """Return a claim per episode in `levels`, a published curve. `margin` covers its noise and the reading error."""
    return {
        f"Figure {figure}: {name} scores about {level} at episode {episode:,} (taken as ±{margin}).": RangeClaim(
            arm, TrainingReturn(episode, WINDOW), level - margin, level + margin
        )
        for episode, level in levels.items()
    }


def _make_lunar_lander_claims(name: str, arm: ExperimentArm, level: int) -> LabeledClaims:
    unsolved_claim = RangeClaim(arm, TrainingReturn(N_EPISODES, WINDOW), high=LUNAR_LANDER_THRESHOLD)
    level_claim = RangeClaim(arm, TrainingReturn(N_EPISODES, N_EPISODES), level - 50, level + 50)
    return {
        f"Figure 7: {name} does not do well (taken as ending below {LUNAR_LANDER_THRESHOLD}).": unsolved_claim,
        f"Figure 7: {name} forgets (taken as ending below its best).": RangeClaim(arm, ForgettingMetric(), low=0),
        f"Figure 7: {name} scores about {level} (taken as ±50, over the whole run).": level_claim,
    }


def _get_status(holds: bool, is_contradicted: bool) -> ClaimStatus:
    return "holds" if holds else "contradicted" if is_contradicted else "open"


def _has_paper_sample_size(*samples: ScoreSample) -> bool:
    return all(sample.size >= N_RESTARTS for sample in samples)


def _format_estimate(label: str, estimate: IntervalEstimate, test: SignificanceResult | None = None) -> str:
    p_value = f", {test.test} p = {test.formatted_value}" if test and test.p_value is not None else ""
    return f"{label} {estimate.formatted_value}{p_value}, from {format_sample_sizes(estimate)} restarts."
