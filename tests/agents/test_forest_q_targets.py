import numba
import numpy as np
import pytest

from qforest.agents.forest_q import targets

GAMMA = 0.9
REWARDS = np.array([1.0, -2.0, 0.5, 3.0, -1.5])
NEXT_VALUES = np.array([4.0, -1.0, 2.5, 0.0, 7.0])


@numba.njit
def compute_first_lambda_return(rewards, next_values, gamma, trace_decay, terminated):
    """Apply the backward recursion over one block, which starts from the last bootstrap value."""
    lambda_return = next_values[-1]
    for step in range(len(rewards) - 1, -1, -1):
        is_terminal = terminated and step == len(rewards) - 1
        lambda_return = targets.compute_lambda_return(
            rewards[step], gamma, trace_decay, lambda_return, next_values[step], is_terminal
        )
    return lambda_return


@numba.njit
def apply_advantage_operator(q_values, rewards, gamma, gap_penalty):
    """Return one synchronous backup of an MDP with a single state."""
    value, result = q_values.max(), np.empty_like(q_values)
    for action in range(len(rewards)):
        gap = targets.compute_action_gap(value, q_values[action], np.inf)
        result[action] = targets.apply_gap_penalty(rewards[action] + gamma * value, gap, gap_penalty)
    return result


@numba.njit
def clip_to_return_bounds(value, min_reward, max_reward, gamma, step_count):
    return targets.clip_value(value, *targets.compute_return_bounds(min_reward, max_reward, gamma, step_count))


@pytest.mark.parametrize("terminated", [False, True])
@pytest.mark.parametrize("trace_decay", [0.0, 0.7, 1.0])
def test_lambda_return_equals_the_weighted_mean_of_the_n_step_returns(trace_decay, terminated):
    """The n-step return has weight (1 − λ) λ^(n − 1), and the longest one has the remaining weight."""
    exponents = np.arange(len(REWARDS))
    bootstrap_values = np.append(NEXT_VALUES[:-1], 0 if terminated else NEXT_VALUES[-1])
    n_step_returns = np.cumsum(GAMMA**exponents * REWARDS) + GAMMA ** (exponents + 1) * bootstrap_values
    weights = trace_decay**exponents * np.where(exponents < exponents[-1], 1 - trace_decay, 1)
    actual = compute_first_lambda_return(REWARDS, NEXT_VALUES, GAMMA, trace_decay, terminated)
    assert actual == pytest.approx(weights @ n_step_returns, rel=1e-12)


@pytest.mark.parametrize("gap_penalty", [0.0, 0.5, 0.8])
def test_gap_penalty_keeps_the_optimal_value_and_scales_the_action_gaps(gap_penalty):
    q_values = np.zeros(len(REWARDS))
    for _ in range(1_000):
        q_values = apply_advantage_operator(q_values, REWARDS, GAMMA, gap_penalty)
    expected = REWARDS.max() / (1 - GAMMA) - (REWARDS.max() - REWARDS) / (1 - gap_penalty)
    assert q_values == pytest.approx(expected)


@pytest.mark.parametrize(
    ("value", "min_reward", "gamma", "expected"),
    [(5.0, -1.0, 0.9, 5), (1e9, -1.0, 0.9, 20), (-1e9, -1.0, 0.9, -10), (-1e9, 1.0, 0.9, 0), (1e9, -1.0, 1.0, 2_000)],
)
def test_values_are_clipped_to_the_discounted_sums_of_the_extreme_rewards(value, min_reward, gamma, expected):
    assert clip_to_return_bounds(value, min_reward, 2.0, gamma, 1_000) == pytest.approx(expected)
