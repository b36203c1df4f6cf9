"""The data structures of an online random forest (Saffari et al., 2009), and its predictions.

One store holds several ensembles. An ensemble is the range of trees from `start` to `stop`.

A leaf's vote is its mean target or, with several outputs, its majority class. The vote is stored in the otherwise
unused `threshold` of the leaf's node, so one read gives a cached leaf's prediction or shows that it has split. The
start of the leaf's window of candidate columns is stored in the node's `first`.
"""

import dataclasses
from typing import Any, Literal, NamedTuple

import numpy as np

from qforest._core.arrays import Floats, Ints, Record, Records
from qforest._core.jit import inline, make_record, noinline
from qforest._core.rng import derive_seed_sequence, make_stream, make_streams
from qforest._core.settings import Settings, setting
from qforest._core.simd import broadcast_scalar, load_vector, make_aligned_zeros, store_vector, sum_lanes
from qforest._core.storage import MAX_STORED_COUNT, check_stored, is_in_range
from qforest.forest import trees
from qforest.forest.moments import COUNT, LANE_COUNT, SUMS, TOTAL, LeafTables, compute_lane_count, make_leaf_tables
from qforest.forest.trees import TreeStore, check_trees, descend_pending_trees, get_used_nodes

_PERMUTATION_COUNT = 4  # of the columns, concatenated. A leaf's candidate columns are a window of the result

# Options in which the supervised estimators differ from the paper. The paper's values are 0, but 1 for `gain_scale`.
OPTIONS_DTYPE = np.dtype(
    [
        ("max_interpolation", np.float64),  # if positive, selects `_sample_thresholds_near` and sets its range
        ("grace_period", np.float64),  # samples between a failed split attempt and the next attempt
        ("has_inherited_votes", np.int64),  # an empty leaf votes as its parent did, not for `initial_value`
        ("initial_value", np.float64),
        ("gain_scale", np.float64),  # the unit of `min_gain`
        ("error_tolerance", np.float64),  # the largest absolute error that Algorithm 5 does not count
    ]
)


@dataclasses.dataclass(frozen=True)
class OnlineForestSettings(Settings):
    eta: int = setting(256, "η: a leaf may split once it has more samples than this.", 0, 10**12)
    min_gain: float = setting(0.05, "The minimum decrease in standard deviation for a split.", 0)
    min_gain_decay: float = setting(0.999, "A tree's minimum gain is multiplied by this at each split.", 0, 1)
    max_depth: int = setting(40, "The maximum depth of a leaf.", 0, 10**6)
    phi: float = setting(0.001, "φ: a tree may be replaced once its age exceeds 1/φ. 0 disables replacement.", 0, 1)
    replacement_scale: float = setting(
        1000.0, "A tree is replaced if its out-of-bag error exceeds a draw from U(0, this). The paper prints 1.", 0
    )
    oob_error: Literal["relative", "mistakes"] = setting(
        "relative", "The latest out-of-bag sample's relative error, or Algorithm 5's error count divided by the age."
    )
    memory_mb: float = setting(256.0, "The forest stops growing at this size, in MB.", 0, 10**6)


class EnsembleMembers(NamedTuple):
    """Arrays indexed by tree."""

    ages: Ints  # the number of samples learned
    error_counts: Ints  # out of bag
    oob_errors: Floats
    min_gains: Floats
    bag_streams: Records  # random streams for the Poisson counts
    test_streams: Records  # random streams for thresholds and ties


class OnlineForestScratch(NamedTuple):
    """Working arrays for the current sample. The first three are indexed by tree, and the rest list trees."""

    leaf_offsets: Ints  # in `LeafTables.cells`
    window_starts: Ints
    poisson_counts: Ints
    bag: Ints  # trees that have updates left
    split_candidates: Ints
    stale: Ints  # trees whose cached leaf has split
    pending: Ints


class OnlineForest(NamedTuple):
    trees: TreeStore
    moments: Floats  # [slot, tree, row, lane]
    tables: LeafTables
    members: EnsembleMembers
    stream: Record
    ranges: Floats  # by column: its minimum and maximum or, if `max_interpolation` is set, its most recent values
    settings: Record
    options: Record
    scratch: OnlineForestScratch


def make_online_forest(
    settings: OnlineForestSettings, tree_count: int, column_count: int, test_count: int, output_count: int, seed: int
) -> OnlineForest:
    """Return a forest with up to `test_count` candidate tests per leaf. Each tree then needs `initialize_tree`."""
    rng, test_count = np.random.default_rng(derive_seed_sequence(seed, "columns")), min(test_count, column_count)
    permutations = [rng.permutation(column_count) for _ in range(_PERMUTATION_COUNT)]
    columns = np.concatenate(permutations) if test_count < column_count else np.arange(column_count)
    row_count, lane_count = SUMS + output_count, compute_lane_count(test_count)
    slot_count = trees.compute_max_leaf_count(settings.memory_mb, tree_count, 8 * row_count * lane_count)
    moments = make_aligned_zeros((slot_count, tree_count, row_count, lane_count), np.float64)
    streams = make_streams(seed, "bags", tree_count), make_streams(seed, "tests", tree_count)
    members = EnsembleMembers._make((*np.zeros((2, tree_count), np.int64), *np.zeros((2, tree_count)), *streams))
    scratch = OnlineForestScratch(np.zeros(tree_count, np.int64), *np.zeros((6, tree_count), np.uint32))
    store, tables = trees.make_trees(tree_count, slot_count), make_leaf_tables(moments, columns, test_count)
    stream, ranges, options = make_stream(seed, "forest"), np.zeros((column_count, 2)), make_record(OPTIONS_DTYPE)
    options["gain_scale"] = 1
    return OnlineForest(store, moments, tables, members, stream, ranges, settings.to_record(), options, scratch)


def make_vote_buffer(tree_count: int) -> Floats:
    """Return an array for the votes of one ensemble, padded for whole-vector access."""
    return make_aligned_zeros((tree_count + LANE_COUNT,), np.float64)


def get_online_forest_arrays(forest: OnlineForest, slot_count: int) -> dict[str, Any]:
    """Return views of the learned arrays for the first `slot_count` slots, by stored key."""
    arrays = {name: getattr(forest, name) for name in ("members", "stream", "ranges")} | {"style": forest.options}
    return arrays | {"trees": get_used_nodes(forest.trees, slot_count), "moments": forest.moments[:slot_count]}


def check_online_forest(forest: OnlineForest, slot_count: int) -> None:
    """Reject a loaded forest with an index or an age out of range. Its leaves must test every column."""
    store = get_used_nodes(forest.trees, slot_count)
    check_trees(store, len(forest.ranges))
    check_stored(not store.nodes["mix"].any(), "an online forest's splits must be axis-aligned")
    check_stored(not store.nodes["first"][store.nodes["child"] <= 0].any(), "a leaf's column window must start at 0")
    check_stored(is_in_range(forest.members.ages, 0, MAX_STORED_COUNT), "a tree's age is out of range")


def compute_impurity_decreases(forest: OnlineForest) -> Floats:
    """Return the sum of squares that the splits on each column explain, from the current moments of the leaves."""
    nodes, all_trees = forest.trees.nodes[: forest.trees.sizes.max()], np.arange(len(forest.trees.sizes))
    totals = forest.moments[..., TOTAL][np.maximum(-nodes["child"], 0), all_trees]
    decreases = np.zeros(len(forest.ranges))
    for node in reversed(range(len(nodes))):
        split_trees = all_trees[nodes["child"][node] > 0]
        left, right = (totals[nodes["child"][node, split_trees] + side, split_trees] for side in (0, 1))
        totals[node, split_trees] = left + right
        contrast = left[:, SUMS:] * right[:, [COUNT]] - right[:, SUMS:] * left[:, [COUNT]]
        weight = left[:, COUNT] * right[:, COUNT] * (left + right)[:, COUNT]
        np.add.at(decreases, nodes["first"][node, split_trees], (contrast**2).sum(axis=1) / np.maximum(weight, 1))
    return decreases


@inline
def extend_ranges(forest: OnlineForest, x: Floats) -> None:
    """Extend each column's threshold range to include `x`."""
    for column in range(len(forest.ranges)):
        forest.ranges[column, 0] = min(forest.ranges[column, 0], x[column])
        forest.ranges[column, 1] = max(forest.ranges[column, 1], x[column])


@noinline
def collect_votes(forest: OnlineForest, start: int, stop: int, x: Floats, leaves: Ints, votes: Floats) -> float:
    """Advance `leaves[start:stop]` to those that hold `x`, write their votes to `votes`, and return the mean vote."""
    nodes, scratch, first_tree, stale_count = forest.trees.nodes, forest.scratch, np.uint64(start), 0
    for member in range(np.uint64(stop - start)):
        tree = first_tree + member
        node = nodes[leaves[tree], tree]
        votes[member] = node.threshold
        if node.child > 0:
            scratch.stale[np.uint64(stale_count)] = scratch.pending[np.uint64(stale_count)] = tree
            stale_count += 1
    descend_pending_trees(forest.trees, stale_count, x, leaves, scratch.pending, False)
    for tree in scratch.stale[:stale_count]:
        votes[tree - first_tree] = nodes[leaves[tree], tree].threshold
    total = broadcast_scalar(0.0)
    store_vector(votes, (stop - start,), total)
    for member in range(0, stop - start, LANE_COUNT):
        total += load_vector(votes, (member,))
    return sum_lanes(total) / (stop - start)
