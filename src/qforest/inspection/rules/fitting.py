"""Fit a small decision tree that minimizes a loss from `losses.py`.

It grows by one leaf at a time. After each split, every test is refitted with the rest of the tree held fixed
(Carreira-Perpiñán and Tavallali's tree alternating optimization), which corrects suboptimal greedy splits.
"""

import dataclasses
import functools
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from qforest._core.arrays import Flags, Floats, Ints
from qforest.inspection.rules.candidates import SplitCandidates, SplitTest
from qforest.inspection.rules.losses import ActionCosts, RuleLeaf, RuleLoss
from qforest.spaces.observations import Feature

_PAIR_PENALTY = 0.1  # an oblique test is less interpretable, and must reduce its subtree's cost by this fraction
_MIN_COST_REDUCTION = 0.002  # for each rule, as a fraction of the cost of the best single leaf


@dataclasses.dataclass(frozen=True)
class RuleBranch:
    test: SplitTest
    failed: RuleTree
    passed: RuleTree


type RuleTree = RuleLeaf | RuleBranch
type DecisionPath = tuple[tuple[SplitTest, bool], ...]


def fit_tree(
    features: Sequence[Feature],
    rows: Floats,
    loss: RuleLoss[Any] | Floats,
    max_rules: int,
    usable_features: Sequence[int],
    pairs: bool | Container[int] = True,
) -> RuleTree:
    """Return a tree of at most `max_rules` leaves. A matrix as `loss` is the argument of `ActionCosts`.

    `usable_features` is in order of importance. `pairs` allows weighted sums of all, none or some of them.
    """
    loss = loss if isinstance(loss, RuleLoss) else ActionCosts(loss)
    pairable = pairs if isinstance(pairs, Container) else range(len(features) if pairs else 0)
    optimizer = _TreeOptimizer(SplitCandidates(features, rows, usable_features, pairable), rows, loss)
    all_indices = np.arange(len(rows))
    tree: RuleTree = loss.fit_leaf(all_indices)
    best_tree = tree
    for _ in range(2 * max_rules):  # a split that changes no action yet is pruned, and so is not counted
        tree = optimizer.refit_tree(optimizer.grow_tree(tree, all_indices)[0], all_indices)
        pruned = optimizer.prune_tree(tree, all_indices)
        if count_rules(pruned) > max_rules:
            break
        best_tree = pruned
    return best_tree


class DecisionRule(NamedTuple):
    path: DecisionPath  # every test that leads to the leaf, with its outcome
    stated_path: DecisionPath  # those that are not implied by the failure of all earlier rules
    leaf: RuleLeaf

    def matches_rows(self, rows: Floats) -> Flags:
        matches = (test.evaluate_rows(rows) == outcome for test, outcome in self.path)
        return np.all([np.ones(len(rows), np.bool_), *matches], axis=0)


def list_rules(tree: RuleTree, path: DecisionPath = (), stated_path: DecisionPath = ()) -> Iterator[DecisionRule]:
    """Yield a rule for each leaf. A test's smaller subtree comes first, so that the larger can omit the test."""
    if isinstance(tree, RuleLeaf):
        yield DecisionRule(path, stated_path, tree)
        return
    outcome = count_rules(tree.passed) <= count_rules(tree.failed)
    first, second = (tree.passed, tree.failed) if outcome else (tree.failed, tree.passed)
    yield from list_rules(first, (*path, (tree.test, outcome)), (*stated_path, (tree.test, outcome)))
    yield from list_rules(second, (*path, (tree.test, not outcome)), stated_path)


def count_rules(tree: RuleTree) -> int:
    return 1 if isinstance(tree, RuleLeaf) else count_rules(tree.failed) + count_rules(tree.passed)


@dataclasses.dataclass
class _TreeOptimizer:
    """Each method takes a subtree, and the indices of the rows that reach it."""

    candidates: SplitCandidates
    rows: Floats
    loss: RuleLoss[Any]

    def __post_init__(self) -> None:
        all_indices = np.arange(len(self.rows))
        self._evaluate_test = functools.cache(functools.partial(SplitTest.evaluate_rows, rows=self.rows))
        self._rule_cost = _MIN_COST_REDUCTION * self.compute_costs(self.loss.fit_leaf(all_indices), all_indices).sum()
        self._splits: dict[bytes, tuple[SplitTest, float] | None] = {}

    def partition_rows(self, test: SplitTest, indices: Ints) -> tuple[Ints, Ints]:
        passes = self._evaluate_test(test)[indices]
        return indices[~passes], indices[passes]

    def compute_costs(self, tree: RuleTree, indices: Ints) -> Floats:
        if isinstance(tree, RuleLeaf):
            return self.loss.compute_costs(tree, indices)
        passes = self._evaluate_test(tree.test)[indices]
        return np.where(passes, self.compute_costs(tree.passed, indices), self.compute_costs(tree.failed, indices))

    def grow_tree(self, tree: RuleTree, indices: Ints) -> tuple[RuleTree, float]:
        """Return the tree with its best further split, and the gain."""
        if isinstance(tree, RuleLeaf):
            if (key := indices.tobytes()) not in self._splits:
                gains, impurity = self.loss.compute_split_gains(self.candidates, indices)
                self._splits[key] = self.candidates.select_best_split(gains, _PAIR_PENALTY * impurity)
            if (split := self._splits[key]) is None or split[1] <= 0:
                return tree, 0.0
            return RuleBranch(split[0], *map(self.loss.fit_leaf, self.partition_rows(split[0], indices))), split[1]
        (failed, gain), (passed, passed_gain) = map(
            self.grow_tree, (tree.failed, tree.passed), self.partition_rows(tree.test, indices), strict=True
        )
        if gain >= passed_gain:
            return RuleBranch(tree.test, failed, tree.passed), gain
        return RuleBranch(tree.test, tree.failed, passed), passed_gain

    def refit_tree(self, tree: RuleTree, indices: Ints) -> RuleTree:
        """Return the tree with each test refitted to route rows to the subtree of lower cost, from the root down."""
        if isinstance(tree, RuleLeaf):
            return self.loss.fit_leaf(indices)
        test = tree.test
        fail_costs = self.compute_costs(tree.failed, indices)
        pass_costs = self.compute_costs(tree.passed, indices)
        cost_differences, passes = pass_costs - fail_costs, self._evaluate_test(test)[indices]
        is_affected, penalty = cost_differences != 0, _PAIR_PENALTY * np.where(passes, pass_costs, fail_costs).sum()
        savings = self.candidates.sum_failing_weights(indices[is_affected], cost_differences[is_affected])[0]
        best_split = self.candidates.select_best_split(savings, penalty)
        if (
            is_affected.any()
            and best_split
            and best_split[1] > cost_differences[~passes].sum() - penalty * bool(test.projection.mix)
        ):
            test = best_split[0]
        sides = self.partition_rows(test, indices)
        if not all(map(len, sides)):
            return self.refit_tree(tree.failed if len(sides[0]) else tree.passed, indices)
        return RuleBranch(test, *map(self.refit_tree, (tree.failed, tree.passed), sides, strict=True))

    def prune_tree(self, tree: RuleTree, indices: Ints) -> RuleTree:
        if isinstance(tree, RuleLeaf):
            return self.loss.fit_leaf(indices)
        failed, passed = map(
            self.prune_tree, (tree.failed, tree.passed), self.partition_rows(tree.test, indices), strict=True
        )
        options = self.loss.fit_leaf(indices), failed, passed, RuleBranch(tree.test, failed, passed)
        costs = [self.compute_costs(tree, indices).sum() + self._rule_cost * count_rules(tree) for tree in options]
        return options[np.argmin(costs)]
