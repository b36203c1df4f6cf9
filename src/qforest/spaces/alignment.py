"""Align the spaces of a policy with those of an environment, by matching features, levels and actions by name."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from qforest._core.arrays import Flags, Floats, Ints
from qforest._core.exceptions import QForestError
from qforest.spaces.actions import ActionSpace, DiscreteActionSpace
from qforest.spaces.factored import FactoredActionSpace
from qforest.spaces.observations import Feature, ObservationSpace
from qforest.tables.normalization import make_label_key, make_name_key

type Spaces = tuple[ObservationSpace, DiscreteActionSpace]


def align_mask_reader(actions: ActionSpace, env_actions: ActionSpace) -> Callable[..., Flags]:
    """Return a `read_mask` that parses masks as `env_actions` does, and returns them in the layout of `actions`.

    The spaces must be compatible. Their layouts differ if a Dict has its keys in another order.
    """
    if not (isinstance(actions, FactoredActionSpace) and isinstance(env_actions, FactoredActionSpace)):
        return actions.read_mask
    keys, env_keys = map(_list_mask_keys, (actions, env_actions))
    if keys == env_keys:
        return actions.read_mask
    indices = np.array(list(map(env_keys.index, keys)))

    def read_mask(info: Any, observation: Any = None) -> Flags:
        allowed = env_actions.read_mask(info, observation)
        return actions.all_allowed if allowed is env_actions.all_allowed else allowed[indices]

    return read_mask


def _list_mask_keys(actions: FactoredActionSpace) -> list[tuple[str, int]]:
    """Return the component's location and the level for each flag of a mask."""
    pairs = zip(actions.default_names, actions.components, strict=True)
    return [(location, level) for location, component in pairs for level in range(component.size)]


class SpaceAdapter:
    """Lets a policy from a log act in an environment, which may have additional features and actions."""

    def __init__(self, log_spaces: Spaces, env_spaces: Spaces) -> None:
        (observations, actions), (self._env_observations, self._env_actions) = log_spaces, env_spaces
        self._feature_indices = _match_names("feature", observations.names, self._env_observations.names, make_name_key)
        env_features = (self._env_observations.features[index] for index in self._feature_indices)
        self._conversions = [
            (index, source, target)
            for index, (source, target) in enumerate(zip(env_features, observations.features, strict=True))
            if target.levels or source.has_numeric_levels
        ]
        self.env_action_indices = match_actions(actions, self._env_actions)

    def read_features(self, observation: Any) -> Floats:
        """Return the log's feature vector for an observation of the environment."""
        row = self._env_observations.read_features(observation)[self._feature_indices]
        for index, source, target in self._conversions:
            row[index] = convert_feature_value(row[index], source, target)
        return row

    def read_mask(self, info: Mapping[str, Any] | None) -> Flags:
        """Return the environment's mask, restricted to the log's actions."""
        allowed = self._env_actions.read_mask(info)[self.env_action_indices]
        if not allowed.any():
            raise QForestError("Cannot act: the action mask allows none of the actions in the log.")
        return allowed

    def decode_action(self, index: int) -> Any:
        """Return the environment's action for the log's action `index`."""
        return self._env_actions.decode_action(int(self.env_action_indices[index]))


def convert_feature_value(value: float, source: Feature, target: Feature) -> float:
    """Return the encoding in `target` of the level or number that `value` encodes in `source`."""
    try:
        return target.encode_value(source.decode_value(value))
    except ValueError as error:
        raise QForestError(f"The log and the environment differ: {error}.") from None


def match_actions(log_actions: DiscreteActionSpace, env_actions: DiscreteActionSpace) -> Ints:
    """Return the environment's index for each of the log's actions, matched by name or else by code."""
    names, codes = env_actions.labels, list(map(str, env_actions.codes.tolist()))
    uses_codes = set(log_actions.labels) <= set(codes) and not set(log_actions.labels) <= set(names)
    return _match_names("action", log_actions.labels, codes if uses_codes else names, make_label_key)


def _match_names(kind: str, log_names: Sequence[str], env_names: Sequence[str], make_key: Callable[[str], str]) -> Ints:
    """Return the index in `env_names` of each of `log_names`. An exact match takes precedence over an equal key."""
    indices = {make_key(name): index for index, name in enumerate(env_names)}
    if missing := [name for name in log_names if make_key(name) not in indices]:
        raise QForestError(
            f"The log has the {kind} {missing[0]!r}, and this environment has only {', '.join(env_names)}. Give the "
            f"environment {kind}_names that match the log."
        )
    return np.array([env_names.index(name) if name in env_names else indices[make_key(name)] for name in log_names])
