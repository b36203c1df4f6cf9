"""The training loop, which alternates between a collector and the callbacks that are due."""

import contextlib
import dataclasses
from collections.abc import Sequence

from qforest.training.callbacks import ScheduledCallback
from qforest.training.collectors import Collector, TrainableAgent
from qforest.training.counters import TrainingCounters
from qforest.training.interrupts import InterruptGuard, defer_interrupts


@dataclasses.dataclass
class Trainer:
    """Trains `agent` on the transitions of `collector`. Callbacks that are due together run in their given order."""

    agent: TrainableAgent
    collector: Collector
    callbacks: Sequence[ScheduledCallback]

    def train(self, end: TrainingCounters) -> None:
        """Run until `end`, a callback's request to stop, an interrupt or an exception."""
        with defer_interrupts() as guard, contextlib.ExitStack() as stack:
            for callback in self.callbacks:
                callback.attach(self.agent, self.collector, end)
                callback.on_training_start()
                stack.callback(callback.on_training_end)
            self._run_until(end, guard)
            for callback in () if guard.is_pending else self.callbacks:
                with guard.allow_interrupts(callback.is_interruptible):
                    callback.on_training_finished()

    def _run_until(self, end: TrainingCounters, guard: InterruptGuard) -> None:
        """Alternate between the due callbacks and the collector. All that are due run, even if one asks to stop."""
        get_counters, must_stop = self.agent.recorder.get_counters, False
        schedule = [callback.get_next_due(get_counters()) for callback in self.callbacks]
        while True:
            now = get_counters()
            for index, callback in enumerate(self.callbacks):
                if now.has_reached(schedule[index]):
                    with guard.allow_interrupts(callback.is_interruptible):
                        must_stop |= bool(callback.on_due())
                    schedule[index] = callback.get_next_due(now := get_counters())
            if must_stop or now.has_reached(end) or guard.is_pending:
                return
            self.collector.collect(self.agent, TrainingCounters(*map(min, zip(end, *schedule, strict=True))), guard)
