"""Open a CSV, TSV, xlsx or Parquet file, or a data frame, as a `Table`."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import polars as pl

from qforest._core.exceptions import QForestError
from qforest.tables.delimited import read_delimited_text
from qforest.tables.normalization import make_name_key
from qforest.tables.table import Table
from qforest.tables.workbooks import WORKBOOK_SUFFIXES, read_workbook


def read_table(source: Any, expected: Collection[str] = (), *, encoding: str | None = None) -> Table:
    """Return the table in `source`, which is a path, a pandas or Polars frame, or a `Table`.

    The `expected` column names locate the header.
    `encoding` is the codec of a text file that is not UTF-8, UTF-16 or Windows-1252.
    """
    keys = set(map(make_name_key, expected))
    if isinstance(source, str | os.PathLike):
        return _read_file(Path(source).expanduser(), keys, encoding)
    if encoding is not None:
        raise QForestError(f"encoding={encoding!r} applies only to text files, not to a {type(source).__name__}.")
    if isinstance(source, Table):
        return source
    if hasattr(source, "collect_schema"):  # a Polars frame, eager or lazy
        source = source.lazy().collect()
        return Table(source.columns, source.get_columns(), range(len(source)))
    if hasattr(source, "iloc") and hasattr(source, "columns"):
        return _read_pandas(source, keys)
    raise QForestError(f"Expected the path of a table, or a data frame, got a {type(source).__name__}.")


def _read_file(path: Path, keys: set[str], encoding: str | None) -> Table:
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        raise QForestError(f"There is no file at {path}.") from None
    except OSError as error:
        raise QForestError(f"Cannot read {path}: {error.strerror}.") from None
    is_parquet = data.startswith(b"PAR1") or path.suffix.lower() == ".parquet"
    if not is_parquet and path.suffix.lower() not in WORKBOOK_SUFFIXES:
        return read_delimited_text(path, data, keys, encoding)
    if encoding is not None:
        raise QForestError(f"--encoding (encoding=) applies only to text files, and {path} is not one. Omit it.")
    return _read_parquet(path, data) if is_parquet else read_workbook(path, data, keys)


def _read_parquet(path: Path, data: bytes) -> Table:
    try:
        return read_table(pl.read_parquet(data))
    except pl.exceptions.PolarsError as error:
        raise QForestError(f"{path} is not a Parquet file, or is damaged ({error}).") from None


def _read_pandas(frame: Any, keys: set[str]) -> Table:
    """Return the table of a pandas frame. An index level is included if it is in `keys` and no column has its name."""
    missing_keys = keys.difference(map(make_name_key, frame.columns))
    if levels := [name for name in frame.index.names if name is not None and make_name_key(name) in missing_keys]:
        frame = frame.reset_index(levels)
    return Table(list(map(str, frame.columns)), [cells for _, cells in frame.items()], range(len(frame)))
