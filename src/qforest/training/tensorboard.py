"""Write a run's returns and metrics as TensorBoard event files."""

import time

import numpy as np

from qforest._core.exceptions import make_missing_extra_error
from qforest._core.files import PathLike, make_output_directory
from qforest.training.callbacks import ScheduledCallback
from qforest.training.counters import TrainingCounters
from qforest.training.statistics import MeanEstimate

_WRITE_INTERVAL_SECONDS = 2.0
_MAX_POINTS_PER_WRITE = 1_000


class TensorBoardCallback(ScheduledCallback):
    """Writes scalars for TensorBoard, by training step. It needs the `tensorboard` extra.

    The tags are `train/return`, `train/length`, `evaluation/return`, and `train/metrics/KEY` and
    `evaluation/metrics/KEY` for each metric. Above 500 episodes a second, a point is the mean of consecutive episodes.

    Parameters
    ----------
    directory : path
        The directory of this run, which is created. A resumed run continues its curves there.
    """

    is_interruptible = False

    def __init__(self, directory: PathLike) -> None:
        try:
            from tensorboard.summary.writer.event_file_writer import EventFileWriter
        except ImportError:
            raise make_missing_extra_error("Writing TensorBoard files", "tensorboard") from None
        self._writer_type, self.directory = EventFileWriter, make_output_directory(directory)

    def on_training_start(self) -> None:
        self._writer, history = self._writer_type(str(self.directory)), self.agent.history
        self._episode_count, self._evaluation_count = len(history), len(history.evaluations)
        self._rate_count = len(history.reward_rates)

    def get_next_due(self, now: TrainingCounters) -> TrainingCounters:
        return TrainingCounters(seconds=now.seconds + _WRITE_INTERVAL_SECONDS)

    def on_due(self) -> None:
        history = self.agent.history
        self._write_episodes(len(history) - self._episode_count)
        for evaluation in history.evaluations[self._evaluation_count :]:
            metrics = {f"evaluation/metrics/{key}": value for key, value in evaluation.metrics.items()}
            self._write_scalars(evaluation.steps, {"evaluation/return": evaluation.mean, **metrics})
        for steps, rate in history.reward_rates[self._rate_count :] if not history else ():
            self._write_scalars(steps, {"train/reward_per_step": rate})
        self._episode_count, self._evaluation_count = len(history), len(history.evaluations)
        self._rate_count = len(history.reward_rates)
        self._writer.flush()

    def on_training_end(self) -> None:
        self.on_due()
        self._writer.close()

    def _write_episodes(self, count: int) -> None:
        """Write the latest `count` training episodes."""
        if not count:
            return
        history = self.agent.history
        columns = {"train/return": history.returns, "train/length": history.lengths.astype(np.float64)}
        columns |= {f"train/metrics/{key}": values for key, values in history.metrics.items()}
        steps = history.steps
        indices = np.arange(len(steps))[-count:]
        for batch in np.array_split(indices, min(len(indices), _MAX_POINTS_PER_WRITE)):
            means = {tag: MeanEstimate(values[batch]).mean for tag, values in columns.items()}
            self._write_scalars(int(steps[batch[-1]]), means)

    def _write_scalars(self, step: int, scalars: dict[str, float]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items() if not np.isnan(value)]
        self._writer.add_event(Event(wall_time=time.time(), step=step, summary={"value": values}))
