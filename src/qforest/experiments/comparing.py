"""`qforest.compare`: validate the arguments, run the restarts, and write the report."""

import numbers
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from qforest._core.exceptions import QForestError, validate_count
from qforest._core.files import PathLike, check_writable, is_qforest_output, make_output_directory
from qforest._core.progress import enable_progress, track_phase
from qforest.agents.base import Agent
from qforest.experiments.comparison import ComparisonResult
from qforest.experiments.execution.executors import ExecutorConfig
from qforest.experiments.parsing import parse_agents, parse_envs
from qforest.experiments.report.csv_files import save_episodes, save_scores
from qforest.experiments.report.sections import build_notebook_sections, build_report_sections
from qforest.experiments.runner import run_study
from qforest.experiments.specs import RunConfig, SeriesSpec, format_count
from qforest.reporting.page import format_notebook_html, save_page
from qforest.training.metrics import validate_metric_keys

REPORT_FILENAME, EPISODES_FILENAME, SCORES_FILENAME = "report.html", "episodes.csv", "scores.csv"

_MAX_TESTED_EPISODES = 20


class Comparison(ComparisonResult):
    """What `qforest.compare` returns: `verdict`, `scores`, `pairs` and `to_json`. A notebook shows it as HTML."""

    def _repr_html_(self) -> str:
        return format_notebook_html(build_notebook_sections(self))


def compare(
    envs: Any,
    agents: Any,
    *,
    restarts: int = 10,
    steps: int | None = None,
    episodes: int | None = None,
    eval_episodes: int = 100,
    max_steps: int | None = None,
    at: int | Iterable[int] = (),
    window: int = 100,
    metrics: Iterable[str] = (),
    seed: int = 0,
    env_kwargs: Mapping[str, Any] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    output: PathLike | None = None,
    progress: bool = False,
) -> Comparison:
    """Train every agent on every environment from several seeds, in parallel, and test the differences.

    Parameters
    ----------
    envs : str, gymnasium.Env or callable, or a list of them, or a dict of them by label
        An environment's name, an instance, or a function that returns one.
    agents : str or callable, or a list of them, or a dict of them by label
        An agent's name, with any hyperparameter grid as in "rl-orf:eta=32,64", or a function of (observation, info).
    restarts : int, default=10
        The number of independent training runs of each agent on each environment.
    steps, episodes : int, optional
        The training budget of a restart, which ends at the first limit that it reaches. The default is 100,000 steps.
        A fixed policy skips it, unless `at` or `eval_episodes=0` scores training episodes.
    eval_episodes : int, default=100
        A restart's score is its final policy's mean return over this many episodes, on seeds that all agents share.
        If 0, it is the mean return of the last `window` training episodes.
    max_steps : int, optional
        The step limit of every agent's evaluation episodes. By default there is none, unless an episode never ends.
    at : int or iterable of int, default=()
        Training episodes at which the agents are also compared, on the preceding `window` episodes.
    window : int, default=100
        The number of training episodes that a training score averages.
    metrics : sequence of str, default=()
        Keys of `info` on whose mean at the end of the evaluation episodes the agents are also compared.
    seed : int, default=0
        The seed from which all training and evaluation seeds are derived.
    env_kwargs : mapping, optional
        Keyword arguments for every environment.
    workers : int, optional
        The number of local worker processes. The default is one per core.
    scheduler : str, optional
        The address of a Dask scheduler, whose cluster replaces the local workers.
    output : path, optional
        The directory for the report, the CSV files and the finished restarts. A later call with the same directory
        runs only the missing restarts. By default nothing is written.
    progress : bool, default=False
        Whether to show a progress bar on standard error.

    Returns
    -------
    Comparison
        The scores, the statistical tests and the verdict.
    """
    restarts, window = validate_count("restarts", restarts, minimum=1), validate_count("window", window, minimum=1)
    steps = Agent.default_steps if steps is episodes is None else steps
    config = RunConfig(steps, episodes, eval_episodes, seed, max_steps, validate_metric_keys(metrics))
    tested_episodes, executor_config = _validate_tested_episodes(at, config), ExecutorConfig(workers, scheduler)
    agent_specs, env_factories = parse_agents(agents), parse_envs(envs, env_kwargs or {})
    scores_training = bool(tested_episodes) or not eval_episodes
    study = [
        SeriesSpec(factory, spec, config, restarts, has_training=scores_training or not spec.is_fixed)
        for factory in env_factories
        for spec in agent_specs
    ]
    output_directory = None if output is None else _prepare_output_directory(output)
    with enable_progress(progress):
        comparison = Comparison(run_study(study, output_directory, executor_config, progress), tested_episodes, window)
        if output_directory is not None:
            with track_phase(f"Writing {REPORT_FILENAME}"):
                _save_outputs(comparison, output_directory)
    return comparison


def _validate_tested_episodes(at: Any, config: RunConfig) -> list[int]:
    """Return the distinct episodes of `at`, sorted."""
    values = [at] if isinstance(at, numbers.Number | str) else at
    episodes = sorted({validate_count("Each episode in at", value, minimum=1) for value in values})
    if len(episodes) > _MAX_TESTED_EPISODES:
        raise QForestError(f"at must list at most {_MAX_TESTED_EPISODES} episodes, got {len(episodes):,}.")
    if (last := max(episodes, default=0)) > min(filter(None, [config.episodes, config.steps])):
        budget = config.describe_budget()
        raise QForestError(f"A restart of {budget} never reaches episode {last:,}. Lower at, or raise the budget.")
    return episodes


def _prepare_output_directory(output: PathLike) -> Path:
    """Create the directory, and check that no output would overwrite a file of the user's."""
    directory = make_output_directory(output)
    for path in (directory / name for name in (REPORT_FILENAME, EPISODES_FILENAME, SCORES_FILENAME)):
        check_writable(path)
        if path.exists() and not is_qforest_output(path):
            raise QForestError(
                f"{path} was edited or is not from a comparison, so it is not overwritten. "
                "Move it, or choose another output directory."
            )
    return directory


def _save_outputs(comparison: Comparison, directory: Path) -> None:
    """Write the CSV files and the HTML report."""
    results, envs, series = comparison.results, comparison.envs, comparison.results[0].series
    save_episodes(directory / EPISODES_FILENAME, results)
    save_scores(directory / SCORES_FILENAME, results, [summary.metric for summary in comparison.metric_summaries])
    title = f"Agents compared on {envs[0] if len(envs) == 1 else format_count(len(envs), 'environment')}"
    agents, restarts = format_count(len(results) // len(envs), "agent"), format_count(series.restart_count, "restart")
    summary = f"{agents}, with {restarts} each of {series.config.describe_budget()}."
    save_page(directory / REPORT_FILENAME, title, build_report_sections(comparison), summary)
