"""ForestQ's steps and time to solve the four control problems on 20 seeds, beside the fastest baseline."""

import argparse
import functools
import statistics
from pathlib import Path

from benchmarks.peers.deep import run_baseline
from benchmarks.peers.runs import BASELINE_SEEDS, CONTROL_STEPS, FOREST_Q, get_result, use_one_core
from benchmarks.problems import CONTROL
from benchmarks.time_to_solve import compute_median, run_forest_q

BASELINE = "SBX PPO"
SEEDS = range(1000, 1020)


def measure_task(directory, task):
    """Return ForestQ's geometric mean steps and median seconds, and then the baseline's."""
    run = functools.partial(run_forest_q, task, budget=CONTROL_STEPS, use_full_budget=False, should_score=False)
    forest_q_runs = [get_result(directory, FOREST_Q, task, seed, run, seed) for seed in SEEDS]
    run = functools.partial(run_baseline, BASELINE, task)
    baseline_runs = [get_result(directory, BASELINE, task, seed, run, seed) for seed in BASELINE_SEEDS]
    return [
        figure
        for runs in (forest_q_runs, baseline_runs)
        for figure in (statistics.geometric_mean(run.steps for run in runs), compute_median(runs, "seconds"))
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="caches each run, so that the benchmark can be resumed")
    directory = parser.parse_args().directory
    use_one_core()
    rows = {task.name: measure_task(directory, task) for task in CONTROL}
    rows["Geometric mean"] = list(map(statistics.geometric_mean, zip(*rows.values(), strict=True)))
    print(f"| Problem | {FOREST_Q}, steps | Seconds | {BASELINE}, steps | Seconds | Lead in time |\n|---|" + "--:|" * 5)
    for name, (steps, seconds, baseline_steps, baseline_seconds) in rows.items():
        cells = f"{steps:,.0f} | {seconds:.2g} | {baseline_steps:,.0f} | {baseline_seconds:.3g}"
        print(f"| {name} | {cells} | {baseline_seconds / seconds:.0f}× |")


if __name__ == "__main__":
    main()
