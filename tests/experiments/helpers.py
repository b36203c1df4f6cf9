"""Builders of synthetic restart results, and helpers that poll processes."""

import contextlib
import time

import numpy as np
import psutil

from qforest.experiments.parsing import parse_agents, parse_envs
from qforest.experiments.restart import EPISODE_DTYPE, RestartResult
from qforest.experiments.results import SeriesResult
from qforest.experiments.specs import RunConfig, SeriesSpec

TIMEOUT_SECONDS = 180  # includes the time to compile the kernels

_NO_EPISODES = np.zeros(0, EPISODE_DTYPE)


def make_series(label, restart_count, env="CartPole-v1", eval_episodes=1):
    """Return a series of the random baseline on CartPole, with the agent label `label` and environment label `env`."""
    (env_factory,), (agent_spec,) = parse_envs({env: "CartPole-v1"}, {}), parse_agents({label: "random"})
    return SeriesSpec(env_factory, agent_spec, RunConfig(None, 1000, eval_episodes, 0), restart_count)


def make_restart(index, returns=(), final_return=None, length=10):
    """Return a restart whose training episodes have these `returns` and `length` steps of 1 ms each."""
    episodes = np.zeros(len(returns), EPISODE_DTYPE)
    episodes["return"], episodes["steps"] = returns, length * np.arange(1, len(returns) + 1)
    episodes["seconds"] = episodes["steps"] / 1000
    return RestartResult(index, episodes, length * len(returns), length * len(returns) / 1000, final_return)


def make_result_from_scores(series, scores):
    """Return a result with one restart per final score. A score of None omits the restart, as a failure does."""
    restarts = [
        RestartResult(index, _NO_EPISODES, 0, 0.0, score) for index, score in enumerate(scores) if score is not None
    ]
    return SeriesResult(series, restarts)


def make_result_from_returns(label, returns, **kwargs):
    """Return a result with one restart per row of training `returns`, whose mean is also its final score."""
    restarts = [make_restart(index, row, float(np.mean(row)), **kwargs) for index, row in enumerate(returns)]
    return SeriesResult(make_series(label, len(restarts)), restarts)


def wait_until(condition):
    """Poll `condition`, and return its first truthy value."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


def has_exited(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True
