"""Rank tests with exact p-values, conditional on the ties (Streitberg and Röhmel's shift algorithm).

With ties, SciPy uses a normal approximation, whose p-values are far too small for few or mostly equal scores.
"""

import numpy as np
from scipy import stats

from qforest._core.arrays import Floats, Ints

_MAX_OPERATIONS = 10**8  # an exact test that needs more has a sample large enough for the normal approximation


def compute_mann_whitney(first: Floats, second: Floats, *, two_sided: bool) -> tuple[float, float]:
    """Return U of `first`, and the p-value for the alternative that it is larger or, if `two_sided`, different."""
    ranks = _compute_doubled_ranks(np.concatenate([first, second]))
    statistic = float(ranks[: len(first)].sum() - len(first) * (len(first) + 1)) / 2
    # Enumerate the smaller sample. Reversing the ranks keeps the direction of the alternative.
    ranks = ranks if len(first) <= len(second) else 2 * (len(ranks) + 1) - ranks[::-1]
    sample_size, modal_rank = min(len(first), len(second)), np.bincount(ranks).argmax()
    # The largest group of ties is handled in closed form, so a large sample that is mostly at the maximum is exact.
    other_ranks = ranks[ranks != modal_rank]
    max_count = min(sample_size, len(other_ranks))
    max_sum = max_count * int(ranks.max())
    if len(other_ranks) * max_count * max_sum > _MAX_OPERATIONS:
        p_value = stats.mannwhitneyu(first, second, alternative="two-sided" if two_sided else "greater").pvalue
        return statistic, float(p_value)
    subset_counts = np.zeros((max_count + 1, max_sum + 1))  # subsets of `other_ranks`, by size and rank sum
    subset_counts[0, 0] = 1
    for rank in other_ranks:
        subset_counts[1:, rank:] += subset_counts[:-1, :-rank]
    counts = np.arange(max_count + 1)[:, None]
    count_probabilities = stats.hypergeom.pmf(counts, len(ranks), len(other_ranks), sample_size)
    probabilities = count_probabilities * subset_counts / subset_counts.sum(axis=1, keepdims=True)
    rank_sums = np.arange(max_sum + 1) + (sample_size - counts) * modal_rank
    return statistic, _sum_tails(probabilities, rank_sums - ranks[:sample_size].sum(), two_sided)


def compute_signed_rank(differences: Floats, *, two_sided: bool) -> tuple[float, float]:
    """Return Wilcoxon's sum of signed ranks, and the p-value for positive or, if `two_sided`, nonzero differences."""
    differences = differences[differences != 0]
    ranks = _compute_doubled_ranks(np.abs(differences))
    statistic = float(ranks @ np.sign(differences)) / 2
    if len(ranks) * int(ranks.sum()) > _MAX_OPERATIONS:
        p_value = stats.wilcoxon(differences, alternative="two-sided" if two_sided else "greater").pvalue
        return statistic, float(p_value)
    probabilities = np.zeros(ranks.sum() + 1)  # indexed by the rank sum of the positive differences
    probabilities[0] = 0.5 ** len(ranks)
    for rank in ranks:
        probabilities[rank:] += probabilities[:-rank]
    excesses = np.arange(len(probabilities)) - ranks[differences > 0].sum()
    return statistic, _sum_tails(probabilities, excesses, two_sided)


def _compute_doubled_ranks(values: Floats) -> Ints:
    """Return twice the midranks, which are integers."""
    return (2 * stats.rankdata(values)).astype(np.int64)


def _sum_tails(probabilities: Floats, excesses: Ints, two_sided: bool) -> float:
    """Return the p-value, given each outcome's probability and the excess of its statistic over the observed one."""
    upper, lower = probabilities[excesses >= 0].sum(), probabilities[excesses <= 0].sum()
    return min(float(2 * min(upper, lower) if two_sided else upper), 1.0)
