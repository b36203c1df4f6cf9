"""Leaf statistics of an online random forest: running moments of the targets, overall and for each candidate test.

A leaf is a table. Its rows are THRESHOLD, COUNT, SQUARES (the sum of squares) and one sum per output, from SUMS on.
Its SIMD lanes are TOTAL (which includes inherited samples), LOCAL (samples since the leaf was created), and the tests
from FIRST_TEST on. A sample is added to the lanes whose threshold it exceeds, so a test's lane holds its right child,
and its left child is LOCAL minus that lane.

A sample adds to one output. Class labels are one-hot encoded, so the variance over the outputs is the Gini impurity.
"""

import math
from typing import NamedTuple

import numpy as np

from qforest._core import simd
from qforest._core.arrays import Floats, Ints
from qforest._core.jit import inline

LANE_COUNT = simd.CACHE_LINE_BYTES // 8
THRESHOLD, COUNT, SQUARES, SUMS = range(4)
TOTAL, LOCAL, FIRST_TEST = range(3)
# Every sample is added to TOTAL and LOCAL, so their threshold cells are free to hold other values.
DEPTH = THRESHOLD, TOTAL
GRACE_PERIOD = THRESHOLD, LOCAL  # the leaf may split once its LOCAL count exceeds this

_TIE_TOLERANCE = 1e-6  # between gains, relative to the root mean square of the targets


class SampleTarget(NamedTuple):
    value: float
    output: int
    output_count: int  # if the caller passes a constant, the compiler removes the loops over outputs


class LeafTables(NamedTuple):
    """The tables of all leaves. A leaf is identified by `leaf_offset`, the index of its first cell.

    A leaf's tests are on the `test_count` consecutive entries of `columns` from its `window_start`.
    """

    cells: Floats  # a flat view of [slot, tree, row, lane]
    columns: Ints
    sample: Floats  # the current sample's value in each of `columns`, after FIRST_TEST entries of padding
    lane_mask: Floats  # [lane]: 0 for a test, and infinity for any other lane
    impurities: Floats  # scratch, by lane
    test_count: int


def compute_lane_count(test_count: float) -> int:
    """Return the width of a table with `test_count` tests, rounded up to whole vectors."""
    return math.ceil((FIRST_TEST + test_count) / LANE_COUNT) * LANE_COUNT


def make_leaf_tables(moments: Floats, columns: Ints, test_count: int) -> LeafTables:
    """Return a flat view of `moments`, which is indexed [slot, tree, row, lane], with its scratch arrays."""
    lane_mask, impurities = simd.make_aligned_zeros((2, moments.shape[-1]), np.float64)
    lane_mask[:FIRST_TEST] = lane_mask[FIRST_TEST + test_count :] = np.inf
    sample = simd.make_aligned_zeros((len(columns) + len(lane_mask),), np.float64)
    return LeafTables(moments.ravel(), columns.astype(np.uint32), sample, lane_mask, impurities, test_count)


@inline
def get_cell_index(tables: LeafTables, leaf_offset: int, row: int, lane: int) -> int:
    return np.uint64(np.int64(leaf_offset) + row * len(tables.lane_mask) + lane)  # type: ignore[return-value]


@inline
def get_cell(tables: LeafTables, leaf_offset: int, row: int, lane: int) -> float:
    return tables.cells[get_cell_index(tables, leaf_offset, row, lane)]


@inline
def _load_cells(tables: LeafTables, leaf_offset: int, row: int, lane: int) -> simd.Vector:
    return simd.load_vector(tables.cells, (get_cell_index(tables, leaf_offset, row, lane),))


@inline
def prefetch_table(tables: LeafTables, leaf_offset: int, first_row: int, output_count: int) -> None:
    """Prefetch the first vector of each row, from `first_row` through the sums of `output_count` outputs."""
    for row in range(first_row, SUMS + output_count):
        simd.prefetch_line(tables.cells, (get_cell_index(tables, leaf_offset, row, TOTAL),))


@inline
def set_sample(tables: LeafTables, x: Floats) -> None:
    """Make `x` the current sample, which `add_sample` compares with the thresholds."""
    for index in range(len(tables.columns)):
        tables.sample[FIRST_TEST + index] = x[tables.columns[index]]


@inline
def add_sample(tables: LeafTables, leaf_offset: int, window_start: int, lane: int, target: SampleTarget) -> None:
    """In the vector that starts at `lane`, add `target` to each lane whose threshold the current sample exceeds."""
    sample = simd.load_vector(tables.sample, (window_start + lane,)) + simd.load_vector(tables.lane_mask, (lane,))
    thresholds = _load_cells(tables, leaf_offset, THRESHOLD, lane)
    for row, increment in ((COUNT, 1.0), (SQUARES, target.value**2), (SUMS + target.output, target.value)):
        sums = _load_cells(tables, leaf_offset, row, lane) + simd.select_where_greater(sample, thresholds, increment)
        simd.store_vector(tables.cells, (get_cell_index(tables, leaf_offset, row, lane),), sums)


@inline
def is_past_grace_period(tables: LeafTables, leaf_offset: int) -> bool:
    return get_cell(tables, leaf_offset, COUNT, LOCAL) > get_cell(tables, leaf_offset, *GRACE_PERIOD)


@inline
def extend_grace_period(tables: LeafTables, leaf_offset: int, sample_count: float) -> None:
    """Postpone the leaf's next split attempt by `sample_count` samples."""
    local_count = get_cell(tables, leaf_offset, COUNT, LOCAL)
    tables.cells[get_cell_index(tables, leaf_offset, *GRACE_PERIOD)] = local_count + sample_count


@inline
def _compute_squared_impurities(
    tables: LeafTables, leaf_offset: int, lane: int, output_count: int
) -> tuple[simd.Vector, simd.Vector]:
    """Return count² × variance of the left and of the right children, in the vector that starts at `lane`."""
    count, squares = _load_cells(tables, leaf_offset, COUNT, lane), _load_cells(tables, leaf_offset, SQUARES, lane)
    left_count, right = get_cell(tables, leaf_offset, COUNT, LOCAL) - count, count * squares
    left = left_count * (get_cell(tables, leaf_offset, SQUARES, LOCAL) - squares)
    for row in range(SUMS, SUMS + output_count):
        right_sum = _load_cells(tables, leaf_offset, row, lane)
        left_sum = get_cell(tables, leaf_offset, row, LOCAL) - right_sum
        left, right = left - left_sum * left_sum, right - right_sum * right_sum
    zero = simd.broadcast_scalar(0.0)  # rounding error can make a variance negative
    return simd.select_where_greater(left, zero, left), simd.select_where_greater(right, zero, right)


@inline
def has_sufficient_gain(tables: LeafTables, leaf_offset: int, min_gain: float, output_count: int) -> bool:
    """Return whether any test lowers the standard deviation by `min_gain`, with its children weighted by count."""
    left, right = _compute_squared_impurities(tables, leaf_offset, 0, output_count)
    local_count = get_cell(tables, leaf_offset, COUNT, LOCAL)
    local_fraction = local_count / get_cell(tables, leaf_offset, COUNT, TOTAL)
    max_impurity = math.sqrt(simd.get_first_lane(right)) * local_fraction - min_gain * local_count
    is_found = _has_impurity_at_most(tables, 0, left, right, max_impurity)
    for block in range(1, len(tables.lane_mask) // LANE_COUNT):
        left, right = _compute_squared_impurities(tables, leaf_offset, block * LANE_COUNT, output_count)
        is_found |= _has_impurity_at_most(tables, block * LANE_COUNT, left, right, max_impurity)
    return is_found


@inline
def _has_impurity_at_most(tables: LeafTables, lane: int, left: simd.Vector, right: simd.Vector, bound: float) -> bool:
    """Return whether √left + √right ≤ `bound` for any test in the vector that starts at `lane`.

    Vector square roots are slow, so the inequality is squared twice, by x·|x|, which preserves order.
    """
    margin = bound * abs(bound) - (left + right + simd.load_vector(tables.lane_mask, (lane,)))
    return simd.has_lane_at_least(margin * simd.compute_abs(margin), 4.0 * left * right)


@inline
def select_best_test(tables: LeafTables, leaf_offset: int, output_count: int, draw: float) -> int:
    """Return the index of the test with the largest gain. `draw`, in [0, 1), breaks ties within `_TIE_TOLERANCE`."""
    for lane in range(0, len(tables.lane_mask), LANE_COUNT):
        left, right = _compute_squared_impurities(tables, leaf_offset, lane, output_count)
        impurities = simd.compute_sqrt(left) + simd.compute_sqrt(right) + simd.load_vector(tables.lane_mask, (lane,))
        simd.store_vector(tables.impurities, (lane,), impurities)
    scale = math.sqrt(get_cell(tables, leaf_offset, SQUARES, LOCAL) * get_cell(tables, leaf_offset, COUNT, LOCAL))
    cutoff, tie_count = np.inf, 0
    for impurity in tables.impurities:
        cutoff = min(cutoff, impurity + _TIE_TOLERANCE * scale)
    for impurity in tables.impurities:
        tie_count += impurity <= cutoff
    skip_count = int(draw * tie_count)
    for lane in range(FIRST_TEST, len(tables.impurities)):
        skip_count -= tables.impurities[lane] <= cutoff
        if skip_count < 0:
            return lane - FIRST_TEST
    return 0


@inline
def split_leaf_statistics(parent: Floats, right: Floats, test: int) -> None:
    """Initialize two children's tables from their sides of `test`. The left child's overwrites `parent`."""
    for row in range(COUNT, len(parent)):
        right[row, TOTAL] = parent[row, FIRST_TEST + test]
        parent[row, TOTAL] = parent[row, LOCAL] - right[row, TOTAL]
    parent[DEPTH] = right[DEPTH] = parent[DEPTH] + 1
