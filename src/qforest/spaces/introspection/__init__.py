"""Derive the spaces of an environment from its Gymnasium spaces and declared names, and check them against a policy."""

from typing import Any

import gymnasium
from gymnasium import spaces

from qforest._core.exceptions import QForestError
from qforest.spaces.actions import MASK_KEY, ActionSpace
from qforest.spaces.introspection.actions import describe_actions as describe_actions
from qforest.spaces.introspection.common import find_attribute
from qforest.spaces.introspection.compatibility import check_actions, check_features
from qforest.spaces.introspection.observations import describe_observations
from qforest.spaces.items import ItemTable, find_item_table
from qforest.spaces.observations import ObservationSpace


def describe_spaces(env: Any, mask_as_features: bool = False) -> tuple[ObservationSpace, ActionSpace]:
    """Return the spaces of `env`, which is any object with an `observation_space` and an `action_space`.

    It may declare `feature_names`, `category_levels` and `action_names`. The entries of `observation["action_mask"]`
    are features only if `feature_names` covers them, if the observation holds nothing else, or with `mask_as_features`.
    """
    for name in ("observation_space", "action_space"):
        if not isinstance(getattr(env, name, None), spaces.Space):
            raise QForestError(f"The environment's {name} must be set to a space from gymnasium.spaces.")
    return describe_observations(env, mask_as_features), describe_actions(env)


def describe_items(env: Any, observations: ObservationSpace, actions: ActionSpace) -> ItemTable | None:
    """Return the table of per-action features that `env` declares in `action_features`, or else a detected one."""
    declaration = find_attribute(env, "action_features", "observation_space", gymnasium.ObservationWrapper)
    if declaration is None and getattr(getattr(env, "unwrapped", env), "action_features", None) is False:
        return None  # unlike a key, this holds under any wrapper
    return find_item_table(observations, actions, declaration)


def has_mask_entry(observation_space: Any) -> bool:
    """Return whether a Gymnasium space is a Dict with the key "action_mask"."""
    return isinstance(observation_space, spaces.Dict) and MASK_KEY in observation_space.spaces


def has_mask_features(observations: ObservationSpace) -> bool:
    """Return whether entries of `observation["action_mask"]` are features. In a log, only their names show it."""
    root_keys = [part.path[0] for part in observations.parts if part.path]
    return MASK_KEY in root_keys or any(name.startswith(f"{MASK_KEY}[") for name in observations.names)


def check_env_compatibility(observations: ObservationSpace, actions: ActionSpace, env: Any) -> None:
    """Raise if a feature, a level or an action has another meaning in `env` than in the spaces of training.

    Names are compared where both sides declare them. Anything else is matched by its key or position.
    """
    env_observations, env_actions = describe_spaces(env, has_mask_features(observations))
    check_features(observations, env_observations)
    check_actions(actions, env_actions)
