"""Record an environment's episodes as a log table."""

import itertools
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
import polars as pl

from qforest._core.arrays import Flags, Floats, Ints
from qforest._core.files import PathLike
from qforest.datasets.action_columns import get_component_column_names
from qforest.spaces.actions import ActionSpace
from qforest.spaces.factored import ActionPart, FactoredActionSpace
from qforest.spaces.introspection import describe_spaces
from qforest.spaces.mask_columns import get_mask_column_names
from qforest.spaces.observations import Feature
from qforest.tables.normalization import make_name_key
from qforest.tables.table import Table
from qforest.tables.writing import write_table


class DatasetRecorder(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Records a row for each decision, and one for the final observation of an episode that did not terminate.

    `env` gives its masks in `info`. If it gives any, the table has an `allowed_ACTION` column for each action,
    or an `allowed_COMPONENT_LEVEL` column for each level of each discrete component of a factored action.
    """

    def __init__(self, env: gymnasium.Env[Any, Any], mask_as_features: bool = False) -> None:
        super().__init__(env)
        self._observations, self._actions = describe_spaces(env, mask_as_features)
        self._episodes: dict[int | None, list[list[Any]]] = {}  # by seed, so that a repeated episode is replaced

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        result = self.env.reset(seed=seed, options=options)
        self._rows = self._episodes[seed] = []
        self._add_row(*result)
        return result

    def step(self, action: Any) -> Any:
        stored_action = self._actions.encode_action(action)  # first, since `step` may modify an array in place
        result = self.env.step(action)
        observation, reward, terminated, *_, info = result
        self._rows[-1][2:] = stored_action, float(reward), bool(terminated)
        if not terminated:
            self._add_row(observation, info)
        return result

    def _add_row(self, observation: Any, info: Any) -> None:
        """Append the features and the mask. `step` fills in the action, the reward and the terminal flag."""
        features, mask = self._observations.read_features(observation), self._actions.read_mask(info)
        self._rows.append([features, mask, None, None, False])

    def save(self, path: PathLike) -> None:
        """Write the table. A fixed column whose name a feature also has gets the prefix `log_`."""
        lengths = list(map(len, self._episodes.values()))
        rows, masks, stored_actions, rewards, terminated = zip(*itertools.chain(*self._episodes.values()), strict=True)
        features = map(_decode_cells, self._observations.features, np.array(rows).T, strict=True)
        indices = np.repeat(np.arange(len(lengths)), lengths), np.concatenate(list(map(np.arange, lengths)))
        mask_columns, action_columns = (
            self._make_mask_columns(masks),
            _make_action_columns(self._actions, stored_actions),
        )
        used_names = set(map(make_name_key, self._observations.names))
        fixed_names = "episode", "step", *action_columns, "reward", "terminated"
        fixed = ["log_" * (make_name_key(name) in used_names) + name for name in fixed_names]
        names = [*fixed[:2], *self._observations.names, *mask_columns, *fixed[2:]]
        outcomes = map(pl.Series, (rewards, terminated))
        cells = [*indices, *features, *mask_columns.values(), *action_columns.values(), *outcomes]
        write_table(Table(names, cells, range(len(rows))), path)

    def _make_mask_columns(self, masks: Sequence[Flags]) -> dict[str, Ints]:
        actions = self._actions
        if all(mask is actions.all_allowed for mask in masks):
            return {}
        # As in training, a mask that is cleared at truncation forbids nothing.
        allowed = np.array([actions.all_allowed if actions.get_mask_error(mask) else mask for mask in masks], np.int8)
        return dict(zip(get_mask_column_names(actions.mask_labels, self._observations.names), allowed.T, strict=True))


def _make_action_columns(actions: ActionSpace, stored_actions: Sequence[Any]) -> dict[str, pl.Series]:
    """Return the label of each joint action, or a column for each component. A stored action of None is blank."""
    if not isinstance(actions, FactoredActionSpace):
        labels = actions.mask_labels
        return {"action": pl.Series([None if index is None else labels[index] for index in stored_actions])}
    blank = np.full(len(actions.components), np.nan)
    values = np.array([blank if action is None else action for action in stored_actions])
    dtypes = [_get_column_dtype(part) for part in actions.parts for _ in range(part.size)]
    columns = zip(get_component_column_names(actions.names), values.T, dtypes, strict=True)
    return {name: pl.Series(cells, nan_to_null=True).cast(dtype) for name, cells, dtype in columns}


def _get_column_dtype(part: ActionPart) -> type[pl.DataType]:
    """Return a type that holds the values of `part` exactly, and writes a float32 as 20.1 and not 20.100000381."""
    if part.is_integer:
        return pl.Int64
    return pl.Float32 if np.can_cast(part.dtype, np.float32) else pl.Float64


def _decode_cells(feature: Feature, values: Floats) -> Any:
    if feature.levels:
        return pl.Series([str(feature.decode_value(value)) for value in values.tolist()])
    return values.astype(np.int64) if feature.codes and np.isfinite(values).all() else values
