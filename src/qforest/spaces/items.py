"""Per-action features: an observation's table with one row for each action, whose rows one model scores.

The model's input for item i is `[own - mean, mean, shared]`. `own` is row i of the table's encoded columns, `mean` is
the mean of all rows, masked or not, and `shared` is every other encoded column.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from qforest._core.arrays import Floats, Ints
from qforest._core.exceptions import QForestError
from qforest._core.jit import inline, kernel
from qforest.spaces.actions import MASK_KEY, ActionSpace, DiscreteActionSpace
from qforest.spaces.columns import make_columns
from qforest.spaces.observations import ObservationPart, ObservationSpace, get_element_names


class ItemLayout(NamedTuple):
    """Indices into the encoded columns, as uint32: `item_columns[item, attribute]`, and all the others."""

    item_columns: Ints
    shared_columns: Ints


@dataclasses.dataclass(frozen=True, eq=False)
class ItemTable:
    """The per-action features of an observation.

    Parameters
    ----------
    name : str
        The location of the table in the observation, for messages.
    layout : ItemLayout
        Its encoded columns. Several tables with one row for each action are joined side by side.
    is_declared : bool
        Whether the environment declares it in `action_features`. Otherwise its shape may match by coincidence.
    """

    name: str
    layout: ItemLayout
    is_declared: bool


def make_item_layout(item_columns: Ints, column_count: int) -> ItemLayout:
    """Return the layout in which each of `column_count` columns is shared, unless it is in `item_columns`."""
    shared_columns = np.setdiff1d(np.arange(column_count), item_columns)
    return ItemLayout(np.ascontiguousarray(item_columns, np.uint32), shared_columns.astype(np.uint32))


def get_item_input_width(layout: ItemLayout) -> int:
    return 2 * layout.item_columns.shape[1] + len(layout.shared_columns)


def has_row_per_action(part: ObservationPart, action_count: int) -> bool:
    return len(part.shape) == 2 and part.shape[0] == action_count > 1 and part.path[:1] != (MASK_KEY,)


def find_item_table(observations: ObservationSpace, actions: ActionSpace, declaration: Any = None) -> ItemTable | None:
    """Return the table of per-action features, or None if there is none.

    `declaration` is the environment's `action_features`: None to detect the table, False to use none, True to require
    one, or its key in a Dict or its index in a Tuple.
    """
    if declaration is False:
        return None
    has_items = isinstance(actions, DiscreteActionSpace) and len(actions.components) == 1
    action_count = actions.components[0].size if has_items else 0
    tables = _find_table_columns(observations, action_count)
    if declaration is not None and declaration is not True:
        tables = {part: columns for part, columns in tables.items() if _is_declared_part(part, declaration)}
    if tables:
        layout = make_item_layout(np.hstack(list(tables.values())), len(make_columns(observations.features)))
        return ItemTable(" and ".join(map(_get_part_name, tables)), layout, declaration is not None)
    if declaration is None:
        return None
    prefix = f"The environment's action_features is {declaration!r}"
    if not has_items:
        raise QForestError(f"{prefix}, which requires a Discrete action space, got {actions}. Remove the attribute.")
    shapes = ", ".join(f"{_get_part_name(part)} of shape {part.shape}" for part in observations.parts)
    raise QForestError(
        f"{prefix}, and must be False, True, or the key of an observation array of shape ({action_count}, attributes), "
        f"with one row for each action and the same category_levels in each row. The observation has {shapes}."
    )


def _find_table_columns(observations: ObservationSpace, action_count: int) -> dict[ObservationPart, Ints]:
    """Return as [item, attribute] the encoded columns of each part whose rows are items with the same encoding."""
    column_features = make_columns(observations.features)["feature"]
    boundaries = itertools.accumulate((math.prod(part.shape) for part in observations.parts), initial=0)
    tables: dict[ObservationPart, Ints] = {}
    for part, (start, stop) in zip(observations.parts, itertools.pairwise(boundaries), strict=True):
        encodings = [(feature.levels, feature.may_be_blank) for feature in observations.features[start:stop]]
        if has_row_per_action(part, action_count) and _has_equal_rows(encodings, part.shape[1]):
            columns = np.flatnonzero((start <= column_features) & (column_features < stop))
            tables[part] = columns.reshape(action_count, -1)
    return tables


def _has_equal_rows(cells: Sequence[object], row_length: int) -> bool:
    return len(set(itertools.batched(cells, row_length, strict=True))) == 1


def _is_declared_part(part: ObservationPart, declaration: Any) -> bool:
    return isinstance(declaration, str | int) and (part.path == (declaration,) or _get_part_name(part) == declaration)


def _get_part_name(part: ObservationPart) -> str:
    return get_element_names("obs", part.path, ())[0]


def compute_item_inputs(layout: ItemLayout, x: Floats, items: Ints) -> Floats:
    """Return in float64 the input of `items[row]` in the state `x[row]`, for each row."""
    inputs = np.empty((len(x), get_item_input_width(layout)))
    _write_item_inputs(layout, x, items, inputs)
    return inputs


@kernel
def _write_item_inputs(layout: ItemLayout, x: Floats, items: Ints, inputs: Floats) -> None:
    for row in range(len(x)):
        write_shared_input(layout, x[row], inputs[row])
        write_item_input(layout, x[row], items[row], inputs[row])


@inline
def write_shared_input(layout: ItemLayout, x: Floats, item_input: Floats) -> None:
    """Write the part of `item_input` that is the same for all items, from a state's encoded columns `x`."""
    item_count, attribute_count = layout.item_columns.shape
    for attribute in range(attribute_count):
        total = 0.0
        for item in range(item_count):
            total += np.float64(x[layout.item_columns[item, attribute]])
        item_input[attribute_count + attribute] = total / item_count
    for index in range(len(layout.shared_columns)):
        item_input[2 * attribute_count + index] = x[layout.shared_columns[index]]


@inline
def write_item_input(layout: ItemLayout, x: Floats, item: int, item_input: Floats) -> None:
    """Complete `item_input` for `item`, after one call of `write_shared_input` for the same `x`."""
    attribute_count = layout.item_columns.shape[1]
    for attribute in range(attribute_count):
        item_input[attribute] = x[layout.item_columns[item, attribute]] - item_input[attribute_count + attribute]
