"""The interface of a policy's form, and the steps that the forms share."""

import abc
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qforest._core.arrays import Flags, Floats, Ints
from qforest._core.jit import inline
from qforest.forest.frozen import FrozenForest
from qforest.spaces.action_selection import INVALID, get_max_value

type ActionSelector = Callable[[Floats, Flags], Any]


class PolicyForm(abc.ABC):
    """Binds a policy's arrays to the kernels of one form. Threads can share it, since kernels hold the GIL.

    Arguments must be contiguous, with float64 `features`. A batch method writes one row of its last argument for each
    row of `features`, and returns the index of the first invalid row, or the row count.
    """

    input_width: int  # the length of the forest's input

    @property
    @abc.abstractmethod
    def select_action(self) -> ActionSelector:
        """The function from `(features, allowed)` to the greedy stored action, or to INVALID for invalid input."""

    def allocate_actions(self, row_count: int) -> NDArray[Any]:
        """Return an array for `row_count` stored actions."""
        return np.empty(row_count, np.intp)

    def select_actions(self, features: Floats, allowed: Flags, stored_actions: NDArray[Any]) -> int:
        """Write the greedy action of each row. Each row of `allowed` must allow one."""
        for row, stored_action in enumerate(map(self.select_action, features, allowed, strict=True)):
            if type(stored_action) is int and stored_action == INVALID:
                return row
            stored_actions[row] = stored_action
        return len(features)

    def compute_values(self, features: Floats, allowed: Flags, values: Floats) -> int:
        """Write the value of each joint action, or −∞ if it is not allowed. A factored space has no joint actions."""
        raise TypeError(f"{type(self).__name__} has no action values.")


def make_descent_buffers(forest: FrozenForest) -> tuple[Ints, Ints]:
    """Return the scratch arrays `leaves` and `pending` of `predict_outputs`."""
    leaves, pending = np.zeros((2, len(forest.trees.sizes)), np.uint32)
    return leaves, pending


@inline
def scale_action_gaps(values: Floats, gap_scale: float) -> None:
    """Multiply each action gap, `max(values) - values[action]`, by `gap_scale`."""
    if gap_scale != 1:
        max_value = get_max_value(values)
        for action in range(len(values)):
            values[action] = max_value - gap_scale * (max_value - values[action])
