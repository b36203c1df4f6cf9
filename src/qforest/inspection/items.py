"""Group the features of a per-item policy by attribute, and read the attributes in the user's units."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qforest._core.arrays import Floats, Records
from qforest.policy import Policy


class FeatureGroup(NamedTuple):
    """One feature, or one attribute in every row of a per-item policy's table."""

    name: str
    features: tuple[int, ...]  # for an attribute, the feature index of each item

    @property
    def is_attribute(self) -> bool:
        return len(self.features) > 1


def list_feature_groups(policy: Policy) -> list[FeatureGroup]:
    """Return groups that contain each feature once, in the order of their first features."""
    names, table = policy.observations.names, get_attribute_columns(policy)["feature"]
    attributes = sorted(set(map(tuple, table.tolist())))  # a category has a column for each level
    groups = [FeatureGroup(names[index], (index,)) for index in np.setdiff1d(range(len(names)), table).tolist()]
    patterns = [_find_name_pattern([names[index] for index in features]) for features in attributes]
    name_counts = Counter([*patterns, *(group.name for group in groups)])
    for pattern, features in zip(patterns, attributes, strict=True):
        is_usable = pattern.strip("*") and name_counts[pattern] == 1
        groups.append(
            FeatureGroup(pattern if is_usable else f"{names[features[0]]} to {names[features[-1]]}", features)
        )
    return sorted(groups, key=lambda group: group.features)


def get_attribute_columns(policy: Policy) -> Records:
    """Return the encoded columns of the table as [attribute, item], or none if the policy is not per-item."""
    layout = policy.item_layout
    return policy.columns[np.empty((0, 0), np.intp) if layout is None else layout.item_columns.T]


def _find_name_pattern(names: Sequence[str]) -> str:
    """Return `names` with * for each word or number that varies, such as "queue_*", or "backlog" for "backlog[*]"."""
    tokens = [re.findall(r"[^\W\d_]+|\d+|.", name, re.DOTALL) for name in names]
    if len(set(map(len, tokens))) > 1:
        return ""
    pattern = "".join(column[0] if len(set(column)) == 1 else "*" for column in zip(*tokens, strict=True))
    return pattern.removesuffix("[*]")


def read_item_values(columns: Records, rows: Floats) -> Floats:
    """Return as [row, item] one attribute's `columns`, unscaled. A level of a category is 0 or 1."""
    values = rows[:, columns["feature"]]
    return (values == columns["offset"]).astype(np.float64) if columns["is_level"].any() else values
