"""Benchmark ForestQ against tuned PPO and SAC on continuous actions, with runs cached in DIRECTORY."""

import argparse
import functools
from pathlib import Path

from benchmarks.peers.deep import run_baseline
from benchmarks.peers.report import format_continuous_table
from benchmarks.peers.runs import FOREST_Q, SEEDS, get_result
from benchmarks.problems import CONTINUOUS
from benchmarks.time_to_solve import run_forest_q

BASELINES = "SB3 PPO", "SB3 SAC"
BASELINE_SECONDS = 300


def collect_results(directory, task, baseline_seed_count):
    """Return each algorithm's results, running those that `directory` does not hold."""
    run = functools.partial(run_forest_q, task, budget=CONTINUOUS[task], use_full_budget=False)
    results = {FOREST_Q: [get_result(directory, FOREST_Q, task, seed, run, seed) for seed in SEEDS[:5]]}
    for name in BASELINES:
        run = functools.partial(run_baseline, name, task, seconds=BASELINE_SECONDS, use_full_budget=False)
        results[name] = [get_result(directory, name, task, seed, run, seed) for seed in SEEDS[:baseline_seed_count]]
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--baseline-seeds", type=int, default=3, help="each takes about an hour")
    arguments = parser.parse_args()
    results = {task: collect_results(arguments.directory, task, arguments.baseline_seeds) for task in CONTINUOUS}
    print(format_continuous_table(results))


if __name__ == "__main__":
    main()
