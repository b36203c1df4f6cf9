import re
from types import SimpleNamespace

import numpy as np
import pytest

from qforest.inspection.rules.fitting import count_rules, fit_tree, list_rules
from qforest.inspection.rules.formatting import format_condition
from qforest.inspection.rules.freezing import freeze_rules
from qforest.policy import PolicyOrigin
from qforest.spaces.actions import DiscreteActionSpace
from qforest.spaces.observations import Feature, ObservationPart, ObservationSpace

FEATURES = (
    Feature("kind", (1, 3), ("a", "b", "c")),
    Feature("stock", (0, 20)),
    Feature("due", (0, 9)),
    Feature("narrow"),
    Feature("offset"),
)
POLICY_STUB = SimpleNamespace(
    observations=ObservationSpace((ObservationPart((), (5,)),), FEATURES),
    actions=DiscreteActionSpace((3,), (0,)),
    origin=PolicyOrigin("test"),
    item_layout=None,
    stage_starts=None,
)


def draw_rows(seed, count=3_000):
    rng = np.random.default_rng(seed)
    integers = rng.integers([1, 0, 0], [4, 21, 10], (count, 3))
    return np.column_stack([integers, rng.random((count, 2)) * [1e-9, 10] + [0, 1e9]])


def fit_rules(get_label, max_rules, **options):
    rows = draw_rows(0)
    tree = fit_tree(FEATURES, rows, 1.0 * (get_label(*rows.T)[:, None] != np.arange(3)), max_rules, range(5), **options)
    return tree, freeze_rules([tree], POLICY_STUB, rows)


def format_rules(tree):
    return [(format_condition(rule, FEATURES), rule.leaf.action) for rule in list_rules(tree)]


def test_a_known_rule_list_is_recovered_exactly():
    tree, _ = fit_rules(lambda kind, stock, due, *_: np.where(kind == 2, 2, stock + due > 12), 12)
    assert format_rules(tree) == [("kind is b", 2), ("stock + due ≥ 13", 1), ("", 0)]
    assert (
        format_condition(list(list_rules(tree))[-1], FEATURES, is_standalone=True)
        == "kind is a or c and stock + due ≤ 12"
    )


def test_axis_aligned_rule_count_is_bounded_by_max_rules():
    tree, _ = fit_rules(lambda kind, stock, due, *_: stock + due > 12, 5, pairs=False)
    assert 2 < count_rules(tree) <= 5
    assert not any("+" in text for text, _ in format_rules(tree))


def test_a_split_with_no_immediate_gain_is_found():
    def get_label(kind, stock, due, *_):
        return (stock > 14) & (due > 6)

    _, rules = fit_rules(get_label, 3, pairs=False)
    assert np.array_equal(rules.predict(draw_rows(1)), get_label(*draw_rows(1).T))


def test_one_high_cost_outweighs_many_low_costs():
    rows = draw_rows(0)
    costs = np.where(rows[:, [1]] == 20, [100.0, 0.0, 100.0], [0.0, 1.0, 1.0])
    assert fit_tree(FEATURES, rows, costs, 1, range(5)).action == 1


@pytest.mark.parametrize("pairs", [False, True])
def test_the_printed_rules_equal_the_policy_at_any_scale(pairs):
    def get_label(kind, stock, due, narrow, offset):
        return ((narrow * 1e10 + (offset - 1e9) * (kind - 2) + stock / 4) // 5 % 3).astype(int)

    tree, rules = fit_rules(get_label, 12, pairs=pairs)
    signs = str.maketrans({"≤": "<=", "≥": ">=", "×": "*", "−": "-"})
    code = [
        (re.sub(r"is (\w(?: or \w)*)", r"in '\1'.split()", text.translate(signs).replace(" = ", " == ")), action)
        for text, action in format_rules(tree)
    ]
    assert len(code) > 6
    rows = draw_rows(1, 500)
    for row, predicted in zip(rows, rules.predict(rows), strict=True):
        names = dict(zip(POLICY_STUB.observations.names, row, strict=True)) | {"kind": " abc"[int(row[0])]}
        assert next(action for text, action in code if eval(text or "True", names)) == predicted


@pytest.mark.parametrize("sentinel", [9_999_999_999, -99_999])
def test_rules_resolve_a_feature_that_is_mostly_a_sentinel(sentinel):
    rows = draw_rows(0)
    rows[np.arange(len(rows)) % 5 < 3, 3] = sentinel
    expected = np.where(rows[:, 3] == sentinel, 2, rows[:, 3] > 4e-10)
    tree = fit_tree(FEATURES, rows, 1.0 * (expected[:, None] != np.arange(3)), 3, range(5), pairs=False)
    assert np.mean(freeze_rules([tree], POLICY_STUB, rows).predict(rows) == expected) > 0.99
