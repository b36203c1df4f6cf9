"""Run ForestQ and the deep RL baselines on a task, with each run cached in a file."""

import dataclasses
import os

from benchmarks.caching import compute_cached
from benchmarks.peers.deep import run_baseline
from benchmarks.problems import CONTROL
from benchmarks.time_to_solve import RunResult, compute_median, run_forest_q

FOREST_Q = "ForestQ"
BASELINES = "SB3 PPO", "SBX PPO", "SB3 DQN"
SEEDS = range(1000, 1010)
BASELINE_SEEDS = SEEDS[:3]
CONTROL_STEPS, SUITE_STEPS = 200_000, 100_000
PPO_TIME_FACTOR = 10  # on the suite, PPO gets this multiple of ForestQ's CPU time


def use_one_core():
    if hasattr(os, "sched_setaffinity"):  # JAX uses every core in the affinity mask
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def collect_results(directory, task):
    """Return each algorithm's results, running those that `directory` does not hold."""
    steps = CONTROL_STEPS if task in CONTROL else SUITE_STEPS
    forest_q_runs = [get_result(directory, FOREST_Q, task, seed, run_forest_q, task, seed, steps) for seed in SEEDS]
    if task in CONTROL:
        return {FOREST_Q: forest_q_runs} | {name: _collect_baseline(directory, name, task) for name in BASELINES}
    return {
        FOREST_Q: forest_q_runs,
        BASELINES[0]: _collect_baseline(
            directory, BASELINES[0], task, PPO_TIME_FACTOR * compute_median(forest_q_runs, "total_seconds")
        ),
    }


def _collect_baseline(directory, name, task, *limit):
    return [get_result(directory, name, task, seed, run_baseline, name, task, seed, *limit) for seed in BASELINE_SEEDS]


def get_result(directory, algorithm, task, seed, run, *arguments):
    return RunResult(
        **compute_cached(
            directory / algorithm / f"{task.name}-{seed}.json", lambda: dataclasses.asdict(run(*arguments))
        )
    )
