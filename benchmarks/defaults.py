"""The score of `train`'s default agent against a practitioner's rule on ten problems, and on public problems."""

import argparse
import functools
from pathlib import Path

from benchmarks.caching import compute_cached
from benchmarks.problems import BUILT_IN_OPERATIONS, HELD_OUT_OPERATIONS, PUBLIC, TUNING_OPERATIONS
from benchmarks.scoring import format_scores, score_policy
from qforest.agents.registry import get_agent_type, select_default_agent

FIRST_SEED = 1000
TASKS = BUILT_IN_OPERATIONS | TUNING_OPERATIONS | HELD_OUT_OPERATIONS | PUBLIC


def measure_score(task, seed):
    agent = get_agent_type(select_default_agent(env := task.make_env()))(env, seed=seed)
    return score_policy(task, agent.learn(TASKS[task]).policy())


def main():
    tasks = {task.name: task for task in TASKS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="caches each run, so that the benchmark can be resumed")
    parser.add_argument("names", nargs="*", choices=tasks, help="the problems. By default, all")
    parser.add_argument("--seeds", type=int, default=10, help="the number of runs on each problem")
    arguments = parser.parse_args()
    print("| Problem | Steps | Seeds | Median | Range | Above the rule | Below it |\n|---|" + "--:|" * 6)
    for name in arguments.names or tasks:
        task, seeds = tasks[name], range(FIRST_SEED, FIRST_SEED + arguments.seeds)
        results = [
            compute_cached(arguments.directory / f"{name}-{seed}.json", functools.partial(measure_score, task, seed))
            for seed in seeds
        ]
        print(f"| {name} | {TASKS[task] // 1000:,}k | {len(seeds)} | {format_scores(task, results)} |", flush=True)


if __name__ == "__main__":
    main()
