"""Empirical Bayes smoothing of a counted model, toward the outcomes of all actions in the same state.

Planning on raw frequencies favors the rarely tried actions whose few outcomes were good by chance.
"""

import numpy as np
from scipy.sparse import csr_array, diags_array, eye_array, kron

from qforest._core.arrays import Ints

_MAX_PRIOR_COUNT = 20.0  # actions with equal transitions can still differ in their rewards


def estimate_prior_count(counts: csr_array, action_count: int) -> float:
    """Return the concentration k of a Dirichlet prior on the outcomes of a state's actions, by the method of moments.

    `counts` is indexed [state-action pair, outcome]. Two samples of different actions agree with some probability c,
    and two of one action with probability (1 + k c) / (1 + k). So k is 0 on a deterministic problem.
    """
    counts = counts.astype(np.float64)
    state_counts = _sum_over_actions(counts, action_count)
    same_agreements, same_total = _count_sample_pairs(counts)
    all_agreements, all_total = _count_sample_pairs(state_counts)
    if same_agreements == same_total or all_total == same_total:
        return 0.0
    within, between = same_agreements / same_total, (all_agreements - same_agreements) / (all_total - same_total)
    return min((1 - within) / (within - between), _MAX_PRIOR_COUNT) if within > between else _MAX_PRIOR_COUNT


def compute_posterior_means(sums: csr_array, visit_counts: Ints, prior_count: float) -> csr_array:
    """Return `sums` [state-action pair, column] as means, with `prior_count` extra samples of the state's mean.

    `visit_counts` is indexed [state, action]. A pair that was never visited keeps a row of zeros.
    """
    action_count, pair_counts = visit_counts.shape[1], visit_counts.ravel()
    if prior_count:
        state_means = diags_array(1 / visit_counts.sum(axis=1).clip(1)) @ _sum_over_actions(sums, action_count)
        sums = sums + prior_count * state_means.tocsr()[np.arange(len(pair_counts)) // action_count]
    return csr_array(diags_array((pair_counts > 0) / (pair_counts + prior_count).clip(1)) @ sums)


def _sum_over_actions(rows: csr_array, action_count: int) -> csr_array:
    return csr_array(kron(eye_array(rows.shape[0] // action_count), np.ones((1, action_count))) @ rows)


def _count_sample_pairs(counts: csr_array) -> tuple[float, float]:
    """Return the number of ordered pairs of samples within a row that have the same outcome, and the number of all."""
    totals = counts.sum(axis=1)
    return float(counts.data @ (counts.data - 1)), float(totals @ (totals - 1))
