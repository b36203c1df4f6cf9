"""Detection of next-state columns: those that hold the value that another column has in the next row.

A lagged feature gives the same pattern (`price` holds the next row's `previous_price`), so each pair is also tested
for the direction of time. A pair with no evidence either way counts as a next state, which cannot cause a false gain.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from qforest._core.arrays import Flags, Floats, Ints
from qforest._core.exceptions import QForestError
from qforest._core.scaling import standardize
from qforest.datasets.column_values import ColumnValues, are_equal, omit_columns, split_name
from qforest.datasets.dataset import OfflineDataset
from qforest.datasets.features import check_feature_count
from qforest.tables.table import Column

type TimestampReader = Callable[[Column], Floats]

_MAX_TESTED_ROWS, _SCREENED_ROWS, _RESCREENED_ROWS = 20_000, 32, 256
# The rows of each screen of a pair of columns, and the fraction that must match. Binary columns often pass the first.
_SCREENS = (_SCREENED_ROWS, 0.6), (_RESCREENED_ROWS, 0.75)
_MIN_CHANGED_ROWS = 10
_MIN_MATCH_FRACTION = 0.9
_RELATIVE_TOLERANCE = 0.02  # of the median change between rows, for values saved with fewer significant digits
_MIN_CHI_SQUARE = 50
_NEXT_WORDS = {"next", "new", "after"}
_LAG_WORDS = {"prev", "previous", "last", "lag", "lagged", "prior", "past", "yesterday"}
_MAX_ORDERED_ROWS, _MAX_KEY_COLUMNS, _MAX_ORDERS = 4_000, 16, 64
_MIN_UNIQUE_FRACTION = 0.9  # of the pairs of a group and a time


def find_next_states(
    dataset: OfflineDataset, candidates: ColumnValues, known: ColumnValues, action: Column, read_times: TimestampReader,
    usable: set[Column],
) -> dict[Column, str]:  # fmt: skip
    """Return the reason for each candidate that is a next state. `known` columns belong to their own row.

    Each pass is quadratic in the column count, so too many `usable` columns (features, unless next states) raise first.
    """
    check_feature_count(len(usable) // 2)  # a feature has at most one next state
    # Independent rows are still in the file's order.
    rows = np.arange(len(dataset) - 1) if dataset.is_independent else np.flatnonzero(~dataset.is_last)
    rows = rows[:: len(rows) // _MAX_TESTED_ROWS + 1]
    columns = candidates | known
    units = {column: _detect_rounding_step(values[rows]) for column, values in columns.items()}

    def find_sources(dataset: OfflineDataset, columns: ColumnValues, rows: Ints) -> dict[Column, Column]:
        """Map each candidate to the column whose value in `rows + 1` it has in `rows`."""
        targets = list(candidates)
        current = np.reshape([columns[column][rows] for column in targets], (len(targets), len(rows)))
        current = np.ascontiguousarray(current.T)  # the screens gather rows
        tolerances = np.array([units[column] for column in targets]) / 2
        return {
            targets[index]: source
            for source, values in columns.items()
            for index in _match_next_values(current, tolerances.clip(units[source] / 2), values[rows], values[rows + 1])
            if source in known or not _is_lag_pair(dataset, columns, source, targets[index], action)
        }

    sources = find_sources(dataset, columns, rows)
    check_feature_count(len(usable - sources.keys()))
    if dataset.is_independent or dataset.episode_count == 1:
        timestamps = [read_times(column) for column in columns if column.has_dates]
        dated: dict[Column, Column] = {}
        for order in itertools.islice(_generate_row_orders(len(dataset), columns, timestamps), _MAX_ORDERS):
            flags = np.ones(len(order.rows), np.bool_)
            sample = dataclasses.replace(dataset.select_rows(order.rows), is_first=flags, terminated=flags)
            matches = find_sources(sample, {key: values[order.rows] for key, values in columns.items()}, order.pairs)
            sources |= matches
            dated |= matches if order.is_dated else {}
        # A reversed order swaps a state and its next state. If no date gives the direction, both are ignored.
        sources = {column: source for column, source in sources.items() if dated.get(source) is not column} | dated
        sources |= _match_shuffled_rows(omit_columns(candidates, sources), units, dataset.is_independent)
    reasons = {column: f"it is a next state: the next value of {source.name}" for column, source in sources.items()}
    return reasons | _find_static_copies(candidates, rows) if reasons else {}


class _RowOrder(NamedTuple):
    rows: Ints  # a sample of the log's rows, in order
    pairs: Ints  # the indices in `rows` that are followed by a row of the same group
    is_dated: bool  # whether the direction of time is certain


def _generate_row_orders(row_count: int, columns: ColumnValues, timestamps: list[Floats]) -> Iterator[_RowOrder]:
    """Yield orders by a group column and then by a time: one of `timestamps`, the row index, or a numeric column."""
    sample = np.random.default_rng(0).choice(row_count, min(row_count, _MAX_ORDERED_ROWS), replace=False)
    level_counts = {column: len(np.unique(values[sample])) for column, values in columns.items()}
    is_fractional = {column: (values[sample] % 1 > 0).any() for column, values in columns.items()}
    ranked = sorted(columns, key=lambda item: (is_fractional[item], item.is_numeric, -level_counts[item], item.name))
    ranked = [column for column in ranked if level_counts[column] > 1]
    keys = [columns[column] for column in ranked if not is_fractional[column]][:_MAX_KEY_COLUMNS]
    # A sample of whole groups keeps consecutive rows together.
    groups = [(key, np.flatnonzero(~(key > np.sort(key[sample])[(len(sample) ** 2 - 1) // row_count]))) for key in keys]
    groups.append((np.zeros(row_count), np.arange(row_count)))
    numbers = [columns[column] for column in ranked if column.is_numeric]
    times = [*timestamps, np.arange(row_count, dtype=np.float64), *numbers][:_MAX_KEY_COLUMNS]
    for index, time in enumerate(times):
        for key, group_rows in groups:
            rows = group_rows[_find_earliest_rows(time[group_rows])]
            rows = rows[np.argsort(key[rows], kind="stable")]
            pairs = np.flatnonzero(np.diff(key[rows]) == 0)
            if np.sum(np.diff(time[rows])[pairs] > 0) > _MIN_UNIQUE_FRACTION * len(pairs):
                yield _RowOrder(rows, pairs, index < len(timestamps))


def _find_earliest_rows(times: Floats) -> Ints:
    """Return the first _MAX_ORDERED_ROWS indices of a stable sort of `times`, without sorting the rest."""
    last = min(len(times), _MAX_ORDERED_ROWS) - 1
    rows = np.flatnonzero(~(times > np.partition(times, last)[last]))
    return rows[np.argsort(times[rows], kind="stable")][:_MAX_ORDERED_ROWS]


def _detect_rounding_step(values: Floats) -> float:
    """Return the largest power of ten, from 1e-6 to 1, of which every value is a multiple, or else 0."""
    sample = values[~np.isnan(values)][:2_000]
    return next((10.0**-digits for digits in range(7) if (sample.round(digits) == sample).all()), 0.0)


def _match_next_values(candidates: Floats, tolerances: Floats, current: Floats, next_values: Floats) -> list[int]:
    """Return the indices of the columns of `candidates` that equal `next_values`, also where `current` does not."""
    changes = abs(next_values - current)
    changed_rows = np.flatnonzero(changes > 0)
    if len(changed_rows) < _MIN_CHANGED_ROWS:
        return []
    is_integral = (next_values[changed_rows] % 1 == 0).all()  # includes hashed labels, which must match exactly
    tolerances = 1.001 * tolerances + (0 if is_integral else _RELATIVE_TOLERANCE * np.median(changes[changed_rows]))
    indices, matches = np.arange(candidates.shape[1]), []
    for row_count, min_fraction in _SCREENS:
        rows = changed_rows[:: len(changed_rows) // row_count + 1, None]
        is_match = abs(candidates[rows, indices] - next_values[rows]) <= tolerances[indices]
        indices = indices[is_match.mean(axis=0) > min_fraction]
    for index in indices:
        is_match = are_equal(candidates[:, index], next_values, tolerances[index])
        is_current = are_equal(candidates[:, index], current, tolerances[index])
        informative, is_persistent = is_match[~is_current | (changes > 0)], is_current[changed_rows].mean() > 0.9
        if min(is_match.mean(), informative.mean()) >= _MIN_MATCH_FRACTION and not is_persistent:
            matches.append(int(index))
    return matches


def _is_lag_pair(dataset: OfflineDataset, values: ColumnValues, earlier: Column, later: Column, action: Column) -> bool:
    """Return whether `later` is the current state and `earlier` its lag, and not the next and the current state."""
    old, new = values[earlier], values[later]
    if not dataset.is_independent:
        nan_rates = np.isnan(old[dataset.is_first]).mean(), np.isnan(new[dataset.is_last & dataset.is_decision]).mean()
        if max(nan_rates) > 0.5 + np.isnan(old[~dataset.is_first]).mean():
            return bool(nan_rates[0] > nan_rates[1])
        if _has_filled_first_rows(dataset.is_first, old, new, later.is_numeric):
            return True
    return _is_caused_by_previous_step(dataset, old, new, later.is_numeric) or _is_named_as_lag(earlier, later, action)


def _has_filled_first_rows(is_first: Flags, old: Floats, new: Floats, is_numeric: bool) -> bool:
    """Return whether `old` is a placeholder in each first row: a copy of `new`, or a constant out of its range."""
    first, others = old[is_first], old[~is_first]
    if len(first) < _MIN_CHANGED_ROWS:
        return False
    is_copy = are_equal(old, new)
    if is_copy[is_first].all() and is_copy[~is_first].mean() < 0.5:
        return True
    changes = abs(new - old)
    is_outlier = np.nanmedian(changes[is_first]) > np.nanquantile(changes[~is_first], 0.99)
    return bool(is_numeric and is_outlier and (first == first[0]).all() and first[0] not in others)


def _is_caused_by_previous_step(dataset: OfflineDataset, old: Floats, new: Floats, is_numeric: bool) -> bool:
    """Return whether the previous row's action and reward explain `new`, given `old`, better than its own row's."""
    is_tested = np.arange(len(dataset)) > 0 if dataset.is_independent else ~dataset.is_first & dataset.is_decision
    rows = np.flatnonzero(is_tested & ~np.isnan(old + new))[:_MAX_TESTED_ROWS]
    if len(rows) < _MIN_CHI_SQUARE:
        return False
    state, target = (standardize(x[rows]) if is_numeric else _encode_one_hot(x[rows]) for x in (old, new))

    def build_step_terms(rows: Ints) -> Floats:
        actions = _encode_one_hot(indices := dataset.action_indices[rows])
        return np.column_stack([actions, actions * standardize(dataset.rewards[rows])[:, None], indices])

    def compute_squared_error(terms: Floats) -> float:
        design = np.column_stack([np.ones(len(rows)), state, terms])
        return float(np.square(target - design @ np.linalg.lstsq(design, target)[0]).sum()) + 1e-9 * len(rows)

    previous, current = build_step_terms(rows - 1), build_step_terms(rows)
    return len(rows) * np.log(compute_squared_error(current) / compute_squared_error(previous)) > _MIN_CHI_SQUARE


def _encode_one_hot(values: Floats | Ints) -> Floats:
    """Return an indicator column for each of the 16 most frequent values."""
    distinct, counts = np.unique(values, return_counts=True)
    return 1.0 * (values[:, None] == distinct[np.argsort(-counts, kind="stable")[:16]])


def _is_named_as_lag(earlier: Column, later: Column, action: Column) -> bool:
    """Return whether the names indicate a lag. In `previous_state, action, state`, `state` is still a next state."""
    first, middle, last = map(action.table.columns.index, (earlier, action, later))
    has_lag_name = _LAG_WORDS.intersection(split_name(earlier)) and not _NEXT_WORDS.intersection(split_name(later))
    return bool(has_lag_name) and not first < middle < last


def _match_shuffled_rows(candidates: ColumnValues, units: dict[Column, float], use_names: bool) -> dict[Column, Column]:
    """With `use_names`, map each column named `next_X` to `X`. This needs no row order.

    Raise `QForestError` for two other continuous columns that share their set of values, as two states would.
    """
    by_name = {tuple(split_name(column)): column for column in candidates}
    sources = {
        column: by_name[stem]
        for words, column in by_name.items()
        if use_names and "next" in words and (stem := tuple(x for x in words if x != "next")) in by_name
    }
    continuous = [
        column
        for column, values in candidates.items()
        if column.is_numeric and column not in sources and _is_continuous(values, units[column])
    ]
    sample = np.reshape([candidates[column][:_SCREENED_ROWS] for column in continuous], (-1, _SCREENED_ROWS))
    for index, column in enumerate(continuous):
        values = np.sort(candidates[column])
        is_shared = _search_values(values, sample[:index])
        for other in (continuous[index] for index in np.flatnonzero(is_shared.mean(axis=1) > 0.5)):
            has_lag_name = _LAG_WORDS.intersection(split_name(column) + split_name(other))
            if not has_lag_name and _has_shared_values(candidates[column], values, candidates[other]):
                raise QForestError(
                    f"The columns {other.name} and {column.name} hold the same values in different rows, so one is the "
                    "next state of the other. Name it with --exclude (exclude=), or name the columns that put the "
                    "rows in order with --episode and --order. If both were known before the action, list them in "
                    "--features (features=)."
                )
    return sources


def _is_continuous(values: Floats, rounding_step: float) -> bool:
    """Return whether most `values` are distinct, and too sparse on their grid for another column to share by chance."""
    if len(distinct := np.unique(values)) <= len(values) / 2:
        return False
    return not (rounding_step and _search_values(distinct, (distinct + rounding_step).round(6)).mean() > 0.4)


def _search_values(sorted_values: Floats, queries: Floats) -> Flags:
    """Return `np.isin(queries, sorted_values)`, without sorting again."""
    return sorted_values[sorted_values.searchsorted(queries).clip(max=len(sorted_values) - 1)] == queries


def _has_shared_values(values: Floats, sorted_values: Floats, other: Floats) -> bool:
    """Return whether most of a sample of `other` occurs in `values`, and not in the same or in an adjacent row."""
    rows = np.arange(1, len(values) - 1, len(values) // _MAX_ORDERED_ROWS + 1)
    is_adjacent = any(np.mean(values[rows + shift] == other[rows]) > 0.2 for shift in (-1, 0, 1))
    return bool(not is_adjacent and _search_values(sorted_values, other[rows]).mean() > 0.7)


def _find_static_copies(candidates: ColumnValues, rows: Ints) -> dict[Column, str]:
    """Return the reason for each duplicate column, which is the next state of a feature that is static by episode."""
    originals: dict[bytes, Column] = {}
    reasons = {}
    for column in sorted(candidates, key=lambda item: bool(_NEXT_WORDS.intersection(split_name(item)))):
        values = candidates[column][rows]
        original = originals.setdefault(values.tobytes(), column)
        if original is not column and not are_equal(values, values[0]).all():
            reasons[column] = f"it is a next state: a copy of {original.name}"
    return reasons
