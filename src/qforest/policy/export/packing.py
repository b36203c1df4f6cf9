"""Pack a policy into named arrays without padding. An export holds these arrays, and the code that reads them."""

import numpy as np
from numpy.typing import NDArray

from qforest._core.arrays import Arrays
from qforest._core.exceptions import QForestError
from qforest.forest.frozen import FrozenForest
from qforest.policy import Policy
from qforest.policy.forms.autoregressive import get_stage_sizes, make_component_records
from qforest.spaces.factored import FactoredActionSpace


def pack_policy(policy: Policy, max_parameter_count: int) -> Arrays:
    """Return the policy's arrays, by their names in the templates. Their total size must not exceed the limit."""
    arrays = _pack_columns(policy.columns) | _pack_forest(policy.forest)
    if policy.item_layout:
        arrays |= {name: array.astype(np.int32) for name, array in policy.item_layout._asdict().items() if array.size}
    if policy.stage_starts is not None:
        arrays["stage_starts"] = policy.stage_starts.astype(np.int32)
        arrays["stage_sizes"] = np.array(get_stage_sizes(policy.actions, policy.grid_size), np.int32)
    if isinstance(policy.actions, FactoredActionSpace):
        components = make_component_records(policy.actions)
        arrays |= {f"component_{field}": components[field] for field in components.dtype.names}
        is_half = np.array([part.dtype == "float16" for part in policy.actions.parts for _ in range(part.size)])
        if is_half.any():  # the library rounds these in `decode_action`, since kernels have no float16
            arrays["component_is_half"] = is_half
    elif policy.gap_scale != 1:
        arrays["gap_scale"] = np.array([policy.gap_scale])
    if policy.support_bounds:
        arrays |= {name: array for name, array in policy.support_bounds._asdict().items() if array.size}
    if (count := sum(array.size for array in arrays.values())) > max_parameter_count:
        raise QForestError(
            f"The policy has {count:,} parameters, and this format's limit is {max_parameter_count:,}. "
            "ONNX has the highest. Otherwise export its rules from `qforest explain`, or train with a lower memory_mb."
        )
    return arrays


def _pack_columns(columns: NDArray[np.void]) -> Arrays:
    """Return the valid range of each feature, and the scaling or one-hot encoding of each column."""
    _, first_columns = np.unique(columns["feature"], return_index=True)
    by_feature = {field: columns[field][first_columns] for field in ("low", "high", "is_discrete")}
    by_column = {field: columns[field] for field in ("is_level", "offset", "scale")}
    if columns["may_be_blank"].any():
        by_feature["may_be_blank"] = columns["may_be_blank"][first_columns]
        by_column["is_missing_indicator"] = columns["is_missing_indicator"]
    return by_feature | {"source": columns["feature"].astype(np.int32)} | by_column


def _pack_forest(forest: FrozenForest) -> Arrays:
    """Return the trees as flat arrays. Branches have the ids 0, 1, ... across the forest, and leaves −1, −2, ..."""
    sizes = forest.trees.sizes
    tree, node_index = np.nonzero(np.arange(len(forest.trees.nodes)) < sizes[:, None])
    nodes, starts = forest.trees.nodes[node_index, tree], sizes.cumsum() - sizes
    is_branch = nodes["child"] > 0
    node_ids = np.where(is_branch, is_branch.cumsum() - 1, -(~is_branch).cumsum()).astype(np.int32)
    branches = nodes[is_branch] if is_branch.any() else nodes[:1]  # C has no empty arrays
    left_children = (starts[tree] + nodes["child"])[is_branch]
    leaves = -nodes["child"][~is_branch], tree[~is_branch]
    arrays = {
        "roots": node_ids[starts],
        "children": node_ids[left_children[:, None] + [0, 1]] if len(left_children) else np.full((1, 2), -1, np.int32),
        "first": branches["first"],
        "threshold": branches["threshold"],
        "first_output": forest.first_output.astype(np.int32),
        "intercepts": forest.intercepts[leaves],
    }
    if branches["mix"].any():
        arrays |= {"second": branches["second"], "mix": branches["mix"]}
    if forest.inputs.size:
        arrays |= {"inputs": forest.inputs.astype(np.int32), "slopes": forest.slopes[leaves]}
    return arrays
