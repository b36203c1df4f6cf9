import dataclasses

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from scipy import stats

import qforest
from qforest.envs.masking import expose_action_mask
from qforest.spaces.actions import DiscreteActionSpace
from tests.masked import CONVENTIONS, MixedActionEnv
from tests.policy.random_policies import make_random_env_policy
from tests.problems import ContextualBanditEnv, Corridor, SingleStateEnv


def select_right(observation, info):
    return 1


def test_returns_match_a_reference_loop_and_interval_matches_scipy():
    env, returns = Corridor(), []
    for seed in range(7, 27):
        env.reset(seed=seed)
        returns.append(sum(env.step(1)[1] for _ in range(20)))
    result = qforest.evaluate(select_right, env, 20, seed=7)
    assert result.returns == pytest.approx(returns)
    assert result.interval == pytest.approx(stats.ttest_1samp(returns, 0).confidence_interval(0.95))
    assert "20 episodes, seed 7" in str(result)


def test_verdict_reports_no_significant_improvement(make_agent):
    result = qforest.evaluate(make_agent(Corridor()).learn(3_000).policy(), Corridor())
    assert [baseline.name for baseline in result.baselines] == ["random actions", "always action 1"]
    assert result.verdict.endswith(("is no better than always action 1.", "is worse than always action 1."))


def test_verdict_reports_significantly_better_baselines():
    assert qforest.evaluate(select_right, Corridor()).verdict.endswith("no better than always action 1.")
    verdict = qforest.evaluate(lambda *_: 0, Corridor()).verdict
    assert verdict == "On these episodes the policy is worse than random actions and always action 1."


def test_verdict_reports_improvement_over_both_baselines():
    result = qforest.evaluate(
        lambda x, info: x, ContextualBanditEnv(spaces.Discrete(2), spaces.Discrete(2), lambda x: x)
    )
    assert [baseline.mean for baseline in result.baselines] == pytest.approx([0.5, 0.5], abs=0.15)
    assert "beats random actions and the best constant action" in str(result)


def test_the_best_of_many_constant_actions_is_found():
    result = qforest.evaluate(select_right, SingleStateEnv(-abs(np.arange(40.0) - 17), terminated=True))
    assert (result.baselines[1].name, result.baselines[1].episodes) == ("always action 17", 100)


def test_long_finite_episode_is_not_truncated():
    result = qforest.evaluate(select_right, Corridor(horizon=30_000), 1, baselines=False)
    assert (result.truncated_count, result.to_json()["interval"]) == (0, None)
    assert result.mean > 29_000


@pytest.mark.parametrize(("horizon", "episodes"), [(20, 100), (500, 8), (1_200, 5)])
def test_default_episode_count_decreases_with_episode_length(horizon, episodes, monkeypatch):
    monkeypatch.setattr("qforest.training.evaluation._STEP_BUDGET", 4_000)
    env = TimeLimit(SingleStateEnv(), horizon)
    assert qforest.evaluate(select_right, env, baselines=False).returns.tolist() == [horizon] * episodes


def test_max_steps_truncates_each_episode():
    assert qforest.evaluate(select_right, SingleStateEnv(), 2, max_steps=5).returns.tolist() == [5, 5]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((select_right, SingleStateEnv((0, np.nan))), "step 1 .* the reward is nan"),
        ((select_right, SingleStateEnv((0, None))), "step 1 .* the reward is None"),
        ((select_right, Corridor(), 0), "episodes must be"),
        (("policy.qf", Corridor()), "Expected a policy"),
        ((select_right, "CartPol-v1"), "Did you mean CartPole-v1"),
    ],
)
def test_invalid_input_error_names_the_cause(arguments, message):
    with pytest.raises(qforest.QForestError, match=message):
        qforest.evaluate(*arguments)


def test_named_baselines_use_common_seeds_and_follow_the_defaults():
    env = ContextualBanditEnv(spaces.Discrete(2), spaces.Discrete(2), lambda x: x)
    untrained = qforest.ForestQ(env).policy()
    result = qforest.evaluate(lambda x, _: x, env, 40, 9, baselines={"opposite": lambda x, _: 1 - x, "new": untrained})
    assert [baseline["name"] for baseline in result.to_json()["baselines"]][2:] == ["opposite", "new"]
    assert not result.baselines[2].returns.any()
    assert result.baselines[3].returns.tolist() == [env.reset(seed=seed)[0] == 0 for seed in range(9, 49)]
    assert result.verdict.startswith("The policy beats opposite: the paired difference is 1.00000 (95% interval")


@pytest.mark.parametrize(
    ("threshold", "relation"), [(0.5, "beats"), (0.999, "is worse than"), (0.9, "is not clearly better or worse than")]
)
def test_the_first_line_of_the_verdict_has_the_paired_difference_from_a_rule(threshold, relation):
    def select_by_position(observation, info):
        return int(observation[0] < 0.9)

    result = qforest.evaluate(
        select_by_position, Corridor(), 30, baselines={"rule": lambda x, _: int(x[0] < threshold)}
    )
    differences = result.returns - result.baselines[2].returns
    assert result.differences["rule"].mean == result.to_json()["differences"]["rule"]["mean"] == differences.mean()
    assert result.verdict.startswith(f"The policy {relation} rule: the paired difference is ")
    assert result.verdict.count("rule") == 1


@pytest.mark.parametrize(
    "baselines", [select_right, [select_right], "no", None, {"rule": "rule.py:act"}, {1: select_right}]
)
def test_invalid_baselines_argument_is_rejected(baselines):
    with pytest.raises(qforest.QForestError, match="baselines"):
        qforest.evaluate(select_right, Corridor(), baselines=baselines)


def compute_reference_return(policy, env, seed):
    observation, info = env.reset(seed=seed)
    total_reward, is_truncated = 0.0, False
    while not is_truncated:
        observation, reward, _, is_truncated, info = env.step(policy(observation, info))
        total_reward += reward
    return total_reward


@pytest.mark.parametrize(
    ("name", "form"), [("Dispatch", "per-item"), ("Replenishment", "autoregressive"), ("HVAC", "autoregressive")]
)
def test_each_policy_form_has_the_returns_of_a_reference_loop(name, form):
    policy = make_random_env_policy(env := gymnasium.make(f"qforest/{name}-v0"), form)
    expected = [compute_reference_return(policy, env, seed) for seed in range(2)]
    assert qforest.evaluate(policy, env, 2, baselines=False).returns == pytest.approx(expected)


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_a_factored_policy_obeys_the_component_masks_of_each_convention(convention):
    policy = make_random_env_policy(env := MixedActionEnv("info"))
    expected = [compute_reference_return(policy, env, seed) for seed in range(10)]
    assert qforest.evaluate(policy, MixedActionEnv(convention), 10).returns == pytest.approx(expected)


def test_a_mask_in_a_continuous_space_is_left_to_the_policy_function():
    env = gymnasium.make("qforest/HVAC-v0").unwrapped
    env.action_masks = lambda: [18.0, 22.0]
    assert expose_action_mask(env) is env


def test_a_policy_from_a_log_is_rejected_in_a_continuous_space():
    policy = make_random_env_policy(SingleStateEnv())
    policy = dataclasses.replace(policy, actions=DiscreteActionSpace((2,), (0,), choices=(18, 22)))
    with pytest.raises(qforest.QForestError, match="fitted to a log requires a Discrete"):
        qforest.evaluate(policy, "qforest/HVAC-v0")


def make_reordered_env(convention):
    """Return a `MixedActionEnv` whose action keys, and so whose concatenated mask, are in reverse order."""
    env = MixedActionEnv(convention)
    env.action_space = spaces.Dict(list(env.action_space.items())[::-1])
    if convention == "method":
        env.action_masks = lambda: np.concat([env.masks["valves"].ravel(), env.masks["mode"]])
    return env


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_the_order_of_dict_action_keys_changes_neither_evaluation_nor_resumed_training(convention, tmp_path):
    agent = qforest.ForestQ(MixedActionEnv(convention), seed=0).learn(30)
    agent.save(tmp_path / "agent.qf")
    resumed = qforest.resume(tmp_path / "agent.qf", make_reordered_env(convention))
    assert resumed.learn(60).history.returns.tolist() == agent.learn(60).history.returns.tolist()
    expected = qforest.evaluate(agent.policy(), MixedActionEnv(convention), 10, baselines=False).returns
    assert qforest.evaluate(agent.policy(), make_reordered_env(convention), 10).returns.tolist() == expected.tolist()
