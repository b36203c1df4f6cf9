"""Episode boundaries: segmentation of long episodes, termination at a time limit, and the origin of the rewards."""

import dataclasses

import numpy as np

from qforest._core.arrays import Flags
from qforest._core.scaling import standardize
from qforest.datasets.dataset import OfflineDataset

_MIN_EPISODE_COUNT, _MAX_EPISODE_LENGTH = 8, 2_000
_SEGMENT_COUNT, _MAX_SEGMENT_LENGTH = 40, 200
_MIN_R_SQUARED = 0.7  # of the timestep, regressed on the features
_MAX_TESTED_ROWS = 20_000


def resolve_episode_boundaries(dataset: OfflineDataset) -> OfflineDataset:
    """Return `dataset` with episodes that cross-fitting and off-policy evaluation can use.

    Episodes that are too few for folds, or too long to stitch quickly, are split into segments.

    If episodes are truncated at one timestep that the features reveal, the last states would bootstrap only from each
    other. So if other episodes terminate, these count as terminated too. If none does, the task is continuing, and
    the policy must assume an infinite horizon.
    """
    if dataset.is_independent:
        return dataset
    horizon = int(dataset.episode_lengths.max())
    if dataset.episode_count < _MIN_EPISODE_COUNT or horizon > _MAX_EPISODE_LENGTH:
        length = int(np.clip(len(dataset) // _SEGMENT_COUNT, 5, _MAX_SEGMENT_LENGTH))
        is_first = (dataset.timesteps % length == 0) & dataset.is_decision
        return dataclasses.replace(dataset, is_first=is_first, is_segmented=True)
    is_timeout = (dataset.timesteps == horizon - 1) & dataset.is_decision & ~dataset.terminated
    if _has_equal_lengths(dataset) and is_timeout.any():  # no action changes when an episode ends
        return _terminate_rows(dataset, is_timeout, horizon)
    if not (dataset.is_frequent(is_timeout) and _is_timestep_observable(dataset)):
        return dataset
    warning = f"No episode exceeds {horizon:,} decisions, and the features reveal the timestep. "
    if not dataset.is_frequent(dataset.terminated):
        return dataclasses.replace(dataset, warning=f"{warning}If episodes terminate there, say so with --terminal.")
    warning += "So episodes are treated as terminated there."
    return _terminate_rows(dataclasses.replace(dataset, warning=warning), is_timeout, horizon)


def center_rewards(dataset: OfflineDataset, gamma: float) -> tuple[OfflineDataset, float]:
    """Return a dataset that has the same optimal policy and gains, and the amount by which its values are lower.

    If all episodes terminate at one length, a constant in the rewards changes no decision. But it makes the values
    depend on the timestep, which is noise to a model that cannot see it. So the mean reward is subtracted.
    """
    if not _has_equal_lengths(dataset):
        return dataset, 0.0
    mean, mean_discount = dataset.rewards.mean(), gamma * (1 - dataset.terminated.mean())
    return dataclasses.replace(dataset, rewards=dataset.rewards - mean), float(mean / (1 - mean_discount))


def _has_equal_lengths(dataset: OfflineDataset) -> bool:
    """Return whether all episodes have one length, and many of them terminate there."""
    return not np.ptp(dataset.episode_lengths) and dataset.is_frequent(dataset.terminated)


def _terminate_rows(dataset: OfflineDataset, rows: Flags, horizon: int) -> OfflineDataset:
    """Return `dataset` with `rows` terminal, and without the final observations that follow them."""
    return dataclasses.replace(dataset, terminated=dataset.terminated | rows).select_rows(dataset.timesteps < horizon)


def _is_timestep_observable(dataset: OfflineDataset) -> bool:
    rows = np.random.default_rng(0).permutation(len(dataset))[:_MAX_TESTED_ROWS]
    x = standardize(np.nan_to_num(dataset.features[rows]))
    targets = dataset.timesteps[rows] - dataset.timesteps[rows].mean()
    residual_variance = np.sum((targets - x @ np.linalg.lstsq(x, targets)[0]) ** 2) / max(len(x) - x.shape[1], 1)
    return bool(residual_variance < (1 - _MIN_R_SQUARED) * targets.var())
