import numpy as np
import pandas as pd
import polars as pl
import pytest

from qforest import QForestError
from qforest.tables.reading import read_table


def read_column(cells):
    return read_table(pl.DataFrame({"day": list(cells)}))["day"]


@pytest.mark.parametrize("start", ["1969-11-20", "1999-11-20", "2023-11-20"])
@pytest.mark.parametrize(
    "date_format", ["%m/%d/%y", "%d/%m/%y", "%d.%m.%y %H:%M", "%y-%m-%d", "%y/%m/%d", "%d-%b-%y", "%b %d, %y"]
)
def test_two_digit_years_are_ranked_chronologically(start, date_format):
    order = np.random.default_rng(0).permutation(110)
    column = read_column(pd.date_range(start, periods=110)[order].strftime(date_format))
    assert (column.compute_ranks() - 1).tolist() == order.tolist()


def test_two_digit_and_four_digit_years_can_be_mixed():
    assert read_column(["1/13/00", "12/31/1999", "12/30/99", "1/14/2000"]).compute_ranks().tolist() == [3, 2, 1, 4]


def test_an_ambiguous_year_position_requires_the_date_order():
    column = read_column(["21-03-22", "22-03-21", "21-04-21"])
    with pytest.raises(QForestError, match=r"day is '21-03-22'.*--dates day-first or --dates year-first"):
        column.compute_ranks()
    assert (column.compute_ranks("year-first").tolist(), column.compute_ranks("day-first").tolist()) == (
        [1, 3, 2],
        [3, 1, 2],
    )


@pytest.mark.parametrize("convert", [str, pd.Timestamp])
def test_a_naive_time_is_rejected_among_times_with_offsets(convert):
    frame = pd.DataFrame({"day": map(convert, ["2024-05-01 09:30-04:00", "2024-05-01 10:00"])})
    with pytest.raises(QForestError, match="row 1, day is '2024-05-01 10:00"):
        read_table(frame)["day"].compute_ranks()


def test_periods_can_be_negative():
    assert read_column(["day -1", "day 0", "day -2", "day 1"]).compute_ranks().tolist() == [2, 3, 1, 4]
