"""Export the results of a study as CSV files in long format."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from qforest._core.files import PathLike
from qforest.experiments.restart import RestartResult
from qforest.experiments.results import ScoreMetric, SeriesResult
from qforest.tables.writing import escape_formula, write_csv_rows

_KEY_COLUMNS = "environment", "agent", "restart", "seed"


def save_episodes(path: PathLike, results: Sequence[SeriesResult]) -> None:
    """Write one row per training episode. `steps` and `seconds` are cumulative."""

    def generate_rows() -> Iterator[tuple[Any, ...]]:
        for keys, restart in _iterate_restarts(results):
            returns, steps, seconds = (restart.episodes[field] for field in ("return", "steps", "seconds"))
            columns = (column.tolist() for column in (returns, np.diff(steps, prepend=0), steps, seconds.round(6)))
            yield from ((*keys, *row) for row in zip(itertools.count(1), *columns))

    write_csv_rows(path, (*_KEY_COLUMNS, "episode", "return", "length", "steps", "seconds"), generate_rows())


def save_scores(path: PathLike, results: Sequence[SeriesResult], metrics: Sequence[ScoreMetric]) -> None:
    """Write one row per restart and metric: the samples behind the statistics."""
    restarts = _iterate_restarts(results)
    rows = (
        (*keys, escape_formula(metric.name), metric.compute_score(restart))
        for keys, restart in restarts
        for metric in metrics
    )
    write_csv_rows(path, (*_KEY_COLUMNS, "measure", "score"), rows)


def _iterate_restarts(results: Sequence[SeriesResult]) -> Iterator[tuple[tuple[Any, ...], RestartResult]]:
    """Yield each finished restart, after its values for `_KEY_COLUMNS`."""
    for result in results:
        labels = escape_formula(result.env), escape_formula(result.agent)
        for restart in result.restarts:
            yield (*labels, restart.index + 1, result.series.get_training_seed(restart.index)), restart
