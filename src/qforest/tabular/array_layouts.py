"""Convert transition and reward arrays, in the layouts of QuantEcon and pymdptoolbox, to a finite MDP's outcomes."""

import logging
from typing import Any, Literal, NamedTuple

import numpy as np
import scipy.sparse

from qforest._core.arrays import Flags, Ints
from qforest._core.exceptions import QForestError, make_unknown_name_error
from qforest.tabular.outcomes import Labels, Outcomes, check_table_size

type Layout = Literal["state-first", "action-first"]

_LAYOUTS = "state-first", "action-first"


class _PairRows(NamedTuple):
    """The state-action pair and the rewards of each row of the transition probabilities, in any order."""

    state_count: int
    action_count: int
    pairs: Ints  # state × action_count + action
    rewards: Any  # [row], or [row, next_state], dense or sparse


def read_arrays(
    probabilities: Any, rewards: Any, allowed: Any, layout: Layout | None, s_indices: Any, a_indices: Any
) -> tuple[Outcomes, Labels, Labels]:
    """Return `(outcomes, states, actions)` for the arguments of `FiniteMDP.from_arrays`."""
    has_indices = s_indices is not None or a_indices is not None
    if layout not in (None, *_LAYOUTS):
        raise make_unknown_name_error("layout", layout, _LAYOUTS)
    if layout and has_indices:
        raise QForestError("s_indices and a_indices already give the order of the rows. Leave out layout=.")
    try:
        if has_indices:
            rows = _read_indexed_rows(probabilities, rewards, s_indices, a_indices)
        else:
            rows = _read_product_rows(probabilities, rewards, layout)
        is_allowed = np.broadcast_to(np.asarray(allowed, bool), (rows.state_count, rows.action_count))
        outcomes = _build_outcomes(rows, probabilities, is_allowed.ravel()[rows.pairs])
    except (TypeError, ValueError) as error:
        raise QForestError(
            f"probabilities and rewards are inconsistent: {error}. With S states and A actions, probabilities "
            "has shape (S, A, S), (A, S, S) or (S × A, S); rewards (S,), (S, A) or the three axes of probabilities; "
            "and allowed (S, A). With s_indices and a_indices of length L, the shapes are (L, S) and (L,)."
        ) from None
    return outcomes, Labels("state", range(rows.state_count)), Labels("action", range(rows.action_count))


def _read_indexed_rows(probabilities: Any, rewards: Any, s_indices: Any, a_indices: Any) -> _PairRows:
    """Read QuantEcon's state-action pair formulation."""
    shape, rewards = _get_shape(probabilities), np.asarray(rewards, np.float64)
    states, actions = np.asarray(s_indices), np.asarray(a_indices)
    if len(shape) != 2 or not rewards.shape == states.shape == actions.shape == shape[:1]:
        raise ValueError(
            f"their shapes are {shape} and {rewards.shape}, with s_indices {states.shape} and a_indices {actions.shape}"
        )
    state_count, action_count = shape[1], int(actions.max()) + 1
    check_table_size(state_count, action_count)
    if min(states.min(), actions.min()) < 0 or states.max() >= state_count:
        raise ValueError(f"s_indices must be in [0, {state_count - 1}], and a_indices must be >= 0")
    pairs = np.ravel_multi_index((states, actions), (state_count, action_count))
    return _PairRows(state_count, action_count, pairs, rewards)


def _read_product_rows(probabilities: Any, rewards: Any, layout: Layout | None) -> _PairRows:
    """Read arrays that have an entry for every combination of a state and an action."""
    shape, reward_shape = _get_shape(probabilities), _get_shape(rewards)
    shape_error = ValueError(f"their shapes are {shape} and {reward_shape}")
    if len(shape) not in (2, 3) or 0 in shape:
        raise shape_error
    state_count, action_count = shape[-1], int(np.prod(shape[:-1])) // shape[-1]
    check_table_size(state_count, action_count)
    is_action_first = (layout or _infer_layout(probabilities, shape)) == "action-first"
    leading_shape = (action_count, state_count) if is_action_first else (state_count, action_count)
    if shape[:-1] not in (leading_shape, (state_count * action_count,)):
        raise shape_error

    pairs = np.arange(state_count * action_count)
    if is_action_first:
        pairs = pairs.reshape(state_count, action_count).T.ravel()
    if reward_shape == (*leading_shape, state_count):
        rewards = _stack_rows(rewards, len(pairs))
    elif reward_shape in ((state_count,), (state_count, action_count)):
        rewards = _stack_rows(rewards, state_count)
        rewards = rewards.toarray() if scipy.sparse.issparse(rewards) else rewards
        rewards = np.broadcast_to(rewards, (state_count, action_count)).ravel()[pairs]
    else:
        raise shape_error
    return _PairRows(state_count, action_count, pairs, rewards)


def _is_sparse_sequence(value: Any) -> bool:
    return _is_sequence(value) and any(map(scipy.sparse.issparse, value))


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object)


def _get_shape(value: Any) -> tuple[int, ...]:
    """Return the shape without copying an array, so that a size above the limit is rejected before any allocation."""
    if not (_is_sequence(value) and len(value) and np.ndim(value[0])):
        return np.shape(value)
    if len(shapes := set(map(_get_shape, value))) > 1:
        raise ValueError(f"the items of one list have the shapes {sorted(shapes)}")
    return len(value), *shapes.pop()


def _stack_rows(value: Any, row_count: int) -> Any:
    """Return `value` as one dense or sparse matrix with `row_count` rows."""
    if _is_sparse_sequence(value):
        return scipy.sparse.vstack(list(map(scipy.sparse.csr_array, value)), "csr")
    if scipy.sparse.issparse(value):
        return scipy.sparse.csr_array(value.reshape(row_count, -1))
    return np.asarray(list(value) if _is_sequence(value) else value, np.float64).reshape(row_count, -1)


def _infer_layout(probabilities: Any, shape: tuple[int, ...]) -> Layout:
    """Return the layout that `shape` implies, and log a warning if it is ambiguous."""
    if len(shape) == 2 or shape[1] != shape[2]:
        return "state-first"
    if shape[0] != shape[1] or _is_sparse_sequence(probabilities):
        return "action-first"
    if shape[0] > 1:
        logging.getLogger("qforest").warning(
            "probabilities has the ambiguous shape %s, and is read as [state, action, next_state]. Pass "
            'layout="state-first" to confirm, or layout="action-first" for [action, state, next_state].',
            shape,
        )
    return "state-first"


def _build_outcomes(rows: _PairRows, probabilities: Any, is_allowed: Flags) -> Outcomes:
    """Return the outcomes of the rows that are allowed and whose expected reward is not −inf."""
    matrix = scipy.sparse.csr_array(_stack_rows(probabilities, len(rows.pairs)))
    counts = np.diff(matrix.indptr)
    if rows.rewards.ndim == 1:
        rewards = np.repeat(rows.rewards, counts)
        is_allowed = is_allowed & (rows.rewards != -np.inf)
    else:
        row_indices = np.repeat(np.arange(len(counts)), counts)
        rewards = np.where(matrix.data == 0, 0, rows.rewards[row_indices, matrix.indices])
        is_allowed = is_allowed & ((rows.rewards == -np.inf).sum(axis=1) < rows.state_count)
        is_allowed[row_indices[rewards == -np.inf]] = False
    columns = [np.repeat(rows.pairs, counts), matrix.data, matrix.indices.astype(np.int32), rewards]
    if not is_allowed.all():
        is_kept = np.repeat(is_allowed, counts)
        columns = [column[is_kept] for column in columns]
    # An all-zero row gets one outcome of probability 0, so that validation reports its sum.
    if len(pairs := rows.pairs[is_allowed & (counts == 0)]):
        columns = [np.append(column, 0 * pairs if index else pairs) for index, column in enumerate(columns)]
    return Outcomes(*columns)
