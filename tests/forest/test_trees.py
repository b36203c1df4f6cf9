import numba
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from qforest.forest.trees import add_children, check_trees, descend_trees, get_leaf_slot, make_trees

TREE_COUNT, COLUMN_COUNT = 3, 4


@numba.njit
def split_leaf(trees, leaf, tree):
    add_children(trees, leaf, tree)


@numba.njit
def find_slots(trees, x, leaves):
    descend_trees(trees, 0, TREE_COUNT, x, leaves, np.zeros(TREE_COUNT, np.uint32))
    return [get_leaf_slot(trees, leaves[tree], tree) for tree in range(TREE_COUNT)]


def find_reference_slot(nodes, x):
    node = nodes[0]
    while node["child"] > 0:
        projection = float(x[node["first"]]) + float(node["mix"]) * float(x[node["second"]])
        node = nodes[node["child"] + (projection > float(node["threshold"]))]
    return -node["child"]


@given(st.integers(0, 2**32), st.integers(0, 30))
def test_descent_from_a_cached_node_matches_a_reference_descent_from_the_root(seed, split_count):
    rng, trees = np.random.default_rng(seed), make_trees(TREE_COUNT, 31)
    x, cached_leaves = rng.integers(-2, 3, COLUMN_COUNT).astype(np.float32), np.zeros(TREE_COUNT, np.uint16)
    for tree in rng.integers(TREE_COUNT, size=split_count):
        nodes = trees.nodes[: trees.sizes[tree], tree]
        leaf = rng.choice(np.flatnonzero(nodes["child"] <= 0))
        nodes[leaf] = nodes["child"][leaf], *rng.integers(COLUMN_COUNT, size=2), *rng.integers(-2, 3, 2)
        split_leaf(trees, leaf, tree)
        if rng.random() < 0.3:
            find_slots(trees, x, cached_leaves)
    expected = [find_reference_slot(trees.nodes[:, tree], x) for tree in range(TREE_COUNT)]
    assert find_slots(trees, x, cached_leaves) == expected
    check_trees(trees, COLUMN_COUNT)
    for tree, size in enumerate(trees.sizes):
        child = trees.nodes["child"][:size, tree]
        assert sorted(-child[child <= 0]) == list(range((size + 1) // 2))
