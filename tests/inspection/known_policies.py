"""Policies of the autoregressive and per-item forms whose behavior is known in closed form."""

from types import SimpleNamespace

import numpy as np

from qforest.forest.frozen import concatenate_forests, make_frozen_forest
from qforest.policy import Policy, PolicyOrigin
from qforest.policy.forms.autoregressive import get_stage_sizes
from qforest.spaces.columns import make_columns
from qforest.spaces.introspection import describe_items, describe_spaces


def make_linear_tree(intercepts, slopes):
    """Return a single leaf with the outputs `intercepts + slopes @ x`. `slopes` may omit the last inputs."""
    output_count, input_count = np.shape(slopes)
    forest = make_frozen_forest(1, 1, output_count, input_count)
    forest.intercepts[0, 0], forest.slopes[0, 0], forest.inputs[0] = intercepts, slopes, range(input_count)
    return forest


def make_stump(column, threshold, low_tree, high_tree):
    """Return a tree with the leaf of `high_tree` where `x[column] > threshold`, and that of `low_tree` elsewhere."""
    forest = make_frozen_forest(1, 2, *low_tree.slopes.shape[2:])
    forest.trees.nodes[:, 0] = [(1, column, column, 0, threshold), (0, 0, 0, 0, 0), (-1, 0, 0, 0, 0)]
    forest.trees.sizes[0], forest.inputs[:] = 3, low_tree.inputs
    forest.intercepts[:] = np.concat([low_tree.intercepts, high_tree.intercepts])
    forest.slopes[:] = np.concat([low_tree.slopes, high_tree.slopes])
    return forest


def make_step_tree(column, threshold, low_outputs, high_outputs):
    """Return a tree with the constant `high_outputs` where `x[column] > threshold`, and `low_outputs` elsewhere."""
    leaves = (make_linear_tree(outputs, np.zeros((len(outputs), 0))) for outputs in (low_outputs, high_outputs))
    return make_stump(column, threshold, *leaves)


def make_policy(env, trees, *, is_per_item=False, grid_size=0):
    """Return a policy on unscaled columns. `trees` has one tree for each stage, where the final one may be omitted."""
    env = SimpleNamespace(**env) if isinstance(env, dict) else env
    observations, actions = describe_spaces(env)
    columns = make_columns(observations.features)
    columns["scale"] = 1
    if is_per_item:
        form = {"item_layout": describe_items(env, observations, actions).layout}
    else:
        stage_count = len(get_stage_sizes(actions, grid_size))
        form = {"stage_starts": np.minimum(np.arange(stage_count + 1), len(trees)), "grid_size": grid_size}
    return Policy(observations, actions, columns, concatenate_forests(trees), PolicyOrigin("forest-q"), **form)
