"""Candidate splits for a rule tree, with round thresholds, and the histograms that score them."""

import itertools
from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qforest._core.arrays import Floats, Ints
from qforest._core.jit import kernel
from qforest.spaces.observations import Feature

_BIN_COUNT = 128
_MAX_PAIRED_FEATURES = 4
_PAIR_WEIGHTS = 0.25, 0.5, 1, 2, 4  # of the second feature, in standard deviations of each


class Projection(NamedTuple):
    """A feature, plus `mix` times a second one; or else 1 where a category is at `level`, or the feature `is_blank`.

    A missing value is below every threshold.
    """

    feature: int
    second: int = 0
    mix: float = 0.0
    level: int | None = None
    is_blank: bool = False

    def compute_values(self, rows: Floats) -> Floats:
        if self.is_blank:
            return np.isnan(rows[:, self.feature]).astype(np.float64)
        if self.level is not None:
            return (rows[:, self.feature] == self.level).astype(np.float64)
        if self.mix:
            return rows[:, self.feature] + self.mix * rows[:, self.second]
        return np.fmax(rows[:, self.feature], -np.inf)


class SplitTest(NamedTuple):
    projection: Projection
    threshold: float

    def evaluate_rows(self, rows: Floats) -> NDArray[np.bool_]:
        return self.projection.compute_values(rows) > self.threshold


class SplitCandidates:
    """Every split on `usable_features`, and on weighted sums of two of the first few numeric ones in `pairable`."""

    def __init__(
        self, features: Sequence[Feature], rows: Floats, usable_features: Sequence[int], pairable: Container[int]
    ) -> None:
        self.projections = _list_projections(features, rows, usable_features, pairable) or [Projection(0)]
        self.is_pair = np.array([projection.mix != 0 for projection in self.projections])
        self.thresholds = np.full((len(self.projections), _BIN_COUNT), np.inf)
        self._bins = np.empty((len(rows), len(self.projections)), np.uint8)
        for index, projection in enumerate(self.projections):
            values = projection.compute_values(rows)
            sorted_values = values[order := values.argsort()]
            thresholds = _compute_round_thresholds(drop_missing(sorted_values)) if len(usable_features) else []
            self.thresholds[index, : len(thresholds)] = thresholds
            self._bins[order, index] = np.searchsorted(thresholds, sorted_values)  # much faster on sorted values

    def sum_failing_weights(self, row_indices: Ints, weights: Floats, groups: Ints | None = None) -> Floats:
        """Return the total weight of the rows that fail each test, indexed [group, projection, threshold]."""
        groups = np.zeros_like(row_indices) if groups is None else groups
        sums = np.zeros((groups.max(initial=0) + 1, *self.thresholds.shape))
        _accumulate_histograms(self._bins, row_indices, weights, groups, sums)
        return sums

    def select_best_split(self, scores: Floats, pair_penalty: float) -> tuple[SplitTest, float] | None:
        """Return the test with the highest penalized score, and that score. A tie goes to the median threshold."""
        scores = np.where(np.isfinite(self.thresholds), scores - pair_penalty * self.is_pair[:, None], -np.inf)
        index = scores.max(axis=1).argmax()
        tied_bins = np.flatnonzero(scores[index] == scores[index].max())
        bin_index = tied_bins[len(tied_bins) // 2]
        test = SplitTest(self.projections[index], float(self.thresholds[index, bin_index]))
        return (test, float(scores[index, bin_index])) if np.isfinite(test.threshold) else None


@kernel
def _accumulate_histograms(bins: Ints, row_indices: Ints, weights: Floats, groups: Ints, sums: Floats) -> None:
    for position, row in enumerate(row_indices):
        row_bins, group_sums, weight = bins[row], sums[groups[position]], weights[position]
        for projection in range(len(row_bins)):
            group_sums[projection, row_bins[projection]] += weight
    histograms = sums.reshape(-1, _BIN_COUNT)
    for histogram in range(len(histograms)):
        total = 0.0
        for bin_index in range(_BIN_COUNT):
            total += histograms[histogram, bin_index]
            histograms[histogram, bin_index] = total


def drop_missing(values: Floats) -> Floats:
    """Return the finite values, or a single 0 if there are none."""
    is_finite = np.isfinite(values)
    return values[is_finite] if is_finite.any() else np.zeros(1)


def _list_projections(
    features: Sequence[Feature], rows: Floats, usable_features: Sequence[int], pairable: Container[int]
) -> list[Projection]:
    deviations = np.nan_to_num(rows).std(axis=0)
    numeric = [index for index in usable_features if not features[index].levels and deviations[index] > 0]
    projections = [Projection(index) for index in numeric]
    for index in (index for index in usable_features if features[index].levels):
        projections += [Projection(index, level=int(code)) for code in np.unique(drop_missing(rows[:, index]))]
    projections += [Projection(index, is_blank=True) for index in usable_features if np.isnan(rows[:, index]).any()]
    complete = [index for index in numeric if index in pairable and not features[index].may_be_blank]
    paired = [index for index in complete if len(np.unique(rows[:, index])) > 2][:_MAX_PAIRED_FEATURES]
    for first, second in itertools.combinations(paired, 2):
        mixes = sorted({float(f"{mix * deviations[first] / deviations[second]:.1g}") for mix in _PAIR_WEIGHTS})
        if features[first].codes and features[second].codes:
            mixes = [1.0]  # a sum of counts is interpretable, and a weighted sum is not
        projections += [Projection(first, second, sign * mix) for mix in mixes for sign in (1, -1)]
    return projections


def _compute_round_thresholds(sorted_values: Floats) -> list[float]:
    """Return a round number strictly between adjacent quantiles, so that rounding cannot move a row across it."""
    edges = sorted_values[np.append(True, sorted_values[1:] > sorted_values[:-1])]
    if len(edges) > _BIN_COUNT:
        edges = np.unique(sorted_values[np.linspace(0, len(sorted_values) - 1, _BIN_COUNT).astype(np.intp)])
    gaps, midpoints = np.diff(edges), (edges[:-1] + edges[1:]) / 2
    magnitudes = np.maximum(np.abs(midpoints), np.median(np.abs(edges)))  # not the maximum, which may be a sentinel
    is_distinct = gaps > 1e-12 * magnitudes  # larger than floating-point error
    digits = -np.floor(np.log10(0.9 * gaps[is_distinct])).astype(int)
    thresholds = map(round, midpoints[is_distinct].tolist(), digits.tolist(), strict=True)
    return [threshold + 0.0 for threshold in thresholds]  # adding 0 turns −0 into 0
