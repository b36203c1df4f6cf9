"""`qforest.fit` on one-step logs, against the best constant, per-action ridge and boosting, and `DRPolicyForest`.

    python -m benchmarks.logs.one_step DIRECTORY --econml-python OTHER_ENVIRONMENT/bin/python --hillstrom FILE

EconML pins an older scikit-learn, so it runs in an environment of its own.
"""

import argparse
import functools
import json
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import RidgeCV
from sklearn.preprocessing import StandardScaler

from benchmarks.caching import compute_cached
from benchmarks.logs.one_step_problems import CONTEXT_COLUMNS, HELD_OUT_BUILDERS, TUNING_BUILDERS, build_hillstrom
from benchmarks.logs.runs import run_one_step_fit, warm_up

MAX_DISCRETE_ACTIONS, BIN_COUNT = 30, 10
REGRESSORS = {
    "constant": DummyRegressor(),
    "ridge": RidgeCV(np.logspace(-1, 5, 13)),
    "boosting": HistGradientBoostingRegressor(max_iter=60, max_leaf_nodes=8, random_state=0),
}


def encode_problem(problem):
    """Return the action labels and the baselines' arrays. A continuous action is replaced by its bin's median."""
    actions, features = problem.log["action"], problem.held_out.columns.difference(CONTEXT_COLUMNS)
    if actions.nunique() > MAX_DISCRETE_ACTIONS:
        actions = actions.groupby(pd.qcut(actions, BIN_COUNT, labels=False)).transform("median")
    labels, indices = np.unique(actions.to_numpy(), return_inverse=True)
    encoded = pd.get_dummies(pd.concat([problem.log, problem.held_out])[features], dtype=float)
    train, test = np.split(StandardScaler().fit_transform(encoded), [len(indices)])
    return labels, {"train": train, "test": test, "actions": indices, "rewards": problem.log["reward"].to_numpy()}


def run_regressor(model, problem):
    labels, arrays = encode_problem(problem)
    masks = (arrays["actions"] == action for action in range(len(labels)))
    values = [model.fit(arrays["train"][mask], arrays["rewards"][mask]).predict(arrays["test"]) for mask in masks]
    return {"gain": problem.score_actions(labels[np.argmax(values, axis=0)]) - problem.behavior_value}


def run_econml(process, problem):
    """`process` runs `train_econml.py`."""
    labels, arrays = encode_problem(problem)
    print(json.dumps({name: array.tolist() for name, array in arrays.items()}), file=process.stdin, flush=True)
    result = json.loads(process.stdout.readline())
    gain = problem.score_actions(labels[result["chosen"]]) - problem.behavior_value
    return {"gain": gain, "seconds": result["seconds"]}


def format_row(name, results):
    """A regret is close if it is within a tenth of the best baseline's gain, or within its standard error."""
    gains = {method: np.array([run["gain"] for run in runs]) for method, runs in results.items()}
    best = max((values for method, values in gains.items() if method != "qforest"), key=np.mean)
    regrets = best - gains["qforest"]
    tolerance = max(best.mean() / 10, regrets.std(ddof=1) / np.sqrt(len(regrets)))
    verdict = "best" if regrets.mean() <= 1e-9 else "close" if regrets.mean() <= tolerance else "behind"
    seconds = [np.mean([run["seconds"] for run in runs]) for runs in results.values() if "seconds" in runs[0]]
    cells = name, *(f"{values.mean():z.3f}" for values in gains.values()), verdict
    return f"| {' | '.join(cells)} | {', '.join(f'{value:.1f}' for value in seconds)} |"


def main(options):
    warm_up()
    builders = TUNING_BUILDERS | HELD_OUT_BUILDERS
    for outcome in ("visit", "spend") if options.hillstrom else ():
        builders[f"Hillstrom, {outcome}"] = functools.partial(build_hillstrom, options.hillstrom, outcome)
    methods = {"qforest": run_one_step_fit} | {
        key: functools.partial(run_regressor, model) for key, model in REGRESSORS.items()
    }
    if options.econml_python:
        command = [options.econml_python, "-W", "ignore", Path(__file__).with_name("train_econml.py")]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        methods["EconML"] = functools.partial(run_econml, process)
    print(f"| Problem | {' | '.join(methods)} | qforest is | Seconds |\n" + "|---" * (len(methods) + 3) + "|")
    for name in options.problems or builders:
        results = {method: [] for method in methods}
        for seed in range(options.first_seed, options.first_seed + options.logs):
            for method, run_method in methods.items():
                measure = functools.partial(measure_method, run_method, builders[name], seed)
                results[method].append(compute_cached(options.directory / method / f"{name}-{seed}.json", measure))
        print(format_row(name, results), flush=True)


def measure_method(run_method, build_problem, seed):
    return run_method(build_problem(seed))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--econml-python", type=Path)
    parser.add_argument("--hillstrom", type=Path, help="the CSV file of the MineThatData e-mail challenge")
    parser.add_argument("--problems", nargs="+")
    parser.add_argument("--first-seed", type=int, default=2000)
    parser.add_argument("--logs", type=int, default=5)
    main(parser.parse_args())
