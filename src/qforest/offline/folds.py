"""The folds of cross-fitting. An episode and its duplicates are one sample, and share a fold."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import polars as pl

from qforest._core.arrays import Flags, Floats, Ints
from qforest._core.rng import derive_seed_sequence
from qforest.datasets.dataset import OfflineDataset

FOLD_COUNT = 4

_MAX_BATCHES = 4_096  # a variance from this many sums has a relative error of 2%
_MIN_DISTINCT_EPISODES, _MIN_DISTINCT_ROWS = 8, 200
_MAX_SHARED_PREFIX_RATIO = 0.2  # episodes that share only their first half, per duplicated episode
_PREDICTION_ROWS = 2**16  # bounds the memory of a design matrix


class Folds:
    """A random partition of a dataset's episodes into folds, and into smaller batches that are independent."""

    def __init__(self, dataset: OfflineDataset, seed: int) -> None:
        groups, rng = group_duplicate_episodes(dataset), np.random.default_rng(derive_seed_sequence(seed, "folds"))
        self._batches = rng.permutation(groups.max() + 1)[groups] % _MAX_BATCHES  # by episode
        self.indices = (self._batches % FOLD_COUNT)[dataset.episode_indices]  # by row
        self.shuffled_rows = rng.permutation(np.flatnonzero(dataset.is_transition))  # any prefix is a random sample

    def __iter__(self) -> Iterator[Flags]:
        """Yield the held-out rows of each fold."""
        return (self.indices == fold for fold in range(FOLD_COUNT))

    def split_sample(self, max_rows: int) -> Iterator[tuple[Ints, Ints]]:
        """Yield each fold's training rows and held-out rows, among a sample of at most `max_rows` transitions."""
        rows = self.shuffled_rows[:max_rows]
        return ((rows[self.indices[rows] != fold], rows[self.indices[rows] == fold]) for fold in range(FOLD_COUNT))

    def predict_held_out[Model](
        self, models: Iterable[Model], predict: Callable[[Model, Ints], Floats], output_count: int
    ) -> Floats:
        """Return [row, output], where `predict(model, rows)` is called with the model that excludes those rows."""
        predictions = np.empty((len(self.indices), output_count), np.float32)
        for model, is_held_out in zip(models, self, strict=True):
            rows = np.flatnonzero(is_held_out)
            for start in range(0, len(rows), _PREDICTION_ROWS):
                chunk = rows[start : start + _PREDICTION_ROWS]
                predictions[chunk] = predict(model, chunk)
        return predictions

    def sum_by_batch(self, episode_values: Floats) -> Floats:
        return np.bincount(self._batches, episode_values)


def group_duplicate_episodes(dataset: OfflineDataset) -> Ints:
    """Return a group index for each episode, which its duplicates share.

    Duplicates must share a fold, or they would leak into its test set. If episodes are equal by chance, many others
    share a prefix and then diverge. Each episode is then its own group.
    """
    timesteps, lengths = dataset.timesteps, dataset.episode_lengths
    states = _hash_rows(timesteps, *dataset.features.T)
    outcomes = _hash_rows(timesteps, dataset.action_indices, dataset.rewards)
    midpoints = (lengths // 2)[dataset.episode_indices]
    prefixes = dataset.sum_by_episode(states * (timesteps <= midpoints) + outcomes * (timesteps < midpoints))
    _, distinct, groups, counts = np.unique_all(dataset.sum_by_episode(states + outcomes))
    has_duplicates = len(distinct) - len(np.unique(prefixes)) < _MAX_SHARED_PREFIX_RATIO * np.sum(counts > 1)
    if has_duplicates and len(distinct) >= _MIN_DISTINCT_EPISODES and lengths[distinct].sum() >= _MIN_DISTINCT_ROWS:
        return distinct.argsort().argsort()[groups]
    return np.arange(dataset.episode_count)


def _hash_rows(*columns: np.ndarray) -> Ints:
    return pl.DataFrame(list(columns)).hash_rows().to_numpy()
