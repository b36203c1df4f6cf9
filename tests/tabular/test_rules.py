"""The update rules against plain implementations of Sutton and Barto's pseudocode, ε schedules, and `repeat`."""

import gymnasium
import numpy as np
import pytest
import scipy.stats

import qforest
from qforest import FiniteMDP
from qforest.tabular import problems
from qforest.tabular.learner import Method
from qforest.tabular.runs import repeat
from tests.tabular.strategies import make_random_problem

GAMMA, ALPHA, INITIAL_VALUE = 0.9, 0.3, 0.5
SETTINGS = {"gamma": GAMMA, "initial_value": INITIAL_VALUE, "seed": 0}


class RecordingEnv(gymnasium.Wrapper):
    """Records each episode as (S, A, R, S') tuples."""

    def __init__(self):
        super().__init__(make_random_problem(seed=3, state_count=5, action_count=3, min_termination=0.1).mdp)
        self.episodes = []

    def reset(self, **arguments):
        self.state, info = super().reset(**arguments)
        self.episodes.append([])
        return self.state, info

    def step(self, action):
        outcome = super().step(action)
        self.episodes[-1].append((self.state, action, outcome[1], outcome[0]))
        self.state = outcome[0]
        return outcome


def make_table(*shape):
    table = np.full((6, *shape), INITIAL_VALUE)
    table[5] = 0
    return table


def test_q_learning_matches_reference():
    env, q = RecordingEnv(), make_table(3)
    agent = qforest.QLearning(env, alpha=ALPHA, epsilon=0.5, **SETTINGS).learn(episodes=40)
    for state, action, reward, next_state in (step for episode in env.episodes for step in episode):
        target = reward + GAMMA * max(q[next_state][env.unwrapped.allowed[next_state]], default=0)
        q[state, action] += ALPHA * (target - q[state, action])
    assert agent.q[:5] == pytest.approx(q[:5])


def test_sarsa_with_decaying_step_size_matches_reference():
    env, q, counts = RecordingEnv(), make_table(3), np.zeros((6, 3))
    agent = qforest.Sarsa(env, alpha_power=0.7, epsilon=0.5, **SETTINGS).learn(episodes=40)
    for episode in env.episodes:
        next_actions = [step[1] for step in episode[1:]] + [0]
        for (state, action, reward, next_state), next_action in zip(episode, next_actions, strict=True):
            counts[state, action] += 1
            td_error = reward + GAMMA * q[next_state, next_action] - q[state, action]
            q[state, action] += counts[state, action] ** -0.7 * td_error
    assert agent.q[:5] == pytest.approx(q[:5], abs=1e-6)


def test_double_q_learning_updates_random_table_and_acts_on_sum():
    env = RecordingEnv()
    agent = qforest.DoubleQLearning(env, alpha=ALPHA, epsilon=0, **SETTINGS)
    tables = agent._learner.table.values, agent._learner.second_table.values
    allowed, updated_first = env.unwrapped.allowed, []
    for seed, table in enumerate(tables):
        table[:] = np.random.default_rng(seed).normal(size=(6, 3))  # no ties
        table[5] = 0
    for _ in range(300):
        before = [table.copy() for table in tables]
        agent.learn(1)
        state, action, reward, next_state = env.episodes[-1][-1]
        updated_first.append(tables[0][state, action] != before[0][state, action])
        (q1, q2), (new_q1, new_q2) = (before, tables) if updated_first[-1] else (before[::-1], tables[::-1])
        assert action == np.where(allowed[state], q1[state] + q2[state], -np.inf).argmax()
        greedy_action = np.where(allowed[next_state], q1[next_state], -np.inf).argmax()
        q1[state, action] += ALPHA * (reward + GAMMA * q2[next_state, greedy_action] - q1[state, action])
        assert np.allclose([q1, q2], [new_q1, new_q2])
    assert scipy.stats.binomtest(sum(updated_first), len(updated_first)).pvalue > 0.01


def iterate_returns(episodes, get_key, first_visit):
    """Yield the table entry and the return of each visit, in reverse order within each episode."""
    for episode in episodes:
        keys = [get_key(step) for step in episode]
        for time in reversed(range(len(episode))):
            if not (first_visit and keys[time] in keys[:time]):
                yield keys[time], sum(GAMMA**delay * step[2] for delay, step in enumerate(episode[time:]))


@pytest.mark.parametrize("first_visit", [True, False])
def test_monte_carlo_control_averages_returns(first_visit):
    env = RecordingEnv()
    agent = qforest.MonteCarloControl(env, first_visit=first_visit, **SETTINGS).learn(episodes=40)
    visits = list(iterate_returns(env.episodes, lambda step: step[:2], first_visit))
    for pair in dict(visits):
        assert agent.q[pair] == pytest.approx(np.mean([value for key, value in visits if key == pair]))


@pytest.mark.parametrize("first_visit", [True, False])
def test_monte_carlo_prediction_with_constant_step_size_matches_reference(first_visit):
    env, v = RecordingEnv(), make_table()
    estimates = qforest.monte_carlo_prediction(env, episodes=40, alpha=ALPHA, first_visit=first_visit, **SETTINGS)
    for state, episode_return in iterate_returns(env.episodes, lambda step: step[0], first_visit):
        v[state] += ALPHA * (episode_return - v[state])
    assert estimates[:5] == pytest.approx(v[:5])


def test_td_zero_matches_reference():
    env, v = RecordingEnv(), make_table()
    estimates = qforest.td_prediction(env, episodes=40, alpha=ALPHA, **SETTINGS)
    for state, _, reward, next_state in (step for episode in env.episodes for step in episode):
        v[state] += ALPHA * (reward + GAMMA * v[next_state] - v[state])
    assert estimates[:5] == pytest.approx(v[:5])


def run_bandit(rewards, **settings):
    """Return the reward of each episode, which identifies the arm."""
    rows = [("hall", reward, 1, "out", reward) for reward in rewards]
    bandit = FiniteMDP.from_transitions(rows, terminal=["out"])
    return repeat(Method.Q_LEARNING, bandit, **settings).returns


def test_ties_are_broken_uniformly():
    returns = run_bandit(range(5), runs=1, episodes=5_000, alpha=0, epsilon=0)
    assert scipy.stats.chisquare(np.bincount(returns[0].astype(int), minlength=5)).pvalue > 0.01


@pytest.mark.parametrize(
    ("decay", "factors"),
    [
        ("harmonic", [1 / 2, 1 / 3, 1 / 4, 1 / 5]),
        ("exponential", [1 / 2, 1 / 4, 1 / 8, 0]),
        ("linear", [1 / 2, 0, 0, 0]),
    ],
)
def test_epsilon_follows_schedule_down_to_minimum(decay, factors):
    schedule = {"epsilon": 0.1, "epsilon_start": 0.8, "epsilon_decay": decay, "epsilon_episodes": 30}
    returns = run_bandit([0, 1], runs=4_000, episodes=121, alpha=1, **schedule)
    expected = np.maximum(0.8 * np.array(factors), 0.1)
    assert 2 * (1 - returns[:, 30::30].mean(axis=0)) == pytest.approx(expected, abs=0.04)


def test_compiled_loop_samples_outcomes_and_noise_from_model():
    probabilities = np.random.default_rng(0).dirichlet(np.full(30, 0.7)) * 0.97 + 0.001
    rows = [("hall", "open", probability, "out", 100 * reward, 2) for reward, probability in enumerate(probabilities)]
    mdp = FiniteMDP.from_transitions(rows, terminal=["out"])
    returns = repeat(Method.SARSA, mdp, runs=1, episodes=50_000).returns[0]
    rewards = np.round(returns / 100).astype(int)
    assert scipy.stats.chisquare(np.bincount(rewards), 50_000 * probabilities).pvalue > 0.01
    assert scipy.stats.kstest(returns - 100 * rewards, scipy.stats.norm(0, 2).cdf).pvalue > 0.01


def test_repeated_runs_are_reinitialized_and_independent_of_run_count():
    two_runs, thirty_runs = (
        repeat(Method.DOUBLE_Q_LEARNING, problems.windy_gridworld(), runs=runs, episodes=7, snapshot_every=3)
        for runs in (2, 30)
    )
    assert np.array_equal(two_runs.tables, thirty_runs.tables[:2])
    assert two_runs.tables.shape == (2, 4, 70, 4)
    assert thirty_runs.lengths[15:, 0].mean() > 300


@pytest.mark.parametrize("method", [Method.MODEL_BASED, Method.SARSA, Method.MONTE_CARLO_CONTROL])
def test_run_is_independent_of_earlier_run_lengths(method):
    mdp = FiniteMDP.from_grid("S...\n....\n...G", slip=0.1)
    short_run, long_run = (repeat(method, mdp, runs=12, episodes=episodes).lengths for episodes in (2, 9))
    assert short_run.tolist() == long_run[:, :2].tolist()
