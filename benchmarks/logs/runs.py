"""Run `qforest.fit` on a simulated log and score its policy in the simulator. Results are cached in files."""

import logging
import time

import numpy as np

import qforest
from benchmarks.caching import compute_cached
from benchmarks.logs.problems import BEHAVIORS, PROBLEMS

logging.getLogger("qforest").setLevel(logging.ERROR)  # hides the warning for each log that shows no gain


def measure_behavior_score(directory, name, behavior):
    """Return the normalized score of a behavior policy."""
    problem = PROBLEMS[name]

    def measure_returns():
        return {name: problem.compute_behavior_return(name) for name in ("random", *BEHAVIORS)}

    problem.return_cache |= compute_cached(directory / f"{name}.json", measure_returns)
    return problem.compute_behavior_score(behavior)


def run_fit(directory, name, behavior, row_count, seed):
    """Return the record of one fit. Gains are in normalized scores: 0 for random actions, 1 for the reference."""
    problem, behavior_score = PROBLEMS[name], measure_behavior_score(directory, name, behavior)

    def measure_fit():
        log = problem.make_log(behavior, row_count, seed)
        start = time.process_time()
        policy = qforest.fit(log, **problem.layout)
        seconds, score = time.process_time() - start, problem.compute_score(problem.adapt_policy(policy))
        estimate, low, high = (value / problem.return_range for value in policy.report.gain)
        gains = {"true": score - behavior_score, "estimate": estimate, "low": low, "high": high}
        return {
            "score": score,
            **gains,
            "imitates": policy.report.imitates,
            "selected": policy.report.selected,
            "seconds": seconds,
        }

    keys = {"problem": name, "behavior": behavior, "rows": row_count, "seed": seed}
    return keys | compute_cached(directory / "qforest" / f"{name}-{behavior}-{row_count}-{seed}.json", measure_fit)


def run_one_step_fit(problem):
    """Return the record of one fit to a problem of `one_step_problems`. `gain` is the true gain."""
    start = time.process_time()
    policy = qforest.fit(problem.log, action="action", reward="reward", independent=True)
    seconds, chosen = time.process_time() - start, policy.predict(problem.held_out)
    gain = round(float(problem.score_actions(chosen) - problem.behavior_value), 9)  # exactly 0 where nothing matters
    actions, counts = np.unique(chosen, return_counts=True)
    mode = {"mode": str(actions[counts.argmax()]), "mode_fraction": float(counts.max() / len(chosen))}
    return {
        "gain": gain,
        **policy.report.gain._asdict(),
        "selected": policy.report.selected,
        **mode,
        "seconds": seconds,
    }


def warm_up():
    """Fit once, so that no timing includes imports or the loading of kernels."""
    for problem in (PROBLEMS["offers"], PROBLEMS["debts"]):
        qforest.fit(problem.make_log("habit", 300, 0), **problem.layout)
