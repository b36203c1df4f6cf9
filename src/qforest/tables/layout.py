"""Locate a table in a grid of cells that may also hold titles, blank rows, margins and totals."""

import contextlib
import dataclasses
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qforest._core.arrays import Flags, Ints
from qforest._core.exceptions import QForestError
from qforest.tables.cells import format_cell
from qforest.tables.normalization import clean_text, make_name_key
from qforest.tables.table import Column, Table

HEADER_SEARCH_ROWS = 50

_TOTAL_LABEL_PATTERN = re.compile(r"((grand |sub-?)?total(s|e|es)?|totaal|sum(me|ma)?|gesamt|итого|合[計计]):?")


class TableRegion(NamedTuple):
    """The location of a table, as zero-based indices into the grid, with its column names."""

    header_row: int
    rows: Ints
    columns: list[int]
    names: list[str]
    notes: tuple[str, ...]


def score_header(row: Sequence[object], keys: set[str]) -> tuple[int, int]:
    """Return the count of `keys` in `row`, and its width. The first name may be blank, as for a frame's index."""
    names = [make_name_key(format_cell(cell) or "") for cell in row]
    return len(keys.intersection(names)), sum(map(bool, names[1:])) + any(names)


def find_region(path: Path, is_filled: Flags, top_rows: Sequence[Sequence[object]], keys: set[str]) -> TableRegion:
    """Return the non-blank rows and columns from the header on. The header is the best-scoring of `top_rows`."""
    if not is_filled.any():
        raise QForestError(f"{path} is empty.")
    header_row = max(range(len(top_rows)), key=lambda row: score_header(top_rows[row], keys))
    rows = header_row + 1 + np.flatnonzero(is_filled[header_row + 1 :].any(axis=1))
    columns = np.flatnonzero(is_filled[header_row:].any(axis=0)).tolist()
    names = _format_row(top_rows[header_row][column] for column in columns)
    note = f"Skipped the rows above the header, which is row {header_row + 1}."
    return TableRegion(header_row, rows, columns, names, (note,) if is_filled[:header_row].any() else ())


def drop_total_rows(table: Table) -> Table:
    """Remove the last rows while they are totals, with a note for each."""
    while len(table) > 1 and _ends_with_total(table):
        table = dataclasses.replace(
            table,
            cells=[cells[:-1] for cells in table.cells],
            row_numbers=table.row_numbers[:-1],
            notes=(*table.notes, f"Skipped row {table.row_numbers[-1]}, which is a total."),
        )
    return table


def _format_row(cells: Iterable[object]) -> list[str]:
    return [clean_text(format_cell(cell) or "") for cell in cells]


def _ends_with_total(table: Table) -> bool:
    """Return whether the last row has a total's label, which can also be a level, and is sparse or sums a column."""
    end_rows = (_format_row(cells[row] for cells in table.cells) for row in (0, -1))
    first_row, last_row = ([text.casefold() for text in row if text] for row in end_rows)
    if not (last_row and _TOTAL_LABEL_PATTERN.fullmatch(label := last_row[0])):
        return False
    value_count = len(last_row) - last_row.count(label)  # a merged label fills several cells
    return value_count + 1 < len(first_row) or any(map(_ends_with_sum, table.columns))


def _ends_with_sum(column: Column) -> bool:
    """Return whether the last number is the sum of the others, to within the rounding of its display."""
    with contextlib.suppress(QForestError):
        values, last_value = np.split(column.to_numbers(), [-1])
        return last_value not in values and np.allclose(np.nansum(values), last_value, rtol=1e-3, atol=0)
    return False
