"""The action column of a log: bins for a continuous action, and checks that reject an action of several components."""

import re
from collections.abc import Sequence

import numpy as np

from qforest._core.arrays import Ints
from qforest._core.exceptions import QForestError
from qforest._core.formatting import compute_decimal_count
from qforest.datasets.column_values import factorize, split_name
from qforest.datasets.dataset import NO_ACTION, ActionBins, OfflineDataset, format_list
from qforest.spaces.actions import MAX_ACTIONS
from qforest.tables.normalization import make_name_key
from qforest.tables.table import Column, Table

_COMPONENT_COLUMN_PATTERN = re.compile(r"(log_)?action[.\[]")
_ONE_COLUMN_HINT = (
    "Offline RL supports only one column of actions. Make such a column, or train ForestQ on a simulator."
)
_MAX_SPARSE_LEVELS, _MIN_LEVEL_ROWS = 30, 10  # more levels than the first, with fewer rows each, are continuous
_MAX_FRACTIONAL_LEVELS = 100


def get_component_column_names(component_names: Sequence[str]) -> list[str]:
    """Return "action.NAME" for each component. A default name, such as "action" or "action[0]", is kept."""
    if list(component_names) == ["action"] or all(name.startswith("action[") for name in component_names):
        return list(component_names)
    return [f"action.{name}" for name in component_names]


def check_action_option(table: Table, action: object) -> None:
    """Raise if the option `action` lists several columns, or is "action" where `table` has only its components."""
    if isinstance(action, list | tuple):
        raise QForestError(f"action must name one column, got {action!r}. {_ONE_COLUMN_HINT}")
    names = list(filter(_COMPONENT_COLUMN_PATTERN.match, table.names))
    if names and action == "action" and action not in map(make_name_key, table.names):
        raise QForestError(
            f"The log's action has a column for each component: {format_list(names)}. {_ONE_COLUMN_HINT}"
        )


def check_single_component(dataset: OfflineDataset, action: Column) -> None:
    """Raise if `action` is one component of an action, and other components would be used as features."""
    others = list(filter(_COMPONENT_COLUMN_PATTERN.match, dataset.observations.names))
    if others and _COMPONENT_COLUMN_PATTERN.match(action.name):
        raise QForestError(
            f"The log's action has several components: {format_list([action.name, *others])}. {_ONE_COLUMN_HINT} "
            f"To learn {action.name} alone, name the other components with --exclude (exclude=)."
        )


def is_continuous(action: Column) -> bool:
    """Return whether the numeric column `action` has too many distinct values to learn each one separately."""
    if action.is_categorical or split_name(action)[-1:] == ["id"]:
        return False
    values = action.to_numbers()
    distinct = np.unique(values[~np.isnan(values)])
    is_sparse = len(distinct) > max(_MAX_SPARSE_LEVELS, len(values) / _MIN_LEVEL_ROWS)
    return is_sparse or len(distinct) > (_MAX_FRACTIONAL_LEVELS if (distinct % 1).any() else MAX_ACTIONS)


def bin_actions(action: Column) -> tuple[ActionBins, list[float], Ints]:
    """Return the quantile bins of a continuous action, their rounded centers, and each row's bin.

    The bin count grows as the fifth root of the row count, which balances the bias of smoothing against the variance.
    Equal values share a bin, so a frequent value, such as a dose of 0, has a bin of its own.
    """
    cells, indices = action.to_numbers(), np.full(len(action.table), NO_ACTION)
    values = cells[is_known := ~np.isnan(cells)]
    _, ranks, counts = np.unique(values, return_inverse=True, return_counts=True)
    quantiles = (counts.cumsum() - counts / 2) / len(values)
    indices[is_known] = bins = factorize(np.floor(quantiles * round(2 * len(values) ** 0.2)))[ranks]
    centers = np.bincount(bins, values) / np.bincount(bins)
    low, high = float(values.min()), float(values.max())
    if (values % 1).any():
        choices = centers.round(compute_decimal_count(np.diff(centers).min(), 3)).clip(low, high).tolist()
    else:
        low, high, choices = int(low), int(high), list(map(round, centers.tolist()))
    return ActionBins(action.name, centers, low, high), choices, indices
