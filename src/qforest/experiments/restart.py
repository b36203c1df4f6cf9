"""Train and evaluate restarts inside a worker process. A restart is one training run from its own seed."""

import contextlib
import dataclasses
import functools
import logging
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from qforest._core.exceptions import QForestError, UserCodeError, format_user_traceback
from qforest.envs.loading import Env
from qforest.experiments.baselines.base import Baseline, make_endless_episode_error
from qforest.experiments.baselines.fixed_policies import FixedPolicy
from qforest.experiments.execution.dependencies import TRACER, Dependencies
from qforest.experiments.execution.registrations import Registrations
from qforest.experiments.execution.serialization import SerializedObject
from qforest.experiments.scoring import EpisodeLengths, score_policy, seed_global_generators
from qforest.experiments.specs import AgentOrBaseline, AgentSpec, EnvFactory, RunConfig, SeriesSpec
from qforest.training.evaluation import MAX_EPISODE_STEPS
from qforest.training.rules import load_rule

type RestartOutcome = RestartResult | RestartFailure

# One training episode. The steps and CPU seconds are cumulative. restarts.sqlite stores arrays with this layout.
EPISODE_DTYPE = np.dtype([("return", "<f8"), ("steps", "<i8"), ("seconds", "<f8")])


@dataclasses.dataclass(frozen=True, slots=True)
class RestartResult:
    """The training history and the evaluation score of a finished restart."""

    index: int
    episodes: NDArray[np.void]  # of `EPISODE_DTYPE`
    steps: int
    seconds: float  # CPU time of training
    final_return: float | None = None  # the mean over the evaluation episodes
    lengths: EpisodeLengths | None = None  # of the evaluation episodes
    metrics: Mapping[str, float] = dataclasses.field(default_factory=dict)  # the mean of each, if it has any value
    dependencies: Dependencies = ()  # the files that it read, apart from the sources in the series' key
    is_reused: bool = False  # whether an earlier study stored it
    messages: Sequence[tuple[str, str]] = ()  # the template and the text of each log message. They are not stored


@dataclasses.dataclass(frozen=True)
class RestartFailure:
    """The error of a restart that raised an exception or crashed its worker."""

    index: int
    message: str
    traceback: str = ""


def run_batch(series: SeriesSpec, indices: Sequence[int], max_seconds: float) -> tuple[list[RestartOutcome], float]:
    """Run restarts in order until `max_seconds` have elapsed. Return their outcomes and the elapsed seconds."""
    start_time, outcomes = time.perf_counter(), []
    for index in indices:
        outcomes.append(_try_restart(series, index))
        if time.perf_counter() - start_time > max_seconds:
            break
    source_paths = (bundle.directory / name for bundle in series.sources for name, _ in bundle.files)
    add_dependencies = functools.partial(dataclasses.replace, dependencies=TRACER.get_dependencies(source_paths))
    outcomes = [add_dependencies(outcome) if isinstance(outcome, RestartResult) else outcome for outcome in outcomes]
    return outcomes, time.perf_counter() - start_time


def _try_restart(series: SeriesSpec, index: int) -> RestartOutcome:
    """Return the result of the restart, or a failure if it raises."""
    try:
        _check_versions(series.agent_spec)
        with _capture_log_messages() as messages:
            return dataclasses.replace(run_restart(series, index), messages=messages)
    except UserCodeError as error:
        return RestartFailure(index, str(error), format_user_traceback(error.__cause__ or error))
    except QForestError as error:
        return RestartFailure(index, str(error))
    except (Exception, SystemExit) as error:
        message = f"{series.agent_spec.label} raised {type(error).__name__}: {error}"
        return RestartFailure(index, message, format_user_traceback(error))


@contextlib.contextmanager
def _capture_log_messages() -> Iterator[list[tuple[str, str]]]:
    """Collect qforest's log messages in place of printing them, so that the caller can print each kind once."""
    logger, messages = logging.getLogger("qforest"), []

    def capture_record(record: logging.LogRecord) -> bool:
        messages.append((record.msg, record.getMessage()))
        return False

    logger.addFilter(capture_record)
    try:
        yield messages
    finally:
        logger.removeFilter(capture_record)


def run_restart(series: SeriesSpec, index: int) -> RestartResult:
    """Train a new agent from the restart's seed, and evaluate its final policy."""
    spec, config, seed = series.agent_spec, series.config, series.get_training_seed(index)
    _import_user_code(series.env_factory, spec.rule)
    seed_global_generators(seed)  # for user code that draws from them. A worker has no other use for them
    with contextlib.closing(series.env_factory.make_env()) as env:
        recorder = gymnasium.wrappers.RecordEpisodeStatistics(env, sys.maxsize) if spec.reward_wrapper else None
        agent = _make_agent(spec, spec.reward_wrapper.load()(recorder) if spec.reward_wrapper else env, seed)
        end_times, seconds = _train_with_timing(agent, config) if series.has_training else ([], 0.0)
        if agent.history.dropped_count:
            raise QForestError(f"The restart has {len(agent.history):,} episodes, too many to store. Lower the budget.")
        episodes = np.empty(len(end_times), EPISODE_DTYPE)
        episodes["return"] = agent.history.returns if recorder is None else recorder.return_queue
        episodes["steps"], episodes["seconds"] = agent.history.steps, end_times
        if not config.eval_episodes:
            return RestartResult(index, episodes, agent.steps, seconds)
        evaluation = score_policy(agent.policy(), env, config, series.get_evaluation_seed(index))
        return RestartResult(index, episodes, agent.steps, seconds, *evaluation)


@functools.cache
def _import_user_code(env_factory: EnvFactory, rule: SerializedObject | None) -> None:
    """Import the user's modules before seeding, or their random draws would change a worker's first restart."""
    TRACER.record_candidates(env_factory.kwargs.load().values())
    registrations = env_factory.registrations.load() if env_factory.registrations else Registrations({}, {})
    registrations.register_specs()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Overriding environment")
        env_factory.make_env().close()
        if rule:
            _load_rule(rule)
    registrations.register_specs()  # again, since an import may have registered the same id differently


def _load_rule(serialized: SerializedObject) -> Any:
    rule = serialized.load()
    return load_rule(rule) if isinstance(rule, str) else rule


def _make_agent(spec: AgentSpec, env: Env, seed: int) -> AgentOrBaseline:
    if spec.rule:
        return FixedPolicy(env, seed=seed, policy=_load_rule(spec.rule))
    return spec.agent_class(env, seed=seed, **spec.settings)


def _train_with_timing(agent: AgentOrBaseline, config: RunConfig) -> tuple[list[float], float]:
    """Train `agent`. Return the cumulative CPU seconds at the end of each episode, and the total."""
    start_time, end_times = time.process_time(), []
    if has_compiled_loop(agent):  # its time per step is constant, and far less than the cost of a callback
        _train_agent(agent, config, None)
        seconds = time.process_time() - start_time
        return (agent.history.steps / agent.steps * seconds).tolist(), seconds
    _train_agent(agent, config, lambda _: end_times.append(time.process_time() - start_time))
    return end_times, time.process_time() - start_time


def has_compiled_loop(agent: AgentOrBaseline) -> bool:
    """Return whether `agent` trains on a compiled simulation of its environment."""
    return getattr(agent, "compiled", False)  # importing TabularAgent would add SciPy to the start-up of each worker


def _train_agent(agent: AgentOrBaseline, config: RunConfig, callback: Callable[[Any], None] | None) -> None:
    """Train for the budget of `config`. If it has no step limit, raise QForestError on an episode that never ends."""
    if isinstance(agent, Baseline) or config.episodes is None or config.steps is not None:
        agent.learn(config.steps, episodes=config.episodes, callback=callback)
        return
    while (count := agent.episodes) < config.episodes:
        if agent.learn(MAX_EPISODE_STEPS, episodes=config.episodes - count, callback=callback).episodes == count:
            raise make_endless_episode_error()


def _check_versions(spec: AgentSpec) -> None:
    """Raise QForestError if this worker's library versions differ from the caller's."""
    for library, actual in spec.get_installed_versions().items():
        if actual != (expected := spec.versions[library]):
            raise QForestError(f"A worker has {library} {actual}, expected {expected}. Install one version everywhere.")
