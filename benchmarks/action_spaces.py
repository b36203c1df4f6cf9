"""ForestQ's returns on continuous actions, and how its cost grows with the size of an action space."""

import argparse
import functools
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import gymnasium
import numpy as np
import psutil
from gymnasium import spaces

import qforest
from benchmarks.caching import compute_cached
from benchmarks.problems import CONTINUOUS, EVALUATION_SEED
from qforest.envs import dispatch, replenishment

SEEDS = range(1000, 1005)
SCALING_STEPS = 20_000


class TargetTracking(gymnasium.Env):
    """Push a point toward the origin against noise, with one force for each dimension."""

    def __init__(self, dimension):
        self.observation_space = spaces.Box(-np.inf, np.inf, (dimension,), np.float64)
        self.action_space = spaces.Box(-1, 1, (dimension,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.time = self.np_random.normal(size=self.action_space.shape), 0
        return self.position, {}

    def step(self, action):
        self.position = 0.95 * self.position + 0.2 * action + self.np_random.normal(0, 0.1, self.position.shape)
        self.time += 1
        return self.position, -float(self.position @ self.position), False, self.time >= 100, {}


SCALING_PAIRS = {
    "5 to 20 products of 5 levels": (functools.partial(replenishment.Replenishment, level_count=5), 5, 20),
    "8 to 80 machines": (dispatch.Dispatch, 8, 80),
    "A Box of 4 to 16 dimensions": (TargetTracking, 4, 16),
}


def _train_agent(make_env, seed, steps):
    """Return a trained agent, and its costs: CPU seconds, growth of resident memory in MB, and file size in MB."""
    qforest.ForestQ(make_env(), seed=seed).learn(200)  # so that compilation is not timed
    initial_bytes, start = psutil.Process().memory_info().rss, time.process_time()
    agent = qforest.ForestQ(make_env(), seed=seed).learn(steps)
    seconds, memory_mb = time.process_time() - start, (psutil.Process().memory_info().rss - initial_bytes) / 1e6
    with tempfile.TemporaryDirectory() as directory:
        agent.save(path := Path(directory, "agent.qf"))
        return agent, seconds, memory_mb, path.stat().st_size / 1e6


def measure_score(task, seed, steps):
    agent, seconds, _, file_mb = _train_agent(task.make_env, seed, steps)
    result = qforest.evaluate(agent.policy(), task.make_env(), task.episodes, seed=EVALUATION_SEED, baselines=False)
    return {"score": task.normalize_return(result.mean, task.episodes), "seconds": seconds, "file_mb": file_mb}


def measure_cost(env_type, size):
    """Return the microseconds per step, the memory in MB and the file size in MB. Call it in a new process."""
    _, seconds, memory_mb, file_mb = _train_agent(functools.partial(env_type, size), SEEDS[0], SCALING_STEPS)
    return 1e6 * seconds / SCALING_STEPS, memory_mb, file_mb


def print_scores(directory, names):
    print("| Problem | Steps | Median | Range | CPU seconds | Agent file, MB |\n|---|--:|--:|--:|--:|--:|")
    for task, steps in CONTINUOUS.items():
        if names and task.name not in names:
            continue
        paths = {seed: directory / f"{task.name}-{seed}.json" for seed in SEEDS}
        runs = [compute_cached(paths[seed], functools.partial(measure_score, task, seed, steps)) for seed in SEEDS]
        scores, seconds, sizes = ([run[key] for run in runs] for key in ("score", "seconds", "file_mb"))
        median, low, high = (f"{f(scores):,.0f}" for f in (np.median, min, max))
        costs = f"{np.median(seconds):.2g} | {np.median(sizes):.0f}"
        print(f"| {task.name} | {steps // 1000}k | {median} | {low} to {high} | {costs} |", flush=True)


def print_scaling():
    print("| Growth | µs per step | Memory, MB | Agent file, MB |\n|---|--:|--:|--:|")
    for name, (env_type, *sizes) in SCALING_PAIRS.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as executor:
            small, large = executor.map(measure_cost, [env_type] * 2, sizes)
        cells = (
            f"{before:.3g} to {after:.3g} ({after / before:.1f}×)" for before, after in zip(small, large, strict=True)
        )
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="caches each run, so that the benchmark can be resumed")
    parser.add_argument("names", nargs="*", help='problems, or "scaling". By default, all')
    arguments = parser.parse_args()
    print_scores(arguments.directory, arguments.names)
    if not arguments.names or "scaling" in arguments.names:
        print_scaling()


if __name__ == "__main__":
    main()
