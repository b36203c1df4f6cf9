"""The hyperparameters of the tabular methods: discount factor, step size, ε schedule and Monte Carlo options."""

import dataclasses
from typing import Literal

from qforest._core.settings import Settings, setting

DEFAULT_GAMMA = 0.99

_ALPHA_POWER_HELP = "If alpha is unset, the step size is 1 / N to this power, where N counts the entry's updates."
_EPSILON_HELP = "The probability of a random action, or the minimum to which it decays."
_EPSILON_START_HELP = "The probability of a random action in the first episode, from which it decays."
_EPSILON_EPISODES_HELP = "Episodes until ε first halves. With this and epsilon_start at 1, harmonic decay is ε = 1/k."


@dataclasses.dataclass(frozen=True)
class TDSettings(Settings):
    """For TD(0) prediction, and the base of the other methods' settings."""

    gamma: float = setting(DEFAULT_GAMMA, "The discount factor.", 0, 1)
    alpha: float | None = setting(None, "A constant step size (learning rate).", 0, 1)
    alpha_power: float = setting(0.6, _ALPHA_POWER_HELP, 0, 1)
    initial_value: float = setting(0.0, "The initial value of every entry of the table.", -1e24, 1e24)


@dataclasses.dataclass(frozen=True)
class ControlSettings(TDSettings):
    """For Q-learning, SARSA and Double Q-learning."""

    epsilon: float = setting(0.1, _EPSILON_HELP, 0, 1)
    epsilon_start: float = setting(0.0, _EPSILON_START_HELP, 0, 1)
    epsilon_decay: Literal["harmonic", "exponential", "linear"] = setting("harmonic", "The decay schedule of ε.")
    epsilon_episodes: int = setting(1_000, _EPSILON_EPISODES_HELP, 1, 10**15)


@dataclasses.dataclass(frozen=True)
class ModelBasedSettings(ControlSettings):
    """For certainty-equivalent control."""

    gamma: float | None = setting(  # type: ignore[assignment]
        None, "The discount factor. If unset, it is chosen to maximize the undiscounted return in the model.", 0, 1
    )


@dataclasses.dataclass(frozen=True)
class ReturnSettings(TDSettings):
    """For the Monte Carlo methods that have no ε: prediction, and exploring starts."""

    alpha_power: float = setting(1.0, _ALPHA_POWER_HELP, 0, 1)
    first_visit: bool = setting(True, "Update each entry only from its first visit in an episode.")
    horizon: int = setting(10_000, "Steps after which an unfinished episode's returns are bootstrapped.", 1, 10**7)


@dataclasses.dataclass(frozen=True)
class MonteCarloSettings(ReturnSettings, ControlSettings):
    """For GLIE Monte Carlo control."""

    epsilon: float = setting(0.0, _EPSILON_HELP, 0, 1)
    # A sample average weights all episodes equally, so starting at ε = 1 would bias it toward the random policy.
    epsilon_start: float = setting(0.1, _EPSILON_START_HELP, 0, 1)
    epsilon_episodes: int = setting(100_000, _EPSILON_EPISODES_HELP, 1, 10**15)
