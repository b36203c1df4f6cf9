"""Episode statistics: the history of finished episodes, and the recorder that accumulates it from rewards."""

import dataclasses
import heapq
import itertools
import math
import time
from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from qforest._core.arrays import Arrays, Floats, Ints
from qforest._core.files import PathLike
from qforest._core.storage import check_stored, flatten_state
from qforest.tables.writing import escape_formula, write_csv_rows
from qforest.training.counters import TrainingCounters
from qforest.training.statistics import ReturnSample

MAX_STORED_EPISODES = 5_000_000  # the compiled loop finishes millions of episodes per second


class EpisodeRecord(NamedTuple):
    """A finished episode, as passed to the `callback` function of `learn`."""

    number: int  # from 1
    total_reward: float
    length: int
    steps: int  # total training steps at the end of the episode


@dataclasses.dataclass(frozen=True, eq=False)
class EvaluationRecord(ReturnSample):
    """A periodic evaluation of the greedy policy. Episode i has the same seed in each."""

    steps: int  # total training steps
    returns: Floats
    metrics: Mapping[str, float]  # the mean of each

    @property
    def encoded_metrics(self) -> dict[str, float | None]:
        """The metrics, with None for a missing mean, as JSON and CSV need."""
        return {key: _encode_missing(value) for key, value in self.metrics.items()}

    def to_json(self) -> dict[str, Any]:
        return {"steps": self.steps, **super().to_json(), "metrics": self.encoded_metrics}


class History:
    """The finished training episodes. `len` counts all of them, and the arrays hold the latest five million.

    Attributes
    ----------
    returns, lengths : numpy.ndarray
        The undiscounted return and the step count of each episode.
    steps : numpy.ndarray
        The total training steps at the end of each episode.
    metrics : dict of numpy.ndarray
        Each episode's value of each key that `learn(metrics=...)` has named, or NaN where it was not recorded.
    evaluations : list of EvaluationRecord
        The `steps`, `returns`, `mean`, `interval` and `metrics` of each evaluation by `EvaluationCallback`.
    """

    def __init__(self) -> None:
        self._returns, self._lengths, self._steps = array("d"), array("q"), array("q")
        self._metrics: dict[str, array[float]] = {}  # each may end before the last episode
        self._deleted_count = 0
        self.evaluations: list[EvaluationRecord] = []
        self.reward_rates: list[tuple[int, float]] = []  # (steps, mean reward per step), from RewardRateCallback

    def __len__(self) -> int:
        return self._deleted_count + len(self._returns)

    @property
    def dropped_count(self) -> int:
        """The number of episodes before the first one in the arrays."""
        return max(len(self) - MAX_STORED_EPISODES, 0)

    @property
    def returns(self) -> Floats:
        return np.array(self._returns[-MAX_STORED_EPISODES:])

    @property
    def lengths(self) -> Ints:
        return np.array(self._lengths[-MAX_STORED_EPISODES:])

    @property
    def steps(self) -> Ints:
        return np.array(self._steps[-MAX_STORED_EPISODES:])

    @property
    def metrics(self) -> dict[str, Floats]:
        return {
            key: np.array(self._pad_metric(key, len(self._returns))[-MAX_STORED_EPISODES:]) for key in self._metrics
        }

    @property
    def metric_keys(self) -> list[str]:
        """The keys that any training episode or evaluation has recorded."""
        return list(dict.fromkeys(itertools.chain(self._metrics, *(item.metrics for item in self.evaluations))))

    def get_last_episode(self) -> EpisodeRecord:
        return EpisodeRecord(len(self), self._returns[-1], self._lengths[-1], self._steps[-1])

    def get_recent_returns(self, episode_count: int) -> Sequence[float]:
        return self._returns[-episode_count:]

    def get_recent_lengths(self, episode_count: int) -> Sequence[int]:
        return self._lengths[-episode_count:]

    def record_metrics(self, values: Mapping[str, float]) -> None:
        """Set the metrics of the last episode."""
        for key, value in values.items():
            self._pad_metric(key, len(self._returns) - 1).append(value)

    def _pad_metric(self, key: str, length: int) -> array[float]:
        """Extend a metric's column with NaN up to `length` episodes, and return it."""
        column = self._metrics.setdefault(key, array("d"))
        column.extend(array("d", [math.nan]) * (length - len(column)))
        return column

    def append(self, total_reward: float, length: int, steps: int) -> None:
        self._returns.append(total_reward)
        self._lengths.append(length)
        self._steps.append(steps)

    def extend(self, returns: Floats, lengths: Ints, steps: Ints) -> None:
        """Append several episodes. Old ones are deleted in batches, to amortize the cost."""
        for column, values in ((self._returns, returns), (self._lengths, lengths), (self._steps, steps)):
            column.frombytes(values.astype(column.typecode).tobytes())
        if (excess := len(self._returns) - MAX_STORED_EPISODES) > MAX_STORED_EPISODES:
            del self._returns[:excess], self._lengths[:excess], self._steps[:excess]
            self._metrics = {key: values[excess:] for key, values in self._metrics.items()}
            self._deleted_count += excess

    def write_csv(self, path: PathLike) -> None:
        """Write a row for each episode. An evaluation is in the row that ends at its step, or else in its own."""
        names, metrics = ["episode", "return", "length", "steps"], self.metrics
        names += [escape_formula("metric_" * (key in names) + key) for key in metrics]
        columns = [column[-MAX_STORED_EPISODES:] for column in (self._returns, self._lengths, self._steps)]
        metric_columns = (map(_encode_missing, values.tolist()) for values in metrics.values())
        rows: Iterator[Sequence[Any]] = zip(itertools.count(self.dropped_count + 1), *columns, *metric_columns)
        if self.evaluations:
            keys = list(dict.fromkeys(key for evaluation in self.evaluations for key in evaluation.metrics))
            rows = self._join_evaluations(rows, len(metrics), keys)
            names += ["evaluation_return", *(f"evaluation_{'metric_' * (key == 'return')}{key}" for key in keys)]
        write_csv_rows(path, names, rows)

    def _join_evaluations(
        self, rows: Iterator[Sequence[Any]], metric_count: int, keys: list[str]
    ) -> Iterator[Sequence[Any]]:
        """Return the outer join of the episodes' `rows` and the evaluations, on their steps."""
        cells = {item.steps: [item.mean, *map(item.encoded_metrics.get, keys)] for item in self.evaluations}
        unmatched_steps = np.setdiff1d(list(cells), self.steps).tolist()
        extra_rows = ([None, None, None, steps, *[None] * metric_count] for steps in unmatched_steps)
        blanks = [None] * (1 + len(keys))
        return ([*row, *cells.get(row[3], blanks)] for row in heapq.merge(rows, extra_rows, key=lambda row: row[3]))

    def serialize(self) -> tuple[dict[str, Any], Arrays]:
        """Return the history's entries in the header's `training`, and its arrays."""
        header: dict[str, Any] = {}
        state = {"returns": self.returns, "lengths": self.lengths, "steps": self.steps}
        state["forgotten"] = np.array([self.dropped_count])
        if metrics := self.metrics:
            header["metrics"], state["metrics"] = list(metrics), np.array(list(metrics.values()))
        for item in self.evaluations:
            entry = {"steps": item.steps, "returns": item.returns.tolist(), "metrics": item.encoded_metrics}
            header.setdefault("evaluations", []).append(entry)
        return header, flatten_state(state, "history")

    def load_state(self, training: Mapping[str, Any], saved: Arrays) -> None:
        """Fill an empty history from the header's `training` and the arrays of a file."""
        returns, lengths, steps, (dropped_count,) = (saved[key] for key in self.serialize()[1])
        check_stored(returns.shape == lengths.shape == steps.shape, "the history arrays differ in length")
        is_full = len(steps) == MAX_STORED_EPISODES
        check_stored(dropped_count == 0 or (dropped_count > 0 and is_full), "history.forgotten is out of range")
        self._deleted_count = int(dropped_count)
        self.extend(returns, lengths, steps)
        if keys := training.get("metrics"):
            values, shape = saved["history.metrics"], (len(keys), len(steps))
            check_stored(
                values.shape == shape and not np.isinf(values).any(), f"history.metrics must have shape {shape}"
            )
            self._metrics = {key: array("d", row) for key, row in zip(keys, values.tolist(), strict=True)}
        for entry in training.get("evaluations", ()):
            means = {key: math.nan if value is None else value for key, value in entry["metrics"].items()}
            self.evaluations.append(EvaluationRecord(entry["steps"], np.array(entry["returns"], np.float64), means))


def _encode_missing(value: float) -> float | None:
    return None if math.isnan(value) else value


@dataclasses.dataclass(slots=True)
class EpisodeRecorder:
    """Counts steps and sums rewards, and appends each finished episode to `history`."""

    history: History = dataclasses.field(default_factory=History)
    steps: int = 0
    cumulative_reward: float = 0.0  # since construction: it is not saved
    episode_return: float = 0.0  # of the current episode
    episode_length: int = 0
    uses_masks: bool = False  # whether an action mask has excluded any action
    metric_keys: Sequence[str] = ()  # of the current call of `learn`

    def record_step(self, reward: float, is_done: bool) -> None:
        self.steps += 1
        self.cumulative_reward += reward
        self.episode_return += reward
        self.episode_length += 1
        if is_done:
            self.history.append(self.episode_return, self.episode_length, self.steps)
            self.start_episode()

    def start_episode(self) -> None:
        """Discard the statistics of the current episode. Its steps remain counted."""
        self.episode_return, self.episode_length = 0.0, 0

    def get_counters(self) -> TrainingCounters:
        return TrainingCounters(self.steps, len(self.history), time.perf_counter())
