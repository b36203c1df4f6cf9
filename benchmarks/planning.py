"""Planning on sparse problems of a million states, against QuantEcon's DiscreteDP at the same accuracy.

python -m benchmarks.planning

QuantEcon runs modified policy iteration, the fastest of its methods here; `--value-iteration` adds that one. Both
libraries start from the same arrays, and the times include building and checking the model.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import quantecon
import scipy.sparse

import qforest

ACTION_COUNT = 4
MAX_ERROR = 1e-6  # in any state's value


def make_random_mdp(state_count: int) -> tuple[Any, Any]:
    """Return an MDP in which each action leads to three states, drawn at random."""
    generator, pair_count = np.random.default_rng(0), state_count * ACTION_COUNT
    probabilities = generator.dirichlet(np.ones(3), pair_count)
    targets = generator.integers(state_count, size=(pair_count, 3))
    return _make_transition_matrix(probabilities, targets), generator.random((state_count, ACTION_COUNT))


def make_slippery_grid(state_count: int) -> tuple[Any, Any]:
    """Return a square grid with random costs and an absorbing goal. A move slips with probability 0.2."""
    side = round(state_count**0.5)
    rows, columns = np.divmod(np.arange(state_count), side)
    steps = (-1, 0), (0, 1), (1, 0), (0, -1)
    next_states = [
        (rows + down).clip(0, side - 1) * side + (columns + right).clip(0, side - 1) for down, right in steps
    ]
    targets = np.stack(next_states, axis=1)[:, (np.arange(ACTION_COUNT)[:, None] + [0, 1, -1]) % ACTION_COUNT]
    rewards = -np.random.default_rng(0).uniform(0.5, 1.5, (state_count, ACTION_COUNT))
    goal = side // 2 * (side + 1)
    targets[goal], rewards[goal] = goal, 0
    return _make_transition_matrix(
        np.tile([0.8, 0.1, 0.1], (state_count * ACTION_COUNT, 1)), targets.reshape(-1, 3)
    ), rewards


def _make_transition_matrix(probabilities: Any, targets: Any) -> Any:
    pair_count, width = targets.shape
    row_offsets = np.arange(0, targets.size + 1, width, dtype=np.int32)
    return scipy.sparse.csr_matrix(
        (probabilities.ravel(), targets.ravel().astype(np.int32), row_offsets), (pair_count, pair_count // ACTION_COUNT)
    )


def solve_with_quantecon(matrix: Any, rewards: Any, gamma: float, method: str) -> Any:
    states, actions = np.divmod(np.arange(rewards.size), ACTION_COUNT)
    problem = quantecon.markov.DiscreteDP(rewards.ravel(), matrix, gamma, states, actions)
    return problem.solve(method, epsilon=2 * MAX_ERROR, max_iter=10**6).v  # it guarantees values within ε/2


def solve_with_qforest(matrix: Any, rewards: Any, gamma: float, error: float = MAX_ERROR) -> Any:
    largest_value = np.abs(rewards).max() / (1 - gamma)
    return qforest.solve(qforest.FiniteMDP.from_arrays(matrix, rewards), gamma, tolerance=error / largest_value).values


def time_solver(solver: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    """Return the minimum CPU time of two runs, since the first has page faults, and the values."""
    seconds = []
    for _ in range(2):
        start = time.process_time()
        values = solver(*arguments)
        seconds.append(time.process_time() - start)
    return min(seconds), values


def compute_reference_values(matrix: Any, rewards: Any, gamma: float) -> Any:
    """Return values with a far smaller error, verified independently by their Bellman residual."""
    values = solve_with_qforest(matrix, rewards, gamma, MAX_ERROR / 10_000)
    residual = (rewards + gamma * (matrix @ values).reshape(rewards.shape)).max(axis=1) - values
    assert np.abs(residual).max() / (1 - gamma) < MAX_ERROR / 100
    return values


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=1000, help="the square root of the number of states")
    parser.add_argument("--value-iteration", action="store_true")
    options = parser.parse_args()
    methods = ["mpi", *["vi"] * options.value_iteration]
    solve_with_qforest(*make_random_mdp(100), 0.9)  # both libraries compile their kernels, or load them
    for method in methods:
        solve_with_quantecon(*make_random_mdp(100), 0.9, method)

    print(f"{options.side**2:,} states, {ACTION_COUNT} actions; CPU seconds, and the largest error")
    for make_mdp in (make_random_mdp, make_slippery_grid):
        matrix, rewards = make_mdp(options.side**2)
        for gamma in (0.95, 0.99):
            exact = compute_reference_values(matrix, rewards, gamma)
            (seconds, values) = time_solver(solve_with_qforest, matrix, rewards, gamma)
            line = f"{make_mdp.__name__.removeprefix('make_'):14} γ {gamma}"
            line += f"  qforest {seconds:5.2f} s ({np.abs(values - exact).max():.0e})"
            for method in methods:
                quantecon_seconds, values = time_solver(solve_with_quantecon, matrix, rewards, gamma, method)
                line += f"  QuantEcon {method} {quantecon_seconds:5.2f} s ({np.abs(values - exact).max():.0e})"
                line += f"  {quantecon_seconds / seconds:.1f} times as fast"
            print(line, flush=True)


if __name__ == "__main__":
    main()
