"""Parse a column as numbers. Its decimal mark is inferred from its own cells, the delimiter, and the other columns."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from qforest._core.arrays import Flags, Floats
from qforest.tables.cells import mask_cells
from qforest.tables.normalization import BOOLEAN_VALUES, MISSING_VALUE_TOKENS

type CellError = tuple[Any, str]  # a row index, and the reason that its cell is rejected

_DECIMAL_MARKS = ".,"
_AMBIGUOUS_SEPARATOR_PATTERN = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"  # 1.234 is 1234 in a German locale
_MIN_NONDEFAULT_MARK_CELLS = 3  # for a decimal mark that the delimiter does not suggest to be more than a typing error
_MAX_THOUSANDS_RATIO = 100  # of an ambiguous cell, read with a thousands separator, to the column's other numbers
_MIN_HUNDREDS_CELLS = {".": 5, ",": 1}  # such as 980, for the separator in 1.250 or 1,250 to suggest thousands
_INVALID_SYMBOL_PATTERN = r"\d ?[\p{Sc}%] ?\d|[¢\p{No}]"  # 12€50, 5¢ and 10² must not parse as 1250, 5 and 102
_ACCOUNTING_ZERO_PATTERN = r"^(\p{Sc} *-|- *\p{Sc})$"


class ParsedNumbers(NamedTuple):
    values: Floats  # NaN for a blank or invalid cell
    is_invalid: Flags  # the cells that are neither numbers nor blank
    error: CellError | None = None  # for an ambiguous cell. It is raised only if the column is used as numbers


@dataclasses.dataclass
class NumberParser:
    """Parses the text of one table's columns, using the table as evidence for an ambiguous decimal mark."""

    delimiter: str | None  # None if the source is not delimited text
    row_numbers: Any
    text_samples: Iterable[pl.Series]  # of each text column. Consumed only if a decimal mark is ambiguous

    @property
    def _default_mark(self) -> str:
        return "," if self.delimiter == ";" else "."

    @functools.cached_property
    def _mark_counts(self) -> Counter[str]:
        """For each decimal mark, the count of distinct cells in numeric columns that parse only with it."""
        return sum(map(_count_decimal_marks, self.text_samples), Counter[str]())

    def select_decimal_marks(self) -> set[str]:
        """Return the marks that the table is written with. One cell is not enough, except in a table of one row."""
        min_counts, counts = {self._default_mark: min(2, len(self.row_numbers))}, self._mark_counts
        return {mark for mark, count in counts.items() if count >= min_counts.get(mark, _MIN_NONDEFAULT_MARK_CELLS)}

    def parse_cells(self, text: pl.Series, untyped: pl.Series, typed_values: pl.Series) -> ParsedNumbers:
        """Return a column's numbers. `untyped` is `text` without the cells that `typed_values` already holds."""
        values, error = _parse_literals(untyped), None
        if values.null_count() > untyped.null_count() or untyped.str.contains(_AMBIGUOUS_SEPARATOR_PATTERN).any():
            distinct = untyped.drop_nulls().unique(maintain_order=True)
            parsed, error = self._parse_with_decimal_mark(text, distinct)
            parsed = parsed.zip_with(distinct.str.contains(r"(?i)^[^in]"), _parse_literals(distinct))  # inf, nan
            values = untyped.replace_strict(distinct, parsed, default=None, return_dtype=pl.Float64)
            error = error or _find_percent_sign_error(text, values)
            untyped = mask_cells(untyped, ~untyped.str.to_lowercase().is_in(MISSING_VALUE_TOKENS))
        is_invalid = values.is_null() & untyped.is_not_null()
        if typed_values.dtype.is_float():
            values = values.fill_null(typed_values)
        return ParsedNumbers(values.to_numpy(), is_invalid.to_numpy(), error)

    def _parse_with_decimal_mark(self, text: pl.Series, distinct: pl.Series) -> tuple[pl.Series, CellError | None]:
        """Return the values under the mark that fits most cells, or else the table's, and an error if uncertain."""
        parsed = _parse_formatted_numbers(distinct)
        (mark, values), (other_mark, alternatives) = sorted(parsed.items(), key=lambda item: item[1].null_count())
        is_ambiguous = (values != alternatives).fill_null(False)
        if not is_ambiguous.any():
            return values, None
        ambiguous_cells, magnitudes = distinct.filter(is_ambiguous), values.filter(~is_ambiguous).abs()
        if values.null_count() == alternatives.null_count():
            separator = "," if ambiguous_cells.str.contains(",").any() else "."
            if table_mark := self._infer_mark(separator, (magnitudes >= 100).sum() >= _MIN_HUNDREDS_CELLS[separator]):
                return parsed[table_mark], None
            return values, _make_ambiguity_error(text, ambiguous_cells[0])

        # Reading the ambiguous cells as thousands is wrong if the cells that fit only `mark` are typing errors.
        grouped_cells = ambiguous_cells.filter(ambiguous_cells.str.contains(other_mark, literal=True))
        marked_cells = distinct.filter(values.is_not_null() & alternatives.is_null())
        if grouped_cells.is_empty() or marked_cells.str.contains(other_mark, literal=True).any():
            return values, None
        is_rare = mark != self._default_mark and len(marked_cells) < _MIN_NONDEFAULT_MARK_CELLS
        smallest_grouped = np.abs(_parse_formatted_numbers(grouped_cells)[mark].to_numpy()).min()
        if is_rare or smallest_grouped > _MAX_THOUSANDS_RATIO * np.nanmax(magnitudes.to_numpy()):
            row_number = self.row_numbers[text.index_of(marked_cells[0])]
            reason = f", since {marked_cells[0]!r} in row {row_number} has the decimal mark {mark!r}"
            return values, _make_ambiguity_error(text, grouped_cells[0], reason)
        return values, None

    def _infer_mark(self, separator: str, suggests_thousands: bool) -> str | None:
        """Return the decimal mark for a column whose cells, such as 1.250, fit both marks, or None if uncertain."""
        marks, is_default = self.select_decimal_marks(), separator == self._default_mark
        if is_default and self.delimiter == ",":  # other columns can make 1.250 ambiguous, but never make it 1250
            return "." if "." in marks or not (marks or suggests_thousands) else None
        if len(marks) == 1:
            return marks.pop()
        has_conflict = suggests_thousands or self._mark_counts.keys() - {separator}
        return separator if is_default and not has_conflict else None


def _parse_literals(text: pl.Series) -> pl.Series:
    """Return the value of each cell that is a float literal, and null for any other."""
    return text.cast(pl.Float64, strict=False)


def _parse_formatted_numbers(text: pl.Series) -> dict[str, pl.Series]:
    """Return, for each decimal mark, the value of each cell that is a number with that mark, and null for any other.

    A number may have thousands separators, a currency sign or a percent sign.
    """
    has_invalid_symbol = text.str.contains(_INVALID_SYMBOL_PATTERN)
    text = text.str.normalize("NFKC").str.to_lowercase().replace(BOOLEAN_VALUES)
    is_percent = text.str.contains("%")
    text = text.str.replace(_ACCOUNTING_ZERO_PATTERN, "0").str.replace(r" ?[\p{Sc}%] ?", "")
    text = text.str.replace("−", "-").str.replace(r"^\((.+)\)$|^(.*\d[.,]\d+)-$", "-$1$2")

    def parse_with_mark(decimal_mark: str) -> pl.Series:
        separator = f"[ '’{_DECIMAL_MARKS.replace(decimal_mark, '')}]"  # noqa: RUF001  # the Swiss thousands separator
        integer_part = rf"[1-9]\d{{0,2}}({separator}\d{{2,3}})*{separator}\d{{3}}|\d*"
        is_number = text.str.contains(rf"^[+-]?({integer_part})([{decimal_mark}]\d*)?(e[+-]?\d+)?$")
        literals = text.str.replace_all(separator, "").str.replace(",", ".")
        literals = (literals + "e-2").zip_with(is_percent, literals)
        return _parse_literals(mask_cells(literals, is_number & ~has_invalid_symbol))

    return {mark: parse_with_mark(mark) for mark in _DECIMAL_MARKS}


def _count_decimal_marks(text: pl.Series) -> Counter[str]:
    """Count the distinct cells that parse with only one of the marks. A mostly non-numeric column counts none."""
    text = text.drop_nulls()
    point, comma = (values.is_not_null() for values in _parse_formatted_numbers(text).values())
    if 2 * (point | comma).sum() <= len(text):
        return Counter()
    return +Counter({".": text.filter(point & ~comma).n_unique(), ",": text.filter(comma & ~point).n_unique()})


def _make_ambiguity_error(text: pl.Series, cell: str, reason: str = "") -> CellError:
    decimal, integer = sorted((values[0] for values in _parse_formatted_numbers(pl.Series([cell])).values()), key=abs)
    hint = f"Write it as {integer:.0f} or as {decimal:.4f}, and use one decimal mark in the column"
    return text.index_of(cell), f"which could be two numbers{reason}. {hint}"


def _find_percent_sign_error(text: pl.Series, values: pl.Series) -> CellError | None:
    """Return an error for a bare number such as 30 among percentages, which more likely means 30% than 3000%."""
    is_percent = text.str.contains("%")
    rows = (~is_percent & (values.abs() > 1)).arg_true()
    is_mixed = len(rows) and 2 * is_percent.sum() > is_percent.count()
    return (rows[0], "but most of the column is percentages. Add the % sign") if is_mixed else None
