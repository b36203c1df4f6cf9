"""Write tables atomically, as CSV, TSV, xlsx or Parquet. Only `write_table` imports Polars."""

import contextlib
import csv
import datetime
import io
import itertools
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from qforest._core.exceptions import QForestError
from qforest._core.files import PathLike, check_writable, write_atomically

if TYPE_CHECKING:
    from qforest.tables.table import Table

type ColumnSource = Callable[[slice], Mapping[str, Any]]

_BATCH_CELLS = 2**22
_BATCHES_PER_ROW_GROUP = 4  # Polars holds some kB for each column of each row group until a Parquet file is closed
_MAX_SHEET_ROWS, _MAX_SHEET_COLUMNS = 2**20, 2**14
_COLUMN_WIDTH = 19  # in characters. A date that does not fit is shown as ####
_DATE_FORMATS = {datetime.date: "yyyy-mm-dd", datetime.datetime: "yyyy-mm-dd hh:mm:ss", datetime.time: "hh:mm:ss"}
_FORMULA_PATTERN = r"^\s*[=+\-@]"
_SIGNED_NUMBER_PATTERN = r"^\s*[+-]\p{Sc}?[\d.,\s]*([eE][+-]?\d+)?\s?[\p{Sc}%]?$"


def check_table_path(path: PathLike) -> None:
    """Raise unless `path` is writable and has a suffix that `write_table` supports."""
    if Path(path).suffix.lower() not in (".csv", ".tsv", ".xlsx", ".parquet"):
        raise QForestError(f"The path of a table must end in .csv, .tsv, .xlsx or .parquet, got {path}.")
    check_writable(path)


def escape_formula(text: str) -> str:
    """Return `text` with a leading quote if a spreadsheet would evaluate it as a formula."""
    return f"'{text}" if re.match(_FORMULA_PATTERN, text) else text


def write_csv_rows(path: PathLike, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Stream `rows` to an RFC 4180 file in UTF-8. The caller passes any text of the user through `escape_formula`."""
    with write_atomically(path) as temporary, temporary.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(itertools.chain([header], rows))


def write_table(table: Table, path: PathLike | None, compute_columns: ColumnSource = lambda _: {}) -> None:
    """Write `table` to `path`, or to standard output. Text keeps the separator and decimal mark of its source.

    `compute_columns` returns additional columns for a slice of the rows. Only a few such batches are held in memory.
    """
    import polars as pl
    from polars.io.plugins import register_io_source

    def build_batch(start: int) -> pl.DataFrame:
        """Return a frame whose columns are named by position, since `names` may be blank or repeated."""
        rows = slice(start, start + batch_size)
        added = (pl.Series(cells, nan_to_null=True) for cells in compute_columns(rows).values())
        columns = [*(cells[rows] for cells in source_cells), *added]
        return pl.DataFrame({str(index): cells for index, cells in enumerate(columns)})

    added_names = list(compute_columns(slice(0, 0)))
    if conflicts := [name for name in added_names if name in table.names]:
        raise QForestError(f"The table already has a column named {conflicts[0]!r}. Rename or delete it.")
    names, suffix = [*table.names, *added_names], Path(path or "").suffix.lower()
    if suffix == ".xlsx" and (len(table) >= _MAX_SHEET_ROWS or len(names) > _MAX_SHEET_COLUMNS):
        raise QForestError(
            f"An xlsx sheet holds {_MAX_SHEET_ROWS - 1:,} rows and {_MAX_SHEET_COLUMNS:,} columns, got {len(table):,} "
            f"and {len(names):,}. Write .csv or .parquet instead."
        )
    source_cells = [column.inferred_cells if suffix == ".xlsx" else column.cells for column in table.columns]
    batch_size = _BATCH_CELLS // len(names) + 1
    batches = map(build_batch, range(0, max(len(table), 1), batch_size))
    separator = "\t" if suffix == ".tsv" else table.separator or ","
    separator = "," if (suffix, separator) == (".csv", "\t") else separator
    options = {"separator": separator, "decimal_comma": table.has_decimal_comma}
    try:
        if path is None:
            sys.stdout.flush()
            with contextlib.suppress(BrokenPipeError):  # a reader such as `head` has exited
                sys.stdout.buffer.writelines(_encode_text(names, batches, options, has_bom=False))
                sys.stdout.buffer.flush()
            return
        with write_atomically(path) as temporary, temporary.open("wb") as file:
            if suffix == ".parquet":
                first = next(batches)
                source = register_io_source(lambda *_: itertools.chain([first], batches), schema=first.schema)
                source = source.rename(dict(zip(first.columns, names, strict=True)))
                source.sink_parquet(file, row_group_size=_BATCHES_PER_ROW_GROUP * batch_size)
            elif suffix == ".xlsx":
                _write_workbook(file, names, batches)
            else:
                file.writelines(_encode_text(names, batches, options, table.has_bom))
    except pl.exceptions.PolarsError as error:
        raise QForestError(f"Cannot write the table as {suffix or '.csv'}: {error}.") from None


def _write_workbook(file: BinaryIO, names: list[str], batches: Iterator[Any]) -> None:
    """Stream Polars frames to one sheet. Text is stored as text, and never as a formula or a link."""
    import polars as pl
    import xlsxwriter

    options = dict.fromkeys(["constant_memory", "nan_inf_to_errors", "remove_timezone"], True)
    with xlsxwriter.Workbook(file, options) as workbook:
        sheet = workbook.add_worksheet()
        sheet.add_write_handler(str, lambda sheet, *arguments: sheet.write_string(*arguments))
        for kind, pattern in _DATE_FORMATS.items():
            style = workbook.add_format({"num_format": pattern})
            sheet.add_write_handler(kind, lambda sheet, *cell, style=style: sheet.write_datetime(*cell[:3], style))
        sheet.set_column(0, len(names) - 1, _COLUMN_WIDTH)
        sheet.freeze_panes(1, 0)
        shortest_floats = pl.col(pl.Float32).cast(pl.String).cast(pl.Float64)
        rows = (row for frame in batches for row in frame.with_columns(shortest_floats).iter_rows())
        for index, row in enumerate(itertools.chain([names], rows)):
            try:
                error_code = sheet.write_row(index, 0, row)
            except TypeError as error:
                raise QForestError(f"Cannot write row {index + 1} as .xlsx: {error}.") from None
            if error_code:
                raise QForestError(f"Cannot write row {index + 1} as .xlsx: a cell has over 32,767 characters.")


def _encode_text(names: list[str], batches: Iterator[Any], options: dict[str, Any], has_bom: bool) -> Iterator[bytes]:
    """Yield the header and each Polars frame as delimited text. Formulas are escaped, but signed numbers are not."""
    import polars as pl

    header = pl.DataFrame([[name or None for name in names]], orient="row").cast(pl.String)
    text = pl.col(pl.String, pl.Categorical, pl.Enum).cast(pl.String)
    is_safe = ~text.str.contains(_FORMULA_PATTERN) | text.str.contains(_SIGNED_NUMBER_PATTERN)
    for frame in itertools.chain([header], batches):
        escaped, buffer = frame.with_columns(pl.when(is_safe).then(text).otherwise("'" + text)), io.BytesIO()
        escaped.write_csv(buffer, include_header=False, include_bom=has_bom and frame is header, **options)
        yield buffer.getvalue()
