"""Feature detection: which columns of a log are features, and whether each is numeric or categorical."""

from collections.abc import Mapping, Sequence

import numpy as np

from qforest._core.arrays import Floats, Ints
from qforest._core.exceptions import QForestError
from qforest._core.storage import is_in_range
from qforest.datasets.dataset import IGNORED_ROLE, MAX_LISTED_NAMES, ColumnRole, format_list
from qforest.spaces.observations import MAX_FEATURES, Feature
from qforest.tables.normalization import make_name_key
from qforest.tables.table import Column, Table

_MAX_LEVELS = 100  # unless the `features` option selects the column
_MAX_CODED_LEVELS = 20  # a column with at most this many quantities, such as 5 kg and 10 kg, is a category
_MIN_TEXT_CELLS = 10  # among numbers, as in 0, 1, 2 and 3+, to count as a level and not as typos


class _NotAFeatureError(Exception):
    """Its message is the reason why a column is ignored."""


def read_features(
    table: Table,
    assigned: Mapping[Column, ColumnRole],
    selected: Sequence[Column] | None,
    rows: Ints,
    is_optional: bool,
) -> tuple[list[Feature], Floats, dict[Column, ColumnRole]]:
    """Return the features, their values in `rows`, and the role of each column that is not in `assigned`.

    `selected` is the `features` option. Unless `is_optional`, there must be a feature.
    """
    features, values, roles = [], [], {}
    for column in (column for column in table.columns if column not in assigned):
        try:
            if selected is not None and column not in selected:
                raise _NotAFeatureError("not among the selected features")
            feature, cells = _read_feature(column, rows, is_selected=selected is not None)
        except _NotAFeatureError as reason:
            roles[column] = ColumnRole(column.name, IGNORED_ROLE, str(reason))
            continue
        table[column.name]  # raises if the name is duplicated
        roles[column] = _describe_feature(feature, cells)
        features.append(feature)
        values.append(cells)
    if not (features or is_optional):
        ignored = [entry for entry in (*assigned.values(), *roles.values()) if entry.role == IGNORED_ROLE]
        reasons = "".join(f" {name}: {reason}." for name, _, reason in ignored[:MAX_LISTED_NAMES])
        raise QForestError(
            "A log of episodes must contain a feature: a column that was known before the action. If the decisions are "
            f"independent, pass --independent (independent=True).{reasons}"
        )
    check_feature_count(sum((len(feature.levels) or 1) + feature.may_be_blank for feature in features))
    return features, np.column_stack([np.empty((len(rows), 0)), *values]), roles


def check_feature_count(count: int) -> None:
    """Raise `QForestError` if `count`, a lower bound on the number of features, exceeds `MAX_FEATURES`."""
    if count > MAX_FEATURES:
        raise QForestError(
            f"The log has {count:,} or more features, counting each level of a category, and the limit is "
            f"{MAX_FEATURES:,}. Select fewer with --features (features=), or omit columns with --exclude (exclude=)."
        )


def is_usable_feature(column: Column, rows: Ints) -> bool:
    """Return whether the column's type would make it a feature by default, even if it has an invalid cell."""
    try:
        _read_feature(column, rows, is_selected=False)
    except (_NotAFeatureError, QForestError) as error:
        return isinstance(error, QForestError)
    return True


def _read_feature(column: Column, rows: Ints, is_selected: bool) -> tuple[Feature, Floats]:
    """Return the feature and its values in `rows`, or raise `_NotAFeatureError`."""
    if not column.name or column.name.startswith("Unnamed: "):
        raise _NotAFeatureError("it has no name")
    if not column.is_scalar:
        raise _NotAFeatureError("its cells are neither numbers nor text")
    values: Floats
    if column.is_numeric and not _has_category_codes(column):
        values = column.to_numbers()[rows]
        feature = Feature(column.name, may_be_blank=bool(np.isnan(values).any()))
        if not is_selected and _is_row_number(values):
            raise _NotAFeatureError("it is a row number")
        has_id_name = make_name_key(column.name).split()[-1:] == ["id"]
        if not is_selected and has_id_name and len(np.unique(values)) > _MAX_LEVELS:
            raise _NotAFeatureError("it holds identifiers")
        if not is_selected and _is_numeric_date(values):
            raise _NotAFeatureError("it holds dates")
    else:
        feature, values = _read_category(column, rows, is_selected)
    if np.isnan(values).all() or (not is_selected and (values == values[0]).all()):
        raise _NotAFeatureError("it is blank" if feature.may_be_blank else "it is constant")
    return feature, values


def _has_category_codes(column: Column) -> bool:
    has_text = column.invalid_cell_count >= _MIN_TEXT_CELLS
    return column.is_categorical or (has_text and column.text.n_unique() <= _MAX_CODED_LEVELS)


def _is_numeric_date(values: Floats) -> bool:
    """Return whether every value has the form YYYYMMDD."""
    if not 19_000_000 < values[0] < 21_000_000:
        return False
    year, month, day = values // 10_000, values // 100 % 100, values % 100
    return is_in_range(year, 1900, 2100) and is_in_range(month, 1, 12) and bool(np.isin(day, range(1, 32)).all())


def _is_row_number(values: Floats) -> bool:
    """Return whether `values` are unique integers with few gaps."""
    return bool(np.ptp(values) < 2 * len(values) and not (values % 1).any() and len(np.unique(values)) == len(values))


def _read_category(column: Column, rows: Ints, is_selected: bool) -> tuple[Feature, Floats]:
    if column.has_dates:
        if is_selected:
            raise column.make_cell_error(rows[0], "and a date cannot be a feature. Derive one, such as a weekday")
        raise _NotAFeatureError("it holds dates")
    distinct_count = column.text.n_unique()
    if distinct_count > _MAX_CODED_LEVELS and column.has_units:
        reason = "which is a number with a unit. Move the unit to the column's name, or exclude the column"
        raise column.make_cell_error(rows[0], reason)
    max_levels = MAX_FEATURES if is_selected else min(_MAX_LEVELS, max(len(rows) // 10, 2))
    if distinct_count > 10 * max_levels or len(column.labels[0]) > max_levels:  # the first test is the faster one
        if is_selected:
            raise QForestError(f"{column.name} must have at most {MAX_FEATURES:,} levels, got {distinct_count:,}.")
        raise _NotAFeatureError(f"{distinct_count:,} distinct values are too many for a category")
    labels, codes = column.labels
    used_codes = np.setdiff1d(codes[rows], [-1])
    values = np.where(codes[rows] < 0, np.nan, np.searchsorted(used_codes, codes[rows]))
    levels, has_blanks = tuple(labels[code] for code in used_codes), bool(np.isnan(values).any())
    return Feature(column.name, (0, len(levels) - 1), levels, has_blanks, is_coded=False), values


def _describe_feature(feature: Feature, values: Floats) -> ColumnRole:
    detail = format_list(feature.levels) or f"{np.nanmin(values):,.6g} to {np.nanmax(values):,.6g}"
    if blank_count := np.isnan(values).sum():
        detail += f"; unknown in {blank_count:,} row{'s' * int(blank_count > 1)}"
    return ColumnRole(feature.name, "category" if feature.levels else "number", detail)
