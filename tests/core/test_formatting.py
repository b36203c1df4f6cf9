import pytest

from qforest._core.formatting import compute_decimal_count, format_scaled, format_significant


@pytest.mark.parametrize(("magnitude", "expected"), [(0, 0), (0.0123, 4), (1, 2), (99.9, 1), (100, 0), (1e6, 0)])
def test_decimal_count_shows_three_significant_digits(magnitude, expected):
    assert compute_decimal_count(magnitude, 3) == expected


def test_integer_digits_are_rounded_only_on_request():
    assert format_significant(123_456.7, 50_000, 3) == "123,457"
    assert format_significant(123_456.7, 50_000, 3, round_integers=True) == "123,500"


def test_negative_zero_has_no_sign():
    assert (format_significant(-0.001, 1, 3), format_scaled(-1e-9, 1)) == ("0.00", "0")


def test_scaled_value_is_rounded_to_a_thousandth_of_the_spread():
    assert (format_scaled(1234.56789, 1), format_scaled(1234.56789, 1e-3)) == ("1,234.568", "1,235")
