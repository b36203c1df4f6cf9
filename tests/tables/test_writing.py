import subprocess
import sys

import polars as pl
import pytest

from qforest.tables.reading import read_table
from qforest.tables.writing import escape_formula, write_csv_rows, write_table


def test_rows_are_written_as_rfc_4180_in_utf_8(tmp_path):
    rows = ((escape_formula(label), -0.1) for label in ("Zürich", " =1+1", 'a,"b"'))
    write_csv_rows(tmp_path / "rows.csv", ("site", "cost"), rows)
    expected = 'site,cost\r\nZürich,-0.1\r\n\' =1+1,-0.1\r\n"a,""b""",-0.1\r\n'
    assert (tmp_path / "rows.csv").read_bytes() == expected.encode()


def test_an_exception_from_the_rows_leaves_the_existing_file_unchanged(tmp_path):
    (path := tmp_path / "rows.csv").write_text("old")
    with pytest.raises(ZeroDivisionError):
        write_csv_rows(path, ["inverse"], ([1 / value] for value in (1, 0)))
    assert path.read_text() == "old"


def test_importing_the_writer_does_not_import_polars():
    code = "import sys, qforest.tables.writing; assert 'polars' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical, pl.Enum(["=a", "-2", "b"])], ids=str)
def test_formulas_are_escaped_in_every_text_dtype(tmp_path, dtype):
    frame = pl.DataFrame({"x": pl.Series(["=a", "-2", None], dtype=dtype), "y": [-1, 2, 3]})
    write_table(read_table(frame), tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == "x,y\n'=a,-1\n-2,2\n,3\n"
