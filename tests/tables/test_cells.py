import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest

from qforest.tables.reading import read_table

DATES = pd.Series(pd.to_datetime(["2021-06-01", "2023-01-15", "1969-03-02"]))
DURATIONS = DATES - DATES.min()
POLARS_DATES = pl.Series(DATES.to_numpy())


def read_column(cells):
    return read_table((pl.DataFrame if isinstance(cells, pl.Series) else pd.DataFrame)({"x": cells}))["x"]


@pytest.mark.parametrize(
    "cells",
    [
        *(DATES.dt.as_unit(unit) for unit in ("s", "ms", "us", "ns")),
        *(DURATIONS.dt.as_unit(unit) for unit in ("s", "ns")),
        *(DATES.dt.to_period(frequency) for frequency in ("D", "W", "M", "Q", "Y")),
        DATES.dt.as_unit("s").dt.tz_localize("Asia/Kolkata"),
        DATES.dt.as_unit("s").astype("category"),
        DATES.dt.date,
        DATES.astype(object),
        DURATIONS.astype(object),
        pd.Series([datetime.time(9, 30), datetime.time(17), datetime.time(8)]),
        *(POLARS_DATES.cast(dtype) for dtype in (pl.Date, pl.Datetime("ms", "America/Lima"), pl.Datetime("ns"))),
        POLARS_DATES.cast(pl.Date) - datetime.date(2020, 1, 1),
        pl.Series([datetime.time(9, 30), datetime.time(17), datetime.time(8)]),
    ],
    ids=lambda cells: str(cells.dtype),
)
def test_every_temporal_dtype_is_ranked_chronologically(cells):
    column = read_column(cells)
    assert (column.has_dates, column.is_numeric, column.compute_ranks().tolist()) == (True, False, [2, 3, 1])
    assert len(column.identifiers[0]) == 3


@pytest.mark.parametrize(
    "cells",
    [
        *(pd.Series([2.375, None, 4.0], dtype=dtype) for dtype in ("float16", "Float32", "category", "Sparse", object)),
        pd.Series([Decimal("2.375"), pd.NA, Decimal("4.000")]),
        pd.Series([2.375, "NA", "4,0"]),
        pd.Series([np.float32(2.375), np.nan, np.int8(4)], dtype=object),
        pl.Series([Decimal("2.375"), None, Decimal("4.000")]),
    ],
    ids=lambda cells: str(cells.dtype),
)
def test_every_numeric_type_keeps_its_values_beside_text_with_decimal_commas(cells):
    frame = (pl.DataFrame if isinstance(cells, pl.Series) else pd.DataFrame)({"x": cells, "y": ["1,5", "2,5", "3,5"]})
    np.testing.assert_array_equal(read_table(frame)["x"].to_numbers(), [2.375, np.nan, 4])


def test_large_integers_are_not_rounded():
    values = [2**60 + 1, 2**60 + 2, 2**60]
    assert read_column(pd.Series([*values, None], dtype="Int64")).identifiers[1].tolist() == [1, 2, 0, -1]
    for cells in (pd.Series(values, dtype=object), pl.Series(values).cast(pl.String)):
        assert read_column(cells).compute_ranks().tolist() == [2, 3, 1]


def test_an_index_level_is_a_column_only_if_it_is_expected():
    frame = pd.DataFrame({"unit": ["a", "b"], "day": [2, 1], "cost": [5, 6]}).set_index(["unit", "day"])
    assert read_table(frame, ["Day", "cost"]).names == ["day", "cost"]
