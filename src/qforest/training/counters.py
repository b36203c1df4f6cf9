"""Step, episode and time counters of a training run, which express both budgets and callback schedules."""

import math
import numbers
from typing import NamedTuple

from qforest._core.exceptions import QForestError, validate_count


class TrainingCounters(NamedTuple):
    """A step count, an episode count and a `time.perf_counter` value. As a limit, the first one reached applies."""

    steps: float = math.inf
    episodes: float = math.inf
    seconds: float = math.inf

    def add_budget(self, steps: int | None, episodes: int | None, seconds: float | None) -> TrainingCounters:
        """Validate a budget, and return the counters at which it is spent. None means no limit."""
        if steps is episodes is seconds is None:
            raise QForestError("learn requires a budget: pass steps=, episodes= or seconds=.")
        if seconds is not None and not (isinstance(seconds, numbers.Real) and seconds >= 0):
            raise QForestError(f"seconds must be a number >= 0, got {seconds!r}.")
        return TrainingCounters(
            math.inf if steps is None else self.steps + validate_count("steps", steps),
            math.inf if episodes is None else self.episodes + validate_count("episodes", episodes),
            math.inf if seconds is None else self.seconds + seconds,
        )

    def has_reached(self, limit: TrainingCounters) -> bool:
        return self.steps >= limit.steps or self.episodes >= limit.episodes or self.seconds >= limit.seconds

    def compute_budget_fraction(self, start: TrainingCounters, end: TrainingCounters) -> float:
        """Return the spent fraction of the budget from `start` to `end`, in [0, 1]."""
        counts = zip(start, self, end, strict=True)
        return max((now - first) / (last - first) if now < last else 1.0 for first, now, last in counts)
