import polars as pl
import pytest

from qforest import QForestError
from qforest.spaces.observations import Feature, ObservationPart, ObservationSpace
from qforest.tables.reading import read_table


def read_column(row_counts):
    return read_table(pl.DataFrame({"x": [cell for cell, count in row_counts.items() for _ in range(count)]}))["x"]


def build_observations(*features):
    return ObservationSpace((ObservationPart((), (len(features),)),), features)


@pytest.mark.parametrize(
    ("row_counts", "expected"),
    [
        ({"BB": 810, "Bb": 180, "bb": 2}, ["BB", "Bb", "bb"]),
        ({"MW": 500, "mW": 12, "kW": 300}, ["kW", "MW", "mW"]),
        ({"a": 50, "A": 40, "b": 30, "B": 1}, ["A", "a", "B", "b"]),
        ({"Sod1": 50, "SOD1": 40, "other": 50, "OTHER": 1}, ["other", "SOD1", "Sod1"]),
        ({"boiler": 500, "BOILER": 20, "Boiler.": 9, "fan": 300}, ["boiler", "fan"]),
        ({"Boiler": 50, "boiler": 40, "Fan": 30, "FAN": 25}, ["Boiler", "Fan"]),
        ({"Yes": 50, "yes": 40, "No": 30, "NO": 25}, ["No", "Yes"]),
        ({"F": 50, "f": 1, "M": 50}, ["F", "M"]),
    ],
)
def test_letter_case_separates_levels_but_not_spelling_variants(row_counts, expected):
    column = read_column(row_counts)
    levels, indices = column.labels
    assert levels == expected
    feature = Feature("x", (0, len(levels) - 1), tuple(levels), is_coded=False)
    assert build_observations(feature).read_batch(column.table)[:, 0].tolist() == indices.tolist()


def test_a_casing_that_matches_several_levels_or_another_code_is_rejected():
    feature = Feature("x", (0, 3), ("BB", "Bb", "Cc", "unknown"), is_coded=False)
    assert [feature.encode_value(cell) for cell in (" Bb.", "UNKNOWN")] == [1, 3]
    for cell in ("bb", "CC"):
        with pytest.raises(ValueError, match="must be one of BB, Bb"):
            feature.encode_value(cell)


def test_one_column_cannot_serve_two_features_that_differ_in_case():
    observations = build_observations(Feature("v"), Feature("V"))
    assert observations.read_batch(pl.DataFrame({"V": [2], "v": [1]})).tolist() == [[1, 2]]
    with pytest.raises(QForestError, match="'v' and 'V' each need a column"):
        observations.read_batch(pl.DataFrame({"v": [1]}))
    with pytest.raises(QForestError, match="no key 'V'"):
        observations.read_features({"v": 1.0})


@pytest.mark.parametrize(
    ("row_counts", "expected"),
    [
        ({"q7Zt": 8, "q7zt": 6, "ab12": 30, "Ab12": 1}, ["Ab12", "ab12", "q7Zt", "q7zt"]),
        ({"M-01": 30, "m-01": 1, "M-02": 30}, ["M-01", "M-02"]),
    ],
)
def test_generated_identifiers_are_case_sensitive_and_typed_ones_are_not(row_counts, expected):
    assert read_column(row_counts).identifiers[0] == expected


@pytest.mark.parametrize(
    ("row_counts", "message"),
    [
        ({"unit 1": 8, "Unit 1": 6}, "row 8, x is 'Unit 1', which differs from 'unit 1' only in letter case"),
        ({"17": 2, "4.00638E+12": 9}, "row 2, x is '4.00638E\\+12', which a spreadsheet has rounded"),
    ],
)
def test_identifiers_that_may_have_merged_are_rejected(row_counts, message):
    with pytest.raises(QForestError, match=message):
        _ = read_column(row_counts).identifiers
