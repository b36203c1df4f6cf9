"""The base class of all agents: action selection and learning, with the loop and persistence delegated."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any, ClassVar, Self

import gymnasium
import numpy as np

from qforest._core.arrays import Arrays, Flags, Floats, Records
from qforest._core.exceptions import QForestError
from qforest._core.files import PathLike, check_writable, make_absolute_path
from qforest._core.jit import bind_kernel
from qforest._core.progress import enable_progress
from qforest._core.rng import resolve_seed
from qforest._core.settings import Settings
from qforest._core.storage import write_qf
from qforest.agents.batch_prediction import BatchPredictor
from qforest.envs.loading import Env, VectorEnv, make_env
from qforest.envs.masking import MaskReader, find_mask_method
from qforest.envs.spec import get_env_spec, update_env_spec
from qforest.envs.vector import open_single_env
from qforest.forest.frozen import FrozenForest
from qforest.policy import Policy, PolicyOrigin
from qforest.spaces.action_selection import INVALID
from qforest.spaces.actions import MASK_KEY
from qforest.spaces.alignment import align_mask_reader
from qforest.spaces.introspection import check_env_compatibility, describe_actions, describe_spaces
from qforest.training.callbacks import CallbackArgument, CheckpointCallback, make_callbacks
from qforest.training.collectors import Collector, EnvCollector
from qforest.training.collectors.single import SingleEnvCollector
from qforest.training.collectors.vector import VectorEnvCollector
from qforest.training.env_calls import make_step_error, validate_reward
from qforest.training.history import EpisodeRecorder, History
from qforest.training.metrics import read_metrics, validate_metric_keys
from qforest.training.persistence import get_training_state, restore_agent, serialize_agent
from qforest.training.progress import ProgressBarCallback, RewardRateCallback
from qforest.training.selection import SelectionState
from qforest.training.trainer import Trainer


class Agent[SettingsT: Settings](abc.ABC):
    """A reinforcement learning agent.

    Parameters
    ----------
    env : str or gymnasium.Env, optional
        An environment, a Gymnasium id, `module:Name` or `path/file.py:Name`.
    seed : int, optional
        Fixes the whole run. By default a seed is drawn, and stored as `seed`.
    observation_space, action_space : gymnasium.Space, optional
        Pass both in place of `env` to call `act` and `observe` from your own loop.
    **settings
        Hyperparameters. `qforest settings AGENT` lists them.
    """

    name: ClassVar[str]
    settings_type: type[SettingsT]
    default_steps: ClassVar[int] = 100_000  # the default budget of `qforest train`
    min_evaluation_interval: ClassVar[int] = 1_000  # in steps, so that `policy` takes a small fraction of the time

    _describe_spaces = staticmethod(describe_spaces)
    make_env = staticmethod(make_env)

    def __init__(
        self,
        env: str | Env | VectorEnv | None = None,
        *,
        seed: int | None = None,
        observation_space: Any = None,
        action_space: Any = None,
        _saved_policy: Policy | None = None,  # from `restore_agent`: its spaces replace those of the environment
        **settings: Any,
    ) -> None:
        if not (_saved_policy or (env is None) == (observation_space is not None) == (action_space is not None)):
            raise QForestError("Pass either env, or both observation_space= and action_space=.")
        self.settings = self.settings_type.from_mapping(settings)
        self.seed = resolve_seed(seed)
        self.env = None if env is None else self.make_env(env)
        spaces = SimpleNamespace(observation_space=observation_space, action_space=action_space, spec=None)
        with open_single_env(spaces if env is None else self.env) as single_env:
            if _saved_policy:
                self.observations, self.actions = _saved_policy.observations, _saved_policy.actions
                self._read_policy_form(_saved_policy)
                if env is not None:
                    check_env_compatibility(self.observations, self.actions, single_env)
            else:
                self.observations, self.actions = self._describe_spaces(single_env)
                self._read_env_attributes(single_env)
            self.env_actions = describe_actions(single_env) if _saved_policy and env is not None else self.actions
            self.env_spec = get_env_spec(single_env)
        is_single_env = isinstance(self.env, gymnasium.Env)
        collector_type = SingleEnvCollector if is_single_env else VectorEnvCollector
        self.env_collector: EnvCollector | None = None if env is None else collector_type(self.env, self.seed)
        self.recorder, self.selection = EpisodeRecorder(), SelectionState()
        self._predictor = BatchPredictor()
        mask_method = find_mask_method(self.env) if is_single_env else None
        self._mask_reader = mask_method and MaskReader(self.env_actions, mask_method)
        self._read_mask = align_mask_reader(self.actions, self.env_actions)
        self._pending_action: Any = None  # the stored action from `act`, until `observe`
        try:
            self._initialize_state()
        except MemoryError as error:
            hint = "Lower replay_capacity or memory_mb"
            raise QForestError(f"There is too little memory for this agent ({error}). {hint}.") from None

    @property
    def steps(self) -> int:
        """The number of training steps so far."""
        return self.recorder.steps

    @property
    def episodes(self) -> int:
        """The number of finished training episodes."""
        return len(self.history)

    @property
    def history(self) -> History:
        """The `returns`, `lengths` and cumulative `steps` of the finished training episodes."""
        return self.recorder.history

    def act(self, observation: Any, info: Mapping[str, Any] | None = None) -> Any:
        """Return the behavior policy's action, which may be exploratory. It obeys the action mask.

        Parameters
        ----------
        observation
            An element of the observation space.
        info : dict, optional
            The environment's info, which may hold an `action_mask`.
        """
        self._pending_action = None  # so that `observe` is rejected if the selection raises
        self._pending_action = self._select_stored_action(self._act_kernel, observation, info)
        return self.actions.decode_action(self._pending_action)

    def observe(
        self,
        observation: Any,
        reward: float,
        terminated: bool,
        truncated: bool,
        info: Mapping[str, Any] | None = None,
        *,
        action: Any = None,
    ) -> None:
        """Learn from the transition that followed the last `act`, as in `agent.observe(*env.step(action))`.

        Parameters
        ----------
        observation, reward, terminated, truncated, info
            The result of the environment's `step`.
        action : optional
            The action that was taken, if it is not the one that `act` returned.
        """
        if self._pending_action is None:
            raise QForestError("Each call of observe must follow a call of act.")
        stored_action = self._pending_action if action is None else self.actions.encode_action(action)
        reward = validate_reward(reward, self.recorder.steps + 1)
        features, mask = self._read_state(observation, info, terminated, truncated)
        if self._observe_kernel(stored_action, reward, features, mask, bool(terminated), bool(truncated)) == INVALID:
            raise self._make_state_error(features, mask)
        self._pending_action = None
        self.recorder.record_step(reward, terminated or truncated)
        if terminated or truncated:
            self._on_episode_end()
            if self.recorder.metric_keys:
                self.history.record_metrics(read_metrics(info, self.recorder.metric_keys))

    def abandon_episode(self) -> None:
        """Make the next observation start a new episode. An unfinished one is left out of `history`."""
        self._pending_action = None
        self._predictor.clear_policy()  # pretraining changes the policy without counting steps
        self.recorder.start_episode()
        self._reset_episode_state()

    def learn(
        self,
        steps: int | None = None,
        *,
        episodes: int | None = None,
        seconds: float | None = None,
        callback: CallbackArgument = None,
        metrics: Iterable[str] = (),
        progress: bool = False,
        checkpoint: PathLike | Callable[[], None] | None = None,
    ) -> Self:
        """Train until the first budget is spent, and return the agent. A second call continues the same run.

        Parameters
        ----------
        steps, episodes : int, optional
            Budgets in environment steps and in finished episodes.
        seconds : float, optional
            A budget in wall-clock time. At least one of the three budgets is required.
        callback : callable, Callback or list of them, optional
            A function is called after each episode with a record of its `number`, `total_reward`, `length` and the
            total `steps`. Training stops if it returns True. See also `EvaluationCallback` and `TensorBoardCallback`.
        metrics : sequence of str, default ()
            Keys of `info` whose values at the end of each training episode are recorded in `history.metrics`.
        progress : bool, default False
            Whether to show a progress bar on standard error.
        checkpoint : path or callable, optional
            Where to save the agent, or a function that saves it. It is saved every minute and when training stops,
            including on Ctrl-C or an exception.
        """
        callbacks, metric_keys = make_callbacks(callback), validate_metric_keys(metrics)
        if checkpoint is not None:
            if not callable(checkpoint):
                check_writable(checkpoint)
                checkpoint = functools.partial(self.save, make_absolute_path(checkpoint))
            callbacks.append(CheckpointCallback(checkpoint))
        if progress:
            callbacks += ProgressBarCallback(), RewardRateCallback()
        trainer = Trainer(self, self._select_collector(), callbacks)
        end = self.recorder.get_counters().add_budget(steps, episodes, seconds)
        self.recorder.metric_keys = metric_keys
        try:
            with enable_progress(progress):
                trainer.train(end)
        finally:
            self.recorder.metric_keys = ()
        return self

    @property
    def is_imitating(self) -> bool:
        """Whether the imitation that `warm_start` began is unfinished. A saved agent cannot continue it."""
        return False

    @property
    def has_prior(self) -> bool:
        """Whether the policy's values include the imitation prior of `warm_start`."""
        return False

    def warm_start(self, rule: Any, steps: int | None = None) -> Self:
        """Imitate `rule`, and then improve on it. Only `ForestQ` implements this."""
        raise QForestError(f"The {self.name} agent cannot start from a rule. Use ForestQ (--agent forest-q).")

    def policy(self, *, latest: bool = False) -> Policy:
        """Return a frozen copy of the greedy policy, which later training does not change.

        Parameters
        ----------
        latest : bool, default False
            Return the current policy, even if `EvaluationCallback` has selected an earlier one. `origin.steps` is the
            training step of either.
        """
        env_spec = update_env_spec(self.env_spec, self.env)
        origin = PolicyOrigin(
            self.name, self.seed, self.steps, env_spec, self.recorder.uses_masks, has_prior=self.has_prior
        )
        if not latest and (selected := self.selection.get_selected_policy(self.steps)):
            return dataclasses.replace(selected, origin=dataclasses.replace(origin, steps=selected.origin.steps))
        return Policy(self.observations, self.actions, *self._freeze_values(), origin, **self._get_policy_form())

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = True,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """Return `(actions, state)` from the greedy policy, as a model of Stable-Baselines3 does.

        Parameters
        ----------
        observation
            One observation, or a vector environment's batch of them.
        state, episode_start
            For a recurrent model. The policy has no memory, so `state` is returned as it is.
        deterministic : bool, default True
            Must be True. `act` selects exploratory actions.
        action_masks : array, optional
            The action mask of the observation, or of each in the batch, as for sb3-contrib's MaskablePPO.
        """
        if not deterministic:
            raise QForestError("deterministic must be True, got False. For an exploratory action, call agent.act.")
        return self._predictor.predict_actions(self.policy, self.steps, observation, action_masks), state

    def save(self, path: PathLike) -> None:
        """Write the policy and the training state, including the replay buffer, for `qforest.resume`.

        Parameters
        ----------
        path : path
            The `.qf` file to write. An existing file is replaced atomically.
        """
        write_qf(path, *serialize_agent(self))

    def __reduce__(self) -> tuple[Any, ...]:
        """Make a copy or a pickle equal to the saved and resumed agent, with a copy of its environment."""
        return restore_agent, (type(self), policy := self.policy(), *get_training_state(self, policy), self.env)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: seed {self.seed}, {self.steps:,} steps, {self.episodes:,} episodes>"

    def _select_collector(self) -> Collector:
        """Return the collector for one call of `learn`."""
        if self.env_collector is None:
            raise QForestError("This agent has no environment. Pass one to resume, or call act and observe yourself.")
        return self.env_collector

    def _bind_kernels(
        self, state: Any, act_kernel: Callable[..., int], observe_kernel: Callable[..., int], example_action: Any = 0
    ) -> None:
        """Bind a subclass's kernels to its state. On invalid input, each must change nothing and return INVALID.

        `act_kernel(handle, features, mask)` returns an action index.
        `observe_kernel(handle, action, reward, features, mask, terminated, truncated)` learns from the transition.
        """
        features, mask = np.empty(0), self.actions.all_allowed
        self._state = state
        self._act_kernel = bind_kernel(act_kernel, state, features, mask)
        self._observe_kernel = bind_kernel(observe_kernel, state, example_action, 0.0, features, mask, False, False)

    def _select_stored_action(self, kernel: Callable[[Floats, Flags], Any], observation: Any, info: Any) -> Any:
        features, mask = self._read_state(observation, info)
        if type(action := kernel(features, mask)) is int and action == INVALID:
            raise self._make_state_error(features, mask)
        if mask is not self.actions.all_allowed and not self.recorder.uses_masks:
            self.recorder.uses_masks = not mask.all()
        return action

    def _read_state(
        self, observation: Any, info: Any, terminated: bool = False, truncated: bool = False
    ) -> tuple[Floats, Flags]:
        """Return the feature vector and the action mask."""
        if self._mask_reader and not (info and MASK_KEY in info):  # the caller steps the environment itself
            info = {MASK_KEY: self._mask_reader.read_mask(observation, info, terminated, truncated)}
        try:
            return self.observations.read_features(observation), self._read_mask(info, observation)
        except QForestError as error:
            raise QForestError(f"At step {self.steps + 1:,}: {error}") from None

    def _make_state_error(self, features: Floats, mask: Flags) -> QForestError:
        """Return the error for a kernel's INVALID: a feature is invalid, or else the mask is empty."""
        reason = self.observations.get_validation_error(features) or self.actions.get_mask_error(mask)
        return make_step_error(str(reason), self.steps + 1)

    def _get_policy_form(self) -> dict[str, Any]:
        """Return the optional arguments of `Policy`."""
        return {}

    def _read_env_attributes(self, env: Any) -> None:  # noqa: B027 (an optional hook)
        """Read what a new agent needs from `env` besides its spaces. A resumed agent reads that from its file."""

    def _read_policy_form(self, policy: Policy) -> None:  # noqa: B027 (an optional hook)
        """Read from the saved `policy` which state a resumed agent must allocate."""

    def _on_episode_end(self) -> None:  # noqa: B027 (an optional hook)
        """Run the per-episode updates that are too infrequent to compile."""

    @classmethod  # noqa: B027 (an optional hook)
    def check_saved_size(cls, policy: Policy, saved: Arrays) -> None:
        """Reject a damaged file before the constructor allocates memory for the spaces in its header."""

    @abc.abstractmethod
    def _initialize_state(self) -> None:
        """Allocate the untrained state for the settings and spaces, and call `_bind_kernels`."""

    @abc.abstractmethod
    def _reset_episode_state(self) -> None:
        """Clear the kernels' record of the current episode."""

    @abc.abstractmethod
    def _freeze_values(self) -> tuple[Records, FrozenForest]:
        """Return copies of the input columns and of the action-value function."""

    @abc.abstractmethod
    def get_state_arrays(self) -> Arrays:
        """Return the learned state, by stored key."""

    @abc.abstractmethod
    def load_state_arrays(self, saved: Arrays) -> None:
        """Load the state of a newly constructed agent from a file, and validate every index in it."""
