"""A Q-function that selects the components of an action one at a time, and never enumerates joint actions.

    Q(s, a) = V(s) + Σ_k [f_k(s, a_1, ..., a_k) − max_level f_k(s, a_1, ..., level)]

Each f_k and V is a *stage*: a `DiscreteQFunction` of its own, with the earlier levels as extra input columns. By the
chain rule for advantages (Kuba et al., 2021), this can express any Q-function, so components can share a cost. The
greedy action takes one pass over the stages (Metz et al., 2017), and a bootstrap needs only V. All stages step on the
same TD error.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from qforest._core.arrays import Flags, Floats, Ints, Record
from qforest._core.jit import inline
from qforest._core.rng import sample_uniform
from qforest._core.state_list import StateList, get_state, make_state_list
from qforest.agents.forest_q import q_function as interface
from qforest.agents.forest_q.codec import (
    LevelCodec,
    has_allowed_action,
    make_codec,
    mask_levels,
    read_action,
    write_action,
)
from qforest.agents.forest_q.discrete import sample_softmax, select_greedy
from qforest.agents.forest_q.settings import ForestQSettings
from qforest.agents.forest_q.stages import Stage, compute_grid_size, load_stage_row, make_stages
from qforest.agents.forest_q.state import compute_batch_capacity
from qforest.agents.replay_buffer import NO_TRANSITION, ReplayBuffer, get_newest_id, get_row_index
from qforest.forest.frozen import FrozenForest, concatenate_forests
from qforest.forest.relevance import mark_features_relevant
from qforest.policy.forms.autoregressive import encode_level
from qforest.spaces.action_selection import INVALID, sample_allowed_action
from qforest.spaces.actions import ActionSpace

_CORRELATED_DRAW_PROBABILITY = 0.2


class AutoregressiveQFunction(NamedTuple):
    stages: StateList[Stage]  # one for each component, and then V
    codec: LevelCodec
    levels: Ints  # scratch, by stage
    latest_mask: Flags  # of the newest row, in the form of the action space
    allowed_levels: Flags  # scratch: the mask of one stage
    is_level_column: Flags  # [column]
    advantages: Floats  # [item, stage]: the advantage of the level that was taken, and then their sum

    def allocate_actions(self, action_count: int) -> Ints:
        return np.zeros((action_count, len(self.levels)), np.int64)

    def count_action_indices(self) -> int:
        return 0

    def freeze_forest(self) -> FrozenForest:
        return concatenate_forests([stage.q.freeze_forest() for stage in self._get_frozen_stages()])

    def get_stage_starts(self) -> Ints:
        """Return the `stage_starts` of the frozen forest."""
        tree_counts = [stage.q.count_frozen_trees() for stage in self._get_frozen_stages()]
        return np.cumsum([0, *tree_counts, 0][: len(self.stages.states) + 1])

    def _get_frozen_stages(self) -> list[Stage]:
        """Return the stages that a policy needs. Only one with joint actions reports values, and so needs V."""
        return list(self.stages.states[: None if self.codec.is_joint else -1])

    def attach_priors(self, weight: Floats) -> Self:
        *stages, value_stage = self.stages.states
        stages = [stage._replace(q=stage.q.attach_priors(weight)) for stage in stages]
        return self._replace(stages=make_state_list([*stages, value_stage]))

    def shift_values(self, shift: float) -> None:
        self.stages.states[-1].q.shift_values(shift)

    def count_leaf_slots(self) -> int:
        return max(stage.q.count_leaf_slots() for stage in self.stages.states)

    def get_stored_state(self, leaf_count: int, row_count: int) -> dict[str, Any]:
        *stages, value_stage = (stage.q.get_stored_state(leaf_count, row_count) for stage in self.stages.states)
        return value_stage | {"stages": stages}

    def check_stored_state(self, leaf_count: int) -> None:
        for stage in self.stages.states:
            stage.q.check_stored_state(leaf_count)


def make_autoregressive_q_function(
    settings: ForestQSettings, buffer: ReplayBuffer, actions: ActionSpace
) -> AutoregressiveQFunction:
    """Return an untrained Q-function. The rows of `buffer` must have a level column for each component."""
    codec = make_codec(actions, compute_grid_size(actions))
    stage_count, column_count = len(codec.sizes), len(buffer.columns)
    return AutoregressiveQFunction(
        make_state_list(make_stages(settings, buffer, actions, codec.sizes.tolist())),
        codec,
        np.zeros(stage_count, np.int64),
        actions.all_allowed.copy(),
        np.zeros(codec.sizes.max(), np.bool_),
        np.arange(column_count + stage_count) >= column_count,
        np.zeros((compute_batch_capacity(settings), stage_count + 1)),
    )


@interface.is_valid_mask.register(AutoregressiveQFunction)
def _is_valid_mask(q: AutoregressiveQFunction, mask: Flags) -> bool:
    return has_allowed_action(q.codec, mask)


@interface.store_mask.register(AutoregressiveQFunction)
def _store_mask(q: AutoregressiveQFunction, buffer: ReplayBuffer, mask: Flags) -> None:
    """Keep `mask` for `store_action`, because the mask of a stage can depend on the earlier levels."""
    for index in range(len(mask)):
        q.latest_mask[index] = mask[index]
    buffer.rows.action_masks[get_row_index(buffer, get_newest_id(buffer))] = True


@interface.select_action.register(AutoregressiveQFunction)
def _select_action(
    q: AutoregressiveQFunction, x: Floats, row_id: int, mask: Flags, stream: Record, temperature: float
) -> int:
    """The leaves are not cached, because the level columns of `x` change if another action is taken."""
    for index in range(len(q.levels)):
        stage, allowed = get_state(q.stages, index), q.allowed_levels[: q.codec.sizes[index]]
        mask_levels(q.codec, mask, q.levels, index, allowed)
        greedy = select_greedy(stage.q, x, interface.UNSTORED_ROW_ID, allowed)
        if row_id != interface.UNSTORED_ROW_ID:
            stage.q.greedy_actions[get_row_index(stage.buffer, row_id)] = greedy
        q.levels[index] = sample_softmax(stage.q, allowed, stream, temperature) if temperature else greedy
        x[stage.level_column] = encode_level(q.levels[index], len(allowed))
    write_action(q.codec, q.levels)
    return 0


@interface.sample_action.register(AutoregressiveQFunction)
def _sample_action(q: AutoregressiveQFunction, stream: Record, mask: Flags, actions: Ints, index: int) -> None:
    """Some draws use the same random numbers for every stage. Otherwise, "all off" would be exponentially rare."""
    is_correlated, initial_state = sample_uniform(stream) < _CORRELATED_DRAW_PROBABILITY, stream.state
    for stage_index in range(len(q.levels)):
        if is_correlated:
            stream.state = initial_state
        actions[index, stage_index] = _sample_level(q, stream, mask, actions[index], stage_index)


@inline
def _sample_level(q: AutoregressiveQFunction, stream: Record, mask: Flags, levels: Ints, index: int) -> int:
    """Return a random allowed level of the stage at `index`, after the earlier `levels`."""
    allowed = q.allowed_levels[: q.codec.sizes[index]]
    mask_levels(q.codec, mask, levels, index, allowed)
    if sample_uniform(stream) < get_state(q.stages, index).bound_probability:
        allowed[1:-1] = False
    return sample_allowed_action(stream, allowed)


@interface.select_if_allowed.register(AutoregressiveQFunction)
def _select_if_allowed(q: AutoregressiveQFunction, levels: Ints, mask: Flags) -> int:
    for index in range(len(levels)):
        mask_levels(q.codec, mask, levels, index, q.allowed_levels[: q.codec.sizes[index]])
        if not q.allowed_levels[levels[index]]:
            return INVALID
    write_action(q.codec, levels)
    return 0


@interface.store_action.register(AutoregressiveQFunction)
def _store_action(q: AutoregressiveQFunction, buffer: ReplayBuffer, row_id: int, action: Floats) -> None:
    """Store the levels as columns of the row, and the mask of each discrete stage, which includes its level."""
    row = get_row_index(buffer, row_id)
    read_action(q.codec, action, q.levels)
    for index, level in enumerate(q.levels):
        stage = get_state(q.stages, index)
        buffer.rows.x[row, stage.level_column] = encode_level(level, q.codec.sizes[index])
        allowed = buffer.rows.action_masks[row, stage.mask_start : stage.mask_stop]
        if len(allowed):
            mask_levels(q.codec, q.latest_mask, q.levels, index, allowed)
            allowed[level] = True


@interface.update_input_statistics.register(AutoregressiveQFunction)
def _update_input_statistics(
    q: AutoregressiveQFunction, buffer: ReplayBuffer, first_id: int, max_effect: float
) -> None:
    for index in range(len(q.stages.addresses)):
        stage = get_state(q.stages, index)
        for row_id in range(first_id, get_newest_id(buffer)):
            load_stage_row(stage, buffer, get_row_index(buffer, row_id))
        interface.update_input_statistics(stage.q, stage.buffer, first_id, max_effect)


@interface.normalize_inputs.register(AutoregressiveQFunction)
def _normalize_inputs(q: AutoregressiveQFunction) -> None:
    for index in range(len(q.stages.addresses)):
        interface.normalize_inputs(get_state(q.stages, index).q)


@interface.evaluate_row.register(AutoregressiveQFunction)
def _evaluate_row(q: AutoregressiveQFunction, buffer: ReplayBuffer, row_id: int, item: int) -> interface.RowValues:
    row, value_stage = get_row_index(buffer, row_id), get_state(q.stages, len(q.levels))
    load_stage_row(value_stage, buffer, row)
    value = interface.evaluate_row(value_stage.q, value_stage.buffer, row_id, item).action_value
    advantage, is_greedy = 0.0, True
    if buffer.rows.transitions[row].outcome != NO_TRANSITION:
        for index in range(len(q.levels)):
            stage = get_state(q.stages, index)
            load_stage_row(stage, buffer, row)
            scores = interface.evaluate_row(stage.q, stage.buffer, row_id, item)
            q.advantages[item, index] = scores.action_value - scores.max_allowed_value
            advantage += q.advantages[item, index]
            is_greedy &= scores.is_greedy
    q.advantages[item, -1] = advantage
    return interface.RowValues(value, value, value + advantage, is_greedy)


@interface.add_held_out_error.register(AutoregressiveQFunction)
def _add_held_out_error(q: AutoregressiveQFunction, buffer: ReplayBuffer, row: int, item: int, td_error: float) -> None:
    for index in range(len(q.stages.addresses)):
        stage = get_state(q.stages, index)
        interface.add_held_out_error(stage.q, stage.buffer, row, item, td_error)


@interface.update_learning_rates.register(AutoregressiveQFunction)
def _update_learning_rates(q: AutoregressiveQFunction, step_size: float) -> None:
    for index in range(len(q.stages.addresses)):
        stage = get_state(q.stages, index)
        mark_features_relevant(stage.q.relevance.statistics, q.is_level_column[: len(stage.buffer.columns)])
        interface.update_learning_rates(stage.q, step_size)


@interface.compute_regularization_strength.register(AutoregressiveQFunction)
def _compute_regularization_strength(q: AutoregressiveQFunction) -> float:
    """Return the mean over the components."""
    total = 0.0
    for index in range(len(q.levels)):
        total += interface.compute_regularization_strength(get_state(q.stages, index).q)
    return total / len(q.levels)


@interface.prefetch_item.register(AutoregressiveQFunction)
def _prefetch_item(q: AutoregressiveQFunction, row: int, item: int) -> None:
    interface.prefetch_item(get_state(q.stages, len(q.levels)).q, row, item)


@interface.fit_item.register(AutoregressiveQFunction)
def _fit_item(q: AutoregressiveQFunction, buffer: ReplayBuffer, row: int, item: int, target: float) -> None:
    """Fit each term of Q to `target` minus the others. A stage's best score then tracks V's error, and stays small."""
    value_stage = get_state(q.stages, len(q.levels))
    interface.fit_item(value_stage.q, value_stage.buffer, row, item, target - q.advantages[item, -1])
    error = value_stage.q.split_data.residuals[row]
    for index in range(len(q.levels)):
        stage = get_state(q.stages, index)
        interface.fit_item(stage.q, stage.buffer, row, item, q.advantages[item, index] + error)


@interface.grow_trees.register(AutoregressiveQFunction)
def _grow_trees(q: AutoregressiveQFunction, buffer: ReplayBuffer, stream: Record, row_id: int) -> None:
    for index in range(len(q.stages.addresses)):
        stage = get_state(q.stages, index)
        interface.grow_trees(stage.q, stage.buffer, stream, row_id)


@interface.renormalize_leaves.register(AutoregressiveQFunction)
def _renormalize_leaves(q: AutoregressiveQFunction) -> None:
    for index in range(len(q.stages.addresses)):
        interface.renormalize_leaves(get_state(q.stages, index).q)


@interface.average_and_decay.register(AutoregressiveQFunction)
def _average_and_decay(q: AutoregressiveQFunction, rate: float, decay_duration: float) -> None:
    for index in range(len(q.stages.addresses)):
        interface.average_and_decay(get_state(q.stages, index).q, rate, decay_duration)
