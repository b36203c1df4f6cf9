"""The result of `fit`: the selected policy, its summary statistics, and a one-line conclusion."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from qforest._core.arrays import Flags, Floats, Ints
from qforest.datasets.dataset import OfflineDataset
from qforest.offline.candidates import CLONING, CONSTANT, Candidate, compute_mean_advantages
from qforest.offline.continuous_actions import compute_fractional_indices, uses_grid
from qforest.offline.cross_fitting import CrossFit
from qforest.offline.estimators.base import MIN_OVERLAP, Gain
from qforest.offline.evaluation import OffPolicyEstimate, convert_nan_to_none
from qforest.offline.selection import MIN_Z_SCORE, Selection
from qforest.policy import Policy

_MIN_RELIABLE_DECISIONS = 2_000
_MAX_SAMPLED_ROWS = 50_000


@dataclasses.dataclass(frozen=True, repr=False)
class FitResult:
    """A policy selection, with its dataset. A gain is per `unit`, and positive is better, for costs too."""

    policy: Policy
    selection: Selection
    candidates: list[Candidate]
    cross_fit: CrossFit

    @property
    def dataset(self) -> OfflineDataset:
        return self.cross_fit.dataset

    @property
    def gain(self) -> Gain:
        return self.selection.gain

    @property
    def selected(self) -> str:
        return self.selection.selected.kind

    @functools.cached_property
    def estimate(self) -> OffPolicyEstimate:
        return OffPolicyEstimate.from_gain(self.dataset, self.selection.selected.estimate, self.gain)

    @property
    def imitates(self) -> bool:
        """Whether the selected policy is the behavior clone."""
        return self.selected == CLONING

    @property
    def beats_constant(self) -> bool:
        """Whether the policy is a learned one, and beats each constant action that the log can evaluate."""
        constants = (each.estimate for each in self.selection.finalists if each.kind == CONSTANT)
        z_scores = (self.selection.selected.estimate.compute_z_score(each) for each in constants if each.has_overlap)
        return self.selected not in (CLONING, CONSTANT) and all(z_score > MIN_Z_SCORE for z_score in z_scores)

    @property
    def is_short(self) -> bool:
        """Whether the dataset has too few decisions for a reliable estimate."""
        return self.dataset.decision_count < _MIN_RELIABLE_DECISIONS

    @property
    def logged_return(self) -> float:
        """The behavior policy's mean reward or cost per `unit`."""
        return self.estimate.logged

    @property
    def unit(self) -> str:
        return self.dataset.unit

    @functools.cached_property
    def sampled_rows(self) -> Ints:
        """The decisions over which the policy's actions are summarized: all of them, or a sample of a long log."""
        return np.random.default_rng(0).permutation(np.flatnonzero(self.dataset.is_decision))[:_MAX_SAMPLED_ROWS]

    @property
    def sampled_weights(self) -> Floats:
        """The sampling weight of each of `sampled_rows`, scaled to a sum of 1."""
        weights = self.dataset.weights[self.sampled_rows]
        return weights / weights.sum()

    @functools.cached_property
    def policy_actions(self) -> Ints:
        """The index of the policy's action, or of its nearest bin, in each of `sampled_rows`."""
        dataset, features = self.dataset, self.dataset.features[self.sampled_rows]
        if uses_grid(dataset) and dataset.action_bins:
            values = self.policy.select_actions(features, np.ones((len(features), 0), np.bool_))[:, 0]
            indices = np.rint(compute_fractional_indices(dataset.action_bins, values))
            return indices.clip(0, dataset.actions.count - 1).astype(np.intp)
        return self.policy.select_actions(features, dataset.action_masks[self.sampled_rows])

    @property
    def departures(self) -> float:
        """The weighted fraction of the logged decisions in which the policy's action differs from the logged one."""
        is_departure = self.policy_actions != self.dataset.action_indices[self.sampled_rows]
        return float(np.average(is_departure, weights=self.dataset.weights[self.sampled_rows]))

    @functools.cached_property
    def action_summaries(self) -> list[dict[str, Any]]:
        """Each action's count and raw mean outcome, and its adjusted outcome, which is NaN if it is unknown.

        In a one-step log that is the value of always taking it, with an interval. In episodes it is the long-run
        change in the outcome from taking it once, in place of the logged action.
        """
        dataset, sign = self.dataset, -1 if self.dataset.is_cost else 1
        rows, actions, count = dataset.is_decision, dataset.logged_actions, dataset.actions.count
        totals, sums = (
            np.bincount(actions, terms[rows], count) for terms in (dataset.weights, dataset.weights * dataset.rewards)
        )
        adjusted = np.where(self._find_evaluable_actions()[:, None], self._adjust_outcomes(), np.nan)
        means, counts = sign * sums / np.where(totals > 0, totals, np.nan), np.bincount(actions, minlength=count)
        columns = dataset.actions.labels, counts.tolist(), means.tolist(), adjusted.tolist()
        return [
            {"action": label, "decisions": count, "raw": mean, "adjusted": value, "interval": sorted(bounds)}
            for label, count, mean, (value, *bounds) in zip(*columns, strict=True)
        ]

    def _adjust_outcomes(self) -> Floats:
        """Return [action, 3]: the adjusted outcome and its bounds."""
        dataset, adjusted = self.dataset, np.full((self.dataset.actions.count, 3), np.nan)
        if not dataset.is_independent:
            adjusted[:, 0] = compute_mean_advantages(self.cross_fit) * (-1 if dataset.is_cost else 1)
            return adjusted
        # A value is a gain plus the log's mean, so its error includes that of the mean.
        deviations = dataset.weights * (dataset.rewards - dataset.mean_return) / len(dataset)
        mean_influences = self.cross_fit.folds.sum_by_batch(deviations)
        for candidate in (each for each in self.candidates if each.kind == CONSTANT):
            estimate = candidate.unbounded_estimate or candidate.estimate
            gain = estimate._replace(influences=estimate.influences + mean_influences).compute_interval()
            adjusted[candidate.action] = list(map(self.estimate.convert_gain, gain))
        return adjusted

    def _find_evaluable_actions(self) -> Flags:
        """Return whether each action has support in at least MIN_OVERLAP of the decisions that allow it."""
        allowed, has_support = self.dataset.action_masks[self.sampled_rows], self.cross_fit.estimator.has_support
        supported_fractions = self.sampled_weights @ (allowed & has_support[self.sampled_rows])
        return supported_fractions >= MIN_OVERLAP * (self.sampled_weights @ allowed)

    @property
    def headline(self) -> str:
        warning = f"The log is too short to trust: it has {self.dataset.decision_count:,} decisions, and needs "
        warning += f"{_MIN_RELIABLE_DECISIONS:,}. "
        return f"{warning * self.is_short}{self._format_conclusion()} {self.dataset.warning}".rstrip()

    def _format_conclusion(self) -> str:
        imitation = "so the policy imitates its usual action in each state (behavior cloning)."
        if math.isnan(self.gain.estimate):
            return f"The log cannot evaluate any policy, for lack of overlap between its actions, {imitation}"
        estimate, low, high, logged = map(self.estimate.format_return, (*self.gain, self.logged_return))
        if self.imitates:
            text = f"The log cannot show a gain from a new rule, {imitation} "
            return text + f"That gains {low} to {high} per {self.unit} (90% interval)."
        amount = f"{estimate} per {self.unit} (90% interval {low} to {high})"
        if self.gain.low > 0:
            verb = "lower" if self.dataset.is_cost else "raise"
            text = f"The policy should {verb} {self.dataset.outcome_name} by about {amount}, from the log's {logged}."
        else:
            text = f"The log cannot show a gain for sure. The best candidate gains about {amount}."
        if (action := self.selection.selected.action) is not None:
            qualifier = " wherever that is allowed" if self.dataset.logged_masks is not None else " in every state"
            if self.selection.selected.is_bounded:
                qualifier = f" wherever {'that is allowed and ' * (self.dataset.logged_masks is not None)}the log "
                qualifier += "supports it, and else the next best action"
            label = f"about {self.dataset.actions.labels[action]}" if uses_grid(self.dataset) else None
            text += f" It takes {label or repr(self.dataset.actions.labels[action])}{qualifier}."
        return text

    def to_json(self) -> dict[str, Any]:
        """Return the summary that `qforest fit --json` prints. NaN is None."""
        roles = self.dataset.column_roles
        return self.estimate.to_json() | {
            "headline": self.headline,
            "selected": self.selected,
            "imitates": self.imitates,
            "is_short": self.is_short,
            "departures": self.departures,
            "actions": [
                summary
                | {key: convert_nan_to_none(summary[key]) for key in ("raw", "adjusted")}
                | {"interval": list(map(convert_nan_to_none, summary["interval"]))}
                for summary in self.action_summaries
            ],
            "columns": [{"column": name, "role": role, "detail": detail} for name, role, detail in roles],
        }
