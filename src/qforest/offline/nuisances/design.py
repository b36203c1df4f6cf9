"""The inputs of the one-step models: quantile bins for trees, and a polynomial basis for linear models."""

import numpy as np

from qforest._core.arrays import Floats, Ints
from qforest.forest.frozen import FrozenForest

_MAX_EDGES, _MAX_SAMPLED_ROWS = 255, 20_000
_MAX_DEGREE, _MAX_POLYNOMIALS = 4, 128
_MAX_STANDARD_SCORE = 5


class Design:
    """Transforms the columns of `x`, by statistics of the sample `rows`. Ranks make the models robust to outliers."""

    def __init__(self, x: Floats, rows: Ints) -> None:
        self.x = x if x.shape[1] else np.zeros((len(x), 1), np.float32)  # scikit-learn requires a column
        sample = self.x[rows[:_MAX_SAMPLED_ROWS]]
        self.center, self.scale = sample.mean(axis=0, dtype=np.float64), sample.std(axis=0, dtype=np.float64)
        self.scale[np.ptp(sample, axis=0) == 0] = np.inf
        self._edges = list(map(_compute_bin_edges, sample.T))
        self.bins = np.column_stack(
            [edges.searchsorted(column).astype(np.uint8) for edges, column in zip(self._edges, self.x.T, strict=True)]
        )
        self._edge_counts = np.array(list(map(len, self._edges)))
        self._expanded_columns = np.flatnonzero(self._edge_counts > 1)[: _MAX_POLYNOMIALS // 2]
        self._degree = min(_MAX_POLYNOMIALS // max(len(self._expanded_columns), 1), _MAX_DEGREE)

    def standardize_rows(self, rows: Ints) -> Floats:
        return (self.x[rows] - self.center) / self.scale

    def expand_rows(self, rows: Ints) -> Floats:
        """Return the clipped standard scores, and Legendre polynomials of the ranks of each column with 3+ values."""
        ranks = 2.0 * self.bins[rows][:, self._expanded_columns] / self._edge_counts[self._expanded_columns] - 1
        polynomials = np.polynomial.legendre.legvander(ranks, self._degree)[:, :, 1:].reshape(len(rows), -1)
        return np.hstack([self.standardize_rows(rows).clip(-_MAX_STANDARD_SCORE, _MAX_STANDARD_SCORE), polynomials])

    def convert_thresholds(self, forest: FrozenForest) -> FrozenForest:
        """Convert the thresholds of a `forest` that was fitted to `bins` to the units of `x`, and return it."""
        nodes, starts = forest.trees.nodes, self._edge_counts.cumsum() - self._edge_counts
        is_branch = nodes["child"] > 0
        indices = starts[nodes["first"][is_branch]] + nodes["threshold"][is_branch].astype(int)
        nodes["threshold"][is_branch] = np.concatenate(self._edges)[indices]
        return forest


def _compute_bin_edges(values: Floats) -> Floats:
    """Return midpoints between adjacent distinct values: all of them, or else those above evenly spaced quantiles."""
    distinct, counts = np.unique(values, return_counts=True)
    midpoints = distinct[:-1] / 2 + distinct[1:] / 2
    if len(midpoints) <= _MAX_EDGES:
        return midpoints
    indices = counts.cumsum().searchsorted(np.linspace(0, len(values), _MAX_EDGES + 2)[1:-1])
    return midpoints[np.unique(indices.clip(max=len(midpoints) - 1))]
