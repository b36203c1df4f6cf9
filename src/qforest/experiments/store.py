"""An SQLite cache of finished restarts (training runs), keyed by a hash of everything that they depend on.

A series' key covers what is known before it runs. The files that its restarts then read form a snapshot, and the
restarts are stored under the snapshot's key. Format 1 had no snapshots, and stored them under the series' key.
"""

import contextlib
import functools
import hashlib
import itertools
import json
import operator
import sqlite3
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from qforest._core.exceptions import QForestError
from qforest.experiments import STORE_FILENAME
from qforest.experiments.execution.dependencies import Dependencies, compute_digest
from qforest.experiments.restart import EPISODE_DTYPE, RestartResult
from qforest.experiments.scoring import EpisodeLengths
from qforest.experiments.specs import SeriesSpec

_SCHEMA = """
CREATE TABLE IF NOT EXISTS series (key TEXT PRIMARY KEY, environment TEXT, identity TEXT);
CREATE TABLE IF NOT EXISTS restarts (
    key TEXT, number INTEGER, episodes BLOB, steps INTEGER, seconds REAL, final_return REAL, PRIMARY KEY (key, number)
);
CREATE TABLE IF NOT EXISTS snapshots (series_key TEXT, key TEXT, snapshot TEXT, PRIMARY KEY (series_key, key));
CREATE TABLE IF NOT EXISTS evaluations (
    key TEXT, number INTEGER, step_limit INTEGER, stopped_count INTEGER, mean_length REAL, max_length INTEGER,
    PRIMARY KEY (key, number)
);
CREATE TABLE IF NOT EXISTS metrics (key TEXT, number INTEGER, name TEXT, mean REAL, PRIMARY KEY (key, number, name));
"""
_METRICS_QUERY = "SELECT name, mean FROM metrics WHERE key = ? AND number = ?"
_BUSY_TIMEOUT_SECONDS = 60  # the wait for another process that is writing to the same file


class RestartStore:
    """Reads and writes restarts, and detects those whose input files have changed."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._working_directory, self._import_path = str(Path.cwd()), set(map(str, sys.path))
        self._compute_digest = functools.cache(compute_digest)
        self._new_restarts: set[tuple[str, int]] = set()  # the series key and index of each that this study ran
        query = "SELECT key, identity FROM series WHERE key IN (SELECT key FROM restarts)"
        self._format_1_identities = {key: json.loads(identity) for key, identity in database.execute(query)}

    def read_restarts(self, series: SeriesSpec) -> dict[int, RestartResult]:
        """Return the stored restarts of `series` whose dependencies are unchanged, by index."""
        keys = [key for key, snapshot in self._read_snapshots(series) if not self._find_changes(series, snapshot)]
        return self._query_restarts(series, keys if series.has_user_code else [series.key, *keys])

    def find_changed_paths(self, series: SeriesSpec) -> list[str]:
        """Return the paths that have changed since the latest restarts of `series` were stored."""
        snapshots = self._read_snapshots(series)
        return self._find_changes(series, snapshots[-1][1]) if snapshots else []

    def read_format_1(self, series: SeriesSpec) -> dict[int, RestartResult]:
        """Return the format 1 restarts of `series`, whose dependencies are unknown and whose scores are unpaired."""
        current = json.loads(json.dumps(series.identity))
        keys = [
            key
            for key, stored in self._format_1_identities.items()
            if stored["settings"].items() <= current["settings"].items()  # an agent may have gained a setting
            and all(stored[name] == current[name] for name in stored.keys() - {"settings"})
        ]
        return self._query_restarts(series, keys)

    def add_restarts(self, series: SeriesSpec, restarts: Iterable[RestartResult]) -> None:
        """Store `restarts` in one transaction, which is committed when this returns."""
        with self._database:
            self._insert_row("series", series.key, series.env_factory.label, json.dumps(series.identity))
            for dependencies, group in itertools.groupby(restarts, operator.attrgetter("dependencies")):
                snapshot = json.dumps(self._make_snapshot(series, dependencies))
                key = hashlib.sha256((series.key + snapshot).encode()).hexdigest()[:32]
                self._insert_row("snapshots", series.key, key, snapshot)
                for restart in group:
                    values = restart.episodes.tobytes(), restart.steps, restart.seconds, restart.final_return
                    self._insert_row("restarts", key, restart.index, *values)
                    if restart.lengths:
                        self._insert_row("evaluations", key, restart.index, *restart.lengths)
                    for metric in restart.metrics.items():
                        self._insert_row("metrics", key, restart.index, *metric)
                    if not restart.is_reused:
                        self._new_restarts.add((series.key, restart.index))

    def _insert_row(self, table: str, *values: Any) -> None:
        self._database.execute(f"INSERT OR IGNORE INTO {table} VALUES ({','.join('?' * len(values))})", values)

    def _read_snapshots(self, series: SeriesSpec) -> list[tuple[str, dict[str, Any]]]:
        """Return the key and the content of each snapshot of `series`, oldest first."""
        query = "SELECT key, snapshot FROM snapshots WHERE series_key = ? ORDER BY rowid"
        return [(key, json.loads(snapshot)) for key, snapshot in self._database.execute(query, [series.key])]

    def _query_restarts(self, series: SeriesSpec, keys: list[str]) -> dict[int, RestartResult]:
        """Return the restarts that are stored under `keys`, sorted by index. A later key takes precedence."""
        query = "SELECT * FROM restarts LEFT JOIN evaluations USING (key, number) WHERE key = ? AND number < ?"
        rows = (row for key in keys for row in self._database.execute(query, (key, series.restart_count)))
        restarts = {}
        for key, index, blob, steps, seconds, final_return, *evaluation in rows:
            episodes, is_reused = np.frombuffer(blob, EPISODE_DTYPE), (series.key, index) not in self._new_restarts
            lengths = None if evaluation[-1] is None else EpisodeLengths(*evaluation)
            metrics = dict(self._database.execute(_METRICS_QUERY, (key, index))) if series.config.metrics else {}
            restarts[index] = RestartResult(
                index, episodes, steps, seconds, final_return, lengths, metrics, is_reused=is_reused
            )
        return dict(sorted(restarts.items()))

    def _make_snapshot(self, series: SeriesSpec, dependencies: Dependencies) -> dict[str, Any]:
        """Return the file digests, and the directories that resolve paths: a project's copy has its own data.csv."""
        paths = [Path(path) for path, _ in dependencies]
        directories = sorted(self._list_directories(series)) if paths else []
        import_path = sorted(entry for entry in self._import_path if any(path.is_relative_to(entry) for path in paths))
        return {"files": dict(dependencies), "directories": directories, "import_path": import_path}

    def _find_changes(self, series: SeriesSpec, snapshot: dict[str, Any]) -> list[str]:
        """Return the directories or files that differ from `snapshot`, or an empty list if it is still valid."""
        moved = set(snapshot["directories"]) ^ self._list_directories(series) if snapshot["files"] else set()
        edited = (path for path, digest in snapshot["files"].items() if self._compute_digest(Path(path)) != digest)
        return sorted(moved or set(snapshot["import_path"]) - self._import_path or edited)

    def _list_directories(self, series: SeriesSpec) -> set[str]:
        return {self._working_directory, *(str(bundle.directory) for bundle in series.sources)}


@contextlib.contextmanager
def open_store(directory: Path | None) -> Iterator[RestartStore]:
    """Yield the store in `directory`, or an in-memory store if that is None."""
    path = ":memory:" if directory is None else directory / STORE_FILENAME
    try:
        with contextlib.closing(sqlite3.connect(path, timeout=_BUSY_TIMEOUT_SECONDS)) as database:
            tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
            if tables and "series" not in tables:
                raise QForestError(f"{path} is not from a comparison, so it is not modified. Choose another directory.")
            database.executescript(_SCHEMA)
            yield RestartStore(database)
    except sqlite3.Error as error:
        remedy = "Free disk space, move the file, or choose another output directory."
        raise QForestError(f"Cannot use {path}: {error}. {remedy}") from None
