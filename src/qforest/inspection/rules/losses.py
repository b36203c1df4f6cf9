"""The losses that a rule tree minimizes, and the leaves that they fit: a ranking of actions, or a number."""

import abc
import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from qforest._core.arrays import Floats, Ints
from qforest.inspection.rules.candidates import SplitCandidates


class RuleLeaf:
    """What a rule returns."""


@dataclasses.dataclass(frozen=True)
class ActionLeaf(RuleLeaf):
    costs: tuple[float, ...]  # the mean cost of each action

    @property
    def action(self) -> int:
        return self.costs.index(min(self.costs))


@dataclasses.dataclass(frozen=True)
class ValueLeaf(RuleLeaf):
    value: float  # in the user's units


class RuleLoss[Leaf: RuleLeaf](abc.ABC):
    """The cost of a leaf on each training row. `indices` are the rows that reach a leaf."""

    @abc.abstractmethod
    def fit_leaf(self, indices: Ints) -> Leaf:
        """Return the leaf of lowest total cost."""

    @abc.abstractmethod
    def compute_costs(self, leaf: Leaf, indices: Ints) -> Floats:
        """Return the cost of `leaf` on each row."""

    @abc.abstractmethod
    def compute_split_gains(self, candidates: SplitCandidates, indices: Ints) -> tuple[Floats, float]:
        """Return the reduction of impurity by each test, as [projection, threshold], and the impurity before it."""


class ActionCosts(RuleLoss[ActionLeaf]):
    """Cost-sensitive classification. `costs[row, action]` is 0 for the best action."""

    def __init__(self, costs: Floats) -> None:
        # As in VIPER, a row is labeled with its best action and weighted by its mean regret.
        _, self._best_actions = np.unique(costs.argmin(axis=1), return_inverse=True)
        self._row_weights, self._action_costs = costs.mean(axis=1), costs.T.copy()

    def fit_leaf(self, indices: Ints) -> ActionLeaf:
        return ActionLeaf(tuple((self._action_costs.take(indices, axis=1).sum(axis=1) / max(len(indices), 1)).tolist()))

    def compute_costs(self, leaf: ActionLeaf, indices: Ints) -> Floats:
        return self._action_costs[leaf.action][indices]

    def compute_split_gains(self, candidates: SplitCandidates, indices: Ints) -> tuple[Floats, float]:
        """Use the Gini impurity, whose gain can be positive when no leaf's action changes."""
        failing = candidates.sum_failing_weights(indices, self._row_weights[indices], self._best_actions[indices])
        parent_impurity = float(_compute_gini_impurity(failing[:, 0, -1]))
        passing = failing[..., -1:] - failing  # exactly 0 where no row passes
        return parent_impurity - _compute_gini_impurity(failing) - _compute_gini_impurity(passing), parent_impurity


class AbsoluteError(RuleLoss[ValueLeaf]):
    """Regression on `values`. A leaf holds `round_value` of their median, which can be a bound where a mean cannot."""

    def __init__(self, values: Floats, round_value: Callable[[float], float]) -> None:
        self._values, self._round_value = values, round_value

    def fit_leaf(self, indices: Ints) -> ValueLeaf:
        values = self._values[indices] if len(indices) else self._values
        return ValueLeaf(self._round_value(float(np.partition(values, len(values) // 2)[len(values) // 2])))

    def compute_costs(self, leaf: ValueLeaf, indices: Ints) -> Floats:
        return np.abs(self._values[indices] - leaf.value)

    def compute_split_gains(self, candidates: SplitCandidates, indices: Ints) -> tuple[Floats, float]:
        """Use the sum of squared deviations, whose gain can be positive when no leaf's median changes."""
        deviations = self._values[indices] - self._values[indices].mean()
        (sums,), (counts,) = (candidates.sum_failing_weights(indices, x) for x in (deviations, np.ones(len(indices))))
        count_products = counts * (len(indices) - counts)
        gains = np.divide(len(indices) * sums**2, count_products, out=np.zeros_like(sums), where=count_products > 0)
        return gains, float(deviations @ deviations)


class GridCosts(RuleLoss[ValueLeaf]):
    """`costs[row, level]` on a grid of `values`. A leaf holds `round_value` of the value of lowest total cost."""

    def __init__(self, costs: Floats, values: Sequence[float], round_value: Callable[[float], float]) -> None:
        self._costs, self._values, self._round_value = costs, np.array(values), round_value
        self._regression = AbsoluteError(self._values[costs.argmin(axis=1)], round_value)

    def fit_leaf(self, indices: Ints) -> ValueLeaf:
        return ValueLeaf(self._round_value(float(self._values[self._costs[indices].sum(axis=0).argmin()])))

    def compute_costs(self, leaf: ValueLeaf, indices: Ints) -> Floats:
        return self._costs[indices, np.abs(self._values - leaf.value).argmin()]

    def compute_split_gains(self, candidates: SplitCandidates, indices: Ints) -> tuple[Floats, float]:
        """Split as a regression on the best values, since the Gini impurity ignores the order of the levels."""
        return self._regression.compute_split_gains(candidates, indices)


def _compute_gini_impurity(class_weights: Floats) -> Floats:
    total = class_weights.sum(axis=0)
    return total - (class_weights**2).sum(axis=0) / np.maximum(total, 1e-300)
