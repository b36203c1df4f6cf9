"""Check that an environment's spaces have the meaning of those that a policy was trained on."""

import reprlib
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from qforest._core.exceptions import QForestError
from qforest.spaces.actions import ActionComponent, ActionSpace, DiscreteActionSpace
from qforest.spaces.factored import FactoredActionSpace
from qforest.spaces.introspection.observations import get_default_names
from qforest.spaces.observations import Feature, ObservationSpace
from qforest.tables.normalization import make_label_key, make_name_key

_format_list = reprlib.Repr(maxlist=12, maxstring=60).repr


def check_features(observations: ObservationSpace, env_observations: ObservationSpace) -> None:
    """Raise unless the spaces have the same parts, declared names and levels."""
    if set(env_observations.parts) != set(observations.parts):
        raise QForestError(f"The policy was trained on {observations}, but this environment has {env_observations}.")
    trained_by_key, env_by_key = map(_index_features, (observations, env_observations))
    env_features = [env_by_key[key] for key in trained_by_key]
    if _has_declared_names(trained_by_key) and _has_declared_names(env_by_key):
        _check_names("the features", observations.names, [feature.name for feature in env_features], make_name_key)
    for trained, actual in zip(observations.features, env_features, strict=True):
        _check_levels(trained, actual)


def check_actions(trained: ActionSpace, actual: ActionSpace) -> None:
    """Raise unless the spaces have the same actions and declared names."""
    if isinstance(trained, FactoredActionSpace) and isinstance(actual, FactoredActionSpace):
        _check_components(trained, actual)
        return
    if isinstance(trained, DiscreteActionSpace) and isinstance(actual, DiscreteActionSpace):
        if trained.names and actual.names:
            _check_names("the actions", trained.names, actual.names, make_label_key)
        if np.array_equal(actual.codes, trained.codes):
            return
    raise QForestError(f"The policy was trained on {trained}, but this environment has {actual}.")


def _check_components(trained: FactoredActionSpace, actual: FactoredActionSpace) -> None:
    """Raise unless the spaces have the same parts, bounds and declared names. A Dict's keys may have another order."""
    trained_by_key, actual_by_key = (
        dict(zip(space.default_names, space.components, strict=True)) for space in (trained, actual)
    )
    if set(trained_by_key) != set(actual_by_key):
        _check_names("the action components", list(trained_by_key), list(actual_by_key), str)
    actual_shapes = {part.path: part.shape for part in actual.parts}
    for part in trained.parts:
        if part.path not in actual_shapes or actual_shapes[part.path] != part.shape:
            raise QForestError(
                f"The policy was trained on {trained_by_key[part.default_names[0]].name} as {part}, but this "
                "environment's action space has another structure. Restore it, or train a new policy."
            )
    components = [actual_by_key[key] for key in trained_by_key]
    if trained.names != trained.default_names and actual.names != actual.default_names:
        _check_names(
            "the action components", trained.names, [component.name for component in components], make_name_key
        )
    for expected, component in zip(trained.components, components, strict=True):
        if not _has_same_domain(expected, component):
            raise QForestError(
                f"The policy was trained on {expected}, but this environment has {component}. "
                "Restore the bounds, or train a new policy."
            )


def _has_same_domain(first: ActionComponent, second: ActionComponent) -> bool:
    """Return whether two components take the same values, up to the rounding of their bounds to float32."""
    tolerance = 0 if first.is_integer else 2**-23
    has_same_kind = (first.is_discrete, first.is_integer) == (second.is_discrete, second.is_integer)
    return has_same_kind and np.allclose((first.low, first.high), (second.low, second.high), rtol=tolerance, atol=0)


def _index_features(observations: ObservationSpace) -> dict[str, Feature]:
    """Return the features by default name, which is their location in the observation."""
    keys = (name for part in observations.parts for name in get_default_names(part))
    return dict(zip(keys, observations.features, strict=True))


def _has_declared_names(features: Mapping[str, Feature]) -> bool:
    return any(feature.name not in (key, key.removesuffix("[0]")) for key, feature in features.items())


def _check_levels(trained: Feature, actual: Feature) -> None:
    """Raise if a level has another code than in training. Levels may be removed from either end of the range."""
    if not (trained.codes and actual.codes and (trained.levels or actual.levels)):
        return
    if trained.levels and actual.levels:
        expected = [str(trained.decode_value(float(code))) for code in range(actual.codes[0], actual.codes[1] + 1)]
        if not _is_same_sequence(expected, actual.levels, make_label_key):
            _check_names(f"the {trained.name} levels", trained.levels, actual.levels, make_label_key)
        elif trained.codes[0] <= actual.codes[0] and actual.codes[1] <= trained.codes[1]:
            return
    if trained.codes != actual.codes:
        raise QForestError(
            f"The policy was trained on {trained.name} with codes in {list(trained.codes)}, but this environment has "
            f"{list(actual.codes)}. Restore the training levels, or train a new policy."
        )


def _check_names(subject: str, trained: Sequence[str], actual: Sequence[str], make_key: Callable[[str], str]) -> None:
    """Raise an error that lists the removed and added names, or the new order, unless the sequences match."""
    if _is_same_sequence(trained, actual, make_key):
        return
    changes = {"lacks": [name for name in trained if name not in actual]}
    changes["adds"] = [name for name in actual if name not in trained]
    change = " and ".join(f"{verb} {_format_list(names)}" for verb, names in changes.items() if names)
    change = change or f"orders them as {_format_list(list(actual))}"
    raise QForestError(
        f"The policy was trained on {subject} {_format_list(list(trained))}, but this environment {change}. "
        "Restore the names and their order, or train a new policy."
    )


def _is_same_sequence(trained: Sequence[str], actual: Sequence[str], make_key: Callable[[str], str]) -> bool:
    """Return whether the names are equal, or have equal keys that are all distinct."""
    keys = list(map(make_key, trained))
    return list(trained) == list(actual) or (keys == list(map(make_key, actual)) and len(set(keys)) == len(keys))
