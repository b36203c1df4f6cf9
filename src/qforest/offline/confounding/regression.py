"""Sparse regressions on the state and the action. A confounder is tested and estimated on their residuals."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg
from scipy.sparse import csr_array
from sklearn.ensemble import ExtraTreesRegressor

from qforest._core.arrays import Flags, Floats, Ints
from qforest._core.scaling import standardize
from qforest.datasets.dataset import OfflineDataset

_TREE_COUNT, _MAX_LEAVES, _MIN_LEAF_ROWS, _MAX_TREE_ROWS = 4, 32, 50, 10_000
_LINEAR_FEATURE_COUNT = 4
_MAX_ACTION_BUCKETS = 8
_MAX_STANDARD_SCORE = 5
_BATCH_ROWS = 2**16


class Term(NamedTuple):
    """A block of a design matrix. Each row has its entry of `values` in the column of its group."""

    groups: Ints
    values: Floats | float = 1.0
    min_width: int = 0


def build_design(terms: Sequence[Term]) -> csr_array:
    """Return the blocks of `terms` side by side. `scipy.sparse.hstack` would need three times the memory."""
    shape, width = (len(terms[0].groups), len(terms)), 0
    columns, values = np.empty(shape, np.int32), np.empty(shape)
    for index, term in enumerate(terms):
        columns[:, index], values[:, index] = term.groups + np.int32(width), term.values
        width += max(int(term.groups.max()) + 1, term.min_width)
    row_starts = np.arange(0, values.size + 1, len(terms), dtype=np.int32)
    return csr_array((values.ravel(), columns.ravel(), row_starts), (shape[0], width))


def multiply_designs(left: csr_array, right: csr_array) -> csr_array:
    """Return `left.T @ right`. SciPy copies an operand to transpose it, so the rows are taken in batches."""
    batches = (slice(start, start + _BATCH_ROWS) for start in range(0, left.shape[0], _BATCH_ROWS))
    return sum(left[rows].T @ right[rows] for rows in batches)


def encode_actions(dataset: OfflineDataset) -> Flags:
    """Return the logged actions as one-hot [transition, bucket]."""
    buckets = find_buckets(dataset, dataset.action_indices[dataset.is_transition])
    return buckets[:, None] == np.arange(min(dataset.actions.count, _MAX_ACTION_BUCKETS))


def find_buckets(dataset: OfflineDataset, actions: Ints) -> Ints:
    """Return the bucket of each action index. Adjacent actions share one if there are over _MAX_ACTION_BUCKETS."""
    return actions * min(dataset.actions.count, _MAX_ACTION_BUCKETS) // dataset.actions.count


class _Ridge:
    """Least squares with a unit penalty, so that an effect that is collinear with the groups is attributed to them."""

    def __init__(self, design: csr_array) -> None:
        self.design = design
        self.factor = scipy.linalg.cho_factor(multiply_designs(design, design).toarray() + np.eye(design.shape[1]))

    def compute_residuals(self, targets: Floats) -> Floats:
        return targets - self.design @ scipy.linalg.cho_solve(self.factor, self.design.T @ targets)


class StateRegression:
    """Regressions of the action on the features, and of the target on both, with tree leaves and linear terms."""

    def __init__(self, dataset: OfflineDataset, actions: Flags, targets: Floats, group_names: Sequence[str]) -> None:
        """The target's model omits the features in `group_names`, whose leaves are collinear with the fixed effects."""
        rows, buckets, bucket_count = dataset.is_transition, actions.argmax(axis=1).astype(np.int16), actions.shape[1]
        self.targets, self.actions = targets - targets.mean(), actions
        columns = [standardize(dataset.features[rows, index]) for index in np.argsort(dataset.observations.names)]
        x = np.stack(columns or [np.zeros(len(targets))], axis=1, dtype=np.float32)  # scikit-learn requires a column
        state_terms = _build_state_terms(x, actions, targets)
        self.action_residuals = _Ridge(build_design(state_terms)).compute_residuals(actions - actions.mean(axis=0))
        if group_names:
            x[:, np.isin(sorted(dataset.observations.names), group_names)] = 0
            state_terms = _build_state_terms(x, actions, targets)
        interactions = [Term(term.groups * bucket_count + buckets, term.values) for term in state_terms]
        self.outcome_model = _Ridge(build_design([*state_terms, Term(dataset.action_indices[rows]), *interactions]))
        self.target_residuals = self.outcome_model.compute_residuals(self.targets)


def _build_state_terms(x: Floats, actions: Flags, targets: Floats) -> list[Term]:
    """Return a term for the leaves of each of a few trees, and a linear one for each of the most important columns."""
    sample = np.random.default_rng(0).permutation(len(x))[:_MAX_TREE_ROWS]
    trees = ExtraTreesRegressor(
        _TREE_COUNT, max_leaf_nodes=_MAX_LEAVES, min_samples_leaf=_MIN_LEAF_ROWS, random_state=0
    ).fit(x[sample], np.column_stack([standardize(targets[sample]), 2 * actions[sample]]))
    leaves = ((tree.tree_.children_left < 0).cumsum(dtype=np.int16)[tree.apply(x)] - 1 for tree in trees)
    linear = x[:, np.argsort(-trees.feature_importances_, kind="stable")[:_LINEAR_FEATURE_COUNT]]
    linear = linear.clip(-_MAX_STANDARD_SCORE, _MAX_STANDARD_SCORE)
    return [*map(Term, leaves), *(Term(np.zeros(len(x), np.int16), column) for column in linear.T)]
