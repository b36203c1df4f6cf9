"""Smooth a curve, and save a figure."""

import numpy as np
from matplotlib.figure import Figure

from qforest._core.arrays import Floats
from qforest._core.files import PathLike, write_atomically

DOTS_PER_INCH = 130


def compute_moving_average(values: Floats, window: int) -> Floats:
    """Return the trailing mean of `window` values at each index. The first indices use as many values as exist."""
    window_sums = np.cumsum(values)
    window_sums[window:] -= window_sums[:-window].copy()
    return window_sums / np.minimum(np.arange(len(values)) + 1, window)


def save_figure(figure: Figure, path: PathLike) -> None:
    """Write `figure` to `path` as a PNG file, atomically."""
    with write_atomically(path) as temporary:
        figure.savefig(temporary, format="png", dpi=DOTS_PER_INCH)
