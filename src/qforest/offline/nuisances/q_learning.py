"""The value model of an episodic log: pessimistic Q-learning under support constraints, cross-fitted."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qforest._core.arrays import Flags, Floats, Ints
from qforest._core.rng import derive_seed_sequence
from qforest.agents.forest_q.settings import ForestQSettings
from qforest.datasets.dataset import OfflineDataset
from qforest.forest.frozen import FrozenForest
from qforest.forest.trees import NODE_INDEX_DTYPE, TreeStore, count_used_slots
from qforest.offline.behavior_cloning import BehaviorClone
from qforest.offline.behavior_features import find_behavior_features
from qforest.offline.folds import FOLD_COUNT, Folds
from qforest.offline.freezing import average_forests
from qforest.offline.inputs import PolicyInputs
from qforest.offline.kernels import average_over_trees, count_leaf_actions
from qforest.offline.nuisances.forest_q import OfflineForestQ
from qforest.offline.nuisances.outcome import CrossFittedModel
from qforest.policy import Policy

# Smaller step sizes and fewer leaves than online, because no new data will correct overfitting. Every setting that
# `OfflineForestQ` reads is listed, so the online defaults have no effect here.
_HYPERPARAMETERS = {
    "trees": 12,
    "max_leaves": 512,
    "memory_mb": 512.0,
    "screening": True,
    "split_after": 64,
    "split_growth": 1.3,
    "split_spread": 1,
    "tests": 16,
    "contrastive_tests": False,  # they would favor continuous noise over categories
    "oblique": 0.5,
    "variance_floor": 0.12,
    "step_size": 0.02,
    "shared_step_size": 0.07,
    "trace_decay": 0.6,
    "gap_penalty": 0.2,
    "replay_ratio": 32,
    "train_every": 32,
    "recent": 0,
    "regularization": False,
}
_PESSIMISM = 1.2  # the penalty in a leaf, in deviations of the action's TD errors, times √(its sample count + 1)
_NO_SAMPLE_PENALTY = 2.5  # added to that in a leaf with no sample of the action
_PESSIMISM_DECAY_ROWS = 8_000  # with more rows, the full penalty lowers the return
_GROWTH_STAGES, _STAGE_COUNT = 8, 16  # the remaining stages average the weights
_PROGRESS_STAGES = _STAGE_COUNT * (FOLD_COUNT + 1)  # the rest of a fit takes about as long as a fold
_GROWTH_SAMPLE_FACTOR = 450  # the trees grow from this many samples times the fourth root of the row count
_MAX_TRAINING_ROWS = 250_000
_MIN_REPLAY_SAMPLES, _MAX_REPLAY_SAMPLES, _EPOCH_COUNT = 200_000, 1_000_000, 8
_ACTION_SPLIT_WEIGHT = 0.6  # of the logged action in the split criterion, relative to the TD error
_TOP_COLUMN_COUNT = 6
_MATCHING_TREE_RANGE, _MAX_MATCHING_ENTRIES = (2, 8), 2_500_000  # the entries are the rows times the trees
# Per-action slopes are noisy, and the maximum of many noisy linear models extrapolates badly. So they are shrunk, by
# half when the row count is this times the cube of the action count.
_SLOPE_SHRINKAGE_ROWS = 18
_EFFECTIVE_HORIZON_RANGE = 20, 100


class StatePartition(NamedTuple):
    """Which rows of a dataset are similar."""

    slots: Ints  # [row, tree]: the leaves in a few trees of the Q-function
    top_columns: Floats  # [row, column]: the values of the columns that it splits on most often
    has_support: Flags  # [row, action]: whether it is within its bounds, and was taken in a leaf of the behavior clone
    propensities: Floats  # of each row's logged action: from the log, or else its frequency in those leaves


class QLearner:
    """Fits a forest without each fold. `on_progress` receives the completed fraction of a call of `fit_q_model`."""

    def __init__(
        self, inputs: PolicyInputs, folds: Folds, gamma: float, seed: int, on_progress: Callable[[float], None]
    ) -> None:
        self._inputs, self._folds, self._on_progress, self._completed_stages = inputs, folds, on_progress, 0
        self._settings = ForestQSettings.from_mapping(_HYPERPARAMETERS | {"gamma": gamma})
        self.gamma, self._rng = gamma, np.random.default_rng(derive_seed_sequence(seed, "fitting"))

    def fit_q_model(self, dataset: OfflineDataset) -> CrossFittedModel:
        """Return the model of `dataset`. A held-out value is −∞ outside the support bounds of its fold."""
        self._completed_stages, masks = 0, dataset.action_masks
        forests, policies = zip(
            *(self._fit_fold(dataset, self._sample_episodes(dataset, ~rows)) for rows in self._folds), strict=True
        )
        values = self._folds.predict_held_out(
            policies, lambda policy, rows: policy.values(dataset.features[rows], masks[rows]), dataset.actions.count
        )
        return CrossFittedModel(average_forests(forests), values, 1 - self._settings.gap_penalty)

    def _sample_episodes(self, dataset: OfflineDataset, rows: Flags) -> Flags:
        """Return `rows`, or a sample of their episodes with about _MAX_TRAINING_ROWS. Each fold draws its own."""
        if (fraction := _MAX_TRAINING_ROWS / rows.sum()) >= 1:
            return rows
        return rows & (self._rng.random(dataset.episode_count) < fraction)[dataset.episode_indices]

    def _fit_fold(self, dataset: OfflineDataset, rows: Flags) -> tuple[FrozenForest, Policy]:
        """Run Q-learning on `rows`, with an uncertainty penalty on each value, in the backups and in the result."""
        dataset, (bounds, x, action_masks) = dataset.select_rows(rows), self._inputs.compute_support(rows)
        row_count, action_count, seed = len(dataset), dataset.actions.count, int(self._rng.integers(2**31))
        agent = OfflineForestQ(self._settings, self._inputs.sorted_columns, x, dataset, action_masks, seed)
        agent.screen_features(find_behavior_features(x, dataset.action_indices, action_count))
        growth_rows = self._rng.permutation(np.flatnonzero(dataset.is_transition))
        growth_rows = np.resize(growth_rows, int(_GROWTH_SAMPLE_FACTOR * row_count**0.25))
        pessimism = _PESSIMISM * min(_PESSIMISM_DECAY_ROWS / row_count, 1) ** 0.2
        replay_count = int(np.clip(_EPOCH_COUNT * row_count, _MIN_REPLAY_SAMPLES, _MAX_REPLAY_SAMPLES)) // _STAGE_COUNT
        leaves = np.zeros((row_count, len(agent.trees.sizes)), NODE_INDEX_DTYPE)
        for stage in range(_STAGE_COUNT):
            if is_growing := stage < _GROWTH_STAGES:
                self._grow_trees(agent, growth_rows[stage::_GROWTH_STAGES], dataset)
            if is_growing and (stage % 2 or not stage):
                slots, counts = _count_samples(agent.trees, x, dataset, leaves)
                penalties = (pessimism / np.sqrt(counts + 1) + _NO_SAMPLE_PENALTY * (counts == 0)).astype(np.float32)
                row_penalties = average_over_trees(slots, penalties)
            deviations = agent.compute_residual_deviations()
            agent.shrink_slopes(row_count / (row_count + _SLOPE_SHRINKAGE_ROWS * action_count**3))
            agent.replay_transitions(replay_count, deviations * row_penalties, should_average=not is_growing)
            self._completed_stages += 1
            self._on_progress(self._completed_stages / _PROGRESS_STAGES)
        forest = agent.freeze_forest()
        forest.intercepts[:] -= deviations * penalties / slots.shape[1]
        return forest, self._inputs.make_policy("fit", forest, bounds)

    def _grow_trees(self, agent: OfflineForestQ, rows: Ints, dataset: OfflineDataset) -> None:
        """Grow splits that also separate the logged actions, so that the sample counts measure support.

        A random offset for each action has the effect of the Gini criterion.
        """
        for batch in np.array_split(rows, 4):
            offsets = self._rng.normal(size=dataset.actions.count)
            deviation = offsets[dataset.action_indices[batch]].std() or np.inf
            agent.grow_trees(batch, _ACTION_SPLIT_WEIGHT * offsets / deviation)


def partition_states(
    dataset: OfflineDataset, inputs: PolicyInputs, q_model: CrossFittedModel, clone: BehaviorClone
) -> StatePartition:
    (nodes, sizes), x = q_model.forest.trees, inputs.support.x
    tree_count = np.clip(_MAX_MATCHING_ENTRIES // len(x), *_MATCHING_TREE_RANGE)
    trees = TreeStore(nodes[:, :tree_count].copy(), sizes[:tree_count])
    ranking = np.argsort(-np.bincount(nodes["first"][nodes["child"] > 0], minlength=x.shape[1]), kind="stable")
    clone_slots, counts = _count_samples(clone.trees, x, dataset)
    frequencies = average_over_trees(clone_slots, counts / counts.sum(axis=2, keepdims=True).clip(1))
    is_logged = dataset.action_indices[:, None] == np.arange(dataset.actions.count)
    has_support = (frequencies > 0) & (inputs.support.action_masks | is_logged)
    if (propensities := dataset.propensities) is None:  # the leaves of a clone that predicts nothing only fit noise
        logged_frequencies = frequencies[np.arange(len(x)), dataset.action_indices]
        propensities = np.where(dataset.is_decision & clone.is_predictive, logged_frequencies, 1)
    return StatePartition(
        _count_samples(trees, x, dataset)[0], x[:, ranking[:_TOP_COLUMN_COUNT]], has_support, propensities
    )


def _count_samples(
    trees: TreeStore, x: Floats, dataset: OfflineDataset, leaves: Ints | None = None
) -> tuple[Ints, Floats]:
    """Return the leaf slots as [row, tree], and the counts of the logged actions as [slot, tree, action].

    The descent starts from `leaves` [row, tree] and updates them, or else starts from the roots.
    """
    leaves = np.zeros((len(x), len(trees.sizes)), NODE_INDEX_DTYPE) if leaves is None else leaves
    counts = np.zeros((count_used_slots(trees), len(trees.sizes), dataset.actions.count), np.float32)
    return count_leaf_actions(trees, x, dataset.action_indices, leaves, counts), counts


def compute_default_gamma(dataset: OfflineDataset) -> float:
    """Return a discount for half the mean episode length if episodes terminate. Otherwise that only adds variance.

    If episodes are short and all terminate, a discount would only favor ending them sooner or later.
    """
    (shortest, longest), mean_length = _EFFECTIVE_HORIZON_RANGE, float(dataset.episode_lengths.mean())
    if mean_length <= shortest and dataset.terminated[dataset.is_last].all():
        return 1 - 1 / longest
    return 1 - 1 / float(np.clip(mean_length / 2 * dataset.terminated.any(), shortest, longest))
