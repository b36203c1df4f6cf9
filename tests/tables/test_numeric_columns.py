import pytest

from qforest import QForestError


def format_columns(separator, costs, others=None):
    """`costs` and `others` hold cells separated by spaces. `_` is a blank."""
    rows = zip(costs.split(), others.split() if others else ["a"] * len(costs.split()), strict=True)
    return f"cost{separator}other\n" + "".join(f'"{cost}"{separator}"{other.strip("_")}"\n' for cost, other in rows)


@pytest.mark.parametrize(
    ("separator", "costs", "others", "expected"),
    [
        (",", "2.375", "3,4", [2.375]),
        (",", "2.375 6.500 7", "3,4 5,6 _", [2.375, 6.5, 7]),
        (",", "2.375 6.500 999", None, [2.375, 6.5, 999]),
        (",", "2,375 6,500", "0.5 12.25", [2375, 6500]),
        (",", "2,375 640.5", None, [2375, 640.5]),
        (",", "2,375 6,5 7,25 8,75", None, [2.375, 6.5, 7.25, 8.75]),
        (",", "2.375 6.500,25", None, [2375, 6500.25]),
        ("\t", "2.375 6.500 1 2", "3,4 ok ok ok", [2.375, 6.5, 1, 2]),
        ("\t", "2.375 6.500 1", "3,4 5,6 7,8", [2375, 6500, 1]),
        (";", "2,375 6,500", None, [2.375, 6.5]),
        (";", "2.375", "0,5", [2375]),
        (";", "2.375 640,5", None, [2375, 640.5]),
        (";", "2.375 0.5", "3,4 5,6", [2.375, 0.5]),
        (";", "2,375 6,500 1", "0.5 1.5 2.5", [2375, 6500, 1]),
        (",", "10% (25%) %5 0", None, [0.1, -0.25, 0.05, 0]),
    ],
)
def test_the_decimal_mark_follows_the_column_the_separator_and_other_numbers(
    read_content, separator, costs, others, expected
):
    assert read_content(format_columns(separator, costs, others))["cost"].to_numbers().tolist() == expected


@pytest.mark.parametrize(
    ("separator", "costs", "others", "message"),
    [
        (",", "2.375 6.500 300,5", None, "row 2, cost is '2.375'.*'300,5' in row 4"),
        (";", "2.375 6.500 3,5", None, "row 2, cost is '2.375'.*'3,5' in row 4"),
        (",", "0.5 6.25 2,375", None, "row 4, cost is '2,375'.*2375 or as 2.3750"),
        (",", "0.5 6.25 2,5", None, "row 4, cost is '2,5', which is not a number"),
        (",", "2.375 6.500 1", "3,4 5,6 7,8", "row 2, cost is '2.375', which could be two numbers"),
        (";", "2.375 6.500 1", "3,4 _ _", "row 2, cost is '2.375', which could be two numbers"),
        (";", "2,375", "0.5", "row 2, cost is '2,375', which could be two numbers"),
        (";", "640 2,375", None, "row 3, cost is '2,375', which could be two numbers"),
        ("\t", "640 720 815 905 990 2.375", None, "row 7, cost is '2.375', which could be two numbers"),
        (",", "10% 25% 30", None, "row 4, cost is '30'.*Add the % sign"),
        *((",", f"1 2 {cell}", None, "row 4, cost is .*not a number") for cell in ("12€50", "5¢", "10²")),
        (",", "#DIV/0! #REF! 3", None, "row 2, cost is '#DIV/0!', which is a spreadsheet error"),
    ],
)
def test_an_ambiguous_cell_is_rejected_only_when_its_value_is_needed(read_content, separator, costs, others, message):
    column = read_content(format_columns(separator, costs, others))["cost"]
    assert column.is_numeric
    with pytest.raises(QForestError, match=message):
        column.to_numbers()


@pytest.mark.parametrize(
    ("separator", "costs", "expected"),
    [(";", "2,375 6,500", True), (";", "1 2 3,5", True), (";", "0.5 2.5", False), (",", "1 2 3,5", False)],
)
def test_added_numbers_take_the_decimal_mark_of_the_table(read_content, separator, costs, expected):
    assert read_content(format_columns(separator, costs)).has_decimal_comma == expected
