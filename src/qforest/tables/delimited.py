"""Read delimited text: CSV and TSV."""

import codecs
import csv
import dataclasses
import re
from pathlib import Path

import numpy as np
import polars as pl

from qforest._core.arrays import Flags
from qforest._core.exceptions import QForestError
from qforest.tables.layout import HEADER_SEARCH_ROWS, TableRegion, drop_total_rows, find_region
from qforest.tables.table import Table

_DEFAULT_CODECS = "ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"
# Detected only to be rejected. Latin code pages are omitted, because small cp1252 files often match them better.
_REJECTED_CODECS = "cp1251", "cp1253", "cp1255", "cp1256", "cp932", "gb18030"
_MIN_REJECTION_CONFIDENCE = 0.02
_ENCODING_HINT = "Specify the file's code page with --encoding (encoding=), such as cp1250, cp1251 or shift_jis."
_ASSUMED_ENCODING_NOTE = f"The file was read as Windows-1252. Check its non-ASCII letters. {_ENCODING_HINT}"


def read_delimited_text(path: Path, data: bytes, keys: set[str], encoding: str | None) -> Table:
    """Return the table in `data`, the content of `path`. `keys` are the name keys of the expected columns."""
    codec = _detect_codec(path, data) if encoding is None else encoding
    text = _decode_text(path, data, codec)
    grid, separator = _parse_grid(path, text)
    is_filled = grid.select((pl.all().str.strip_chars_start().str.len_bytes() > 0).fill_null(False)).to_numpy()
    region = find_region(path, is_filled, grid.head(HEADER_SEARCH_ROWS).rows(), keys)
    if (row := _find_overlong_row(text, separator, is_filled, region)) is not None:
        raise QForestError(
            f"Row {row + 1} of {path} has more cells than the header in row {region.header_row + 1} has "
            f"names. Name every column, and quote any cell that contains {separator!r}."
        )
    has_bom = data.startswith(codecs.BOM_UTF8) or codecs.lookup(codec).name not in ("ascii", "utf-8")
    cells = grid[:, region.columns][region.rows].get_columns()
    table = drop_total_rows(Table(region.names, cells, region.rows + 1, separator, has_bom, region.notes))
    if encoding is None and codec == "cp1252":
        return dataclasses.replace(table, notes=(*table.notes, _ASSUMED_ENCODING_NOTE))
    return table


def _detect_codec(path: Path, data: bytes) -> str:
    """Return the best match among `_DEFAULT_CODECS`. Raise if one of `_REJECTED_CODECS` is a better match."""
    import chardet

    matches = chardet.detect_all(
        data,
        ignore_threshold=True,
        max_bytes=len(data) + 1,
        compat_names=False,
        include_encodings=_DEFAULT_CODECS + _REJECTED_CODECS,
        no_match_encoding=None,
    )
    for match in matches:
        if match["encoding"] in _DEFAULT_CODECS:
            return match["encoding"]
        if match["confidence"] >= _MIN_REJECTION_CONFIDENCE:
            break
    raise QForestError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. {_ENCODING_HINT}")


def _decode_text(path: Path, data: bytes, codec: str) -> str:
    """Return the text with Unix newlines, and without a byte order mark, a DOS EOF mark or a Markdown code fence."""
    try:
        text = data.decode(codec)
    except UnicodeError as error:
        raise QForestError(f"{path} is not valid {codec} ({error}). {_ENCODING_HINT}") from None
    except LookupError, TypeError, ValueError:
        raise QForestError(f"There is no text encoding named {codec!r}. {_ENCODING_HINT}") from None
    text = text.removeprefix("\ufeff").removesuffix("\x1a").replace("\0", "").replace("\r\n", "\n").replace("\r", "\n")
    return re.sub(r"\A```\w*$|```\s*\Z", "", text) if text.startswith("```") else text


def _parse_grid(path: Path, text: str) -> tuple[pl.DataFrame, str]:
    """Return every cell as a string, and the separator."""
    import clevercsv

    top_lines = text[: 10**6].split("\n", HEADER_SEARCH_ROWS)[:HEADER_SEARCH_ROWS]
    try:
        dialect = clevercsv.Sniffer().sniff("\n".join(top_lines)[:20_000], delimiters=",;\t|")
        separator = (dialect and dialect.delimiter) or ","
        column_count = max(map(len, csv.reader(top_lines, delimiter=separator)))
        grid = pl.read_csv(
            re.sub(f'{re.escape(separator)} +"(?!")', f'{separator}"', text).encode(),
            has_header=False,
            separator=separator,
            schema={f"column_{index}": pl.String for index in range(column_count + 1)},  # one more, for overlong rows
            missing_columns="insert",
            truncate_ragged_lines=True,
            raise_if_empty=False,
        )
    except pl.exceptions.PolarsError, csv.Error, clevercsv.Error:
        hint = 'A cell that contains a quote mark must be quoted, with the mark doubled, as in "5"" pipe".'
        raise QForestError(f"{path} is not a table, or has a quote mark that is never closed. {hint}") from None
    return grid, separator


def _find_overlong_row(text: str, separator: str, is_filled: Flags, region: TableRegion) -> int | None:
    """Return the index of the first row whose cells an unquoted separator has shifted to the right."""
    last_column = np.flatnonzero(is_filled[region.header_row]).max(initial=0)
    is_overlong = is_filled[region.rows, last_column + 1 :].any(axis=1)
    has_last_cell = is_filled[region.rows, last_column]
    if not has_last_cell.all():  # a shift can move a blank past the header, and then only the separator count shows it
        lines = pl.Series([text]).str.replace_all('"[^"]*"', "").str.split("\n").explode()
        counts = lines.str.count_matches(separator, literal=True).to_numpy()
        if len(counts) >= len(is_filled):
            expected_count = max(counts[region.header_row], np.median(counts[region.rows]))
            is_overlong |= has_last_cell & (counts[region.rows] > expected_count)
    return int(region.rows[is_overlong.argmax()]) if is_overlong.any() else None
