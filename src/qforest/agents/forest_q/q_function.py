"""The interface between ForestQ's algorithm and a representation of the Q-function.

A Q-function is a named tuple of arrays. It has the methods of `QFunction`, and registers an implementation of each
operation below. A kernel is compiled for one class, so an operation costs no more than a direct call.

An *action* is in its stored form. An *action index* is what a kernel returns to Python: a Q-function whose actions are
vectors writes the vector to an array of its own, and returns 0. An *item* is an index into the training batch.
"""

from typing import Any, NamedTuple, Protocol, Self

from numpy.typing import NDArray

from qforest._core.arrays import Flags, Floats, Record
from qforest._core.jit import singledispatch
from qforest.agents.replay_buffer import ReplayBuffer
from qforest.forest.frozen import FrozenForest

UNSTORED_ROW_ID = -1  # of an observation that is not in the replay buffer


class QFunction(Protocol):
    """The operations that are called from Python."""

    def allocate_actions(self, action_count: int) -> NDArray[Any]:
        """Return a zeroed array whose first axis holds `action_count` actions."""

    def count_action_indices(self) -> int:
        """Return the number of actions, or 0 if they are vectors."""

    def freeze_forest(self) -> FrozenForest:
        """Return a copy of the Polyak average."""

    def attach_priors(self, weight: Floats) -> Self:
        """Return this Q-function with an untrained prior policy, whose weight is `weight[0]`."""

    def shift_values(self, shift: float) -> None:
        """Add `shift` to every Q-value."""

    def count_leaf_slots(self) -> int:
        """Return the leaf count of the largest tree."""

    def get_stored_state(self, leaf_count: int, row_count: int) -> dict[str, Any]:
        """Return views of the learned arrays by stored key, for `leaf_count` leaves per tree and `row_count` rows."""

    def check_stored_state(self, leaf_count: int) -> None:
        """Check every index and count in the restored `get_stored_state`."""


class RowValues(NamedTuple):
    """The Q-values of a replay row that its target depends on. The last two are unused if it has no transition."""

    max_value: float  # of all actions, masked or not
    max_allowed_value: float
    action_value: float  # of the action that was taken
    is_greedy: bool  # whether that action was greedy when the row was observed


@singledispatch
def is_valid_mask(q_function: QFunction, mask: Flags) -> bool:
    """Return whether `mask` allows an action."""
    raise NotImplementedError


@singledispatch
def store_mask(q_function: QFunction, buffer: ReplayBuffer, mask: Flags) -> None:
    """Store the mask of the newest row. It may allow nothing if the episode was truncated there."""
    raise NotImplementedError


@singledispatch
def select_action(
    q_function: QFunction, x: Floats, row_id: int, mask: Flags, stream: Record, temperature: float
) -> int:
    """Return an action index from the softmax of the values at the encoded row `x`. At `temperature` 0, it is greedy.

    The greedy action is recorded, unless `row_id` is UNSTORED_ROW_ID.
    """
    raise NotImplementedError


@singledispatch
def sample_action(q_function: QFunction, stream: Record, mask: Flags, actions: NDArray[Any], index: int) -> None:
    """Write a random allowed action to `actions[index]`."""
    raise NotImplementedError


@singledispatch
def select_if_allowed(q_function: QFunction, action: Any, mask: Flags) -> int:
    """Return the action index of `action`, or INVALID if `mask` forbids it."""
    raise NotImplementedError


@singledispatch
def store_action(q_function: QFunction, buffer: ReplayBuffer, row_id: int, action: Any) -> None:
    """Store the action that was taken in a row."""
    raise NotImplementedError


@singledispatch
def update_input_statistics(q_function: QFunction, buffer: ReplayBuffer, first_id: int, max_effect: float) -> None:
    """Add the rows from `first_id` up to the newest to the input statistics. `max_effect` is the range of returns."""
    raise NotImplementedError


@singledispatch
def normalize_inputs(q_function: QFunction) -> None:
    """Set the normalization of the untrained roots from the input statistics."""
    raise NotImplementedError


@singledispatch
def evaluate_row(q_function: QFunction, buffer: ReplayBuffer, row_id: int, item: int) -> RowValues:
    """Return a row's values, and store under `item` whatever is needed to fit the row."""
    raise NotImplementedError


@singledispatch
def add_held_out_error(q_function: QFunction, buffer: ReplayBuffer, row: int, item: int, td_error: float) -> None:
    """Add the TD error of an item whose row has never been fitted to the statistics that set the learning rates."""
    raise NotImplementedError


@singledispatch
def update_learning_rates(q_function: QFunction, step_size: float) -> None:
    """Set `step_size`, and recompute the weights that are derived from the held-out errors."""
    raise NotImplementedError


@singledispatch
def compute_regularization_strength(q_function: QFunction) -> float:
    """Return how far noise outweighs the differences between actions, from 0 to 1."""
    raise NotImplementedError


@singledispatch
def prefetch_item(q_function: QFunction, row: int, item: int) -> None:
    """Prefetch the memory that `fit_item` reads first."""
    raise NotImplementedError


@singledispatch
def fit_item(q_function: QFunction, buffer: ReplayBuffer, row: int, item: int, target: float) -> None:
    """Take one gradient step from the value of the row's action toward `target`, and store the row's residual."""
    raise NotImplementedError


@singledispatch
def grow_trees(q_function: QFunction, buffer: ReplayBuffer, stream: Record, row_id: int) -> None:
    """Add a fitted transition to the reservoirs of its leaves, which split once they have enough samples."""
    raise NotImplementedError


@singledispatch
def renormalize_leaves(q_function: QFunction) -> None:
    """Recompute the normalization of each leaf from its reservoir."""
    raise NotImplementedError


@singledispatch
def average_and_decay(q_function: QFunction, rate: float, decay_duration: float) -> None:
    """Move the Polyak average toward the weights by the fraction `rate`, and decay those for `decay_duration`."""
    raise NotImplementedError
