import collections

import numpy as np
import pytest

from qforest.inspection.action_maps import MapPoints, compute_action_map
from qforest.inspection.plots import plot_action_map
from qforest.inspection.targets import ContinuousTarget, DiscreteTarget
from qforest.spaces.actions import ActionComponent
from qforest.spaces.observations import Feature

UNVISITED = np.nan
# The third feature, which is not on the map, is correlated with the first. Most cells are never visited.
ROW_COUNTS = {(0, 0, 0): 30, (0, 0, 3): 5, (1, 2, 1): 20, (3, 0, 3): 4, (3, 0, 2): 3, (3, 2, 3): 1}
ROWS = np.array(list(collections.Counter(ROW_COUNTS).elements()), float)


def make_action_map(features, choices, target):
    points = MapPoints([Feature(f"x{index}", (0, 3)) for index in features], ROWS.T[features], choices, target)
    return compute_action_map(points, np.random.default_rng(0))


@pytest.mark.parametrize("features", [[0, 1], [1, 0], [0]])
def test_each_cell_shows_the_majority_action_of_its_own_states(features):
    grid_map = make_action_map(features, (ROWS[:, 2] == 3) * 1.0, DiscreteTarget("", ["stop", "go"]))
    expected = np.array([[0, UNVISITED, UNVISITED, 1], [UNVISITED] * 4, [UNVISITED, 0, UNVISITED, 1]])
    expected = {(0, 1): expected, (1, 0): expected.T, (0,): np.array([[0, 0, UNVISITED, 1]])}[tuple(features)]
    np.testing.assert_array_equal(grid_map.choices, expected)

    figure = plot_action_map(grid_map).figure
    is_white = (figure.axes[0].collections[0].get_array() == 1).all(axis=-1)
    assert is_white.tolist() == np.isnan(expected).tolist()
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["stop", "go"]


def test_a_continuous_map_shows_cell_means_with_a_color_bar_in_the_components_units():
    target = ContinuousTarget(ActionComponent("set_point", 0.0, 100.0, False), np.dtype(np.float32), 0.1, [])
    grid_map = make_action_map([0], 18 + ROWS[:, 2], target)
    np.testing.assert_allclose(grid_map.choices, [[18 + 15 / 35, 19, UNVISITED, 18 + 21 / 8]])
    _, color_bar = plot_action_map(grid_map).figure.axes
    assert (color_bar.get_ylabel(), color_bar.get_ylim()) == ("set_point", (18, 21))
