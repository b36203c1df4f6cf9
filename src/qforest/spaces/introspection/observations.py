"""Describe an environment's observation space."""

import math
from collections.abc import Mapping, Sized
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from qforest._core.exceptions import QForestError, make_unknown_name_error
from qforest.spaces.actions import MASK_KEY
from qforest.spaces.introspection.common import (
    DiscreteSpace,
    align_names,
    find_attribute,
    get_code_ranges,
    iterate_leaf_spaces,
    validate_names,
)
from qforest.spaces.items import has_row_per_action
from qforest.spaces.observations import (
    MAX_FEATURES,
    Feature,
    ObservationPart,
    ObservationSpace,
    check_column_count,
    get_element_names,
)


def describe_observations(env: Any, mask_as_features: bool) -> ObservationSpace:
    names = find_attribute(env, "feature_names", "observation_space", gymnasium.ObservationWrapper)
    levels = find_attribute(env, "category_levels", "observation_space", gymnasium.ObservationWrapper) or {}
    leaves = {
        _describe_observation_part(path, leaf, env.action_space): leaf
        for path, leaf in iterate_leaf_spaces(env.observation_space, ())
        if not isinstance(leaf, spaces.Dict | spaces.Tuple)
    }
    state_leaves = {part: leaf for part, leaf in leaves.items() if part.path[:1] != (MASK_KEY,)}
    width, state_width = (sum(math.prod(part.shape) for part in parts) for parts in (leaves, state_leaves))
    name_count = len(names) if isinstance(names, Sized) else None
    if state_width and name_count != width and not mask_as_features:
        leaves, width = state_leaves, state_width
    elif name_count == state_width != width:
        names = None  # they omit the mask's features
    check_column_count(width)
    if not width:
        raise QForestError("The observation space has no features.")
    keys = [key for part in leaves for key in get_default_names(part)]
    if names is not None:
        names = align_names("feature_names", keys, validate_names("feature_names", names, width))
    names = names or keys
    code_ranges = (codes for leaf in leaves.values() for codes in get_code_ranges(leaf))
    features = list(map(Feature, names, code_ranges, strict=True))
    if not isinstance(levels, Mapping):
        raise QForestError(f"The environment's category_levels must map features to their levels, got {levels!r}.")
    for name, level_names in levels.items():
        if name not in names:
            raise make_unknown_name_error("feature, for category_levels,", name, names)
        first, last = features[names.index(name)].codes or (0, len(level_names) - 1)
        valid_levels = validate_names(f"category_levels[{name!r}]", level_names, last - first + 1)
        features[names.index(name)] = Feature(name, (first, last), valid_levels)
    return ObservationSpace(tuple(part for part in leaves if math.prod(part.shape)), tuple(features))


def _describe_observation_part(path: tuple[str | int, ...], space: Any, action_space: Any) -> ObservationPart:
    if not isinstance(space, spaces.Box | DiscreteSpace):
        raise QForestError(
            f"A {type(space).__name__} observation is not supported. Use Box, Discrete, MultiDiscrete or MultiBinary, "
            "alone or in a Tuple or Dict: gymnasium.wrappers.TransformObservation can convert it."
        )
    part = ObservationPart(path, tuple(map(int, space.shape or ())))
    is_table = isinstance(action_space, spaces.Discrete) and has_row_per_action(part, int(action_space.n))
    if _is_image(space) and not is_table:
        raise QForestError(
            f"The observation is an image, of shape {space.shape}. A tree splits on one or two features at a time, "
            "and cannot learn from pixels. Extract tabular features, or use a convolutional network."
        )
    return part


def _is_image(space: Any) -> bool:
    if not isinstance(space, spaces.Box) or len(space.shape) < 2:
        return False
    return (space.dtype == np.uint8 and (space.high == 255).all()) or math.prod(space.shape) > MAX_FEATURES


def get_default_names(part: ObservationPart) -> list[str]:
    """Return a name such as "obs[0]" or "pipeline[1]" for each element of `part`."""
    return get_element_names("obs", part.path, part.shape)
