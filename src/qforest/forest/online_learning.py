"""Training of an online random forest: Algorithms 3 to 5 of Min and Elliott, and lines 7 to 23 of their Algorithm 1."""

import numpy as np

from qforest._core.arrays import Floats, Ints
from qforest._core.jit import inline, noinline
from qforest._core.rng import sample_integer, sample_poisson, sample_uniform
from qforest.forest import moments
from qforest.forest.moments import COUNT, DEPTH, FIRST_TEST, GRACE_PERIOD, LOCAL, SUMS, THRESHOLD, TOTAL, get_cell
from qforest.forest.online import OnlineForest
from qforest.forest.trees import add_children, get_leaf_slot, has_capacity, is_above_threshold, reset_tree

NO_TREE = -1

_RELATIVE_ERROR = 0  # the index of "relative" among the choices of the setting `oob_error`
_RELATIVE_ERROR_EPSILON = 1e-4
_UNREACHABLE_COUNT = 1e300


@inline
def draw_bag(forest: OnlineForest, start: int, stop: int) -> int:
    """Draw each tree's Poisson count (Algorithm 1, line 8), and return the number of trees whose count is positive.

    Those trees are listed in `scratch.bag`.
    """
    counts, bag, bag_size = forest.scratch.poisson_counts[start:stop], forest.scratch.bag, 0
    streams, ages = forest.members.bag_streams[start:stop], forest.members.ages[start:stop]
    for member in range(len(counts)):
        counts[member] = sample_poisson(streams[member])
        ages[member] += counts[member]
    for member in range(len(counts)):
        bag[np.uint64(bag_size)] = start + member
        bag_size += counts[member] > 0
    return bag_size


@inline
def select_leaf(forest: OnlineForest, tree: int, leaf: int) -> None:
    """Make `leaf` the current leaf of `tree`: store its table offset and window start in `forest.scratch`."""
    _, tree_count, row_count, lane_count = forest.moments.shape
    slot, window_start = get_leaf_slot(forest.trees, leaf, tree), forest.trees.nodes[leaf, tree].first
    forest.scratch.leaf_offsets[tree] = (slot * tree_count + tree) * (row_count * lane_count)
    forest.scratch.window_starts[tree] = window_start


@inline
def update_node(forest: OnlineForest, bag_size: int, x: Floats, leaves: Ints, target: moments.SampleTarget) -> None:
    """Run `updateNode` on each tree in the bag, as many times as its Poisson count (Algorithm 1, lines 10 to 14).

    Trees are independent, so they are updated in rounds, and each stage of a round runs over all of them in turn. A
    stage is a separate function, so that its array addresses stay in registers.
    """
    _prefetch_tables(forest, bag_size, leaves)
    moments.set_sample(forest.tables, x)
    round_count = 0
    while bag_size:
        round_count += 1
        _add_samples(forest, bag_size, x, target)
        bag_size, candidate_count = _finish_round(forest, bag_size, round_count, leaves, target)
        _attempt_splits(forest, candidate_count, x, leaves, target.output_count)


@noinline
def _prefetch_tables(forest: OnlineForest, bag_size: int, leaves: Ints) -> None:
    """Select the `leaves` of the trees in the bag, and prefetch their tables."""
    scratch = forest.scratch
    for index in range(np.uint64(bag_size)):
        select_leaf(forest, scratch.bag[index], leaves[scratch.bag[index]])
    for index in range(np.uint64(bag_size)):
        moments.prefetch_table(forest.tables, scratch.leaf_offsets[scratch.bag[index]], THRESHOLD, 1)


@noinline
def _add_samples(forest: OnlineForest, bag_size: int, x: Floats, target: moments.SampleTarget) -> None:
    """Add the sample to the current leaf of each tree in the bag."""
    scratch, tables = forest.scratch, forest.tables
    if forest.options.max_interpolation:
        for tree in scratch.bag[:bag_size]:
            if not get_cell(tables, scratch.leaf_offsets[tree], COUNT, LOCAL):
                _sample_thresholds_near(forest, tree, x)
    for lane in range(0, len(tables.lane_mask), moments.LANE_COUNT):
        for index in range(np.uint64(bag_size)):
            tree = scratch.bag[index]
            moments.add_sample(tables, scratch.leaf_offsets[tree], scratch.window_starts[tree], lane, target)


@noinline
def _finish_round(
    forest: OnlineForest, round_size: int, round_count: int, leaves: Ints, target: moments.SampleTarget
) -> tuple[int, int]:
    """Update the votes of the trees in the bag, and return `(bag_size, candidate_count)`.

    `scratch.bag` then lists the trees that have updates left, and `scratch.split_candidates` those that may split.
    """
    scratch, bag_size, candidate_count = forest.scratch, 0, 0
    for index in range(np.uint64(round_size)):
        tree = scratch.bag[index]
        is_candidate = moments.is_past_grace_period(forest.tables, scratch.leaf_offsets[tree])
        _update_vote(forest, leaves[tree], tree, target.output, target.output_count)
        scratch.bag[np.uint64(bag_size)] = scratch.split_candidates[np.uint64(candidate_count)] = tree
        bag_size += scratch.poisson_counts[tree] > round_count
        candidate_count += is_candidate
    return bag_size, candidate_count


@noinline
def _attempt_splits(forest: OnlineForest, candidate_count: int, x: Floats, leaves: Ints, output_count: int) -> None:
    """Split the current leaf of each tree in `scratch.split_candidates`, if a test has sufficient gain."""
    scratch, tables, options = forest.scratch, forest.tables, forest.options
    for index in range(np.uint64(candidate_count)):
        tree = scratch.split_candidates[index]
        min_gain = forest.members.min_gains[tree] * options.gain_scale
        if moments.has_sufficient_gain(tables, scratch.leaf_offsets[tree], min_gain, output_count):
            leaves[tree] = _split_leaf(forest, tree, leaves[tree], x)
            select_leaf(forest, tree, leaves[tree])
        elif options.grace_period:
            moments.extend_grace_period(tables, scratch.leaf_offsets[tree], options.grace_period)


@inline
def _update_vote(forest: OnlineForest, leaf: int, tree: int, output: int, output_count: int) -> None:
    """Recompute the current `leaf`'s vote, which is stored as its `threshold`, after the sum of `output` changed."""
    tables, leaf_offset = forest.tables, forest.scratch.leaf_offsets[tree]
    node, total = forest.trees.nodes[leaf, tree], get_cell(tables, leaf_offset, SUMS + output, TOTAL)
    if output_count == 1:
        node.threshold = total / get_cell(tables, leaf_offset, COUNT, TOTAL)
    else:
        is_majority = total > get_cell(tables, leaf_offset, SUMS + int(node.threshold), TOTAL)
        node.threshold = np.float32(output) if is_majority else node.threshold


@noinline
def _split_leaf(forest: OnlineForest, tree: int, leaf: int, x: Floats) -> int:
    """Split `leaf` on its best test, unless a depth or size limit forbids it. Return the leaf that then holds `x`."""
    node, parent = forest.trees.nodes[leaf, tree], forest.moments[get_leaf_slot(forest.trees, leaf, tree), tree]
    if parent[DEPTH] >= forest.settings.max_depth or not has_capacity(forest.trees, tree):
        parent[GRACE_PERIOD] = _UNREACHABLE_COUNT
        return leaf
    default_vote = node.threshold if forest.options.has_inherited_votes else forest.options.initial_value
    draw = sample_uniform(forest.members.test_streams[tree])
    test = moments.select_best_test(forest.tables, forest.scratch.leaf_offsets[tree], len(parent) - SUMS, draw)
    node.first, node.threshold = forest.tables.columns[node.first + test], parent[THRESHOLD, FIRST_TEST + test]
    forest.members.min_gains[tree] *= forest.settings.min_gain_decay
    moments.split_leaf_statistics(parent, forest.moments[add_children(forest.trees, leaf, tree), tree], test)
    for child in range(node.child, node.child + 2):
        create_child(forest, child, tree, default_vote)
    return node.child + is_above_threshold(node, x)


@inline
def create_child(forest: OnlineForest, child: int, tree: int, default_vote: float) -> None:
    """Initialize a leaf that holds its inherited sums, and draw a uniform threshold for each test (Algorithm 3)."""
    table, node = forest.moments[get_leaf_slot(forest.trees, child, tree), tree], forest.trees.nodes[child, tree]
    columns, test_count = forest.tables.columns, forest.tables.test_count
    stream, output_count = forest.members.test_streams[tree], len(table) - SUMS
    table[COUNT:, LOCAL:] = 0
    table[GRACE_PERIOD], node.threshold = forest.settings.eta, default_vote
    node.first = sample_integer(stream, len(columns) - test_count + 1) if len(columns) > test_count else 0
    select_leaf(forest, tree, child)
    for output in range(output_count if table[COUNT, TOTAL] else 0):
        _update_vote(forest, child, tree, output, output_count)
    for test in range(0 if forest.options.max_interpolation else test_count):
        column = columns[node.first + test]
        low, high = forest.ranges[column, 0], forest.ranges[column, 1]
        table[THRESHOLD, FIRST_TEST + test] = np.float32(low + sample_uniform(stream) * (high - low))


@inline
def _sample_thresholds_near(forest: OnlineForest, tree: int, x: Floats) -> None:
    """Draw the current leaf's thresholds up to `max_interpolation` of the way from its first sample to a recent one.

    Deep in a tree, most of a column's range lies outside the leaf, and one outlier would extend that range further.
    """
    scratch, tables, recent_values = forest.scratch, forest.tables, forest.ranges
    for test in range(tables.test_count):
        column = tables.columns[scratch.window_starts[tree] + test]
        draw = sample_uniform(forest.members.test_streams[tree]) * recent_values.shape[1]
        fraction = (draw - int(draw)) * forest.options.max_interpolation
        cell = moments.get_cell_index(tables, scratch.leaf_offsets[tree], THRESHOLD, FIRST_TEST + test)
        tables.cells[cell] = np.float32(x[column] + fraction * (recent_values[column, np.uint64(draw)] - x[column]))


@noinline
def initialize_tree(forest: OnlineForest, tree: int) -> None:
    """Replace `tree` with a single empty leaf of age 0 (Algorithm 1, line 22)."""
    members = forest.members
    reset_tree(forest.trees, tree)
    members.ages[tree] = members.error_counts[tree] = members.oob_errors[tree] = 0
    members.min_gains[tree] = forest.settings.min_gain
    forest.moments[0, tree, :, TOTAL] = 0
    create_child(forest, 0, tree, forest.options.initial_value)


@inline
def update_oobe(forest: OnlineForest, start: int, stop: int, votes: Floats, target: float) -> None:
    """Update the out-of-bag error of the trees outside the bag, by Algorithm 5 or by the authors' relative error."""
    members, counts = forest.members, forest.scratch.poisson_counts[start:stop]
    oob_errors, error_counts = members.oob_errors[start:stop], members.error_counts[start:stop]
    if forest.settings.oob_error == _RELATIVE_ERROR:
        magnitude = max(abs(target + _RELATIVE_ERROR_EPSILON), 1e-300)
        for member in range(len(counts)):
            error = min(abs(target - votes[member] + _RELATIVE_ERROR_EPSILON) / magnitude, 1.0)
            oob_errors[member] = oob_errors[member] if counts[member] else error
        return
    for member in range(len(counts)):
        if not counts[member] and abs(votes[member] - np.float32(target)) > forest.options.error_tolerance:
            error_counts[member] += 1
            oob_errors[member] = error_counts[member] / max(members.ages[start + member], 1)


@inline
def weigh_temporal_knowledge(forest: OnlineForest, start: int, stop: int) -> int:
    """Return the tree to replace, or NO_TREE, by temporal knowledge weighting (Algorithm 1, lines 20 and 21)."""
    settings = forest.settings
    max_error, draw = settings.replacement_scale * sample_uniform(forest.stream), sample_uniform(forest.stream)
    if not settings.phi or (max_error >= 1 and settings.oob_error == _RELATIVE_ERROR):  # a relative error is at most 1
        return NO_TREE
    candidates, count = forest.scratch.pending, 0
    for tree in range(start, stop):
        candidates[count] = tree
        count += forest.members.ages[tree] * settings.phi > 1
    selected_tree = candidates[int(draw * count)]
    return selected_tree if count and forest.members.oob_errors[selected_tree] > max_error else NO_TREE


def expand_trees(forest: OnlineForest, start: int, stop: int, new_stop: int) -> None:
    """Extend an ensemble to `new_stop` with copies of its tree that has the lowest out-of-bag error (Algorithm 4)."""
    best_tree = start + int(forest.members.oob_errors[start:stop].argmin())
    for destination in range(stop, new_stop):
        copy_tree(forest, best_tree, destination)


def copy_tree(forest: OnlineForest, source: int, destination: int) -> None:
    """Overwrite one tree with another. The copy keeps its own random streams, so the two diverge as they learn."""
    members, node_count = forest.members, forest.trees.sizes[source]
    for array in (forest.trees.nodes[:node_count], forest.moments[: (node_count + 1) // 2]):
        array[:, destination] = array[:, source]
    for array in (forest.trees.sizes, members.ages, members.error_counts, members.oob_errors, members.min_gains):
        array[destination] = array[source]
