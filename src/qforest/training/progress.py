"""Callbacks that report training progress on standard error."""

import contextlib
import math

import numpy as np

from qforest._core.progress import track_phase
from qforest.training.callbacks import ScheduledCallback
from qforest.training.counters import TrainingCounters

_REDRAW_INTERVAL_SECONDS = 0.1
_RETURN_WINDOW_EPISODES = 20
_MIN_RATE_WINDOW_STEPS = 200


class ProgressBarCallback(ScheduledCallback):
    """Shows the used fraction of the budget, the recent training return or reward rate, and the last evaluation."""

    is_interruptible = False

    def on_training_start(self) -> None:
        self._exit_stack = contextlib.ExitStack()
        self._phase = self._exit_stack.enter_context(track_phase("Training", is_persistent=True))

    def get_next_due(self, now: TrainingCounters) -> TrainingCounters:
        return TrainingCounters(seconds=now.seconds + _REDRAW_INTERVAL_SECONDS)

    def on_due(self) -> None:
        now, history = self.agent.recorder.get_counters(), self.agent.recorder.history
        details = []
        if history:
            details.append(f"training return {np.mean(history.get_recent_returns(_RETURN_WINDOW_EPISODES)):,.5g}")
        elif history.reward_rates:
            hint = ". If no episode ends, give a budget in steps" * (self.end.steps == self.end.seconds == math.inf)
            details.append(f"training reward {history.reward_rates[-1][1]:,.4g} per step{hint}")
        if history.evaluations:
            details.append(f"evaluation return {history.evaluations[-1].mean:,.5g}")
        self._phase.description = f"{now.steps:,} steps, {now.episodes:,} episodes"
        self._phase.detail, self._phase.fraction = ", ".join(details), now.compute_budget_fraction(self.start, self.end)

    def on_training_end(self) -> None:
        with self._exit_stack:
            self.on_due()


class RewardRateCallback(ScheduledCallback):
    """Appends the mean reward per step to `history.reward_rates`, until an episode ends.

    A continuing task has no returns, so this is its learning curve. A window lasts for 5% of the steps so far, or
    until the next redraw if that is sooner.
    """

    is_interruptible = False

    def get_next_due(self, now: TrainingCounters) -> TrainingCounters:
        self._start_step, self._start_reward = now.steps, self.agent.recorder.cumulative_reward
        if now.episodes:
            return TrainingCounters()
        window_steps = max(now.steps // 20, _MIN_RATE_WINDOW_STEPS)
        return TrainingCounters(now.steps + window_steps, seconds=now.seconds + _REDRAW_INTERVAL_SECONDS)

    def on_due(self) -> None:
        recorder = self.agent.recorder
        if not recorder.history and (step_count := recorder.steps - self._start_step):
            rate = (recorder.cumulative_reward - self._start_reward) / step_count
            recorder.history.reward_rates.append((recorder.steps, rate))

    on_training_end = on_due
