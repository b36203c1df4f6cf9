"""A prior policy that regularizes ForestQ: the greedy action maximizes Q(s, a) + weight × log prior(a | s).

An action that the prior finds unlikely is selected only if its advantage outweighs that. The weight is proportional to
the standard error of a mean of TD errors. Both terms are forests, so their sum is an ordinary policy.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from qforest._core.arrays import Flags, Floats, Ints
from qforest._core.jit import inline, noinline
from qforest.agents.forest_q import heads
from qforest.forest import linear
from qforest.forest.frozen import FrozenForest
from qforest.forest.linear import PER_OUTPUT, LinearForest, LinearForestSettings
from qforest.forest.trees import count_used_slots
from qforest.spaces.action_selection import select_greedy_action

_FOREST_SETTINGS = LinearForestSettings(trees=12, max_leaves=128, tests=24, step_size=0.05, shared_step_size=0)
_WEIGHT_SCALE = 25.0  # a lower one improves on a poor rule sooner, and loses to a good one


class Prior(NamedTuple):
    weight: Floats  # [1]: shared by the whole agent, or 0 if there is no prior
    head: heads.Head
    forest: LinearForest  # its outputs are log probabilities
    leaf_offsets: Ints  # scratch, by tree
    scores: Floats  # scratch, by action

    def freeze_forest(self, column_count: int) -> FrozenForest:
        """Return the weighted log probabilities."""
        frozen = linear.freeze_forest(self.forest, column_count)
        for coefficients in (frozen.intercepts, frozen.slopes):
            coefficients *= self.weight[0]
        return frozen

    def count_leaf_slots(self) -> int:
        return count_used_slots(self.forest.trees)


def make_prior(head: heads.Head, forest: LinearForest, column_count: int, weight: Floats | None = None) -> Prior:
    """Return a uniform prior for the Q-function of `head` and `forest`. Without `weight`, it is a placeholder."""
    slot_count, _, vector_count, _ = forest.leaves.models.shape
    settings = dataclasses.replace(_FOREST_SETTINGS, max_leaves=min(_FOREST_SETTINGS.max_leaves, slot_count))
    cache_mb = settings.memory_mb
    if weight is None:
        settings, weight, cache_mb = dataclasses.replace(settings, trees=1, max_leaves=1), np.zeros(1), 0
    prior_forest = linear.make_linear_forest(settings, column_count, vector_count - PER_OUTPUT)
    tree_count, action_count = len(prior_forest.first_input), head.count_inputs() * (vector_count - PER_OUTPUT)
    prior_head = head.copy_for_forest(tree_count, cache_mb)
    return Prior(weight, prior_head, prior_forest, np.zeros(tree_count, np.uint32), np.zeros(action_count, np.float32))


@noinline
def select_with_prior(prior: Prior, x: Floats, row_id: int, action: int, mask: Flags, q_values: Floats) -> int:
    """Return the allowed action with the best regularized value. `action` is the row's, for `find_action_leaves`."""
    heads.find_action_leaves(prior.head, prior.forest, x, row_id, action, prior.leaf_offsets)
    heads.predict_q_values(prior.head, prior.forest, x, row_id, prior.leaf_offsets, prior.scores)
    for index in range(len(q_values)):
        prior.scores[index] = q_values[index] + prior.weight[0] * prior.scores[index]
    return select_greedy_action(prior.scores, mask)


@inline
def update_prior_weight(weight: Floats, mean_absolute_error: float, step_count: int) -> None:
    """Set the weight of a prior, if there is one. It stays positive, so that the prior decides while Q is constant."""
    if weight[0] and mean_absolute_error:
        weight[0] = _WEIGHT_SCALE * mean_absolute_error / math.sqrt(step_count)
