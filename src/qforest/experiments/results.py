"""The results of one agent's restarts on one environment, and the metrics that reduce a restart to a score."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from qforest.experiments import STORE_FILENAME
from qforest.experiments.restart import RestartFailure, RestartResult
from qforest.experiments.specs import SeriesSpec, format_count
from qforest.experiments.statistics import ScoreSample

_MAX_REPORTED_CAUSES = 3


class ScoreMetric(Protocol):
    """Reduces a restart to one score. Its `name` is the `measure` of the JSON output and of scores.csv."""

    @property
    def name(self) -> str: ...

    @property
    def description(self) -> str: ...

    def compute_score(self, restart: RestartResult) -> float | None:
        """Return the score of `restart`, or None if it has too few episodes."""


@dataclasses.dataclass(frozen=True)
class FinalPolicyReturn:
    """The mean evaluation return of the final greedy policy, on seeds that are common to all agents."""

    episode_count: int

    name = "final policy"

    @property
    def description(self) -> str:
        return f"the mean return of its final policy over {format_count(self.episode_count, 'evaluation episode')}"

    def compute_score(self, restart: RestartResult) -> float | None:
        return restart.final_return


@dataclasses.dataclass(frozen=True)
class FinalPolicyMetric:
    """The mean of `info[name]` at the end of the evaluation episodes, which are those of `FinalPolicyReturn`."""

    name: str

    @property
    def description(self) -> str:
        return f"its mean {self.name} at the end of the evaluation episodes"

    def compute_score(self, restart: RestartResult) -> float | None:
        return restart.metrics.get(self.name)


@dataclasses.dataclass(frozen=True)
class TrainingReturn:
    """The mean return of the `window` training episodes that end at `episode`, or at the last one if it is None."""

    episode: int | None
    window: int

    @property
    def name(self) -> str:
        return "end of training" if self.episode is None else f"episode {self.episode:,}"

    @property
    def description(self) -> str:
        if self.episode is None:
            return f"its mean return in its last {format_count(self.window, 'training episode')}, or in all if fewer"
        return f"its mean return in training episodes {max(self.episode - self.window, 0) + 1:,} to {self.episode:,}"

    def compute_score(self, restart: RestartResult) -> float | None:
        returns = restart.episodes["return"][: self.episode]
        return float(returns[-self.window :].mean()) if len(returns) >= (self.episode or 1) else None


@dataclasses.dataclass(frozen=True, eq=False)
class SeriesResult:
    """The finished and the failed restarts of one agent on one environment, each sorted by index."""

    series: SeriesSpec
    restarts: Sequence[RestartResult]
    failures: Sequence[RestartFailure] = ()
    step_limit: int | None = None  # applies to the evaluation episodes of every agent on this environment

    @property
    def agent(self) -> str:
        return self.series.agent_spec.label

    @property
    def env(self) -> str:
        return self.series.env_factory.label

    @property
    def stopped_count(self) -> int:
        """The number of evaluation episodes that were stopped at `step_limit`."""
        return sum(restart.lengths.stopped_count for restart in self.restarts if restart.lengths)

    @property
    def reused_count(self) -> int:
        """The number of restarts that an earlier study stored."""
        return sum(restart.is_reused for restart in self.restarts)

    def compute_scores(self, metric: ScoreMetric) -> ScoreSample:
        """Return each restart's score. The sample is empty if any restart has none, to avoid selection bias."""
        scores = [metric.compute_score(restart) for restart in self.restarts]
        if missing_count := scores.count(None):
            total = format_count(len(scores), "restart")
            cause = "completed too few episodes for a score"
            if isinstance(metric, FinalPolicyMetric):
                cause = f"has no value of {metric.name}"
            elif not self.series.has_training:
                cause = "ran no training episode, which a fixed policy does only with at="
            reason = f"In {missing_count:,} of {total}, {self.agent} {cause}."
            return ScoreSample(self.agent, np.empty(0), reason)
        return ScoreSample(self.agent, np.array(scores, float), "", [restart.index for restart in self.restarts])

    def describe_failures(self) -> Iterator[tuple[str, str]]:
        """Yield a message and a traceback for each distinct error, up to `_MAX_REPORTED_CAUSES`."""
        by_message: dict[str, list[RestartFailure]] = {}
        for failure in self.failures:
            by_message.setdefault(failure.message, []).append(failure)
        for first, *others in list(by_message.values())[:_MAX_REPORTED_CAUSES]:
            subject = f"Restart {first.index + 1:,} (seed {self.series.get_training_seed(first.index)})"
            subject += f" and {len(others):,} more" * bool(others)
            yield f"{subject} of {self.agent} on {self.env} failed. {first.message}", first.traceback


def describe_reuse(results: Sequence[SeriesResult]) -> str:
    """Return a message with the number of restarts that were read from the store, or "" if there are none."""
    total = format_count(sum(len(result.restarts) for result in results), "restart")
    count = sum(result.reused_count for result in results)
    return f"Reused {count:,} of {total} from an earlier run, stored in {STORE_FILENAME}." if count else ""
