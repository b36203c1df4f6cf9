"""Read a batch of observations together with the action mask of each."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from qforest._core.arrays import Flags, Floats, Ints
from qforest._core.exceptions import QForestError
from qforest.spaces.actions import MASK_KEY, ActionSpace
from qforest.spaces.factored import FactoredActionSpace
from qforest.spaces.mask_columns import get_mask_column_names, read_mask_columns
from qforest.spaces.observations import ObservationSpace, is_table_source


def read_states(
    observations: ObservationSpace,
    actions: ActionSpace,
    batch: Any,
    masks: Any,
    requires_columns: bool,
    all_allowed: bool,
    encoding: str | None,
    masked_actions: Sequence[int] | None,
    read_mask: Callable[[Any], Flags],
) -> tuple[Floats, Flags]:
    """Return features as [row, feature], and as [row, flag] the flags that both `batch` and `masks` allow.

    With no mask, the flags are a read-only view that takes no memory. `requires_columns`, `all_allowed` and
    `masked_actions` apply to the `allowed_ACTION` columns of a table. `read_mask` reads the mask in an observation.
    """
    sources: list[Flags] = []
    if is_table_source(batch) or encoding is not None:
        from qforest.tables.reading import read_table

        table = read_table(batch, observations.names, encoding=encoding)
        features, row_numbers = observations.read_batch(table), table.row_numbers
        is_mask_part = [part.path[:1] == (MASK_KEY,) for part in observations.parts]
        if (is_mask := np.repeat(is_mask_part, [math.prod(part.shape) for part in observations.parts])).any():
            sources.append(_stack_masks(actions, ((None, {MASK_KEY: row[is_mask]}) for row in features)))
        names = get_mask_column_names(actions.mask_labels, observations.names)
        is_required = requires_columns and not sources
        flags = read_mask_columns(
            table, names, required=is_required, all_allowed=all_allowed, masked_actions=masked_actions
        )
        if flags is not None:
            sources.append(flags)
    else:
        features, row_numbers = observations.read_batch(batch), range(len(batch))
        is_matrix = isinstance(batch, np.ndarray) and batch.dtype != object
        if not is_matrix and any(hasattr(row, "keys") for row in batch):
            sources.append(np.array(list(map(read_mask, batch)), np.bool_))
    if masks is not None:
        if len(masks) != len(features):
            raise QForestError(f"masks must have {len(features)} rows, one for each observation, got {len(masks)}.")
        sources.append(_read_masks(actions, masks))
    if not sources:
        return features, np.broadcast_to(actions.all_allowed, (len(features), len(actions.all_allowed)))
    allowed = functools.reduce(np.logical_and, sources)
    check_masks(actions, allowed, row_numbers)
    return features, allowed


def check_masks(actions: ActionSpace, allowed: Flags, row_numbers: Sequence[int] | Ints) -> None:
    """Raise QForestError if a row of `allowed`, which is [row, flag], allows no action."""
    if allowed.all():  # much faster than a reduction by row
        return
    if isinstance(actions, FactoredActionSpace):
        has_choice = actions.has_allowed_levels(allowed)
        subjects = [f"level of {component.name}" for component in actions.discrete_components]
    else:
        has_choice, subjects = allowed.any(axis=1)[:, None], ["action"]
    if not has_choice.all():
        row, subject = np.argwhere(~has_choice)[0].tolist()
        raise QForestError(f"The mask of row {row_numbers[row]} allows no {subjects[subject]}.")


def _read_masks(actions: ActionSpace, masks: Any) -> Flags:
    """Return `masks` as [row, flag]. A matrix of flags is converted at once, and any other form by row."""
    masks = np.asarray(masks) if hasattr(masks, "columns") else masks
    is_matrix = isinstance(masks, np.ndarray) and masks.shape[1:] == actions.all_allowed.shape
    if is_matrix and (masks.dtype == np.bool_ or ((masks == 0) | (masks == 1)).all()):
        return masks.astype(np.bool_, copy=False)
    return _stack_masks(actions, (({MASK_KEY: mask}, None) for mask in masks))


def _stack_masks(actions: ActionSpace, states: Iterable[tuple[Any, Any]]) -> Flags:
    """Return as [row, flag] the mask of each `(info, observation)` pair in `states`."""
    masks = [actions.read_mask(*state) for state in states]
    return np.array(masks, np.bool_).reshape(len(masks), len(actions.all_allowed))
