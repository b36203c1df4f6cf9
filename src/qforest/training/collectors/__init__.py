"""Collectors generate an agent's transitions: on one environment, a vector environment or a compiled model."""

import abc
from typing import Any, Protocol

from qforest._core.rng import derive_seed_sequence
from qforest.envs.masking import expose_action_mask
from qforest.training.counters import TrainingCounters
from qforest.training.history import EpisodeRecorder
from qforest.training.interrupts import InterruptGuard

# Training seeds are in [2**30, 2**31): above the usual evaluation seeds, and within a simulator's C int.
_SEED_SPAN = 2**30


class TrainableAgent(Protocol):
    """What the trainer requires of an agent or a baseline. `observe` must record the step in `recorder`."""

    recorder: EpisodeRecorder

    def act(self, observation: Any, info: Any) -> Any: ...

    def observe(self, observation: Any, reward: Any, terminated: bool, truncated: bool, info: Any) -> None: ...

    def abandon_episode(self) -> None: ...


class Collector(abc.ABC):
    # Periodic evaluation steps one environment in Python, so a faster collector gets proportionally less of it.
    speedup = 1
    min_evaluation_interval = 0  # in steps. It applies if it exceeds the agent's own

    @abc.abstractmethod
    def collect(self, agent: Any, limit: TrainingCounters, guard: InterruptGuard) -> None:
        """Advance training, without exceeding the steps or episodes of `limit`.

        It returns soon after the time of `limit` or a pending interrupt, and may return earlier. The next call
        continues the same episode, so the division into calls never changes the transitions.
        """


class EnvCollector(Collector):
    """Steps a Gymnasium environment. Reset seeds follow from `seed` and `reset_count`, so a run is resumable."""

    def __init__(self, env: Any, seed: int) -> None:
        self.env: Any = expose_action_mask(env)
        self.reset_count = 0
        self._first_seed = int(derive_seed_sequence(seed, "episodes").generate_state(1)[0])

    def _reserve_seeds(self, count: int) -> int:
        """Return the first of `count` consecutive unused seeds."""
        self.reset_count += count
        return _SEED_SPAN + (self._first_seed + self.reset_count - count) % _SEED_SPAN
