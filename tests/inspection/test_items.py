"""`explain` for per-item policies, whose rules are priority scores."""

import re

import numpy as np
import pytest
from gymnasium import spaces

import qforest
from qforest.inspection.action_maps import compute_bin_edges
from qforest.inspection.items import list_feature_groups
from tests.inspection.known_policies import make_linear_tree, make_policy, make_stump
from tests.policy.random_policies import make_random_policy

ITEM_COUNT = 12
ATTRIBUTES = "backlog", "speed", "age"
ENV = {
    "observation_space": spaces.Dict(job=spaces.Box(0, 1, ()), machines=spaces.Box(0, 10, (ITEM_COUNT, 3))),
    "action_space": spaces.Discrete(ITEM_COUNT),
    "feature_names": ["urgency", *(f"{name}[{item}]" for item in range(ITEM_COUNT) for name in ATTRIBUTES)],
    "action_names": [f"machine {item}" for item in range(ITEM_COUNT)],
}
ROWS = np.random.default_rng(0).random((2_000, 1 + 3 * ITEM_COUNT)) * [1, *[10, 1, 1] * ITEM_COUNT]
URGENCY_INPUT = 6  # after the three centered attributes and their means


def explain_tree(tree, env=ENV, rows=ROWS):
    return qforest.explain(make_policy(env, [tree], is_per_item=True), table=rows, max_rules=3)


def list_rule_texts(explanation):
    return [(rule["if"], rule["then"]) for rule in explanation.to_json()["rule_lists"][0]["rules"]]


@pytest.fixture(scope="module")
def linear():
    return explain_tree(make_linear_tree([0], [[-2, 8, 0]]))


def test_a_linear_priority_score_is_recovered_and_saved(linear, tmp_path):
    assert list_rule_texts(linear) == [("always", "lowest backlog − 4 × speed")]
    linear.rules.save(tmp_path / "rules.qf")
    masks = np.random.default_rng(1).random((len(ROWS), ITEM_COUNT)) < 0.8
    expected = np.where(masks, ROWS[:, 1::3] - 4 * ROWS[:, 2::3], np.inf).argmin(axis=1)
    assert np.array_equal(qforest.load(tmp_path / "rules.qf").predict(ROWS, masks), expected)


def test_an_attribute_is_shuffled_in_all_rows_at_once():
    explanation = explain_tree(make_linear_tree([0], [[0, 1, 0]]))
    rate = pytest.approx(1 - 1 / ITEM_COUNT, abs=0.02)
    assert explanation.importances == {"speed": rate, "urgency": 0, "backlog": 0, "age": 0}
    assert explanation.ranking[0].mean_regret == pytest.approx(ITEM_COUNT / (ITEM_COUNT + 1) - 0.5, abs=0.02)
    (action_map,) = explanation.action_maps  # an item of speed x is the fastest with probability x ** 11
    edges = compute_bin_edges(action_map.grids[0]).clip(0, 1)
    expected = np.diff(edges**ITEM_COUNT) / ITEM_COUNT / np.diff(edges)  # its mean over each cell
    assert np.nanmean(action_map.choices, axis=0) == pytest.approx(expected, abs=0.03)


def test_a_shared_feature_selects_between_scores():
    low_tree, high_tree = make_linear_tree([0], [[-1, 0, 0]]), make_linear_tree([0], [[0, 10, 0]])
    explanation = explain_tree(make_stump(URGENCY_INPUT, 0.7, low_tree, high_tree))
    (condition, outcome), last_rule = list_rule_texts(explanation)
    assert float(condition.removeprefix("urgency > ")) == pytest.approx(0.7, abs=0.01)
    assert (outcome, last_rule) == ("highest speed", ("otherwise", "lowest backlog"))
    assert explanation.agreement > 0.98


def test_the_summary_says_when_no_score_describes_the_policy(linear):
    low_tree, high_tree = make_linear_tree([0], [[1, 0, 0]]), make_linear_tree([0], [[-1, 0, 0]])
    assert (
        "describe its choices poorly" in explain_tree(make_stump(0, 0, low_tree, high_tree)).summary
    )  # the median item
    assert "poorly" not in linear.summary


def test_why_lists_the_best_items_with_their_attributes(linear):
    row = np.array([0.5, *np.ravel([[item, 0.5, 0.25] for item in range(ITEM_COUNT)])])
    observation = {"job": row[0], "machines": row[1:].reshape(ITEM_COUNT, 3)}
    decision = linear.why(observation, {"action_mask": np.arange(ITEM_COUNT) > 0})
    assert re.search(r"At urgency = 0.5, the policy chooses machine 1.*best 10 of 12", str(decision), re.S)
    assert re.search(r"backlog +speed +age +Value.*\n machine 1 +1 +0.5 +0.25 .*\n machine 2 ", str(decision))
    changes = {
        linear.policy.observations.names[index]: (value, action) for index, value, action, _ in decision.counterfactuals
    }
    assert changes["backlog[1]"] == (pytest.approx(2, abs=0.11), 2)
    assert changes["speed[2]"] == (pytest.approx(0.75, abs=0.011), 2)


def test_a_categorical_attribute_adds_a_term_for_a_level():
    env = {
        "observation_space": spaces.MultiDiscrete([[3, 1_000]] * 4),
        "action_space": spaces.Discrete(4),
        "feature_names": [
            f"{site}_{name}" for site in ("north", "south", "east", "west") for name in ("kind", "queue")
        ],
    }
    env["category_levels"] = dict.fromkeys(env["feature_names"][::2], ("fan", "pump", "press"))
    rows = np.random.default_rng(0).integers([3, 1_000] * 4, size=(2_000, 8))
    explanation = explain_tree(make_linear_tree([0], [[0, 200, 0, -1]]), env, rows)
    assert list_rule_texts(explanation) == [("always", "lowest *_queue − 200 × (*_kind is pump)")]
    assert explanation.agreement > 0.99


@pytest.mark.parametrize(
    ("feature_names", "expected"),
    [
        (None, ["obs[*][0]", "obs[*][1]"]),
        (["f0", "f1", "f2", "f3", "f4", "f5"], ["f0 to f4", "f1 to f5"]),
        (["a", "cost[0]", "b", "cost[1]", "c d", "cost[2]"], ["a to c d", "cost"]),
    ],
)
def test_attributes_have_distinct_names(feature_names, expected):
    policy = make_random_policy(spaces.Box(0, 1, (3, 2)), spaces.Discrete(3), feature_names=feature_names)
    assert list_feature_groups(policy) == list(zip(expected, [(0, 2, 4), (1, 3, 5)], strict=True))
