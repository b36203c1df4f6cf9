"""Policy evaluation in a known MDP, by iteration or by a sparse linear solve (Sutton and Barto, section 4.1)."""

import contextlib
from typing import Any

import numpy as np
from scipy.sparse import diags_array, eye_array
from scipy.sparse.csgraph import dijkstra
from scipy.sparse.linalg import splu

from qforest._core.arrays import Floats
from qforest._core.exceptions import QForestError, make_unknown_name_error
from qforest.tabular.bellman import BellmanOperator
from qforest.tabular.mdp import FiniteMDP
from qforest.tabular.policies import tabulate_policy
from qforest.tabular.proper_policies import find_recurrent_states

TOLERANCE = 1e-10  # relative to the largest absolute value
MAX_SWEEPS = 100_000

_MAX_ROUNDING_ERROR = 1e-6  # of a linear solve, relative to the largest absolute value
_MAX_DIRECT_SOLVE_STATES = 1_000  # a chain up to this size is factorized without trying iteration first
_MAX_SWEEPS_BEFORE_SOLVE = 5_000


class NotConvergedError(QForestError):
    """An iterative method reached its iteration limit."""


def evaluate_v(mdp: FiniteMDP, policy: Any = None, gamma: float = 1.0, *, method: str | None = None) -> Floats:
    """Return the state-value function V of a policy, indexed by state.

    Parameters
    ----------
    mdp
        The MDP.
    policy
        An action index for each state, probabilities [state, action], a mapping from state names to action names,
        a function of (observation, info), or None for the uniform random policy.
    gamma
        The discount factor, in [0, 1].
    method
        "linear" or "iterative". By default, a large MDP is iterated first and any other is solved directly.
    """
    methods = {"linear": solve_linear, "iterative": iterate, None: chain_values}
    if method not in methods:
        raise make_unknown_name_error("method", str(method), filter(None, methods))
    return methods[method](BellmanOperator.from_mdp(mdp, gamma).restrict_to_policy(tabulate_policy(mdp, policy)))


def evaluate_q(mdp: FiniteMDP, policy: Any = None, gamma: float = 1.0, *, method: str | None = None) -> Floats:
    """Return the action-value function Q of a policy, indexed [state, action]. An action that is not allowed has −inf.

    Parameters
    ----------
    mdp, policy, gamma, method
        As for `evaluate_v`.
    """
    return BellmanOperator.from_mdp(mdp, gamma).compute_q(evaluate_v(mdp, policy, gamma, method=method))


def start_value(mdp: FiniteMDP, policy: Any = None, gamma: float = 1.0) -> float:
    """Return the expected return of a policy from the start distribution. Unreachable states need no finite value.

    Parameters
    ----------
    mdp, policy, gamma
        As for `evaluate_v`.
    """
    bellman, table = BellmanOperator.from_mdp(mdp, gamma), tabulate_policy(mdp, policy)
    graph = bellman.restrict_to_policy(table).transition_matrix
    is_reachable = np.isfinite(dijkstra(graph, indices=np.flatnonzero(mdp.start), unweighted=True, min_only=True))
    return float(mdp.start @ chain_values(bellman.restrict_to_policy(table * is_reachable[:, None])))


def chain_values(chain: BellmanOperator, initial_values: Floats | None = None) -> Floats:
    """Return V of a policy's Markov chain, by iteration if the chain is large, or else by a linear solve.

    A large, rapidly mixing chain converges quickly but has dense LU factors. A slowly mixing one is the opposite.
    """
    if len(chain.states) > _MAX_DIRECT_SOLVE_STATES:
        with contextlib.suppress(NotConvergedError):
            return iterate(chain, initial_values, TOLERANCE / 100, _MAX_SWEEPS_BEFORE_SOLVE)
    return solve_linear(chain)


def solve_linear(chain: BellmanOperator) -> Floats:
    """Return V by solving (I − γP) V = R with a sparse LU factorization.

    Parameters
    ----------
    chain
        The Markov chain of a policy, from `BellmanOperator.restrict_to_policy`.
    """
    state_count = len(chain.states)
    system = (eye_array(state_count) - chain.gamma * _get_transient_matrix(chain)).tocsc()
    try:
        values, horizons = splu(system).solve(np.column_stack([chain.rewards, np.ones(state_count)])).T
    except RuntimeError:  # the matrix is singular to working precision
        values = horizons = np.full(state_count, np.inf)
    # The rounding error grows with the expected discounted episode length.
    if not (is_accurate := (horizons > 0) & (horizons * np.finfo(float).eps < _MAX_ROUNDING_ERROR)).all():
        raise QForestError(
            f"Episodes from {chain.states.describe_item(is_accurate.argmin())} last too long for an accurate value "
            f"with gamma={chain.gamma}. Use a lower gamma."
        )
    return values + 0.0  # contiguous, and with no negative zero


def iterate(
    chain: BellmanOperator, guess: Floats | None = None, tolerance: float = TOLERANCE, max_sweeps: int = MAX_SWEEPS
) -> Floats:
    """Return V by iterative policy evaluation, V ← R + γPV, until an error bound is below the tolerance.

    A small change between sweeps does not imply convergence. After k sweeps the error is (γP)^k times the initial
    error, so the bound uses the row sums of that matrix.

    Parameters
    ----------
    chain
        The Markov chain of a policy, from `BellmanOperator.restrict_to_policy`.
    guess
        The initial values. By default, zeros.
    tolerance
        The maximum error, relative to the largest absolute value.
    max_sweeps
        The number of sweeps after which NotConvergedError is raised.
    """
    matrix = _get_transient_matrix(chain)
    initial_values = np.zeros(len(chain.states)) if guess is None else guess
    values, row_sums = initial_values, np.ones(len(initial_values))
    for _ in range(max_sweeps):
        values, row_sums = chain.rewards[:, 0] + chain.gamma * (matrix @ values), chain.gamma * (matrix @ row_sums)
        norm = row_sums.max()
        if norm < 1 and norm / (1 - norm) * np.abs(values - initial_values).max() <= tolerance * np.abs(values).max():
            return values
    raise NotConvergedError(
        f"The value of {chain.states.describe_item(row_sums.argmax())} has not converged after {max_sweeps:,} sweeps. "
        'Use method="linear", or a lower gamma.'
    )


def _get_transient_matrix(chain: BellmanOperator) -> Any:
    """Return P. With γ = 1, the rows of zero-reward recurrent states are cleared, so that I − P is invertible."""
    matrix = chain.transition_matrix
    return matrix if chain.gamma < 1 else diags_array(1.0 - find_recurrent_states(chain)) @ matrix
