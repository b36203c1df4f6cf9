"""Batches of states with their action masks, from rollouts or from a saved replay buffer."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from qforest._core.arrays import Arrays, Flags, Floats
from qforest._core.exceptions import QForestError
from qforest._core.storage import check_stored, restore_state
from qforest.envs.loading import Env
from qforest.envs.masking import expose_action_mask
from qforest.inspection.stage_scores import compute_stage_scores
from qforest.policy import Policy
from qforest.spaces.actions import DiscreteActionSpace
from qforest.spaces.columns import decode_columns, get_scaling
from qforest.spaces.factored import FactoredActionSpace
from qforest.training.evaluation.rollout import make_policy_adapter, run_episode

_UNSUPPORTED_REGRET_QUANTILE = 0.9
_MIN_EPISODES = 5
_RESET_STEPS = 2  # the cost of a reset, in steps, since seeding is slow
_MIN_REPLAY_ROWS = 200  # a smaller buffer may not have fitted its feature scaling
_MAX_REPLAY_ROWS = 20_000


class StateBatch(NamedTuple):
    rows: Floats
    allowed: Flags

    def take(self, indices: Any) -> Self:
        return self._replace(rows=self.rows[indices], allowed=self.allowed[indices])

    def sample(self, max_count: int, rng: np.random.Generator) -> Self:
        return self.take(rng.choice(len(self.rows), min(max_count, len(self.rows)), replace=False))

    def replace_features(self, features: Sequence[int], values: Floats) -> Self:
        rows = self.rows.copy()
        rows[:, features] = values
        return self._replace(rows=rows)

    def compute_values(self, policy: Policy) -> Floats:
        """Return the action values, with minus infinity where an action is not allowed."""
        return policy.compute_values(self.rows, self.allowed)

    def select_actions(self, policy: Policy) -> NDArray[Any]:
        """Return the greedy actions in their stored form."""
        return policy.select_actions(self.rows, self.allowed)

    def select_choices(self, policy: Policy) -> Floats:
        """Return the greedy actions as [row, target]."""
        return split_actions(policy, self.select_actions(policy))

    def compute_level_scores(self, policy: Policy) -> dict[int, Floats]:
        """Return by component index the [row, level] scores of each stage, given the greedy choices before it."""
        components, indices = policy.actions.components, list_discrete_components(policy)
        levels = self.select_choices(policy)[:, indices] - [components[index].low for index in indices]
        scores = compute_stage_scores(policy, self.rows, self.allowed, levels.astype(np.int64))
        if policy.grid_size:
            indices += [index for index, component in enumerate(components) if not component.is_discrete]
        return dict(zip(indices, scores, strict=True))

    def compute_regrets(self, policy: Policy) -> Floats:
        """Return each action's gap to the best action's value."""
        return _compute_regrets(self.compute_values(policy), self.allowed)

    def compute_level_regrets(self, policy: Policy) -> dict[int, Floats]:
        """Return, for each component in `compute_level_scores`, each level's gap to the best level's score."""
        level_scores = self.compute_level_scores(policy)
        return {index: _compute_regrets(scores, np.isfinite(scores)) for index, scores in level_scores.items()}


def _compute_regrets(values: Floats, allowed: Flags) -> Floats:
    """Return the gap of each of `values` to the maximum of its row.

    A masked action gets the state's mean regret, since another action would replace it. An action outside the
    support bounds would be taken, so it gets a high quantile of the regrets.
    """
    regrets, is_available = values.max(axis=1, keepdims=True) - values, np.isfinite(values)
    if (is_unsupported := allowed & ~is_available).any():
        gaps = regrets[is_available & (regrets > 0)]
        regrets[is_unsupported] = np.quantile(gaps, _UNSUPPORTED_REGRET_QUANTILE) if len(gaps) else 1.0
    return np.where(allowed, regrets, regrets.mean(axis=1, keepdims=True, where=allowed))


def is_autoregressive(policy: Policy) -> bool:
    return policy.stage_starts is not None


def list_discrete_components(policy: Policy) -> list[int]:
    """Return the indices of an autoregressive policy's discrete components, or no indices for another form."""
    components = policy.actions.components if is_autoregressive(policy) else ()
    return [index for index, component in enumerate(components) if component.is_discrete]


def split_actions(policy: Policy, stored_actions: NDArray[Any]) -> Floats:
    """Return as [row, target] the components of an autoregressive policy's actions, and else the action indices."""
    if isinstance(actions := policy.actions, DiscreteActionSpace) and is_autoregressive(policy):
        stored_actions = actions.component_levels[stored_actions] + actions.starts
    return stored_actions.reshape(len(stored_actions), math.prod(stored_actions.shape[1:])).astype(np.float64)


def make_unmasked_states(policy: Policy, rows: Floats) -> StateBatch:
    return StateBatch(rows, np.tile(policy.actions.all_allowed, (len(rows), 1)))


class Rollouts(NamedTuple):
    states: StateBatch
    mean_return: float
    lengths: list[int]


def collect_rollouts(policy: Policy, env: Env, seed: int, steps: int, max_steps: int) -> Rollouts:
    """Return the states and returns of whole episodes that total about `steps` steps, with seeds from `seed`."""
    visited_states, (get_features, get_mask, get_action) = [], make_policy_adapter(policy, env)

    def record_state(observation: Any, info: Mapping[str, Any] | None) -> Any:
        visited_states.append(state := (get_features(observation), get_mask(info)))
        return get_action(policy.select_action(*state))

    env = expose_action_mask(env)
    episodes: list[list[float]] = []
    while len(visited_states) + _RESET_STEPS * len(episodes) < steps or len(episodes) < _MIN_EPISODES:
        transitions = itertools.islice(run_episode(record_state, env, seed + len(episodes)), max_steps)
        episodes.append([reward for reward, *_ in transitions])
    states = StateBatch(*map(np.array, zip(*visited_states, strict=True)))
    return Rollouts(states, float(np.mean([sum(rewards) for rewards in episodes])), list(map(len, episodes)))


def decode_replay_states(policy: Policy, saved: Arrays) -> StateBatch:
    """Return the newest rows of a saved replay buffer, converted from scaled columns to features."""
    x, columns = saved.get("agent.rows.x", np.empty(0)), policy.columns.copy()
    if len(x) < _MIN_REPLAY_ROWS:
        raise QForestError(
            f"There is no replay buffer of {_MIN_REPLAY_ROWS} steps or more to take states from. "
            "Name an environment, with --env or env=, or a table, with --table or table=."
        )
    restore_state(get_scaling(columns), "agent.columns", saved)  # the policy may be from before a rescaling
    row_count = saved["agent.cursor.rows"].item()
    newest_indices = np.arange(row_count - min(len(x), _MAX_REPLAY_ROWS), row_count) % len(x)
    allowed = _decode_masks(policy, saved["agent.rows.allowed"][newest_indices])
    rows = np.zeros((len(newest_indices), len(policy.observations.features)))
    for column, values in zip(columns, decode_columns(columns, x[newest_indices]).T, strict=True):
        if column["is_level"]:
            rows[values == 1, column["feature"]] = column["offset"]
        else:
            values = values.round() if column["is_discrete"] else values
            rows[:, column["feature"]] = values.clip(column["low"], column["high"])
    return StateBatch(rows, allowed)


def _decode_masks(policy: Policy, saved_masks: NDArray[Any]) -> Flags:
    """Return masks in the layout of `all_allowed`. An autoregressive learner saves one per component, or none."""
    actions, masks = policy.actions, saved_masks.astype(np.bool_)
    if is_autoregressive(policy) and masks.shape[1:] == (0,):
        return np.tile(actions.all_allowed, (len(masks), 1))
    if is_autoregressive(policy) and isinstance(actions, DiscreteActionSpace):
        check_stored(masks.shape[1:] == (sum(actions.sizes),), "a saved mask has the wrong length")
        component_masks = np.split(masks, np.cumsum(actions.sizes)[:-1], axis=1)
        pairs = zip(component_masks, actions.component_levels.T, strict=True)
        masks = np.all([mask[:, levels] for mask, levels in pairs], axis=0)
    check_stored(masks.shape[1:] == actions.all_allowed.shape, "a saved mask has the wrong length")
    has_choice = actions.has_allowed_levels(masks) if isinstance(actions, FactoredActionSpace) else masks.any(axis=1)
    check_stored(has_choice.all(), "a saved mask is invalid")
    return masks
