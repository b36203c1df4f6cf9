"""Action masks in a table: a column of 0 and 1 for each flag, named `allowed_ACTION` or `allowed_COMPONENT_LEVEL`."""

import contextlib
import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from qforest._core.arrays import Flags
from qforest._core.exceptions import QForestError
from qforest.tables.normalization import BOOLEAN_VALUES, format_names, make_label_key, make_name_key

if TYPE_CHECKING:
    from qforest.tables.table import Table


def get_mask_column_names(mask_labels: Sequence[str], feature_names: Sequence[str] = ()) -> list[str]:
    """Return a column name for each of `ActionSpace.mask_labels`. One that a feature has gets the prefix `log_`."""
    feature_keys = set(map(make_name_key, feature_names))
    names = (f"allowed_{label}" for label in mask_labels)
    return ["log_" * (make_name_key(name) in feature_keys) + name for name in names]


def read_mask_columns(
    table: Table,
    names: Sequence[str],
    *,
    required: bool = False,
    all_allowed: bool = False,
    masked_actions: Sequence[int] | None = None,
) -> Flags | None:
    """Return the masks as [row, action], or None if `table` has none of the columns in `names`.

    A missing column is an error if the table has some of the others, or if they are `required`. With `all_allowed`,
    its action is allowed in every row instead. So is an action whose index `masked_actions` omits, unless that is None.
    """
    other_keys = set(map(make_name_key, set(table.names) - set(names)))
    is_present = np.array([name in table.names or make_name_key(name) in other_keys for name in names], np.bool_)
    is_needed = masked_actions is None or np.isin(range(len(names)), masked_actions)
    missing = list(itertools.compress(names, is_needed & ~is_present))
    if missing and (required or is_present.any()) and not all_allowed:
        cause = "The table has an incomplete action mask" if is_present.any() else "The policy was trained under masks"
        raise QForestError(
            f"{cause}, and these columns are missing: {format_names(missing)}. "
            "Add them, with 1 where the action is allowed and 0 elsewhere. To predict with those actions allowed in "
            "every row, pass --all-allowed (all_allowed=True)."
        )
    if not is_present.any():
        return None
    allowed = np.ones((len(table), len(names)), np.bool_)
    for index in np.flatnonzero(is_present).tolist():
        column = table[names[index]]
        values = column.to_numbers()
        column.reject_cells((values != 0) & (values != 1), "and must be 0 or 1")
        allowed[:, index] = values
    return allowed


class RowMaskReader:
    """Reads the mask in one row that is keyed by column name. An action with no key in `names` is allowed."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names, self._name_keys = list(names), list(map(make_name_key, names))
        self._match_keys = functools.lru_cache(self._find_matches)  # rows repeat their keys, and matching is slow

    def apply_mask(self, row: Any, allowed: Flags) -> Flags:
        """Return the flags that both `row` and `allowed` allow, or `allowed` itself if `row` has no mask keys."""
        if matches := self._match_keys(tuple(row.keys())):
            allowed = allowed.copy()
            for key, index in matches:
                allowed[index] &= _parse_flag(key, row[key])
        return allowed

    def _find_matches(self, keys: tuple[Any, ...]) -> list[tuple[Any, int]]:
        """Return each key that names a flag, with the flag's index. An exact name matches no other flag."""
        matches = []
        for key in keys:
            name, names = (key, self._names) if key in self._names else (make_name_key(key), self._name_keys)
            matches += [(key, index) for index, other in enumerate(names) if other == name]
        return matches


def _parse_flag(key: Any, value: Any) -> bool:
    with contextlib.suppress(TypeError, ValueError):
        number = float(BOOLEAN_VALUES.get(make_label_key(value), value) if isinstance(value, str) else value)
        if number in (0, 1):
            return bool(number)
    raise QForestError(f"{key} is {value!r:.60}, and must be 0 or 1.")
