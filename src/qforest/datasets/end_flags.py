"""Detection of end flags: columns that mark the last row of an episode, in any encoding."""

import numpy as np

from qforest._core.arrays import Flags, Floats, Ints
from qforest._core.exceptions import QForestError
from qforest._core.scaling import standardize
from qforest.datasets.column_values import ColumnValues, are_equal, split_name
from qforest.datasets.dataset import OfflineDataset
from qforest.tables.table import Column

_MAX_P_VALUE = 1e-4
_MIN_INTERIOR_ROWS = 10
_MIN_FLAGGED_ROWS = 3
_MAX_FLAGGED_FRACTION = 0.35
_MIN_PERIOD = 10  # a shorter cycle, such as a week, is a feature
_MIN_RESET_ERROR_RATIO = 3
_MAX_TESTED_COLUMNS = 32
_END_WORDS = {"done", "dones", "terminal", "terminals", "terminated", "terminations"}
_END_WORDS |= {"timeout", "timeouts", "truncated", "truncation", "truncations"}


def find_end_flags(dataset: OfflineDataset, candidates: ColumnValues) -> dict[Column, Flags]:
    """Return the flagged rows of each candidate that is constant except where a known episode ends."""
    is_end = dataset.is_last | np.append(~dataset.is_decision[1:], False)
    # Without interior rows, a step counter or any feature with a fixed initial value would match.
    if np.count_nonzero(~is_end & ~dataset.is_first) < _MIN_INTERIOR_ROWS:
        return {}
    flags = {}
    for column, values in candidates.items():
        is_set = ~are_equal(values, values[is_end.argmin()])
        if is_set.any() and not is_set[~is_end].any():
            is_all_truncations = np.array_equal(is_set, ~dataset.is_transition) and dataset.terminated.any()
            if is_end.mean() ** is_set.sum() < _MAX_P_VALUE or is_all_truncations or _has_end_name(column):
                flags[column] = is_set
    return flags


def check_end_flags_named(dataset: OfflineDataset, flags: dict[Column, Flags]) -> None:
    """Reject a flag that is not a time limit, in a log with no terminal column: its terminal rewards would be lost."""
    for column, is_set in flags.items():
        if (dataset.episode_lengths[dataset.sum_by_episode(is_set) > 0] < dataset.episode_lengths.max()).any():
            raise QForestError(
                f"The column {column.name} is set only where an episode stops. Name it with --terminal (terminal=) if "
                "the episode terminated there, or with --truncated (truncated=) if it was truncated. If it was known "
                "before the action, list it with the other features in --features (features=)."
            )


def find_unnamed_timeouts(
    candidates: ColumnValues, states: ColumnValues, actions: Ints, is_end: Flags, has_terminal: bool
) -> dict[Column, Flags]:
    """Return the flagged rows of each candidate that marks a time limit, in a log with no episode column.

    `is_end` marks the known ends. Any other flag after which the `states` reset is rejected, since it may be terminal.
    """
    timeouts = {}
    for column, values in candidates.items():
        is_set = _read_rare_flag(values) & ~is_end
        has_name = _has_end_name(column)
        if is_set.sum() < (1 if has_name else _MIN_FLAGGED_ROWS):
            continue
        lengths = np.diff(np.flatnonzero(is_set | is_end), prepend=-1)
        is_periodic = bool((lengths[is_set[is_set | is_end]] == lengths.max()).all())
        if is_periodic and has_terminal and (lengths[:-1] < lengths.max()).sum() >= _MIN_FLAGGED_ROWS:
            timeouts[column] = is_set  # its period restarts after each terminal row
            continue
        others = [array for key, array in states.items() if key is not column]
        resets = _test_state_resets(others, actions, is_set, is_end)
        if not (resets or (resets is None and (has_name or (is_periodic and lengths.max() >= _MIN_PERIOD)))):
            continue
        if not (is_periodic and has_terminal):
            raise QForestError(
                f"The column {column.name} marks rows after which a new episode starts. Name it with --terminal "
                "(terminal=) if episodes terminate there, or with --truncated (truncated=) if they are truncated. If "
                "it is neither, list it in --features (features=) or in --exclude (exclude=)."
            )
        timeouts[column] = is_set
    return timeouts


def _has_end_name(column: Column) -> bool:
    return bool(_END_WORDS.intersection(split_name(column)))


def _read_rare_flag(values: Floats) -> Flags:
    """Return the rows that differ from the mode, for a column of up to three values. Otherwise no row is set."""
    if len(np.unique(values[:100])) <= 3:
        distinct, counts = np.unique(values, return_counts=True)
        if len(distinct) <= 3 and counts.max() >= (1 - _MAX_FLAGGED_FRACTION) * len(values):
            return ~are_equal(values, distinct[counts.argmax()])
    return np.zeros(len(values), np.bool_)


def _test_state_resets(states: list[Floats], actions: Ints, is_set: Flags, is_end: Flags) -> bool | None:
    """Return whether the autocorrelated states reset after the flagged rows, or None if there is no evidence."""
    flagged, unflagged = np.flatnonzero(is_set[:-1]), np.flatnonzero(~(is_set | is_end)[:-1])
    if len(flagged) < 2 * _MIN_FLAGGED_ROWS:
        return None
    resets, codes = [], actions[:-1] + 1
    counts = np.bincount(codes[unflagged], minlength=codes.max() + 1).clip(1)

    def average_by_action(terms: Floats) -> Floats:
        """Return each row's mean of `terms` over the unflagged rows with the same action."""
        return (np.bincount(codes[unflagged], terms[unflagged], len(counts)) / counts)[codes]

    for values in map(standardize, states[:_MAX_TESTED_COLUMNS]):
        current, following = values[:-1], values[1:]
        # An AR(1) model for each action, so that a reset which the action causes is expected.
        centered = current - average_by_action(current)
        errors = following - average_by_action(following)
        errors -= centered * average_by_action(centered * following) / np.maximum(average_by_action(centered**2), 1e-12)
        error, is_counter = np.mean(errors[unflagged] ** 2), (following >= current).all()
        if error < 0.5 * following[unflagged].var() and not is_counter:
            is_discontinuous = np.mean(errors[flagged] ** 2) > _MIN_RESET_ERROR_RATIO * error + 1e-9
            resets.append(is_discontinuous and following[flagged].var() <= errors[flagged].var() + 1e-9)
    return bool(np.mean(resets) > 0.5) if resets else None
