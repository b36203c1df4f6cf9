"""Hyperparameters. One frozen dataclass defines their validation, help text, stored form and record for kernels."""

import dataclasses
import math
import numbers
import typing
from collections.abc import Iterator, Mapping
from typing import Any, Literal, Self

import numpy as np

from qforest._core.arrays import Record
from qforest._core.exceptions import QForestError, make_unknown_name_error
from qforest._core.jit import make_record

# A lower and an upper bound for each feature.
Ranges = tuple[tuple[float, float], ...]

# Names for one hyperparameter, in qforest, Stable-Baselines3 and scikit-learn. A hint names the first that applies.
_SYNONYM_GROUPS = (
    "gamma discount discount_factor",
    "replay_capacity buffer_size",
    "step_size alpha learning_rate lr",
    "trees n_estimators",
    "max_leaves max_depth max_leaf_nodes",
    "epsilon exploration_final_eps",
    "epsilon_start exploration_initial_eps",
    "epsilon_steps epsilon_episodes epsilon_decay exploration_fraction",
    "warm_up learning_starts",
    "train_every train_freq",
    "replay_ratio gradient_steps",
    "trace_decay gae_lambda lambda lambda_",
)


def setting(default: Any, description: str, low: float = -math.inf, high: float = math.inf) -> Any:
    """Declare a field of a Settings class, like `dataclasses.field`. A number must be in [`low`, `high`]."""
    return dataclasses.field(default=default, metadata={"description": description, "low": low, "high": high})


@dataclasses.dataclass(frozen=True)
class Settings:
    """The base class of an agent's hyperparameters, which are validated on construction.

    A field is a bool, an int, a float, a Literal of strings, or Ranges. It is optional if its default is None.
    """

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is None and field.default is None:
                continue
            try:
                object.__setattr__(self, field.name, _convert_value(field, value))
            except TypeError, ValueError, OverflowError:
                domain = _describe_domain(field)
                raise QForestError(f"The setting {field.name} must be {domain}, got {value!r}.") from None

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        """Construct the settings. The error for an unknown name gives its equivalent, or else the closest matches."""
        descriptions = {field.name: field.metadata["description"] for field in dataclasses.fields(cls)}
        for name in values:
            if name not in descriptions:
                raise _make_unknown_setting_error(name, descriptions)
        return cls(**values)

    @classmethod
    def describe_fields(cls) -> Iterator[tuple[str, Any, str, str]]:
        """Yield the name, default, valid values and description of each setting."""
        for field in dataclasses.fields(cls):
            yield field.name, field.default, _describe_domain(field), field.metadata["description"]

    def to_record(self) -> Record:
        """Return a record for kernels. A Literal becomes the index of its choice, and None becomes NaN."""
        fields = [field for field in dataclasses.fields(self) if _get_type(field) != Ranges]
        dtypes = {field.name: float if _get_type(field) is float or field.default is None else int for field in fields}
        record = make_record(np.dtype(list(dtypes.items())))
        for field in fields:
            value, choices = getattr(self, field.name), _get_choices(field)
            record[field.name] = choices.index(value) if choices else value
        return record


def _make_unknown_setting_error(name: str, descriptions: Mapping[str, str]) -> QForestError:
    synonyms = next((group for group in map(str.split, _SYNONYM_GROUPS) if name in group), [])
    if match := next((synonym for synonym in synonyms if synonym in descriptions), None):
        return QForestError(f"There is no setting named {name!r}. Its counterpart is {match}: {descriptions[match]}")
    return make_unknown_name_error("setting", name, descriptions)


def _get_type(field: dataclasses.Field[Any]) -> Any:
    """Return the field's type, without `| None`."""
    return typing.get_args(field.type)[0] if field.default is None else field.type


def _get_choices(field: dataclasses.Field[Any]) -> tuple[str, ...]:
    return typing.get_args(field.type) if typing.get_origin(field.type) is Literal else ()


def _convert_value(field: dataclasses.Field[Any], value: Any) -> Any:
    """Return `value` converted to the field's type. Raise ValueError, TypeError or OverflowError if it is invalid."""
    value_type = _get_type(field)
    if value_type == Ranges:
        pairs = tuple((float(low), float(high)) for low, high in value)
        if all(-math.inf < low < high < math.inf for low, high in pairs):
            return pairs
    elif value_type is bool:
        if value in (True, False):
            return bool(value)
    elif value_type in (int, float):
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
        is_representable = is_number and (value_type is float or (value == int(value) and abs(value) < 2**63))
        if is_representable and field.metadata["low"] <= value <= field.metadata["high"]:
            return value_type(value)
    elif value in _get_choices(field):
        return value
    raise ValueError


def _describe_domain(field: dataclasses.Field[Any]) -> str:
    value_type, low, high = _get_type(field), field.metadata["low"], field.metadata["high"]
    if value_type == Ranges:
        return "a list of [low, high] pairs of finite numbers, with low < high"
    if value_type is bool:
        return "true or false"
    if choices := _get_choices(field):
        return " or ".join(choices)
    noun = "an integer" if value_type is int else "a number"
    if high < math.inf:
        return f"{noun} in [{low:,}, {high:,}]"
    return f"{noun} >= {low:,}" if low > -math.inf else noun
