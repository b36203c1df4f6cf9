"""Read the user's metrics, such as a fill rate, from the `info` of an episode's last step."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from qforest._core.exceptions import MetricError, QForestError
from qforest.tables.normalization import format_names

_MAX_LISTED_KEYS = 50


def validate_metric_keys(keys: object) -> tuple[str, ...]:
    """Return the distinct keys of the argument `metrics`, which is one string or several."""
    items: list[Any] = list(keys) if isinstance(keys, Iterable) and not isinstance(keys, str | Mapping) else [keys]
    if not all(isinstance(key, str) and key for key in items):
        raise QForestError(f'metrics must list keys of info, as in ["fill_rate"], got {keys!r}.')
    return tuple(dict.fromkeys(items))


def read_metrics(info: Mapping[str, Any] | None, keys: Sequence[str], is_final: bool = True) -> dict[str, float]:
    """Return the value of each of `keys`. NaN marks a missing one: None, or a number that is not finite.

    An absent key is an error if `is_final`. Otherwise a step limit stopped the episode, and the value is missing.
    """
    info = info or {}
    if is_final and (absent := [key for key in keys if key not in info]):
        listing = ", ".join(map(repr, list(info)[:_MAX_LISTED_KEYS]))
        contents = f"has the keys {listing}" if info else "is empty"
        message = f"The metric {format_names(absent)} is not in the info of an episode's last step, which {contents}."
        raise MetricError(message, absent)
    return {key: _convert_metric(key, info.get(key)) for key in keys}


def _convert_metric(key: str, value: Any) -> float:
    try:
        number = math.nan if value is None else np.asarray(value).astype(np.float64, casting="same_kind").item()
    except TypeError, ValueError:
        raise MetricError(f"The metric info[{key!r}] must be one number, got {value!r:.200}.", [key]) from None
    return number if math.isfinite(number) else math.nan
