import datetime

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qforest import QForestError
from qforest.tables.reading import read_table
from qforest.tables.writing import write_table

REFERENCE_CSV = "site,cost,day\nZürich,1234.5,2024-01-31\nSão Paulo,-0.25,2024-02-01\nZürich,,2023-12-01\n"


def assert_matches_reference(table):
    levels, indices = table["site"].labels
    assert (levels, indices.tolist()) == (["São Paulo", "Zürich"], [1, 0, 1])
    np.testing.assert_array_equal(table["cost"].to_numbers(), [1234.5, -0.25, np.nan])
    assert table["day"].compute_ranks().tolist() == [2, 3, 1]
    assert [table[name].is_numeric for name in ("site", "cost", "day")] == [False, True, False]
    assert [table[name].has_dates for name in ("site", "cost", "day")] == [False, False, True]


@pytest.mark.parametrize(
    "content",
    [
        *(REFERENCE_CSV.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252")),
        *(REFERENCE_CSV.replace(",", separator) for separator in (";", "\t", "|", ", ")),
        *(REFERENCE_CSV.replace("\n", end) for end in ("\r\n", "\r", "\n\n", ",\n", "\n,,\n", "\n  \n")),
        *(
            preamble + REFERENCE_CSV
            for preamble in ("Costs, by site\n\n", "sep=,\n", "# From: the depot\n", "Where,,When\n")
        ),
        REFERENCE_CSV + "Total,1234.25,\n",
        REFERENCE_CSV.replace("site,cost", " Site ,COST").replace("Zürich,,", "zu\u0308rich.,n/a,"),
        REFERENCE_CSV.replace(",1234.5", ', "$1,234.50"').replace("-0.25", "($0.25)"),
        REFERENCE_CSV.replace("-0.25", "-25%"),
        "site;cost;day\nZürich;1.234,5;31.01.2024\nSão Paulo;-0,25;01.02.2024\nZürich;;01.12.2023\n",
        "site;cost;day\nZürich;1\xa0234,5;1/31/24 9:00 PM\nSão Paulo;−0,25;2/1/24\nZürich;NA;12/1/23 8:00 AM\n",
        "site,cost,day\nZürich,1.2345E3,31 Jan 2024\nSão Paulo,-.25,1 February 2024\nZürich,,1 Dec 2023\n",
        "site,cost,day\nZürich,1234.5,2024-W9\nSão Paulo,-0.25,2024-W10\nZürich,,2023-W52\n",
    ],
)
def test_text_dialects_parse_to_the_same_table(read_content, content):
    assert_matches_reference(read_content(content))


def test_frames_parquet_and_workbooks_parse_to_the_same_table(read_content, tmp_path):
    read_content(REFERENCE_CSV)
    frame = pl.read_csv(tmp_path / "table.csv", try_parse_dates=True)
    frame.write_parquet(tmp_path / "table.parquet")
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet()
    for row in (["Costs"], [], frame.columns, *frame.rows()):
        sheet.append([None, *row])
    book.save(tmp_path / "table.xlsx")
    pandas = pd.read_csv(tmp_path / "table.csv", parse_dates=["day"])
    for source in (frame, frame.lazy(), pandas, pandas.convert_dtypes(), pandas.astype({"site": "category"})):
        assert_matches_reference(read_table(source))
    for name in ("table.parquet", "table.xlsx"):
        assert_matches_reference(read_table(tmp_path / name, ["site"]))
    assert list(read_table(tmp_path / "table.xlsx", ["site"]).row_numbers) == [4, 5, 6]


@given(st.lists(st.floats(-1e12, 1e12), min_size=1), st.sampled_from([",.", ".,", " ,", "'."]))
def test_numbers_with_thousands_separators_round_trip(values, marks):
    text = [f"{value:,.2f}".translate(str.maketrans(",.", marks)) for value in values]
    assert read_table(pl.DataFrame({"x": text}))["x"].to_numbers().tolist() == [round(value, 2) for value in values]


def test_an_ambiguous_date_format_is_rejected_only_if_the_ranks_differ(read_content):
    assert read_content("cost,day\n1,03/01/2024\n1,02/01/2024\n")["day"].compute_ranks().tolist() == [2, 1]
    days = read_content("cost,day\n1,01/02/2024\n1,02/01/2024\n")["day"]
    with pytest.raises(QForestError, match=r"row 2, day is '01/02/2024'.*day-first"):
        days.compute_ranks()
    assert (days.compute_ranks("day-first").tolist(), days.compute_ranks("month-first").tolist()) == ([2, 1], [1, 2])


def test_utc_offsets_affect_the_ranks():
    timestamps = ["2024-10-27T02:30:00+02:00", "2024-10-27T02:10:00+01:00", "2024-10-27T00:00:00Z"]
    assert read_table(pl.DataFrame({"at": timestamps}))["at"].compute_ranks().tolist() == [2, 3, 1]
    aware = pd.DataFrame({"at": map(datetime.datetime.fromisoformat, timestamps)})
    assert read_table(aware)["at"].compute_ranks().tolist() == [2, 3, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("site,cost\na,1\n\nb,about 2\nc,3\n", "row 4, cost is 'about 2', which is not a number"),
        ("site,cost\na,inf\nb,2\n", "row 2, cost is 'inf', and must be finite"),
        ("site;cost\na;1.234\n", "row 2, cost is '1.234'.*1234 or as 1.2340"),
        ("site,cost\na,1\nb,2,5\nc,3\n", "Row 3 .* more cells than the header"),
        ("site,costs\na,1\n", "no column named 'cost'. Did you mean costs?"),
        ("site,cost,cost\na,1,2\n", "2 columns named 'cost'"),
        ('site,cost\n"a,1\nb,2\n', "quote mark"),
        ("", "is empty"),
        (b"PAR1 and no more", "not a Parquet file"),
    ],
)
def test_an_invalid_table_raises_an_error_that_locates_the_cause(read_content, content, message):
    with pytest.raises(QForestError, match=message):
        read_content(content)["cost"].to_numbers()


def test_formulas_are_escaped_on_write_and_unescaped_on_read(read_content, tmp_path):
    write_table(read_content('site,cost,=a\n=1+1,-2,"x\n""y"""\n@b,+3e-1,-c\n'), tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == 'site,cost,\'=a\n\'=1+1,-2,"x\n""y"""\n\'@b,+3e-1,\'-c\n'
    reloaded = read_table(tmp_path / "out.csv")
    assert (reloaded.names, reloaded["site"].labels[0]) == (["site", "cost", "=a"], ["=1+1", "@b"])


def test_currency_signs_and_accounting_formats_parse_as_numbers(read_content):
    table = read_content("site,cost\na,$-\nb, $ -   \nc,₹12.5\nd,-3 ₽\ne,- €\nf,2.06-\n")
    assert table["cost"].to_numbers().tolist() == [0, 0, 12.5, -3, 0, -2.06]
