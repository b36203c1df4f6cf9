"""Traverse Gymnasium's spaces, and read the attributes with which an environment names their elements."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from qforest._core.exceptions import QForestError

DiscreteSpace = spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary


def find_attribute(env: Any, attribute: str, space_name: str, transforming_wrapper: type) -> Any:
    """Return an attribute of `env` or an inner environment, or None if a wrapper changes the space it describes."""
    while not hasattr(env, attribute):
        is_transparent = isinstance(env, gymnasium.Wrapper) and not isinstance(env, transforming_wrapper)
        if not is_transparent or getattr(env, space_name) is not getattr(env.env, space_name):
            return None
        env = env.env
    return getattr(env, attribute)


def iterate_leaf_spaces(space: Any, path: tuple[str | int, ...]) -> Iterator[tuple[tuple[str | int, ...], Any]]:
    """Yield the path of each space in `space` that has no subspaces, and that space, depth first."""
    if isinstance(space, spaces.Dict | spaces.Tuple) and len(space):
        for key, subspace in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from iterate_leaf_spaces(subspace, (*path, key))
    else:
        yield path, space


def get_code_ranges(space: Any) -> list[Any]:
    """Return the first and last code of each element of a discrete space, or None for each element of a Box."""
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return [None if isinstance(space, spaces.Box) else (0, 1)] * math.prod(space.shape)
    sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
    pairs = zip(np.ravel(space.start).tolist(), np.ravel(sizes).tolist(), strict=True)
    return [(start, start + size - 1) for start, size in pairs]


def validate_names(attribute: str, names: Sequence[str], count: int) -> tuple[str, ...]:
    """Return `names` as strings. Raise unless they are a sequence of `count` distinct names."""
    if isinstance(names, str) or not isinstance(names, Sequence | np.ndarray):
        raise QForestError(f"The environment's {attribute} must be a list or a tuple of names, got {names!r}.")
    strings = tuple(map(str, names))
    if not strings or not len(strings) == len(set(strings)) == count:
        raise QForestError(f"The environment's {attribute} must hold {count} distinct names, got {list(strings)}.")
    return strings


def align_names(attribute: str, keys: list[str], names: tuple[str, ...]) -> Sequence[str]:
    """Return the declared `names` in the order of `keys`, the default names. Raise if they appear to be permuted.

    Gymnasium may sort a Dict's keys, so names in the order of the source code would label the wrong features.
    """
    for candidate in (keys, [key.removesuffix("[0]") for key in keys]):
        if set(names) == set(candidate):
            return candidate
    stems = (key.partition("[")[0].rpartition(".")[2] for key in keys)
    pairs = zip(map(_split_words, stems), map(_split_words, names), strict=True)
    mismatches = [(key_words, name_words) for key_words, name_words in pairs if not key_words <= name_words]
    declared_words = [key_words for key_words, _ in mismatches if key_words not in ({"obs"}, {"action"})]
    if any(key_words <= name_words for key_words in declared_words for _, name_words in mismatches):
        raise QForestError(f"The environment's {attribute} must follow the order of its space, which is {keys}.")
    return names


def _split_words(name: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", name.casefold()))
