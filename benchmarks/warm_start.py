"""The saved policy's score after a warm start from each built-in problem's reference rule, as the run is resumed."""

import argparse
import functools
from pathlib import Path

import qforest
from benchmarks.caching import compute_cached
from benchmarks.problems import BUILT_IN_OPERATIONS
from benchmarks.scoring import format_scores, score_policy

SEEDS = range(1000, 1005)
STEP_COUNTS = 20_000, 60_000, 200_000
SLOW_STEP_COUNTS = {"Staffing": (3_000, 6_000, 12_000)}


def measure_run(task, seed, step_counts):
    """Return the result of `score_policy` at each of `step_counts`."""
    agent, results = qforest.ForestQ(task.make_env(), seed=seed).warm_start(task.reference, steps=0), []
    for steps in step_counts:
        policy = agent.learn(steps - agent.steps, callback=qforest.EvaluationCallback(task.make_env)).policy()
        results.append(score_policy(task, policy))
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="caches each run, so that the benchmark can be resumed")
    directory = parser.parse_args().directory
    print("| Problem | Steps | Median | Range | Above the rule | Below it |\n|---|--:|--:|--:|--:|--:|")
    for task in BUILT_IN_OPERATIONS:
        step_counts = SLOW_STEP_COUNTS.get(task.name, STEP_COUNTS)
        runs = [
            compute_cached(
                directory / f"{task.name}-{seed}.json", functools.partial(measure_run, task, seed, step_counts)
            )
            for seed in SEEDS
        ]
        for steps, results in zip(step_counts, zip(*runs, strict=True), strict=True):
            print(f"| {task.name} | {steps // 1000}k | {format_scores(task, results)} |", flush=True)


if __name__ == "__main__":
    main()
