"""`FiniteMDP.from_arrays` with the array layouts of QuantEcon and pymdptoolbox."""

import numpy as np
import pytest
import scipy.sparse

import qforest
from qforest import FiniteMDP, QForestError


def make_arrays(state_count, action_count):
    """Return `P[s, a, s']`, with some zeros, and `R[s, a, s']`."""
    rng, shape = np.random.default_rng(3), (state_count, action_count, state_count)
    weights = rng.random(shape) * (rng.random(shape) < 0.6) + np.eye(state_count)[:, None]
    return weights / weights.sum(axis=2, keepdims=True), rng.normal(size=shape)


def compute_expected_values(probabilities, mean_rewards):
    values = np.zeros(len(probabilities))
    for _ in range(120):
        values = (mean_rewards + 0.8 * probabilities @ values).max(axis=1)
    return pytest.approx(values)


def solve_arrays(*arrays, **options):
    return qforest.solve(FiniteMDP.from_arrays(*arrays, **options), 0.8).values


def split_by_action(array, matrix_type=scipy.sparse.csr_matrix):
    return list(map(matrix_type, array.swapaxes(0, 1)))


def make_object_array(array):
    return np.fromiter(split_by_action(array, scipy.sparse.coo_array), object)


@pytest.mark.parametrize("sizes", [(4, 3), (2, 5), (3, 1)])
@pytest.mark.parametrize(
    "convert",
    [
        np.asarray,
        lambda array: array.swapaxes(0, 1),
        lambda array: tuple(split_by_action(array, np.asarray)),
        split_by_action,
        make_object_array,
    ],
)
def test_each_layout_and_reward_shape_matches_value_iteration(sizes, convert):
    probabilities, rewards = make_arrays(*sizes)
    means = (probabilities * rewards).sum(axis=2)
    for reward_array in (convert(rewards), means, scipy.sparse.csr_matrix(means)):
        assert solve_arrays(convert(probabilities), reward_array) == compute_expected_values(probabilities, means)
    assert solve_arrays(convert(probabilities), means[:, 0]) == compute_expected_values(probabilities, means[:, :1])


def test_pymdptoolbox_forest_example_has_documented_values():
    wait, cut = [[0.1, 0.9, 0], [0.1, 0, 0.9], [0.1, 0, 0.9]], [[1, 0, 0]] * 3
    solution = qforest.solve(FiniteMDP.from_arrays([wait, cut], [[0, 0], [0, 1], [4, 2]]), 0.9)
    assert solution.values == pytest.approx([26.244, 29.484, 33.484])


@pytest.mark.parametrize("matrix_type", [np.array, scipy.sparse.lil_matrix])
def test_both_quantecon_formulations_of_puterman_example_have_documented_values(matrix_type):
    product = FiniteMDP.from_arrays([[[0.5, 0.5], [0, 1]], [[0, 1], [0.5, 0.5]]], [[5, 10], [-1, -np.inf]])
    rows = matrix_type([[0, 1], [0.5, 0.5], [0, 1]])
    indexed = FiniteMDP.from_arrays(rows, [-1, 5, 10], s_indices=[1, 0, 0], a_indices=[0, 0, 1])
    for mdp in (product, indexed):
        assert mdp.allowed.tolist() == [[True, True], [True, False]]
        assert qforest.solve(mdp, 0.95).values == pytest.approx([-60 / 7, -20])


@pytest.mark.parametrize("fill_value", [0, np.nan, 7])
def test_infeasible_action_probabilities_are_not_validated(fill_value):
    probabilities, rewards = make_arrays(4, 3)
    means = (probabilities * rewards).sum(axis=2)
    means[[0, 2], [1, 2]] = rewards[[0, 2], [1, 2]] = -np.inf
    expected = compute_expected_values(probabilities, means)
    rewards[probabilities == 0] = -np.inf  # impossible transitions do not make an action infeasible
    probabilities[[0, 2], [1, 2]] = fill_value
    assert solve_arrays(probabilities, means) == expected
    assert solve_arrays(probabilities, rewards) == expected
    assert solve_arrays(split_by_action(probabilities), split_by_action(rewards)) == expected


def test_ambiguous_shape_logs_warning_unless_layout_is_known(caplog):
    probabilities, rewards = make_arrays(3, 3)
    expected = compute_expected_values(probabilities, means := rewards[..., 0])
    assert solve_arrays(probabilities, means, layout="state-first") == expected
    assert solve_arrays(probabilities.swapaxes(0, 1), means, layout="action-first") == expected
    assert solve_arrays(split_by_action(probabilities), means) == expected
    assert "ambiguous" not in caplog.text
    assert solve_arrays(probabilities, means) == expected
    assert "ambiguous shape (3, 3, 3)" in caplog.text


PROBABILITIES, REWARDS = make_arrays(3, 2)
ROWS = PROBABILITIES.reshape(6, 3)


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ((PROBABILITIES, REWARDS[..., 0].T), {}, r"shapes are \(3, 2, 3\) and \(2, 3\)"),
        ((PROBABILITIES, REWARDS), {"layout": "action-first"}, "are inconsistent"),
        ((PROBABILITIES, REWARDS), {"layout": "sas"}, "no layout named 'sas'"),
        ((PROBABILITIES, [0, np.inf, 0]), {}, "reward must be within.*got inf"),
        ((PROBABILITIES, [0, -np.inf, 0]), {}, "no action in state 1"),
        ((ROWS, np.zeros(6)), {}, "s_indices and a_indices"),
        ((ROWS, np.zeros(6)), {"s_indices": range(6), "a_indices": [0] * 6}, r"s_indices must be in \[0, 2\]"),
        ((ROWS, np.zeros(6)), {"s_indices": [0, 1, 2] * 2}, r"a_indices \(\)"),
        ((ROWS, np.zeros(6)), {"s_indices": [0, 1, 2] * 2, "a_indices": [0] * 6}, "must sum to 1, got 2"),
        (([scipy.sparse.eye(3), scipy.sparse.eye(2)], np.zeros(3)), {}, r"shapes \[\(2, 2\), \(3, 3\)\]"),
    ],
)
def test_inconsistent_arrays_are_rejected(arrays, options, message):
    with pytest.raises(QForestError, match=message):
        FiniteMDP.from_arrays(*arrays, **options)
