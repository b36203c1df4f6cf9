"""Convert rule trees to a Policy, which can be evaluated, saved and exported like any other."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from qforest._core.arrays import Floats, Records
from qforest._core.jit import kernel
from qforest.forest.frozen import FrozenForest, concatenate_forests, make_frozen_forest
from qforest.forest.trees import NODE_DTYPE
from qforest.inspection.rules.candidates import SplitTest, drop_missing
from qforest.inspection.rules.fitting import RuleBranch, RuleTree, count_rules
from qforest.inspection.rules.losses import ActionLeaf, RuleLeaf, ValueLeaf
from qforest.inspection.rules.scores import ScoreLeaf
from qforest.inspection.states import is_autoregressive, list_discrete_components
from qforest.policy import Policy
from qforest.policy.forms.autoregressive import decode_continuous_output, make_component_records
from qforest.spaces.columns import COLUMN_DTYPE, MAX_COLUMN_VALUE, make_columns
from qforest.spaces.factored import FactoredActionSpace
from qforest.spaces.items import ItemLayout

_MISSING_VALUE_WEIGHT = -1e30  # on the missing indicator, which puts a missing value below every threshold
_OUTPUT_STEP = 2.0**-53  # the spacing of float64 below 1


def freeze_rules(trees: Sequence[RuleTree], source_policy: Policy, rows: Floats) -> Policy:
    """Return a policy of the same form as `source_policy`, from a tree for each of its targets.

    The scores of discrete choices are the negated leaf costs, so that a mask selects the next best.
    """
    columns, layout, stage_starts = _fit_columns(source_policy, rows), source_policy.item_layout, None
    if layout is not None:
        _equalize_item_scaling(columns, layout)
        forest = _freeze_score_tree(trees[0], columns, layout)
    elif is_autoregressive(source_policy):
        forest = _freeze_stages(trees, source_policy, columns)
        stage_starts = np.array([*range(len(list_discrete_components(source_policy)) + 1), len(forest.inputs)])
    else:
        forest = _freeze_action_tree(trees[0], columns)
    observations, actions = source_policy.observations, source_policy.actions
    origin = dataclasses.replace(source_policy.origin, agent="rules")
    return Policy(observations, actions, columns, forest, origin, item_layout=layout, stage_starts=stage_starts)


def _fit_columns(source_policy: Policy, rows: Floats) -> Records:
    """Return columns whose scaling keeps the thresholds on `rows` exact."""
    columns = make_columns(source_policy.observations.features)
    is_numeric = ~columns["is_level"] & ~columns["is_missing_indicator"]
    numbers = rows[:, columns["feature"][is_numeric]]
    # A sentinel such as 9999999999 is one distinct value, however many rows hold it, so it cannot become the offset.
    quartiles = [
        np.quantile(np.unique(drop_missing(values)), [0.25, 0.5, 0.75], method="nearest") for values in numbers.T
    ]
    low, median, high = np.reshape(quartiles, (-1, 3)).T
    # The unit is large enough that no row, and so no threshold, lies where columns are clipped.
    spreads = np.maximum(high - low, np.abs(np.nan_to_num(numbers - median)).max(axis=0) * 16 / MAX_COLUMN_VALUE)
    _, exponents = np.frexp(spreads)
    unit = np.ldexp(1.0, exponents)  # a power of two shifts and scales integers without rounding
    columns["offset"][is_numeric], columns["scale"][is_numeric] = np.round(median / unit) * unit, 1 / unit
    return columns


def _equalize_item_scaling(columns: Records, layout: ItemLayout) -> None:
    """Give each numeric attribute the same offset and scale in all rows, so that the scores are comparable."""
    for indices in layout.item_columns.T:
        if not columns["is_level"][indices[0]]:
            widest = indices[columns["scale"][indices].argmin()]
            columns["offset"][indices], columns["scale"][indices] = columns["offset"][widest], columns["scale"][widest]


def _freeze_action_tree(tree: RuleTree, columns: Records) -> FrozenForest:
    nodes, leaves = _flatten_tree(tree, columns, ActionLeaf)
    return _make_forest(nodes, np.negative([leaf.costs for leaf in leaves]))


def _freeze_score_tree(tree: RuleTree, columns: Records, layout: ItemLayout) -> FrozenForest:
    """Return linear leaves over the centered attributes. The mean that centers them is equal for all items."""
    attributes = columns[layout.item_columns[0]]
    input_columns = np.concat([attributes, attributes, columns[layout.shared_columns]])
    nodes, leaves = _flatten_tree(tree, input_columns, ScoreLeaf)
    forest = _make_forest(nodes, np.zeros((len(leaves), 1)), len(attributes))
    units = 1 / np.where(attributes["is_level"], 1, attributes["scale"])
    for slot, leaf in enumerate(leaves):
        for attribute, weight in leaf.score:
            forest.slopes[slot, 0, 0, attribute] = weight * units[attribute]
    return forest


def _freeze_stages(trees: Sequence[RuleTree], policy: Policy, columns: Records) -> FrozenForest:
    """Return a tree for each discrete component, then one for each continuous one or for a state value of 0."""
    discrete_components, actions = list_discrete_components(policy), policy.actions
    level_columns = np.zeros(len(discrete_components), COLUMN_DTYPE)  # they reproduce `encode_level`
    for stage, component in enumerate(actions.components[index] for index in discrete_components):
        level_columns["feature"][stage] = len(policy.observations.features) + stage
        level_columns["offset"][stage] = (component.low + component.high) / 2
        level_columns["scale"][stage] = 2 / max(component.size - 1, 1)
    input_columns = np.concat([columns, level_columns], dtype=COLUMN_DTYPE)
    forests = [_freeze_action_tree(trees[index], input_columns) for index in discrete_components]
    if not isinstance(actions, FactoredActionSpace):
        return concatenate_forests([*forests, make_frozen_forest(1, 1, 1, 0)])
    components, continuous_indices = make_component_records(actions), np.flatnonzero(~actions.is_discrete).tolist()
    for output, index in enumerate(continuous_indices):
        nodes, leaves = _flatten_tree(trees[index], input_columns, ValueLeaf)
        intercepts = np.zeros((len(leaves), len(continuous_indices)))
        intercepts[:, output] = [_encode_continuous_value(components, index, float(leaf.value)) for leaf in leaves]
        forests.append(_make_forest(nodes, intercepts))
    return concatenate_forests(forests)


@kernel
def _encode_continuous_value(components: Records, index: int, value: float) -> float:
    """Return the output that decodes nearest to `value`. The inverse map alone can miss it by a rounding error."""
    component = components[index]
    if component.low == component.high:
        return 0.0
    estimate = 2 * (value - component.low) / (component.high - component.low) - 1
    outputs = estimate + _OUTPUT_STEP * np.arange(-8, 9)
    errors = np.array([abs(decode_continuous_output(component, output) - value) for output in outputs])
    return float(outputs[errors.argmin()]) if errors.min() < errors[8] else estimate


def _flatten_tree[Leaf: RuleLeaf](
    tree: RuleTree, columns: Records, leaf_type: type[Leaf]
) -> tuple[Records, list[Leaf]]:
    """Return the nodes in breadth-first order, and the leaves by slot. `columns` describes the forest's input."""
    nodes, queue, leaves = np.zeros(2 * count_rules(tree) - 1, NODE_DTYPE), [tree], list[Leaf]()
    for node, subtree in enumerate(queue):
        if isinstance(subtree, RuleBranch):
            nodes[node] = len(queue), *_convert_test_to_node(subtree.test, columns)
            queue += subtree.failed, subtree.passed
        else:
            assert isinstance(subtree, leaf_type)
            nodes["child"][node] = -len(leaves)
            leaves.append(subtree)
    return nodes, leaves


def _make_forest(nodes: Records, intercepts: Floats, input_count: int = 0) -> FrozenForest:
    """Return one tree with `intercepts[slot, output]`, and slopes of 0 on the first `input_count` inputs."""
    leaf_count, output_count = intercepts.shape
    forest = make_frozen_forest(1, leaf_count, output_count, input_count)
    forest.trees.nodes[:, 0], forest.trees.sizes[0] = nodes, len(nodes)
    forest.intercepts[:, 0], forest.inputs[0] = intercepts, np.arange(input_count)
    return forest


def _convert_test_to_node(test: SplitTest, columns: Records) -> tuple[int, int, float, float]:
    """Return the `first`, `second`, `mix` and `threshold` of a node that applies `test` to scaled columns."""
    projection, offset, scale = test.projection, columns["offset"], columns["scale"]
    is_tested_kind = (
        ~columns["is_level"] if projection.level is None else columns["is_level"] & (offset == projection.level)
    )
    first = int((is_tested_kind & (columns["feature"] == projection.feature)).argmax())
    if projection.level is not None:
        return first, first, 0.0, 0.5
    missing_indicator = int((columns["is_missing_indicator"] & (columns["feature"] == projection.feature)).argmax())
    if projection.is_blank:
        return missing_indicator, missing_indicator, 0.0, 0.5
    if columns["may_be_blank"][first]:
        return first, missing_indicator, _MISSING_VALUE_WEIGHT, (test.threshold - offset[first]) * scale[first]
    if not projection.mix:
        return first, first, 0.0, (test.threshold - offset[first]) * scale[first]
    second = int((is_tested_kind & (columns["feature"] == projection.second)).argmax())
    threshold = (test.threshold - offset[first] - projection.mix * offset[second]) * scale[first]
    return first, second, projection.mix * scale[first] / scale[second], threshold
