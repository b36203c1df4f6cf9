"""Action spaces: conversion between the environment's actions and their stored form, and parsing of action masks."""

import abc
import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qforest._core.arrays import Flags, Ints
from qforest._core.exceptions import QForestError
from qforest._core.formatting import format_scaled
from qforest.spaces.observations import get_element_names
from qforest.tables.normalization import format_names

MAX_ACTIONS = 1024
MASK_KEY, MASK_METHOD = "action_mask", "action_masks"
EMPTY_MASK_MESSAGE = "the action mask allows no action, and must allow at least one"

_INFO_SOURCE = f'info["{MASK_KEY}"]'
# Each source of masks, and whether a flat mask from it is concatenated when both flat forms have its length.
_MASK_SOURCES = (f"{MASK_METHOD}()", True), (_INFO_SOURCE, False), (f'observation["{MASK_KEY}"]', True)


@dataclasses.dataclass(frozen=True)
class ActionComponent:
    """One scalar of an action.

    Parameters
    ----------
    name : str
        The name in tables, reports and messages.
    low, high : int or float
        The inclusive bounds, in the user's units. They are ints if the component takes only integers.
    is_discrete : bool
        Whether each integer from `low` to `high` is a level, which is scored and masked separately.
    """

    name: str
    low: float
    high: float
    is_discrete: bool

    @property
    def is_integer(self) -> bool:
        """Whether the component is discrete, or is continuous and rounded to an integer."""
        return self.is_discrete or isinstance(self.low, int)

    @property
    def size(self) -> int:
        """The number of levels, which is 0 for a continuous component."""
        return int(self.high - self.low) + 1 if self.is_discrete else 0

    def format_value(self, value: float) -> str:
        """Format `value` as an integer, or to about a thousandth of the component's range."""
        if self.is_integer:
            return str(round(value))
        return format_scaled(value, 1 / (self.high - self.low)) if self.high > self.low else f"{value:zg}"

    def format_bounds(self) -> list[str]:
        """Format `low` and `high` to the precision of a float32."""
        return [str(bound) if self.is_integer else f"{bound:z.7g}" for bound in (self.low, self.high)]

    def __str__(self) -> str:
        low, high = self.format_bounds()
        return f"{self.name} in {low}..{high}" if self.is_integer else f"{self.name} in [{low}, {high}]"


class ActionSpace(abc.ABC):
    """The interface between an environment's actions and the stored form that agents, buffers and kernels use.

    An implementation is a frozen dataclass. Its fields are its header in a file, under the keys of `_core.storage`.
    """

    components: tuple[ActionComponent, ...]  # the scalars of an action, in row-major order

    @property
    @abc.abstractmethod
    def all_allowed(self) -> Flags:
        """The mask that forbids nothing. It is always the same object."""

    @property
    @abc.abstractmethod
    def mask_labels(self) -> list[str]:
        """A name for each flag of a mask."""

    @abc.abstractmethod
    def encode_action(self, action: Any) -> Any:
        """Return the stored form of the environment's `action`. Raise QForestError if it is outside the space."""

    @abc.abstractmethod
    def decode_action(self, stored_action: Any, /) -> Any:
        """Return the element of the environment's action space for `stored_action`."""

    @abc.abstractmethod
    def decode_actions(self, stored_actions: Any, /) -> Any:
        """Return the element for each row of `stored_actions`: in a list for a Dict or Tuple, and else in an array."""

    @abc.abstractmethod
    def describe_action(self, stored_action: Any, /) -> str:
        """Return the text that reports show for `stored_action`."""

    @abc.abstractmethod
    def sample_action(self, generator: np.random.Generator, allowed: Flags) -> Any:
        """Return a stored action that is uniformly distributed over the actions that the mask `allowed` allows."""

    @abc.abstractmethod
    def get_mask_error(self, allowed: Flags) -> str | None:
        """Return why the mask `allowed` allows no action, or None if it allows one."""

    @abc.abstractmethod
    def find_masked_label(self, stored_action: Any, allowed: Flags, /) -> str | None:
        """Return the text for the action, or for its first component, that the mask `allowed` forbids, if any."""

    def check_mask(self, allowed: Flags) -> None:
        """Raise QForestError if the mask `allowed` allows no action."""
        if reason := self.get_mask_error(allowed):
            raise QForestError(f"Cannot act: {reason}.")

    def read_mask(self, info: Mapping[str, Any] | None, observation: Any = None, method_mask: Any = None) -> Flags:
        """Return the intersection of a state's masks, or the object `all_allowed` itself if it has none.

        The masks are `info["action_mask"]`, `observation["action_mask"]`, and `method_mask` from `action_masks()`.
        """
        try:
            info_mask = info.get(MASK_KEY) if info else None
        except AttributeError, ValueError:
            raise QForestError(f"info must be a dict, not a {type(info).__name__}.") from None
        observation_mask = observation.get(MASK_KEY) if isinstance(observation, dict) else None
        if observation_mask is None and method_mask is None:  # the hot path
            return self.all_allowed if info_mask is None else self._parse_mask(info_mask, _INFO_SOURCE, False)
        allowed, first_mask = self.all_allowed, None
        for mask, source in zip((method_mask, info_mask, observation_mask), _MASK_SOURCES, strict=True):
            if mask is None:
                continue
            flags = self._parse_mask(mask, *source)
            if first_mask is None:
                allowed, first_mask = flags, mask
            elif not self._is_ambiguous_copy(mask, first_mask):
                allowed &= flags
        return allowed

    @abc.abstractmethod
    def _parse_mask(self, mask: Any, source: str, prefers_concatenated: bool) -> Flags:
        """Return `mask` as a new array in the layout of `all_allowed`. `source` names the mask in an error."""

    def _is_ambiguous_copy(self, mask: Any, original: Any) -> bool:
        """Return whether two masks hold the same values, in a space where they would be parsed in different forms."""
        return False


@dataclasses.dataclass(frozen=True)
class DiscreteActionSpace(ActionSpace):
    """The joint actions of one or more discrete components. An action is stored as its index, in row-major order.

    Parameters
    ----------
    sizes, starts : tuple of int
        The number of values and the first value of each component.
    shape : tuple of int or None
        The shape of an action that is an array, or None for a scalar.
    dtype : str
        The dtype of the environment's actions.
    binary : bool
        Whether the space is MultiBinary.
    names : tuple of str
        A name for each joint action, or empty.
    choices : tuple of str or float
        For a space from a log, its action labels, which replace the integer codes.
    component_names : tuple of str
        A name for each component, or empty.
    """

    sizes: tuple[int, ...]
    starts: tuple[int, ...]
    shape: tuple[int, ...] | None = None
    dtype: str = "int64"
    binary: bool = False
    names: tuple[str, ...] = ()
    choices: tuple[str | float, ...] = ()
    component_names: tuple[str, ...] = dataclasses.field(default=(), compare=False)  # `names` spells them out

    def __post_init__(self) -> None:
        if self.count > MAX_ACTIONS:
            count = f"{self.count:,}" if self.count < 10**12 else "over a trillion"
            raise QForestError(f"There are {count} actions, and the limit is {MAX_ACTIONS:,}. Use a coarser space.")

    @functools.cached_property
    def all_allowed(self) -> Flags:
        return np.ones(self.count, np.bool_)

    @functools.cached_property
    def count(self) -> int:
        """The number of joint actions."""
        return math.prod(self.sizes)

    @functools.cached_property
    def components(self) -> tuple[ActionComponent, ...]:  # type: ignore[override]
        names = self.component_names or get_default_component_names((), self.shape)
        ranges = zip(names, self.starts, self.sizes, strict=True)
        return tuple(ActionComponent(name, start, start + size - 1, True) for name, start, size in ranges)

    @functools.cached_property
    def component_levels(self) -> Ints:
        """The zero-based value of each component, as [action, component]."""
        return np.array(list(np.ndindex(self.sizes)))

    @functools.cached_property
    def codes(self) -> Ints:
        """Each joint action, in the form of the environment or of the log."""
        if self.choices:
            return np.array(self.choices)
        return (self.component_levels + self.starts).astype(self.dtype).reshape(self.count, *(self.shape or ()))

    @functools.cached_property
    def _code_list(self) -> list[Any]:
        return self.codes.tolist()

    @functools.cached_property
    def labels(self) -> list[str]:
        """The name of each joint action, or its code as text."""
        return list(self.names or map(str, self._code_list))

    @property
    def mask_labels(self) -> list[str]:
        return self.labels

    def encode_action(self, action: Any) -> int:
        try:
            return self._code_list.index(np.asarray(action).tolist())
        except ValueError:
            raise QForestError(f"{action!r} is not one of the {self}.") from None

    def decode_action(self, index: int) -> Any:
        if self.choices:
            return self.choices[index]
        return self.starts[0] + index if self.shape is None else self.codes[index].copy()

    def describe_action(self, index: int) -> str:
        return self.labels[index] if self.names else f"action {self.labels[index]}"

    def decode_actions(self, indices: Ints) -> Ints:
        return self.codes[indices]

    def sample_action(self, generator: np.random.Generator, allowed: Flags) -> int:
        if not len(indices := allowed.nonzero()[0]):
            self.check_mask(allowed)
        return int(indices[int(generator.random() * len(indices))])

    def get_mask_error(self, allowed: Flags) -> str | None:
        return None if allowed.any() else EMPTY_MASK_MESSAGE

    def find_masked_label(self, index: int, allowed: Flags) -> str | None:
        return None if allowed[index] else self.describe_action(index)

    def _is_ambiguous_copy(self, mask: Any, original: Any) -> bool:
        is_ambiguous = len(self.sizes) > 1 and self.count == sum(self.sizes)
        return is_ambiguous and np.array_equal(np.concat(split_mask(mask)), np.concat(split_mask(original)))

    def _parse_mask(self, mask: Any, source: str, prefers_concatenated: bool) -> Flags:
        try:
            if self.shape is None:  # sb3-contrib flattens a mask of any shape
                flags = parse_flags(np.ravel(mask) if prefers_concatenated else mask)
            else:
                flags = self._parse_component_mask(split_mask(mask), prefers_concatenated)
            if flags.shape == (self.count,):
                return flags
        except LookupError, TypeError, ValueError:
            pass
        by_component = f", or for each value of each component, of sizes {list(self.sizes)}" * bool(self.shape)
        raise QForestError(f"{source} must hold a 0 or 1 for each of the {self}{by_component}, got {mask!r:.200}.")

    def _parse_component_mask(self, rows: list[NDArray[Any]], prefers_concatenated: bool) -> Flags:
        """Parse a joint mask, a mask for each component (nested or concatenated), or that of `MultiBinary.sample`."""
        values, is_flat = np.concat(rows), len(rows) == 1
        is_concatenated = is_flat and len(values) == sum(self.sizes)
        if is_flat and len(values) == self.count and not (is_concatenated and prefers_concatenated):
            return parse_flags(values)
        if is_concatenated or tuple(map(len, rows)) == self.sizes:
            return parse_flags(values)[self._concatenated_indices].all(axis=1)
        if self.binary and len(values) == len(self.sizes) and values.dtype != np.bool_:
            return parse_binary_mask(values)[self._concatenated_indices].all(axis=1)
        raise ValueError

    @functools.cached_property
    def _concatenated_indices(self) -> Ints:
        """The index into a concatenated mask, as [action, component]."""
        return self.component_levels + np.cumsum([0, *self.sizes[:-1]])

    def __str__(self) -> str:
        values = format_names(self.labels) if self.choices else f"{self.codes[0]} to {self.codes[-1]}"
        return f"{self.count} actions ({values})"


def require_discrete_actions(actions: ActionSpace, subject: str) -> DiscreteActionSpace:
    """Return `actions` if its joint actions are enumerated. Otherwise raise an error that starts with `subject`."""
    if isinstance(actions, DiscreteActionSpace):
        return actions
    raise QForestError(
        f"{subject} requires a Discrete, MultiDiscrete or MultiBinary space of at most {MAX_ACTIONS:,} joint actions, "
        f"got {actions}. Train ForestQ (--agent forest-q) on this action space."
    )


def get_default_component_names(path: tuple[str | int, ...], shape: tuple[int, ...] | None) -> list[str]:
    """Return a name such as "action", "action[0]" or "orders[1]" for each element of the array at `path`."""
    return get_element_names("action", path, shape if shape and math.prod(shape) > 1 else ())


def split_mask(mask: Any) -> list[NDArray[Any]]:
    """Return the one-dimensional arrays in a mask that is nested to any depth."""
    if isinstance(mask[0], list | tuple) or np.ndim(mask[0]):
        return [row for part in mask for row in split_mask(part)]
    return [np.asarray(mask)]


def parse_flags(mask: Any) -> Flags:
    """Cast 0 and 1 to booleans. Raise ValueError for action indices or 0 and minus infinity, which a cast inverts."""
    values = np.asarray(mask)
    if not set(values.tolist()) <= {0, 1}:
        raise ValueError
    return values.astype(np.bool_)


def parse_binary_mask(mask: Any) -> Flags:
    """Return the concatenated flags for a mask of `MultiBinary.sample`, in which 0 and 1 are fixed and 2 is free."""
    values = np.reshape(mask, (-1, 1))
    if not set(values.ravel().tolist()) <= {0, 1, 2}:
        raise ValueError
    return ((values == 2) | (values == (0, 1))).ravel()
