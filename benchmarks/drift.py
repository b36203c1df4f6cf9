"""Recovery from abrupt concept drift, by temporal knowledge weighting: python -m benchmarks.drift"""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import qforest
from qforest.reporting.curves import compute_moving_average, save_figure

N_ROWS, DRIFT_ROW, WINDOW = 20_000, 10_000, 250
SEEDS = range(1000, 1010)
PHI_BY_LABEL = {"with temporal knowledge weighting (phi = 0.001)": 0.001, "without (phi = 0)": 0.0}
PLOT_PATH = Path(__file__).parents[1] / "docs" / "images" / "drift.png"


def compute_errors(phi, seed):
    """Return whether each row is misclassified. Its class is the side of a hyperplane, resampled at `DRIFT_ROW`."""
    rng = np.random.default_rng(seed)
    X, planes = rng.uniform(-1, 1, (N_ROWS, 5)), rng.normal(size=(2, 5))
    y = (X * planes[(np.arange(N_ROWS) >= DRIFT_ROW).astype(int)]).sum(axis=1) > 0
    return qforest.OnlineForestClassifier(phi=phi, random_state=seed).test_then_train(X, y, [False, True]) != y


def main():
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for label, phi in PHI_BY_LABEL.items():
        errors = np.mean([compute_errors(phi, seed) for seed in SEEDS], axis=0)
        axes.plot(range(WINDOW, N_ROWS), 100 * compute_moving_average(errors, WINDOW)[WINDOW:], label=label)
        before, after = (errors[start : start + 1_000].mean() for start in (DRIFT_ROW - 1_000, DRIFT_ROW + 1_000))
        print(f"{label}: {before:.1%} error before the drift, {after:.1%} from 1,000 to 2,000 rows after it")
    axes.axvline(DRIFT_ROW, color="gray", linestyle=":", label="the concept changes")
    axes.set(xlabel="rows seen", ylabel=f"% wrong, over the last {WINDOW} rows", ylim=(0, None))
    axes.set_title(f"Test-then-train error, mean of {len(SEEDS)} streams")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper left", fontsize="small")
    save_figure(figure, PLOT_PATH)


if __name__ == "__main__":
    main()
