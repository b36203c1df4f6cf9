"""Action spaces whose joint actions are not enumerated: an action is a vector of discrete and continuous components."""

import dataclasses
import functools
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from qforest._core.arrays import Flags, Floats, Ints
from qforest._core.exceptions import QForestError
from qforest.spaces.actions import (
    MAX_ACTIONS,
    ActionComponent,
    ActionSpace,
    get_default_component_names,
)
from qforest.spaces.component_masks import ActionStructure, MaskLayout, parse_component_mask
from qforest.tables.normalization import format_names

MAX_COMPONENTS = 256
MAX_BOX_LEVELS = 32  # an element of an integer Box with more values is continuous, and is rounded

_MAX_INTEGER_BOUND = 2**53  # a float64 holds every integer up to this
_MAX_FLOAT_BOUND = 1e38  # the largest float32, 3.4e38, is a common substitute for infinity

type _Path = tuple[str | int, ...]


@dataclasses.dataclass(frozen=True)
class ActionPart:
    """One array or scalar in an action, which may be a nested Dict or Tuple.

    Parameters
    ----------
    path : tuple of str or int
        The Dict keys and Tuple indices that lead to it.
    shape : tuple of int or None
        The shape of an array, or None for a scalar: that of a Discrete, or a log's continuous action.
    dtype : str
        The dtype of its space.
    binary : bool
        Whether its space is MultiBinary.
    """

    path: _Path
    shape: tuple[int, ...] | None
    dtype: str
    binary: bool = False

    @property
    def size(self) -> int:
        """The number of components."""
        return math.prod(self.shape or ())

    @property
    def is_integer(self) -> bool:
        return np.dtype(self.dtype).kind != "f"

    @property
    def default_names(self) -> list[str]:
        """The location of each component in the action."""
        return get_default_component_names(self.path, self.shape)

    def __str__(self) -> str:
        scalar = "an integer" if self.is_integer else "a number"
        return scalar if self.shape is None else f"an array of shape {self.shape}"


@dataclasses.dataclass(frozen=True)
class FactoredActionSpace(ActionSpace):
    """A Box, Dict or Tuple, or a MultiDiscrete or MultiBinary with too many joint actions to enumerate.

    An action is stored as a float64 vector, with each component in the user's units. A mask is the concatenation of
    the masks of the discrete components.

    Parameters
    ----------
    parts : tuple of ActionPart
        The arrays and scalars of an action, depth first.
    components : tuple of ActionComponent
        A component for each element of each part, in row-major order.
    """

    parts: tuple[ActionPart, ...]
    components: tuple[ActionComponent, ...]

    def __post_init__(self) -> None:
        check_component_count(len(self.components))
        for component in self.components:
            _check_domain(component)
        if duplicates := [name for name, count in Counter(self.names).items() if count > 1]:
            raise QForestError(f"Two action components are named {duplicates[0]!r}. Set distinct action_names.")

    @functools.cached_property
    def names(self) -> list[str]:
        """The name of each component."""
        return [component.name for component in self.components]

    @functools.cached_property
    def default_names(self) -> list[str]:
        """The location of each component in the action, which is its name unless `action_names` is declared."""
        return [name for part in self.parts for name in part.default_names]

    @property
    def codes(self) -> NoReturn:
        """Refused, because the joint actions are not enumerated."""
        raise QForestError(
            f"actions.codes lists joint actions, which are not enumerated for {self}. "
            "Use actions.components for the name and the bounds of each component."
        )

    @functools.cached_property
    def lows(self) -> Floats:
        """The lower bound of each component."""
        return np.array([component.low for component in self.components], np.float64)

    @functools.cached_property
    def highs(self) -> Floats:
        """The upper bound of each component."""
        return np.array([component.high for component in self.components], np.float64)

    @functools.cached_property
    def is_discrete(self) -> Flags:
        """Whether each component is discrete."""
        return np.array([component.is_discrete for component in self.components])

    @functools.cached_property
    def is_integer(self) -> Flags:
        """Whether each component takes only integers."""
        return np.array([component.is_integer for component in self.components])

    @functools.cached_property
    def discrete_components(self) -> tuple[ActionComponent, ...]:
        return tuple(component for component in self.components if component.is_discrete)

    @functools.cached_property
    def mask_starts(self) -> Ints:
        """Discrete component d has the flags `mask_starts[d]:mask_starts[d + 1]` of a mask."""
        return np.cumsum([0, *(component.size for component in self.discrete_components)])

    @functools.cached_property
    def all_allowed(self) -> Flags:
        return np.ones(self.mask_starts[-1], np.bool_)

    @functools.cached_property
    def mask_labels(self) -> list[str]:
        return [
            f"{component.name}_{int(component.low) + level}"
            for component in self.discrete_components
            for level in range(component.size)
        ]

    @functools.cached_property
    def structure(self) -> ActionStructure:
        """The nested dicts and tuples of an action, with the index into `parts` in place of each array or scalar."""
        return _build_structure([(part.path, index) for index, part in enumerate(self.parts)])

    @functools.cached_property
    def part_slices(self) -> list[slice]:
        """The components of each part."""
        boundaries = itertools.accumulate((part.size for part in self.parts), initial=0)
        return list(itertools.starmap(slice, itertools.pairwise(boundaries)))

    def encode_action(self, action: Any) -> Floats:
        stored_action = np.empty(len(self.components))
        for part, components in zip(self.parts, self.part_slices, strict=True):
            try:
                stored_action[components] = _read_part(action, part)
            except LookupError, TypeError, ValueError:
                location = "".join(f"[{key!r}]" for key in part.path)
                raise QForestError(f"action{location} must be {part}, got the action {action!r:.200}.") from None
        _check_extra_entries(action, self.structure)
        is_valid = (self.lows <= stored_action) & (stored_action <= self.highs)
        is_valid &= ~self.is_integer | (stored_action == np.rint(stored_action))
        if not is_valid.all():
            index = int(is_valid.argmin())
            raise QForestError(f"An action must have {self.components[index]}, got {stored_action[index]:.9g}.")
        return stored_action

    def decode_action(self, stored_action: Floats) -> Any:
        values = self._clip_actions(stored_action)
        return self._assemble_action(self.structure, values)

    def decode_actions(self, stored_actions: Floats) -> Any:
        values = self._clip_actions(stored_actions)
        if isinstance(self.structure, int):
            return values.astype(self.parts[0].dtype).reshape(len(values), *(self.parts[0].shape or ()))
        return [self._assemble_action(self.structure, row) for row in values]

    def round_actions(self, stored_actions: Floats) -> Floats:
        """Return the values that the environment receives for `stored_actions`, which is [..., component]."""
        values = self._clip_actions(stored_actions)
        for part, components in zip(self.parts, self.part_slices, strict=True):
            values[..., components] = values[..., components].astype(part.dtype)
        return values

    def split_components(self, stored_actions: Floats) -> list[NDArray[Any]]:
        """Return a table column for each component of `stored_actions`: int64, float32 or float64, as its part is."""
        dtypes = [np.int64 if part.is_integer else np.promote_types(part.dtype, np.float32) for part in self.parts]
        values = self.round_actions(stored_actions).T
        pairs = zip(dtypes, self.part_slices, strict=True)
        return [column.astype(dtype) for dtype, components in pairs for column in values[components]]

    def _clip_actions(self, stored_actions: Floats) -> Floats:
        """Clip to the bounds, and round the integers. A part's dtype holds its bounds, so a cast stays inside them."""
        values = np.minimum(np.maximum(stored_actions, self.lows), self.highs)
        return np.rint(values, out=values, where=self.is_integer)

    def _assemble_action(self, structure: ActionStructure, values: Floats) -> Any:
        if isinstance(structure, dict):
            return {key: self._assemble_action(child, values) for key, child in structure.items()}
        if isinstance(structure, tuple):
            return tuple(self._assemble_action(child, values) for child in structure)
        part, part_values = self.parts[structure], values[self.part_slices[structure]]
        part_values = part_values.astype(part.dtype)
        return part_values.item() if part.shape is None else part_values.reshape(part.shape)

    def describe_action(self, stored_action: Floats) -> str:
        pairs = zip(self.components, stored_action, strict=True)
        return ", ".join(f"{component.name}={component.format_value(value)}" for component, value in pairs)

    def sample_action(self, generator: np.random.Generator, allowed: Flags) -> Floats:
        self.check_mask(allowed)
        fractions = generator.random(len(self.components))
        values = self.lows + fractions * (self.highs - self.lows + self.is_integer)
        np.floor(values, out=values, where=self.is_integer)
        if not allowed.all():
            masks = np.split(allowed, self.mask_starts[1:-1])
            for index, mask in zip(np.flatnonzero(self.is_discrete), masks, strict=True):
                levels = np.flatnonzero(mask)
                values[index] = self.lows[index] + levels[int(fractions[index] * len(levels))]
        return self.round_actions(values)

    def has_allowed_levels(self, allowed: Flags) -> Flags:
        """Return as [..., discrete component] whether the masks `allowed`, as [..., flag], allow one of its levels."""
        return np.logical_or.reduceat(allowed, self.mask_starts[:-1], axis=-1)

    def get_mask_error(self, allowed: Flags) -> str | None:
        if (has_level := self.has_allowed_levels(allowed)).all():
            return None
        name = self.discrete_components[int(has_level.argmin())].name
        return f"the action mask allows no level of {name}, and must allow at least one"

    def find_masked_components(self, stored_action: Floats, allowed: Flags) -> Flags:
        """Return whether the mask `allowed` forbids the value of each component."""
        levels = (stored_action - self.lows)[self.is_discrete].astype(np.intp)
        is_masked = np.zeros(len(stored_action), np.bool_)
        is_masked[self.is_discrete] = ~allowed[self.mask_starts[:-1] + levels]
        return is_masked

    def find_masked_label(self, stored_action: Floats, allowed: Flags) -> str | None:
        indices = np.flatnonzero(self.find_masked_components(stored_action, allowed))
        return next((f"{self.names[index]}={stored_action[index]:.0f}" for index in indices), None)

    def _parse_mask(self, mask: Any, source: str, prefers_concatenated: bool) -> Flags:
        return parse_component_mask(self, self._mask_layout, mask, source)

    @functools.cached_property
    def _mask_layout(self) -> MaskLayout:
        is_binary_part = [part.binary for part in self.parts]
        return MaskLayout(self.structure, self.part_level_counts, is_binary_part, self.discrete_components)

    @functools.cached_property
    def part_level_counts(self) -> list[list[int]]:
        """The size of each discrete component of each part."""
        sizes = [component.size for component in self.components]
        return [list(filter(None, sizes[components])) for components in self.part_slices]

    def __str__(self) -> str:
        count = len(self.components)
        return f"{count} action component{'s' * (count > 1)} ({format_names(list(map(str, self.components)))})"


def check_component_count(component_count: int) -> None:
    if component_count > MAX_COMPONENTS:
        raise QForestError(
            f"An action has {component_count:,} components, and the limit is {MAX_COMPONENTS}. "
            "Group them, or set some by a rule, with gymnasium.wrappers.TransformAction."
        )


def _check_domain(component: ActionComponent) -> None:
    max_bound = _MAX_INTEGER_BOUND if component.is_integer else _MAX_FLOAT_BOUND
    if not -max_bound <= component.low <= component.high <= max_bound:
        raise QForestError(
            f"An action must have finite bounds, of magnitude at most {max_bound:.0e}, got {component}. Set the Box's "
            "low and high to the range that is worth exploring, as in gymnasium.spaces.Box(-10, 10, shape)."
        )
    if component.size > MAX_ACTIONS:
        raise QForestError(
            f"The action component {component.name} has {component.size:,} levels, and the limit is {MAX_ACTIONS:,}. "
            "If they are ordered, use a Box with an integer dtype."
        )


def _build_structure(leaves: Sequence[tuple[_Path, int]]) -> ActionStructure:
    """Return the nested dicts and tuples that hold each index of `leaves` at its path, given in depth-first order."""
    path, index = leaves[0]
    if not path:
        return index
    children = {
        key: _build_structure([(path[1:], index) for path, index in group])
        for key, group in itertools.groupby(leaves, lambda leaf: leaf[0][0])
    }
    return {str(key): child for key, child in children.items()} if isinstance(path[0], str) else (*children.values(),)


def _check_extra_entries(action: Any, structure: ActionStructure) -> None:
    """Raise if a dict or a tuple in `action`, which has every part of `structure`, has further entries."""
    if isinstance(structure, int):
        return
    children = structure if isinstance(structure, dict) else dict(enumerate(structure))
    if len(action) > len(children):
        raise QForestError(f"An action must have only the entries {list(children)}, got {action!r:.200}.")
    for key, child in children.items():
        _check_extra_entries(action[key], child)


def _read_part(action: Any, part: ActionPart) -> Floats:
    """Return the flat values of `part` in `action`. Floats are rounded to the part's dtype, as its bounds were."""
    for key in part.path:
        action = action[key]
    values = np.asarray(action)
    if values.dtype.kind not in "biuf" or values.size != part.size or (values.ndim > 1 and values.shape != part.shape):
        raise ValueError
    with np.errstate(over="ignore"):
        return values.astype(np.float64 if part.is_integer else part.dtype).ravel()
