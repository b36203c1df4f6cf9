"""Reference values that were computed independently of this project, to the digits given."""

import gymnasium
import numpy as np
import pytest

import qforest
from qforest import FiniteMDP
from qforest.tabular import problems
from qforest.tabular.learner import Method
from qforest.tabular.planning import SOLVERS
from qforest.tabular.policies import greedy_over_q
from qforest.tabular.policy_evaluation import evaluate_v, start_value
from qforest.tabular.runs import repeat

OPTIMAL_VALUES = [
    ("Blackjack-v1", {}, 1, -0.043113),
    ("Blackjack-v1", {"sab": False, "natural": False}, 1, -0.046556),
    ("qforest/Blackjack-v0", {}, 1, -0.043113),
    ("FrozenLake-v1", {}, 0.99, 0.542026),
    ("FrozenLake8x8-v1", {}, 0.99, 0.414640),
    ("Taxi-v4", {}, 1, 7.93),
    ("Taxi-v4", {"is_rainy": True}, 1, 3.954575),
    ("Taxi-v4", {}, 0.99, 6.327464),
    ("CliffWalking-v1", {}, 1, -13),
    ("CliffWalking-v1", {"is_slippery": True}, 1, -64.709176),
    ("qforest/CliffWalking-v0", {}, 1, -13),
    ("qforest/CliffWalkingBook-v0", {}, 1, -13),
    ("qforest/WindyGridworld-v0", {}, 1, -15),
    ("qforest/WindyGridworldKing-v0", {}, 1, -7),
    ("qforest/WindyGridworld-v0", {"moves": "king-or-stay"}, 1, -7),
    ("qforest/WindyGridworld-v0", {"gusts": True}, 1, -20.628258),
    ("qforest/WindyGridworldStochastic-v0", {}, 1, -10.964609),
    ("qforest/TwoDoors-v0", {}, 1, 3),
    ("qforest/MaximisationBias-v0", {}, 1, 0),
]


@pytest.mark.parametrize("method", SOLVERS)
@pytest.mark.parametrize(("env", "arguments", "gamma", "value"), OPTIMAL_VALUES)
def test_solver_finds_optimal_value_and_policy_attains_it(env, arguments, gamma, value, method):
    solution = qforest.solve(gymnasium.make(env, **arguments), gamma, method=method)
    assert round(solution.start_value, 6) == value
    assert round(start_value(solution.mdp, solution.policy(), gamma), 6) == value


@pytest.mark.parametrize("method", ["linear", "iterative"])
def test_random_walk_values_are_multiples_of_one_sixth(method):
    assert evaluate_v(problems.random_walk(), method=method)[:5] == pytest.approx(np.arange(1, 6) / 6, abs=1e-10)


def test_first_episode_with_left_exit_updates_only_state_a():
    runs = repeat(Method.TD_PREDICTION, problems.random_walk(), runs=20, episodes=1, alpha=0.1, initial_value=0.5)
    left_exit_values = runs.tables[runs.returns[:, 0] == 0, -1, :5, 0]
    assert np.unique(left_exit_values, axis=0).tolist() == [[0.45, 0.5, 0.5, 0.5, 0.5]]


@pytest.mark.parametrize(("sab", "random_value"), [(True, -0.394175), (False, -0.395896)])
def test_blackjack_random_policy_value_and_decision_count(sab, random_value):
    mdp = FiniteMDP.from_env(gymnasium.make("Blackjack-v1", sab=sab))
    assert round(start_value(mdp), 6) == random_value
    assert len({mdp.get_observation(state) for state in mdp.start_states}) == 280


@pytest.mark.parametrize("sab", [True, False])
def test_blackjack_return_standard_deviation(sab):
    """An episode has one nonzero reward at most, so its second moment is the value with each reward squared."""
    solution = qforest.solve(gymnasium.make("Blackjack-v1", sab=sab))
    mdp = solution.mdp
    outcomes = mdp.outcomes._replace(reward=mdp.outcomes.reward**2)
    squared_mdp = FiniteMDP(
        outcomes, mdp.states, mdp.actions, mdp.start, np.array(mdp.states.names, object)[mdp.terminal]
    )
    variance = start_value(squared_mdp, solution.actions) - solution.start_value**2
    assert round(variance**0.5, 2) == 0.95


def test_taxi_reward_threshold_exceeds_optimal_value():
    assert qforest.solve("Taxi-v4").start_value < gymnasium.spec("Taxi-v4").reward_threshold


@pytest.mark.parametrize(
    ("env", "epsilon_greedy_value", "optimal_value"),
    [
        ("CliffWalking-v1", -50.800048, -20.707677),
        ("qforest/CliffWalkingBook-v0", -50.800048, -20.707677),
        ("qforest/CliffWalking-v0", -37.854762, -19.995828),
    ],
)
def test_cliff_values_under_epsilon_greedy_policies(env, epsilon_greedy_value, optimal_value):
    cliff = FiniteMDP.from_env(env)
    assert round(start_value(cliff, greedy_over_q(cliff, qforest.solve(cliff).q, 0.1)), 6) == epsilon_greedy_value
    assert {round(qforest.solve(cliff, method=method, epsilon=0.1).start_value, 6) for method in SOLVERS} == {
        optimal_value
    }


def test_maximization_bias_optimal_left_probability_is_half_epsilon():
    mdp = problems.maximisation_bias()
    assert mdp.allowed.sum(axis=1).tolist() == [2, 10, 0]
    assert greedy_over_q(mdp, qforest.solve(mdp).q, 0.1)[0, 0] == pytest.approx(0.05)
