"""ForestQ on continuous and factored actions, against problems whose optimum is known."""

import copy
import itertools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import qforest
from qforest import QForestError
from qforest.envs.replenishment import Replenishment, reference_policy

CONTEXTS = np.linspace(0.05, 0.95, 19)[:, None]
MIXED_ACTIONS = spaces.Dict(
    speed=spaces.Box(10, 50, (1,)), gear=spaces.Discrete(3, start=1), fans=spaces.MultiBinary(2)
)


class RewardFunctionEnv(gymnasium.Env):
    """One-step episodes with a uniform context x in [0, 1]. `get_mask(x)` is the action mask."""

    observation_space = spaces.Box(0, 1, (1,), np.float64)

    def __init__(self, action_space, compute_reward, get_mask=None):
        self.action_space, self.compute_reward, self.get_mask = action_space, compute_reward, get_mask

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.context = self.np_random.random(1)
        return self.context, {"action_mask": self.get_mask(self.context[0])} if self.get_mask else {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.context, float(self.compute_reward(self.context[0], action)), True, False, {}


def compute_mixed_reward(x, action):
    assert action["gear"] != 3 or x > 0.5
    return action["gear"] - abs(action["speed"][0] - 15 * action["gear"]) / 10 + action["fans"] @ [1, -1]


def get_mixed_mask(x):
    return {"gear": np.array([1, 1, x > 0.5], np.int8)}


def make_mixed_env():
    return RewardFunctionEnv(MIXED_ACTIONS, compute_mixed_reward, get_mixed_mask)


def train_policy(env, steps=4_000, seed=0, **settings):
    return qforest.ForestQ(env, seed=seed, **settings).learn(steps).policy()


@pytest.mark.parametrize(("low", "high"), [(15, 24), (-3e6, 1e6), (1e-6, 2e-6)])
def test_set_point_tracks_the_optimum_in_any_units(low, high):
    def compute_reward(x, action):
        return -abs((action[0] - low) / (high - low) - x)

    policy = train_policy(RewardFunctionEnv(spaces.Box(low, high, (1,), np.float64), compute_reward))
    assert np.mean(abs((policy.predict(CONTEXTS) - low) / (high - low) - CONTEXTS)) < 0.05


def test_bounds_are_selected_exactly_in_the_shape_of_the_box():
    space = spaces.Box(np.float32([[0.1, -7], [3, 0]]), np.float32([[0.7, 2.2], [3, 9]]))
    signs = np.array([[10, -1], [0, 1]])
    policy = train_policy(RewardFunctionEnv(space, lambda x, action: np.sum(signs * action)))
    assert np.array_equal(policy([0.5]), np.where(signs > 0, space.high, space.low))


def test_components_coordinate_on_a_shared_cost():
    """Each of 11 switches gains x, and any of them costs 5.5 once. An additive model would never switch all off."""
    env = RewardFunctionEnv(spaces.MultiBinary(11), lambda x, action: x * action.sum() - 5.5 * action.any())
    actions = train_policy(env, 8_000).predict([[0.05], [0.15], [0.85], [0.95]])
    assert actions.sum(axis=1).tolist() == [0, 0, 11, 11]


def test_continuous_component_depends_on_the_masked_discrete_ones():
    policies = [train_policy(make_mixed_env(), 6_000, seed) for seed in range(3)]
    for x, expected_gear in (0.2, 2), (0.8, 3):
        actions = [policy([x], {"action_mask": get_mixed_mask(x)}) for policy in policies]
        assert all((action["gear"], action["fans"].tolist()) == (expected_gear, [1, 0]) for action in actions)
        assert np.median([action["speed"] for action in actions]) == pytest.approx(15 * expected_gear, abs=3)


def test_joint_mask_is_obeyed_and_joint_values_are_the_rewards():
    codes, gains = np.array(list(itertools.product(range(4), repeat=3))), np.array([1.0, 3.0, 2.0])

    def compute_reward(x, action):
        assert action.sum() <= 4
        return action @ gains

    is_allowed = codes.sum(axis=1) <= 4
    env = RewardFunctionEnv(spaces.MultiDiscrete([4] * 3), compute_reward, lambda x: is_allowed)
    policy = train_policy(env, epsilon=0.5)
    assert policy([0.5], {"action_mask": is_allowed}).tolist() == [0, 3, 1]
    assert policy.values([[0.5]], [is_allowed])[0, is_allowed] == pytest.approx(codes[is_allowed] @ gains, abs=0.5)


def test_replenishment_approaches_its_reference_policy_in_a_small_file(tmp_path):
    agent = qforest.ForestQ(Replenishment(), seed=0).learn(6_000)
    reference = qforest.evaluate(reference_policy, Replenishment(), 5, seed=0)
    random_return = reference.baselines[0].mean
    result = qforest.evaluate(agent.policy(), Replenishment(), 5, seed=0, baselines=False)
    assert (result.mean - random_return) / (reference.mean - random_return) > 0.85
    agent.save(tmp_path / "agent.qf")
    assert (tmp_path / "agent.qf").stat().st_size < 5e6


@pytest.mark.parametrize(("make_env", "steps"), [(make_mixed_env, 700), (Replenishment, 700)])
def test_resumed_run_equals_an_unbroken_one(make_env, steps, tmp_path):
    agent = qforest.ForestQ(make_env(), seed=0, replay_capacity=512).learn(steps)
    agent.save(tmp_path / "agent.qf")
    agents = agent, qforest.resume(tmp_path / "agent.qf", make_env()), copy.deepcopy(agent)
    expected, *others = (agent.learn(500).get_state_arrays() for agent in agents)
    for arrays in others:
        np.testing.assert_equal(arrays, expected)


def test_observe_learns_from_an_action_that_replaced_the_selected_one():
    space, rng = spaces.Box(0, 10, (1,)), np.random.default_rng(0)
    agent = qforest.ForestQ(observation_space=RewardFunctionEnv.observation_space, action_space=space, seed=0)
    for dose in rng.uniform(0, 10, 2_000):
        agent.act([0.5])
        agent.observe([0.5], -abs(dose - 7), True, False, action=[dose])
    assert agent.policy()([0.5])[0] == pytest.approx(7, abs=0.5)


def test_vector_environment_learns_a_dict_action():
    policy = train_policy(gymnasium.vector.SyncVectorEnv([make_mixed_env] * 3), 3_000)
    assert policy([0.8])["fans"].tolist() == [1, 0]


def test_empty_component_mask_is_named_and_changes_nothing():
    agent = qforest.ForestQ(make_mixed_env(), seed=0).learn(200)
    before = copy.deepcopy(agent.get_state_arrays())
    with pytest.raises(QForestError, match="allows no level of gear"):
        agent.act([0.5], {"action_mask": {"gear": [0, 0, 0]}})
    np.testing.assert_equal(agent.get_state_arrays(), before)


def test_agent_that_was_saved_with_one_model_per_joint_action_resumes_with_them(monkeypatch, tmp_path):
    env = RewardFunctionEnv(spaces.MultiDiscrete([6, 6]), lambda x, action: action.sum())
    with monkeypatch.context() as patch:
        patch.setattr("qforest.agents.forest_q.stages._MAX_JOINT_ACTIONS", 1_024)  # as in format 1
        agent = qforest.ForestQ(env, seed=0).learn(300)
    agent.save(tmp_path / "agent.qf")
    resumed = qforest.resume(tmp_path / "agent.qf", copy.deepcopy(env)).learn(300)
    assert resumed.policy().stage_starts is None
    np.testing.assert_equal(resumed.get_state_arrays(), agent.learn(300).get_state_arrays())
