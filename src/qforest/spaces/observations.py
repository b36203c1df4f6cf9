"""The observation space: the features of an observation, and its conversion to a float64 feature vector."""

import contextlib
import dataclasses
import functools
import math
import os
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from qforest._core.arrays import Floats
from qforest._core.exceptions import QForestError
from qforest.tables import normalization
from qforest.tables.normalization import format_names, is_short_code, make_label_key, make_name_key, normalize_label

if TYPE_CHECKING:
    from qforest.tables.table import Column

MAX_FEATURES = 1024


@dataclasses.dataclass(frozen=True)
class Feature:
    """One scalar of an observation: a continuous number, an integer or a category.

    Parameters
    ----------
    name : str
        The name in tables, reports and messages.
    codes : tuple of int or None
        The first and last value of a discrete feature.
    levels : tuple of str
        For a categorical feature, a name for each code.
    may_be_blank : bool
        Whether the value may be missing, which is NaN in a feature vector.
    is_coded : bool
        Whether a level may also be given as its code. False for a log, whose codes are internal.
    """

    name: str
    codes: tuple[int, int] | None = None
    levels: tuple[str, ...] = ()
    may_be_blank: bool = False
    is_coded: bool = True

    def encode_value(self, value: Any) -> float:
        """Return the code of the level that `value` names, or else `value` as a number, or raise ValueError.

        If the level names are themselves numbers, a number is never interpreted as a code.
        """
        if not self.levels and type(value) is float:
            return value
        if (code := self._level_codes.get(str(value))) is not None:
            return code
        if (code := self._level_codes.get(label := normalize_label(value))) is not None:
            return code
        if (code := self._caseless_level_codes.get(key := label.casefold())) is not None:
            return code
        if key in normalization.MISSING_VALUE_TOKENS:
            return math.nan
        with contextlib.suppress(TypeError, ValueError):
            if self.is_coded and not self.has_numeric_levels:
                return float(normalization.BOOLEAN_VALUES.get(key, value))
        raise ValueError(f"{self.name} is {value!r}, and must be {self.domain_description}")

    def decode_value(self, value: float) -> str | float:
        """Return the name of the level whose code is `value`, or else `value` itself."""
        if self.levels and self.codes and not self.get_validation_error(value) and not math.isnan(value):
            return self.levels[int(value) - self.codes[0]]
        return value

    @property
    def domain_description(self) -> str:
        """The valid values, to complete "must be ..." in a message."""
        return f"one of {', '.join(self.levels)}" if self.levels else "a number"

    @functools.cached_property
    def _level_codes(self) -> dict[str, float]:
        """The code of each level, by its exact and its normalized name."""
        codes = {level: float(code) for code, level in enumerate(self.levels, self.codes[0] if self.codes else 0)}
        return {normalize_label(level): code for level, code in codes.items()} | codes

    @functools.cached_property
    def _caseless_level_codes(self) -> dict[str, float]:
        """The codes by label key, without levels that differ only in case or, if there are any, short codes."""
        codes = {make_label_key(level): self._level_codes[level] for level in self.levels}
        level_counts = Counter(map(make_label_key, self.levels))
        if len(codes) == len(self.levels):
            return codes
        return {key: code for key, code in codes.items() if level_counts[key] == 1 and not is_short_code(key)}

    @functools.cached_property
    def has_numeric_levels(self) -> bool:
        return any(level.removeprefix("-").isdigit() for level in self.levels)

    def get_validation_error(self, value: float) -> str | None:
        """Return why the encoded `value` is invalid, or None if it is valid."""
        if math.isnan(value) and self.may_be_blank:
            return None
        if not math.isfinite(value):
            return f"{self.name} is {value}, and must be finite"
        if self.codes and not (value.is_integer() and self.codes[0] <= value <= self.codes[1]):
            return f"{self.name} is {value:g}, and must be an integer in {list(self.codes)}"
        return None


@dataclasses.dataclass(frozen=True)
class ObservationPart:
    """One array or scalar in an observation, which may be a nested Dict or Tuple."""

    path: tuple[str | int, ...]  # the keys and indices that lead to it
    shape: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class ObservationSpace:
    """The structure of an observation, and its features.

    Parameters
    ----------
    parts : tuple of ObservationPart
        The arrays and scalars of an observation, in order.
    features : tuple of Feature
        A feature for each element of each part, in row-major order.
    """

    parts: tuple[ObservationPart, ...]
    features: tuple[Feature, ...]

    def __post_init__(self) -> None:
        check_column_count(sum((len(feature.levels) or 1) + feature.may_be_blank for feature in self.features))

    @functools.cached_property
    def names(self) -> list[str]:
        """The name of each feature."""
        return [feature.name for feature in self.features]

    @functools.cached_property
    def flat_shape(self) -> tuple[int, ...] | None:
        """The shape of an observation that is a single array or scalar, or None for a nested one."""
        if not self.parts:  # a log with no features
            return (0,)
        return None if self.parts[0].path else self.parts[0].shape

    def read_features(self, observation: Any) -> Floats:
        """Return a new float64 feature vector. Only the structure is validated here: kernels validate the values."""
        try:
            if self.flat_shape is None:
                row = self._read_nested_features(observation)
            elif type(observation) is not np.ndarray and _is_keyed_by_name(observation):
                row = self._read_named_features(observation)
            else:
                row = np.array(observation, np.float64, order="C")
                if row.ndim != 1 and row.shape == self.flat_shape:
                    row = row.ravel()
            if row.shape == (len(self.features),):
                return row
            reason = "it is None" if observation is None else f"it has shape {row.shape}"
        except KeyError as error:
            reason = f"it has no key {error}"
        except (IndexError, TypeError, ValueError, OverflowError) as error:
            reason = str(error)
        raise QForestError(f"The observation does not fit its space ({self}): {reason}.")

    def _read_named_features(self, row: Any) -> Floats:
        """Return the features of a mapping by feature name. Name keys match too, unless two features share one."""
        try:
            values = [row[name] for name in self.names]
        except KeyError:
            keys = list(map(make_name_key, self.names))
            by_key = {make_name_key(name): row[name] for name in row.keys()}  # noqa: SIM118  # not always a dict
            by_key = {key: by_key[key] for key, count in Counter(keys).items() if count == 1 and key in by_key}
            values = [by_key[key] if key in by_key else row[name] for key, name in zip(keys, self.names, strict=True)]
        return np.array(list(map(Feature.encode_value, self.features, values, strict=True)))

    def _read_nested_features(self, observation: Any) -> Floats:
        """Return the features of a Dict or Tuple observation, with codes or level names, or of a mapping by name."""
        try:
            values = self._flatten_parts(observation)
        except LookupError, TypeError:
            if _is_keyed_by_name(observation) and all(name in observation for name in self.names):
                return self._read_named_features(observation)
            if isinstance(self.parts[0].path[0], str) and not hasattr(observation, "keys"):
                raise TypeError(f"it is a {type(observation).__name__}, and must be a dict") from None
            raise
        try:
            return np.array(values, np.float64)
        except ValueError:
            return np.array(list(map(Feature.encode_value, self.features, values, strict=True)))

    def _flatten_parts(self, observation: Any) -> list[Any]:
        values: list[Any] = []
        for part in self.parts:
            value = observation
            for key in part.path:
                value = value[key]
            values += np.asarray(value).reshape(part.shape).ravel().tolist() if part.shape else (value,)
        return values

    def read_batch(self, batch: Any) -> Floats:
        """Return features as [row, feature], from a table's path, a data frame, a matrix or a list of observations."""
        if is_table_source(batch):
            from qforest.tables.reading import read_table

            table = read_table(batch, self.names)
            columns = [table[name] for name in self.names]
            for column, feature_count in Counter(columns).items():
                if feature_count > 1:
                    names = " and ".join(repr(name) for name in self.names if table[name] is column)
                    raise QForestError(f"The features {names} each need a column, and only {column.name!r} matches.")
            values = map(_read_column, columns, self.features, strict=True)
            return np.column_stack([np.empty((len(table), 0)), *values])  # a log may have no features
        if isinstance(batch, Mapping) or not hasattr(batch, "__len__"):
            raise QForestError(f"Expected a table, data frame, matrix or list of observations, got {type(batch)}.")
        if isinstance(batch, np.ndarray) and batch.dtype.kind in "biuf":
            if batch.shape[1:] in ((len(self.features),), self.flat_shape):
                return np.array(batch, np.float64, order="C").reshape(len(batch), len(self.features))
            raise QForestError(f"Expected a row of {self} for each observation, got an array of shape {batch.shape}.")
        return np.array(list(map(self.read_features, batch))).reshape(len(batch), len(self.features))

    def get_validation_error(self, row: Floats) -> str | None:
        """Return why the first invalid feature in `row` is invalid, or None if all are valid."""
        return next(filter(None, map(Feature.get_validation_error, self.features, row.tolist(), strict=True)), None)

    def __str__(self) -> str:
        text = f"{len(self.names)} feature{'s' * (len(self.names) > 1)}: {format_names(self.names)}"
        return text if self.names else "no features"


def get_element_names(root: str, path: tuple[str | int, ...], shape: tuple[int, ...]) -> list[str]:
    """Return a name such as "pipeline[1]" for each element of the array at `path`. `root` replaces a missing key."""
    root = "" if path and isinstance(path[0], str) else root
    stem = (root + "".join(f".{key}" if isinstance(key, str) else f"[{key}]" for key in path)).removeprefix(".")
    return [stem + "".join(f"[{position}]" for position in index) for index in np.ndindex(shape)]


def is_table_source(batch: object) -> bool:
    """Return whether `batch` is a path, a data frame or a `Table`."""
    return isinstance(batch, str | os.PathLike) or hasattr(batch, "columns")


def check_column_count(column_count: int) -> None:
    if column_count > MAX_FEATURES:
        raise QForestError(
            f"The observation has {column_count:,} features, counting each level of a category, and the limit is "
            f"{MAX_FEATURES:,}. Select or aggregate them with gymnasium.wrappers.TransformObservation."
        )


def _read_column(column: Column, feature: Feature) -> Floats:
    """Return the encoded values of `feature` from its table column. Raise for the first invalid cell."""
    requirement = f"It must be {feature.domain_description}"
    if feature.levels:
        distinct_cells, cell_indices = column.distinct_cells
        codes = np.full(len(distinct_cells) + 1, np.nan)  # a blank cell has index −1
        for index, cell in enumerate(distinct_cells):
            try:
                codes[index] = feature.encode_value(cell)
            except ValueError:
                notes = () if cell.isascii() else column.table.notes  # they name an assumed encoding
                reason = " ".join([f"which the policy has never seen. {requirement}.", *notes])
                column.reject_cells(cell_indices == index, reason.removesuffix("."))
        values = codes[cell_indices]
    else:
        values = column.to_numbers()
    if not feature.may_be_blank:
        column.reject_cells(np.isnan(values), f"and it had no missing value in training. {requirement}")
    if feature.codes:
        is_invalid = (values < feature.codes[0]) | (values > feature.codes[1]) | (values % 1 > 0)
        column.reject_cells(is_invalid, f"and must be an integer in {list(feature.codes)}")
    return values


def _is_keyed_by_name(observation: Any) -> bool:
    """Return whether `observation` has string keys, as a dict or a row of a data frame has."""
    return hasattr(observation, "keys") and isinstance(next(iter(observation.keys()), ""), str)
