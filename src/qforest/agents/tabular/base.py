"""The base class of the tabular agents, which train through Gymnasium or on a compiled model of the environment."""

import inspect
from typing import Any, ClassVar

import numpy as np

from qforest._core.arrays import Arrays, Flags, Floats, Records
from qforest._core.exceptions import QForestError
from qforest._core.jit import Handle, inline, kernel
from qforest._core.rng import make_stream
from qforest._core.storage import check_stored, flatten_state, is_in_range, restore_state
from qforest.agents.base import Agent
from qforest.envs.masking import find_mask_method
from qforest.forest.frozen import FrozenForest
from qforest.policy import Policy
from qforest.spaces.action_selection import INVALID, count_allowed_actions
from qforest.spaces.actions import DiscreteActionSpace, require_discrete_actions
from qforest.spaces.introspection import has_mask_features
from qforest.tabular.env_models import get_model_fingerprint, get_time_limit
from qforest.tabular.learner import (
    Method,
    TabularLearner,
    discard_episode,
    get_value_estimates,
    make_learner,
    select_action,
    update_learner,
)
from qforest.tabular.mdp import extract_model, is_model_equivalent
from qforest.tabular.rules import TabularTransition
from qforest.tabular.settings import TDSettings
from qforest.tabular.simulator import TabularSimulator
from qforest.tabular.state_indexing import compute_state_index, describe_discrete_spaces, freeze_table, make_axes
from qforest.training.collectors import Collector
from qforest.training.collectors.compiled import CompiledCollector


class TabularAgent[SettingsT: TDSettings](Agent[SettingsT]):
    """An agent with a table row for each observation. With several features, the last one varies fastest."""

    actions: DiscreteActionSpace
    method: ClassVar[Method]
    default_steps = 1_000_000

    _describe_spaces = staticmethod(describe_discrete_spaces)

    _compiled_collector: CompiledCollector | None = None
    _model_fingerprint: object = None  # of the model that `_compiled_collector` simulates

    @property
    def q(self) -> Floats:
        """A copy of the action values, indexed [state, action]."""
        return get_value_estimates(self._learner)

    @property
    def compiled(self) -> bool:
        """Whether `learn` samples the environment's transition table in compiled code, and never calls its `step`."""
        env = self.env
        return (
            not self._has_custom_step() and env is not None and is_model_equivalent(env) and not find_mask_method(env)
        )

    def act(self, observation: Any, info: Any = None) -> Any:
        if self._compiled_collector and self._compiled_collector.is_active:
            self._reset_episode_state()
        return super().act(observation, info)

    def _has_custom_step(self) -> bool:
        """Return whether `act` or `observe` is overridden. The compiled loop would bypass them."""
        return any(inspect.getattr_static(self, name) is not getattr(TabularAgent, name) for name in ("act", "observe"))

    def _initialize_state(self) -> None:
        axes = make_axes(self.observations, self.actions.count)
        if self.env is not None:
            env_axes = make_axes(describe_discrete_spaces(self.env, has_mask_features(self.observations))[0], 1)
            if not np.array_equal(axes, env_axes):
                sizes = (f"{' × '.join(map(str, item['size']))} states from {item['low']}" for item in (axes, env_axes))
                raise QForestError("The table has {}, but this environment has {}. Train a new agent.".format(*sizes))
        self._learner = make_learner(self.method, self.settings, axes["size"].prod(), self.actions.count, self.seed)
        self._simulator_stream = make_stream(self.seed, "world")
        self._bind_kernels((self._learner, axes), _select_table_action, _observe_transition)
        self._update_compiled_collector()

    def _select_collector(self) -> Collector:
        self._update_compiled_collector()
        return self._compiled_collector or super()._select_collector()

    def _update_compiled_collector(self) -> None:
        """Build the collector if the compiled loop applies, and rebuild it if the environment's model was edited."""
        fingerprint = get_model_fingerprint(self.env) if self.env is not None and self.compiled else None
        if fingerprint != self._model_fingerprint:
            self._compiled_collector = None
            if self.env is not None and fingerprint:
                mdp, time_limit = extract_model(self.env), get_time_limit(self.env)
                simulator = TabularSimulator(self._learner, mdp, time_limit, self._simulator_stream)
                self._compiled_collector = CompiledCollector(simulator, self._learner.action_masks)
            self._model_fingerprint = fingerprint

    def _reset_episode_state(self) -> None:
        if self._compiled_collector:
            self._compiled_collector.is_active = False
        discard_episode(self._learner)

    def _freeze_values(self) -> tuple[Records, FrozenForest]:
        learner = self._learner
        is_never_allowed = ~learner.action_masks & (learner.table.update_counts == 0)
        if len(learner.second_table.update_counts):
            is_never_allowed &= learner.second_table.update_counts == 0
        return freeze_table(self.observations, self.q, is_never_allowed)

    @classmethod
    def check_saved_size(cls, policy: Policy, saved: Arrays) -> None:
        actions = require_discrete_actions(policy.actions, "A tabular agent")
        state_count = make_axes(policy.observations, actions.count)["size"].prod()
        check_stored(len(saved["agent.allowed"]) == state_count, f"agent.allowed must have {state_count} rows")

    def get_state_arrays(self) -> Arrays:
        return flatten_state(self._get_stored_state(), "agent")

    def load_state_arrays(self, saved: Arrays) -> None:
        restore_state(self._get_stored_state(), "agent", saved)
        for table in (self._learner.table, self._learner.second_table):
            check_stored(is_in_range(table.update_counts, 0, self.steps), "an update count is out of range")
        masks = self._learner.action_masks
        check_stored(is_in_range(masks.view(np.uint8), 0, 1) and masks.any(axis=1).all(), "an action mask is invalid")
        self._learner.progress["episode_count"], self._learner.progress["step_count"] = self.episodes, self.steps

    def _get_stored_state(self) -> dict[str, Any]:
        """Return views of the state that is saved, by stored key."""
        learner = self._learner
        tables = {"allowed": learner.action_masks, "table": learner.table, "second": learner.second_table}
        return {"stream": learner.stream, **tables, "worlds_stream": self._simulator_stream}


@kernel
def _select_table_action(handle: Handle, features: Floats, mask: Flags) -> int:
    learner, axes = handle.state
    state = compute_state_index(axes, features)
    if state == INVALID or not count_allowed_actions(mask):
        return INVALID
    _update_action_mask(learner, state, mask)
    return select_action(learner, state)


@kernel
def _observe_transition(
    handle: Handle, action: int, reward: float, features: Floats, mask: Flags, terminated: bool, truncated: bool
) -> int:
    learner, axes = handle.state
    next_state = compute_state_index(axes, features)
    if next_state == INVALID or not (terminated or truncated or count_allowed_actions(mask)):
        return INVALID
    if not terminated and count_allowed_actions(mask):
        _update_action_mask(learner, next_state, mask)
    transition = TabularTransition(learner.progress.state, action, reward, next_state, terminated)
    update_learner(learner, transition, truncated)
    return 0


@inline
def _update_action_mask(learner: TabularLearner, state: int, mask: Flags) -> None:
    """Store the state's latest mask. For a model-based learner, flag a mask that excludes an action already taken."""
    for action in range(len(mask)):
        learner.action_masks[state, action] = mask[action]
        if learner.method == Method.MODEL_BASED and not mask[action] and learner.table.update_counts[state, action]:
            learner.model.has_varying_mask[state] = True
