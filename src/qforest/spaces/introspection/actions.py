"""Describe an environment's action space."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import gymnasium
from gymnasium import spaces

from qforest._core.exceptions import QForestError
from qforest.spaces.actions import MAX_ACTIONS, ActionComponent, ActionSpace, DiscreteActionSpace
from qforest.spaces.factored import MAX_BOX_LEVELS, ActionPart, FactoredActionSpace, check_component_count
from qforest.spaces.introspection.common import (
    DiscreteSpace,
    align_names,
    find_attribute,
    get_code_ranges,
    iterate_leaf_spaces,
    validate_names,
)
from qforest.spaces.observations import get_element_names


def describe_actions(env: Any) -> ActionSpace:
    """Return the action space of `env`, with its `action_names`.

    It is a `DiscreteActionSpace` for a Discrete, and for a MultiDiscrete or MultiBinary of at most `MAX_ACTIONS` joint
    actions. Otherwise it is a `FactoredActionSpace`.
    """
    space, names = env.action_space, find_attribute(env, "action_names", "action_space", gymnasium.ActionWrapper)
    if isinstance(space, spaces.Discrete) or (isinstance(space, DiscreteSpace) and _is_enumerable(space)):
        return _describe_discrete_actions(space, names)
    return _describe_factored_actions(space, names)


def _is_enumerable(space: Any) -> bool:
    if math.prod(space.shape) > MAX_ACTIONS:
        return False
    return math.prod(last - first + 1 for first, last in get_code_ranges(space)) <= MAX_ACTIONS


def _describe_discrete_actions(space: Any, names: Any) -> DiscreteActionSpace:
    """Return the joint actions of `space`. `names` names either them or their components."""
    ranges = get_code_ranges(space)
    actions = DiscreteActionSpace(
        sizes=tuple(last - first + 1 for first, last in ranges),
        starts=tuple(first for first, _ in ranges),
        shape=None if isinstance(space, spaces.Discrete) else tuple(map(int, space.shape)),
        dtype=str(space.dtype),
        binary=isinstance(space, spaces.MultiBinary),
    )
    if names is None:
        return actions
    if actions.shape and isinstance(names, Sequence) and actions.count != len(names) == len(actions.sizes):
        components, codes = validate_names("action_names", names, len(names)), actions.codes.reshape(actions.count, -1)
        names = [", ".join(map("{}={}".format, components, code, strict=True)) for code in codes.tolist()]
        actions = dataclasses.replace(actions, component_names=components)
    return dataclasses.replace(actions, names=validate_names("action_names", names, actions.count))


def _describe_factored_actions(space: Any, names: Any) -> FactoredActionSpace:
    """Return the components of `space`, which `names` names."""
    _check_action_keys(space)
    leaves = {_describe_action_part(path, leaf): leaf for path, leaf in iterate_leaf_spaces(space, ())}
    check_component_count(sum(part.size for part in leaves))
    keys = [key for part in leaves for key in part.default_names]
    if names is not None:
        names = align_names("action_names", keys, validate_names("action_names", names, len(keys)))
    domains = (domain for part, leaf in leaves.items() for domain in _get_action_domains(part, leaf))
    components = (ActionComponent(name, *domain) for name, domain in zip(names or keys, domains, strict=True))
    return FactoredActionSpace(tuple(leaves), tuple(components))


def _check_action_keys(space: Any) -> None:
    """Raise if a Dict in `space` has a key that is not a string, which a path cannot tell from a Tuple's index."""
    if isinstance(space, spaces.Dict) and (keys := [key for key in space.spaces if not isinstance(key, str)]):
        raise QForestError(
            f"The keys of a Dict action space must be strings, got {keys[0]!r}. Rename it, or use Tuple."
        )
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for subspace in space.values() if isinstance(space, spaces.Dict) else space:
            _check_action_keys(subspace)


def _describe_action_part(path: tuple[str | int, ...], space: Any) -> ActionPart:
    location = f" at {get_element_names('action', path, ())[0]}" if path else ""
    if isinstance(space, spaces.Dict | spaces.Tuple) or 0 in (space.shape or ()):
        raise QForestError(f"The action space has an empty {type(space).__name__}{location}. Remove it.")
    if not isinstance(space, spaces.Box | DiscreteSpace):
        raise QForestError(
            f"The environment has a {type(space).__name__} action space{location}. Use Box, Discrete, MultiDiscrete or "
            "MultiBinary, alone or in a Tuple or Dict: gymnasium.wrappers.TransformAction can convert it."
        )
    shape = None if isinstance(space, spaces.Discrete) else tuple(map(int, space.shape))
    return ActionPart(path, shape, str(space.dtype), isinstance(space, spaces.MultiBinary))


def _get_action_domains(part: ActionPart, space: Any) -> list[tuple[float, float, bool]]:
    """Return `(low, high, is_discrete)` for each element of `space`. A missing bound is infinite."""
    if not isinstance(space, spaces.Box):
        return [(first, last, True) for first, last in get_code_ranges(space)]
    lows = _read_bounds(part, space.low, space.bounded_below, -math.inf)
    highs = _read_bounds(part, space.high, space.bounded_above, math.inf)
    return [(low, high, part.is_integer and high - low < MAX_BOX_LEVELS) for low, high in zip(lows, highs, strict=True)]


def _read_bounds(part: ActionPart, bounds: Any, is_bounded: Any, infinity: float) -> list[float]:
    """Return flat `bounds`, as ints for an integer Box, which stores the limit of its dtype in place of `infinity`."""
    convert = int if part.is_integer else float
    return [
        convert(bound) if is_finite else infinity for bound, is_finite in zip(bounds.flat, is_bounded.flat, strict=True)
    ]
