"""The Bellman operator of a finite MDP, as expected rewards and one sparse matrix, with compiled sweeps."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from qforest._core.arrays import Flags, Floats, Ints
from qforest._core.jit import inline, kernel
from qforest._core.simd import prefetch_line
from qforest.tabular.mdp import FiniteMDP
from qforest.tabular.outcomes import Labels, validate_fraction
from qforest.tabular.policies import tabulate_policy

_MAX_LOCAL_INDEX_GAP = 2**14  # in states; successors whose indices are further apart are prefetched
_PREFETCH_DISTANCE = 64  # in matrix entries
_MAX_SELF_LOOP_WEIGHT = 1 - 1e-6  # above this, dividing by 1 − weight is numerically unstable


@dataclasses.dataclass(frozen=True, eq=False)
class BellmanOperator:
    """Q = rewards + γ × transition_matrix @ V. With one action per state, it is the Markov chain of a policy."""

    rewards: Floats  # [state, action]: −inf for an action that is not allowed, but 0 in a terminal state
    transition_matrix: Any  # [pair, next_state], without terminating outcomes, so a row may sum to less than 1
    can_terminate: Flags  # [state, action]
    gamma: float
    states: Labels

    @classmethod
    def from_mdp(cls, mdp: FiniteMDP, gamma: float, epsilon: float = 0.0) -> BellmanOperator:
        """Return the operator of `mdp`, in which each action is replaced by a random one with probability `epsilon`."""
        outcomes, shape = mdp.outcomes, mdp.allowed.shape
        rewards: Any = np.bincount(outcomes.pair, outcomes.probability * outcomes.reward, mdp.allowed.size)
        can_terminate = np.repeat(mdp.terminal, shape[1])
        can_terminate[outcomes.pair[outcomes.terminated]] = True
        csr_parts = outcomes.probability, outcomes.next_state, mdp.offsets.astype(np.int32)
        matrix = csr_array(csr_parts, (mdp.allowed.size, shape[0]), copy=bool(can_terminate.any()))
        if can_terminate.any():
            matrix.data[outcomes.terminated] = 0
            matrix.eliminate_zeros()
        rewards = np.where(mdp.allowed | mdp.terminal[:, None], rewards.reshape(shape), -np.inf)
        bellman = cls(rewards, matrix, can_terminate.reshape(shape), validate_fraction("gamma", gamma), mdp.states)
        if not validate_fraction("epsilon", epsilon):
            return bellman

        uniform_chain, is_finite = bellman.restrict_to_policy(tabulate_policy(mdp)), np.isfinite(rewards)
        mixed_rewards = (1 - epsilon) * np.where(is_finite, rewards, 0) + epsilon * uniform_chain.rewards
        matrix = (1 - epsilon) * matrix + epsilon * uniform_chain.transition_matrix[np.arange(rewards.size) // shape[1]]
        can_terminate = bellman.can_terminate & (epsilon < 1) | uniform_chain.can_terminate
        return cls(np.where(is_finite, mixed_rewards, rewards), matrix, can_terminate, bellman.gamma, mdp.states)

    def restrict_to_policy(self, policy: Floats) -> BellmanOperator:
        """Return the Markov chain of a policy that is given as probabilities [state, action]."""
        pairs = np.flatnonzero(policy)
        weights = csr_array((policy.ravel()[pairs], (pairs // policy.shape[1], pairs)), (len(policy), policy.size))
        can_terminate: Any = (self.can_terminate & (policy > 0)).any(axis=1) | ~policy.any(axis=1)
        rewards, matrix = weights @ self.rewards.ravel(), weights @ self.transition_matrix
        return BellmanOperator(rewards[:, None], matrix, can_terminate[:, None], self.gamma, self.states)

    def restrict_to_actions(self, actions: Ints) -> BellmanOperator:
        """Return the Markov chain of a deterministic policy that is given as an action for each state."""
        pairs = np.arange(0, self.rewards.size, self.rewards.shape[1]) + actions
        rewards, can_terminate = self.rewards.ravel()[pairs, None], self.can_terminate.ravel()[pairs, None]
        return BellmanOperator(rewards, self.transition_matrix[pairs], can_terminate, self.gamma, self.states)

    def compute_q(self, values: Floats) -> Floats:
        """Return the action values [state, action] of a one-step lookahead on `values`."""
        return self.rewards + self.gamma * (self.transition_matrix @ values).reshape(self.rewards.shape)

    def run_jacobi_sweep(self, values: Floats, new_values: Floats, actions: Ints) -> tuple[float, ...]:
        """Write max Q of each state to `new_values`, and argmax Q to `actions`.

        Return the minimum and maximum change of a value, and the maximum absolute new value.
        """
        return _run_jacobi_sweep(self._kernel_arrays, values, new_values, actions)

    def run_gauss_seidel_sweep(self, values: Floats, actions: Ints, direction: int) -> None:
        """Update `values` in place, in index order if `direction` is 1 and in reverse order if it is −1."""
        _run_gauss_seidel_sweep(self._kernel_arrays, values, actions, direction)

    @functools.cached_property
    def has_poor_locality(self) -> bool:
        """Whether consecutive successors have distant indices, estimated from the first 1,000 matrix entries."""
        gaps = np.abs(np.diff(self.transition_matrix.indices[:1000]))
        return bool(len(gaps) and np.median(gaps) > _MAX_LOCAL_INDEX_GAP)

    @functools.cached_property
    def _kernel_arrays(self) -> _SweepArrays:
        # Unsigned indices avoid Numba's check for negative ones, and a single array type avoids a second compilation.
        matrix, rewards = self.transition_matrix, self.rewards.ravel()
        offsets, successors = (x.astype(np.int32, copy=False).view(np.uint32) for x in (matrix.indptr, matrix.indices))
        probabilities = matrix.data.view()
        successors.flags.writeable = probabilities.flags.writeable = False
        return _SweepArrays(rewards, offsets, successors, probabilities, self.gamma, self.has_poor_locality)


class _SweepArrays(NamedTuple):
    """A BellmanOperator in the form that kernels accept, with its matrix in CSR format."""

    rewards: Floats
    offsets: Ints
    successors: Ints
    probabilities: Floats
    gamma: float
    has_poor_locality: bool


@kernel
def _run_jacobi_sweep(model: _SweepArrays, values: Floats, new_values: Floats, actions: Ints) -> tuple[float, ...]:
    action_count = len(model.rewards) // len(values)
    min_change, max_change, max_abs = np.inf, -np.inf, 0.0
    for state in range(np.uint32(len(values))):
        max_q, actions[state] = _maximize_q(model, values, state, action_count, 1, False)
        new_values[state], change = max_q, max_q - values[state]
        min_change, max_change, max_abs = min(min_change, change), max(max_change, change), max(max_abs, abs(max_q))
    return min_change, max_change, max_abs


@kernel
def _run_gauss_seidel_sweep(model: _SweepArrays, values: Floats, actions: Ints, direction: int) -> None:
    action_count = len(model.rewards) // len(values)
    for index in range(len(values)):
        state = np.uint32(index if direction > 0 else len(values) - 1 - index)
        if action_count == 1:  # a constant count lets the compiler remove the loop over actions
            values[state] = _maximize_q(model, values, state, 1, direction, True)[0]
        else:
            values[state], actions[state] = _maximize_q(model, values, state, action_count, direction, True)


@inline
def _maximize_q(
    model: _SweepArrays, values: Floats, state: Any, action_count: int, direction: int, solve_loops: bool
) -> tuple[float, int]:
    """Return `(max Q, argmax Q)` of `state`."""
    max_q, best_action = -np.inf, 0
    for action in range(action_count):
        q = _compute_q(model, values, state, np.uint64(state * action_count + action), direction, solve_loops)
        max_q, best_action = (q, action) if action == 0 or q > max_q else (max_q, best_action)
    return max_q, best_action


@inline
def _compute_q(model: _SweepArrays, values: Floats, state: Any, pair: Any, direction: int, solve_loops: bool) -> float:
    """Return Q of `pair`. With `solve_loops`, a self-loop is summed in closed form, which saves many sweeps."""
    entry, stop = np.uint64(model.offsets[pair]), model.offsets[pair + np.uint64(1)]
    expected_value = loop_weight = 0.0
    while entry < stop:  # LLVM would unroll a for loop for long rows, and most rows are short
        if model.has_poor_locality:
            lookahead = np.uint64(np.int64(entry) + direction * _PREFETCH_DISTANCE)
            prefetch_line(values, (model.successors[min(lookahead, np.uint64(len(model.successors) - 1))],))
        successor, probability = model.successors[entry], model.probabilities[entry]
        expected_value += probability * values[successor]
        if solve_loops and successor == state:
            loop_weight += model.gamma * probability
        entry += np.uint64(1)
    q = model.rewards[pair] + model.gamma * expected_value
    return (q - loop_weight * values[state]) / (1 - loop_weight) if 0 < loop_weight < _MAX_SELF_LOOP_WEIGHT else q
