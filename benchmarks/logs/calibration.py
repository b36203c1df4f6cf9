"""The coverage and the false gains of `qforest.fit` on small one-step logs.

python -m benchmarks.logs.calibration DIRECTORY
"""

import argparse
import functools
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.caching import compute_cached
from benchmarks.logs.one_step_problems import CALIBRATION_BUILDERS
from benchmarks.logs.runs import run_one_step_fit

ROW_COUNT, MIN_DECISIVE_Z = 2_000, 3.5


def measure_log(name, seed):
    """Return the record of a fit. In a trial, the winning arm is `seed % 3`, and `z` is its least Welch statistic."""
    problem = CALIBRATION_BUILDERS[name](seed, ROW_COUNT)
    record = run_one_step_fit(problem) | {"z": 0.0}
    if name == "constant effect":
        arms = problem.log.groupby("action")["reward"].agg(["mean", "sem"])
        winner, others = arms.loc[seed % 3], arms.drop(index=seed % 3)
        record["z"] = ((winner["mean"] - others["mean"]) / np.hypot(winner["sem"], others["sem"])).min()
    return record | {"is_winner": record["mode"] == str(seed % 3) and record["mode_fraction"] >= 0.95}


def format_row(name, runs):
    """A gain is claimed if its lower bound is above 0. A withheld interval does not cover."""
    no_gain, decisive = runs[runs.gain <= 0], runs[runs.z >= MIN_DECISIVE_Z]
    cells = (
        name,
        len(runs),
        runs.gain.between(runs.low, runs.high).sum(),
        f"{(no_gain.low > 0).sum()} of {len(no_gain)}",
    )
    picked = f"{(decisive.is_winner & (decisive.low > 0)).sum()} of {len(decisive)}" if len(decisive) else ""
    return f"| {' | '.join(map(str, cells))} | {picked} |"


def main(options):
    print("| Logs | Count | Covered | False gains | Winning arm selected |\n" + "|---" * 5 + "|")
    tables = []
    for name in options.problems:
        paths = {seed: options.directory / "calibration" / f"{name}-{seed}.json" for seed in options.seeds}
        tables.append(
            pd.DataFrame(
                compute_cached(path, functools.partial(measure_log, name, seed)) for seed, path in paths.items()
            )
        )
        print(format_row(name, tables[-1]), flush=True)
    print(format_row("all", pd.concat(tables)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--problems", nargs="+", choices=CALIBRATION_BUILDERS, default=list(CALIBRATION_BUILDERS))
    parser.add_argument("--seeds", nargs="+", type=int, default=range(6000, 6030))
    main(parser.parse_args())
