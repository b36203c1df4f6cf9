"""Query the policy under evaluation for its action in each row of a log."""

import contextlib
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import polars as pl

from qforest._core.arrays import Floats, Ints
from qforest._core.exceptions import QForestError, UserCodeError
from qforest.datasets.dataset import ActionBins, OfflineDataset, format_list
from qforest.datasets.layout import DatasetLayout
from qforest.offline.continuous_actions import compute_fractional_indices
from qforest.policy import Policy
from qforest.spaces.actions import MASK_KEY, DiscreteActionSpace
from qforest.spaces.factored import FactoredActionSpace
from qforest.spaces.mask_columns import get_mask_column_names, read_mask_columns
from qforest.tables.normalization import make_label_key
from qforest.tables.reading import read_table
from qforest.tables.table import Column, Table

type Rule = Callable[[dict[str, Any], Mapping[str, Any]], Any]


def query_target_actions(
    policy: Policy | Rule, dataset: OfflineDataset, table: Table | None, layout: DatasetLayout
) -> Floats:
    """Return the `TargetActions` of `policy` in the rows of `dataset`. `table` is None for a Minari dataset."""
    rows: Ints
    if table is None:
        features, rows = zip(dataset.observations.features, dataset.features.T, strict=True), np.arange(len(dataset))
        table = read_table(pl.DataFrame({each.name: list(map(each.decode_value, cells)) for each, cells in features}))
    else:
        assert dataset.source_rows is not None
        rows = dataset.source_rows
    if isinstance(policy, Policy):
        return _query_policy(policy, dataset, table, rows)
    hidden = [table[name] for name in (layout.action, layout.reward, layout.cost) if name is not None]
    frame = pl.DataFrame([column.inferred_cells.alias(column.name) for column in _list_visible_columns(table, hidden)])
    action_name = hidden[0].name if hidden else "the action"
    return _query_rule(policy, dataset, frame, table.row_numbers, rows, action_name)


def _list_visible_columns(table: Table, hidden: list[Column]) -> list[Column]:
    """Return the columns that are not `hidden`. Of several with one name, it is the last."""
    return list({column.name: column for column in table.columns if column not in hidden}.values())


def _generate_rows(frame: pl.DataFrame, rows: Ints) -> Iterator[dict[str, Any]]:
    return frame[rows].iter_rows(named=True) if frame.width else ({} for _ in rows)


def _query_rule(
    rule: Rule, dataset: OfflineDataset, frame: pl.DataFrame, row_numbers: Any, rows: Ints, action_name: str
) -> Floats:
    """Call `rule` on the `rows` of `frame` and validate its actions, in file order, so an error cites the first row."""
    actions, masks, indices = dataset.actions, dataset.action_masks, np.empty(len(dataset))
    find_action, labels = _make_action_lookup(actions), tuple(actions.choices or actions.codes.tolist())
    order = rows.argsort()
    for index, record in zip(order.tolist(), _generate_rows(frame, rows[order]), strict=True):
        try:
            action = rule(record, {MASK_KEY: masks[index].copy(), "actions": labels})
        except Exception as error:
            hint = ". A row has every column but the action and the outcome" * isinstance(error, KeyError)
            location = f"in row {row_numbers[rows[index]]}"
            raise UserCodeError(f"The rule raised {type(error).__name__} {location}: {error}{hint}.") from error
        if dataset.action_bins:
            value, reason = _convert_to_number(action), "and it must be a finite number"
        elif action is None:  # its text would match an action named "none"
            value, reason = None, f"and it must return one of the logged actions: {format_list(actions.labels)}"
        elif (value := find_action(action)) is None:
            reason = f"which is not among the logged actions: {format_list(actions.labels)}"
        elif not masks[index, int(value)] and dataset.is_decision[index]:
            value, reason = None, "which that row does not allow"
        if value is None:
            location = f"In row {row_numbers[rows[index]]}"
            raise QForestError(f"{location}, the rule returns {action!r:.60} for {action_name}, {reason}.")
        indices[index] = value
    return compute_fractional_indices(dataset.action_bins, indices) if dataset.action_bins else indices


def _query_policy(policy: Policy, dataset: OfflineDataset, table: Table, rows: Ints) -> Floats:
    """Return the actions of a saved policy. One that the log never takes has no overlap, and is not an error."""
    features, actions, bins = policy.observations.read_batch(table)[rows], policy.actions, dataset.action_bins
    allowed = np.tile(actions.all_allowed, (len(rows), 1))
    if isinstance(actions, FactoredActionSpace):
        if len(actions.components) > 1 or not dataset.has_ordinal_actions:
            raise QForestError(f"The policy has {actions}, and the log has {dataset.actions}.")
        values = actions.round_actions(policy.select_actions(features, allowed))[:, 0]
        return _locate_numbers(dataset, values)
    assert isinstance(actions, DiscreteActionSpace)
    if bins:
        return _locate_numbers(dataset, _list_numbers(actions)[policy.select_actions(features, allowed)])
    find_action = _make_action_lookup(dataset.actions)
    by_label, by_code = (np.array(list(map(find_action, each)), float) for each in (actions.labels, actions.codes))
    if np.isnan(indices := min(by_label, by_code, key=lambda each: np.isnan(each).sum())).all():
        raise QForestError(
            f"The policy's actions are {format_list(actions.labels)}, and none of them is among the logged actions: "
            f"{format_list(dataset.actions.labels)}."
        )
    names, is_logged = get_mask_column_names(actions.labels, policy.observations.names), ~np.isnan(indices)
    if (masks := read_mask_columns(table, names, all_allowed=True)) is not None:
        allowed &= masks[rows]
    allowed[:, is_logged] &= dataset.action_masks[:, indices[is_logged].astype(np.intp)]
    has_choice = allowed.any(axis=1)
    return np.where(has_choice, indices[policy.select_actions(features, allowed | ~has_choice[:, None])], np.nan)


def _locate_numbers(dataset: OfflineDataset, values: Floats) -> Floats:
    """Return the fractional index of each of `values` among the log's bins, or among its numeric actions."""
    bins = dataset.action_bins
    if bins is None:
        levels = _list_numbers(dataset.actions)
        bins = ActionBins("", levels, levels[0], levels[-1])
    return compute_fractional_indices(bins, values)


def _list_numbers(actions: DiscreteActionSpace) -> Floats:
    values = [_convert_to_number(code) for code in actions.codes]
    if None in values:
        raise QForestError(f"A continuous action can be compared only with plain numbers, got {actions}.")
    return np.array(values)


def _convert_to_number(action: Any) -> float | None:
    """Return a finite number or an array of one as a float, and else None."""
    values = np.asarray(action if isinstance(action, numbers.Number | np.ndarray | list) else None)
    with contextlib.suppress(TypeError, ValueError):
        return value if np.isfinite(value := float(values.item())) else None
    return None


def _make_action_lookup(actions: DiscreteActionSpace) -> Callable[[Any], int | None]:
    """Return a function that finds an action's index by its value, its label or its label key, in that order."""
    by_key = {make_label_key(label): index for index, label in enumerate(actions.labels)}
    by_value: dict[Any, int] = {label: index for index, label in enumerate(actions.labels)}
    for index, code in enumerate(actions.choices or actions.codes.tolist()):
        by_value[str(code) if isinstance(code, list) else code] = index

    def find_action(action: Any) -> int | None:
        value = action.tolist() if isinstance(action, np.ndarray | np.generic) else action
        value = value if isinstance(value, str | numbers.Number) else str(value)
        return by_value[value] if value in by_value else by_key.get(make_label_key(str(value)))

    return find_action
