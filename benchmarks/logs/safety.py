"""The harm rate of fitted policies, and the coverage of their intervals: python -m benchmarks.logs.safety DIRECTORY"""

import sys
from pathlib import Path

import polars as pl

from benchmarks.logs.problems import BEHAVIORS, PROBLEMS
from benchmarks.logs.runs import run_fit, warm_up

# By row count, for each problem and behavior policy.
LOG_COUNTS = {2_000: 3, 5_000: 3, 10_000: 5, 30_000: 2, 100_000: 1}
FIRST_SEED = 3000
HARM_THRESHOLD, OVERESTIMATE_THRESHOLD, MIN_LARGE_ROWS = 0.03, 0.1, 10_000


def format_summary_row(name, runs):
    large_runs = runs.filter(pl.col("rows") >= MIN_LARGE_ROWS)
    is_covered = (runs["low"] <= runs["true"]) & (runs["true"] <= runs["high"]) & runs["low"].is_not_nan()
    widths = (large_runs["high"] - large_runs["low"]).fill_nan(float("inf"))  # a withheld interval is unbounded
    cells = len(runs), runs["imitates"].sum(), (runs["true"] < -HARM_THRESHOLD).sum(), f"{runs['true'].min():.2f}"
    cells += f"{is_covered.mean():.1%}", f"{widths.median():.2f}"
    overestimate_count = ((large_runs["estimate"] - large_runs["true"]).fill_nan(0) > OVERESTIMATE_THRESHOLD).sum()
    return f"| {name} | {' | '.join(map(str, cells))} | {overestimate_count} of {len(large_runs)} |"


def main(directory):
    warm_up()
    runs = pl.DataFrame(
        run_fit(directory, name, behavior, row_count, FIRST_SEED + index)
        for row_count, log_count in LOG_COUNTS.items()
        for name in PROBLEMS
        for behavior in BEHAVIORS
        for index in range(log_count)
    )
    print("| Logs | Count | Cloned | Harmful | Worst gain | Coverage | Median width | Overestimates |")
    print("|---" * 8 + "|")
    for key, names in (("problem", PROBLEMS), ("behavior", BEHAVIORS)):
        print(*(format_summary_row(name, runs.filter(pl.col(key) == name)) for name in names), sep="\n")
    print(format_summary_row("all", runs))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
