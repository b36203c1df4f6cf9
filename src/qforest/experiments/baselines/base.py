"""The base class of `compare`'s baselines: their training budget, episode history and policy interface."""

import abc
import math
from typing import Any, ClassVar

from qforest._core.exceptions import QForestError
from qforest._core.settings import Settings
from qforest.envs.loading import Env
from qforest.spaces.introspection import describe_spaces
from qforest.training.callbacks import EpisodeFunction
from qforest.training.collectors.single import SingleEnvCollector
from qforest.training.evaluation import MAX_EPISODE_STEPS
from qforest.training.history import EpisodeRecorder
from qforest.training.rules import PolicyFunction


class Baseline[SettingsT: Settings](abc.ABC):
    """Gets the same reset seeds as an agent with the same `seed`. Unlike an agent, it trains once and is not saved."""

    name: ClassVar[str]
    settings_type: type[SettingsT]

    def __init__(self, env: Env, *, seed: int, **settings: Any) -> None:
        self.env, self.seed, self.settings = env, seed, self.settings_type.from_mapping(settings)
        self.collector, self.recorder = SingleEnvCollector(env, seed), EpisodeRecorder()
        self.history = self.recorder.history

    @property
    def steps(self) -> int:
        return self.recorder.steps

    @staticmethod
    def get_versions() -> dict[str, str]:
        """Return the version of each library that the results depend on."""
        return {}

    @classmethod
    def check_env(cls, env: Env) -> None:
        """Raise QForestError if this baseline does not support the spaces of `env`. It imports no heavy library."""
        describe_spaces(env)

    def learn(self, steps: int | None, *, episodes: int | None = None, callback: EpisodeFunction | None = None) -> None:
        """Train until `steps` or `episodes` is reached. `callback` is called after each episode."""
        self._end, self._callback = self.recorder.get_counters().add_budget(steps, episodes, None), callback
        self._run_training()

    def observe(self, observation: Any, reward: Any, terminated: bool, truncated: bool, info: Any) -> None:
        """Record a step. Raise if the budget is in episodes alone, and the current one does not end."""
        self.recorder.record_step(float(reward), terminated or truncated)
        if self.recorder.episode_length >= MAX_EPISODE_STEPS and self._end.steps == math.inf:
            raise make_endless_episode_error()

    def abandon_episode(self) -> None:
        self.recorder.start_episode()

    @abc.abstractmethod
    def policy(self) -> PolicyFunction:
        """Return the policy without exploration."""

    @abc.abstractmethod
    def _run_training(self) -> None:
        """Run until `_end`, and call `_callback` after each episode."""


def make_endless_episode_error() -> QForestError:
    return QForestError(
        f"An episode has not ended in {MAX_EPISODE_STEPS:,} steps. Give the budget in steps, or give the environment "
        "a time limit, as with --env-arg max_episode_steps=1000."
    )
