"""Greedy actions for the observations of a vector environment, in the conventions of Stable-Baselines3."""

import functools
import logging
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from qforest._core.exceptions import QForestError
from qforest.policy import Policy
from qforest.spaces.actions import MASK_KEY

_MISSING_MASK_WARNING = (
    "This agent was trained under action masks, and predict got none, so it may select a forbidden action. "
    "Pass action_masks=, or use qforest.evaluate, which reads the environment's masks."
)


class BatchPredictor:
    """Keeps a frozen policy between the calls at one training step, since freezing costs more than a prediction."""

    _policy: Policy | None = None
    _steps = 0
    _has_warned = False

    def clear_policy(self) -> None:
        self._policy = None

    def predict_actions(self, get_policy: Callable[[], Policy], steps: int, observation: Any, masks: Any) -> Any:
        """Return the action for one `observation`, or the actions for a batch, whose arrays have a leading axis."""
        if self._policy is None or self._steps != steps:
            self._policy, self._steps = get_policy(), steps
        has_mask = masks is not None or (isinstance(observation, Mapping) and MASK_KEY in observation)
        if self._policy.origin.uses_masks and not (has_mask or self._has_warned):
            self._has_warned = True
            logging.getLogger("qforest").warning(_MISSING_MASK_WARNING)
        if (size := _find_batch_size(self._policy, observation)) is None:
            return self._policy(observation, {MASK_KEY: masks})
        return self._policy.predict([_select_row(observation, index) for index in range(size)], masks)


def _find_batch_size(policy: Policy, observation: Any) -> int | None:
    """Return the length of the leading axis of a batch, or None for a single observation."""
    part = policy.observations.parts[0]
    try:
        shape = np.shape(functools.reduce(operator.getitem, part.path, observation))
    except LookupError, TypeError, ValueError:
        raise QForestError(
            f"observation must be an observation of {policy.observations}, or a batch with the same structure, "
            f"got {observation!r:.200}."
        ) from None
    return shape[0] if len(shape) > len(part.shape) else None


def _select_row(batch: Any, index: int) -> Any:
    if isinstance(batch, Mapping):
        return {key: _select_row(part, index) for key, part in batch.items()}
    return tuple(_select_row(part, index) for part in batch) if isinstance(batch, tuple) else batch[index]
