"""The dynamic programming solvers, against linear programming, exhaustive search and closed forms."""

import itertools

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import qforest
from qforest import FiniteMDP, QForestError
from qforest.tabular import planning
from qforest.tabular.planning import SOLVERS, greedy_over_v
from qforest.tabular.policies import greedy_over_q, tabulate_policy
from qforest.tabular.policy_evaluation import evaluate_q, evaluate_v
from tests.tabular.strategies import SEEDS, draw_problem_and_gamma, make_random_problem

parametrize_solvers = pytest.mark.parametrize("method", SOLVERS)


@pytest.fixture(autouse=True)
def reduced_max_sweeps(monkeypatch):
    monkeypatch.setattr(planning, "MAX_SWEEPS", 5_000)


def solve_linear_program(problem, gamma):
    """Return the smallest V with V ≥ R + γPV for every allowed action."""
    states, _ = problem.allowed.nonzero()
    matrix = gamma * problem.probabilities[problem.allowed] - np.eye(len(problem.rewards))[states]
    return scipy.optimize.linprog(
        np.ones(matrix.shape[1]), matrix, -problem.rewards[problem.allowed], bounds=(None, None)
    ).x


@given(draw_problem_and_gamma())
def test_every_solver_matches_linear_program(problem_and_gamma):
    problem, gamma = problem_and_gamma
    expected = solve_linear_program(problem, gamma)
    for method in SOLVERS:
        solution = qforest.solve(problem.mdp, gamma, method=method)
        assert solution.values == pytest.approx([*expected, 0], abs=1e-6)
        assert problem.evaluate_policy(tabulate_policy(problem.mdp, solution.actions), gamma) == pytest.approx(
            expected, abs=1e-6
        )


@given(draw_problem_and_gamma(), st.sampled_from([1e-2, 1e-5]))
def test_error_is_within_loose_tolerance(problem_and_gamma, tolerance):
    problem, gamma = problem_and_gamma
    expected = solve_linear_program(problem, gamma)
    for method in SOLVERS:
        values = qforest.solve(problem.mdp, gamma, method=method, tolerance=tolerance).values[:-1]
        assert np.abs(values - expected).max() <= 1.02 * tolerance * np.abs(expected).max()


class TestImprovementTheorems:
    @given(draw_problem_and_gamma())
    def test_greedy_policy_is_no_worse_in_any_state(self, problem_and_gamma):
        problem, gamma = problem_and_gamma
        mdp, policy = problem.mdp, problem.sample_policy()
        improved = greedy_over_q(mdp, evaluate_q(mdp, policy, gamma))
        assert greedy_over_v(mdp, evaluate_v(mdp, policy, gamma), gamma) == pytest.approx(improved)
        gain = problem.evaluate_policy(improved, gamma) - problem.evaluate_policy(policy, gamma)
        assert gain.min() >= -1e-9
        assert gain.max() > 1e-9 or problem.allowed.sum(axis=1).max() == 1

    @given(draw_problem_and_gamma(), st.floats(0.01, 1))
    def test_epsilon_greedy_policy_is_no_worse_than_epsilon_soft_policy(self, problem_and_gamma, epsilon):
        problem, gamma = problem_and_gamma
        mdp = problem.mdp
        policy = (1 - epsilon) * problem.sample_policy() + epsilon * tabulate_policy(mdp)
        improved = greedy_over_q(mdp, evaluate_q(mdp, policy, gamma), epsilon)
        optimal_values = qforest.solve(mdp, gamma, epsilon=epsilon).values[:-1]
        assert (improved >= epsilon * tabulate_policy(mdp) - 1e-15).all()
        assert (problem.evaluate_policy(improved, gamma) >= problem.evaluate_policy(policy, gamma) - 1e-9).all()
        assert (optimal_values >= problem.evaluate_policy(improved, gamma) - 1e-6).all()


def search_all_policies(problem):
    """Return the maximum total reward over proper policies, and the maximum average reward per step (the gain)."""
    states = np.arange(len(problem.rewards))
    max_totals, gain = np.full(len(states), -np.inf), 0.0
    for actions in itertools.product(*map(np.flatnonzero, problem.allowed)):
        chain, rewards = problem.probabilities[states, actions], problem.rewards[states, actions]
        lazy_chain, totals = (chain + np.eye(len(states))) / 2, rewards / 2  # aperiodic, same totals
        for _ in range(22):
            totals, lazy_chain = totals + lazy_chain @ totals, lazy_chain @ lazy_chain
        max_totals = np.maximum(max_totals, np.where(lazy_chain @ np.abs(rewards) < 1e-9, totals, -np.inf))
        gain = max(gain, (lazy_chain @ rewards).max())
    return max_totals, gain


class TestUndiscounted:
    @settings(max_examples=150)
    @given(SEEDS, st.integers(1, 4), st.integers(1, 3))
    def test_solver_matches_exhaustive_search_or_reports_divergence(self, seed, state_count, action_count):
        problem = make_random_problem(seed, state_count, action_count, min_termination=0, integer_rewards=True)
        max_totals, gain = search_all_policies(problem)
        for method in ("modified-policy-iteration", "policy-iteration"):
            if gain > 1e-9 or np.isinf(max_totals).any():
                with pytest.raises(QForestError, match="no finite value"):
                    qforest.solve(problem.mdp, method=method)
            else:
                assert qforest.solve(problem.mdp, method=method).values[:-1] == pytest.approx(max_totals, abs=1e-6)

    @parametrize_solvers
    def test_suboptimal_fixed_point_of_value_iteration_is_corrected(self, method):
        """Plain value iteration converges to 1 here, by postponing the reward to the last step of every horizon."""
        rows = [("home", "take", 1, "debt", 1), ("home", "wait", 1, "home", 0), ("debt", "pay", 1, "end", -2)]
        solution = qforest.solve(FiniteMDP.from_transitions(rows, terminal=["end"]), method=method)
        assert (solution.start_value, solution.actions[0]) == (0, 1)

    @parametrize_solvers
    def test_policy_exits_zero_reward_loop_that_ties_with_goal(self, method):
        maze = FiniteMDP.from_grid("S...\n.##.\n...G", step_reward=0, rewards={"G": 1})
        assert qforest.evaluate(qforest.solve(maze, method=method).policy(), maze, 1, max_steps=5).mean == 1

    @parametrize_solvers
    def test_absorbing_state_need_not_be_declared_terminal(self, method):
        probabilities = [[[0.75, 0.25]], [[0, 1]]]
        assert qforest.solve(FiniteMDP.from_arrays(probabilities, [[-1], [0]]), method=method).values == pytest.approx(
            [-4, 0]
        )

    @parametrize_solvers
    @pytest.mark.parametrize(
        "rows",
        [
            [("trap", "stay", 1, "trap", -1)],
            [("trap", "stay", 1, "trap", 1e-9), ("trap", "leave", 1, "end", 0)],
            [("trap", "go", 1, "back", 1), ("back", "go", 1, "trap", -1)],
        ],
    )
    def test_divergent_return_raises_error_that_names_state(self, rows, method):
        mdp = FiniteMDP.from_transitions([*rows, ("other", "leave", 1, "end", 0)], terminal=["end"])
        with pytest.raises(QForestError, match=r"state 'trap'.*gamma"):
            qforest.solve(mdp, method=method)
        assert np.isfinite(qforest.solve(mdp, 0.9, method=method).values).all()


def test_exceeding_max_sweeps_raises_error():
    rows = [("a", "go", 1, "a", 1), ("b", "go", 1, "b", 0)]
    with pytest.raises(QForestError, match=r"state 'a' has not converged.*policy-iteration"):
        qforest.solve(FiniteMDP.from_transitions(rows), 0.9999, method="value-iteration")
    assert qforest.solve(FiniteMDP.from_transitions(rows), 0.9999).start_value == pytest.approx(10_000)


@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_accuracy_is_invariant_to_reward_scale(scale):
    unscaled, scaled = (FiniteMDP.from_grid("S..\n..G", slip=0.3, step_reward=-unit) for unit in (1, scale))
    for gamma in (0.9, 1):
        assert qforest.solve(scaled, gamma).values / scale == pytest.approx(
            qforest.solve(unscaled, gamma).values, rel=1e-9
        )


@pytest.mark.parametrize("gamma", [0.97, 1])
@pytest.mark.parametrize("method", ["modified-policy-iteration", "policy-iteration"])
def test_large_mdp_with_poor_locality_satisfies_bellman_equation(gamma, method):
    rng, state_count = np.random.default_rng(0), 60_000
    pairs = np.repeat(np.arange(2 * state_count), 3)
    next_states = rng.integers(state_count, size=(2 * state_count, 3)) * [1, 1, 0]
    matrix = scipy.sparse.coo_array(
        (np.tile([0.4, 0.3, 0.3], 2 * state_count), (pairs, next_states.ravel())), (2 * state_count, state_count)
    )
    rewards = rng.normal(size=(state_count, 2))
    values = qforest.solve(FiniteMDP.from_arrays(matrix, rewards, terminal=[0], start=1), gamma, method=method).values
    backup_values = (rewards + gamma * (matrix @ values).reshape(state_count, 2)).max(axis=1)
    assert np.abs(values - backup_values)[1:].max() < 1e-8


@pytest.mark.parametrize("gamma", [0.9999, 1])
def test_large_slippery_grid_converges_before_fallback_to_exact_evaluation(gamma):
    grid = FiniteMDP.from_grid("\n".join(["S" + "." * 99, *["." * 100] * 98, "." * 99 + "G"]), slip=0.2)
    solution = qforest.solve(grid, gamma)
    assert solution.iterations < 100
    assert solution.values == pytest.approx(qforest.solve(grid, gamma, method="value-iteration").values)


def test_long_slippery_corridor_is_solved_without_discount():
    corridor = FiniteMDP.from_grid("S" + "." * 2_999 + "G", slip=0.2)
    assert qforest.solve(corridor).start_value == pytest.approx(-3_000 / 0.8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"gamma": 1.1}, r"gamma must be a number in \[0, 1\], got 1.1"),
        ({"gamma": np.nan}, "gamma must be"),
        ({"epsilon": -1}, "epsilon must be"),
        ({"method": "value"}, "no method named 'value'"),
    ],
)
def test_invalid_arguments_are_rejected_by_name(arguments, message):
    with pytest.raises(QForestError, match=message):
        qforest.solve("FrozenLake-v1", **arguments)
