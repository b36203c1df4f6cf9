"""The array store for decision trees, their traversal, and a cache of the leaves that rows reach.

Nodes are indexed [node, tree], and leaf data [slot, tree]. Every array is allocated as zeros at its full size, which
represents a forest of single leaves. A growing forest writes only to a prefix of each array, so the operating system
commits memory on demand and nothing is reallocated.
"""

from typing import NamedTuple

import numpy as np

from qforest._core.arrays import Floats, Ints, Record, Records
from qforest._core.exceptions import QForestError
from qforest._core.jit import inline
from qforest._core.simd import CACHE_LINE_BYTES, make_aligned_zeros, prefetch_line
from qforest._core.storage import check_stored, is_in_range

# A row goes to the right child if x[first] + mix * x[second] > threshold. The field names are those of docs/files.md.
NODE_DTYPE = np.dtype(
    [
        ("child", np.int32),  # internal node: its left child, which the right child follows. Leaf: its negated slot
        ("first", np.uint16),  # column index
        ("second", np.uint16),  # column index
        ("mix", np.float32),  # the coefficient of the second column, and 0 in an axis-aligned test
        ("threshold", np.float32),
    ],
    align=True,
)

NODE_INDEX_DTYPE = np.uint16
MAX_LEAVES = 2**15  # per growing tree, so that a node index fits in NODE_INDEX_DTYPE


class TreeStore(NamedTuple):
    nodes: Records  # [node, tree]
    sizes: Ints  # [tree]: the number of nodes in use


def make_trees(tree_count: int, leaf_count: int) -> TreeStore:
    """Return `tree_count` single-leaf trees, each with capacity for `leaf_count` leaves."""
    return TreeStore(make_aligned_zeros((2 * leaf_count - 1, tree_count), NODE_DTYPE), np.ones(tree_count, np.int32))


def compute_max_leaf_count(memory_mb: float, tree_count: int, leaf_bytes: int) -> int:
    """Return the number of leaves per tree that fit in `memory_mb`."""
    slot_mb = tree_count * (leaf_bytes + 2 * NODE_DTYPE.itemsize) / 2**20
    if memory_mb < 2 * slot_mb:
        raise QForestError(
            f"memory_mb must be at least {2 * slot_mb:,.2f} for {tree_count:,} trees to split once, got {memory_mb:g}. "
            "Raise memory_mb, or use fewer trees."
        )
    return min(int(memory_mb / slot_mb), MAX_LEAVES)


def count_used_slots(trees: TreeStore) -> int:
    """Return the leaf count of the largest tree."""
    return (int(trees.sizes.max()) + 1) // 2


def get_used_nodes(trees: TreeStore, slot_count: int) -> TreeStore:
    """Return a view of the nodes that trees of up to `slot_count` leaves occupy."""
    return TreeStore(trees.nodes[: 2 * slot_count - 1], trees.sizes)


def check_trees(trees: TreeStore, column_count: int) -> None:
    """Reject loaded trees in which a descent could loop or index out of bounds."""
    child, sizes = trees.nodes["child"].astype(np.int64), trees.sizes.astype(np.int64)
    check_stored(is_in_range(sizes, 1, len(child)) and (sizes % 2).all(), "a tree size is even or out of range")
    node = np.arange(len(child))[:, None]
    is_valid = np.where(child > 0, (node < child) & (child + 1 < sizes), -child <= sizes // 2)
    check_stored(is_valid.all(), "a child index points outside its tree")
    max_column = max(trees.nodes["first"].max(), trees.nodes["second"].max())
    check_stored(max_column < column_count, f"a split column must be below {column_count}, got {max_column}")


@inline
def compute_projection(test: Record, x: Floats) -> float:
    """Return the left side of a split test. The float64 product is exact, so a fused multiply-add cannot change it."""
    return np.float64(x[test.first]) + np.float64(test.mix) * np.float64(x[test.second])


@inline
def is_above_threshold(test: Record, x: Floats) -> bool:
    """Return whether `x` goes to the right child of `test`."""
    return compute_projection(test, x) > test.threshold


@inline
def descend_trees(trees: TreeStore, start: int, stop: int, x: Floats, leaves: Ints, pending: Ints) -> None:
    """Advance the node indices `leaves[start:stop]`, which are roots or former leaves, to the leaves that hold `x`."""
    count = 0
    for tree in range(np.uint64(start), np.uint64(stop)):
        pending[np.uint64(count)] = tree
        count += trees.nodes[leaves[tree], tree].child > 0
    descend_pending_trees(trees, count, x, leaves, pending, True)


@inline
def descend_pending_trees(trees: TreeStore, count: int, x: Floats, leaves: Ints, pending: Ints, oblique: bool) -> None:
    """Advance `leaves` in the trees `pending[:count]`, from internal nodes to the leaves that hold `x`.

    The traversal is branchless and level-synchronous. All nodes of a level are prefetched before any is read, so their
    cache misses overlap. If `oblique` is a constant False, the compiler removes the second column.
    """
    while count:
        active_count, count = np.uint64(count), 0
        for index in range(active_count):
            tree = pending[index]
            node = trees.nodes[leaves[tree], tree]
            leaves[tree] = node.child + (is_above_threshold(node, x) if oblique else x[node.first] > node.threshold)
            prefetch_line(trees.nodes, (leaves[tree], tree))
        for index in range(active_count):
            tree = pending[np.uint64(count)] = pending[index]
            count += trees.nodes[leaves[tree], tree].child > 0


@inline
def prefetch_nodes(trees: TreeStore, start: int, stop: int, leaves: Ints) -> None:
    """Prefetch the nodes `leaves[start:stop]`. A loop of prefetches overlaps more cache misses than a loop of loads."""
    for tree in range(np.uint64(start), np.uint64(stop)):
        prefetch_line(trees.nodes, (leaves[tree], tree))


@inline
def get_leaf_slot(trees: TreeStore, leaf: int, tree: int) -> int:
    """Return the index of a leaf's data. It is unsigned, so that indexing with it needs no sign check."""
    return np.uint32(-trees.nodes[leaf, tree].child)  # type: ignore[return-value]


@inline
def has_capacity(trees: TreeStore, tree: int) -> bool:
    return trees.sizes[tree] < len(trees.nodes)


@inline
def add_children(trees: TreeStore, leaf: int, tree: int) -> int:
    """Split a leaf whose test is set, and return the right child's slot. The left child takes the parent's."""
    left = trees.sizes[tree]
    right_slot = (left + 1) // 2
    trees.nodes[left, tree].child, trees.nodes[left + 1, tree].child = trees.nodes[leaf, tree].child, -right_slot
    trees.nodes[leaf, tree].child = left
    trees.sizes[tree] += 2
    return np.uint32(right_slot)  # type: ignore[return-value]  # the type of `get_leaf_slot`


@inline
def reset_tree(trees: TreeStore, tree: int) -> None:
    """Reduce a tree to a single leaf in slot 0."""
    for node in range(trees.sizes[tree]):
        trees.nodes[node, tree].child = trees.nodes[node, tree].first = 0
    trees.sizes[tree] = 1


class LeafIndexCache(NamedTuple):
    """A direct-mapped cache of the leaves that each row last reached. Trees only grow, so a descent resumes there."""

    leaves: Ints  # [entry, tree]
    row_ids: Ints  # [entry]: the cached row
    pending: Ints  # scratch for `descend_trees`


def make_leaf_cache(tree_count: int, row_count: int, memory_mb: float) -> LeafIndexCache:
    """Return a cache with an entry for each of `row_count` rows, or as many entries as fit in `memory_mb`."""
    entry_count = max(min(row_count, int(memory_mb * 2**20) // (tree_count * NODE_INDEX_DTYPE().itemsize)), 2)
    leaves = np.zeros((entry_count, tree_count), NODE_INDEX_DTYPE)
    return LeafIndexCache(leaves, np.zeros(entry_count, np.int64), np.zeros(tree_count, np.uint32))


@inline
def get_cache_entry(cache: LeafIndexCache, row_id: int) -> int:
    """Return the index of the entry for `row_id`. On a miss, it is reset to the roots. A negative ID always misses."""
    entry = np.uint64(row_id) % np.uint64(len(cache.row_ids))
    if cache.row_ids[entry] != row_id or row_id < 0:
        cache.row_ids[entry], cache.leaves[entry] = row_id, 0
    return entry  # type: ignore[return-value]


@inline
def prefetch_cache_entry(cache: LeafIndexCache, row_id: int, start: int, stop: int) -> None:
    """Prefetch the cached leaves of `row_id` in the trees from `start` to `stop`."""
    entry = np.uint64(row_id) % np.uint64(len(cache.row_ids))
    prefetch_line(cache.row_ids, (entry,))
    for tree in range(start, stop, CACHE_LINE_BYTES // cache.leaves.itemsize):
        prefetch_line(cache.leaves, (entry, tree))
    prefetch_line(cache.leaves, (entry, stop - 1))
