"""A statistical test of whether the rows of a detected table are the features of the actions.

The per-item head is exact if the outcome of an action depends only on that action's input, and not on its index: then
relabeling the items is a symmetry of the problem (Ravindran and Barto, 2004). The outcomes are the reward, the
termination, and the changes in the selected row and in the columns outside the table. Two held-out gains are compared:

- The *selection gain* is what a regression on the input gains from knowing that the row was selected.
- The *index gain* is what the action's index and the whole observation add to that regression.
"""

from typing import NamedTuple

import numpy as np

from qforest._core.arrays import Flags, Floats, Ints
from qforest._core.scaling import standardize
from qforest.agents.replay_buffer import NO_TRANSITION, TERMINATED, ReplayBuffer, get_used_rows
from qforest.spaces.columns import decode_columns
from qforest.spaces.items import ItemLayout, compute_item_inputs

_MAX_SAMPLES = 4096
_EARLY_ROWS = 1024  # in which many actions are random. A greedy policy hides the effect of the row on the reward
_FOLD_COUNT = 4
_HINGE_COUNT = 48
_MAX_STANDARD_SCORE = 5.0
_RIDGE_PENALTY = 4.0  # in samples
_UNPENALIZED_SCALE = 1000.0  # of the features, under which that penalty is negligible
_BLOCK_COUNT = 64  # of consecutive samples, which the z-scores treat as independent
_MIN_Z_SCORE = 3.5
_MAX_GAIN_RATIO = 0.3  # of the index gain to the selection gain, and to the error without the index
_NEGLIGIBLE_GAIN = 0.005
_MIN_REWARD_GAIN = 0.05
_REWARD, _FIRST_ATTRIBUTE = 0, 2  # indices of outcomes


class _Samples(NamedTuple):
    """Standardized transitions. `inputs` and `outcomes` hold the selected items, and then an unselected one of each."""

    x: Floats
    actions: Ints
    folds: Ints
    inputs: Floats
    outcomes: Floats


class _Gains(NamedTuple):
    """Fractions of each outcome's variance."""

    selection_gain: Floats
    index_gain: Floats
    error: Floats  # without the index


def has_action_features(buffer: ReplayBuffer, layout: ItemLayout, rng: np.random.Generator) -> bool:
    """Return whether the selected row explains an outcome in `buffer`, and the action's index adds little to it."""
    samples, early_samples = (_sample_transitions(buffer, layout, stop, rng) for stop in (None, _EARLY_ROWS))
    linear = _compute_gains(samples, samples.inputs)
    nonlinear = _compute_gains(samples, _append_hinges(samples.inputs, rng))
    selection_gains = np.maximum(linear.selection_gain, nonlinear.selection_gain)
    is_affected = selection_gains > _NEGLIGIBLE_GAIN
    early_gains = _compute_gains(early_samples, early_samples.inputs).selection_gain
    if max(selection_gains[_REWARD], early_gains[_REWARD]) < _MIN_REWARD_GAIN:
        return bool(is_affected.any() and not _is_index_needed(linear, selection_gains).any())
    # The selected row explains the reward, so the rows may differ in their distributions. Then the index is a proxy for
    # nonlinear effects, and predicts the attributes that no action affects. Neither is evidence against the table.
    is_checked = np.ones_like(is_affected)
    attributes = slice(_FIRST_ATTRIBUTE, _FIRST_ATTRIBUTE + layout.item_columns.shape[1])
    is_checked[attributes] = is_affected[attributes]
    return not (
        is_checked & _is_index_needed(linear, selection_gains) & _is_index_needed(nonlinear, selection_gains)
    ).any()


def _is_index_needed(gains: _Gains, selection_gains: Floats) -> Flags:
    return gains.index_gain > _MAX_GAIN_RATIO * np.minimum(selection_gains, gains.error) + _NEGLIGIBLE_GAIN


def _compute_gains(samples: _Samples, features: Floats) -> _Gains:
    """Return the gains of a regression on `features`, which has a row for each of `samples.inputs`."""
    x, actions, folds, inputs, outcomes = samples
    selected = slice(len(actions))
    pooled_errors = (outcomes - _predict_held_out(features, outcomes, np.tile(folds, 2)))[selected]
    predictions = _predict_held_out(features[selected], outcomes[selected], folds)
    errors = outcomes[selected] - predictions
    corrections = [
        _predict_held_out(x, errors, folds),
        *(_predict_by_action(columns, errors, folds, actions) for columns in (x[:, :0], inputs[selected], x)),
        # The columns of stacked frames are nearly collinear, and only an unpenalized fit can use their differences.
        _predict_by_action(x * _UNPENALIZED_SCALE, outcomes[selected], folds, actions) - predictions,
    ]
    index_gains = np.stack([_compute_significant_gains(errors, correction) for correction in corrections]).max(axis=0)
    selection_gains = _compute_significant_gains(pooled_errors, pooled_errors - errors)
    return _Gains(selection_gains, index_gains, (errors**2).mean(axis=0))


def _sample_transitions(
    buffer: ReplayBuffer, layout: ItemLayout, stop: int | None, rng: np.random.Generator
) -> _Samples:
    """Return evenly spaced transitions of each action from the rows before `stop`, so that no action dominates."""
    transitions, item_count = get_used_rows(buffer).transitions[:stop], len(layout.item_columns)
    is_sampled = np.zeros(len(transitions), np.bool_)
    for action in range(item_count):
        rows = np.flatnonzero((transitions["outcome"] != NO_TRANSITION) & (transitions["action"] == action))
        is_sampled[rows[:: len(rows) * item_count // _MAX_SAMPLES + 1]] = True
    rows = np.flatnonzero(is_sampled)
    actions = transitions["action"][rows].astype(np.int64)
    folds = np.arange(len(rows)) * _FOLD_COUNT // len(rows)  # contiguous, since consecutive rows are dependent
    unselected = (actions + rng.integers(1, item_count, len(rows))) % item_count
    inputs, outcomes = _read_items(buffer, layout, np.tile(rows, 2), np.append(actions, unselected))
    x = buffer.rows.x[rows, : len(buffer.columns)].astype(np.float64)
    states, inputs, outcomes = (standardize(values, _MAX_STANDARD_SCORE) for values in (x, inputs, outcomes))
    return _Samples(states, actions, folds, inputs, outcomes)


def _read_items(buffer: ReplayBuffer, layout: ItemLayout, rows: Ints, items: Ints) -> tuple[Floats, Floats]:
    """Return the input and the outcomes of `items[i]` in the transition at `rows[i]`, in the units of the features."""
    transitions = buffer.rows.transitions[rows]
    is_terminated = transitions["outcome"] == TERMINATED
    next_rows = np.where(is_terminated, rows, (rows + 1) % len(buffer.rows.x))
    x, next_x = (decode_columns(buffer.columns, buffer.rows.x[indices]) for indices in (rows, next_rows))
    changes = next_x - x
    own_changes = np.take_along_axis(changes, layout.item_columns[items], axis=1)
    outcomes = np.column_stack([transitions["reward"], is_terminated, own_changes, changes[:, layout.shared_columns]])
    return compute_item_inputs(layout, x, items), outcomes


def _append_hinges(inputs: Floats, rng: np.random.Generator) -> Floats:
    """Return `inputs` with random nonlinear features."""
    weights = rng.normal(size=(inputs.shape[1], _HINGE_COUNT)) / np.sqrt(inputs.shape[1])
    return np.hstack([inputs, np.maximum(inputs @ weights + rng.normal(size=_HINGE_COUNT) / 2, 0)])


def _predict_held_out(features: Floats, targets: Floats, folds: Ints) -> Floats:
    """Return the predictions of a ridge regression for each fold, after fitting it to the other folds."""
    features, predictions = np.column_stack([features, np.ones(len(features))]), np.zeros_like(targets)
    for fold in range(_FOLD_COUNT):
        train, train_targets = features[folds != fold], targets[folds != fold]
        if len(train) < features.shape[1]:  # the dual form is smaller
            weights = train.T @ np.linalg.solve(train @ train.T + _RIDGE_PENALTY * np.eye(len(train)), train_targets)
        else:
            gram = train.T @ train + _RIDGE_PENALTY * np.eye(features.shape[1])
            weights = np.linalg.solve(gram, train.T @ train_targets)
        predictions[folds == fold] = features[folds == fold] @ weights
    return predictions


def _predict_by_action(features: Floats, targets: Floats, folds: Ints, actions: Ints) -> Floats:
    predictions = np.zeros_like(targets)
    for action in np.unique(actions):
        rows = actions == action
        predictions[rows] = _predict_held_out(features[rows], targets[rows], folds[rows])
    return predictions


def _compute_significant_gains(errors: Floats, corrections: Floats) -> Floats:
    """Return by column the mean squared error that the best multiple of `corrections` removes, if it is significant."""
    products = errors * corrections
    block_sums = np.array([block.sum(axis=0) for block in np.array_split(products, _BLOCK_COUNT)])
    is_significant = block_sums.sum(axis=0) > _MIN_Z_SCORE * np.linalg.norm(block_sums, axis=0)
    gains = np.zeros(errors.shape[1])
    return np.divide(products.mean(axis=0) ** 2, (corrections**2).mean(axis=0), out=gains, where=is_significant)
