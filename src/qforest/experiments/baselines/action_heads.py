"""The flat action space in which a network acts, and the conversion of its actions and outputs to stored actions."""

import abc
from typing import Any

import numpy as np
from gymnasium import spaces

from qforest._core.arrays import Flags, Floats
from qforest._core.exceptions import QForestError
from qforest.spaces.actions import ActionSpace, DiscreteActionSpace
from qforest.training.evaluation.rollout import encode_components


class ActionHead(abc.ABC):
    """Converts between a network that acts in `space` and an environment's `ActionSpace`."""

    space: spaces.Space[Any]

    @abc.abstractmethod
    def encode_action(self, action: Any) -> Any:
        """Return the stored action for an element of `space`."""

    @abc.abstractmethod
    def select_greedy_action(self, outputs: Floats, allowed: Flags) -> Any:
        """Return the best stored action for the network's `outputs`, among those that the mask `allowed` allows."""


class JointHead(ActionHead):
    """One output for each joint action."""

    def __init__(self, actions: DiscreteActionSpace) -> None:
        self.space = spaces.Discrete(actions.count)

    def encode_action(self, action: Any) -> int:
        return int(action)

    def select_greedy_action(self, outputs: Floats, allowed: Flags) -> int:
        return _select_best_index(outputs, allowed)


class MultiCategoricalHead(ActionHead):
    """One logit for each level of each component. The components are independent."""

    def __init__(self, actions: ActionSpace) -> None:
        sizes = [component.size for component in actions.components]
        self.space = spaces.MultiDiscrete(sizes)
        self._actions, self._starts = actions, np.cumsum([0, *sizes[:-1]])
        self._lows = np.array([component.low for component in actions.components], np.float64)

    def encode_action(self, action: Any) -> Any:
        return encode_components(self._actions, self._lows + action)

    def select_greedy_action(self, outputs: Floats, allowed: Flags) -> Any:
        if isinstance(self._actions, DiscreteActionSpace):  # whose masks are joint
            return _select_best_index(outputs[self._starts + self._actions.component_levels].sum(axis=1), allowed)
        logits, masks = np.split(outputs, self._starts[1:]), np.split(allowed, self._starts[1:])
        return self.encode_action(list(map(_select_best_index, logits, masks, strict=True)))


class GaussianHead(ActionHead):
    """One mean for each continuous component, whose range is rescaled to [-1, 1] as Stable-Baselines3 recommends."""

    def __init__(self, actions: ActionSpace) -> None:
        self.space = spaces.Box(-1, 1, (len(actions.components),))
        self._lows, self._highs = np.array([(component.low, component.high) for component in actions.components]).T

    def encode_action(self, action: Any) -> Floats:
        fractions = (np.clip(action, -1, 1, dtype=np.float64) + 1) / 2
        return (1 - fractions) * self._lows + fractions * self._highs

    def select_greedy_action(self, outputs: Floats, allowed: Flags) -> Floats:
        return self.encode_action(outputs)


def make_policy_head(actions: ActionSpace) -> ActionHead:
    """Return the head of PPO's policy. Stable-Baselines3 has none for a mix of discrete and continuous components."""
    if isinstance(actions, DiscreteActionSpace) and len(actions.components) == 1:
        return JointHead(actions)
    is_discrete = [component.is_discrete for component in actions.components]
    if all(is_discrete):
        return MultiCategoricalHead(actions)
    if not any(is_discrete):
        return GaussianHead(actions)
    raise QForestError(
        f"PPO requires an action whose components are all discrete or all continuous, got {actions}. "
        "Train ForestQ (forest-q) on this action space."
    )


def _select_best_index(scores: Floats, allowed: Flags) -> int:
    return int(np.where(allowed, scores, -np.inf).argmax())
