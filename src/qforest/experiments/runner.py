"""Run a study: reuse the stored restarts that are still valid, run the missing ones, and store their results."""

import contextlib
import dataclasses
import logging
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from qforest._core.credentials import redact_message
from qforest._core.exceptions import QForestError
from qforest._core.progress import track_phase
from qforest.agents.base import Agent
from qforest.envs.restoring import require_training_arguments, warn_if_changed
from qforest.experiments import STORE_FILENAME
from qforest.experiments.dispatch import dispatch_restarts
from qforest.experiments.execution.executors import ExecutorConfig
from qforest.experiments.restart import RestartFailure, RestartOutcome, RestartResult, has_compiled_loop
from qforest.experiments.results import SeriesResult, describe_reuse
from qforest.experiments.scoring import EpisodeLengths, select_step_limit
from qforest.experiments.specs import MAX_RESTARTS, SeriesSpec, format_count
from qforest.experiments.store import RestartStore, open_store
from qforest.policy import Policy
from qforest.spaces.introspection import describe_actions
from qforest.training.evaluation import evaluate
from qforest.training.evaluation.rollout import MIN_STEP_LIMIT, make_policy_adapter, make_random_policy

_LOGGER = logging.getLogger("qforest")
_MAX_LISTED_PATHS = 3


def run_study(
    study: Sequence[SeriesSpec], output_directory: Path | None, executor_config: ExecutorConfig, progress: bool = False
) -> list[SeriesResult]:
    """Return the result of each series. Failures are not stored, so the next call retries them."""
    if (total := sum(series.restart_count for series in study)) > MAX_RESTARTS:
        raise QForestError(f"A study must have at most {MAX_RESTARTS:,} restarts, got {total:,}. Lower restarts.")
    with open_store(output_directory) as store:
        runner = _StudyRunner(store, output_directory, executor_config, progress)
        runner.migrate_format_1(study)
        results = runner.load_or_run({series: range(series.restart_count) for series in study})
        results = runner.apply_step_limits(results)
    if message := describe_reuse(results):
        _LOGGER.warning("%s To run them again, choose another output directory.", message)
    return results


@dataclasses.dataclass(frozen=True)
class _StudyRunner:
    """Gets restarts from the store, or else from the workers."""

    store: RestartStore
    output_directory: Path | None
    executor_config: ExecutorConfig
    show_progress: bool

    def load_or_run(self, requested: Mapping[SeriesSpec, Sequence[int]]) -> list[SeriesResult]:
        """Return the restarts with the `requested` indices. Those that are not stored, or are stale, are run."""
        outcomes: dict[SeriesSpec, list[RestartOutcome]] = {}
        missing = {}
        for series, indices in requested.items():
            stored = self.store.read_restarts(series) if indices else {}
            outcomes[series] = [stored[index] for index in indices if index in stored]
            if missing_indices := [index for index in indices if index not in stored]:
                missing[series] = missing_indices
        changed_paths = {path for series in missing for path in self.store.find_changed_paths(series)}
        _log_changed_paths("Changed since the last run, so its restarts are run again", changed_paths)
        if missing:
            self._run_missing(missing, outcomes)
        results = [_make_result(series, outcomes[series], series.config.max_steps) for series in requested]
        versions = set().union(*{restart.dependencies for result in results for restart in result.restarts})
        edited_paths = [path for path, count in Counter(path for path, _ in versions).items() if count > 1]
        _log_changed_paths("Changed during this run, so the restarts read different versions", edited_paths)
        return results

    def apply_step_limits(self, results: Sequence[SeriesResult]) -> list[SeriesResult]:
        """Give each environment one step limit, and rerun the restarts whose evaluation it would have changed."""
        lengths = defaultdict[str, list[EpisodeLengths]](list)
        for result in results:
            lengths[result.env] += [restart.lengths for restart in result.restarts if restart.lengths]
        requested = {}
        for result in results:
            limit = result.series.config.max_steps or select_step_limit(lengths[result.env])
            config = dataclasses.replace(result.series.config, max_steps=limit)
            requested[dataclasses.replace(result.series, config=config)] = [
                restart.index
                for restart in result.restarts
                if limit and restart.lengths and not restart.lengths.is_valid_for(limit)
            ]
        merged = []
        for result, rerun in zip(results, self.load_or_run(requested), strict=True):
            outcomes: list[RestartOutcome] = [*result.restarts, *result.failures, *rerun.restarts, *rerun.failures]
            merged.append(_make_result(result.series, outcomes, rerun.step_limit))
        return merged

    def migrate_format_1(self, study: Sequence[SeriesSpec]) -> None:
        """Reuse a series' format 1 restarts if a rerun of one is identical, and reads no file outside the key."""
        candidates = {}
        for series in study:
            if legacy := self.store.read_format_1(series):
                valid = self.store.read_restarts(series)
                candidates[series] = [restart for index, restart in legacy.items() if index not in valid]
        rejected_count = sum(map(len, candidates.values()))
        # Format 1 evaluated each agent with its own seeds and step limit, and stored no policy to evaluate again.
        probes = {
            series: [old[0].index] for series, old in candidates.items() if old and not series.config.eval_episodes
        }
        for result in self.load_or_run(probes):
            old = candidates[result.series]
            if any(_has_same_history(new, old[0]) and not new.dependencies for new in result.restarts):
                self.store.add_restarts(result.series, old)
                rejected_count -= len(old)
        if rejected_count:
            _LOGGER.warning(
                "%s from an earlier version of qforest must be run again: that version used unpaired evaluation seeds, "
                "and did not record the files that were read. They stay in %s.",
                format_count(rejected_count, "restart"),
                STORE_FILENAME,
            )

    def _run_missing(
        self, missing: Mapping[SeriesSpec, Sequence[int]], outcomes: Mapping[SeriesSpec, list[RestartOutcome]]
    ) -> None:
        """Run the `missing` restarts, store each batch as it finishes, and append it to `outcomes`."""
        with track_phase("Preparing the agents"):
            for series in missing:
                _validate_and_precompile(series)
        stored_count, failure_count = sum(map(len, outcomes.values())), 0
        missing_count, done_count = sum(map(len, missing.values())), stored_count
        total = stored_count + missing_count
        if self.show_progress:
            stored = f", with {stored_count:,} already done" * bool(stored_count)
            print(f"Running {format_count(missing_count, 'restart')}{stored}", file=sys.stderr)
        logged_templates = defaultdict[SeriesSpec, set[str]](set)
        with (
            self.executor_config.open_pool() as pool,
            _add_resume_note(self.output_directory),
            track_phase(f"{done_count}/{total} restarts", is_persistent=self.show_progress) as phase,
        ):
            for series, batch in dispatch_restarts(missing, pool):
                restarts = [outcome for outcome in batch if isinstance(outcome, RestartResult)]
                self.store.add_restarts(series, restarts)
                _log_new_messages(series, restarts, logged_templates[series])
                outcomes[series].extend(map(_redact_outcome, batch))
                failure_count += len(batch) - len(restarts)
                done_count += len(batch)
                failures = f", {failure_count:,} failed" * bool(failure_count)
                phase.description, phase.fraction = f"{done_count}/{total} restarts{failures}", done_count / total


def _make_result(series: SeriesSpec, outcomes: Iterable[RestartOutcome], step_limit: int | None) -> SeriesResult:
    """Sort `outcomes` into restarts and failures. Of two outcomes with the same index, the later one is kept."""
    latest = sorted({outcome.index: outcome for outcome in outcomes}.items())
    restarts = [outcome for _, outcome in latest if isinstance(outcome, RestartResult)]
    failures = [outcome for _, outcome in latest if isinstance(outcome, RestartFailure)]
    return SeriesResult(series, restarts, failures, step_limit)


def _redact_outcome(outcome: RestartOutcome) -> RestartOutcome:
    """Redact a failure's text, since a worker does not know the credentials inside an instance or a registration."""
    if isinstance(outcome, RestartResult):
        return outcome
    return RestartFailure(outcome.index, redact_message(outcome.message), redact_message(outcome.traceback))


def _has_same_history(first: RestartResult, second: RestartResult) -> bool:
    return first.steps == second.steps and np.array_equal(first.episodes["return"], second.episodes["return"])


def _log_new_messages(series: SeriesSpec, restarts: Iterable[RestartResult], logged_templates: set[str]) -> None:
    """Log the first message of each kind that the restarts of `series` report, and add it to `logged_templates`."""
    for restart in restarts:
        for template, message in restart.messages:
            if template not in logged_templates:
                logged_templates.add(template)
                _LOGGER.warning("%s, first in restart %d: %s", series.agent_spec.label, restart.index + 1, message)


def _log_changed_paths(message: str, paths: Iterable[str]) -> None:
    """Log `message` with the first few `paths`, unless there are none."""
    if paths := sorted(paths):
        listing = ", ".join(paths[:_MAX_LISTED_PATHS]) + ", ..." * (len(paths) > _MAX_LISTED_PATHS)
        _LOGGER.warning("%s: %s", message, redact_message(listing))


def _validate_and_precompile(series: SeriesSpec) -> None:
    """Raise if the agent does not support the environment, and fill the kernel cache before the workers load it."""
    spec, factory = series.agent_spec, series.env_factory
    with contextlib.closing(factory.make_env()) as env:
        if issubclass(spec.agent_class, Agent):
            agent = spec.agent_class(env, seed=0, **spec.settings)
            if has_compiled_loop(agent):  # which never steps the user's environment
                agent.learn(1)
            with contextlib.suppress(QForestError):  # not every sample of a space is a valid observation
                agent.policy()(env.observation_space.sample())
        elif spec.rule:
            if isinstance(rule := spec.rule.load(), Policy):
                make_policy_adapter(rule, env)
                if isinstance(env_name := factory.source.load(), str):
                    require_training_arguments(rule.origin.env, env_name, factory.kwargs.load())
                warn_if_changed(rule.origin.env, env)
        else:
            spec.agent_class.check_env(env)
        if series.config.metrics and not spec.is_fixed:  # or a missing key would fail only after all the training
            random_policy = make_random_policy(describe_actions(env), 0)
            evaluate(random_policy, env, 1, max_steps=MIN_STEP_LIMIT, baselines=False, metrics=series.config.metrics)


@contextlib.contextmanager
def _add_resume_note(output_directory: Path | None) -> Iterator[None]:
    """Add a note on how to resume to any QForestError or KeyboardInterrupt that leaves the block."""
    try:
        yield
    except (QForestError, KeyboardInterrupt) as error:
        if output_directory is not None:
            error.add_note(f"Finished restarts are stored in {output_directory}. To resume, run this again.")
        raise
