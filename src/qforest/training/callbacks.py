"""The base classes of trainer callbacks, and those for the `callback` and `checkpoint` arguments of `learn`."""

import abc
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from qforest._core.exceptions import QForestError, validate_count
from qforest.training.collectors import Collector
from qforest.training.counters import TrainingCounters
from qforest.training.history import EpisodeRecord

type EpisodeFunction = Callable[[EpisodeRecord], bool | None]
type CallbackArgument = ScheduledCallback | EpisodeFunction | Sequence[ScheduledCallback | EpisodeFunction] | None

CHECKPOINT_INTERVAL_SECONDS = 60.0


class ScheduledCallback(abc.ABC):
    """Runs between two training steps, on its own schedule. A pause for a callback never changes what is learned."""

    is_interruptible = True  # if False, Ctrl-C is deferred until `on_due` returns

    def attach(self, agent: Any, collector: Collector, end: TrainingCounters) -> None:
        self.agent, self.collector, self.start, self.end = agent, collector, agent.recorder.get_counters(), end

    def on_training_start(self) -> None:  # noqa: B027 (an optional hook)
        """Called at the start of each call of `learn`, once `agent` is set."""

    @abc.abstractmethod
    def get_next_due(self, now: TrainingCounters) -> TrainingCounters:
        """Return the step, episode or time of the next `on_due`. After an `on_due`, it must be later than `now`.

        It is called at the start of training, and after each `on_due`. Work that affects results must be scheduled by
        step or episode, so that one seed fixes the run.
        """

    @abc.abstractmethod
    def on_due(self) -> bool | None:
        """Run the scheduled operation. Return True to stop training."""

    def on_training_finished(self) -> None:  # noqa: B027 (an optional hook)
        """Called when the budget is spent or a callback stops training, but not after an interrupt or an exception."""

    def on_training_end(self) -> None:  # noqa: B027 (an optional hook)
        """Called however training stops, with interrupts deferred, in the reverse order of the callbacks."""


class Callback(ScheduledCallback):
    """The base class of your own callbacks. Override `on_step`, `on_episode_end` or both, and pass one to `learn`.

    `on_training_start` and `on_training_end` are called once in each call of `learn`, the latter however it stops.

    Attributes
    ----------
    agent : Agent
        The agent that is training. Every hook may use it.
    step_interval : int, default 1
        `on_step` is called when `agent.steps` is a multiple of this.
    """

    step_interval = 1

    def on_step(self) -> bool | None:
        """Run after every `step_interval` training steps. Return True to stop training."""
        return None

    def on_episode_end(self, episode: EpisodeRecord) -> bool | None:
        """Run after each training episode. Return True to stop training.

        Parameters
        ----------
        episode
            A record of the episode's `number`, `total_reward` and `length`, and of the total `steps`.
        """
        return None

    def get_next_due(self, now: TrainingCounters) -> TrainingCounters:
        interval = validate_count("step_interval", self.step_interval, minimum=1)
        self._due = TrainingCounters(
            math.inf if type(self).on_step is Callback.on_step else (now.steps // interval + 1) * interval,
            math.inf if type(self).on_episode_end is Callback.on_episode_end else now.episodes + 1,
        )
        return self._due

    def on_due(self) -> bool:
        history = self.agent.history
        step_result = self.agent.steps >= self._due.steps and self.on_step()
        episode_result = len(history) >= self._due.episodes and self.on_episode_end(history.get_last_episode())
        return _is_stop_request(step_result) or _is_stop_request(episode_result)


@dataclasses.dataclass
class EpisodeCallback(ScheduledCallback):
    """Passes each finished episode to `function`, and stops training if that returns True."""

    function: EpisodeFunction

    def get_next_due(self, now: TrainingCounters) -> TrainingCounters:
        return TrainingCounters(episodes=now.episodes + 1)

    def on_due(self) -> bool:
        return _is_stop_request(self.function(self.agent.recorder.history.get_last_episode()))


@dataclasses.dataclass
class CheckpointCallback(ScheduledCallback):
    """Calls `save_agent` periodically and at the end of training, unless no step has been taken."""

    save_agent: Callable[[], None]
    is_interruptible = False

    def get_next_due(self, now: TrainingCounters) -> TrainingCounters:
        return TrainingCounters(seconds=now.seconds + CHECKPOINT_INTERVAL_SECONDS)

    def on_due(self) -> None:
        if self.agent.recorder.steps > self.start.steps:
            self.save_agent()

    on_training_end = on_due


def make_callbacks(argument: CallbackArgument) -> list[ScheduledCallback]:
    """Return the callbacks for the `callback` argument of `learn`."""
    items: Sequence[Any] = argument if isinstance(argument, list | tuple) else [] if argument is None else [argument]
    for item in items:
        if isinstance(item, type) or not (isinstance(item, ScheduledCallback) or callable(item)):
            raise QForestError(
                "callback must be a function of an episode's record, an instance of qforest.Callback, or a list of "
                f"those, got {item!r}."
            )
    return [item if isinstance(item, ScheduledCallback) else EpisodeCallback(item) for item in items]


def _is_stop_request(result: object) -> bool:
    return isinstance(result, bool | np.bool_) and bool(result)
