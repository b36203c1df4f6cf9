"""A policy's trajectories as a Markov chain over logged transitions (Fonteneau et al., 2013).

Each state is matched with similar rows that took the policy's action, and continues from their next states.
"""

import numpy as np
from scipy.sparse import csr_array
from sklearn.preprocessing import normalize

from qforest._core.arrays import Floats, Ints
from qforest.datasets.column_values import factorize
from qforest.datasets.dataset import OfflineDataset

EFFECTIVE_HORIZON = 20  # in steps, for the value correction and for the influence terms


class MatchedChain:
    """The chain of the policy that takes `actions`. Its states are cells, which are far fewer than the rows.

    Parameters
    ----------
    slots
        Each row's leaves, as [row, tree]. Rows that share one are similar.
    row_weights
        The relative probability of drawing each transition of a cell.

    Attributes
    ----------
    weights
        The expected number of times that an episode uses each row's transition.
    occupancy
        The fraction of the policy's decisions that it makes in each row's state.
    """

    def __init__(self, dataset: OfflineDataset, slots: Ints, actions: Ints, row_weights: Floats) -> None:
        self._dataset, self._initial = dataset, dataset.is_first * dataset.weights / dataset.episode_count
        self._to_cells, self._to_rows = to_cells, to_rows = _match_transitions(dataset, slots, actions, row_weights)
        rows, probabilities = to_rows.indices, to_rows.data * ~dataset.terminated[to_rows.indices]
        to_next_rows = csr_array((probabilities, (rows + 1) % len(dataset), to_rows.indptr), to_rows.shape)
        self._transitions = to_next_rows @ to_cells  # [cell, next cell]

        distribution, predecessors = self._initial @ to_cells, self._transitions.T
        visited, continued = np.zeros((2, len(distribution)))
        for survival_rate in _estimate_censoring_survival(dataset):
            visited, continued = visited + distribution, continued + survival_rate * distribution
            distribution = survival_rate * (predecessors @ distribution)
        self.weights, self._truncation_weights = visited @ to_rows, (visited - continued) @ to_rows
        visits = self._initial + continued @ to_next_rows
        self.occupancy = visits / visits.sum()

    def compute_return(self, values: Floats) -> float:
        """Return the mean initial value plus the expected sum of the TD errors, less the value after a truncation."""
        truncated_value = self._truncation_weights @ self._dataset.get_next_values(values)
        return float(self._initial @ values + self.weights @ self._compute_td_errors(values) - truncated_value)

    def compute_influences(self, values: Floats) -> Floats:
        """Return each episode's influence on `compute_return(values)`."""
        dataset, weights, td_errors = self._dataset, self.weights, self._compute_td_errors(values)
        # The error of `values` from the middle of an episode on. They ignore its end, which matters if that is near.
        horizon = int(dataset.episode_lengths.max())
        final_errors = -values * (horizon // 2 <= EFFECTIVE_HORIZON)
        cell_td_errors = self._to_rows @ td_errors
        cell_errors = cell_td_errors + self._to_rows @ dataset.get_next_values(final_errors)
        for _ in range(min((horizon + 1) // 2, EFFECTIVE_HORIZON) - 1):
            cell_errors = cell_td_errors + self._transitions @ cell_errors
        next_errors = dataset.get_next_values(value_errors := self._to_cells @ cell_errors)
        residuals = td_errors - weights @ td_errors / weights.sum()
        residuals += next_errors - self._to_cells @ (self._to_rows @ next_errors)
        initial_values, initial_weights = (values + value_errors)[dataset.is_first], dataset.weights[dataset.is_first]
        initial_terms = initial_weights * (initial_values - np.average(initial_values, weights=initial_weights))
        return dataset.episode_count * dataset.sum_by_episode(weights * residuals) + initial_terms

    def _compute_td_errors(self, values: Floats) -> Floats:
        dataset = self._dataset
        return np.where(dataset.is_transition, dataset.rewards + dataset.get_next_values(values) - values, 0)


def _estimate_censoring_survival(dataset: OfflineDataset) -> Floats:
    """Return, by step, the probability that an episode is not truncated there (Kaplan and Meier's estimate)."""
    lengths, terminated = dataset.episode_lengths, dataset.terminated[dataset.is_last]
    at_risk = np.bincount(lengths)[::-1].cumsum()[::-1] - np.bincount(lengths, terminated)
    survival_rates = 1 - np.bincount(lengths, ~terminated) / np.maximum(at_risk, 1)
    return np.append(survival_rates[1:-1], 0)


def _match_transitions(
    dataset: OfflineDataset, slots: Ints, actions: Ints, weights: Floats
) -> tuple[csr_array, csr_array]:
    """Return [row, cell] and [cell, row], whose product is the probability that row i is matched with row j.

    A cell is a leaf and an action, and holds the transitions there whose logged action agrees with `actions`. A row
    draws one of its nonempty cells, and then a transition by `weights`. If all are empty, it draws any transition in
    its leaves. Under a fixed horizon a cell holds one timestep, so that stitched episodes have the right length.
    """
    (row_count, tree_count), action_count = slots.shape, dataset.actions.count
    leaves = (slots.astype(np.int32) * tree_count + np.arange(tree_count, dtype=np.int32)) * (action_count + 1)
    cells: Ints = np.stack([leaves + actions[:, None] % (action_count + 1), leaves + action_count], dtype=np.int32)
    if dataset.has_fixed_horizon:
        cells = factorize(cells * np.int64(row_count) + dataset.timesteps[:, None])
    (exact, fallback), shape = cells, (row_count, int(cells.max()) + 1)

    def encode_cells(cells: Ints, entries: Floats) -> csr_array:
        """Return [row, cell], with the nonzero `entries` at `cells`. Both are [row, tree]."""
        is_stored = np.broadcast_to(entries != 0, cells.shape)
        row_starts = np.append(0, is_stored.sum(axis=1).cumsum()).astype(np.int32)
        stored = np.broadcast_to(entries, cells.shape)[is_stored]
        return csr_array((stored, cells[is_stored].astype(np.int32), row_starts), shape)

    weights = (weights * dataset.is_transition)[:, None]
    members = encode_cells(exact, weights * (dataset.action_indices == actions)[:, None])
    is_unmatched = ~members.sum(axis=0)[exact].any(axis=1)
    members += encode_cells(fallback, weights * np.isin(fallback, fallback[is_unmatched]))
    queries = np.where(is_unmatched[:, None], fallback, exact)
    to_cells = encode_cells(queries, np.sign(members.sum(axis=0))[queries])
    return normalize(to_cells, "l1", copy=False), normalize(members.T.tocsr(), "l1", copy=False)
