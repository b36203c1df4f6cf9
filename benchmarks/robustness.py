"""ForestQ's robustness to noise, reward scale, long runs and drift: python -m benchmarks.robustness [PART...]"""

import dataclasses
import itertools
import sys
import time

import gymnasium
import numpy as np
import psutil
from gymnasium import spaces

import qforest
from benchmarks.problems import CONTROL, EVALUATION_SEED, TASKS, BenchmarkTask
from benchmarks.time_to_solve import compute_mean_return, compute_median, generate_checkpoint_steps, run_forest_q
from qforest.envs.inventory import MAX_ORDER, Inventory

SEEDS = range(1000, 1010)
BUDGET = 200_000


class NoiseFeatureWrapper(gymnasium.ObservationWrapper):
    """Inserts 16 independent standard normal features at random indices."""

    def __init__(self, env):
        super().__init__(env)
        count = env.observation_space.shape[0]
        self.observation_space = spaces.Box(-np.inf, np.inf, (count + 16,), np.float64)
        self.indices = np.sort(np.random.default_rng(0).permutation(count + 16)[:count])
        self.feature_names = [f"noise_{index}" for index in range(count + 16)]
        for index, name in zip(self.indices, getattr(env, "feature_names", ()), strict=False):
            self.feature_names[index] = name
        self.category_levels = getattr(env, "category_levels", {})

    def observation(self, observation):
        row = self.np_random.normal(size=self.observation_space.shape)
        row[self.indices] = observation
        return row


def add_noise_features(task):
    indices = NoiseFeatureWrapper(task.make_env()).indices
    reference = task.reference and (lambda observation, info: task.reference(observation[indices], info))
    return dataclasses.replace(task, make_env=lambda: NoiseFeatureWrapper(task.make_env()), reference=reference)


def scale_rewards(task, factor):
    threshold = task.threshold if task.reference else factor * task.threshold
    return dataclasses.replace(
        task,
        make_env=lambda: gymnasium.wrappers.TransformReward(task.make_env(), lambda x: factor * x),
        threshold=threshold,
    )


def measure_steps_to_solve(task):
    return compute_median([run_forest_q(task, seed, BUDGET, use_full_budget=False) for seed in SEEDS], "steps")


def measure_invariance():
    print("| Problem | As it is | 16 irrelevant features | Rewards × 10⁶ | Rewards × 10⁻⁶ |\n|---|--:|--:|--:|--:|")
    for task in (TASKS[name] for name in ("CartPole", "Acrobot", "Maintenance")):
        baseline_steps, *others = map(
            measure_steps_to_solve,
            (task, add_noise_features(task), scale_rewards(task, 1e6), scale_rewards(task, 1e-6)),
        )
        cells = " | ".join(f"{steps:,.0f} ({steps / baseline_steps:.1f}×)" for steps in others)
        print(f"| {task.name} | {baseline_steps:,.0f} | {cells} |", flush=True)


def _evaluate_agent(task, agent, episodes):
    return task.normalize_return(
        compute_mean_return(task, agent.policy().predict, episodes, 2 * EVALUATION_SEED), episodes, 2 * EVALUATION_SEED
    )


def measure_stability():
    print("| Problem | Seeds that solve | Later checkpoints | No more than 5% below |\n|---|--:|--:|--:|")
    for task in [*CONTROL, TASKS["Inventory"], TASKS["Maintenance"]]:
        results, is_still_solved = [run_forest_q(task, seed, BUDGET, use_full_budget=False) for seed in SEEDS], []
        for seed, result in zip(SEEDS, results, strict=True):
            agent = qforest.ForestQ(task.make_env(), seed=seed).learn(result.steps)
            for steps in itertools.takewhile(lambda steps: steps <= 10 * result.steps, generate_checkpoint_steps()):  # noqa: B023
                if steps > result.steps:
                    score = _evaluate_agent(task, agent.learn(steps - agent.steps), 100)
                    is_still_solved.append(score >= task.threshold - 0.05 * abs(task.threshold))
        successes = sum(result.solved for result in results)
        print(
            f"| {task.name} | {successes} of {len(SEEDS)} | {len(is_still_solved)} | {np.mean(is_still_solved):.1%} |",
            flush=True,
        )


def measure_long_run():
    stages = range(250_000, 2_000_001, 250_000)
    print("| Million steps |", " | ".join(f"{steps / 1e6:g}" for steps in stages), "|\n|---|" + "--:|" * len(stages))
    for task in (TASKS["CartPole"], TASKS["Maintenance"]):
        agent, rows = qforest.ForestQ(task.make_env(), seed=SEEDS[0]), []
        for _ in stages:
            start = time.process_time()
            agent.learn(stages.step)
            microseconds, megabytes = (time.process_time() - start) / 0.25, psutil.Process().memory_info().rss / 2**20
            rows.append((f"{microseconds:.0f}", f"{megabytes:.0f}", f"{_evaluate_agent(task, agent, 100):.3g}"))
        for label, row in zip(("µs a step", "MB in the process", "score"), zip(*rows, strict=True), strict=True):
            print(f"| {task.name}, {label} | {' | '.join(row)} |", flush=True)


def _make_base_stock_policy(level):
    return lambda observation, info: int(
        np.clip(level - observation["on_hand"] - observation["pipeline"].sum(), 0, MAX_ORDER)
    )


def _measure_steps_to_threshold(task, agent):
    start = agent.steps
    for steps in itertools.takewhile(lambda steps: steps < BUDGET, generate_checkpoint_steps()):
        if _evaluate_agent(task, agent.learn(start + steps - agent.steps), 100) >= task.threshold:
            return steps
    return BUDGET


def measure_recovery(seeds=SEEDS, **settings):
    rules = map(_make_base_stock_policy, range(17, 25))
    best = max(rules, key=lambda rule: qforest.evaluate(rule, Inventory(5.5), 200, baselines=False).mean)
    task = BenchmarkTask("Busy inventory", lambda: Inventory(5.5), 0.95, best)
    steps_from_scratch = []
    steps_after_change = []
    for seed in seeds:
        steps_from_scratch.append(
            _measure_steps_to_threshold(task, qforest.ForestQ(task.make_env(), seed=seed, **settings))
        )
        agent = qforest.ForestQ(Inventory(), seed=seed, **settings).learn(100_000)
        agent.env.mean_demand = 5.5
        steps_after_change.append(_measure_steps_to_threshold(task, agent))
    print(
        f"Median steps to 0.95: {np.median(steps_from_scratch):,.0f} from scratch, "
        f"and {np.median(steps_after_change):,.0f} after the change."
    )


PARTS = {
    part.__name__.removeprefix("measure_"): part
    for part in (measure_invariance, measure_stability, measure_long_run, measure_recovery)
}

if __name__ == "__main__":
    for name in sys.argv[1:] or PARTS:
        PARTS[name]()
        print()
