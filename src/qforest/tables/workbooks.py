"""Read the visible sheet of a workbook. Cells keep their types."""

import io
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from qforest._core.exceptions import QForestError
from qforest.tables.cells import UncachedFormula
from qforest.tables.layout import HEADER_SEARCH_ROWS, drop_total_rows, find_region, score_header
from qforest.tables.table import Table

if TYPE_CHECKING:
    from python_calamine import CalamineSheet, CalamineWorkbook

WORKBOOK_SUFFIXES = ".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"


def read_workbook(path: Path, data: bytes, keys: set[str]) -> Table:
    """Return the table in `data`, the content of `path`. `keys` are the name keys of the expected columns."""
    from python_calamine import CalamineError, CalamineWorkbook

    is_ods = path.suffix.lower() == ".ods"
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        sheet = _select_sheet(path, book, keys, load_merged_cells=not is_ods)
        rows = sheet.to_python(skip_empty_area=False, preserve_errors=True, empty_as_none=True)
        if is_ods:
            _reject_merged_ods_rows(path, data)
        formulas = dict(_find_uncached_formulas(data, sheet.name))
    except (CalamineError, zipfile.BadZipFile, ElementTree.ParseError, KeyError) as error:
        raise QForestError(f"{path} is not a workbook, or is damaged ({error}).") from None
    grid = _build_grid(rows, formulas)
    is_filled = np.vectorize(_is_filled, otypes=[bool])(grid)  # before merging, so that a taller record stays one row
    merged_ranges = [] if is_ods else sheet.merged_cell_ranges
    merged_ranges = [(first, last) for first, last in merged_ranges if all(np.less(first, grid.shape))]
    for (top, left), (bottom, _) in merged_ranges:
        grid[top : bottom + 1, left] = grid[top, left]
    region = find_region(path, is_filled, grid[:HEADER_SEARCH_ROWS].tolist(), keys)
    for (top, left), (bottom, right) in merged_ranges:
        if top > region.header_row and is_filled[top].sum() > 1:  # a cell that is alone in its row is a caption
            grid[top : bottom + 1, left : right + 1] = grid[top, left]
    cells = [grid[region.rows, column] for column in region.columns]
    return drop_total_rows(Table(region.names, cells, region.rows + 1, notes=region.notes))


def _select_sheet(path: Path, book: CalamineWorkbook, keys: set[str], load_merged_cells: bool) -> CalamineSheet:
    """Return the visible sheet that has the most expected columns. It must be the only one."""
    from python_calamine import SheetTypeEnum, SheetVisibleEnum

    def score_sheet(name: str) -> tuple[int, bool, int]:
        """Return the count of expected columns, whether rows follow the header, and the header's width."""
        rows = sheets[name].to_python(skip_empty_area=False, nrows=HEADER_SEARCH_ROWS + 1)
        scores = [score_header(row, keys) for row in rows] or [(0, 0)]
        key_count, width = max(scores)
        return key_count, scores.index((key_count, width)) + 1 < len(rows), width

    worksheets = [meta for meta in book.sheets_metadata if meta.typ == SheetTypeEnum.WorkSheet]
    sheets = {meta.name: book.get_sheet_by_name(meta.name, load_merged_cells=load_merged_cells) for meta in worksheets}
    scores = {name: score_sheet(name) for name in sheets}
    visible_names = [meta.name for meta in worksheets if meta.visible == SheetVisibleEnum.Visible]
    if not visible_names:
        raise QForestError(f"{path} has no visible worksheet. Unhide the sheet that holds the table.")
    best, *others = sorted(visible_names, key=scores.__getitem__, reverse=True)
    best_overall = max(scores, key=scores.__getitem__)
    if scores[best_overall][0] and not scores[best][0]:
        raise QForestError(f"In {path}, only the hidden sheet {best_overall!r} has the columns. Unhide it to use it.")
    if others and scores[best][0] and scores[others[0]][:2] == scores[best][:2]:
        raise QForestError(f"In {path}, sheets {best!r} and {others[0]!r} both have the columns. Hide or delete one.")
    return sheets[best]


def _build_grid(rows: list[list[Any]], formulas: dict[tuple[int, int], UncachedFormula]) -> NDArray[np.object_]:
    """Return the cells as a matrix. A formula with no value can lie outside `rows`."""
    row_count, column_count = len(rows), max(map(len, rows), default=0)
    last_row, last_column = np.max([(row_count - 1, column_count - 1), (0, 0), *formulas], axis=0)
    grid = np.full((last_row + 1, last_column + 1), None)
    grid[:row_count, :column_count] = rows
    for index, formula in formulas.items():
        grid[index] = formula
    return grid


def _is_filled(cell: object) -> bool:
    return bool(cell.strip()) if isinstance(cell, str) else cell is not None


def _reject_merged_ods_rows(path: Path, data: bytes) -> None:
    """Raise if an ods file merges rows. Calamine does not report its merged ranges, so they would be read as blanks."""
    if re.search(rb'number-rows-spanned="(?!1")', zipfile.ZipFile(io.BytesIO(data)).read("content.xml")):
        raise QForestError(f"{path} has vertically merged cells. Save it as xlsx, or unmerge and fill them.")


def _find_uncached_formulas(data: bytes, sheet_name: str) -> Iterator[tuple[tuple[int, int], UncachedFormula]]:
    """Yield the (row, column) index of each xlsx formula that no spreadsheet has calculated.

    Calamine reads these as blanks, or as the 0 that XlsxWriter stores in a workbook that it flags for recalculation.
    """
    if not data.startswith(b"PK") or "xl/workbook.xml" not in (archive := zipfile.ZipFile(io.BytesIO(data))).namelist():
        return
    workbook = ElementTree.fromstring(archive.read("xl/workbook.xml"))
    sheet_xml = archive.read(_get_sheet_path(archive, workbook, sheet_name))
    if not re.search(rb"[<:]f[ >/]", sheet_xml):
        return
    formulas = list(_parse_formulas(sheet_xml))
    is_flagged = any(node.get("fullCalcOnLoad") in ("1", "true") for node in workbook.iterfind("{*}calcPr"))
    has_placeholders = is_flagged and all(value in (None, "0") for _, _, value in formulas)
    for index, expression, value in formulas:
        if value is None or has_placeholders:
            yield index, UncachedFormula(f"={expression}")


def _get_sheet_path(archive: zipfile.ZipFile, workbook: ElementTree.Element, sheet_name: str) -> str:
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {relationship.get("Id"): relationship.attrib["Target"] for relationship in relationships}
    sheet = {sheet.get("name"): sheet for sheet in workbook.iterfind("{*}sheets/{*}sheet")}[sheet_name]
    target = targets[{name.rpartition("}")[2]: value for name, value in sheet.items()}["id"]]
    return "xl/" + target.removeprefix("/").removeprefix("xl/")


def _parse_formulas(sheet_xml: bytes) -> Iterator[tuple[tuple[int, int], str, str | None]]:
    """Yield the (row, column) index, the expression and the cached value, or None, of each formula."""
    row_number = 0
    for _, row in ElementTree.iterparse(io.BytesIO(sheet_xml)):
        if row.tag.endswith("}row"):
            namespace = row.tag.removesuffix("row")
            row_number = int(row.get("r", row_number + 1))
            for cell_index, cell in enumerate(row):
                if (expression := cell.findtext(f"{namespace}f")) is not None:
                    value = cell.findtext(f"{namespace}v")
                    is_cached = bool(value) or (value == "" and cell.get("t") == "str")
                    column = _parse_column_index(cell.attrib["r"]) if "r" in cell.attrib else cell_index
                    yield (row_number - 1, column), expression, value if is_cached else None
            row.clear()


def _parse_column_index(reference: str) -> int:
    """Return 0 for "A7" and 26 for "AA7"."""
    letters = reference.rstrip("0123456789")
    return sum((ord(letter) - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters))) - 1
