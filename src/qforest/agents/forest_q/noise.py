"""The scale of ForestQ's TD errors, which is the unit of its softmax temperature and of a prior's weight."""

import numpy as np

from qforest._core.arrays import Record
from qforest._core.jit import inline

# A mean of absolute values is more robust to heavy tails than a variance.
NOISE_STATISTICS_DTYPE = np.dtype([("sample_count", np.int64), ("mean_absolute_error", float)])

_WINDOW_SAMPLES = 4_000


@inline
def update_noise_statistics(noise: Record, td_error: float) -> None:
    """Add the TD error of a transition that has not been fitted yet to the running mean."""
    noise.sample_count += 1
    noise.mean_absolute_error += (abs(td_error) - noise.mean_absolute_error) / min(noise.sample_count, _WINDOW_SAMPLES)
