"""Select between the joint and the per-item head during a run, and train the new one from the replay buffer."""

import numpy as np

from qforest._core.arrays import Arrays
from qforest._core.jit import bind_kernel, make_record
from qforest._core.rng import derive_seed_sequence
from qforest.agents.forest_q.discrete import make_discrete_q_function
from qforest.agents.forest_q.item_validation import has_action_features
from qforest.agents.forest_q.learning import train_q_function
from qforest.agents.forest_q.noise import NOISE_STATISTICS_DTYPE
from qforest.agents.forest_q.settings import ForestQSettings
from qforest.agents.forest_q.state import ForestQState
from qforest.agents.replay_buffer import ReplayBuffer, get_used_rows
from qforest.policy.serialization import read_item_layout
from qforest.spaces.columns import share_scaling
from qforest.spaces.items import ItemLayout, ItemTable

SELECTION_STEPS = frozenset(128 * 4**power for power in range(5))  # the columns are calibrated by the first
_UNKNOWN_ACTION = 2**16 - 1  # as the greedy action of a row, it cuts the trace wherever the action gap is positive


def get_table_arrays(table: ItemTable | None) -> Arrays:
    """Return the stored form of `table`, by stored key."""
    return {"item_columns": table.layout.item_columns, "is_declared": np.array(table.is_declared)} if table else {}


def read_item_table(saved: Arrays, buffer: ReplayBuffer) -> ItemTable | None:
    """Return the table of a saved agent, if it has one. Its name is not stored."""
    if (key := "agent.item_table.item_columns") not in saved:
        return None
    layout = read_item_layout(saved, key, buffer.rows.action_masks.shape[1], len(buffer.columns))
    return ItemTable("the observation", layout, bool(saved["agent.item_table.is_declared"]))


def select_item_layout(state: ForestQState, table: ItemTable, seed: int) -> ItemLayout | None:
    """Return the layout of `table` if it is declared or passes the test, and otherwise None for the joint head."""
    rng = np.random.default_rng(derive_seed_sequence(seed, "action features"))
    return table.layout if table.is_declared or has_action_features(state.buffer, table.layout, rng) else None


def replace_head(state: ForestQState, settings: ForestQSettings, layout: ItemLayout | None) -> ForestQState:
    """Return `state` with a new Q-function that has been trained on the replay buffer, as if from the first step."""
    buffer = state.buffer
    if layout:
        share_scaling(buffer.columns, buffer.value_samples, layout.item_columns, get_used_rows(buffer).x)
    q_function = make_discrete_q_function(settings, buffer, layout)
    q_function.greedy_actions[:] = _UNKNOWN_ACTION
    state = state._replace(
        q_function=q_function, progress=state.progress.copy(), noise_statistics=make_record(NOISE_STATISTICS_DTYPE)
    )
    for field in ("processed_row_count", "last_train_step", "last_average_step"):
        state.progress[field] = 0
    _replay_history(state)
    return state


def _replay_history(state: ForestQState) -> None:
    """Run the training updates of the steps so far, on a copy of the cursor that hides the later rows."""
    row_count, step_count = int(state.buffer.cursor["row_count"]), int(state.buffer.cursor["step_count"])
    cursor = state.buffer.cursor.copy()
    train = bind_kernel(train_q_function, state._replace(buffer=state.buffer._replace(cursor=cursor)))
    for step in range(state.settings["warm_up"], step_count + 1, state.settings["train_every"]):
        cursor["step_count"], cursor["row_count"] = step, row_count * step // step_count
        train()
