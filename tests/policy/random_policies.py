"""Policies with random trees, of each form and for any spaces, and random states for them."""

from types import SimpleNamespace

import numpy as np
from gymnasium import spaces

from qforest.forest.frozen import concatenate_forests, make_frozen_forest
from qforest.policy import Policy, PolicyOrigin
from qforest.policy.forms.autoregressive import get_stage_sizes
from qforest.spaces.columns import make_columns
from qforest.spaces.factored import FactoredActionSpace
from qforest.spaces.introspection import describe_items, describe_spaces
from qforest.spaces.items import get_item_input_width

GRID_SIZE = 7
VECTOR = spaces.Box(-1, 1, (3,))
MIXED_ACTIONS = spaces.Dict(
    {
        "batch": spaces.Box(0, 500, (), np.int32),
        "mode": spaces.Discrete(3, start=-1),
        "pumps": spaces.MultiBinary(2),
        "set_point": spaces.Box(15.1, 24, (1,)),
        "valves": spaces.Tuple([spaces.Box(0.1, 0.7, (2,), np.float64), spaces.MultiDiscrete([1, 4])]),
    }
)
BOX_ACTIONS = spaces.Box(np.float32([[-2, 0.1], [3, 0]]), np.float32([[2, 0.7], [3, 1e6]]))
# The observation space, action space and form of a policy of each kind.
POLICY_KINDS = {
    "per-item": (spaces.Dict(job=VECTOR, machines=spaces.Box(-1, 1, (5, 2))), spaces.Discrete(5, start=1), "per-item"),
    "enumerated": (VECTOR, spaces.MultiDiscrete([3, 1, 4, 2], start=[-1, 7, 0, 0]), "autoregressive"),
    "multi-discrete": (VECTOR, spaces.MultiDiscrete([5] * 5), "autoregressive"),
    "box": (VECTOR, BOX_ACTIONS, "autoregressive"),
    "mixed": (VECTOR, MIXED_ACTIONS, "autoregressive"),
    "box-grid": (VECTOR, BOX_ACTIONS, "grid"),
    "mixed-grid": (VECTOR, MIXED_ACTIONS, "grid"),
}


def make_random_policy(observation_space, action_space, form=None, seed=0, **env_attributes):
    """Return a policy for the given spaces. See `make_random_env_policy`."""
    env = SimpleNamespace(observation_space=observation_space, action_space=action_space, **env_attributes)
    return make_random_env_policy(env, form, seed)


def make_random_env_policy(env, form=None, seed=0):
    """Return a policy whose `form` is "joint", "per-item", "autoregressive" or "grid". The default suits the spaces.

    "grid" is the autoregressive form with `GRID_SIZE` levels for each continuous component.
    The columns are not scaled, and the thresholds are in about [-1, 1].
    """
    (observations, actions), rng = describe_spaces(env), np.random.default_rng(seed)
    columns, table = make_columns(observations.features), describe_items(env, observations, actions)
    columns["scale"] = 1
    form = form or ("autoregressive" if isinstance(actions, FactoredActionSpace) else "per-item" if table else "joint")
    if form == "joint":
        forest, fields = make_random_forest(rng, len(columns), actions.count), {}
    elif form == "per-item":
        forest, fields = make_random_forest(rng, get_item_input_width(table.layout), 1), {"item_layout": table.layout}
    else:
        grid_size = GRID_SIZE if form == "grid" else 0
        sizes = get_stage_sizes(actions, grid_size)
        input_width = len(columns) + len(sizes) - 1
        stages = [make_random_forest(rng, input_width, size, 3 + stage % 2) for stage, size in enumerate(sizes) if size]
        tree_counts = [len(stage.inputs) for stage in stages] + [0] * (not sizes[-1])
        forest = concatenate_forests(stages)
        fields = {"stage_starts": np.cumsum([0, *tree_counts]), "grid_size": grid_size}
    return Policy(observations, actions, columns, forest, PolicyOrigin("forest-q", seed), gap_scale=0.5, **fields)


def make_random_forest(rng, input_width, output_count, tree_count=4, depth=3):
    """Return complete trees with oblique splits and linear leaves. The outputs have a deviation of about 1."""
    leaf_count = 2**depth
    forest = make_frozen_forest(tree_count, leaf_count, output_count, min(input_width, 3))
    nodes, indices = forest.trees.nodes, np.arange(2 * leaf_count - 1)[:, None]
    nodes["child"] = np.where(indices < leaf_count - 1, 2 * indices + 1, leaf_count - 1 - indices)
    nodes["first"], nodes["second"] = rng.integers(input_width, size=(2, *nodes.shape))
    nodes["mix"], nodes["threshold"] = rng.normal(0, 0.4, (2, *nodes.shape))
    forest.trees.sizes[:] = len(nodes)
    forest.inputs[:] = rng.integers(input_width, size=forest.inputs.shape)
    for weights in (forest.intercepts, forest.slopes):
        weights[:] = rng.normal(0, 0.7 / tree_count**0.5, weights.shape)
    return forest


def sample_states(policy, row_count, seed=0):
    """Return random `(features, allowed)`. Numbers are in [-1, 1], and each mask allows some action."""
    rng, actions = np.random.default_rng(seed), policy.actions
    features = [
        rng.integers(*feature.codes, row_count, endpoint=True) if feature.codes else rng.uniform(-1, 1, row_count)
        for feature in policy.observations.features
    ]
    allowed = rng.random((row_count, len(actions.all_allowed))) < rng.random((row_count, 1))
    starts = actions.mask_starts if isinstance(actions, FactoredActionSpace) else np.array([0, actions.count])
    np.put_along_axis(allowed, rng.integers(starts[:-1], starts[1:], (row_count, len(starts) - 1)), True, axis=1)
    return np.column_stack(features).astype(np.float64), allowed
