"""Encode features as the float32 input columns of the trees: numbers are centered and scaled, categories are one-hot.

The offset and scale are estimated from the data, so the columns are invariant to the units of a feature.
"""

import sys
from collections.abc import Sequence

import numpy as np

from qforest._core.arrays import Floats, Ints, Record, Records
from qforest._core.jit import cold, inline, kernel
from qforest._core.storage import check_stored, is_in_range
from qforest.spaces.observations import Feature

COLUMN_DTYPE = np.dtype(
    [
        ("feature", np.uint32),  # the index of the source feature
        ("is_discrete", np.bool_),
        ("is_level", np.bool_),  # a one-hot column
        ("may_be_blank", np.bool_),  # a missing value encodes as 0, which imputes a number with its offset
        ("is_missing_indicator", np.bool_),  # 1 for a missing value, and 0 otherwise
        ("low", np.float64),  # `low` and `high` bound the valid values of the feature
        ("high", np.float64),
        ("offset", np.float64),  # for a one-hot column, the code of its level
        ("scale", np.float64),  # 0 while the feature has been constant
    ],
    align=True,
)

MAX_COLUMN_VALUE = 1e15  # so that the square of a column fits in a float32

_MIN_SPREAD = 1e-300
_MAX_DISTINCT_VALUES = 7
_MAX_VARYING_ROWS = 32  # after this many, the model depends on the column's offset and scale, so they are frozen
_MAX_OFFSET_RATIO = 2**14  # to the typical deviation. A float32 then resolves that deviation to 10 bits
_MAX_SPREAD_RATIO = 1e12  # to the typical deviation, so that typical values do not underflow next to 1e300

# The first `size` distinct values of a column, and the count of rows that differed from the first value.
VALUE_SAMPLE_DTYPE = np.dtype(
    [("values", np.float64, _MAX_DISTINCT_VALUES), ("size", np.int64), ("varying_row_count", np.int64)]
)


def make_columns(features: Sequence[Feature]) -> Records:
    """Return an unscaled column for each numeric feature, each level of a category and each missing indicator."""
    columns = []
    for index, feature in enumerate(features):
        low, high = feature.codes or (-sys.float_info.max, sys.float_info.max)
        offsets = [low + level for level in range(len(feature.levels))] or [0]
        common_fields = index, bool(feature.codes), bool(feature.levels), feature.may_be_blank
        columns += [(*common_fields, False, low, high, offset, 0) for offset in offsets]
        columns += [(index, False, False, True, True, low, high, 0, 0)] * feature.may_be_blank
    return np.array(columns, COLUMN_DTYPE)


def get_scaling(columns: Records) -> Records:
    """Return a view of the fields that are estimated, and therefore stored. `make_columns` derives the others."""
    return columns[["offset", "scale"]]


def make_value_samples(column_count: int, *, is_final: bool = False) -> Records:
    """Return empty samples for `refine_scaling`. With `is_final`, that function leaves the scaling unchanged."""
    samples = np.zeros(column_count, VALUE_SAMPLE_DTYPE)
    samples["varying_row_count"] = _MAX_VARYING_ROWS * is_final
    return samples


def check_value_samples(samples: Records) -> None:
    check_stored(is_in_range(samples["size"], 0, _MAX_DISTINCT_VALUES), "a column's value sample has an invalid size")


def compute_scaling(values: Floats) -> tuple[float, float]:
    """Return `(offset, scale)` from all values of one feature. The offset is the median of its distinct values."""
    distinct = np.unique(values[~np.isnan(values)])
    offset = distinct[(len(distinct) - 1) // 2]
    deviations = np.sort(abs(distinct - offset))
    spread = min(deviations[-1], _MAX_SPREAD_RATIO * max(float(deviations[len(deviations) // 2]), 1.0))
    return offset, 1 / spread if spread > _MIN_SPREAD else 0.0


def decode_columns(columns: Records, x: Floats) -> Floats:
    """Return the rows `x` with each numeric column in the units of its feature. One-hot columns are unchanged."""
    scales = np.where(columns["scale"] == 0, np.inf, columns["scale"])
    return np.where(columns["is_level"], x[:, : len(columns)], columns["offset"] + x[:, : len(columns)] / scales)


def share_scaling(columns: Records, samples: Records, item_columns: Ints, stored_rows: Floats) -> None:
    """Give each attribute of `item_columns[item, attribute]` one final scaling, and convert `stored_rows` to it."""
    for indices in item_columns.T[~columns["is_level"][item_columns[0]]]:
        values = decode_columns(columns[indices], stored_rows[:, indices])
        offset, scale = compute_scaling(values)
        scale = scale or 1.0  # at 0, each column would take its scale from its own first change
        columns["offset"][indices], columns["scale"][indices] = offset, scale
        samples["varying_row_count"][indices] = _MAX_VARYING_ROWS
        stored_rows[:, indices] = ((values - offset) * scale).clip(-MAX_COLUMN_VALUE, MAX_COLUMN_VALUE)


@inline
def is_valid_row(columns: Records, features: Floats) -> bool:
    """Return whether each feature is within its bounds and, if discrete, an integer, or is NaN where that is valid."""
    is_valid = True
    for index in range(len(columns)):
        column = columns[index]
        value = features[column.feature]
        is_in_domain = (column.low <= value <= column.high) & (not column.is_discrete or value == np.floor(value))
        is_valid &= is_in_domain or (column.may_be_blank and np.isnan(value))
    return is_valid


@inline
def encode_columns(columns: Records, features: Floats, x: Floats) -> None:
    """Write the column values of one row of `features` to `x`."""
    for index in range(len(columns)):
        column = columns[index]
        deviation = features[column.feature] - column.offset  # in float64, before the rounding to float32
        x[index] = (deviation == 0) * 1.0 if column.is_level else _scale_deviation(deviation, column.scale)
        if np.isnan(deviation):
            x[index] = column.is_missing_indicator


@kernel
def encode_rows(columns: Records, features: Floats) -> Floats:
    """Return `features` as the scaled columns that a forest splits on."""
    x = np.empty((len(features), len(columns)), np.float32)
    for row in range(len(x)):
        encode_columns(columns, features[row], x[row])
    return x


@inline
def _scale_deviation(deviation: float, scale: float) -> float:
    return min(max(deviation * scale, -MAX_COLUMN_VALUE), MAX_COLUMN_VALUE)


@cold
def fit_scaling(columns: Records, rows: Floats) -> None:
    """Set each numeric column's offset to its median in `rows`, and its scale so that `rows` lie in [−1, 1]."""
    for index in range(len(columns)):
        column = columns[index]
        if not column.is_level:
            column.offset = _compute_median(rows[:, column.feature])
            spread = 0.0
            for value in rows[:, column.feature]:
                spread = max(spread, abs(value - column.offset))
            _set_scale(column, spread)


@inline
def scale_constant_columns(columns: Records, features: Floats) -> None:
    """Set the scale of each column that has been constant from its first deviation. Earlier rows are 0 at any scale."""
    for index in range(len(columns)):
        column = columns[index]
        if column.scale == 0 and not column.is_level:
            _set_scale(column, abs(features[column.feature] - column.offset))


@inline
def refine_scaling(columns: Records, samples: Records, features: Floats, stored_rows: Floats) -> None:
    """Correct a scaling that came from a sentinel such as 9999999999, under which other values would round together.

    A sentinel is one value however many rows hold it, so the median of the distinct values is not a sentinel.
    `stored_rows` holds earlier encoded rows, and is converted to the corrected scaling.
    """
    for index in range(len(columns)):
        column, sample = columns[index], samples[index]
        is_sampling = sample.varying_row_count < _MAX_VARYING_ROWS and sample.size < _MAX_DISTINCT_VALUES
        if is_sampling and not column.is_level and _add_value(sample, features[column.feature]) and sample.size > 2:
            _rescale_column(column, sample.values[: sample.size], stored_rows, index)


@inline
def _add_value(sample: Record, value: float) -> bool:
    """Add `value` to `sample` if it is new, and return whether it was."""
    sample.varying_row_count += value != sample.values[0]
    is_new = not np.isnan(value)
    for index in range(sample.size):
        is_new &= value != sample.values[index]
    if is_new:
        sample.values[sample.size] = value
        sample.size += 1
    return is_new


@cold
def _rescale_column(column: Record, values: Floats, stored_rows: Floats, index: int) -> None:
    """Update the scaling from the column's distinct `values`, and re-encode column `index` of `stored_rows`."""
    old_offset, old_scale, median = column.offset, column.scale, _compute_median(values)
    deviation = np.inf  # from the median to its nearest neighbor
    for value in values:
        deviation = deviation if value == median else min(deviation, abs(value - median))
    if abs(old_offset - median) > _MAX_OFFSET_RATIO * deviation:
        column.offset = median
    column.scale = max(old_scale, 1 / (_MAX_SPREAD_RATIO * max(deviation, 1.0)))
    if column.offset == old_offset and column.scale == old_scale:
        return
    for row in range(len(stored_rows)):
        for value in values:
            if stored_rows[row, index] == np.float32(_scale_deviation(value - old_offset, old_scale)):
                stored_rows[row, index] = np.float32(_scale_deviation(value - column.offset, column.scale))
                break


@inline
def _set_scale(column: Record, spread: float) -> None:
    column.scale = 1 / spread if spread > _MIN_SPREAD else 0.0


@cold
def _compute_median(values: Floats) -> float:
    """Return the lower median by counting ranks, since there are few values and sorting would allocate."""
    median = np.inf
    for candidate in values:
        rank = 0
        for value in values:
            rank += value <= candidate
        if 2 * rank >= len(values):
            median = min(median, candidate)
    return median
