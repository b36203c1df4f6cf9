"""The per-item and autoregressive forms, against a plain reader of their file that follows docs/files.md."""

import dataclasses
import itertools
import pickle

import numpy as np
import pytest
from gymnasium import spaces

import qforest
from qforest import QForestError
from qforest._core.storage import write_qf
from tests.policy.random_policies import (
    GRID_SIZE,
    MIXED_ACTIONS,
    POLICY_KINDS,
    VECTOR,
    make_random_policy,
    sample_states,
)

parametrize_kinds = pytest.mark.parametrize("kind", POLICY_KINDS)


def make_policy(kind):
    return make_random_policy(*POLICY_KINDS[kind])


def read_arrays(policy):
    return {key.rpartition(".")[2]: array for key, array in policy.serialize()[1].items()}


def sum_trees(arrays, trees, x):
    x, total = np.float32(x).astype(float), np.zeros(arrays["intercepts"].shape[2])
    for tree in trees:
        node = 0, tree
        while (child := arrays["child"][node]) > 0:
            projection = x[arrays["first"][node]] + arrays["mix"][node] * x[arrays["second"][node]]
            node = child + (projection > arrays["threshold"][node]), tree
        total += arrays["intercepts"][-child, tree] + arrays["slopes"][-child, tree] @ x[arrays["inputs"][tree]]
    return total


def evaluate_stage(arrays, row, sizes, levels):
    """Return the outputs of the stage that follows the selection of `levels`."""
    pairs = zip(levels, sizes, strict=False)
    columns = [2 * level / (size - 1) - 1 if size > 1 else 0 for level, size in pairs]
    trees = range(*arrays["stage_starts"][len(levels) : len(levels) + 2])
    return sum_trees(arrays, trees, [*row, *columns, *[0] * (len(sizes) - len(levels))])


def test_per_item_values_come_from_each_row_relative_to_the_mean_of_all_rows():
    policy = make_policy("per-item")
    arrays, (rows, masks) = read_arrays(policy), sample_states(policy, 50)
    expected = []
    for row in np.float32(rows):
        table = row[3:].reshape(5, 2)
        mean = np.float32(table.mean(axis=0, dtype=float))
        scores = np.ravel([sum_trees(arrays, range(4), [*own - mean, *mean, *row[:3]]) for own in table])
        expected.append((scores + scores.max()) / 2)
    expected = np.where(masks, expected, -np.inf)
    np.testing.assert_allclose(policy.values(rows, masks), expected, atol=1e-12)
    np.testing.assert_array_equal(policy.predict(rows, masks), 1 + expected.argmax(axis=1))


def test_enumerated_values_add_each_stages_advantage_to_the_state_value():
    policy, sizes = make_policy("enumerated"), (3, 1, 4, 2)
    arrays, (rows, masks) = read_arrays(policy), sample_states(policy, 12)
    for row, mask, values, index in zip(
        rows, masks, policy.values(rows, masks), policy.select_actions(rows, masks), strict=True
    ):
        allowed, advantages = list(itertools.compress(np.ndindex(sizes), mask)), {}
        for action, stage in itertools.product(allowed, range(4)):
            scores = evaluate_stage(arrays, row, sizes, action[:stage])
            best_score = max(scores[other[stage]] for other in allowed if other[:stage] == action[:stage])
            advantages[action] = advantages.get(action, 0) + scores[action[stage]] - best_score
        greedy = max(advantages, key=advantages.get)
        state_value = evaluate_stage(arrays, row, sizes, greedy)[0]
        assert values[mask] == pytest.approx([state_value + 0.5 * advantages[action] for action in allowed])
        assert np.isneginf(values[~mask]).all()
        assert index == values.argmax() == np.ravel_multi_index(greedy, sizes)


@pytest.mark.parametrize("kind", ["multi-discrete", "box", "mixed", "box-grid", "mixed-grid"])
def test_factored_action_takes_the_best_allowed_levels_and_then_the_continuous_outputs(kind):
    policy = make_policy(kind)
    arrays, (rows, masks), components = read_arrays(policy), sample_states(policy, 60), policy.actions.components
    sizes, stored_actions = [c.size for c in components if c.is_discrete], policy.select_actions(rows, masks)
    grid_sizes = [GRID_SIZE] * (len(components) - len(sizes)) if "grid" in kind else []
    sizes, masks = sizes + grid_sizes, np.pad(masks, [(0, 0), (0, sum(grid_sizes))], constant_values=True)
    for row, mask, stored_action in zip(rows, masks, stored_actions, strict=True):
        levels = []
        for flags in np.split(mask, np.cumsum(sizes, dtype=int))[:-1]:
            levels.append(np.where(flags, evaluate_stage(arrays, row, sizes, levels)[: len(flags)], -np.inf).argmax())
        outputs = evaluate_stage(arrays, row, sizes, levels)
        if grid_sizes:
            outputs = np.linspace(-1, 1, GRID_SIZE)[levels[-len(grid_sizes) :]]
        outputs, levels = iter(outputs), iter(levels)
        for component, value in zip(components, stored_action, strict=True):
            bounds = component.low, component.high
            expected = bounds[0] + next(levels) if component.is_discrete else np.interp(next(outputs), (-1, 1), bounds)
            assert value == pytest.approx(round(expected) if component.is_integer else expected)


@pytest.mark.parametrize("kind", ["box", "box-grid"])
def test_continuous_components_reach_their_bounds_exactly(kind):
    policy, space = make_policy(kind), POLICY_KINDS[kind][1]
    actions = policy.predict(10 * sample_states(policy, 500)[0])
    np.testing.assert_array_equal([actions.min(axis=0), actions.max(axis=0)], [space.low, space.high])


@parametrize_kinds
def test_call_predict_file_and_pickle_give_the_same_element_of_the_space(kind, tmp_path):
    policy, space = make_policy(kind), POLICY_KINDS[kind][1]
    rows, masks = sample_states(policy, 30)
    policy.save(tmp_path / "policy.qf")
    observations = [spaces.unflatten(POLICY_KINDS[kind][0], row) for row in rows]
    expected = [
        policy(observation, {"action_mask": mask}) for observation, mask in zip(observations, masks, strict=True)
    ]
    assert all(map(space.contains, expected))
    for copy in (policy, qforest.load(tmp_path / "policy.qf"), pickle.loads(pickle.dumps(policy))):
        actions = copy.predict(observations, masks)
        assert isinstance(actions, list if "mixed" in kind else np.ndarray)
        np.testing.assert_equal(list(actions), expected)
        assert len(copy.predict(rows[:0])) == 0


@parametrize_kinds
def test_invalid_feature_is_named_with_its_row(kind):
    policy = make_policy(kind)
    rows, _ = sample_states(policy, 3)
    rows[2, 1] = np.nan
    with pytest.raises(QForestError, match=r"In row 2, \w+\[1\] is nan"):
        policy.predict(rows)


def test_component_without_an_allowed_level_is_named():
    policy, mask = make_policy("mixed"), {"mode": [0, 0, 0]}
    with pytest.raises(QForestError, match="Cannot act: the action mask allows no level of mode"):
        policy(np.zeros(3), {"action_mask": mask})
    with pytest.raises(QForestError, match="The mask of row 1 allows no level of mode"):
        policy.predict(np.zeros((2, 3)), [None, mask])


def test_values_are_refused_for_a_factored_space_with_the_form_to_use():
    policy = make_policy("box")
    for method, observations in ((policy.q_values, np.zeros(3)), (policy.values, np.zeros((2, 3)))):
        with pytest.raises(QForestError, match=r"Use policy\(observation\) or policy\.predict"):
            method(observations)


def test_component_names_of_an_enumerated_space_are_saved():
    policy = make_random_policy(VECTOR, spaces.MultiBinary(2), action_names=["fan", "pump"])
    assert [component.name for component in pickle.loads(pickle.dumps(policy)).actions.components] == ["fan", "pump"]


def test_factored_space_requires_stages():
    with pytest.raises(ValueError, match="requires stage_starts"):
        dataclasses.replace(make_policy("box"), stage_starts=None)(np.zeros(3))


@pytest.mark.parametrize(("kind", "grid_size"), [("box", 1), ("box", -2), ("box", 1025), ("enumerated", 5)])
def test_invalid_grid_size_is_refused(kind, grid_size):
    with pytest.raises(ValueError, match=f"grid_size must be 0, or from 2 to 1024 .* got {grid_size}"):
        dataclasses.replace(make_policy(kind), grid_size=grid_size)


@pytest.mark.parametrize(
    ("kind", "key", "change"),
    [
        ("mixed", "stage_starts", lambda starts: starts[:-1]),
        ("mixed", "stage_starts", lambda starts: starts + 1),
        ("mixed", "stage_starts", lambda starts: starts[[0, 2, 1, *range(3, len(starts))]]),
        ("mixed", "stage_starts", lambda starts: starts.astype(float)),
        ("mixed", "stage_starts", lambda _: None),
        ("mixed", "forest.inputs", lambda inputs: np.full_like(inputs, 8)),
        ("mixed-grid", "forest.inputs", lambda inputs: np.full_like(inputs, 12)),
        ("mixed-grid", "grid_size", lambda _: np.array(1)),
        ("mixed-grid", "grid_size", lambda _: np.array(2**40)),
        ("mixed-grid", "grid_size", lambda _: np.array([7, 7])),
        ("per-item", "grid_size", lambda _: np.array(7)),
        ("enumerated", "forest.first_output", lambda outputs: outputs + 1),
        ("enumerated", "item_columns", lambda _: np.zeros((24, 1), np.uint32)),
        ("per-item", "item_columns", lambda columns: columns + 1),
        ("per-item", "item_columns", lambda columns: columns[1:]),
        ("per-item", "item_columns", lambda columns: columns[:, :0]),
        ("per-item", "item_columns", np.zeros_like),
        ("per-item", "forest.inputs", lambda inputs: np.full_like(inputs, 7)),
    ],
)
def test_file_with_an_invalid_index_is_reported_as_damaged(kind, key, change, tmp_path):
    header, arrays = make_policy(kind).serialize()
    if (array := change(arrays.pop(f"policy.{key}", None))) is not None:
        arrays[f"policy.{key}"] = array
    write_qf(tmp_path / "policy.qf", header, arrays)
    with pytest.raises(QForestError, match=f"is damaged.*{key.rpartition('.')[2]}"):
        qforest.load(tmp_path / "policy.qf")


@pytest.mark.parametrize(
    ("section", "index", "changes"),
    [
        ("action_parts", 0, {"shape": [2]}),
        ("action_parts", 0, {"dtype": "int8"}),
        ("action_parts", 1, {"path": []}),
        ("action_parts", 2, {"path": ["batch"]}),
        ("action_parts", 4, {"path": ["valves", 1]}),
        ("components", 1, {"low": 2}),
        ("components", 1, {"high": 1.5}),
        ("components", 4, {"is_discrete": True}),
        ("components", 4, {"low": 30.0}),
    ],
)
def test_file_with_an_inconsistent_action_space_is_reported_as_damaged(section, index, changes, tmp_path):
    header, arrays = make_random_policy(VECTOR, MIXED_ACTIONS).serialize()
    header["factored_actions"][section][index] |= changes
    write_qf(tmp_path / "policy.qf", header, arrays)
    with pytest.raises(QForestError, match="is damaged"):
        qforest.load(tmp_path / "policy.qf")
