"""Policy evaluation, against dense linear solves and closed forms."""

import numpy as np
import pytest
from hypothesis import given

from qforest import FiniteMDP, QForestError
from qforest.tabular import problems
from qforest.tabular.bellman import BellmanOperator
from qforest.tabular.policies import tabulate_policy
from qforest.tabular.policy_evaluation import evaluate_q, evaluate_v, iterate, start_value
from tests.tabular.strategies import draw_problem_and_gamma

parametrize_methods = pytest.mark.parametrize("method", ["linear", "iterative"])


def make_random_walk(length):
    rows = [(state, "step", 0.5, state + step, -1) for state in range(1, length) for step in (-1, 1)]
    return FiniteMDP.from_transitions(rows, terminal=[0, length])


@parametrize_methods
@given(problem_and_gamma=draw_problem_and_gamma())
def test_v_and_q_match_dense_solve(problem_and_gamma, method):
    problem, gamma = problem_and_gamma
    policy = problem.sample_policy()
    values = problem.evaluate_policy(policy, gamma)
    q = np.where(problem.allowed, problem.rewards + gamma * problem.probabilities @ values, -np.inf)
    assert evaluate_v(problem.mdp, policy, gamma, method=method) == pytest.approx([*values, 0], abs=1e-7)
    assert evaluate_q(problem.mdp, policy, gamma, method=method)[:-1] == pytest.approx(q, abs=1e-7)


@parametrize_methods
def test_nonterminating_policy_has_value_only_with_zero_rewards(method):
    with pytest.raises(QForestError, match=r"state \(0, 0\) has no finite value.*never terminates"):
        evaluate_v(FiniteMDP.from_grid("S.G"), [0, 1, 0], method=method)
    zero_reward_mdp = FiniteMDP.from_grid("S.G", step_reward=0, rewards={"G": 1})
    assert evaluate_v(zero_reward_mdp, [0, 1, 0], method=method).tolist() == [0, 1, 0]


def test_start_value_ignores_unreachable_loops():
    corridor, up, right = FiniteMDP.from_grid(".S.G"), 0, 1
    assert start_value(corridor, [up, right, right, up]) == -2
    with pytest.raises(QForestError, match=r"state \(0, 2\) has no finite value"):
        start_value(corridor, [up, right, up, up])


def test_small_change_per_sweep_is_not_treated_as_convergence():
    walk = make_random_walk(2_000)
    with pytest.raises(QForestError, match=r"has not converged.*linear"):
        iterate(
            BellmanOperator.from_mdp(walk, 1).restrict_to_policy(tabulate_policy(walk)),
            tolerance=0.01,
            max_sweeps=1_000,
        )
    assert evaluate_v(walk) == pytest.approx([-state * (2_000 - state) for state in range(2_001)])


def test_ill_conditioned_system_raises_error():
    mdp = FiniteMDP.from_transitions([("a", "go", 1 - 1e-15, "a", 1), ("a", "go", 1e-15, "b", 0)], terminal=["b"])
    with pytest.raises(QForestError, match="from state 'a' last too long"):
        evaluate_v(mdp)


def test_all_policy_formats_give_same_values():
    policies = [1] * 7, [[0, 1]] * 7, dict.fromkeys("ABCDE", "right"), lambda observation, info: 1
    for policy in policies:
        assert evaluate_v(problems.random_walk(), policy, 0.5)[:5] == pytest.approx([1 / 16, 1 / 8, 1 / 4, 1 / 2, 1])


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ([0, 0], "each of the 3 states"),
        ("left", "each of the 3 states"),
        ([0, 99, 0], r"In state 'B', policy must give an action in \[0, 11\]"),
        (np.full((3, 12), 0.5), "In state 'A'.*sum to 1"),
        ([0, 0, 0], "action 'left', which state 'B' does not allow"),
        ({"A": "left"}, "no action for state 'B'"),
        ({"A": "up"}, "no action 'up'"),
    ],
)
def test_invalid_policy_is_rejected(policy, message):
    with pytest.raises(QForestError, match=message):
        evaluate_v(problems.maximisation_bias(), policy)
