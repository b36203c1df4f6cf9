import re

import gymnasium
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

import qforest
from qforest import QForestError
from qforest.cli import run_command
from qforest.inspection import distillation
from tests.browser import inspect_in_chromium
from tests.problems import SPECIAL_CHARACTER_NAMES, ContextualBanditEnv, Corridor, EdgeCaseEnv

MAINTENANCE = "qforest/Maintenance-v0"


@pytest.fixture(scope="module")
def agent():
    return qforest.ForestQ(MAINTENANCE, seed=0).learn(50_000)


@pytest.fixture(scope="module")
def maintenance(agent):
    return qforest.explain(agent.policy(), max_rules=6, episodes=50)


def test_wear_and_type_are_most_important_and_the_rules_match_the_forests_return(maintenance):
    assert set(list(maintenance.importances)[:2]) == {"wear_m", "machine_type"}
    forest = qforest.evaluate(maintenance.policy, MAINTENANCE, 100, seed=1_000, baselines=False)
    rules = qforest.evaluate(maintenance.rules, MAINTENANCE, 100, seed=1_000, baselines=False)
    assert rules.mean > forest.mean - 0.03 * (forest.mean - maintenance.evaluation.baselines[0].mean)
    rows = maintenance.states.rows
    agreement = np.mean(maintenance.rules.predict(rows) == maintenance.policy.predict(rows))
    assert maintenance.agreement == pytest.approx(agreement, abs=0.03)


def test_four_distilled_rules_solve_cartpole(cartpole_policy):
    rules = qforest.explain(cartpole_policy, max_rules=4, episodes=10).rules
    assert qforest.evaluate(rules, "CartPole-v1", 20, seed=1_000, baselines=False).mean >= 475


def test_each_counterfactual_changes_the_action_and_is_minimal(maintenance):
    policy, row = maintenance.policy, np.array([3e-5, 0, 293, 6e5, 1e-6, 50, 1e9])
    decision = maintenance.why(row)
    assert decision.action == policy(row) == 0
    for feature, value, action, _ in decision.counterfactuals:
        assert policy(np.where(np.arange(7) == feature, value, row)) == action != 0
    wear = next(change.value for change in decision.counterfactuals if change.feature == 0 and change.value > row[0])
    assert policy([wear - 1e-5, *row[1:]]) == 0
    assert re.search(r"run +not allowed", str(maintenance.why(row, {"action_mask": [0, 1, 1]})))


def test_importances_and_the_map_of_a_known_policy():
    env = ContextualBanditEnv(spaces.MultiDiscrete([4, 4, 4]), spaces.Discrete(2), lambda x: int(x[2] == 3))
    rows = np.tile(list(np.ndindex(4, 4, 4)), (100, 1))
    explanation = qforest.explain(qforest.QLearning(env, seed=0).learn(5_000).policy(), table=rows)
    assert explanation.importances == {"obs[2]": pytest.approx(2 * 1 / 4 * 3 / 4, abs=0.02), "obs[0]": 0, "obs[1]": 0}
    assert explanation.action_maps[0].choices.tolist() == [[0, 0, 0, 1]] * 4
    assert (explanation.chosen.count, explanation.agreement) == (2, 1)
    assert re.search(r"obs\[2\] ≥ 3 +action 1 +25.0% +100%\n otherwise +action 0", str(explanation))


def test_replay_buffer_states_are_decoded_to_their_original_units(make_agent, tmp_path):
    env, observed = EdgeCaseEnv(), []
    agent = make_agent(gymnasium.wrappers.TransformObservation(env, lambda x: observed.append(x) or x, None))
    agent.learn(300).save(tmp_path / "agent.qf")
    states = qforest.explain(tmp_path / "agent.qf", max_rules=1).states
    originals = agent.observations.read_batch(observed)
    assert np.abs(states.rows[:, None] - originals).max(axis=2).min(axis=1).max() < 1e-5
    assert len(states.rows) >= 300
    assert 0.4 < states.allowed.all(axis=1).mean() < 0.6


def test_the_page_escapes_special_characters_and_makes_no_requests(small_rollouts, tmp_path):
    policy = qforest.ForestQ(EdgeCaseEnv(), seed=0).learn(3_000).policy()
    explanation = qforest.explain(
        policy, EdgeCaseEnv(), at={SPECIAL_CHARACTER_NAMES[0]: SPECIAL_CHARACTER_NAMES[2]}, max_rules=4, episodes=5
    )
    explanation.save(tmp_path / "page.html")
    assert "<script" not in (tmp_path / "page.html").read_text(encoding="utf-8")
    page = inspect_in_chromium(tmp_path / "page.html")
    assert [width > 0 for width in page["images"]] == [True] * 3
    assert (page["fetched"], page["overflow"], set(page["links"])) == (0, 0, {True})
    for name in SPECIAL_CHARACTER_NAMES:
        assert (repr(name) if "\n" in name else name) in page["text"]
    assert not re.search(r"\b(nan|inf|None)\b", page["text"])


def test_a_constant_policy_with_nonterminating_episodes_is_explained(small_rollouts, tmp_path, monkeypatch):
    monkeypatch.setattr("qforest.training.evaluation.MAX_EPISODE_STEPS", 2_000)
    explanation = qforest.explain(qforest.QLearning("CliffWalking-v1").policy(), max_rules=2, episodes=2)
    explanation.save(tmp_path / "page.html")
    assert "No feature changes the choice. 1 rule makes" in str(explanation)
    assert "(2 stopped)" in str(explanation)


@pytest.mark.usefixtures("blank_plots")
def test_the_command_reads_a_table_and_saves_a_page_and_rules(maintenance, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    maintenance.policy.save("m.qf")
    frame = pd.DataFrame(maintenance.states.rows[:500], columns=maintenance.policy.observations.names)
    frame.iloc[:, ::-1].to_csv("states.csv")
    arguments = ["--table", "states.csv", "--at", "machine_type=fan", "--at", "wear_m=2e-4", "--rules", "rules.qf"]
    assert run_command(["explain", "m.qf", *arguments, "--max-rules", "6"]) == 0
    assert re.search(r"500 states.*wear_m = 0.0002, machine_type = fan.*chooses service", capsys.readouterr().out, re.S)
    assert np.mean(qforest.load("rules.qf").predict(frame) == maintenance.policy.predict(frame)) > 0.7
    assert (tmp_path / "m.html").exists()
    assert run_command(["explain", "m.qf", "--rules", "m.qf"]) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"at": {"wear": 1}}, "Did you mean wear_m"),
        ({"at": {"machine_type": "oven"}}, "one of pump, press, fan"),
        ({"at": {"wear_m": "inf"}}, "must be finite"),
        ({"replay": True}, "no replay buffer"),
        ({"replay": True, "env": MAINTENANCE}, "one source"),
        ({"env": Corridor()}, "trained on"),
        ({"table": np.zeros((3, 7))}, "at least 20"),
        ({"max_rules": 1_000}, "limit is 64"),
    ],
)
def test_invalid_arguments_are_reported(agent, options, message):
    with pytest.raises(QForestError, match=message):
        qforest.explain(agent.policy(), **options)


def test_the_score_tolerance_is_relative_to_the_best_baseline():
    def make_evaluation(name, mean, *baselines):
        return qforest.Evaluation(name, np.full(2, float(mean)), 0, baselines=baselines)

    ladder = [
        distillation.DistilledRules(None, None, 0, 0, make_evaluation("rules", mean))
        for mean in (-6_000, -5_870, -5_500)
    ]
    reference = make_evaluation(
        "policy", -5_500, make_evaluation("random", -48_000), make_evaluation("constant", -6_000)
    )
    assert distillation.select_shortest_rules(ladder, reference) is ladder[2]


def test_integer_valued_box_features_are_probed_at_integers():
    policy = qforest.ForestQ(Corridor(scale=20), seed=0).learn(2_000).policy()
    explanation = qforest.explain(policy, table=np.random.default_rng(0).integers(20, size=(200, 2)), max_rules=1)
    assert [grid.tolist() for grid in explanation.action_maps[0].grids] == [list(range(20))] * 2


def test_a_queried_decision_states_that_it_ignores_masks(small_rollouts):
    policy = qforest.ForestQ(EdgeCaseEnv(), seed=0).learn(500).policy()
    assert "every action as allowed" in str(qforest.explain(policy, EdgeCaseEnv(), max_rules=1, episodes=2).decision)
