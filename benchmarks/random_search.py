"""Random search over ForestQ's settings and mechanisms, with a regression that estimates the effect of each change.

Every trial makes a few random changes to the defaults, and trains on one task with a seed of its own. All trials then
inform all effects, which takes far fewer runs than changing one setting at a time. Trials are cached in DIRECTORY, so
the search can be stopped and resumed, and several processes can search different groups. Use a new DIRECTORY after a
change to the learner.
"""

import argparse
import dataclasses
import functools
from pathlib import Path

import numpy as np
from scipy import stats

import qforest
from benchmarks.caching import compute_cached
from benchmarks.problems import BUILT_IN_OPERATIONS, CONTROL, PUBLIC, TASKS, TUNING, TUNING_OPERATIONS
from benchmarks.robustness import add_noise_features
from benchmarks.scoring import score_policy
from benchmarks.time_to_solve import run_forest_q

# The alternatives to each default. A value of 0 or False turns a mechanism off.
ALTERNATIVES = {
    "trees": (12, 48),
    "split_after": (40, 250),
    "split_spread": (1,),
    "oblique": (0,),
    "tests": (1, 24),
    "contrastive_tests": (False,),
    "screening": (False,),
    "regularization": (False,),
    "step_size": (0.01, 0.1),
    "shared_step_size": (0, 0.4),
    "gamma": (0.99,),
    "trace_decay": (0, 0.9),
    "gap_penalty": (0, 0.8),
    "replay_ratio": (8,),
    "replay_capacity": (10_000,),
    "recent": (0,),
    "epsilon": (0.01, 0.1),
    "persistence": (0,),
    "breaks_cycles": (False,),
    "caution": (0,),
    "averaging": (0, 0.25),
}
CHANGES = [(name, value) for name, values in ALTERNATIVES.items() for value in values]
CHANGE_PROBABILITY = 0.12  # of each alternative. A higher one has more power, and tests settings far from the defaults
SEED_COUNT = 1000  # the published results use the seeds from here on
MAX_SOLVE_STEPS, MAX_SCORE_STEPS = 80_000, 30_000

# The held-out problems must never be added.
SOLVE_GROUPS = {"control": [*CONTROL, add_noise_features(TASKS["CartPole"])]}
SCORE_GROUPS = {
    "suite": dict.fromkeys(TUNING, MAX_SCORE_STEPS),
    "operations": BUILT_IN_OPERATIONS | TUNING_OPERATIONS,
    "wide": {task: steps for task, steps in PUBLIC.items() if task.name in ("DoorKey", "Breakout")},
}
GROUPS = SOLVE_GROUPS | SCORE_GROUPS


def sample_settings(rng):
    """Return the settings that a trial changes."""
    indices = (int(rng.random() / CHANGE_PROBABILITY) for _ in ALTERNATIVES)
    pairs = zip(ALTERNATIVES.items(), indices, strict=True)
    return {name: values[index] for (name, values), index in pairs if index < len(values)}


def run_trial(group, task_index, trial_index):
    """Return a trial's settings and its outcome: minus the steps to solve, or else the score."""
    rng, task = np.random.default_rng([trial_index, task_index, *group.encode()]), list(GROUPS[group])[task_index]
    settings, seed = sample_settings(rng), int(rng.integers(SEED_COUNT))
    if group in SOLVE_GROUPS:
        result = run_forest_q(task, seed, MAX_SOLVE_STEPS, use_full_budget=False, should_score=False, **settings)
        outcome = -result.steps
    else:
        agent = qforest.ForestQ(task.make_env(), seed=seed, **settings).learn(min(GROUPS[group][task], MAX_SCORE_STEPS))
        outcome, _ = score_policy(dataclasses.replace(task, episodes=task.episodes // 3), agent.policy())
    return {"settings": settings, "outcome": outcome}


def collect_trials(directory, group, trial_count):
    """Return the trials of each task. They run in rounds over the tasks, so that a stopped search is balanced."""
    trials = [[] for _ in GROUPS[group]]
    for trial_index, task_index in np.ndindex(trial_count, len(trials)):
        path = directory / group / f"{task_index}-{trial_index}.json"
        trials[task_index].append(compute_cached(path, functools.partial(run_trial, group, task_index, trial_index)))
    return trials


def estimate_effects(trials_by_task):
    """Return each change's effect and standard error by least squares, in standard deviations of a task's outcomes.

    The outcomes of each task are replaced by normal scores, so that tasks share a scale and outliers matter little.
    """
    design, scores = [], []
    for trials in trials_by_task:
        changes = np.array([[trial["settings"].get(name) == value for name, value in CHANGES] for trial in trials])
        ranks = stats.rankdata([trial["outcome"] for trial in trials])
        design.extend(changes - changes.mean(axis=0))
        scores.extend(stats.norm.ppf((ranks - 0.5) / len(trials)))
    effects, residual_sums, rank, _ = np.linalg.lstsq(design := np.array(design), scores)
    degrees_of_freedom = len(scores) - len(CHANGES) - len(trials_by_task)
    if rank < len(CHANGES) or degrees_of_freedom < 1:
        raise SystemExit(f"{len(scores)} trials cannot estimate {len(CHANGES)} effects. Raise --trials.")
    return effects, np.sqrt(residual_sums[0] / degrees_of_freedom * np.diag(np.linalg.inv(design.T @ design)))


def format_effect(effect, standard_error):
    text = f"{effect:+.2f} ± {standard_error:.2f}".replace("-", "−")
    return f"**{text}**" if abs(effect) > 2 * standard_error else text


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("groups", nargs="*", choices=GROUPS, help="by default, all")
    parser.add_argument("--trials", type=int, default=100, help="for each task")
    arguments = parser.parse_args()
    groups = arguments.groups or list(GROUPS)
    estimates = [estimate_effects(collect_trials(arguments.directory, group, arguments.trials)) for group in groups]
    print(f"| Change | {' | '.join(groups)} |\n|---|" + "--:|" * len(groups))
    for index, (name, value) in enumerate(CHANGES):
        cells = (format_effect(effects[index], errors[index]) for effects, errors in estimates)
        print(f"| `{name}={value}` | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
