"""Reading a Gymnasium environment's model, and choosing between the compiled loop and the Gymnasium loop."""

import collections

import gymnasium
import numpy as np
import pytest
import scipy.stats
from gymnasium import spaces
from gymnasium.envs.toy_text import FrozenLakeEnv
from gymnasium.wrappers import TimeLimit, TransformReward

import qforest
from qforest import FiniteMDP, QForestError
from qforest.tabular import problems


class CustomTableEnv(gymnasium.Env):
    """A custom table with states from 5, a duplicate outcome, one of probability 0, and a state with no actions."""

    observation_space, action_space = spaces.Discrete(3, start=5), spaces.Discrete(2)

    def __init__(self):
        outcomes = [(0.25, 6, -1, False), (0.25, 6, -1, False), (0.5, 5, -1, False), (0, 7, 99, False)]
        self.P = {5: {0: outcomes, 1: [(1, 5, -9, True)]}, 6: {1: [(1, 7, 10, True)]}, 7: {}}

    def reset(self, *, seed=None, options=None):
        return 5, {}


class OverriddenStepMDP(FiniteMDP):
    def step(self, action):
        return super().step(0)


def make_patched_env():
    env = gymnasium.make("FrozenLake-v1")
    env.unwrapped.step = lambda action: FrozenLakeEnv.step(env.unwrapped, 0)
    return env


def test_custom_table_is_solved_and_policy_accepts_offset_observations():
    solution = qforest.solve(CustomTableEnv())
    assert solution.values.tolist() == [8, 10, 0]
    assert solution.policy().predict([5, 6]).tolist() == [0, 1]


def test_random_reset_requires_explicit_start():
    env = CustomTableEnv()
    env.reset = lambda seed: (5 + seed % 2, {})
    with pytest.raises(QForestError, match="random initial state"):
        FiniteMDP.from_env(env)
    assert qforest.solve(FiniteMDP.from_env(env, start={5: 0.5, 6: 0.5})).start_value == 9


@pytest.mark.parametrize(
    ("outcomes", "message"),
    [
        ([(0.9, 7, 0, True)], "For state 6 and action 1, the probabilities"),
        ([(1, 7)], r"P\[6\]"),
        ([], "no action in state 6"),
    ],
)
def test_invalid_table_is_rejected_with_state(outcomes, message):
    env = CustomTableEnv()
    env.P[6][1] = outcomes
    with pytest.raises(QForestError, match=message):
        FiniteMDP.from_env(env)


@pytest.mark.parametrize(
    ("make_env", "message"),
    [
        (lambda: "CartPole-v1", "no table of transitions"),
        (lambda: gymnasium.make("Taxi-v4", fickle_passenger=True), "fickle"),
        (lambda: TransformReward(gymnasium.make("FrozenLake-v1"), abs), "wrapper TransformReward"),
    ],
)
def test_env_without_exact_model_is_rejected(make_env, message):
    with pytest.raises(QForestError, match=message):
        qforest.solve(make_env())


@pytest.mark.parametrize("rules", [{"sab": True}, {"sab": False}, {"sab": False, "natural": True}])
def test_blackjack_natural_reward_matches_gymnasium(rules):
    env, rewards = gymnasium.make("Blackjack-v1", **rules).unwrapped, []
    env.reset(seed=0)
    for hole_card in [*range(1, 10), 10, 10, 10, 10] * 150:
        env.player, env.dealer = [1, 10], [1, hole_card]
        rewards.append(env.step(0)[1])
    solution = qforest.solve(env)
    expected = solution.q[solution.mdp.states.number((21, 1, 1, "natural")), 0]
    assert np.mean(rewards) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(
    ("make_env", "compiled"),
    [
        (problems.two_doors, True),
        (lambda: TimeLimit(problems.two_doors(), 5), True),
        (lambda: "qforest/Blackjack-v0", True),
        (lambda: "Blackjack-v1", True),
        (lambda: "Taxi-v4", True),
        (lambda: gymnasium.make("Taxi-v4", fickle_passenger=True), False),
        (lambda: gymnasium.make("FrozenLake-v1", render_mode="human"), False),
        (lambda: gymnasium.Wrapper(problems.two_doors()), False),
        (lambda: type("CustomLimit", (TimeLimit,), {})(problems.two_doors(), 5), False),
        (lambda: type("CustomLake", (FrozenLakeEnv,), {})(), False),
        (lambda: OverriddenStepMDP.from_grid("S.G"), False),
        (make_patched_env, False),
        (CustomTableEnv, False),
    ],
)
def test_compiled_loop_is_used_only_for_equivalent_model(make_env, compiled):
    assert qforest.QLearning(make_env()).compiled == compiled


def test_wrapper_rewards_are_learned():
    agent = qforest.QLearning(TransformReward(problems.two_doors(), lambda reward: 7), seed=0).learn(200)
    assert agent.q[0].tolist() == [7, 7]


def test_edited_table_is_reloaded():
    agent = qforest.QLearning("CliffWalking-v1", seed=0).learn(episodes=3)
    agent.env.unwrapped.P[36] = {action: [(1.0, 47, 5, True)] for action in range(4)}
    assert agent.learn(episodes=2).history.returns[-2:].tolist() == [5, 5]


@pytest.mark.parametrize(("env", "arguments"), [("Blackjack-v1", {}), ("FrozenLake-v1", {"max_episode_steps": 6})])
def test_compiled_loop_matches_gymnasium_episode_distribution(env, arguments):
    instance = gymnasium.make(env, **arguments)
    histories = [
        qforest.QLearning(loop_env, seed=0, epsilon=1).learn(episodes=episodes).history
        for loop_env, episodes in ((instance, 100_000), (gymnasium.Wrapper(instance), 2_500))
    ]
    counts = [collections.Counter(zip(history.returns, history.lengths, strict=True)) for history in histories]
    frequent_outcomes = [outcome for outcome, count in counts[0].items() if count > 300]
    assert len(frequent_outcomes) > 3
    assert (
        scipy.stats.chi2_contingency([[count[outcome] for outcome in frequent_outcomes] for count in counts]).pvalue
        > 0.01
    )
