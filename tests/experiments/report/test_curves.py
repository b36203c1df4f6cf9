import numpy as np
import pytest

from qforest.experiments.report.curves import compute_mean_curve, plot_learning_curves
from qforest.experiments.results import SeriesResult
from tests.experiments.helpers import make_restart, make_result_from_returns, make_series


def test_curve_is_the_mean_of_moving_averages_with_its_standard_error():
    curve = compute_mean_curve(make_result_from_returns("a", [[0, 2, 4], [2, 8, 4]]), "episode", window=2)
    assert curve.x.tolist() == [1, 2, 3]
    assert curve.mean.tolist() == [1, 3, 4.5]
    assert curve.standard_error == pytest.approx([1, 2, 1.5])  # of two values, half their difference


@pytest.mark.parametrize(("axis", "unit"), [("steps", 1), ("seconds", 1e-3)])
def test_restarts_are_interpolated_over_their_common_x_range(axis, unit):
    # In both, the return of an episode is the number of steps at its end.
    restarts = [make_restart(0, np.arange(10, 110, 10), length=10), make_restart(1, np.arange(30, 210, 30), length=30)]
    curve = compute_mean_curve(SeriesResult(make_series("a", 2), restarts), axis, window=1)
    assert curve.x[[0, -1]] / unit == pytest.approx([30, 100])
    assert curve.mean == pytest.approx(curve.x / unit)


def test_legend_shows_the_restart_count_even_without_a_curve():
    figure = plot_learning_curves(
        [make_result_from_returns("_a", [[1, 2]]), SeriesResult(make_series("b", 3), [])], "episode", 1, "title"
    )
    assert [text.get_text() for text in figure.legends[0].texts] == ["_a (1 restart)", "b (0 restarts): no curve"]
