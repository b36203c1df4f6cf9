"""Convert a policy's fields to and from the header and the arrays of a `.qf` file. See docs/files.md."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from qforest._core.arrays import Arrays, Ints
from qforest._core.credentials import redact_arguments
from qforest._core.storage import check_stored, encode_header, flatten_state, is_in_range, restore_state
from qforest._core.storage.schema import decode_header
from qforest.forest.frozen import read_frozen_forest
from qforest.policy.forms.autoregressive import get_grid_size_error, get_stage_sizes
from qforest.policy.origin import PolicyOrigin
from qforest.policy.support_bounds import get_input_width, restore_support_bounds
from qforest.spaces.actions import ActionComponent, ActionSpace, DiscreteActionSpace
from qforest.spaces.columns import get_scaling, make_columns
from qforest.spaces.factored import ActionPart, FactoredActionSpace
from qforest.spaces.items import ItemLayout, get_item_input_width, make_item_layout
from qforest.spaces.observations import Feature, ObservationPart, ObservationSpace

_HEADER_CLASSES = {
    "observations": ObservationSpace,
    "parts": ObservationPart,
    "features": Feature,
    "actions": DiscreteActionSpace,
    "factored_actions": FactoredActionSpace,
    "action_parts": ActionPart,
    "components": ActionComponent,
    "origin": PolicyOrigin,
}
_FOREST_KEY = "policy.forest"
_FORM_KEYS = "policy.guards.mixes", "policy.item_columns", "policy.stage_starts"


def serialize_fields(fields: Mapping[str, Any]) -> tuple[dict[str, Any], Arrays]:
    """Return the header and the arrays that hold `fields`, the arguments of `Policy`."""
    actions_key = "factored_actions" if isinstance(fields["actions"], FactoredActionSpace) else "actions"
    sections = {"observations": fields["observations"], actions_key: fields["actions"], "origin": fields["origin"]}
    header = {key: encode_header(section, key) for key, section in sections.items()}
    if header[actions_key].get("component_names") == []:
        del header[actions_key]["component_names"]
    if header["origin"]["masked_actions"] is None:
        del header["origin"]["masked_actions"]
    if not header["origin"]["has_prior"]:
        del header["origin"]["has_prior"]
    if env_spec := fields["origin"].env:  # a format 1 file may hold credentials
        header["origin"]["env"] = {**env_spec, "kwargs": redact_arguments(env_spec["kwargs"])}
    state = {
        "columns": get_scaling(fields["columns"]),
        "forest": fields["forest"],
        "guards": fields["support_bounds"] or {},
        "gap_scale": np.array([fields["gap_scale"]], np.float64),
        "item_columns": fields["item_layout"].item_columns if fields["item_layout"] else {},
        "stage_starts": {} if fields["stage_starts"] is None else fields["stage_starts"].astype(np.int64),
        "grid_size": np.array(fields["grid_size"], np.int64) if fields["grid_size"] else {},
    }
    return header, flatten_state(state, "policy")


def deserialize_fields(header: Mapping[str, Any], arrays: Arrays) -> dict[str, Any]:
    """Return the arguments of `Policy`, after checking every index that a kernel dereferences."""
    section_keys = "observations", "actions" if "actions" in header else "factored_actions", "origin"
    observations, actions, origin = (decode_header(header[key], key, _HEADER_CLASSES) for key in section_keys)
    columns, gap_scale = make_columns(observations.features), np.ones(1)
    restore_state({"columns": get_scaling(columns), "gap_scale": gap_scale}, "policy", arrays)
    check_stored(0 < gap_scale[0] <= 1, f"policy.gap_scale must be in (0, 1], got {gap_scale[0]}")
    fields = {"observations": observations, "actions": actions, "columns": columns, "origin": origin}
    return fields | {"gap_scale": gap_scale.item()} | _read_form_fields(arrays, actions, len(columns))


def _read_form_fields(arrays: Arrays, actions: ActionSpace, column_count: int) -> dict[str, Any]:
    """Return the forest and the fields that select its form."""
    check_stored(sum(key in arrays for key in _FORM_KEYS) <= 1, f"it must have at most one of {', '.join(_FORM_KEYS)}")
    grid_size = int(arrays.get("policy.grid_size", 0))
    error = get_grid_size_error(actions, grid_size)
    check_stored(not error, f"policy.{error}")
    if "policy.stage_starts" in arrays or not isinstance(actions, DiscreteActionSpace):
        stage_sizes = get_stage_sizes(actions, grid_size)
        output_count = max(*stage_sizes, arrays[f"{_FOREST_KEY}.intercepts"].shape[2])  # leaves are zero-padded
        forest = read_frozen_forest(arrays, _FOREST_KEY, column_count + len(stage_sizes) - 1, output_count)
        stage_starts = _read_stage_starts(arrays, len(stage_sizes), len(forest.inputs))
        return {"forest": forest, "stage_starts": stage_starts, "grid_size": grid_size}
    if "policy.item_columns" in arrays:
        layout = read_item_layout(arrays, "policy.item_columns", actions.count, column_count)
        forest = read_frozen_forest(arrays, _FOREST_KEY, get_item_input_width(layout), 1)
        return {"forest": forest, "item_layout": layout}
    bounds = restore_support_bounds(arrays, actions.count, column_count)
    forest = read_frozen_forest(arrays, _FOREST_KEY, get_input_width(bounds, column_count) or 1, actions.count)
    reads_input = forest.inputs.size or forest.trees.nodes["child"].max() > 0
    check_stored(column_count or not reads_input, "a policy with no features must have no splits and no slopes")
    return {"forest": forest, "support_bounds": bounds}


def _read_stage_starts(arrays: Arrays, stage_count: int, tree_count: int) -> Ints:
    starts = arrays["policy.stage_starts"].astype(np.int64)
    check_stored(len(starts) == stage_count + 1, f"policy.stage_starts must have {stage_count + 1} entries")
    is_partition = starts[0] == 0 and starts[-1] == tree_count and (starts[:-1] <= starts[1:]).all()
    check_stored(is_partition, f"policy.stage_starts must ascend from 0 to {tree_count}")
    return starts


def read_item_layout(arrays: Arrays, key: str, action_count: int, column_count: int) -> ItemLayout:
    """Return the layout whose item columns are stored under `key`, after checking them."""
    columns = arrays[key]
    check_stored(len(columns) == action_count and columns.size, f"{key} must have {action_count} rows")
    is_valid = is_in_range(columns, 0, column_count - 1) and len(np.unique(columns)) == columns.size
    check_stored(is_valid, f"{key} must be distinct and below {column_count}")
    return make_item_layout(columns, column_count)
