"""`explain` for autoregressive policies, which have a rule list for each action component."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

import qforest
from qforest import QForestError
from qforest.cli import run_command
from qforest.inspection.states import StateBatch, decode_replay_states
from qforest.inspection.targets import ContinuousTarget
from qforest.policy import Policy
from qforest.spaces.actions import ActionComponent
from tests.inspection.known_policies import make_linear_tree, make_policy, make_step_tree
from tests.policy.random_policies import POLICY_KINDS, make_random_policy, sample_states
from tests.problems import SPECIAL_CHARACTER_NAMES, ContextualBanditEnv

OBSERVATIONS = {"observation_space": spaces.Box(0, 9, (3,), np.float64), "feature_names": ("load", "price", "noise")}
INTEGER_ROWS = np.tile(list(np.ndindex(10, 10, 10)), (2, 1)).astype(float)
UNIFORM_ROWS = np.random.default_rng(0).uniform(0, 9, (3_000, 3))


def list_rule_texts(explanation):
    rule_lists = explanation.to_json()["rule_lists"]
    return {item["component"]: [(rule["if"], rule["then"]) for rule in item["rules"]] for item in rule_lists}


def make_box_policy(action_space, tree):
    return make_policy(OBSERVATIONS | {"action_space": action_space, "action_names": ["set_point"]}, [tree])


@pytest.fixture(scope="module")
def ramp():
    """Explain `set_point = 15 + load`, whose bounds are much wider than its range."""
    policy = make_box_policy(spaces.Box(-100, 100, (1,)), make_linear_tree([0.15], [[0.01, 0, 0]]))
    return qforest.explain(policy, table=UNIFORM_ROWS, max_rules=4)


@pytest.fixture(scope="module")
def mixed():
    """Explain `mode = 1 if load > 6.5 else -1`, and `power = 70 if mode is 1, plus 10 if price > 2.5`."""
    action_space = spaces.Dict(mode=spaces.Discrete(3, start=-1), power=spaces.Box(0, 100, ()))
    power_trees = [make_step_tree(3, 0, [-1], [0.4]), make_step_tree(1, 2.5, [0], [0.2])]
    trees = [make_step_tree(0, 6.5, [2, 1, 0], [0, 1.5, 2]), *power_trees]
    policy = make_policy(OBSERVATIONS | {"action_space": action_space}, trees)
    policy.stage_starts[-1] = len(trees)
    return qforest.explain(policy, table=INTEGER_ROWS, max_rules=4, pairs=False)


@pytest.mark.parametrize(
    ("action_space", "values", "texts"),
    [
        (spaces.Box(15, 24, (1,)), (15, 21.3), ("15", "21.3")),
        (spaces.Box(15.123, 24, (1,)), (15.123, 21.31234), ("15.123", "21.3")),
        (spaces.Box(-2, 2, (1,)), (0, 2), ("0", "2")),
        (spaces.Box(15, 24, (1,), np.float64), (16.7, 21.3), ("16.7", "21.3")),
        (spaces.Box(0, 1e-6, (1,), np.float64), (2.5e-7, 1e-6), ("2.5e-07", "1e-06")),
        (spaces.Box(0, 5_000, (1,), np.int32), (120, 3_004), ("120", "3000")),
    ],
)
def test_the_saved_rules_return_the_printed_number(action_space, values, texts, tmp_path):
    low, high = float(action_space.low[0]), float(action_space.high[0])
    outputs = 2 * (np.array(values, action_space.dtype)[:, None].astype(float) - low) / (high - low) - 1
    policy = make_box_policy(action_space, make_step_tree(1, 4.5, *outputs))
    explanation = qforest.explain(policy, table=INTEGER_ROWS, max_rules=3)
    expected = [("price > 4.5", f"set_point = {texts[1]}"), ("otherwise", f"set_point = {texts[0]}")]
    assert list_rule_texts(explanation) == {"set_point": expected}
    explanation.rules.save(tmp_path / "rules.qf")
    actions = qforest.load(tmp_path / "rules.qf").predict([[0, 4, 0], [0, 5, 0]])
    assert actions.ravel().tolist() == np.array(texts).astype(action_space.dtype).tolist()


def test_agreement_and_importance_of_a_ramp_match_their_closed_forms(ramp):
    assert ramp.tolerances == {"set_point": 0.4}  # 5% of a range of 9
    assert ramp.importances == {"load": pytest.approx((1 - 0.4 / 9) ** 2, abs=0.02), "price": 0, "noise": 0}
    assert ramp.ranking[0].mean_changes[0] == pytest.approx(9 / 3, rel=0.05)
    assert [item.agreement for item in ramp.ladder] == pytest.approx(np.arange(1, 5) * 0.8 / 9, abs=0.04)
    assert "4 rules make the policy's choice, to within 0.4, in" in ramp.summary
    assert "describe its choices poorly" in ramp.summary


def test_continuous_counterfactuals_are_the_nearest_beyond_the_tolerance(ramp):
    decision = ramp.why([5.005, 1, 1])
    assert decision.action == pytest.approx([20.005])
    assert sorted((change.feature, change.value) for change in decision.counterfactuals) == [(0, 4.6), (0, 5.41)]
    assert re.search(r"chooses set_point = 20\..*by more than 0\.4.*5\.41 +set_point = 20\.4", str(decision), re.S)


def test_each_component_has_its_own_rules_and_importances(mixed):
    assert list_rule_texts(mixed)["mode"] == [("load > 6.5", "mode = 1"), ("otherwise", "mode = -1")]
    assert {outcome for _, outcome in list_rule_texts(mixed)["power"]} == {f"power = {x}" for x in (0, 10, 70, 80)}
    assert mixed.agreement == 1
    change_rates = {item.group.name: item.change_rates.tolist() for item in mixed.ranking}
    rate = pytest.approx(2 * 0.3 * 0.7, abs=0.03)
    assert change_rates == {"load": [rate, rate], "price": [0, rate], "noise": [0, 0]}
    assert [item.points.target.name for item in mixed.action_maps] == ["mode", "power"]


def test_agreement_is_of_the_whole_action_and_is_compared_with_a_constant_action(mixed):
    explanation = qforest.explain(mixed.policy, table=INTEGER_ROWS, max_rules=1)
    choices = [(action["mode"], float(action["power"])) for action in mixed.policy.predict(INTEGER_ROWS)]
    constant = explanation.rules(INTEGER_ROWS[0])
    is_equal = np.array(choices) == (constant["mode"], float(constant["power"]))
    assert explanation.agreement == pytest.approx(is_equal.all(axis=1).mean(), abs=0.06)
    assert explanation.chosen.component_agreement == pytest.approx(is_equal.mean(), abs=0.06)
    assert f"alone does so in {max(map(choices.count, choices)) / len(choices):.0%}." in explanation.summary


def test_why_shows_the_next_best_level_under_a_component_mask(mixed):
    assert re.search(r"mode +1 +0 +0.5000\n power +80\n", str(mixed.why([8, 5, 0])))
    decision = mixed.why([8, 5, 0], {"action_mask": {"mode": [1, 1, 0]}})
    assert decision.action == {"mode": 0, "power": 10}
    assert re.search(r"mode +0 +-1 +1.500\n", str(decision))
    with pytest.raises(QForestError, match="allows no level of mode"):
        mixed.why([8, 5, 0], {"action_mask": [0, 0, 0]})


def test_rules_fall_back_to_the_next_level_that_a_table_allows(mixed):
    frame = pd.DataFrame(INTEGER_ROWS, columns=OBSERVATIONS["feature_names"])
    frame["allowed_mode_1"] = frame["noise"] > 1
    explanation = qforest.explain(mixed.policy, table=frame, max_rules=4)
    assert list_rule_texts(explanation)["mode"] == [("load > 6.5", "mode = 1, else 0"), ("otherwise", "mode = -1")]
    assert any("chosen mode" in condition for condition, _ in list_rule_texts(explanation)["power"])
    assert explanation.agreement == 1


def test_a_grid_rule_minimizes_the_regret_and_not_the_distance_to_the_choices():
    tree = make_step_tree(0, 6.5, [1, 0.9, 0, 0, 0], [0, 0.5, 0, 0, 1])  # 10 or 30, with 15 always second
    policy = make_policy(OBSERVATIONS | {"action_space": spaces.Box(10, 30, ())}, [tree], grid_size=5)
    explanation = qforest.explain(policy, table=INTEGER_ROWS, max_rules=2)
    actions = [item.rules.predict([[0, 0, 0], [9, 0, 0]]).tolist() for item in explanation.ladder]
    assert actions == [[15, 15], [10, 30]]


def test_grid_components_are_explained_in_the_users_units_given_the_earlier_choices():
    action_space = spaces.Dict(
        flow=spaces.Box(0, 33, (), np.int32), mode=spaces.Discrete(2), power=spaces.Box(0, 1, ())
    )
    mode_tree = make_step_tree(0, 6.5, [1, 0], [0, 1])
    flow_tree = make_step_tree(3, 0, [3, 2, 0], [0, 2, 1.75])  # 0 in mode 0, and else 16.5 rounded half up
    power_tree = make_step_tree(4, -0.5, [0, 1, 4], [2, 0, 1.5])  # 1 if flow is 0, and else 0
    policy = make_policy(OBSERVATIONS | {"action_space": action_space}, [mode_tree, flow_tree, power_tree], grid_size=3)
    explanation = qforest.explain(policy, table=INTEGER_ROWS, max_rules=2)
    outcomes = {name: {outcome for _, outcome in rules} for name, rules in list_rule_texts(explanation).items()}
    assert (outcomes["flow"], outcomes["power"]) == ({"flow = 0", "flow = 17"}, {"power = 0", "power = 1"})
    assert (explanation.agreement, explanation.rules.grid_size) == (1, 0)
    assert explanation.ranking[0].mean_changes == pytest.approx(2 * 0.3 * 0.7 * np.array([17, 1, 1]), rel=0.1)
    assert set(explanation.action_maps[0].choices.ravel()) == {0, 17}
    assert re.search(r"flow +17 +33 +0.250*\n mode +1 +0 +1.0*\n power +0 +1 +0.50*\n", str(explanation.why([8, 0, 0])))
    assert re.search(r"flow +0 +17 +1.0*\n mode +0 +1 +1.0*\n power +1 +0.5 +3.0*\n", str(explanation.why([0, 0, 0])))


def test_an_enumerated_space_is_explained_by_component_without_joint_values(monkeypatch):
    trees = [make_step_tree(index % 2, index + 0.5, [1, 0, 0, 0], [0, 0, 0, 1]) for index in range(5)]
    env = OBSERVATIONS | {"action_space": spaces.MultiDiscrete([4] * 5, start=[1] * 5), "action_names": list("abcde")}
    policy = make_policy(env, [*trees, make_linear_tree([7], [[0]])])
    monkeypatch.delattr(Policy, "compute_values")
    explanation = qforest.explain(policy, table=INTEGER_ROWS, max_rules=3, at={"load": 3, "price": 0})
    assert list_rule_texts(explanation)["d"] == [("price > 3.5", "d = 4"), ("otherwise", "d = 1")]
    assert np.array_equal(explanation.rules.predict(INTEGER_ROWS), policy.predict(INTEGER_ROWS))
    assert explanation.decision.action.tolist() == [4, 1, 4, 1, 1]
    assert re.search(r"price +0 +2 +b = 4\n", str(explanation) + "\n")


def test_level_scores_match_the_joint_values_under_a_joint_mask():
    policy = make_random_policy(*POLICY_KINDS["enumerated"])
    states = StateBatch(*sample_states(policy, 50))
    gaps, values = states.compute_level_scores(policy), states.compute_values(policy)
    for row, levels in enumerate(policy.actions.component_levels[values.argmax(axis=1)]):
        joint_values = values[row].reshape(policy.actions.sizes)
        for scores, level in zip(gaps.values(), levels, strict=True):
            expected = joint_values.reshape(len(joint_values), -1).max(axis=1) - values[row].max()
            np.testing.assert_allclose(scores[row] - scores[row].max(), expected, atol=1e-9)
            joint_values = joint_values[level]


@pytest.mark.parametrize("saved_mask", [[], [1, 0, 0, 1, 1]])
def test_saved_component_masks_become_joint_masks(saved_mask):
    policy = make_random_policy(spaces.Box(-1, 1, (1,)), spaces.MultiDiscrete([2, 3]), "autoregressive")
    arrays = {"agent.rows.x": np.zeros((200, 3)), "agent.rows.allowed": np.tile(saved_mask, (200, 1))}
    arrays |= {f"agent.columns.{key}": policy.columns[key] for key in ("offset", "scale")}
    states = decode_replay_states(policy, arrays | {"agent.cursor.rows": np.array([200])})
    assert states.allowed.tolist() == [[0, 1, 1, 0, 0, 0] if saved_mask else [1] * 6] * 200


@pytest.mark.parametrize("kind", ["box", "mixed", "mixed-grid", "multi-discrete"])
def test_the_printed_rules_equal_the_rules_policy(kind):
    policy = make_random_policy(*POLICY_KINDS[kind], feature_names=list("xyz"))
    rows, _ = sample_states(policy, 400)
    explanation = qforest.explain(policy, table=rows, max_rules=3)
    signs = str.maketrans({"≤": "<=", "≥": ">=", "×": "*", "−": "-"})
    for row, action in zip(rows, explanation.rules.predict(rows[:50]), strict=False):
        choices = dict(zip(policy.actions.names, policy.actions.encode_action(action), strict=True))
        names = dict(zip("xyz", row, strict=True)) | {"choices": choices, "always": True, "otherwise": True}
        for component, rules in list_rule_texts(explanation).items():
            code = [re.sub(r"chosen (\S+)", r"choices['\1']", text.replace(" = ", " == ")) for text, _ in rules]
            outcome = next(
                rule[1] for rule, text in zip(rules, code, strict=True) if eval(text.translate(signs), names)
            )
            assert float(outcome.removeprefix(f"{component} = ")) == pytest.approx(choices[component], rel=1e-7)


def test_rules_are_evaluated_in_an_environment_and_the_page_escapes_component_names(small_rollouts, tmp_path):
    env = ContextualBanditEnv(spaces.Box(0, 1, (1,)), spaces.Box(0, 4, (2,)), lambda x: [4 * (x[0] > 0.5), 1])
    env.action_names = SPECIAL_CHARACTER_NAMES[:2]
    policy = make_policy(env, [make_step_tree(0, 0.5, [-1, -0.5], [1, -0.5])])
    explanation = qforest.explain(policy, env, max_rules=2, episodes=20)
    assert (explanation.chosen.count, explanation.chosen.evaluation.mean, explanation.evaluation.mean) == (2, 1, 1)
    explanation.save(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert ("<script" in page, page.count("<img")) == (False, 4)


@pytest.mark.usefixtures("blank_plots")
def test_the_command_prints_json(mixed, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    mixed.policy.save("mixed.qf")
    np.savetxt("states.csv", INTEGER_ROWS, delimiter=",", header="load,price,noise", comments="")
    assert run_command(["explain", "mixed.qf", "--table=states.csv", "--max-rules=4", "--at", "load=8", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["agreement"], result["tolerances"], result["rule_count"]) == (1, {"power": 4}, 4)
    assert result["decision"]["choice"] == "mode = 1, power = 80"
    assert {"feature": "price", "value": 2, "choice": "power = 70"} in result["decision"]["counterfactuals"]


def test_a_grid_value_is_shown_as_the_policy_selects_it_and_a_rule_value_as_it_is_saved():
    component = ActionComponent("liters", 0.0, 8_000.0, False)
    target = ContinuousTarget(component, np.dtype(np.float32), 400.0, np.linspace(0, 8_000, 33).tolist())
    assert [target.format_choice(choice) for choice in (6_250.0, target.round_choice(6_250.0))] == ["6250", "6200"]
