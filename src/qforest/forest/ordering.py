"""An online test of whether a linear forest's outputs are the levels of an ordered quantity, such as a price.

Each output has a running mean of its targets, relative to the mean output. If the order is arbitrary, the ranks of
those means are a random permutation. The rank von Neumann ratio (Bartels, 1982) detects that they are smooth instead.
Then neighboring outputs share their gradient steps, which speeds up the outputs that have few samples.
"""

import math
from typing import NamedTuple

import numpy as np

from qforest._core.arrays import Floats, Ints
from qforest._core.jit import inline, noinline
from qforest.forest.linear import LinearForest, predict_outputs, set_neighbor_sharing

_MIN_OUTPUT_COUNT = 10  # with fewer, the test has little power, and each output has enough samples of its own
_WINDOW_SAMPLES = 64  # per output
_MIN_Z_SCORE, _MAX_Z_SCORE = 1.5, 2.5  # the sharing rises from none to full between these


class OrderStatistics(NamedTuple):
    sample_counts: Ints  # [output]
    mean_targets: Floats  # [output]


class OutputOrder(NamedTuple):
    statistics: OrderStatistics
    scratch: Floats  # [output]


def make_output_order(output_count: int) -> OutputOrder:
    """Return zeroed statistics. With an `output_count` of 0, outputs never share."""
    statistics = OrderStatistics(np.zeros(output_count, np.int64), np.zeros(output_count))
    return OutputOrder(statistics, np.zeros(output_count, np.float32))


@inline
def update_order_statistics(
    order: OutputOrder, forest: LinearForest, x: Floats, leaf_offsets: Ints, output: int, error: float
) -> None:
    """Add an unfitted row's prediction `error`, unless `output` is the largest: a greedy choice is a biased sample."""
    outputs, sample_counts, mean_targets = order.scratch, order.statistics.sample_counts, order.statistics.mean_targets
    if len(outputs) < _MIN_OUTPUT_COUNT:
        return
    predict_outputs(forest, x, leaf_offsets, outputs)
    total, is_largest = 0.0, True
    for value in outputs:
        total, is_largest = total + value, is_largest and value <= outputs[output]
    if not is_largest:
        sample_counts[output] = min(max(sample_counts[output], 0), _WINDOW_SAMPLES - 1) + 1
        relative_target = outputs[output] + error - total / len(outputs)
        mean_targets[output] += (relative_target - mean_targets[output]) / sample_counts[output]


@inline
def update_neighbor_sharing(order: OutputOrder, forest: LinearForest) -> None:
    """Set how far the outputs of `forest` share their gradient steps, from the evidence that they are ordered."""
    if len(order.scratch) >= _MIN_OUTPUT_COUNT:
        fraction = (compute_order_z_score(order.statistics) - _MIN_Z_SCORE) / (_MAX_Z_SCORE - _MIN_Z_SCORE)
        set_neighbor_sharing(forest, min(max(fraction, 0.0), 1.0))


@noinline
def compute_order_z_score(statistics: OrderStatistics) -> float:
    """Return the standardized rank von Neumann ratio of the sampled outputs. It is positive if they are smooth."""
    sample_counts, mean_targets = statistics.sample_counts, statistics.mean_targets
    count, previous_rank, square_sum, squared_difference_sum = 0, 0.0, 0.0, 0.0
    for output in range(len(mean_targets)):
        if sample_counts[output]:
            rank = 0.0  # centered, and doubled
            for other in range(len(mean_targets)):
                rank += (sample_counts[other] > 0) * np.sign(mean_targets[output] - mean_targets[other])
            squared_difference_sum += (count > 0) * (rank - previous_rank) ** 2
            count, previous_rank, square_sum = count + 1, rank, square_sum + rank**2
    return (1 - squared_difference_sum / (2 * square_sum)) * math.sqrt(count + 1.4) if square_sum else 0.0
