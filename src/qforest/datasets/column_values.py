"""Convert a column to floats without rejecting invalid cells, and array helpers for inferring its role from them."""

import re
from collections.abc import Container

import numpy as np

from qforest._core.arrays import Flags, Floats, Ints
from qforest.tables.table import Column

type ColumnValues = dict[Column, Floats]


def read_values(column: Column) -> Floats:
    """Return the numbers, or else a hash of each label that is equal across columns. Blank and invalid are NaN."""
    if column.is_numeric:
        values = column.parsed_numbers.values
        return np.where(np.isfinite(values), values, np.nan)
    hashes = column.text.str.to_lowercase().hash().to_numpy() >> 12  # 52 bits are exact in a float
    return np.where(column.text.is_null().to_numpy(), np.nan, hashes)


def omit_columns(values: ColumnValues, omitted: Container[Column]) -> ColumnValues:
    return {column: array for column, array in values.items() if column not in omitted}


def are_equal(values: Floats, other: Floats | float, tolerance: float = 0) -> Flags:
    """Return elementwise whether `values` are within `tolerance` of `other`. Two NaNs are equal."""
    return (abs(values - other) <= tolerance) | (np.isnan(values) & np.isnan(other))


def factorize(values: Floats | Ints) -> Ints:
    """Return the index of each value among the sorted distinct values. All NaNs share one index."""
    return np.unique(values, return_inverse=True)[1]


def center_by_group(values: Floats, groups: Ints) -> Floats:
    return values - (np.bincount(groups, values) / np.bincount(groups).clip(1))[groups]


def split_name(column: Column) -> list[str]:
    """Return the lowercase words of a name in snake case, camel case or plain text."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column.name).lower())
