"""Infer the role of each column that no option names: a feature, a covariate, or ignored."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import polars as pl

from qforest._core.arrays import Floats, Ints
from qforest.datasets.column_values import ColumnValues, omit_columns, read_values
from qforest.datasets.dataset import IGNORED_ROLE, ColumnRole, Covariate, OfflineDataset, format_list
from qforest.datasets.end_flags import check_end_flags_named, find_end_flags
from qforest.datasets.features import is_usable_feature, read_features
from qforest.datasets.layout import NamedColumns
from qforest.datasets.leakage import is_post_action
from qforest.datasets.next_states import find_next_states
from qforest.datasets.propensities import find_propensities
from qforest.spaces.observations import MAX_FEATURES, ObservationPart, ObservationSpace
from qforest.tables.dates import parse_date_candidates
from qforest.tables.table import Column

_MAX_BLANK_FRACTION = 0.1  # a date or an id with more blanks may record a later event, such as a purchase


def assign_roles(
    dataset: OfflineDataset, named: NamedColumns, rows: Ints, candidates: ColumnValues, roles: dict[Column, ColumnRole]
) -> OfflineDataset:
    """Return `dataset` with its features, its covariates sorted by name, and the role of every column.

    `rows` are the table's rows that `dataset` holds, and `roles` has the columns whose role is already known.
    """
    action, dates, warning = named.roles["action"], named.layout.dates, ""
    selected = {column: read_values(column)[rows] for column in named.features or () if column.is_numeric}
    end_flags = find_end_flags(dataset, candidates)
    ignored = dict.fromkeys(end_flags, "it is an end flag: it is set only where an episode stops")
    if end_flags and "terminal" not in named.roles and named.features is None:
        check_end_flags_named(dataset, end_flags)
        names = format_list([column.name for column in end_flags])
        warning = f"If episodes terminate where {names} is set, say so with --terminal."
    known = {column: read_values(column)[rows] for column in (action, named.roles.get("order")) if column} | selected
    remaining = omit_columns(candidates, ignored)
    is_wide = named.features is None and len(remaining) > MAX_FEATURES
    usable = {column for column in remaining if is_wide and is_usable_feature(column, rows)}
    ignored |= find_next_states(dataset, remaining, known, action, lambda x: _read_timestamps(x, dates)[rows], usable)
    propensities = find_propensities(dataset, omit_columns(candidates, ignored), selected)
    ignored |= {column: propensity.reason for column, propensity in propensities.items()}

    roles = roles | {column: ColumnRole(column.name, IGNORED_ROLE, reason) for column, reason in ignored.items()}
    features, values, feature_roles = read_features(named.table, roles, named.features, rows, dataset.is_independent)
    covariates = [
        _read_covariate(dataset, column, rows, dates, named.features is not None and is_usable_feature(column, rows))
        for column, entry in feature_roles.items()
        if entry.role == IGNORED_ROLE and column in candidates
    ]
    # A propensity confounds only where the behavior policy used a variable that the log lacks.
    covariates += [
        Covariate(column.name, propensity.action_probabilities, "continuous", is_index=True)
        for column, propensity in propensities.items()
        if propensity.action_probabilities is not None
    ]
    covariates += _generate_known_covariates(dataset, named, rows)
    return dataclasses.replace(
        dataset,
        observations=ObservationSpace((ObservationPart((), (len(features),)),) * bool(features), tuple(features)),
        features=values,
        column_roles=tuple(roles.get(column) or feature_roles[column] for column in named.table.columns),
        covariates=tuple(sorted(filter(None, covariates), key=lambda covariate: covariate.name)),
        warning=warning,
    )


def _generate_known_covariates(dataset: OfflineDataset, named: NamedColumns, rows: Ints) -> Iterator[Covariate | None]:
    """Yield the episode, the time and the action mask, which are all known before the action."""
    episode, order = named.roles.get("episode"), named.roles.get("order")
    if episode:
        yield Covariate(episode.name, episode.identifiers[1][rows] * 1.0, is_index=True)
    if order and order.has_dates:
        yield _read_covariate(dataset, order, rows, named.layout.dates, is_usable=False)
    elif order:
        yield Covariate(order.name, order.compute_ranks(named.layout.dates)[rows] * 1.0, "ordinal")
    elif not episode and not dataset.is_independent:
        yield Covariate("the row order", rows * 1.0, is_index=True)
    if dataset.logged_masks is not None:
        patterns = np.unique(np.packbits(dataset.logged_masks, axis=1), axis=0, return_inverse=True)[1]
        yield Covariate("the action mask", patterns * 1.0, is_index=True)


def _read_covariate(
    dataset: OfflineDataset, column: Column, rows: Ints, date_order: str | None, is_usable: bool
) -> Covariate | None:
    """Return `column` as a covariate, or None if it is constant or is caused by the action.

    `is_usable` means that it could be a feature, so the `features` option omits it for an unknown reason.
    """
    is_timestamp = column.has_dates
    values = (_read_timestamps(column, date_order) if is_timestamp else _read_sort_keys(column))[rows]
    distinct_count, is_blank = len(np.unique(values)), np.isnan(values)
    if distinct_count < 2 or is_post_action(dataset, values if is_usable else is_blank * 1.0, column.is_numeric):
        return None
    return Covariate(
        column.name,
        values,
        "timestamp" if is_timestamp else "continuous" if is_usable and column.is_numeric else "identifier",
        is_index=not is_timestamp and distinct_count > len(values) / 2,
        is_pre_action=not is_usable and bool(is_blank.mean() <= _MAX_BLANK_FRACTION),
    )


def _read_timestamps(column: Column, date_order: str | None) -> Floats:
    """Return microseconds. Of several date orders, use the one that parses most cells and spans the least time."""
    if not column.is_temporal:
        parsed = [date.cast(pl.Float64).to_numpy() for date in parse_date_candidates(column.text, date_order).values()]
        if not parsed:  # periods, such as 2024Q1, whose format changes in later rows
            return _read_sort_keys(column)
        return min(parsed, key=lambda times: (np.isnan(times).sum(), np.nanmax(times) - np.nanmin(times)))
    times = column.typed_values
    if times.dtype in (pl.Date, pl.Datetime):
        times = times.dt.epoch("us")
    return times.to_physical().cast(pl.Float64).to_numpy()


def _read_sort_keys(column: Column) -> Floats:
    """Return the numbers, or else the rank of each label, with S9 before S10."""
    if column.is_numeric and not column.invalid_cell_count:
        return read_values(column)
    padded = column.text.str.pad_start(int(column.text.str.len_chars().to_frame().max().item() or 0))
    return padded.rank("dense").cast(pl.Float64).to_numpy()
