"""Evaluate final policies with common random numbers, and with one step limit for all agents on an environment."""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from qforest.envs.loading import Env
from qforest.experiments.specs import RunConfig
from qforest.training.evaluation import evaluate
from qforest.training.evaluation.rollout import MIN_STEP_LIMIT
from qforest.training.rules import PolicyFunction

_STEP_LIMITS = [MIN_STEP_LIMIT * factor * 10**power for power in range(7) for factor in (1, 2, 5)]
_GLOBAL_SEED_OFFSET = 2**31  # or else `random` would repeat the draws of an environment's own `Random(seed)`


class EpisodeLengths(NamedTuple):
    """Length statistics of one restart's evaluation episodes, in the order of the store's `evaluations` columns."""

    step_limit: int | None  # None if every episode ended without one
    stopped_count: int  # episodes that were truncated at `step_limit`
    mean: float  # over the episodes that ended, or 0 if none did
    maximum: int

    def is_valid_for(self, step_limit: int) -> bool:
        """Return whether an evaluation with `step_limit` would have stopped the same episodes."""
        return self.step_limit == step_limit or (self.step_limit is None and self.maximum <= step_limit)


def score_policy(
    policy: PolicyFunction, env: Env, config: RunConfig, seed: int
) -> tuple[float, EpisodeLengths, dict[str, float]]:
    """Return the mean return, the episodes' lengths and each metric's mean. It reseeds the global generators."""
    wrapper = _EvaluationWrapper(env)
    result = evaluate(
        policy, wrapper, config.eval_episodes, seed, max_steps=config.max_steps, baselines=False, metrics=config.metrics
    )
    lengths = wrapper.completed_lengths or [0]
    means = {key: estimate.mean for key, estimate in result.metrics.items() if not np.isnan(estimate.mean)}
    return (
        result.mean,
        EpisodeLengths(result.max_steps, result.truncated_count, float(np.mean(lengths)), max(lengths)),
        means,
    )


def select_step_limit(all_lengths: Sequence[EpisodeLengths]) -> int | None:
    """Return the common step limit for the restarts on one environment, or None if all their episodes ended.

    Twice the largest mean length separates a slow policy from one that never terminates. The maximum length would
    too, but a random walk's is so large that evaluating the non-terminating policies would take hours.
    """
    if all(lengths.step_limit is None for lengths in all_lengths):
        return None
    return next(limit for limit in _STEP_LIMITS if limit >= 2 * max(lengths.mean for lengths in all_lengths))


def seed_global_generators(seed: int) -> None:
    """Seed `random` and `numpy.random`. Only a worker process may call this."""
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002


class _EvaluationWrapper(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Records episode lengths, and seeds the global generators at each reset, for simulators that draw from them."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self.completed_lengths: list[int] = []

    @property
    def spec(self) -> Any:  # type: ignore[override]
        return self.env.spec  # the base class deep-copies it

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        self._episode_length = 0
        seed_global_generators(_GLOBAL_SEED_OFFSET + seed)
        return self.env.reset(seed=seed)

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self._episode_length += 1
        if result[2] or result[3]:  # terminated or truncated
            self.completed_lengths.append(self._episode_length)
        return result
