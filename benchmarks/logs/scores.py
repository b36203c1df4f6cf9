"""The true scores of fitted policies, over 10 logs each: python -m benchmarks.logs.scores DIRECTORY"""

import itertools
import sys
from pathlib import Path

import numpy as np

from benchmarks.logs.runs import measure_behavior_score, run_fit, warm_up

SEEDS = range(1000, 1010)
ROW_COUNTS = 10_000, 100_000


def main(directory):
    warm_up()
    print("| Problem | Behavior policy | Its score | Rows | Median | Range | Cloned | Seconds |\n" + "|---" * 8 + "|")
    for name, behavior, row_count in itertools.product(
        ("maintenance", "inventory"), ("habit", "operators"), ROW_COUNTS
    ):
        runs = [run_fit(directory, name, behavior, row_count, seed) for seed in SEEDS]
        worst, median, best = np.quantile([run["score"] for run in runs], [0, 0.5, 1])
        cells = name, behavior, f"{measure_behavior_score(directory, name, behavior):.2f}", f"{row_count:,}"
        cells += f"{median:.3f}", f"{worst:.2f} to {best:.2f}", str(sum(run["imitates"] for run in runs))
        print(f"| {' | '.join(cells)} | {np.median([run['seconds'] for run in runs]):.1f} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
