"""Convert a pandas column, an array or a workbook's column to Polars, so that typed cells keep their values."""

import datetime
import decimal
import numbers
from typing import Any, NamedTuple

import numpy as np
import polars as pl

_NUMBER_TYPES = numbers.Real, decimal.Decimal, np.bool_


class UncachedFormula(str):
    """The text, such as "=A1+1", of a workbook's formula that was saved without its value."""


class ConvertedCells(NamedTuple):
    cells: pl.Series  # for display and output. Strings, if the types are mixed
    typed_values: pl.Series  # for computation. If the types are mixed, the numbers, with null for the other cells
    formula_rows: tuple[int, ...] = ()  # the indices of uncached formulas


def format_cell(cell: object) -> str | None:
    """Return the text of a cell. A workbook stores integers as floats, so 5.0 gives "5"."""
    return None if cell is None else str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


def mask_cells(cells: pl.Series, is_kept: pl.Series) -> pl.Series:
    """Return `cells` with null wherever `is_kept` is false or null."""
    return pl.select(pl.when(is_kept).then(cells)).to_series()


def convert_cells(source: Any) -> ConvertedCells:
    """Return the Polars form of `source`, which is a Series of Polars or pandas, an array or a list."""
    if isinstance(source, pl.Series):
        return ConvertedCells(source, source)
    if not hasattr(source, "dtype"):
        source = np.asarray(source)
    if getattr(source.dtype, "tz", None) is not None:
        source = source.dt.tz_convert(None)  # to UTC
    array = np.asarray(source)
    is_nullable_integer = array.dtype.kind == "f" and source.dtype.kind in "iu"
    if array.dtype.kind in "biufMm" and not is_nullable_integer:  # a float would round an integer above 2**53
        if array.dtype.kind in "Mm" and np.datetime_data(array.dtype)[0] not in ("ms", "us", "ns"):
            array = array.astype(f"{array.dtype.kind}8[ms]")  # Polars has no coarser unit
        return convert_cells(pl.Series(array, nan_to_null=True))
    if hasattr(source, "isna"):
        array = source.to_numpy(dtype=object, copy=True)
        array[source.isna().to_numpy(dtype=bool)] = None
    return _convert_objects(array.tolist())


def _convert_objects(objects: list[Any]) -> ConvertedCells:
    """Return Python objects as one typed Series if their types allow it, or else as text beside their typed values."""
    types = set(map(type, objects)) - {type(None)}
    if types <= {str}:
        return convert_cells(pl.Series(objects, dtype=pl.String))
    if types <= {bool, np.bool_}:
        return convert_cells(pl.Series([None if cell is None else bool(cell) for cell in objects]))
    text = pl.Series(list(map(format_cell, objects)), dtype=pl.String)
    if (times := _convert_times(objects, types)) is not None:
        return ConvertedCells(text, times)
    number_types = {cell_type for cell_type in types if issubclass(cell_type, _NUMBER_TYPES)}
    values = pl.Series([float(cell) if type(cell) in number_types else None for cell in objects], dtype=pl.Float64)
    if types == number_types and not types & {bool, np.bool_}:
        integers = text.cast(pl.Int64, strict=False)
        if integers.null_count() == text.null_count():
            return convert_cells(integers)
        if types <= {float, np.float64}:
            return convert_cells(values)
    return ConvertedCells(text, values, tuple(row for row, cell in enumerate(objects) if type(cell) is UncachedFormula))


def _convert_times(objects: list[Any], types: set[type]) -> pl.Series | None:
    """Return a temporal Series if all `objects` are dates, pandas periods, times or durations. Zones become UTC."""
    if all(issubclass(cell_type, datetime.date) or hasattr(cell_type, "start_time") for cell_type in types):
        if len({getattr(cell, "tzinfo", None) is None for cell in objects if cell is not None}) > 1:
            return None  # naive times cannot be compared with those that have a zone
        return pl.Series([None if cell is None else _convert_to_utc(cell) for cell in objects], dtype=pl.Datetime("us"))
    if types == {datetime.time} or all(issubclass(cell_type, datetime.timedelta) for cell_type in types):
        return pl.Series(objects)
    return None


def _convert_to_utc(date: Any) -> datetime.datetime:
    date = getattr(date, "start_time", date)
    if not isinstance(date, datetime.datetime):
        return datetime.datetime.combine(date, datetime.time())
    return date.replace(tzinfo=None) - (date.utcoffset() or datetime.timedelta())
