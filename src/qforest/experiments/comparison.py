"""The statistics of a study: a summary per agent, tests per pair of agents, and a Holm-corrected verdict."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

from qforest._core.arrays import Floats
from qforest._core.exceptions import QForestError, make_unknown_name_error
from qforest.experiments import statistics
from qforest.experiments.paired_tests import PairedSamples
from qforest.experiments.results import (
    FinalPolicyMetric,
    FinalPolicyReturn,
    ScoreMetric,
    SeriesResult,
    TrainingReturn,
    describe_reuse,
)
from qforest.experiments.specs import format_count
from qforest.experiments.statistics import IntervalEstimate, ScoreSample, SignificanceResult


@dataclasses.dataclass(frozen=True, eq=False)
class AgentSummary:
    """The summary statistics of one agent's scores on one environment."""

    result: SeriesResult
    sample: ScoreSample

    @functools.cached_property
    def mean(self) -> IntervalEstimate:
        return statistics.estimate_mean(self.sample)

    @functools.cached_property
    def interquartile_mean(self) -> IntervalEstimate:
        return statistics.estimate_interquartile_mean(self.sample)

    @functools.cached_property
    def shapiro_wilk(self) -> SignificanceResult:
        return statistics.run_shapiro_wilk_test(self.sample)

    def to_json(self) -> dict[str, Any]:
        return {
            "env": self.result.env,
            "agent": self.result.agent,
            "scores": self.sample.values.tolist(),
            "restarts": [index + 1 for index in self.sample.restart_indices],
        } | _serialize_statistics(self, "mean", "interquartile_mean", "shapiro_wilk")


@dataclasses.dataclass(frozen=True, eq=False)
class PairwiseComparison:
    """The estimates and tests for two agents on one environment.

    The alternative hypothesis of each one-sided test is that `first` scores higher than `second`.

    Parameters
    ----------
    env : str
        The label of the environment.
    first, second : ScoreSample
        The scores of the two agents.
    difference : SignificanceResult
        The two-sided test behind the verdict, with Holm's correction.
    test_count : int
        The number of tests in that correction.
    paired : PairedSamples or None
        None for training returns, since the agents' training seeds differ.
    """

    env: str
    first: ScoreSample
    second: ScoreSample
    difference: SignificanceResult
    test_count: int
    paired: PairedSamples | None

    @functools.cached_property
    def mean_difference(self) -> IntervalEstimate:
        """The mean score of `first` minus that of `second`."""
        if self.paired:
            return self.paired.estimate_difference()
        return statistics.estimate_mean_difference(self.first, self.second)

    @functools.cached_property
    def improvement(self) -> IntervalEstimate:
        """The probability that a restart of `first` scores higher than a restart of `second`."""
        if self.paired:
            return self.paired.estimate_improvement()
        return statistics.estimate_improvement_probability(self.first, self.second)

    @functools.cached_property
    def t_test(self) -> SignificanceResult:
        """The one-sided paired t-test, or Welch's if the scores are unpaired."""
        return self.paired.run_t_test() if self.paired else statistics.run_welch_t_test(self.first, self.second)

    @functools.cached_property
    def mann_whitney(self) -> SignificanceResult:
        """The one-sided Mann-Whitney U test, which ignores any pairing."""
        return statistics.run_mann_whitney_test(self.first, self.second)

    @functools.cached_property
    def rank_test(self) -> SignificanceResult:
        """The one-sided Wilcoxon signed-rank test, or `mann_whitney` if the scores are unpaired."""
        return self.paired.run_signed_rank_test() if self.paired else self.mann_whitney

    @property
    def has_enough_restarts(self) -> bool:
        """Whether the sample sizes allow a significant result after the correction."""
        first_size, second_size = self.difference.sizes
        return statistics.is_rejection_possible(first_size, second_size, self.test_count)

    @property
    def winner(self) -> str | None:
        """The label of the agent that scores significantly higher, or None."""
        if not (self.difference.is_significant and self.has_enough_restarts):
            return None
        null_statistic = 0 if self.paired else self.first.size * self.second.size / 2
        return self.first.name if (self.difference.statistic or 0) > null_statistic else self.second.name

    def get_other_agent(self, agent: str) -> str:
        """Return the label of the agent that is compared with `agent`."""
        return self.second.name if agent == self.first.name else self.first.name

    @property
    def formatted_sizes(self) -> str:
        """The number of pairs of restarts, or both sample sizes if the scores are unpaired."""
        return f"{self.difference.sizes[0]:,}" if self.paired else statistics.format_sample_sizes(self.difference)

    @property
    def verdict(self) -> str:
        """The conclusion of the two-sided test, as a sentence."""
        unit = "paired restarts" if self.paired else "restarts"
        evidence = f"(p = {self.difference.formatted_value}, {self.formatted_sizes} {unit})"
        if self.winner:
            return f"{self.winner} beats {self.get_other_agent(self.winner)} {evidence}."
        if self.difference.note:
            return self.difference.note
        if not self.has_enough_restarts:
            pairs, size = format_count(self.test_count, "pair"), statistics.compute_min_sample_size(self.test_count)
            return f"There are too few restarts for a verdict. With {pairs} to test, each agent needs {size} or more."
        return f"No significant difference between {self.first.name} and {self.second.name} {evidence}."

    def to_json(self) -> dict[str, Any]:
        keys = "difference", "mean_difference", "improvement", "t_test", "rank_test", "mann_whitney"
        labels = {"env": self.env, "first": self.first.name, "second": self.second.name}
        conclusion = {"paired": self.paired is not None, "winner": self.winner, "verdict": self.verdict}
        return labels | conclusion | _serialize_statistics(self, *keys)


class MetricSummary:
    """The summaries of all agents, and the comparisons of all pairs on the same environment, for one metric."""

    def __init__(self, metric: ScoreMetric, results: Sequence[SeriesResult]) -> None:
        self.metric = metric
        self.agents = [AgentSummary(result, result.compute_scores(metric)) for result in results]

    @functools.cached_property
    def pairs(self) -> list[PairwiseComparison]:
        """The pairwise comparisons. They form one family for Holm's correction, across all environments."""
        sample_pairs = [
            (first.result.env, first.sample, second.sample)
            for first, second in itertools.combinations(self.agents, 2)
            if first.result.env == second.result.env
        ]
        pairings: Sequence[PairedSamples | None] = [None] * len(sample_pairs)
        if isinstance(self.metric, FinalPolicyReturn | FinalPolicyMetric):
            pairings = [PairedSamples(*samples) for _, *samples in sample_pairs]
            test_count = sum(paired.is_testable for paired in pairings)
            tests = [paired.run_verdict_test(test_count) for paired in pairings]
        else:
            tests = [statistics.run_mann_whitney_test(*samples, two_sided=True) for _, *samples in sample_pairs]
            test_count = sum(test.p_value is not None for test in tests)
        rows = zip(sample_pairs, statistics.apply_holm_correction(tests), pairings, strict=True)
        return [PairwiseComparison(*sample_pair, test, test_count, paired) for sample_pair, test, paired in rows]

    def get_agents(self, env: str) -> list[AgentSummary]:
        return [agent for agent in self.agents if agent.result.env == env]

    def get_pairs(self, env: str) -> list[PairwiseComparison]:
        return [pair for pair in self.pairs if pair.env == env]

    def to_json(self) -> dict[str, Any]:
        agents, pairs = [agent.to_json() for agent in self.agents], [pair.to_json() for pair in self.pairs]
        return {"measure": self.metric.name, "agents": agents, "pairs": pairs}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ComparisonResult:
    """The scores, statistical tests and verdict of a study.

    Parameters
    ----------
    results : sequence of SeriesResult
        The restarts of each agent on each environment.
    at : sequence of int, default=()
        Training episodes at which the agents are also compared. These tests do not enter the verdict.
    window : int, default=100
        The number of training episodes that a training score averages.
    """

    results: Sequence[SeriesResult]
    at: Sequence[int] = ()
    window: int = 100

    @functools.cached_property
    def metric_summaries(self) -> list[MetricSummary]:
        """The summary of the final scores, which decides the verdict, then one for each of `metrics` and `at`.

        A final score is the evaluation return, or the return at the end of training if `eval_episodes` is 0.
        """
        config = self.results[0].series.config
        eval_episodes = config.eval_episodes
        final: ScoreMetric = FinalPolicyReturn(eval_episodes) if eval_episodes else TrainingReturn(None, self.window)
        training = (TrainingReturn(episode, self.window) for episode in self.at)
        metrics: list[ScoreMetric] = [final, *map(FinalPolicyMetric, config.metrics), *training]
        return [MetricSummary(metric, self.results) for metric in metrics]

    @property
    def envs(self) -> list[str]:
        """The labels of the environments."""
        return list(self.step_limits)

    @property
    def pairs(self) -> list[PairwiseComparison]:
        """The comparison of the final scores of every two agents on the same environment."""
        return self.metric_summaries[0].pairs

    @property
    def verdict(self) -> str:
        """The conclusion for every pair, one per line."""
        show_env = len(self.envs) > 1
        return "\n".join(f"{env}: " * show_env + line for env in self.envs for line in self.get_verdicts(env))

    def get_verdicts(self, env: str) -> list[str]:
        """Return the distinct verdicts on `env`, significant differences first."""
        pairs = sorted(self.metric_summaries[0].get_pairs(env), key=lambda pair: pair.winner is None)
        return list(dict.fromkeys(pair.verdict for pair in pairs))

    @property
    def failures(self) -> list[str]:
        """The error messages of the failed restarts."""
        return [message for result in self.results for message, _ in result.describe_failures()]

    @property
    def step_limits(self) -> dict[str, int | None]:
        """The step limit of the evaluation episodes on each environment, or None if they all ended without one."""
        return {result.env: result.step_limit for result in self.results}

    def describe_step_limit(self, env: str) -> str:
        """Return a message with the step limit on `env` and the episodes that reached it, or "" if it has none."""
        if (limit := self.step_limits[env]) is None:
            return ""
        eval_episodes = self.results[0].series.config.eval_episodes
        counts = [
            f"{result.stopped_count:,} of {len(result.restarts) * eval_episodes:,} for {result.agent}"
            for result in self.results
            if result.env == env and result.stopped_count
        ]
        return (
            f"Every agent's evaluation episodes on {env} have a step limit of {limit:,} (--max-steps). "
            f"Episodes stopped at the limit: {'; '.join(counts) or 'none'}."
        )

    def scores(
        self, agent: str, env: str | None = None, *, episode: int | None = None, metric: str | None = None
    ) -> Floats:
        """Return the scores of one agent.

        Parameters
        ----------
        agent : str
            The label of the agent.
        env : str, optional
            The label of the environment. Required if there are several.
        episode : int, optional
            Return the mean training return of the `window` episodes that end here, instead of the final score.
        metric : str, optional
            Return the mean of this key of `metrics`, instead of the final score.

        Returns
        -------
        numpy.ndarray
            One score per finished restart. Failed restarts are omitted.
        """
        if env is None and len(self.envs) > 1:
            raise QForestError(f"env is required with several environments. Choose from {', '.join(self.envs)}.")
        if env is not None and env not in self.envs:
            raise make_unknown_name_error("environment", env, self.envs)
        by_agent = {result.agent: result for result in self.results if env in (None, result.env)}
        if agent not in by_agent:
            raise make_unknown_name_error("agent", agent, by_agent)
        sample = by_agent[agent].compute_scores(self._select_metric(episode, metric))
        if sample.empty_reason:
            raise QForestError(sample.empty_reason)
        return sample.values

    def _select_metric(self, episode: int | None, key: str | None) -> ScoreMetric:
        if key is None:
            return self.metric_summaries[0].metric if episode is None else TrainingReturn(episode, self.window)
        if episode is not None:
            raise QForestError("A metric is read in the final evaluation. Pass either episode or metric.")
        if key not in (keys := self.results[0].series.config.metrics):
            raise make_unknown_name_error("metric", key, keys)
        return FinalPolicyMetric(key)

    def to_json(self) -> dict[str, Any]:
        """Return every score and statistic, as `qforest compare --json` prints them."""
        return {
            "level": statistics.SIGNIFICANCE_LEVEL,
            "scoreboards": [summary.to_json() for summary in self.metric_summaries],
            "failures": self.failures,
            "step_limits": self.step_limits,
            "reused_restarts": sum(result.reused_count for result in self.results),
        }

    def __repr__(self) -> str:
        summary = self.metric_summaries[0]
        means = (f"  {agent.result.env}: {agent.mean}" for agent in summary.agents)
        notes = *map(self.describe_step_limit, self.envs), describe_reuse(self.results), *self.failures
        lines = f"A restart's score is {summary.metric.description}.", *means, self.verdict, *notes
        return "\n".join(filter(None, lines))


def _serialize_statistics(owner: object, *keys: str) -> dict[str, Any]:
    """Return the JSON form of the attributes of `owner` that the public JSON `keys` name."""
    return {key: getattr(owner, key).to_json() for key in keys}
