"""ForestQ, the default agent: Q(λ) on a linear forest, with warm starts from a rule or a log."""

import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any, Self, override

import gymnasium
import numpy as np

from qforest._core.arrays import Arrays, Flags, Floats
from qforest._core.exceptions import validate_count
from qforest._core.jit import bind_kernel
from qforest._core.storage import check_stored, is_in_range
from qforest.agents.forest_agent import ForestAgent
from qforest.agents.forest_q.acting import select_action, select_vector_env_action
from qforest.agents.forest_q.autoregressive import AutoregressiveQFunction, make_autoregressive_q_function
from qforest.agents.forest_q.change_detection import COOLDOWN_EPISODES, apply_warm_restart, detect_return_drop
from qforest.agents.forest_q.codec import wrap_observe_kernel, wrap_selection_kernel
from qforest.agents.forest_q.discrete import make_discrete_q_function
from qforest.agents.forest_q.head_selection import (
    SELECTION_STEPS,
    get_table_arrays,
    read_item_table,
    replace_head,
    select_item_layout,
)
from qforest.agents.forest_q.imitation import IMITATION_STEPS, Imitation, LabeledState, attach_priors
from qforest.agents.forest_q.learning import add_training_updates, observe_transition
from qforest.agents.forest_q.q_function import QFunction
from qforest.agents.forest_q.settings import ForestQSettings
from qforest.agents.forest_q.stages import compute_grid_size, requires_stages
from qforest.agents.forest_q.state import ForestQState, make_action_repeats, make_forest_q_buffer, make_forest_q_state
from qforest.envs.loading import make_env
from qforest.envs.vector import open_single_env
from qforest.forest.frozen import FrozenForest
from qforest.policy import Policy
from qforest.spaces.action_selection import INVALID
from qforest.spaces.columns import make_columns
from qforest.spaces.introspection import describe_items
from qforest.spaces.items import ItemLayout, ItemTable
from qforest.training.evaluation.rollout import make_policy_function
from qforest.training.rules import CheckedRule, PolicyFunction, check_rule_signature, load_rule

_LOGGER = logging.getLogger("qforest")
_WARM_RESTART_WARNING = (
    "At step %s the returns have dropped as if the problem had changed. The forest is kept, and from now on learns "
    "from the newer transitions only. To keep replaying the older ones, set restarts=False."
)
_PER_ITEM_MESSAGE = (
    "From step %s, one model scores each action from its own row of %s. "
    "To turn this off, set action_features = False on the environment."
)
_JOINT_MESSAGE = (
    "From step %s, each action has its own model again, because the rows of %s do not explain the transitions. "
    "To keep one model for all rows, set action_features = True on the environment."
)


class ForestQ(ForestAgent[ForestQSettings]):
    """Q(λ) on growing forests with linear leaves. Its defaults are meant for any problem.

    Parameters
    ----------
    env : str, gymnasium.Env or gymnasium.vector.VectorEnv, optional
        An environment, a vector environment, a Gymnasium id, `module:Name` or `path/file.py:Name`.
    seed, observation_space, action_space
        As for `Agent`.
    **settings
        Hyperparameters. `qforest settings forest-q` lists them.
    """

    name = "forest-q"
    settings_type = ForestQSettings
    default_steps = 200_000

    _vector_act_kernel: Callable[[int, Floats, Flags], Any] | None = None  # compiled on first use
    _imitation: Imitation | None = None
    _item_table: ItemTable | None = None  # the observation's table with one row for each action
    _item_layout: ItemLayout | None = None  # its layout, while the per-item head is selected
    _is_saved_as_joint = False  # format 1 has one output for each of up to 1,024 joint actions

    @staticmethod
    def make_env(env: Any, /, **kwargs: Any) -> Any:
        return env if isinstance(env, gymnasium.vector.VectorEnv) else make_env(env, **kwargs)

    @property
    def uses_action_features(self) -> bool:
        """Whether one model scores each action from its row of the observation. It is first decided at step 128."""
        return self._item_layout is not None

    @property
    @override
    def is_imitating(self) -> bool:
        return self._imitation is not None

    @property
    @override
    def has_prior(self) -> bool:
        return bool(self._state.prior_weight[0])

    def learn_from(self, log: Any, **columns: Any) -> Self:
        """Pretrain on logged transitions as a warm start, and return the agent.

        The agent learns as if it had taken those steps itself, but they are not counted in `steps`.

        Parameters
        ----------
        log : path or data frame
            The logged transitions, as for `qforest.fit`.
        **columns
            The names of the log's columns, as for `qforest.fit`.
        """
        from qforest.datasets.pretraining import read_transitions

        transitions = read_transitions(log, columns, self.observations, self.actions)
        self.abandon_episode()
        self.selection.clear_selection()
        for features, mask, *outcome in transitions:
            self._act_kernel(features, mask)
            self._observe_kernel(*outcome)
            self.recorder.uses_masks |= not mask.all()
        return self

    def warm_start(self, rule: PolicyFunction | str, steps: int | None = None) -> Self:
        """Imitate `rule` during the next 5,000 training steps, and return the agent.

        From then on, the agent departs from its imitation only where it has evidence of a gain. Neither its policy
        nor its file needs the rule.

        Parameters
        ----------
        rule : callable or str
            A function of `(observation, info)` that returns an action, a `Policy`, or the name of one as in `train`.
        steps : int, optional
            The steps to train for now, which count toward `steps`. By default 5,000, or 0 without an environment.
            The rest of the imitation takes place in later calls of `learn` or `act`.
        """
        rule = load_rule(rule) if isinstance(rule, str) else rule
        check_rule_signature(rule, "The argument rule")
        steps = validate_count("steps", IMITATION_STEPS * (self.env is not None) if steps is None else steps)
        if isinstance(rule, Policy) and self.env is not None:
            with open_single_env(self.env) as env:
                rule = make_policy_function(rule, env)
        self._imitation = Imitation(CheckedRule(rule, self.actions, self.observations))
        return self.learn(steps) if steps else self

    @override
    def act(self, observation: Any, info: Mapping[str, Any] | None = None) -> Any:
        action = super().act(observation, info)
        if imitation := self._imitation:
            features, mask = self._read_state(observation, info)
            label = imitation.rule.select_stored_action(observation, info or {}, mask)
            imitation.samples.append(LabeledState(features.copy(), mask.copy(), label))
            if imitation.is_fit_due:
                self._bind_state(imitation.fit_priors(self._state))
            if imitation.is_finished:
                self._imitation = None
        return action

    def select_vector_env_action(self, env_count: int, env_index: int, observation: Any, info: Any) -> Any:
        """Return an action for one sub-environment. Unlike `act`, it adds nothing to the replay buffer."""
        if self._vector_act_kernel is None:
            state = self._state
            workspace = state, make_action_repeats(state.q_function, env_count), np.zeros_like(state.buffer.rows.x[0])
            examples = env_index, np.empty(0), self.actions.all_allowed
            self._vector_act_kernel = bind_kernel(select_vector_env_action, workspace, *examples)
            if isinstance(state.q_function, AutoregressiveQFunction):
                self._vector_act_kernel = wrap_selection_kernel(state.q_function.codec, self._vector_act_kernel)
        kernel = functools.partial(self._vector_act_kernel, env_index)
        return self.actions.decode_action(self._select_stored_action(kernel, observation, info))

    def load_state_arrays(self, saved: Arrays) -> None:
        if table := read_item_table(saved, self._state.buffer):
            self._item_table, self._item_layout = table, table.layout if "agent.item_inputs" in saved else None
            self._initialize_state()
        if "agent.prior_weight" in saved:
            self._bind_state(attach_priors(self._state))
        super().load_state_arrays(saved)

    def _read_env_attributes(self, env: Any) -> None:
        self._item_table = describe_items(env, self.observations, self.actions)

    def _read_policy_form(self, policy: Policy) -> None:
        self._is_saved_as_joint = policy.stage_starts is None

    def _initialize_state(self) -> None:
        settings, actions, columns = self.settings, self.actions, make_columns(self.observations.features)
        q_function: QFunction
        if requires_stages(actions) and not self._is_saved_as_joint:
            mask_size = sum(component.size for component in actions.components)
            buffer = make_forest_q_buffer(settings, columns, mask_size, len(actions.components))
            q_function = make_autoregressive_q_function(settings, buffer, actions)
        else:
            buffer = make_forest_q_buffer(settings, columns, len(actions.all_allowed))
            q_function = make_discrete_q_function(settings, buffer, self._item_layout)
        state = make_forest_q_state(settings, buffer, q_function, self.seed)
        self._bind_state(state._replace(has_continuous_actions=compute_grid_size(actions) > 0))

    def _bind_state(self, state: ForestQState) -> None:
        if isinstance(q_function := state.q_function, AutoregressiveQFunction):
            self._bind_kernels(state, select_action, observe_transition, q_function.codec.action)
            self._act_kernel = wrap_selection_kernel(q_function.codec, self._act_kernel)
            self._observe_kernel = wrap_observe_kernel(q_function.codec, self._observe_kernel)
        else:
            self._bind_kernels(state, select_action, observe_transition)
        self._observe_kernel = add_training_updates(state, self._observe_kernel)
        self._vector_act_kernel = None
        if self._item_table:
            self._observe_kernel = functools.partial(self._observe_and_select_head, self._observe_kernel)

    def _observe_and_select_head(self, observe_kernel: Callable[..., int], *transition: Any) -> int:
        """Call `observe_kernel`. Then, if it is due, decide whether the table holds the features of the actions."""
        state, table, status = self._state, self._item_table, observe_kernel(*transition)
        step_count = state.buffer.cursor["step_count"]
        if table and status != INVALID and step_count in SELECTION_STEPS and self._can_replace_head():
            layout = select_item_layout(state, table, self.seed)
            if layout is not self._item_layout:
                state = replace_head(state, self.settings, layout)
                if self._imitation and state.prior_weight[0]:
                    state = self._imitation.fit_priors(state)
                self._bind_state(state)
                self._item_layout = layout
                _LOGGER.warning(_PER_ITEM_MESSAGE if layout else _JOINT_MESSAGE, f"{step_count:,}", table.name)
        return status

    def _can_replace_head(self) -> bool:
        """Return False if a new head would lose a warm restart, or a prior whose samples are gone."""
        state, has_samples = self._state, self._imitation and self._imitation.samples
        return not (state.progress["restart_row"] or (state.prior_weight[0] and not has_samples))

    def _on_episode_end(self) -> None:
        """Detect a change of problem, unless episodes can terminate: then the policy itself can cause abrupt drops."""
        progress = self._state.progress
        is_enabled = self.settings.restarts and not self._state.reward_statistics["mean_length"]
        is_due = is_enabled and self.episodes - progress["earlier_episodes"] >= COOLDOWN_EPISODES
        if is_due and (episode_count := detect_return_drop(self.history)):
            progress["earlier_episodes"] = self.episodes
            if apply_warm_restart(self._state, int(self.history.lengths[-episode_count:].sum())):
                _LOGGER.warning(_WARM_RESTART_WARNING, f"{self.steps:,}")

    def _get_policy_form(self) -> dict[str, Any]:
        form = {"gap_scale": 1 - self.settings.gap_penalty, "item_layout": self._item_layout}
        if isinstance(q_function := self._state.q_function, AutoregressiveQFunction):
            return form | {"stage_starts": q_function.get_stage_starts(), "grid_size": compute_grid_size(self.actions)}
        return form

    def _freeze_forest(self) -> FrozenForest:
        return self._state.q_function.freeze_forest()

    def _count_leaf_slots(self) -> int:
        return self._state.q_function.count_leaf_slots()

    def _get_model_state(self, leaf_count: int, row_count: int) -> dict[str, object]:
        state = self._state
        return {
            "stream": state.stream,
            "progress": state.progress,
            "rewards": state.reward_statistics,
            "noise": state.noise_statistics,
            "prior_weight": state.prior_weight if state.prior_weight[0] else {},
            "item_table": get_table_arrays(self._item_table),
        } | state.q_function.get_stored_state(leaf_count, row_count)

    def _validate_model_state(self, leaf_count: int) -> None:
        state, cursor = self._state, self._state.buffer.cursor
        state.q_function.check_stored_state(leaf_count)
        check_stored(
            state.prior_weight[0] >= 0, f"agent.prior_weight must not be negative, got {state.prior_weight[0]}"
        )
        for field, maximum in (
            ("earlier_episodes", self.episodes),
            ("processed_row_count", cursor["row_count"]),
            ("restart_row", max(cursor["row_count"] - 1, 0)),
            ("restart_step", cursor["step_count"]),
        ):
            value = state.progress[field]
            check_stored(is_in_range(value, 0, maximum), f"{field} must be in [0, {maximum}], got {value}")
