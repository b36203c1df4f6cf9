"""Graph searches that find proper policies in an undiscounted MDP, where a value is finite only if the rewards stop.

The rewards stop when the episode terminates, or when it enters a closed set of states in which every reward is 0,
such as a goal that is modeled as an absorbing state. Here a policy is proper if either happens with probability 1.
"""

import numpy as np
from scipy.sparse.csgraph import connected_components

from qforest._core.arrays import Flags, Floats, Ints
from qforest._core.exceptions import QForestError
from qforest._core.jit import kernel
from qforest.spaces.action_selection import INVALID
from qforest.tabular.bellman import BellmanOperator

_UNREACHED = np.iinfo(np.int64).max
_NEAR_GREEDY_TOLERANCE = 1e-9  # relative to the largest absolute value


class NoFiniteValueError(QForestError):
    """The undiscounted return diverges. The arguments are the description of a state, and the reason."""

    def __str__(self) -> str:
        return (
            f"With gamma=1, {self.args[0]} has no finite value: from there {self.args[1]}, and nonzero rewards recur. "
            "Use a gamma below 1, such as 0.99."
        )


def find_recurrent_states(chain: BellmanOperator) -> Flags:
    """Return a mask of the chain's closed classes. Raise NoFiniteValueError if one has a nonzero reward."""
    graph = chain.transition_matrix.tocoo().tocsr()  # sums duplicate entries, on which SciPy's search never returns
    _, component = connected_components(graph, connection="strong")
    sources, targets = (component[states] for states in graph.nonzero())
    is_recurrent = ~np.isin(component, np.append(sources[sources != targets], component[chain.can_terminate[:, 0]]))
    if (diverges := is_recurrent & (chain.rewards[:, 0] != 0)).any():
        raise NoFiniteValueError(chain.states.describe_item(diverges.argmax()), "the policy never terminates")
    return is_recurrent


def find_zero_reward_actions(bellman: BellmanOperator, is_candidate: Flags) -> Ints:
    """Return for each state an action with reward 0 whose successors all have such an action too, or INVALID."""
    is_zero = (bellman.rewards == 0) & is_candidate[:, None]
    is_excluded = _search_backward(bellman, is_zero, is_zero.sum(axis=1)) != _UNREACHED
    is_closed = is_zero & (bellman.transition_matrix @ is_excluded == 0).reshape(is_zero.shape)
    return np.where(is_closed.any(axis=1), is_closed.argmax(axis=1), INVALID)


def find_proper_policy(bellman: BellmanOperator, q: Floats) -> Ints:
    """Return the actions of a proper policy that is greedy with respect to `q` wherever possible.

    A greedy policy need not be proper: a self-loop with reward 0 ties with the step that reaches the goal.
    """
    max_q = q.max(axis=1)
    margin = _NEAR_GREEDY_TOLERANCE * np.abs(max_q).max()
    policy = np.full(len(q), INVALID)
    for slack, can_loop in ((0, max_q <= margin), (margin, max_q <= margin), (np.inf, np.ones(len(q), bool))):
        is_usable = (q >= max_q[:, None] - slack) & (q > -np.inf)
        policy = np.where(policy == INVALID, find_zero_reward_actions(bellman, can_loop), policy)
        policy = np.where(policy == INVALID, _find_progress_actions(bellman, is_usable, policy != INVALID), policy)
        if (policy != INVALID).all():
            return policy
    raise NoFiniteValueError(bellman.states.describe_item((policy == INVALID).argmax()), "no policy can terminate")


def _find_progress_actions(bellman: BellmanOperator, is_usable: Flags, is_assigned: Flags) -> Ints:
    """Return the usable action most likely to reduce the distance to termination or an assigned state, or INVALID."""
    can_terminate, shape = is_usable & bellman.can_terminate, is_usable.shape
    distance = _search_backward(bellman, is_usable, np.where(is_assigned | can_terminate.any(axis=1), 0, 1))
    distance[is_assigned] = -1
    edges = bellman.transition_matrix.tocoo()
    is_closer = distance[edges.col] < distance[edges.row // shape[1]]
    can_approach = np.bincount(edges.row[is_closer], minlength=is_usable.size).reshape(shape) > 0
    failure_probability = np.bincount(edges.row, edges.data * ~is_closer, is_usable.size).reshape(shape)
    can_progress = can_terminate | is_usable & can_approach
    actions = np.where(can_progress, failure_probability, np.inf).argmin(axis=1)
    return np.where(can_progress.any(axis=1), actions, INVALID)


def _search_backward(bellman: BellmanOperator, is_usable: Flags, required_counts: Ints) -> Ints:
    """Return the depth of each state in a backward breadth-first search, or _UNREACHED.

    A state is reached once `required_counts[state]` of its usable actions can lead to reached states.
    `required_counts` is overwritten.
    """
    predecessors = bellman.transition_matrix.tocsc()
    offsets, pairs = predecessors.indptr.astype(np.int64), predecessors.indices.astype(np.int64)
    depths = np.where(required_counts, _UNREACHED, 0)
    _fill_depths(offsets, pairs, is_usable.flatten(), required_counts, depths)
    return depths


@kernel
def _fill_depths(offsets: Ints, pairs: Ints, is_pending: Flags, remaining: Ints, depths: Ints) -> None:
    action_count = len(is_pending) // len(depths)
    queue = [state for state in range(len(remaining)) if not remaining[state]]
    for successor in queue:  # the queue grows during the loop
        for pair in pairs[offsets[successor] : offsets[successor + 1]]:
            if is_pending[pair]:
                is_pending[pair], state = False, pair // action_count
                remaining[state] -= 1
                if remaining[state] == 0:
                    depths[state] = depths[successor] + 1
                    queue.append(state)
