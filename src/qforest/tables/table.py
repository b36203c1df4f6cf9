"""A table of raw cells, and the lazy conversion of each column to numbers, category labels or ranks."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from qforest._core.arrays import Flags, Floats, Ints
from qforest._core.exceptions import QForestError, make_unknown_name_error
from qforest.tables import dates, letter_case
from qforest.tables.cells import ConvertedCells, convert_cells, mask_cells
from qforest.tables.normalization import clean_text, make_label_key, make_name_key, normalize_label
from qforest.tables.numeric_columns import NumberParser, ParsedNumbers

# The distinct values, and each row's index into them, which is −1 for a blank.
type Factorization = tuple[list[str], Ints]

_SAMPLE_ROWS = 2_000
_MIN_UNIQUE_KEY_ROWS = 100  # with fewer, the values of a column can all be distinct by chance
_ERROR_PATTERN = r"^#(DIV/0!|NAME\?|(NULL|NUM|REF|VALUE|SPILL|CALC|FIELD|BLOCKED|BUSY|CONNECT|UNKNOWN)!|#{4,})$"
_ROUNDED_IDENTIFIER_PATTERN = r"^\d([.,]\d{1,5})?E\+\d\d$"  # how a spreadsheet saves 12 or more digits as text
_UNSORTABLE_REASON = "and must be a number or a date, in the format of the other cells, to sort the rows"


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Named columns of raw cells, with the row numbers that error messages cite."""

    names: Sequence[str]
    cells: Sequence[Any]  # for each name, a Series of Polars or pandas, or an array
    row_numbers: Sequence[int] | Ints  # as a spreadsheet shows them, or else zero-based indices
    separator: str | None = None  # None if the source is not delimited text
    has_bom: bool = False  # without one, Excel misreads UTF-8
    notes: tuple[str, ...] = ()  # messages about skipped rows and an assumed encoding
    row_errors: dict[int, str] | None = None  # if set, `Column.reject_cells` adds each row's first error here

    def __len__(self) -> int:
        return len(self.row_numbers)

    @functools.cached_property
    def columns(self) -> list[Column]:
        return [Column(self, name, cells) for name, cells in zip(self.names, self.cells, strict=True)]

    def __getitem__(self, name: str) -> Column:
        """Return the only column that matches `name` exactly, or else after normalization of case and spacing."""
        matches = [column for column in self.columns if column.name == name]
        matches = matches or [column for column in self.columns if make_name_key(column.name) == make_name_key(name)]
        if not matches:
            error = make_unknown_name_error("column", str(name), filter(None, self.names))
            raise QForestError(" ".join([str(error), *self.notes]))
        if len(matches) > 1:
            raise QForestError(f"The table has {len(matches)} columns named {name!r}. Rename or delete all but one.")
        return matches[0]

    def close(self) -> None:
        """Free the cells now. A table and its columns form a reference cycle, which would outlive a long fit."""
        vars(self).clear()

    def find_duplicate_rows(self) -> tuple[int, int] | None:
        """Return the row numbers of the first two equal rows, if some column is a unique key apart from such rows."""
        comparable = (column.cells for column in self.columns if column.is_scalar)
        frame = pl.DataFrame({str(index): cells for index, cells in enumerate(comparable)})
        is_first = frame.select(pl.struct(pl.all()).is_first_distinct()).to_series()
        if is_first.all() or is_first.sum() < _MIN_UNIQUE_KEY_ROWS:
            return None
        if not any(cells.is_unique().all() for cells in frame.filter(is_first)):
            return None
        second = is_first.arg_min() or 0
        first = frame.select(pl.all_horizontal(pl.all().eq_missing(pl.all().get(second))).arg_max()).item()
        return self.row_numbers[first], self.row_numbers[second]

    @functools.cached_property
    def number_parser(self) -> NumberParser:
        texts = (column.untyped_text.head(_SAMPLE_ROWS) for column in self.columns if column.cells.dtype == pl.String)
        return NumberParser(self.separator, self.row_numbers, texts)

    @property
    def has_decimal_comma(self) -> bool:
        """Whether numbers that are added to the table must be written with a decimal comma."""
        marks = self.number_parser.select_decimal_marks()
        if self.separator != ";":
            return marks == {","}
        columns = (column for column in self.columns if column.cells.dtype == pl.String)
        has_comma = (column.text.str.contains(r"\d,\d").any() and column.is_numeric for column in columns)
        return "," in marks if marks else any(has_comma)


class Column:
    """One column of a `Table`. Cells are converted, and invalid ones rejected, only when the column is used."""

    def __init__(self, table: Table, name: str, cells: Any) -> None:
        self.table, self.name, self._raw_cells = table, name, cells

    @functools.cached_property
    def _converted_cells(self) -> ConvertedCells:
        return convert_cells(self._raw_cells)

    @property
    def cells(self) -> pl.Series:
        """The cells in their original type, or as strings if their types are mixed."""
        return self._converted_cells.cells

    @property
    def typed_values(self) -> pl.Series:
        """The cells, unless `cells` has converted them to strings: then the times or numbers, with null for text."""
        return self._converted_cells.typed_values

    @property
    def is_scalar(self) -> bool:
        return not (self.cells.dtype.is_nested() or self.cells.dtype.is_object())

    @property
    def is_temporal(self) -> bool:
        """Whether the dtype is a date, a time or a duration."""
        return self.typed_values.dtype.is_temporal()

    @functools.cached_property
    def text(self) -> pl.Series:
        """The cells as stripped strings, with null for a blank."""
        cells = self.cells.fill_nan(None) if self.cells.dtype.is_float() else self.cells
        cells = cells.dt.to_string("polars") if cells.dtype == pl.Duration else cells
        try:
            return cells.cast(pl.String).str.strip_chars().replace("", None)
        except pl.exceptions.PolarsError:
            raise QForestError(f"The column {self.name} must hold numbers or text, got {cells.dtype}.") from None

    @property
    def untyped_text(self) -> pl.Series:
        """`text`, with null for each typed number."""
        return mask_cells(self.text, self.typed_values.is_null()) if self.typed_values.dtype.is_float() else self.text

    def make_cell_error(self, row: Any, reason: str) -> QForestError:
        """Return the error "In row N, NAME is VALUE, `reason`." for the cell at index `row`."""
        return QForestError(f"In row {self.table.row_numbers[row]}, {self._describe_cell(int(row))}, {reason}.")

    def _describe_cell(self, row: int) -> str:
        cell = self.text[row]
        return (
            f"{self.name} is {'blank' if cell is None else cell if self.cells.dtype.is_numeric() else repr(cell[:60])}"
        )

    def reject_cells(self, is_invalid: Any, reason: str) -> None:
        """Raise the error of the first cell that `is_invalid` flags, or record them all in the table's `row_errors`."""
        rows, row_errors = np.flatnonzero(is_invalid), self.table.row_errors
        if row_errors is not None:
            for row in rows.tolist():
                row_errors.setdefault(row, f"{self._describe_cell(row)}, {reason}.")
        elif len(rows):
            others = f". The same applies to {len(rows) - 1:,} more of its cells" * (len(rows) > 1)
            raise self.make_cell_error(rows[0], reason + others)

    @functools.cached_property
    def _is_error(self) -> Flags:
        """Flags for the cells that are spreadsheet errors or uncached formulas."""
        is_error = np.zeros(len(self.cells), np.bool_)
        if self.cells.dtype == pl.String:
            is_error |= self.text.str.contains(_ERROR_PATTERN).fill_null(False).to_numpy()
            is_error[list(self._converted_cells.formula_rows)] = True
        return is_error

    def _reject_spreadsheet_errors(self) -> None:
        if rows := self._converted_cells.formula_rows:
            reason = "a formula with no stored value. Recalculate and save the file in a spreadsheet"
            raise self.make_cell_error(rows[0], reason)
        self.reject_cells(self._is_error, "which is a spreadsheet error. Correct the cell, or clear it")

    def to_numbers(self) -> Floats:
        """Return the cells as floats, with NaN for a blank. Raise for a non-numeric, ambiguous or infinite cell."""
        self._reject_spreadsheet_errors()
        values, is_invalid, error = self.parsed_numbers
        self.reject_cells(is_invalid, "which is not a number")
        if error:
            raise self.make_cell_error(*error)
        self.reject_cells(np.isinf(values), "and must be finite")
        return values

    @property
    def is_numeric(self) -> bool:
        """Whether at least half of the non-blank cells are numbers, so that the others count as invalid."""
        return not self.is_temporal and bool((~np.isnan(self.parsed_numbers.values)).sum() >= self.invalid_cell_count)

    @property
    def invalid_cell_count(self) -> int:
        """The count of cells that are neither numbers, nor blank, nor spreadsheet errors."""
        return int((self.parsed_numbers.is_invalid & ~self._is_error).sum())

    @property
    def is_categorical(self) -> bool:
        """Whether the source data frame declares a categorical dtype."""
        return self.cells.dtype in (pl.Categorical, pl.Enum) or str(self._raw_cells.dtype) == "category"

    @property
    def has_units(self) -> bool:
        """Whether most cells are a number with a unit or a currency code, such as "12.5 kg"."""
        has_unit = self.text.str.contains(r"^[+-]?\d[\d.,\s]*[^\d.,\s]{1,8}\d?$|^[A-Z]{3} [+-]?\d[\d.,\s]*$")
        return 2 * int(has_unit.sum()) > has_unit.count()

    @functools.cached_property
    def parsed_numbers(self) -> ParsedNumbers:
        """The cells as numbers, without raising for invalid ones."""
        if self.cells.dtype.is_numeric() or self.cells.dtype == pl.Boolean:
            return ParsedNumbers(self.cells.cast(pl.Float64).to_numpy(), np.zeros(len(self.cells), np.bool_))
        return self.table.number_parser.parse_cells(self.text, self.untyped_text, self.typed_values)

    @property
    def inferred_cells(self) -> pl.Series:
        """The cells, with null for a blank. Text is parsed if it is all plain numbers, unlike 007 or 10%."""
        if self.cells.dtype != pl.String:
            return self.cells.fill_nan(None) if self.cells.dtype.is_float() else self.cells
        values, is_invalid, error = self.parsed_numbers
        if is_invalid.any() or error or self.text.str.contains(r"%|^0\d|^\d{16,}$").any():
            return self.text
        numbers = pl.Series(values, nan_to_null=True)
        return numbers.cast(pl.Int64) if ((numbers % 1 == 0) & (numbers.abs() < 2**53)).all() else numbers

    @functools.cached_property
    def distinct_cells(self) -> Factorization:
        """The factorization of the exact text, in descending order of frequency."""
        self._reject_spreadsheet_errors()
        counts = self.text.drop_nulls().rename("cell").value_counts().sort("count", "cell", descending=[True, False])
        indices = self.text.cast(pl.Enum(counts["cell"])).to_physical().cast(pl.Int64).fill_null(-1)
        return counts["cell"].to_list(), indices.to_numpy()

    @functools.cached_property
    def _label_keys(self) -> list[str]:
        """The label key of each distinct cell. The key of a blank is empty."""
        return ["" if cell == "#N/A" else make_label_key(cell) for cell in self.distinct_cells[0]]

    @functools.cached_property
    def _case_collisions(self) -> dict[str, letter_case.Casings]:
        cells, indices = self.distinct_cells
        return letter_case.find_case_collisions(self._label_keys, cells, np.bincount(indices[indices >= 0]).tolist())

    @functools.cached_property
    def labels(self) -> Factorization:
        """The factorization into sorted category levels, each in its most frequent spelling."""
        return self._merge_spellings(letter_case.select_case_sensitive_keys(self._case_collisions))

    @functools.cached_property
    def identifiers(self) -> Factorization:
        """As `labels`, but raises where it is uncertain whether two cells are the same identifier."""
        if self.cells.dtype == pl.String:
            is_rounded = self.text.str.contains(_ROUNDED_IDENTIFIER_PATTERN).fill_null(False)
            self.reject_cells(is_rounded, "which a spreadsheet has rounded. Export the column again, formatted as text")
        frequent = list(filter(letter_case.has_frequent_variants, self._case_collisions.values()))
        if any(map(letter_case.has_mixed_case, frequent)):
            return self._merge_spellings(set(self._case_collisions))
        if frequent:
            (common, _), (variant, _) = frequent[0].most_common(2)
            row = self.text.index_of(next(cell for cell in self.distinct_cells[0] if normalize_label(cell) == variant))
            hint = "Use one spelling if they are the same, or rename one if they are not"
            raise self.make_cell_error(row, f"which differs from {common!r} only in letter case. {hint}")
        return self._merge_spellings(set())

    def _merge_spellings(self, case_sensitive_keys: set[str]) -> Factorization:
        """Merge the distinct cells that share a label key. For `case_sensitive_keys`, letter case must match too."""
        cells, cell_indices = self.distinct_cells
        keys = [
            f"{key}\0{normalize_label(cell)}" if key in case_sensitive_keys else key
            for key, cell in zip(self._label_keys, cells, strict=True)
        ]
        most_frequent = dict(zip(keys[::-1], cells[::-1], strict=True))
        indices = {key: index for index, key in enumerate(sorted(filter(None, most_frequent)))}
        label_indices = np.array([*(indices.get(key, -1) for key in keys), -1])
        return [clean_text(most_frequent[key]) for key in indices], label_indices[cell_indices]

    @property
    def has_dates(self) -> bool:
        """Whether the dtype is temporal, or the first non-blank cells all parse as dates or periods with a year."""
        if self.is_temporal:
            return True
        if self.cells.dtype.is_numeric():
            return False
        sample = self.text.drop_nulls().head(_SAMPLE_ROWS)
        has_year = sample.str.contains(r"\d{4}\D|\D\d{4}\b|\d[./-]\w+[./-]\d").all()
        return has_year and any(not times.has_nulls() for times in dates.parse_date_candidates(sample).values())

    def compute_ranks(self, date_order: str | None = None) -> Ints:
        """Return the dense rank of each row's number or date. `date_order` is a `DateOrder`."""
        self._reject_spreadsheet_errors()
        self.reject_cells((self.cells if self.cells.dtype.is_numeric() else self.text).is_null(), _UNSORTABLE_REASON)
        if self.is_temporal or self.cells.dtype.is_integer():
            return _compute_dense_ranks(self.typed_values)
        if self.cells.dtype == pl.String and not (integers := self.text.cast(pl.Int64, strict=False)).has_nulls():
            return _compute_dense_ranks(integers)  # a float would round nanosecond timestamps
        if self.is_numeric:
            self.reject_cells(np.isnan(values := self.to_numbers()), _UNSORTABLE_REASON)
            return _compute_dense_ranks(pl.Series(values))
        if not (candidates := dates.parse_date_candidates(self.text, date_order)):
            raise self.make_cell_error(0, _UNSORTABLE_REASON)
        self.reject_cells(min(candidates.values(), key=pl.Series.null_count).is_null(), _UNSORTABLE_REASON)
        ranks = {order: _compute_dense_ranks(times) for order, times in candidates.items() if not times.has_nulls()}
        first, *others = ranks.values()
        if others and len(rows := np.flatnonzero(np.not_equal(first, others).any(axis=0))):
            hint = f"Specify it with {' or '.join(f'--dates {order}' for order in ranks)} (dates= in Python)"
            raise self.make_cell_error(rows[0], f"and the row order depends on which field is the day. {hint}")
        return first


def _compute_dense_ranks(values: pl.Series) -> Ints:
    return values.rank("dense").to_numpy().astype(np.intp)
