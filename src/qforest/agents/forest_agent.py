"""The base class of the agents that train a forest from a replay buffer."""

import abc
from typing import Any

from qforest._core.arrays import Arrays, Records
from qforest._core.settings import Settings
from qforest._core.storage import check_stored, flatten_state, restore_state
from qforest.agents.base import Agent
from qforest.agents.replay_buffer import check_replay_buffer, get_used_rows
from qforest.forest.frozen import FrozenForest
from qforest.forest.trees import count_used_slots
from qforest.spaces.columns import get_scaling


class ForestAgent[SettingsT: Settings](Agent[SettingsT]):
    """Saves and restores a `_state` that is a named tuple with a replay `buffer` and a model."""

    def _reset_episode_state(self) -> None:
        self._state.buffer.cursor["is_mid_episode"] = False

    def _freeze_values(self) -> tuple[Records, FrozenForest]:
        return self._state.buffer.columns.copy(), self._freeze_forest()

    def get_state_arrays(self) -> Arrays:
        return flatten_state(self._get_stored_state(self._count_leaf_slots()), "agent")

    def load_state_arrays(self, saved: Arrays) -> None:
        leaf_count = (len(saved["agent.forest.trees.nodes.child"]) + 1) // 2
        check_stored(leaf_count, "the forest has no nodes")
        restore_state(self._state.buffer.cursor, "agent.cursor", saved)  # first, because it holds the row count
        restore_state(self._get_stored_state(leaf_count), "agent", saved)
        check_replay_buffer(self._state.buffer)
        self._validate_model_state(leaf_count)

    def _count_leaf_slots(self) -> int:
        """Return the leaf count of the largest tree. By default, the model is `_state.forest`."""
        return count_used_slots(self._state.forest.trees)

    def _get_stored_state(self, leaf_count: int) -> dict[str, Any]:
        """Return views of the state that is saved, by stored key."""
        buffer = self._state.buffer
        rows = get_used_rows(buffer)
        return {
            "cursor": buffer.cursor,
            "rows": rows,
            "columns": get_scaling(buffer.columns),
            "first_features": buffer.calibration_features,
            "value_samples": buffer.value_samples,
        } | self._get_model_state(leaf_count, len(rows.x))

    @abc.abstractmethod
    def _freeze_forest(self) -> FrozenForest: ...

    @abc.abstractmethod
    def _get_model_state(self, leaf_count: int, row_count: int) -> dict[str, Any]:
        """Return views of the saved state outside the buffer, for `leaf_count` leaves per tree and `row_count` rows."""

    @abc.abstractmethod
    def _validate_model_state(self, leaf_count: int) -> None:
        """Check every index and count in the restored `_get_model_state`."""
