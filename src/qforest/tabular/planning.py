"""Optimal control of a known MDP by dynamic programming (Sutton and Barto, chapter 4)."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qforest._core.arrays import Floats, Ints
from qforest._core.exceptions import QForestError, make_unknown_name_error
from qforest.envs.loading import Env, open_env
from qforest.envs.spec import get_env_spec
from qforest.policy import Policy, PolicyOrigin
from qforest.spaces.action_selection import INVALID
from qforest.tabular.bellman import BellmanOperator
from qforest.tabular.mdp import FiniteMDP
from qforest.tabular.outcomes import validate_fraction
from qforest.tabular.policies import TIE_TOLERANCE, greedy_over_q
from qforest.tabular.policy_evaluation import MAX_SWEEPS, TOLERANCE, NotConvergedError, chain_values
from qforest.tabular.proper_policies import NoFiniteValueError, find_proper_policy, find_zero_reward_actions
from qforest.tabular.state_indexing import describe_discrete_spaces, freeze_table

_MAX_IMPROVEMENTS = 10_000
_MAX_MODIFIED_ITERATIONS = 200  # after which modified policy iteration falls back to exact evaluation
_UNDISCOUNTED_SWEEPS = 16  # per iteration
_EXTRAPOLATION_BLOCKS = 3
_MAX_EXTRAPOLATION_NORM = 1e5  # L1 norm of the normalized weights, above which rounding error dominates them
_MAX_BOUNDED_GAMMA = 1 - 1e-6  # above this, the error bounds amplify rounding error too much to be used


class _SolverResult(NamedTuple):
    values: Floats
    actions: Ints
    iterations: int


def greedy_over_v(mdp: FiniteMDP, values: Floats, gamma: float = 1.0, epsilon: float = 0.0) -> Floats:
    """Return the probabilities [state, action] of the greedy policy π'(s) = argmax R(s, a) + γ Σ P(s' | s, a) V(s').

    Parameters
    ----------
    mdp
        The MDP. Unlike `greedy_over_q`, this function needs its transitions.
    values
        The value of each state.
    gamma
        The discount factor, in [0, 1].
    epsilon
        The probability of a uniformly random allowed action, for an ε-greedy policy.
    """
    if np.shape(values) != (len(mdp.states),) or not np.isfinite(values).all():
        raise QForestError(f"values must be finite and have shape ({len(mdp.states)},), got {values!r:.80}.")
    return greedy_over_q(mdp, BellmanOperator.from_mdp(mdp, gamma).compute_q(np.asarray(values, np.float64)), epsilon)


def run_policy_iteration(bellman: BellmanOperator, initial_values: Floats | None = None) -> _SolverResult:
    """Alternate exact policy evaluation and greedy improvement until the policy is stable (section 4.3)."""
    states = np.arange(len(bellman.states))
    values = np.zeros(len(states)) if initial_values is None else initial_values
    if bellman.gamma == 1:
        actions = find_proper_policy(bellman, bellman.compute_q(values))
        zero_reward_actions = find_zero_reward_actions(bellman, np.ones(len(states), bool))
    else:
        actions, zero_reward_actions = bellman.compute_q(values).argmax(axis=1), np.full(len(states), INVALID)
    for iteration in range(1, _MAX_IMPROVEMENTS + 1):
        try:
            values = chain_values(bellman.restrict_to_actions(actions), values)
        except NoFiniteValueError as error:  # an improvement step closes a cycle only if its reward is positive
            raise NoFiniteValueError(error.args[0], "it is optimal never to terminate") from None
        q, margin = bellman.compute_q(values), 4 * TIE_TOLERANCE * np.abs(values).max()
        if (improves := q.max(axis=1) > q[states, actions] + margin).any():
            actions = np.where(improves, q.argmax(axis=1), actions)
        # A zero-reward cycle exceeds a negative value, but only ties with it in a one-step lookahead.
        elif (improves := (zero_reward_actions != INVALID) & (values < -margin)).any():
            actions = np.where(improves, zero_reward_actions, actions)
        else:
            return _SolverResult(values, actions, iteration)
    raise NotConvergedError(f"The policy has not converged after {_MAX_IMPROVEMENTS:,} iterations. Use a lower gamma.")


def run_value_iteration(bellman: BellmanOperator, tolerance: float) -> _SolverResult:
    """Apply synchronous sweeps of V(s) ← max Q(s, a) until convergence (section 4.4)."""
    values, new_values, actions = _allocate_buffers(len(bellman.states))
    if bellman.gamma == 1:
        find_proper_policy(bellman, bellman.rewards)  # raises at once if some state cannot terminate
    for iteration in range(1, MAX_SWEEPS + 1):
        sweep = bellman.run_jacobi_sweep(values, new_values, actions)
        if result := _finalize_if_converged(bellman, sweep, tolerance, _SolverResult(new_values, actions, iteration)):
            return result
        values, new_values = new_values, values
    raise NotConvergedError(
        f"The value of {bellman.states.describe_item(np.abs(values - new_values).argmax())} has not converged after "
        f"{MAX_SWEEPS:,} sweeps, and may not be finite. Use policy-iteration, or a lower gamma."
    )


def run_modified_policy_iteration(bellman: BellmanOperator, tolerance: float) -> _SolverResult:
    """Run policy iteration with approximate policy evaluation (Puterman and Shin, 1978).

    Each iteration begins with a sweep of value iteration, whose error bounds are the only stopping criterion. The rest
    of the iteration accelerates convergence, and cannot affect correctness.
    """
    values, new_values, actions = _allocate_buffers(len(bellman.states))
    if bellman.gamma < 1:  # a lower bound, since the max in the backup propagates increases faster than decreases
        values[:] = bellman.rewards.max(axis=1).min(initial=0) / (1 - bellman.gamma)
    for iteration in range(1, _MAX_MODIFIED_ITERATIONS + 1):
        sweep = bellman.run_jacobi_sweep(values, new_values, actions)
        if result := _finalize_if_converged(bellman, sweep, tolerance, _SolverResult(new_values, actions, iteration)):
            return result
        if bellman.gamma > _MAX_BOUNDED_GAMMA:  # an early policy may be improper, with no values to converge to
            for index in range(_UNDISCOUNTED_SWEEPS):
                bellman.run_gauss_seidel_sweep(new_values, actions, (-1) ** index)
            values, new_values = new_values, values
            continue
        direction = (-1) ** iteration
        if not bellman.has_poor_locality:  # the index order is then spatial, so values must propagate both ways
            bellman.run_gauss_seidel_sweep(new_values, actions, direction)
        bellman.run_gauss_seidel_sweep(new_values, actions, -direction)
        sweep_count = min(2 + iteration * 2 // 3, 10)  # early policies change too much to justify more
        values = _extrapolate_values(bellman.restrict_to_actions(actions), new_values, sweep_count, -direction)
    result = run_policy_iteration(bellman, values)
    return result._replace(iterations=_MAX_MODIFIED_ITERATIONS + result.iterations)


def _extrapolate_values(chain: BellmanOperator, values: Floats, sweep_count: int, direction: int) -> Floats:
    """Run blocks of `sweep_count` sweeps on `values`, and return their limit by reduced rank extrapolation.

    The limit is the affine combination of the blocks' results whose weights minimize the norm of the same combination
    of their increments.
    """
    increments, unused_actions = np.empty((_EXTRAPOLATION_BLOCKS, len(values))), np.empty(0, np.int32)
    for increment in increments:
        increment[:] = values
        for _ in range(sweep_count):
            chain.run_gauss_seidel_sweep(values, unused_actions, direction)
        np.subtract(values, increment, out=increment)
    gram_matrix = np.einsum("is,js->ij", increments, increments)
    weights = np.linalg.lstsq(gram_matrix / (gram_matrix.max() or 1), np.ones(len(increments)), rcond=1e-14)[0]
    if not np.abs(weights).sum() < _MAX_EXTRAPOLATION_NORM * weights.sum():
        return values.copy()
    # A block's result equals the last block's, minus the later increments.
    return values - np.einsum("i,is->s", weights.cumsum()[:-1] / weights.sum(), increments[1:])


def _allocate_buffers(state_count: int) -> tuple[Floats, Floats, Ints]:
    return np.zeros(state_count), np.zeros(state_count), np.zeros(state_count, np.int32)


def _finalize_if_converged(
    bellman: BellmanOperator, sweep: tuple[float, ...], tolerance: float, result: _SolverResult
) -> _SolverResult | None:
    """Return the final result if `sweep`, from `run_jacobi_sweep`, satisfies the stopping criterion, or else None."""
    lower, upper, max_abs_value = sweep
    if bellman.gamma > _MAX_BOUNDED_GAMMA:
        if max(-lower, upper) > tolerance * max_abs_value:
            return None
        # With no discount, a fixed point need not be optimal. Policy iteration confirms or corrects it.
        return run_policy_iteration(bellman, result.values)._replace(iterations=result.iterations)

    # All further sweeps add between horizon × lower and horizon × upper to each value (MacQueen, 1966).
    if bellman.can_terminate.any():
        lower, upper = min(lower, 0), max(upper, 0)
    horizon = bellman.gamma / (1 - bellman.gamma)
    shift, error = horizon * (lower + upper) / 2, horizon * (upper - lower) / 2
    magnitude = max(abs(result.values.min() + shift), abs(result.values.max() + shift))
    return result._replace(values=result.values + shift) if error <= tolerance * magnitude else None


SOLVERS: dict[str, Callable[[BellmanOperator, float], _SolverResult]] = {
    "modified-policy-iteration": run_modified_policy_iteration,
    "policy-iteration": lambda bellman, _tolerance: run_policy_iteration(bellman),
    "value-iteration": run_value_iteration,
}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Solution:
    """The result of `solve`.

    Attributes
    ----------
    mdp, gamma
        The MDP that was solved, and the discount factor.
    values, actions
        The optimal value and an optimal action, for each state index.
    iterations
        The number of iterations of the solver.
    origin
        The metadata that `policy()` records.
    """

    mdp: FiniteMDP
    gamma: float
    values: Floats
    actions: Ints
    iterations: int
    origin: PolicyOrigin

    @property
    def start_value(self) -> float:
        """The expected return from the start distribution."""
        return float(self.mdp.start @ self.values)

    @functools.cached_property
    def q(self) -> Floats:
        """The action values, indexed [state, action]. An action that is not allowed has −inf."""
        return BellmanOperator.from_mdp(self.mdp, self.gamma).compute_q(self.values)

    def policy(self) -> Policy:
        """Return a Policy that selects `actions`, and can be evaluated, saved and exported."""
        observations, actions = describe_discrete_spaces(self.mdp)
        q = self.q[: self.mdp.observation_indices.max() + 1].copy()
        # Break ties in favor of the planned action: with no discount, another may never reach the goal.
        tied_states = np.flatnonzero(q.argmax(axis=1) != self.actions[: len(q)])
        q[tied_states, self.actions[tied_states]] = np.nextafter(q[tied_states].max(axis=1), np.inf)
        return Policy(observations, actions, *freeze_table(observations, q, np.isinf(q)), self.origin)

    def __repr__(self) -> str:
        return f"<Solution: start value {self.start_value:.7g} with gamma {self.gamma:g}>"


def solve(
    env: str | Env,
    gamma: float = 1.0,
    *,
    method: str = "modified-policy-iteration",
    epsilon: float = 0.0,
    tolerance: float = TOLERANCE,
) -> Solution:
    """Return the optimal values and actions of a finite MDP, by dynamic programming. Time limits are ignored.

    Parameters
    ----------
    env
        A FiniteMDP, or anything that `FiniteMDP.from_env` accepts.
    gamma
        The discount factor, in [0, 1].
    method
        "modified-policy-iteration", "policy-iteration" or "value-iteration".
    epsilon
        If positive, find the best ε-greedy policy. Its values include the exploration, and its actions are greedy.
    tolerance
        The maximum error of any value, relative to the largest absolute value.
    """
    if method not in SOLVERS:
        raise make_unknown_name_error("method", method, SOLVERS)
    with open_env(env) as instance:
        mdp, origin = FiniteMDP.from_env(instance), PolicyOrigin(method, env=get_env_spec(instance))
    result = SOLVERS[method](BellmanOperator.from_mdp(mdp, gamma, epsilon), validate_fraction("tolerance", tolerance))
    result.values[mdp.terminal] = 0
    return Solution(mdp, gamma, *result, origin)
