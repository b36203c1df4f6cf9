"""Policies as functions of `(observation, info)`, and the rollout of one episode."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from qforest._core.arrays import Flags, Floats
from qforest._core.exceptions import QForestError
from qforest._core.rng import derive_seed_sequence
from qforest.envs.loading import Env
from qforest.policy import Policy
from qforest.spaces.actions import ActionSpace, DiscreteActionSpace, require_discrete_actions
from qforest.spaces.alignment import SpaceAdapter, align_mask_reader
from qforest.spaces.factored import FactoredActionSpace
from qforest.spaces.introspection import check_env_compatibility, describe_actions, describe_spaces, has_mask_features
from qforest.training.env_calls import reset_env, step_env
from qforest.training.metrics import read_metrics
from qforest.training.rules import CheckedRule, PolicyFunction
from qforest.training.statistics import MeanEstimate

MIN_STEP_LIMIT = 1_000  # the smallest limit that is imposed on an episode that does not end


class EpisodeResult(NamedTuple):
    total_reward: float
    length: int
    is_finished: bool  # False if the step limit stopped it
    metrics: Mapping[str, float]


class PolicyAdapter(NamedTuple):
    """Converts an environment's observation and info to a policy's inputs, and its stored action to an action."""

    get_features: Callable[[Any], Floats]
    get_mask: Callable[[Any], Flags]
    get_action: Callable[[Any], Any]


def make_policy_adapter(policy: Policy, env: Env) -> PolicyAdapter:
    """Check that `policy` is compatible with `env`. One that was fitted to a log is matched to it by names."""
    observations, actions = policy.observations, policy.actions
    if isinstance(actions, DiscreteActionSpace) and actions.choices:
        env_observations, env_actions = describe_spaces(env, has_mask_features(observations))
        env_spaces = env_observations, require_discrete_actions(env_actions, "A policy that was fitted to a log")
        adapter = SpaceAdapter((observations, actions), env_spaces)
        return PolicyAdapter(adapter.read_features, adapter.read_mask, adapter.decode_action)
    check_env_compatibility(observations, actions, env)
    read_mask = align_mask_reader(actions, describe_actions(env))
    return PolicyAdapter(observations.read_features, read_mask, actions.decode_action)


def make_policy_function(policy: PolicyFunction, env: Env) -> PolicyFunction:
    """Adapt a `Policy` to `env`. Any other callable is a rule, whose actions are validated."""
    if not isinstance(policy, Policy):
        actions = observations = None
        with contextlib.suppress(QForestError):  # a rule may act in spaces that no agent supports
            actions = describe_actions(env)
            observations, _ = describe_spaces(env)
        return CheckedRule(policy, actions, observations)
    get_features, get_mask, get_action = make_policy_adapter(policy, env)
    return lambda observation, info: get_action(policy.select_action(get_features(observation), get_mask(info)))


def run_episode(policy: PolicyFunction, env: Env, seed: int) -> Iterator[tuple[float, bool, Any]]:
    """Yield `(reward, is_done, info)` for each step of the episode that starts from `env.reset(seed=seed)`."""
    observation, info = reset_env(env, seed)
    for step in itertools.count(1):
        observation, reward, terminated, truncated, info = step_env(env, policy(observation, info), step, seed)
        yield float(reward), (is_done := terminated or truncated), info
        if is_done:
            return


def record_episode(
    policy: PolicyFunction, env: Env, seed: int, step_limit: int, metrics: Sequence[str]
) -> EpisodeResult:
    """Run an episode for at most `step_limit` steps, and read `metrics` from its last info."""
    total_reward, length = 0.0, 0
    for step in itertools.islice(run_episode(policy, env, seed), step_limit):
        total_reward, length = total_reward + step[0], length + 1
    _, is_done, info = step
    return EpisodeResult(total_reward, length, bool(is_done), read_metrics(info, metrics, is_done))


def estimate_metrics(episodes: Sequence[EpisodeResult], keys: Sequence[str]) -> dict[str, MeanEstimate]:
    return {key: MeanEstimate(np.array([episode.metrics[key] for episode in episodes])) for key in keys}


def make_random_policy(actions: ActionSpace, seed: int) -> PolicyFunction:
    """Return a policy that samples uniformly from the allowed actions."""
    generator = np.random.default_rng(derive_seed_sequence(seed, "random actions"))
    return lambda _, info: actions.decode_action(actions.sample_action(generator, actions.read_mask(info)))


def make_masked_decoder(actions: ActionSpace, seed: int) -> Callable[[Any, Any], Any]:
    """Return a function of `(stored_action, info)` that decodes the action, for a policy that ignores masks.

    A masked joint action, or each masked component of a factored action, is replaced by a random allowed one.
    """
    generator = np.random.default_rng(derive_seed_sequence(seed, "random actions"))

    def decode_action(action: Any, info: Any) -> Any:
        allowed = actions.read_mask(info)
        if not isinstance(actions, FactoredActionSpace):
            action = action if allowed[action] else actions.sample_action(generator, allowed)
        elif allowed is not actions.all_allowed:
            is_masked = actions.find_masked_components(action, allowed)
            action = np.where(is_masked, actions.sample_action(generator, allowed), action)
        return actions.decode_action(action)

    return decode_action


def encode_components(actions: ActionSpace, values: Floats) -> Any:
    """Return the stored action whose components have `values`, in the user's units."""
    if isinstance(actions, DiscreteActionSpace):
        return int(np.ravel_multi_index(tuple(values.astype(np.intp) - actions.starts), actions.sizes))
    return values


def make_epsilon_greedy(policy: PolicyFunction, actions: ActionSpace, epsilon: float, seed: int) -> PolicyFunction:
    """Return a policy that takes a random action with probability `epsilon`, and otherwise follows `policy`."""
    generator = np.random.default_rng(derive_seed_sequence(seed, "when to explore"))
    random_policy = make_random_policy(actions, seed)
    return lambda observation, info: (random_policy if generator.random() < epsilon else policy)(observation, info)
