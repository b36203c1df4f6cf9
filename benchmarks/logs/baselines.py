"""`qforest.fit` against d3rlpy's discrete CQL and BCQ, and fitted Q iteration on extra trees.

    python -m benchmarks.logs.baselines DIRECTORY --d3rlpy-python OTHER_ENVIRONMENT/bin/python

d3rlpy pins an old Gymnasium, so it trains in an environment of its own, and returns a TorchScript policy.
"""

import argparse
import itertools
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor

from benchmarks.caching import compute_cached
from benchmarks.logs.problems import BEHAVIORS, PROBLEMS
from benchmarks.logs.runs import measure_behavior_score, run_fit, warm_up

GAMMA = 0.95  # the default of `qforest.fit` on these problems
FQI_HYPERPARAMETERS = {"n_estimators": 50, "min_samples_leaf": 5, "max_features": 1.0}
FQI_ITERATIONS = 30


def encode_states(problem, states):
    """Return `states` with each category one-hot encoded."""
    columns = zip(problem.feature_names, states.T, strict=True)
    blocks = [
        np.eye(len(problem.levels[name]))[cells.astype(int)] if name in problem.levels else cells
        for name, cells in columns
    ]
    return np.column_stack(blocks).astype(np.float32)


def read_transitions(problem, log):
    log = log.sort("unit", "period")
    cells = (
        log[name].replace_strict({level: code for code, level in enumerate(problem.levels[name])})
        if name in problem.levels
        else log[name]
        for name in problem.feature_names
    )
    actions = np.array(list(map(problem.actions.index, log["decision"])))
    is_last = np.append(np.diff(log["unit"]) != 0, True)
    return {
        "x": encode_states(problem, np.column_stack(list(cells))),
        "actions": actions,
        "rewards": -log["cost"].to_numpy(),
        "is_last": is_last,
    }


def run_fitted_q_iteration(problem, transitions, seed, options):
    """Return the CPU time and the policy of Ernst, Geurts and Wehenkel's (2005) method, with the action as an input."""
    start, rows, action_count = time.process_time(), np.flatnonzero(~transitions["is_last"]), len(problem.actions)

    def append_actions(x, actions):
        return np.column_stack([x, np.eye(action_count)[np.broadcast_to(actions, len(x))]])

    def predict_q_values(x):
        return np.array([model.predict(append_actions(x, action)) for action in range(action_count)])

    for iteration in range(options.iterations):
        next_values = predict_q_values(transitions["x"][rows + 1]).max(axis=0) if iteration else 0
        model = ExtraTreesRegressor(**FQI_HYPERPARAMETERS, random_state=seed)
        model.fit(
            append_actions(transitions["x"][rows], transitions["actions"][rows]),
            transitions["rewards"][rows] + GAMMA * next_values,
        )
    return time.process_time() - start, lambda x: predict_q_values(x).argmax(axis=0)


def make_d3rlpy_trainer(algorithm):
    def train_policy(problem, transitions, seed, options):
        import torch

        torch.set_num_threads(1)
        with tempfile.TemporaryDirectory() as directory:
            np.savez(Path(directory, "transitions.npz"), **transitions)
            script = Path(__file__).with_name("train_d3rlpy.py")
            arguments = map(str, (algorithm, len(problem.actions), options.updates, GAMMA, seed))
            subprocess.run(
                [options.d3rlpy_python.absolute(), script, *arguments],
                cwd=directory,
                check=True,
                stdout=subprocess.DEVNULL,
            )
            policy = torch.jit.load(Path(directory, "policy.pt"))
            seconds = float(Path(directory, "seconds").read_text())
        return seconds, lambda x: policy(torch.from_numpy(x)).numpy()

    return train_policy


BASELINES = {"CQL": make_d3rlpy_trainer("CQL"), "BCQ": make_d3rlpy_trainer("BCQ"), "FQI": run_fitted_q_iteration}


def run_baseline(options, baseline, name, behavior, seed):
    problem = PROBLEMS[name]

    def measure_baseline():
        transitions = read_transitions(problem, problem.make_log(behavior, options.rows, seed))
        seconds, predict_actions = BASELINES[baseline](problem, transitions, seed, options)
        score = problem.compute_score(lambda states: predict_actions(encode_states(problem, states)))
        return {"score": score, "seconds": seconds}

    budget = options.iterations if baseline == "FQI" else options.updates
    return compute_cached(
        options.directory / f"{baseline}-{budget}" / f"{name}-{behavior}-{options.rows}-{seed}.json", measure_baseline
    )


def main(options):
    warm_up()
    print(f"| Problem | Behavior policy | Its score | qforest | {' | '.join(options.baselines)} |")
    print("|---" * (4 + len(options.baselines)) + "|")
    seeds = range(1000, 1000 + options.logs)
    for name, behavior in itertools.product(options.problems, options.behaviors):
        cells = [f"{measure_behavior_score(options.directory, name, behavior):.2f}"]
        results = [[run_fit(options.directory, name, behavior, options.rows, seed) for seed in seeds]]
        results += [[run_baseline(options, key, name, behavior, seed) for seed in seeds] for key in options.baselines]
        for runs in results:
            score, seconds = (np.median([run[key] for run in runs]) for key in ("score", "seconds"))
            cells.append(f"{score:.3f} in {seconds:.1f} s")
        print(f"| {name} | {behavior} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--d3rlpy-python", type=Path)
    for option, choices in (
        ("baselines", list(BASELINES)),
        ("problems", ["maintenance", "inventory"]),
        ("behaviors", BEHAVIORS),
    ):
        parser.add_argument(f"--{option}", nargs="+", choices=choices, default=choices)
    for option, default in (("rows", 10_000), ("logs", 3), ("updates", 20_000), ("iterations", FQI_ITERATIONS)):
        parser.add_argument(f"--{option}", type=int, default=default)
    main(parser.parse_args())
