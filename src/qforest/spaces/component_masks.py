"""Parse the action mask of a factored space, which has a mask for each discrete component, in any of its forms."""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from qforest._core.arrays import Flags
from qforest._core.exceptions import QForestError, make_unknown_name_error
from qforest.spaces.actions import ActionComponent, ActionSpace, parse_binary_mask, parse_flags, split_mask
from qforest.tables.normalization import format_names

_PARSING_ERRORS = LookupError, TypeError, ValueError

type ActionStructure = int | dict[str, ActionStructure] | tuple[ActionStructure, ...]


class MaskLayout(NamedTuple):
    """The fields of a factored space that determine the forms of its mask."""

    structure: ActionStructure
    part_level_counts: list[list[int]]
    is_binary_part: list[bool]
    discrete_components: tuple[ActionComponent, ...]


def parse_component_mask(actions: ActionSpace, layout: MaskLayout, mask: Any, source: str) -> Flags:
    """Return the concatenated flags of the discrete components. `source` names `mask` in an error."""
    with contextlib.suppress(*_PARSING_ERRORS):
        return _parse_nested_mask(layout, mask, layout.structure)
    if isinstance(mask, Mapping):
        with contextlib.suppress(*_PARSING_ERRORS):
            return _parse_named_mask(layout, mask)
    if not (components := layout.discrete_components):
        raise QForestError(
            f"{source} is set, but a mask applies to discrete components, and there are none in {actions}."
        )
    if isinstance(mask, Mapping):
        _check_mask_keys(mask, layout.structure, [component.name for component in components], source)
    sizes = format_names([f"{component.size} for {component.name}" for component in components])
    raise QForestError(
        f"{source} must hold a 0 or 1 for each level of each discrete component ({sizes}): a tuple of masks, their "
        f"concatenation of length {len(actions.all_allowed)}, or a dict or tuple with the structure of the action. "
        f"A mask of joint actions is not supported in this space. Got {mask!r:.200}."
    )


def _check_mask_keys(mask: Mapping[Any, Any], structure: ActionStructure, names: list[str], source: str) -> None:
    """Raise for a key of `mask` that is neither a key of `structure` nor one of `names`, at any depth."""
    children = structure if isinstance(structure, dict) else {}
    for key, child_mask in mask.items():
        if key not in children and key not in names:
            error = make_unknown_name_error("action component", str(key), dict.fromkeys([*names, *children]))
            raise QForestError(f"{source} has an unknown key. {error}")
        if isinstance(child_mask, Mapping) and key in children:
            _check_mask_keys(child_mask, children[key], [], f"{source}[{key!r}]")


def _parse_nested_mask(layout: MaskLayout, mask: Any, structure: ActionStructure) -> Flags:
    """Return the concatenated flags of the parts in `structure`. None, or a missing key, forbids nothing."""
    sizes = _get_level_counts(layout, structure)
    if mask is None:
        return np.ones(sum(sizes), np.bool_)
    if isinstance(mask, Mapping):
        if not isinstance(structure, dict) or not mask.keys() <= structure.keys():
            raise ValueError
        return np.concat([_parse_nested_mask(layout, mask.get(key), child) for key, child in structure.items()])
    with contextlib.suppress(*_PARSING_ERRORS):
        return _concatenate_masks(mask, sizes)
    if isinstance(structure, tuple):
        return np.concat([_parse_nested_mask(layout, *pair) for pair in zip(mask, structure, strict=True)])
    is_binary = isinstance(structure, int) and layout.is_binary_part[structure]
    if is_binary and np.size(mask) == len(sizes) and np.asarray(mask).dtype != np.bool_:
        return parse_binary_mask(mask)
    raise ValueError


def _parse_named_mask(layout: MaskLayout, mask: Mapping[str, Any]) -> Flags:
    """Return the concatenated flags for a mask by component name. A missing name forbids nothing."""
    if not mask.keys() <= {component.name for component in layout.discrete_components}:
        raise ValueError
    rows = [mask.get(component.name, [1] * component.size) for component in layout.discrete_components]
    return _concatenate_masks(rows, _get_level_counts(layout, layout.structure))


def _get_level_counts(layout: MaskLayout, structure: ActionStructure) -> list[int]:
    """Return the size of each discrete component of the parts in `structure`."""
    if isinstance(structure, int):
        return layout.part_level_counts[structure]
    children = structure.values() if isinstance(structure, dict) else structure
    return [size for child in children for size in _get_level_counts(layout, child)]


def _concatenate_masks(mask: Any, sizes: list[int]) -> Flags:
    """Return the concatenated flags for a mask of each of `sizes`, nested to any depth or already concatenated."""
    rows = split_mask(mask) if len(mask) else [np.empty(0)]
    if list(map(len, rows)) not in (sizes, [sum(sizes)]):
        raise ValueError
    return parse_flags(np.concat(rows))
