"""Test for convergence: whether the return still changes over the second half of a training run."""

from typing import Any, NamedTuple

import numpy as np

from qforest._core.arrays import Floats
from qforest.training.history import History
from qforest.training.statistics import estimate_linear_change, format_estimate

_MIN_POINTS = 4
_BATCH_COUNT = 8  # consecutive training returns are correlated, so the regression is on the means of batches


class Trend(NamedTuple):
    """The change of a linear fit to `source` over the second half of training, with its 95% interval."""

    source: str
    change: float
    interval: tuple[float, float]

    @property
    def direction(self) -> str:
        return "rising" if self.interval[0] > 0 else "falling" if self.interval[1] < 0 else "flat"

    def to_json(self) -> dict[str, Any]:
        return {"direction": self.direction, **self._asdict()}

    def __str__(self) -> str:
        state = {"rising": "still rising", "falling": "falling", "flat": "not clearly rising"}[self.direction]
        change = format_estimate(self.change, self.interval)
        return f"The {self.source} was {state}: over the second half of training it changed by {change}."


def estimate_trend(history: History, steps: int) -> Trend | None:
    """Return the trend of the periodic evaluations, or of the training returns if those are too few, or else None."""
    evaluations = [evaluation for evaluation in history.evaluations if evaluation.steps >= steps / 2]
    if len(evaluations) >= _MIN_POINTS:
        seed_count = min(evaluation.episodes for evaluation in evaluations)  # the seeds that all of them share
        points = np.array([(evaluation.steps, evaluation.returns[:seed_count].mean()) for evaluation in evaluations])
        return Trend("evaluation return", *estimate_linear_change(*points.T))
    if history:
        return _estimate_batch_trend("training return", np.column_stack([history.steps, history.returns]), steps)
    return _estimate_batch_trend("training reward per step", np.reshape(history.reward_rates, (-1, 2)), steps)


def _estimate_batch_trend(source: str, points: Floats, steps: int) -> Trend | None:
    """Return the trend of `points`, whose rows hold a step count and a value."""
    if len(points := points[points[:, 0] >= steps / 2]) < _MIN_POINTS:
        return None
    means = np.array([batch.mean(axis=0) for batch in np.array_split(points, min(len(points), _BATCH_COUNT))])
    return Trend(source, *estimate_linear_change(*means.T))
