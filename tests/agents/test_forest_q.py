import itertools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import qforest
from tests.problems import ContextualBanditEnv, Corridor, OptimalStoppingEnv, SingleStateEnv


class CountdownEnv(gymnasium.Env):
    observation_space, action_space = spaces.Box(0, np.inf, (1,)), spaces.Discrete(1)

    def __init__(self, length):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.remaining_steps = self.length
        return [self.remaining_steps], {}

    def step(self, action):
        self.remaining_steps -= 1
        return [self.remaining_steps], 1.0, self.remaining_steps == 0, False, {}


def test_default_settings_solve_cartpole(cartpole_policy):
    assert qforest.evaluate(cartpole_policy, "CartPole-v1", 20, baselines=False).mean >= 475


@pytest.mark.parametrize("gap_penalty", [0, 0.5, 0.8])
def test_q_values_are_the_expected_returns_for_any_gap_penalty(gap_penalty, tmp_path):
    env = SingleStateEnv((3.0, -1.0, 2.5), terminated=True)
    qforest.ForestQ(env, seed=0, gap_penalty=gap_penalty, epsilon=0.3).learn(8_000).save(tmp_path / "agent.qf")
    assert qforest.load(tmp_path / "agent.qf").q_values([0]) == pytest.approx([3, -1, 2.5], abs=0.02)


def test_q_values_are_the_expected_returns_under_a_random_mask():
    """The best allowed action's reward is 4 with probability 1/2, 2 with 1/4, else 1, so V = 2.75 / (1 − γ)."""
    rng, rewards = np.random.default_rng(0), np.array([4, 2, 1, -1])
    agent = qforest.ForestQ(
        observation_space=spaces.Box(0, 1), action_space=spaces.Discrete(4), seed=0, gamma=0.5, epsilon=0.2
    )
    masks = [{"action_mask": np.append(rng.integers(2, size=2), [1, 1])} for _ in range(20_001)]
    for info, next_info in itertools.pairwise(masks):
        agent.observe([0], rewards[agent.act([0], info)], False, False, next_info)
    assert agent.policy().q_values([0]) == pytest.approx(rewards + 0.5 * 2.75 / 0.5, abs=0.1)


def test_a_linear_reward_is_recovered():
    class LinearRewardEnv(ContextualBanditEnv):
        def step(self, action):
            return self.observation, float(self.observation @ [2, -3, 0.5] + 7), True, False, {}

    env = LinearRewardEnv(spaces.Box(-1, 1, (3,)), spaces.Discrete(1), None)
    policy = qforest.ForestQ(env, seed=0).learn(5_000).policy()
    rows = np.random.default_rng(0).uniform(-1, 1, (200, 3))
    assert policy.values(rows)[:, 0] == pytest.approx(rows @ [2, -3, 0.5] + 7, abs=0.05)


def test_memory_is_bounded_and_learning_continues_after_the_replay_buffer_wraps(tmp_path):
    class ActionSwapEnv(Corridor):
        def step(self, action):
            return super().step(action if self.total_steps < 6_000 else 1 - action)

    agent = qforest.ForestQ(ActionSwapEnv(), seed=0, replay_capacity=1_000, max_leaves=8).learn(6_000)
    assert agent.policy()([0.5, 0.5]) == 1
    agent.save(tmp_path / "early.qf")
    agent.learn(10_000).save(tmp_path / "late.qf")
    assert agent.policy()([0.5, 0.5]) == 0
    history_bytes = 24 * agent.episodes
    assert (tmp_path / "late.qf").stat().st_size <= (tmp_path / "early.qf").stat().st_size + history_bytes


def test_training_update_terminates_with_a_nearly_empty_replay_buffer():
    agent = qforest.ForestQ(SingleStateEnv((0.0, 1.0), terminated=True), seed=0, warm_up=1, train_every=1).learn(300)
    assert agent.policy()([0]) == 1


def test_q_values_stay_within_the_return_bounds_with_heavy_tailed_features():
    rng, space = np.random.default_rng(0), spaces.Box(-np.inf, np.inf, (6,), np.float64)
    env = gymnasium.wrappers.TransformObservation(
        gymnasium.make("CartPole-v1"), lambda x: np.append(x, np.exp(6 * rng.normal(size=2))), space
    )
    assert 50 < qforest.ForestQ(env, seed=1, gamma=0.99).learn(60_000).policy().q_values(np.zeros(6)).max() < 110


def test_epsilon_does_not_decay_while_the_reward_is_constant():
    agent = qforest.ForestQ(gymnasium.wrappers.TimeLimit(SingleStateEnv((-1.0,) * 3), 50), seed=0, epsilon_steps=100)
    state = agent.learn(5_000)._state
    assert (state.buffer.rows.transitions["action"] != state.q_function.greedy_actions)[4_000:5_000].mean() > 0.2


@pytest.mark.parametrize(
    ("env", "gamma", "expected"),
    [
        (gymnasium.wrappers.TimeLimit(SingleStateEnv((1.0,)), 40), None, 100),
        (gymnasium.wrappers.TimeLimit(SingleStateEnv((1.0, -0.5)), 60), None, 60),
        (CountdownEnv(40), None, 400 * (1 - (1 - 1 / 400) ** 40)),
        (CountdownEnv(40), 0.9, 10 * (1 - 0.9**40)),
    ],
)
def test_default_gamma_follows_the_terminations_and_the_signs_of_the_rewards(env, gamma, expected):
    policy = qforest.ForestQ(env, seed=0, gamma=gamma).learn(25_000).policy()
    assert policy.q_values(env.reset(seed=0)[0])[0] == pytest.approx(expected, rel=0.03)


def test_adaptive_horizon_covers_a_long_episode_with_a_higher_return():
    env = OptimalStoppingEnv(max_age=30, growth=0.008, is_discrete=False)
    policy = qforest.ForestQ(env, seed=0).learn(30_000).policy()
    assert qforest.evaluate(policy, env, 1, baselines=False).mean > 1.008**27


def test_horizon_with_dense_rewards_and_no_termination_starts_at_25_and_grows():
    agent = qforest.ForestQ(gymnasium.wrappers.TimeLimit(SingleStateEnv((1.0, 0.5)), 40), seed=0, trees=4)
    for step_count in (5_000, 30_000):
        value = agent.learn(step_count - agent.steps).policy().q_values([0])[0]
        assert value == pytest.approx(25 * (1 + step_count / 50_000) ** 0.5, rel=0.03)


def test_a_penalty_shows_that_an_episode_with_no_reward_was_not_a_failure():
    agent = qforest.ForestQ(observation_space=spaces.Box(0, 1), action_space=spaces.Discrete(2), seed=0)
    for reward, expected_step in ((0, 1), (-1, 0), (0, 0)):
        agent.act([0])
        agent.observe([0], reward, False, True)
        assert agent._state.reward_statistics["unrewarded_step"] == expected_step


class CombinationLockEnv(gymnasium.Env):
    """One of 6 actions advances each of 12 one-hot positions, and the others do nothing. Only the last is rewarded."""

    observation_space, action_space = spaces.Box(0, 1, (13,)), spaces.Discrete(6)
    keys = np.random.default_rng(0).integers(1, 6, 12)

    def reset(self, *, seed=None, options=None):
        self.position = 0
        return np.eye(13)[0], {}

    def step(self, action):
        self.position += action == self.keys[self.position]
        return np.eye(13)[self.position], float(self.position == 12), self.position == 12, False, {}


@pytest.mark.parametrize(("breaks_cycles", "expected_return"), [(True, 1), (False, 0)])
def test_breaking_cycles_finds_a_sparse_reward(breaks_cycles, expected_return):
    env = gymnasium.wrappers.TimeLimit(CombinationLockEnv(), 60)
    policy = qforest.ForestQ(env, seed=0, breaks_cycles=breaks_cycles).learn(6_000).policy()
    assert qforest.evaluate(policy, env, 1, baselines=False).mean == expected_return


def test_breaking_cycles_tries_the_allowed_actions_equally_often():
    spaces_by_name = {"observation_space": spaces.Box(0, 1), "action_space": spaces.Discrete(4)}
    agent = qforest.ForestQ(**spaces_by_name, seed=0, warm_up=1, epsilon_start=0, epsilon=0)
    info, actions = {"action_mask": [0, 1, 1, 1]}, []
    for _ in range(30):
        actions.append(agent.act([0], info))
        agent.observe([0], 0, False, False, info)
    assert np.bincount(actions).tolist() == [0, 10, 10, 10]
