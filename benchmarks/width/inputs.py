"""Synthetic environments, logs and agents of any size. Their files are cached in the working directory."""

import contextlib
import io
from pathlib import Path
from typing import NamedTuple

import gymnasium
import numpy as np
import scipy.sparse

import qforest
from qforest.cli import run_command

MILL = "benchmarks.width.inputs:Mill"
LOG_COLUMNS = "--action", "setting", "--reward", "profit", "--episode", "mill", "--order", "hour"

_NOISE_ROWS = 4_099  # rows of noise that are drawn once, so that the simulator's time is negligible


class ProblemShape(NamedTuple):
    features: int = 8
    actions: int = 4
    length: int = 100

    @property
    def arguments(self):
        return [f"--env-arg={name}={value}" for name, value in self._asdict().items()]

    def __str__(self):
        return "x".join(map(str, self))


class Mill(gymnasium.Env):
    """AR(1) gauges. The best setting depends on the first two, and each setting also shifts the first."""

    def __init__(self, features=8, actions=4, length=100):
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (features,), np.float64)
        self.action_space = gymnasium.spaces.Discrete(actions)
        self.feature_names = [f"gauge_{index}" for index in range(features)]
        self.length, self.settings = length, np.linspace(-1, 1, actions)
        self.noise = np.random.default_rng(0).normal(0, 0.3, (_NOISE_ROWS, features))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hour, self.gauges = 0, 2 * self._sample_noise()
        return self.gauges, {}

    def step(self, action):
        reward, self.gauges = self.compute_transition(self.gauges, action, self._sample_noise())
        self.hour += 1
        return self.gauges, reward, False, self.hour == self.length, {}

    def compute_transition(self, gauges, action, noise):
        """Return the reward and the next gauges, for one mill or for a column of gauges per mill."""
        next_gauges = 0.8 * gauges + noise
        next_gauges[0] += 0.1 * self.settings[action]
        return -abs(np.tanh(gauges[0] - gauges[1]) - self.settings[action]), next_gauges

    def _sample_noise(self):
        return self.noise[int(self.np_random.random() * _NOISE_ROWS)]


def run_cli(*arguments):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
        status = run_command(list(map(str, arguments)))
    if status:
        raise RuntimeError(errors.getvalue())


def train_agent(steps, shape, agent="forest-q", *options):
    path = Path(f"{agent}-{steps}-{shape}.qf")
    run_cli(
        "train",
        MILL,
        *shape.arguments,
        *options,
        f"--agent={agent}",
        f"--steps={steps}",
        "--seed=1000",
        "-o",
        path,
        "--eval-episodes=0",
    )
    return path


def get_agent_file(steps, shape):
    path = Path(f"forest-q-{steps}-{shape}.qf")
    return path if path.exists() else train_agent(steps, shape)


def get_log_file(rows, shape):
    """Return the path of a log of random actions. An episode's last row has only its final observation."""
    import polars as pl

    if not (path := Path(f"log-{rows}-{shape}.csv")).exists():
        mill, rng, mills = Mill(*shape), np.random.default_rng(1000), max(rows // shape.length, 1)
        gauges = np.empty((shape.length + 1, shape.features, mills))
        gauges[0], actions = (
            rng.normal(0, 0.6, gauges[0].shape),
            rng.integers(shape.actions, size=gauges[:, 0].shape),
        )
        rewards = np.full(actions.shape, np.nan)
        for hour in range(shape.length):
            noise = rng.normal(0, 0.3, gauges[0].shape)
            rewards[hour], gauges[hour + 1] = mill.compute_transition(gauges[hour], actions[hour], noise)
        hours, units = np.indices(actions.shape)
        columns = {"mill": units, "hour": hours, "setting": actions, "profit": rewards}
        columns |= dict(zip(mill.feature_names, gauges.swapaxes(0, 1), strict=True))
        pl.DataFrame({name: cells.ravel() for name, cells in columns.items()}).fill_nan(None).write_csv(
            path, float_precision=4
        )
    return path


def make_random_transitions(states, max_offset):
    """Return a ring of states with four actions, each with three random successors within `max_offset`."""
    rng, pairs = np.random.default_rng(1000), 4 * states
    successors = (np.arange(states).repeat(12) + rng.integers(max_offset, size=3 * pairs)) % states
    starts = np.arange(0, 3 * pairs + 1, 3)
    return scipy.sparse.csr_array((np.full(3 * pairs, 1 / 3), successors, starts), (pairs, states))


def make_random_mdp(states, max_offset):
    rewards = np.random.default_rng(1001).random((states, 4))
    return qforest.FiniteMDP.from_arrays(make_random_transitions(states, max_offset), rewards)
