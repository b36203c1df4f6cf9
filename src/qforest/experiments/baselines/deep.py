"""Stable-Baselines3's DQN and PPO. They seed the global generators, so they train only in `compare`'s workers."""

import abc
import dataclasses
import functools
import importlib.metadata
import sys
from typing import Any

from qforest._core.exceptions import make_missing_extra_error
from qforest.envs.loading import Env
from qforest.experiments.baselines.action_heads import ActionHead, JointHead, make_policy_head
from qforest.experiments.baselines.adapter import FlatEnvAdapter
from qforest.experiments.baselines.base import Baseline
from qforest.experiments.baselines.settings import DQNSettings, NetworkSettings, PPOSettings
from qforest.spaces.actions import ActionSpace, require_discrete_actions
from qforest.spaces.introspection import describe_actions, describe_spaces
from qforest.training.rules import PolicyFunction


class DeepBaseline[SettingsT: NetworkSettings](Baseline[SettingsT]):
    """A Stable-Baselines3 `model` with an MLP policy, which trains in the library's own loop."""

    def __init__(self, env: Env, *, seed: int, **settings: Any) -> None:
        import torch
        from stable_baselines3.common.logger import Logger

        torch.set_num_threads(1)  # faster for small networks, and results then do not depend on the core count
        super().__init__(env, seed=seed, **settings)
        self._adapter = FlatEnvAdapter(self, self._make_head(describe_actions(env)))
        self.model = self._make_model(policy="MlpPolicy", env=self._adapter, seed=seed, device="cpu")
        self.model.set_logger(Logger(None, []))  # the default logger leaves a temporary directory behind

    @staticmethod
    @functools.cache
    def get_versions() -> dict[str, str]:
        try:  # the CUDA and CPU builds of PyTorch differ only in the local version, after the "+"
            return {name: importlib.metadata.version(name).partition("+")[0] for name in ("stable-baselines3", "torch")}
        except importlib.metadata.PackageNotFoundError:
            raise make_missing_extra_error("Stable-Baselines3's DQN or PPO", "deep") from None

    @classmethod
    def check_env(cls, env: Env) -> None:
        cls._make_head(describe_spaces(env)[1])

    def observe(self, observation: Any, reward: Any, terminated: bool, truncated: bool, info: Any) -> None:
        super().observe(observation, reward, terminated, truncated, info)
        if self._callback and (terminated or truncated):
            self._callback(self.history.get_last_episode())

    def policy(self) -> PolicyFunction:
        import torch

        def select_action(observation: Any, info: Any) -> Any:
            with torch.no_grad():
                outputs = self._compute_outputs(torch.from_numpy(self._adapter.encode_observation(observation))[None])
            return self._adapter.select_greedy_action(outputs[0].numpy(), info)

        return select_action

    @property
    def _budget_fraction(self) -> float:
        return max(self.steps / self._end.steps, len(self.history) / self._end.episodes)

    def _run_training(self) -> None:
        self.model.learn(sys.maxsize, callback=lambda *_: self._budget_fraction < 1, log_interval=None)

    def _get_model_kwargs(self, *excluded_names: str, **policy_kwargs: Any) -> dict[str, Any]:
        """Return the settings as arguments of the library's constructor, without those that it does not have."""
        kwargs = dataclasses.asdict(self.settings)
        kwargs["policy_kwargs"] = {"net_arch": [kwargs.pop("width")] * kwargs.pop("layers"), **policy_kwargs}
        return {name: value for name, value in kwargs.items() if name not in ("one_hot", *excluded_names)}

    @staticmethod
    @abc.abstractmethod
    def _make_head(actions: ActionSpace) -> ActionHead:
        """Return the network's view of `actions`. Raise QForestError if the algorithm does not support them."""

    @abc.abstractmethod
    def _make_model(self, **common_kwargs: Any) -> Any: ...

    @abc.abstractmethod
    def _compute_outputs(self, inputs: Any) -> Any:
        """Return the Q-values, logits or means of a batch, indexed [row, output]."""


class DQN(DeepBaseline[DQNSettings]):
    """Stable-Baselines3's deep Q-network. For `qforest compare` only."""

    name = "dqn"
    settings_type = DQNSettings

    @staticmethod
    def _make_head(actions: ActionSpace) -> ActionHead:
        return JointHead(require_discrete_actions(actions, "DQN"))

    def _make_model(self, **common_kwargs: Any) -> Any:
        import stable_baselines3
        import torch

        from qforest.experiments.baselines.squared_error import SquaredErrorDQN

        settings = self.settings
        model_type = SquaredErrorDQN if settings.loss == "squared" else stable_baselines3.DQN
        fused_adam = {"optimizer_kwargs": {"fused": True}}  # the same updates, in fewer calls
        optimizer = {"optimizer_class": torch.optim.RMSprop} if settings.optimizer == "rmsprop" else fused_adam
        excluded_names = "preset", "exploration_decay", "loss", "optimizer", "train_at_episode_end"
        model: Any = model_type(**common_kwargs, **self._get_model_kwargs(*excluded_names, **optimizer))
        if not settings.train_at_episode_end:
            train, buffer = model.train, model.replay_buffer
            model.train = lambda **kwargs: None if buffer.dones[buffer.pos - 1, 0] else train(**kwargs)
        # The library's schedule depends on steps alone, but a budget may be in episodes.
        model.exploration_schedule = lambda _: settings.compute_epsilon(len(self.history), self._budget_fraction)
        model.exploration_rate = settings.exploration_initial_eps
        return model

    def _compute_outputs(self, inputs: Any) -> Any:
        return self.model.q_net(inputs)


class PPO(DeepBaseline[PPOSettings]):
    """Stable-Baselines3's proximal policy optimization. For `qforest compare` only."""

    name = "ppo"
    settings_type = PPOSettings

    _make_head = staticmethod(make_policy_head)

    def _make_model(self, **common_kwargs: Any) -> Any:
        import stable_baselines3

        return stable_baselines3.PPO(**common_kwargs, **self._get_model_kwargs())

    def _compute_outputs(self, inputs: Any) -> Any:
        return self.model.policy.action_net(self.model.policy.mlp_extractor.forward_actor(inputs))
