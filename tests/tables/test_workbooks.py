import datetime
import io
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

from qforest import QForestError
from qforest.tables.writing import write_table

HEADER = "site", "cost"


def build_workbook(*sheets, states=(), merged=()):
    """Each sheet is a list of rows. `states` gives their visibility, and `merged` the ranges of the first."""
    book = openpyxl.Workbook()
    book.remove(book.active)
    for index, rows in enumerate(sheets):
        sheet = book.create_sheet(f"sheet{index}")
        sheet.sheet_state = states[index] if states else "visible"
        for row in rows:
            sheet.append(row)
    for cell_range in merged:
        book.worksheets[0].merge_cells(cell_range)
    book.save(file := io.BytesIO())
    return file.getvalue()


def replace_in_archive(content, *replacements):
    source = zipfile.ZipFile(io.BytesIO(content))
    with zipfile.ZipFile(file := io.BytesIO(), "w") as target:
        for name in source.namelist():
            member = source.read(name).replace(b" />", b"/>").replace(b"<v></v>", b"<v/>")
            for old, new in replacements:
                member = member.replace(old, new)
            target.writestr(name, member)
    return file.getvalue()


def test_typed_numbers_keep_their_values_beside_text_with_decimal_commas(read_content):
    rows = [HEADER, ("0,5", 3.125), ("1,5", "7,5"), ("2,5", 12.875), ("3,5", "n/a"), ("4,5", 1 / 3), ("5,5", True)]
    table = read_content(build_workbook(rows), "book.xlsx")
    np.testing.assert_array_equal(table["cost"].to_numbers(), [3.125, 7.5, 12.875, np.nan, 1 / 3, 1])


def test_numbers_stored_as_text_follow_the_decimal_mark_of_other_text(read_content):
    rows = [HEADER, ("0,5", "3.125"), ("1,5", "640"), ("2,5", 3.125)]
    assert read_content(build_workbook(rows), "book.xlsx")["cost"].to_numbers().tolist() == [3125, 640, 3.125]


def test_typed_cells_are_written_back_as_displayed(read_content, tmp_path):
    rows = [
        (*HEADER, "at", "wait"),
        ("007", 5, datetime.datetime(2024, 3, 1, 9, 30), datetime.timedelta(hours=26)),
        (7, 6, datetime.date(2024, 2, 1), datetime.timedelta(hours=3)),
    ]
    table = read_content(build_workbook(rows), "book.xlsx")
    assert [table[name].compute_ranks().tolist() for name in ("at", "wait")] == [[2, 1], [2, 1]]
    assert table["site"].labels[0] == ["007", "7"]
    write_table(table, tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().splitlines()[1] == '007,5,2024-03-01 09:30:00,"1 day, 2:00:00"'


@pytest.mark.parametrize("state", ["hidden", "veryHidden"])
def test_a_hidden_sheet_is_never_read(read_content, state):
    old, new = [(*HEADER, "author"), ("a", 1, "b")], [HEADER, ("a", 2)]
    assert read_content(build_workbook(old, new, states=[state, "visible"]), "book.xlsx")[
        "cost"
    ].to_numbers().tolist() == [2]
    with pytest.raises(QForestError, match="only the hidden sheet 'sheet0'"):
        read_content(build_workbook(old, [("Notes",)], states=[state, "visible"]), "book.xlsx")


def test_two_visible_sheets_with_the_columns_are_rejected_unless_one_has_no_rows(read_content):
    with pytest.raises(QForestError, match=r"'sheet1' and 'sheet0' both have the columns\. Hide"):
        read_content(build_workbook([HEADER, ("a", 1)], [(*HEADER, "author"), ("a", 2, "b")]), "book.xlsx")
    assert len(read_content(build_workbook([(*HEADER, "author")], [], [HEADER, ("a", 1)]), "book.xlsx")) == 1


def test_a_pandas_multi_index_fills_every_row(read_content, tmp_path):
    frame = pd.DataFrame({"site": list("aaabb"), "line": [1, 1, 2, 2, 2], "shift": range(5), "cost": 1.5})
    frame.set_index(["site", "line", "shift"]).to_excel(tmp_path / "index.xlsx")
    table = read_content((tmp_path / "index.xlsx").read_bytes(), "book.xlsx")
    assert {column.name: column.cells.to_list() for column in table.columns} == frame.to_dict("list")


def test_merged_values_fill_their_range_and_merged_titles_and_totals_are_skipped(read_content):
    rows = [
        ("Costs by site",),
        ("site", "Amounts", None, "count"),
        (None, "cost", "price"),
        ("north", 4, None, 1),
        ("south", 5, 6, 2),
        (),
        ("Total", None, None, 3),
    ]
    merged = "A1:D1", "A2:A3", "B2:C2", "D2:D3", "B4:C4", "A5:A6", "B5:B6", "A7:C7", "F20:G21"
    table = read_content(build_workbook(rows, merged=merged), "book.xlsx")
    actual = {column.name: column.text.to_list() for column in table.columns}
    assert actual == {"site": ["north", "south"], "cost": ["4", "5"], "price": ["4", "6"], "count": ["1", "2"]}


@pytest.mark.parametrize("stored_value", [b"<v/>", b"", b"<v>0</v>"], ids=["openpyxl", "absent", "xlsxwriter"])
def test_an_uncalculated_formula_is_rejected_only_in_a_column_that_is_used(read_content, stored_value):
    content = build_workbook([("Notes",)], [HEADER, ("a", "=2*3"), ("b", "=B2+1")])
    table = read_content(replace_in_archive(content, (b"<v/>", stored_value)), "book.xlsx")
    assert table["site"].labels[0] == ["a", "b"]
    with pytest.raises(QForestError, match=r"row 2, cost is '=2\*3', a formula with no stored value"):
        table["cost"].to_numbers()


def test_a_calculated_formula_has_its_stored_value(read_content):
    content = replace_in_archive(
        build_workbook([HEADER, ("a", "=2-2"), ("b", '=""')]),
        (b"2-2</f><v/>", b"2-2</f><v>0</v>"),
        (b'<c r="B3"', b'<c r="B3" t="str"'),
        (b'fullCalcOnLoad="1"', b""),
    )
    np.testing.assert_array_equal(read_content(content, "book.xlsx")["cost"].to_numbers(), [0, np.nan])


def test_an_error_cell_is_rejected_and_an_na_cell_is_blank(read_content):
    table = read_content(build_workbook([HEADER, ("a", "#N/A"), ("#N/A", 2)]), "book.xlsx")
    assert (table["site"].labels[0], table["site"].labels[1].tolist()) == (["a"], [0, -1])
    np.testing.assert_array_equal(table["cost"].to_numbers(), [np.nan, 2])
    with pytest.raises(QForestError, match="row 3, site is '#REF!', which is a spreadsheet error"):
        _ = read_content(build_workbook([HEADER, ("a", 1), ("#REF!", 2)]), "book.xlsx")["site"].labels


def test_an_empty_workbook_is_rejected(read_content):
    with pytest.raises(QForestError, match="is empty"):
        read_content(build_workbook([]), "book.xlsx")
