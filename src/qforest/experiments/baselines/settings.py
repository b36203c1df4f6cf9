"""Hyperparameters of the deep baselines, with Stable-Baselines3's names and defaults."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, Self

from qforest._core.settings import Settings, setting

_PAPER_DQN_SETTINGS = {
    "width": 128,
    "one_hot": False,
    "learning_rate": 0.005,
    "gamma": 1.0,
    "buffer_size": 10_000,
    "batch_size": 32,
    "learning_starts": 31,
    "train_freq": 1,
    "gradient_steps": 1,
    "target_update_interval": 1,  # equivalent to having no target network
    "exploration_initial_eps": 0.5,
    "exploration_final_eps": 0.01,
    "exploration_decay": 0.99,
    "loss": "squared",
}


@dataclasses.dataclass(frozen=True)
class NetworkSettings(Settings):
    layers: int = setting(2, "Hidden layers.", 0, 16)
    width: int = setting(64, "Units in each hidden layer.", 1, 4096)
    one_hot: bool = setting(True, "One-hot encode discrete features.")
    gamma: float = setting(0.99, "The discount factor.", 0, 1)


@dataclasses.dataclass(frozen=True)
class DQNSettings(NetworkSettings):
    preset: Literal["default", "paper"] = setting("default", "`paper` starts from the DQN of Min and Elliott.")
    learning_rate: float = setting(1e-4, "The optimizer's step size.", 0, 1)
    buffer_size: int = setting(1_000_000, "Transitions in the replay buffer.", 1, 10**8)
    batch_size: int = setting(32, "Samples in each minibatch.", 1, 2**16)
    learning_starts: int = setting(100, "Steps of random actions before learning starts.", 0, 10**9)
    train_freq: int = setting(4, "Environment steps between training phases.", 1, 10**6)
    gradient_steps: int = setting(1, "Updates in each training phase. At −1, one per environment step.", -1, 10**6)
    target_update_interval: int = setting(10_000, "Steps between copies to the target network.", 1, 10**9)
    exploration_initial_eps: float = setting(1.0, "The initial ε: the probability of a random action.", 0, 1)
    exploration_final_eps: float = setting(0.05, "The minimum ε.", 0, 1)
    exploration_fraction: float = setting(0.1, "The fraction of the budget over which ε decays linearly.", 1e-9, 1)
    exploration_decay: float | None = setting(None, "If set, ε is instead multiplied by this each episode.", 0, 1)
    loss: Literal["huber", "squared"] = setting("huber", "Huber loss with gradient clipping, or squared error.")
    optimizer: Literal["adam", "rmsprop"] = setting("adam", "The optimizer, with PyTorch's default constants.")
    train_at_episode_end: bool = setting(True, "If false, an update that is due at an episode's last step is skipped.")

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        return super().from_mapping({**_PAPER_DQN_SETTINGS, **values} if values.get("preset") == "paper" else values)

    def compute_epsilon(self, episode_count: int, budget_fraction: float) -> float:
        initial, final = self.exploration_initial_eps, self.exploration_final_eps
        if self.exploration_decay is not None:
            return max(final, initial * self.exploration_decay**episode_count)
        return initial + (final - initial) * min(budget_fraction / self.exploration_fraction, 1)


@dataclasses.dataclass(frozen=True)
class PPOSettings(NetworkSettings):
    learning_rate: float = setting(3e-4, "Adam's step size.", 0, 1)
    n_steps: int = setting(2048, "Steps in each rollout.", 2, 10**7)
    batch_size: int = setting(64, "Samples in each minibatch.", 2, 10**7)
    n_epochs: int = setting(10, "Epochs on each rollout.", 1, 1000)
    gae_lambda: float = setting(0.95, "λ of generalized advantage estimation.", 0, 1)
    clip_range: float = setting(0.2, "The maximum distance of the probability ratio from 1.", 0, 1)
    ent_coef: float = setting(0.0, "The coefficient of the entropy bonus.", 0)
