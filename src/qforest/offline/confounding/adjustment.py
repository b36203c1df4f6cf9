"""Regression adjustment for confounding covariates, such as a date or a store.

The model is partially linear: target = f(features, action) + a fixed effect for each group of a covariate + an
interaction of the action with the group's propensity. The last two are subtracted from the rewards, so a learner and
an estimator see every decision as if it were made in the average group.
"""

import dataclasses
import math

import numpy as np

from qforest._core.arrays import Floats, Ints
from qforest.datasets.dataset import OfflineDataset, format_list
from qforest.offline.confounding.fixed_effects import FixedEffects, Grouping
from qforest.offline.confounding.regression import StateRegression, encode_actions, find_buckets
from qforest.offline.confounding.selection import find_group_features, select_confounders
from qforest.offline.folds import Folds

_ENCODING_PRIOR_ROWS = 5


class RegressionAdjustment:
    """Selects the confounders among the covariates and features. Its `dataset` has their effect removed from rewards.

    If no confounder is applied, that is the same object as the argument.
    """

    def __init__(self, dataset: OfflineDataset, value_changes: Floats | float = 0.0) -> None:
        """`value_changes` is γV(next state) − V(state) by row. It reveals a covariate's effect on the transitions."""
        self.dataset, self.confounders, rows = dataset, list[Grouping](), dataset.is_transition
        self._model = self._sensitivity_model = None
        if dataset.propensities is not None:  # weighting by them removes all confounding
            return
        actions = encode_actions(dataset)
        group_features = list(find_group_features(dataset, actions))
        if not (covariates := [*dataset.covariates, *group_features]):
            return
        targets = (dataset.rewards + value_changes)[rows]
        regression = StateRegression(dataset, actions, targets, [feature.name for feature in group_features])
        self.confounders = select_confounders(dataset, covariates, regression)
        if applied := [confounder for confounder in self.confounders if confounder.is_applied]:
            self._model = FixedEffects(regression, applied)
            self.dataset = dataclasses.replace(dataset, rewards=(rewards := dataset.rewards.copy()))
            rewards[rows] -= self._model.offsets
            # The last decision of a truncated episode has no offset, and counts only in the log's mean return.
            rewards[dataset.is_decision & ~rows] = rewards[rows].mean()
        if len(applied) < len(self.confounders):
            self._sensitivity_model = FixedEffects(regression, self.confounders)

    @property
    def selection_gain(self) -> float:
        """The behavior policy's return from targeting actions by group. The adjusted rewards omit it."""
        return float(self._model.offsets.sum() / self.dataset.episode_count) if self._model else 0.0

    @property
    def has_overlap(self) -> bool:
        """Whether the action varies within the groups of each applied confounder."""
        return all(confounder.has_overlap for confounder in self.confounders if confounder.is_applied)

    def compute_interaction_gains(self, actions: Ints) -> Floats | float:
        """Return, by transition, the gain of `actions` over the logged ones that the adjusted rewards omit."""
        if self._model is None:
            return 0.0
        effects, rows = self._model.interactions, np.arange(len(actions))
        target, logged = (find_buckets(self.dataset, each) for each in (actions, self.dataset.action_indices))
        return effects[rows, target] - effects[rows, logged]

    def encode_confounders(self, folds: Folds) -> Floats:
        """Return inputs for the propensity model of a one-step log: the actions of each row's groups in other folds."""
        columns = [np.empty((len(self.dataset), 0))]
        for groups in (confounder.indicators for confounder in self.confounders if confounder.is_applied):
            actions = 1.0 * encode_actions(self.dataset)
            deviations, encoded = actions - actions.mean(axis=0), np.empty(actions.shape)
            for rows in folds:
                sums, counts = groups.T @ (deviations * ~rows[:, None]), groups.T @ (1.0 * ~rows)
                encoded[rows] = (sums / (counts[:, None] + _ENCODING_PRIOR_ROWS))[groups.indices[rows]]
            columns.append(encoded[:, actions.shape[1] == 2 :])  # two columns would be redundant
        return np.hstack(columns)

    def compute_error(self, weights: Floats) -> float:
        """Return the standard error that the adjustment adds to a gain of `weights @ rewards`.

        It includes the change in the gain if the confounders that are not applied were adjusted for too.
        """
        if (model := self._sensitivity_model or self._model) is None:
            return 0.0
        weights = weights[self.dataset.is_transition]
        policy_weights = weights + 1 / self.dataset.episode_count
        change = policy_weights @ (model.offsets - (self._model.offsets if self._model else 0))
        return math.hypot(model.compute_error(weights, policy_weights), change)

    def annotate(self, dataset: OfflineDataset) -> OfflineDataset:
        """Return `dataset` with the adjustment described in its column roles and its warning."""
        applied = list(dict.fromkeys(entry.name for entry in self.confounders if entry.is_applied))
        others = list(dict.fromkeys(entry.name for entry in self.confounders if entry.name not in applied))
        determining = list(dict.fromkeys(entry.name for entry in self.confounders if not entry.has_overlap))
        sentences = [dataset.warning]
        if determining:
            sentences.append(
                f"The action hardly varies within {format_list(determining)}, so their effects cannot be separated. "
                "Name a column with --exclude if it cannot affect the outcome, or was not known before the action."
            )
        elif applied:
            sentences.append(f"The gain is adjusted for {format_list(applied).removesuffix('.')}.")
        if others and not determining:
            sentences.append(
                f"The interval allows for confounding by {format_list(others).removesuffix('.')}. Name a column with "
                "--exclude if it was not known before the action."
            )
        details = dict.fromkeys(applied, "the gain is adjusted for it")
        details |= dict.fromkeys(others, "the interval allows for confounding by it")
        roles = tuple(
            role._replace(detail="; ".join(filter(None, (role.detail, details.get(role.column)))))
            for role in dataset.column_roles
        )
        return dataclasses.replace(dataset, column_roles=roles, warning=" ".join(filter(None, sentences)))


def compute_value_changes(dataset: OfflineDataset, values: Floats, gamma: float) -> Floats:
    """Return γV(next state) − V(state) by row, less the mean drop at a fixed horizon, which no covariate causes."""
    changes = gamma * dataset.get_next_values(values) - values
    if dataset.has_fixed_horizon:
        is_end = dataset.terminated & (dataset.timesteps == dataset.episode_lengths.max() - 1)
        changes[is_end] += changes[dataset.is_transition & ~is_end].mean() - changes[is_end].mean()
    return changes
