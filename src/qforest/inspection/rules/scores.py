"""Priority scores for a per-item policy: a rule selects the item with the highest weighted sum of its attributes."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from qforest._core.arrays import Floats, Ints
from qforest.inspection.items import get_attribute_columns, read_item_values
from qforest.inspection.rules.candidates import SplitCandidates
from qforest.inspection.rules.losses import ActionCosts, ActionLeaf
from qforest.inspection.states import StateBatch
from qforest.policy import Policy

_MAX_FITTING_ROWS = 1_500
_MIN_SUBSET_ROWS = 50
_SUBSET_COUNT = 4  # for each shared feature
_DESCENT_PASSES = 3
_TERM_PENALTY = 0.01  # for each term, as a fraction of the regret of the best single attribute
_WEIGHT_MANTISSAS = 1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8
_MIN_WEIGHT, _MAX_WEIGHT = 0.03, 10  # relative to the first term, in standard deviations of each attribute

type Score = tuple[tuple[int, float], ...]  # (attribute, weight) pairs. The first weight is 1 or −1


@dataclasses.dataclass(frozen=True)
class ScoreLeaf(ActionLeaf):
    score: Score


class ScoreCosts(ActionCosts):
    """Selection among candidate `scores`. `costs[row, score]` is the regret of the item that a score selects."""

    def __init__(self, costs: Floats, scores: Sequence[Score]) -> None:
        super().__init__(costs)
        self._scores = scores

    def fit_leaf(self, indices: Ints) -> ScoreLeaf:
        leaf = super().fit_leaf(indices)
        return ScoreLeaf(leaf.costs, self._scores[leaf.action])

    def compute_split_gains(self, candidates: SplitCandidates, indices: Ints) -> tuple[Floats, float]:
        """Use the cost itself, because most rows have several best scores and therefore no class."""
        failing = np.vstack([candidates.sum_failing_weights(indices, costs[indices]) for costs in self._action_costs])
        parent_cost = float(failing[:, 0, -1].min())
        return parent_cost - failing.min(axis=0) - (failing[..., -1:] - failing).min(axis=0), parent_cost


class ItemRegrets(NamedTuple):
    """The attributes and the regret of each item in a batch of states."""

    attributes: dict[int, Floats]  # [row, item], by index into the columns of `ItemLayout.item_columns`
    base_scores: Floats  # [row, item]: 0, or minus infinity for a masked item
    regrets: Floats  # [row, item]

    @classmethod
    def from_states(cls, policy: Policy, states: StateBatch, attribute_indices: Sequence[int]) -> Self:
        columns = get_attribute_columns(policy)
        attributes = {index: read_item_values(columns[index], states.rows) for index in attribute_indices}
        return cls(attributes, np.where(states.allowed, 0.0, -np.inf), states.compute_regrets(policy))

    def take(self, indices: Ints) -> Self:
        attributes = {attribute: values[indices] for attribute, values in self.attributes.items()}
        return type(self)(attributes, self.base_scores[indices], self.regrets[indices])

    def compute_scores(self, score: Score) -> Floats:
        return sum((weight * self.attributes[attribute] for attribute, weight in score), self.base_scores)

    def compute_costs(self, score: Score) -> Floats:
        """Return the regret of the first allowed item with the highest `score`, in each row."""
        return self.regrets[np.arange(len(self.regrets)), self.compute_scores(score).argmax(axis=1)]


def fit_candidate_scores(items: ItemRegrets, shared_values: Floats) -> list[Score]:
    """Return the best score for all rows, and for each quantile range of each column of `shared_values`."""
    subsets = [np.arange(len(shared_values))]
    for values in shared_values.T:
        edges = np.unique(values)[1:]
        if len(edges) >= 2 * _SUBSET_COUNT:
            edges = np.quantile(values, np.arange(1, _SUBSET_COUNT) / _SUBSET_COUNT)
        bins = np.digitize(values, edges)
        subsets += [np.flatnonzero(bins == index) for index in np.flatnonzero(np.bincount(bins) >= _MIN_SUBSET_ROWS)]
    return list(dict.fromkeys(_fit_score(items.take(subset[:_MAX_FITTING_ROWS])) for subset in subsets))


def _fit_score(items: ItemRegrets) -> Score:
    """Return a sparse score with round weights, by coordinate descent on the regret from the best single attribute."""
    deviations = {attribute: float(values.std(axis=1).mean()) for attribute, values in items.attributes.items()}
    attributes = [attribute for attribute, deviation in deviations.items() if deviation > 0]
    options: list[Score] = [(), *(((attribute, sign),) for attribute in attributes for sign in (1.0, -1.0))]
    score = min(options, key=lambda option: items.compute_costs(option).sum())
    if not score:
        return score
    first_attribute, term_cost = score[0][0], _TERM_PENALTY * items.compute_costs(score).sum()

    def refit_term(score: Score, attribute: int) -> tuple[float, Score]:
        """Return the lowest penalized cost over the weights of `attribute`, and the score that has it."""
        other_terms = tuple(term for term in score if term[0] != attribute)
        partial_items = items._replace(base_scores=items.compute_scores(other_terms))
        weights = _list_round_weights(deviations[first_attribute] / deviations[attribute])
        terms: list[Score] = [(), *(((attribute, weight),) for weight in weights)]
        costs = [partial_items.compute_costs(term).sum() + term_cost * len(term) for term in terms]
        return float(min(costs)), other_terms + terms[np.argmin(costs)]

    attributes.remove(first_attribute)
    for attribute in sorted(attributes, key=lambda attribute: refit_term(score, attribute)[0]) * _DESCENT_PASSES:
        _, score = refit_term(score, attribute)
    return score[0], *sorted(score[1:])


def _list_round_weights(unit: float) -> list[float]:
    """Return round numbers of both signs, with magnitudes from `_MIN_WEIGHT` to `_MAX_WEIGHT` times `unit`."""
    low, high = _MIN_WEIGHT * unit, _MAX_WEIGHT * unit
    powers = range(math.floor(math.log10(low)), math.floor(math.log10(high)) + 1)
    magnitudes = [float(f"{mantissa}e{power}") for power in powers for mantissa in _WEIGHT_MANTISSAS]
    return [sign * magnitude for magnitude in magnitudes if low <= magnitude <= high for sign in (1, -1)]
