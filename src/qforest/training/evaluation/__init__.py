"""Monte Carlo evaluation of a policy, paired with a random policy and the best constant action on common seeds."""

import dataclasses
import functools
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from qforest._core.exceptions import QForestError, validate_count
from qforest._core.files import PathLike, make_absolute_path
from qforest._core.progress import Phase, enable_progress, track_phase
from qforest._core.rng import resolve_seed
from qforest.envs.loading import Env
from qforest.envs.masking import expose_action_mask
from qforest.envs.restoring import open_restored_env
from qforest.policy import Policy, make_policy_type_error
from qforest.spaces.actions import ActionSpace
from qforest.spaces.introspection import describe_actions, has_mask_features
from qforest.tables.writing import check_table_path
from qforest.training.evaluation.constant_actions import evaluate_best_constant
from qforest.training.evaluation.result import RANDOM_BASELINE, Evaluation
from qforest.training.evaluation.rollout import (
    MIN_STEP_LIMIT,
    EpisodeResult,
    estimate_metrics,
    make_epsilon_greedy,
    make_masked_decoder,
    make_policy_function,
    make_random_policy,
    record_episode,
)
from qforest.training.metrics import validate_metric_keys
from qforest.training.rules import PolicyFunction

MAX_EPISODE_STEPS = 200_000  # without a time limit, an episode of this length is assumed never to end
DEFAULT_EPISODE_COUNT = 100

_STEP_BUDGET, _MIN_EPISODES = 200_000, 5  # beyond the budget, the default episode count drops to the minimum


def evaluate(
    policy: PolicyFunction,
    env: str | Env,
    episodes: int | None = None,
    seed: int | None = 0,
    *,
    max_steps: int | None = None,
    baselines: bool | Mapping[str, PolicyFunction] = True,
    metrics: Iterable[str] = (),
    explore: float = 0.0,
    log: PathLike | None = None,
    progress: bool = False,
) -> Evaluation:
    """Estimate a policy's mean undiscounted return, and compare it with baselines on the same seeds.

    Parameters
    ----------
    policy : Policy or callable
        A policy, or any function of `(observation, info)` that returns an action.
    env : str or gymnasium.Env
        An environment, a Gymnasium id, `module:Name` or `path/file.py:Name`.
    episodes : int, optional
        The number of episodes. By default 100, or as few as 5 once they exceed 200,000 steps in total.
    seed : int or None, default 0
        Episode i starts from `env.reset(seed=seed + i)`. None draws a seed.
    max_steps : int, optional
        Truncate each episode after this many steps. By default episodes run to their end, unless one reaches 200,000
        steps with no time limit. That episode and the later ones are then truncated at 1,000 steps, or at the length
        of the longest finished episode if that is greater.
    baselines : bool or dict, default True
        Whether to evaluate random actions and the best constant action too. A dict maps names to further policies or
        functions, which follow those two in `result.baselines`. `result.differences` has the paired difference
        from each.
    metrics : sequence of str, default ()
        Keys of `info` whose values at the end of each episode are reported in `result.metrics`, for the baselines too.
    explore : float, default 0
        The probability of replacing the policy's action with a random one, in [0, 1].
    log : path, optional
        Write the policy's transitions to this .csv, .tsv or .parquet file, in the layout that `fit` reads. A Box, Dict,
        Tuple or large MultiDiscrete action has a column for each component, and `fit` does not learn from it.
    progress : bool, default False
        Whether to show progress on standard error, if the evaluation takes over two seconds.

    Returns
    -------
    Evaluation
        The returns, their mean and confidence interval, and the results of the baselines.
    """
    if not callable(policy):
        raise make_policy_type_error(policy, "a policy or a function of (observation, info)")
    named_baselines, metrics = _validate_baselines(baselines), validate_metric_keys(metrics)
    episodes, seed = None if episodes is None else validate_count("episodes", episodes, 1), resolve_seed(seed)
    max_steps = None if max_steps is None else validate_count("max_steps", max_steps, 1)
    if not (isinstance(explore, numbers.Real) and 0 <= explore <= 1):
        raise QForestError(f"explore must be a probability in [0, 1], got {explore!r}.")
    env_spec = policy.origin.env if isinstance(policy, Policy) else None
    with enable_progress(progress), track_phase("Evaluating") as phase, open_restored_env(env_spec, env) as env:
        name, function = "policy", make_policy_function(policy, env)
        if explore:
            name += f", {100 * explore:g}% random"
            function = make_epsilon_greedy(function, describe_actions(env), explore, seed)
        functions = {key: make_policy_function(baseline, env) for key, baseline in named_baselines.items()}
        actions = describe_actions(env) if baselines is named_baselines or baselines else None
        evaluator = _PolicyEvaluator(expose_action_mask(env), seed, max_steps, metrics, phase)
        if log is None:
            result = evaluator.evaluate_policy(name, function, episodes)
        else:
            from qforest.datasets.recording import DatasetRecorder

            check_table_path(log := make_absolute_path(log))
            mask_as_features = isinstance(policy, Policy) and has_mask_features(policy.observations)
            evaluator.env = recorder = DatasetRecorder(evaluator.env, mask_as_features)
            result = evaluator.evaluate_policy(name, function, episodes)
            evaluator.env = recorder.env
            recorder.save(log)
        if actions is None:
            return result
        baseline_results = (
            evaluator.evaluate_policy(RANDOM_BASELINE, make_random_policy(actions, seed), result.episodes),
            evaluate_best_constant(actions, functools.partial(evaluator.evaluate_constant, actions), result.episodes),
            *(evaluator.evaluate_policy(key, baseline, result.episodes) for key, baseline in functions.items()),
        )
        return dataclasses.replace(result, baselines=baseline_results)


def _validate_baselines(baselines: object) -> Mapping[str, PolicyFunction]:
    """Return the named baselines: `baselines` itself if it is a mapping, and none if it is a boolean."""
    if isinstance(baselines, bool | np.bool_):
        return {}
    if not isinstance(baselines, Mapping):
        raise QForestError(f'baselines must be True, False or a dict such as {{"rule": function}}, got {baselines!r}.')
    for name, baseline in baselines.items():
        if not isinstance(name, str) or name in ("", "policy", RANDOM_BASELINE):
            raise QForestError(
                f'A key of baselines must be a name other than "policy" and "{RANDOM_BASELINE}", got {name!r}.'
            )
        if not callable(baseline):
            raise make_policy_type_error(
                baseline, f"a policy or a function of (observation, info) in baselines[{name!r}]"
            )
    return baselines


@dataclasses.dataclass
class _PolicyEvaluator:
    """Evaluates each policy on the same seeds. It sets `max_steps` itself when an episode does not end."""

    env: Env
    seed: int
    max_steps: int | None
    metrics: Sequence[str]
    phase: Phase
    max_finished_length: int = 0

    def evaluate_policy(self, name: str, policy: PolicyFunction, episode_count: int | None) -> Evaluation:
        episodes: list[EpisodeResult] = []
        step_count, self.phase.description = 0, f"Evaluating: {name}"
        while len(episodes) < (total := episode_count or _get_default_episode_count(step_count)):
            self.phase.fraction = len(episodes) / total
            episodes.append(self._record_episode(policy, self.seed + len(episodes)))
            step_count += episodes[-1].length
        returns = np.array([episode.total_reward for episode in episodes])
        truncated_count = sum(not episode.is_finished for episode in episodes)
        metrics = estimate_metrics(episodes, self.metrics)
        return Evaluation(name, returns, self.seed, truncated_count, self.max_steps, metrics=metrics)

    def evaluate_constant(self, actions: ActionSpace, stored_action: Any, episode_count: int) -> Evaluation:
        """Evaluate the policy that takes `stored_action` wherever the mask allows it."""
        name, decode = f"always {actions.describe_action(stored_action)}", make_masked_decoder(actions, self.seed)
        return self.evaluate_policy(name, lambda _, info: decode(stored_action, info), episode_count)

    def _record_episode(self, policy: PolicyFunction, seed: int) -> EpisodeResult:
        step_limit = self.max_steps or (self.env.spec and self.env.spec.max_episode_steps) or MAX_EPISODE_STEPS
        episode = record_episode(policy, self.env, seed, step_limit, self.metrics)
        if episode.is_finished:
            self.max_finished_length = max(self.max_finished_length, episode.length)
        elif not self.max_steps:
            self.max_steps = max(MIN_STEP_LIMIT, self.max_finished_length)
            return self._record_episode(policy, seed)
        return episode


def _get_default_episode_count(step_count: int) -> int:
    return DEFAULT_EPISODE_COUNT if step_count < _STEP_BUDGET else _MIN_EPISODES
