"""Read a table as an `OfflineDataset`: parse the actions and rewards, sort the rows, and split them into episodes."""

import contextlib
import difflib
import re
from typing import Any

import numpy as np

from qforest._core.arrays import Flags, Floats, Ints
from qforest._core.exceptions import MAX_ABS_REWARD, QForestError
from qforest.datasets.action_columns import bin_actions, check_action_option, check_single_component, is_continuous
from qforest.datasets.column_values import ColumnValues, omit_columns, read_values
from qforest.datasets.dataset import IGNORED_ROLE, NO_ACTION, ActionBins, ColumnRole, OfflineDataset, format_list
from qforest.datasets.end_flags import find_unnamed_timeouts
from qforest.datasets.layout import DatasetLayout, NamedColumns
from qforest.datasets.leakage import check_target_leakage
from qforest.datasets.minari import is_minari, read_minari
from qforest.datasets.propensity_validation import check_propensities
from qforest.datasets.roles import assign_roles
from qforest.spaces.actions import MAX_ACTIONS, DiscreteActionSpace
from qforest.spaces.mask_columns import get_mask_column_names, read_mask_columns
from qforest.spaces.observations import ObservationSpace
from qforest.tables.normalization import BOOLEAN_VALUES, make_label_key, make_name_key
from qforest.tables.reading import read_table
from qforest.tables.table import Column, Table

_FLAG_VALUES = BOOLEAN_VALUES | {"1": 1, "0": 0, "yes": 1, "no": 0, "y": 1, "n": 0, "t": 1, "f": 0}
_SHUFFLED_FRACTION, _REVERSED_FRACTION = 0.4, 0.9  # of the date changes between rows that are decreases
_MAX_MASK_VALUES = 4  # with more, the column is an amount such as allowed_discount, and not a mask with typos
_MIN_NAME_SIMILARITY = 0.8  # of a misspelled mask column to the expected name, by difflib's ratio
_MIN_EXPECTED_ROWS = 10  # of an action where a misspelled mask column is 0, if it were not a mask


def read_dataset(source: Any, layout: DatasetLayout) -> OfflineDataset:
    """Return the validated dataset in `source`, which is a table's path, a data frame or a Minari dataset."""
    dataset, table = read_log(source, layout)
    if table is not None:
        table.close()
    return dataset


def read_log(source: Any, layout: DatasetLayout) -> tuple[OfflineDataset, Table | None]:
    """Return the dataset in `source`, and the table that its `source_rows` index. A Minari dataset has no table."""
    if is_minari(source):
        if layout != DatasetLayout():
            raise QForestError("A Minari dataset defines its own columns. Omit the column options.")
        return read_minari(source), None
    layout.check_options()
    names = [*layout.roles.values(), *(layout.features or ()), *(layout.exclude or ())]
    table = read_table(source, names, encoding=layout.encoding)
    if not len(table):
        raise QForestError("The log has a header, but no rows.")
    check_action_option(table, layout.action)
    dataset = _build_dataset(named := layout.find_columns(table))
    if layout.independent:  # sort the rows, so that their order has no effect
        features = dataset.features.T[np.argsort(list(map(make_label_key, dataset.observations.names)))]
        covariates = (covariate.values for covariate in dataset.covariates)
        optional = (array for array in (dataset.propensities, dataset.logged_weights) if array is not None)
        keys = [*optional, *covariates, dataset.rewards, dataset.action_indices, *features]
        dataset = dataset.select_rows(_sort_by_keys(keys))
    if dataset.logged_weights is not None and not dataset.logged_weights.all():
        dataset = dataset.select_rows(dataset.logged_weights > 0)
        dataset.check_learnable()
    if layout.propensity is not None:
        check_propensities(dataset, named.roles["propensity"].name)
    if layout.terminal is None and np.ptp(dataset.rewards[dataset.is_decision]) == 0:
        raise QForestError(
            f"Every decision has the same {dataset.outcome_name}, so no action can be better than another. If the "
            "objective is the episode length, name the termination column with --terminal (terminal=)."
        )
    if layout.features is None:
        check_single_component(dataset, named.roles["action"])
        check_target_leakage(dataset)
    return dataset, table


def _sort_by_keys(keys: list[Any]) -> Ints:
    """Return `np.lexsort(keys)`. The last key alone is sorted if it has no ties, which is several times faster."""
    order = np.argsort(keys[-1])
    return order if (np.diff(keys[-1][order]) > 0).all() else np.lexsort(keys)


def _build_dataset(named: NamedColumns) -> OfflineDataset:
    table, action, is_cost = named.table, named.roles["action"], "cost" in named.roles
    rewards, (actions, indices, bins) = _read_outcomes(named.outcome), _read_actions(action)
    roles = {column: ColumnRole(column.name, IGNORED_ROLE, "it is excluded") for column in named.excluded}
    roles |= {column: ColumnRole(column.name, role) for role, column in named.roles.items()}
    detail = f"continuous, from {bins.low:,.6g} to {bins.high:,.6g}, in {actions.count} bins" if bins else ""
    roles[action] = ColumnRole(action.name, "action", detail or format_list(actions.labels))
    # The columns whose role is inferred from their values.
    unnamed = (column for column in table.columns if column not in roles and column not in (named.features or ()))
    candidates = {column: read_values(column) for column in unnamed if column.is_scalar}
    masks, mask_columns = _read_masks(action, actions, indices, candidates)
    roles |= {column: ColumnRole(column.name, "action mask") for column in mask_columns}

    rows, is_first, terminated, timeouts = _split_episodes(named, indices, rewards, omit_columns(candidates, roles))
    roles |= {column: ColumnRole(column.name, "truncated", "it marks a time limit") for column in timeouts}
    is_final = (indices == NO_ACTION) | np.isnan(rewards)
    indices, rewards = np.where(is_final, NO_ACTION, indices), np.where(is_final, 0, -rewards if is_cost else rewards)
    dataset = OfflineDataset(
        ObservationSpace((), ()), actions, np.empty((len(rows), 0)), indices[rows], rewards[rows], terminated, is_first,
        None if masks is None else masks[rows], named.outcome.name, is_cost, _is_ordinal(action), notes=table.notes,
        action_bins=bins, propensities=_read_propensities(named, rows, is_final, bins),
        logged_weights=_read_weights(named, rows, is_first, is_final), source_rows=rows,
    )  # fmt: skip
    dataset.check_learnable()
    candidates = {column: values[rows] for column, values in omit_columns(candidates, roles).items()}
    return assign_roles(dataset, named, rows, candidates, roles)


def _split_episodes(
    named: NamedColumns, action_indices: Ints, rewards: Floats, candidates: ColumnValues
) -> tuple[Ints, Flags, Flags, list[Column]]:
    """Return the rows in order, which of them start an episode, which are terminal, and any unnamed timeout flags."""
    roles, is_independent, (rows, is_first) = named.roles, named.layout.independent, _sort_rows(named)
    is_final = ((action_indices == NO_ACTION) | np.isnan(rewards))[rows]  # a final observation, with no decision
    terminated, truncated = (
        _read_flags(roles[role])[rows] if role in roles else np.zeros(len(rows), np.bool_)
        for role in ("terminal", "truncated")
    )
    terminated, timeouts = terminated | is_independent, {}
    if "episode" not in roles:  # the row after a termination then starts the next episode
        is_first[1:] |= terminated[:-1]
        if not is_independent:
            flags = {column: values[rows] for column, values in candidates.items()}
            states = flags | {column: read_values(column)[rows] for column in named.features or () if column.is_scalar}
            states = {column: values for column, values in states.items() if column.is_numeric}
            is_end = terminated | truncated
            timeouts = find_unnamed_timeouts(flags, states, action_indices[rows], is_end, "terminal" in roles)
    truncated = np.any([truncated, *timeouts.values()], axis=0)
    # The final observation may follow the truncated row.
    is_first[1:] |= (truncated | (np.roll(truncated, 1) & is_final))[:-1] & ~is_final[1:]
    is_last, positions = np.append(is_first[1:], True) & (not is_independent), rows.argsort()
    subject = "every decision needs" if is_independent else "only an episode's last row may omit"
    reason, hint = f"and {subject} its action and outcome", "For a no-op action, write 0 or a label"
    roles["action"].reject_cells((action_indices == NO_ACTION) & ~is_last[positions], f"{reason}. {hint}")
    named.outcome.reject_cells(np.isnan(rewards) & ~is_last[positions], reason)
    if "terminal" in roles:
        is_invalid = (terminated & ~is_last & ~np.append(is_final[1:], False))[positions]
        roles["terminal"].reject_cells(is_invalid, "but its episode has later rows. Give those an episode of their own")
    return *_drop_orphan_observations(rows, is_first, terminated, is_final), list(timeouts)


def _drop_orphan_observations(rows: Ints, is_first: Flags, is_end: Flags, is_final: Flags) -> tuple[Ints, Flags, Flags]:
    """Drop each final observation that starts its episode or follows a termination.

    `is_end` marks terminations. Its flag on a final observation moves to the decision before it.
    """
    terminated = is_end | np.append((is_end & is_final & ~is_first)[1:], False)
    is_kept = ~(is_final & (is_first | np.roll(terminated, 1)))
    return rows[is_kept], is_first[is_kept], terminated[is_kept]


def _read_outcomes(column: Column) -> Floats:
    if not column.is_numeric:
        row = column.text.is_not_null().arg_max() or 0
        raise column.make_cell_error(row, "but a reward or a cost must be a number")
    values = column.to_numbers()
    column.reject_cells(abs(values) > MAX_ABS_REWARD, f"and the limit is {MAX_ABS_REWARD:g}")
    return values


def _read_propensities(named: NamedColumns, rows: Ints, is_final: Flags, bins: ActionBins | None) -> Floats | None:
    """Return the propensities of `rows`. `is_final` marks the table's rows that hold no decision, and need none."""
    if (column := named.roles.get("propensity")) is None:
        return None
    if bins:
        raise QForestError(
            f"--propensity (propensity=) requires discrete actions, and {bins.name} is continuous. Name {column.name} "
            "with --exclude (exclude=) instead, and the propensities are estimated."
        )
    values = np.where(is_final, 1, column.to_numbers())
    column.reject_cells(~((values > 0) & (values <= 1)), "and a propensity must be in (0, 1]")
    return values[rows]


def _read_weights(named: NamedColumns, rows: Ints, is_first: Flags, is_final: Flags) -> Floats | None:
    """Return the weights of `rows`. `is_first` is by entry of `rows`, and `is_final` by row of the table."""
    if (column := named.roles.get("weight")) is None:
        return None
    values = column.to_numbers()
    column.reject_cells(~(values >= 0) & ~is_final, "and a weight must be a number >= 0")
    weights, is_changed = values[rows[is_first]][is_first.cumsum() - 1], np.zeros(len(values), np.bool_)
    is_changed[rows] = (values[rows] != weights) & ~is_final[rows]
    hint = ". If each row is a separate decision, pass --independent (independent=True)" * (
        "episode" not in named.roles
    )
    column.reject_cells(is_changed, f"and a weight must be the same in every row of an episode{hint}")
    if not weights.any():
        raise QForestError(f"The weight column, {column.name}, must have a positive value, got only zeros.")
    return weights


def _read_actions(column: Column) -> tuple[DiscreteActionSpace, Ints, ActionBins | None]:
    """Return the action space, each row's index in it, and the bins of a continuous action."""
    choices: list[Any]
    if _is_ordinal(column) and is_continuous(column):
        bins, choices, indices = bin_actions(column)
    else:
        bins, (choices, indices) = None, _read_discrete_actions(column)
    names = tuple(map(str, choices))
    return DiscreteActionSpace((len(choices),), (0,), names=names, choices=tuple(choices)), indices, bins


def _read_discrete_actions(column: Column) -> tuple[list[Any], Ints]:
    """Return the distinct actions and each row's index. Only plain numbers and booleans are parsed."""
    labels, indices = column.labels
    if len(labels) > MAX_ACTIONS:
        raise QForestError(
            f"The action column, {column.name}, has {len(labels):,} distinct values, and the limit is "
            f"{MAX_ACTIONS:,}. Merge them into fewer."
        )
    choices: list[Any] = labels
    if labels and set(map(make_label_key, labels)) <= set(BOOLEAN_VALUES):
        choices = [bool(BOOLEAN_VALUES[make_label_key(label)]) for label in labels]
    elif _is_ordinal(column):
        values = column.to_numbers()
        distinct = np.unique(values[~np.isnan(values)])
        indices = np.where(np.isnan(values), NO_ACTION, np.searchsorted(distinct, values))
        choices = [int(value) if value.is_integer() else value for value in distinct.tolist()]
        if _has_number_formatting(column):
            cells, codes = column.distinct_cells
            choices = [cells[codes[indices == index].min()] for index in range(len(distinct))]
    if not choices:
        raise QForestError(f"The action column, {column.name}, is blank.")
    return choices, indices


def _read_masks(
    action: Column, actions: DiscreteActionSpace, action_indices: Ints, candidates: ColumnValues
) -> tuple[Flags | None, list[Column]]:
    """Return the masks as [row, action], or None if they forbid nothing, and their `allowed_ACTION` columns."""
    table = action.table
    flags = {
        make_name_key(column.name): column
        for column, values in candidates.items()
        if make_name_key(column.name).removeprefix("log ").startswith("allowed ")
        and len(np.unique(values)) <= _MAX_MASK_VALUES
    }
    others = [name for name in table.names if make_name_key(name) not in flags or f"log {make_name_key(name)}" in flags]
    names = get_mask_column_names(actions.labels, others)
    _check_mask_spelling(table, names, action_indices, candidates)
    if (masks := read_mask_columns(table, names, all_allowed=True)) is None:
        return None, []
    is_forbidden = (action_indices != NO_ACTION) & ~masks[np.arange(len(action_indices)), action_indices]
    if is_forbidden.any():
        action.reject_cells(is_forbidden, f"which {names[action_indices[is_forbidden.argmax()]]} forbids")
    masks[~masks.any(axis=1)] = True  # a final observation may allow nothing
    # The rest of `flags` are the masks of actions that the log never contains.
    return None if masks.all() else masks, [column for column in flags.values() if column.name not in others]


def _check_mask_spelling(table: Table, names: list[str], action_indices: Ints, candidates: ColumnValues) -> None:
    """Reject a flag column whose name is close to a missing one of `names`, and which acts as that action's mask."""
    indices, table_keys = (
        {make_name_key(name): index for index, name in enumerate(names)},
        map(make_name_key, table.names),
    )
    missing_keys = sorted(set(indices) - set(table_keys))
    for column, values in candidates.items():
        if (key := make_name_key(column.name)) in indices or not ((values == 0) | (values == 1)).all():
            continue
        for match in difflib.get_close_matches(key, missing_keys, cutoff=_MIN_NAME_SIMILARITY):
            is_taken, is_zero = action_indices == indices[match], values == 0
            if is_taken.mean() * is_zero.sum() >= _MIN_EXPECTED_ROWS and not (is_taken & is_zero).any():
                raise QForestError(
                    f"The column {column.name} looks like a misspelled action mask. Rename it to "
                    f"{names[indices[match]]}. If it is not a mask, name it with --features (features=) or --exclude "
                    "(exclude=)."
                )


def _has_number_formatting(column: Column) -> bool:
    """Return whether any number is written like 10%, $5 or 007."""
    return column.text.str.contains(r"[\p{Sc}%]|^0\d").any()


def _is_ordinal(column: Column) -> bool:
    """Return whether every action is a number. Among 10% and 25%, "None" is a label and not a missing value."""
    is_numeric = column.is_numeric and not column.invalid_cell_count
    return is_numeric and not (_has_number_formatting(column) and "none" in map(make_label_key, column.labels[0]))


def _read_flags(column: Column) -> Flags:
    labels, codes = column.labels
    default = 1 if len(labels) == 1 and (codes < 0).any() else np.nan  # a single label among blanks, such as x, is true
    flags = np.array([*(_FLAG_VALUES.get(make_label_key(label), default) for label in labels), 0])[codes]
    column.reject_cells(np.isnan(flags), "and must be true or false, yes or no, 1 or 0, or blank")
    return flags == 1


def _sort_rows(named: NamedColumns) -> tuple[Ints, Flags]:
    """Return the row indices sorted by episode and time, and which of those start an episode. Reject duplicates."""
    table, episode, order = named.table, named.roles.get("episode"), named.roles.get("order")
    episodes = _read_episode_indices(episode) if episode else np.zeros(len(table), np.intp)
    times = order.compute_ranks(named.layout.dates) if order else np.arange(len(table))
    rows = np.lexsort([times, episodes])
    is_first = np.diff(episodes[rows], prepend=-1) != 0
    if len(ties := np.flatnonzero(~is_first[1:] & (np.diff(times[rows]) == 0))):
        first, second = rows[ties[0] : ties[0] + 2].tolist()
        key = " and ".join(f"{column.name} {column.text[first]}" for column in (episode, order) if column)
        hint = "" if episode else " If the log interleaves several units, name their column with --episode."
        raise QForestError(
            f"Rows {table.row_numbers[first]} and {table.row_numbers[second]} both have {key}. Delete the duplicate "
            f"rows, or name a finer order column.{hint}"
        )
    if not order and (pair := table.find_duplicate_rows()):
        raise QForestError(
            f"Row {pair[1]} repeats row {pair[0]} in every column. Delete the duplicate rows. If they are separate "
            "decisions, add a column that numbers the rows."
        )
    if not (order or named.layout.independent):
        _check_dates_ascending(named, rows, is_first)
    return rows, is_first


def _check_dates_ascending(named: NamedColumns, rows: Ints, is_first: Flags) -> None:
    """Reject the file's order if every date column contradicts it, as when an export lists the newest row first."""
    decreases = {}  # by column name, as a fraction of its changes
    for column in named.table.columns:
        if column not in named.excluded and not column.is_numeric and column.has_dates:
            with contextlib.suppress(QForestError):  # the order of these dates is ambiguous
                if (changes := np.diff(column.compute_ranks(named.layout.dates)[rows])[~is_first[1:]]).any():
                    decreases[column.name] = np.mean(changes[changes != 0] < 0)
    if decreases and min(decreases.values()) > (_REVERSED_FRACTION if named.features else _SHUFFLED_FRACTION):
        raise QForestError(
            f"The rows are not in the order of {next(iter(decreases))}. Name the column that orders them with --order "
            "(order=). If they are already in order, name those dates with --exclude (exclude=)."
        )


def _read_episode_indices(column: Column) -> Ints:
    """Return each row's episode, numbered in an order that ignores punctuation in the ids, as in 1,000."""
    labels, codes = column.identifiers
    column.reject_cells(codes < 0, "and every row must name its episode")
    keys = [re.sub(r"\W", "", make_label_key(label)).rjust(20) for label in labels]
    return np.argsort(keys, kind="stable").argsort()[codes]
