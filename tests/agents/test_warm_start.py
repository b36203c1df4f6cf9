import gymnasium
import numpy as np
import pytest

import qforest
from qforest.envs import dispatch, hvac, replenishment

PROBLEMS = {
    "per-item": (dispatch.Dispatch, dispatch.reference_policy),
    "continuous": (hvac.HVAC, hvac.reference_policy),
    "autoregressive": (replenishment.Replenishment, replenishment.reference_policy),
}


def push_with_velocity(observation, info):
    return 2 * int(observation[1] >= 0)


def push_toward_pole(observation, info):
    return int(observation[2] > 0)


def compute_mean_return(policy, env, episodes=10):
    return qforest.evaluate(policy, env, episodes, baselines=False).mean


@pytest.mark.parametrize("form", PROBLEMS)
def test_the_policy_matches_the_rule_and_resumes_without_it(form, tmp_path):
    env_type, rule = PROBLEMS[form]
    agent = qforest.ForestQ(env_type(), seed=0).warm_start(rule)
    assert agent.steps == 5_000
    result = qforest.evaluate(agent.policy(), env_type(), 10, baselines={"rule": rule})
    rule_return = result.mean - result.differences["rule"].mean
    assert result.differences["rule"].mean > -0.02 * (rule_return - result.baselines[0].mean)
    agent.learn(episodes=1).save(tmp_path / "agent.qf")
    resumed = qforest.resume(tmp_path / "agent.qf", env_type())
    assert np.array_equal(*(run.learn(300).policy().forest.intercepts for run in (agent, resumed)))


def test_the_agent_improves_on_a_poor_rule():
    agent = qforest.ForestQ("CartPole-v1", seed=0).warm_start(push_toward_pole).learn(10_000)
    assert compute_mean_return(push_toward_pole, "CartPole-v1") < 60
    assert compute_mean_return(agent.policy(), "CartPole-v1") > 400


def test_a_rule_reaches_a_sparse_reward_and_its_policy_can_be_the_next_rule():
    policy = qforest.ForestQ("MountainCar-v0", seed=0).warm_start(push_with_velocity, 1_300).policy()
    assert compute_mean_return(policy, "MountainCar-v0") > -135
    envs = gymnasium.make_vec("MountainCar-v0", 2, vectorization_mode="sync")
    student = qforest.ForestQ(envs, seed=0).warm_start(policy, 2_600)
    assert compute_mean_return(student.policy(), "MountainCar-v0") > -135


def test_the_rule_is_called_once_for_each_of_the_first_5000_steps_wherever_they_are_taken():
    calls = []

    def rule(observation, info):
        calls.append(observation)
        return push_with_velocity(observation, info)

    eager = qforest.ForestQ("MountainCar-v0", seed=0, trees=4).warm_start(rule).learn(200)
    deferred = qforest.ForestQ("MountainCar-v0", seed=0, trees=4).warm_start(rule, steps=0).learn(5_200)
    assert len(calls) == 10_000
    assert np.array_equal(eager.policy().forest.slopes, deferred.policy().forest.slopes)


def test_a_saved_policy_says_that_its_values_include_the_prior(tmp_path):
    agent = qforest.ForestQ("MountainCar-v0", seed=0)
    assert not agent.policy().origin.value_notes
    agent.warm_start(push_with_velocity, 300).save(tmp_path / "agent.qf")
    assert "imitation prior" in qforest.load(tmp_path / "agent.qf").origin.value_notes[0]


def test_the_exported_policy_needs_no_rule(tmp_path):
    policy = qforest.ForestQ("MountainCar-v0", seed=0).warm_start(push_with_velocity, 700).policy()
    qforest.export(policy, tmp_path / "exported.py")
    exec((tmp_path / "exported.py").read_text(), namespace := {"__name__": "exported"})
    states = np.random.default_rng(0).uniform([-1.2, -0.07], [0.5, 0.07], (200, 2))
    assert [namespace["act"](state) for state in states.tolist()] == policy.predict(states).tolist()


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda observation, info: 1 / 0, "The rule <lambda> raised ZeroDivisionError"),
        (lambda observation, info: 8, "The rule <lambda> .* outside the action space"),
        (lambda observation, info: 0, "The rule <lambda> .* the action mask forbids"),
        (lambda observation: 0, "rule is not a function of"),
    ],
)
def test_an_invalid_rule_is_named_as_the_cause(rule, message):
    with pytest.raises(qforest.QForestError, match=message):
        qforest.ForestQ(dispatch.Dispatch(), seed=0).warm_start(rule)


def test_other_agents_refuse_a_rule_and_name_forest_q():
    with pytest.raises(qforest.QForestError, match="ForestQ"):
        qforest.RLORF("CartPole-v1").warm_start(push_toward_pole)
