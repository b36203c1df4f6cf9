"""The types and sizes that a `.qf` file must have before any other code reads it. See docs/files.md."""

import itertools
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NoReturn

import msgspec
import numpy as np

from qforest._core.arrays import Arrays

_Count = Annotated[int, msgspec.Meta(ge=0)]
_Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_Size = Annotated[int, msgspec.Meta(ge=1, le=2**63 - 1)]
_StepCount = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
_Finite = Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
_IntegerDtype = Literal["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
_MAX_DEPTH = msgspec.Meta(max_length=32)  # of a path or a shape


class CorruptFileError(ValueError):
    """A file's contents are invalid. `open_qf` reports this exception, and no other, as damage to the file."""


def check_stored(condition: object, reason: str) -> None:
    """Raise CorruptFileError with `reason` unless `condition` is true. Call it inside an `open_qf` block."""
    if not condition:
        raise CorruptFileError(reason)


class StoredArrays(dict[str, Any]):
    """A file's arrays, by stored key. A missing key raises CorruptFileError instead of KeyError."""

    def __missing__(self, key: str) -> NoReturn:
        raise CorruptFileError(f"the array {key} is missing")


class _HeaderObject(msgspec.Struct, forbid_unknown_fields=True):
    """The schema of a JSON object in the header. Its fields are stored keys, and a default marks an optional one."""


class _PartHeader(_HeaderObject):
    path: list[str | bool | int | float]
    shape: list[_Size]


class _FeatureHeader(_HeaderObject):
    name: str
    codes: tuple[_Int64, _Int64] | None
    levels: list[str]
    may_be_blank: bool
    is_coded: bool


class _ObservationsHeader(_HeaderObject):
    parts: list[_PartHeader]
    features: list[_FeatureHeader]

    def __post_init__(self) -> None:
        size = sum(math.prod(part.shape) for part in self.parts)
        check_stored(size == len(self.features), f"parts has {size} values, and features {len(self.features)}")
        for feature in self.features:
            code_count = feature.codes[1] - feature.codes[0] + 1 if feature.codes else 0
            check_stored(not feature.codes or code_count > 0, f"codes must be ascending, got {feature.codes}")
            check_stored(len(feature.levels) in (0, code_count), "levels must have one entry for each code")


class _ActionsHeader(_HeaderObject):
    sizes: list[_Size]
    starts: list[_Int64]
    shape: list[_Size] | None
    dtype: _IntegerDtype
    binary: bool
    names: list[str]
    choices: list[str | bool | int | float] = []
    component_names: list[str] = []

    def __post_init__(self) -> None:
        limits, lengths = np.iinfo(self.dtype), {len(self.sizes), len(self.starts)}
        check_stored(lengths == {math.prod(self.shape or ())}, "sizes and starts do not match shape")
        for size, start in zip(self.sizes, self.starts, strict=True):
            check_stored(limits.min <= start <= limits.max - size + 1, f"an action overflows {self.dtype}")
        lengths = {len(self.names), len(self.choices)}
        check_stored(lengths <= {0, math.prod(self.sizes)}, "names and choices must have one entry for each action")
        check_stored(len(self.component_names) in (0, len(self.sizes)), "component_names does not match sizes")


class _ActionPartHeader(_HeaderObject):
    path: Annotated[tuple[str | int, ...], _MAX_DEPTH]
    shape: Annotated[list[_Size], _MAX_DEPTH] | None
    dtype: Literal[_IntegerDtype, "bool", "float16", "float32", "float64"]
    binary: bool


class _ComponentHeader(_HeaderObject):
    name: str
    low: _Int64 | float
    high: _Int64 | float
    is_discrete: bool


class _FactoredActionsHeader(_HeaderObject):
    action_parts: list[_ActionPartHeader]
    components: list[_ComponentHeader]

    def __post_init__(self) -> None:
        sizes = [math.prod(part.shape or ()) for part in self.action_parts]
        check_stored(sum(sizes) == len(self.components) > 0, "action_parts must have one value for each component")
        check_stored(_is_depth_first([part.path for part in self.action_parts]), "the paths do not form a tree")
        parts = (part for part, size in zip(self.action_parts, sizes, strict=True) for _ in range(size))
        for part, component in zip(parts, self.components, strict=True):
            check_stored(_is_valid_domain(part, component), f"the bounds of {component.name} do not fit {part.dtype}")


def _is_depth_first(paths: Sequence[tuple[str | int, ...]]) -> bool:
    """Return whether `paths` lead to the leaves of nested dicts and tuples, in depth-first order."""
    if () in paths:
        return len(paths) == 1
    groups = [(key, [path[1:] for path in group]) for key, group in itertools.groupby(paths, lambda path: path[0])]
    keys = [key for key, _ in groups]
    is_container = keys == list(range(len(keys))) or len({key for key in keys if isinstance(key, str)}) == len(keys)
    return is_container and all(_is_depth_first(subpaths) for _, subpaths in groups)


def _is_valid_domain(part: _ActionPartHeader, component: _ComponentHeader) -> bool:
    low, high = component.low, component.high
    if part.dtype.startswith("float"):
        limit = float(np.finfo(part.dtype).max)
        is_continuous = type(low) is type(high) is float and not (component.is_discrete or part.binary)
        return is_continuous and -limit <= low <= high <= limit
    if part.binary or part.dtype == "bool":
        minimum, maximum = 0, 1
    else:
        minimum, maximum = np.iinfo(part.dtype).min, np.iinfo(part.dtype).max
    has_integer_bounds = type(low) is type(high) is int and minimum <= low <= high <= maximum
    return has_integer_bounds and (not part.binary or (component.is_discrete and low < high))


class _EnvHeader(_HeaderObject):
    id: str
    kwargs: dict[str, Any]
    literals: dict[str, str] = {}
    is_named: bool = False
    is_remakeable: bool = False
    class_name: str = msgspec.field(default="", name="class")
    wrappers: list[str] = []
    time_limit: _Count | None = None
    fingerprint: dict[str, str] = {}


class _OriginHeader(_HeaderObject):
    agent: str
    seed: _Count | None
    steps: _Count
    env: _EnvHeader | None
    uses_masks: bool = False
    masked_actions: list[_Count] | None = None
    has_prior: bool = False


class _EvaluationHeader(_HeaderObject):
    steps: _StepCount
    returns: Annotated[list[_Finite], msgspec.Meta(min_length=2)]
    metrics: dict[str, _Finite | None]


class _BestPolicyHeader(_HeaderObject):
    steps: _StepCount
    returns: list[_Finite]
    step_limit: _StepCount | None


class _SelectionHeader(_HeaderObject):
    due_step: _StepCount
    spent_steps: _StepCount
    episode_length: _StepCount
    best: _BestPolicyHeader | None = None


class _TrainingHeader(_HeaderObject):
    settings: dict[str, Any]
    resets: _Count
    steps: _Count | msgspec.UnsetType = msgspec.UNSET
    metrics: list[str] = []
    evaluations: list[_EvaluationHeader] = []
    selection: _SelectionHeader | None = None


class _FileHeader(_HeaderObject):
    format: _Size
    observations: _ObservationsHeader
    origin: _OriginHeader
    actions: _ActionsHeader | msgspec.UnsetType = msgspec.UNSET
    factored_actions: _FactoredActionsHeader | msgspec.UnsetType = msgspec.UNSET
    training: _TrainingHeader | msgspec.UnsetType = msgspec.UNSET

    def __post_init__(self) -> None:
        has_one_space = (self.actions is msgspec.UNSET) != (self.factored_actions is msgspec.UNSET)
        check_stored(has_one_space, "it must have either `actions` or `factored_actions`")


# The NumPy kind and the number of dimensions of each array that is read before `restore_state` can check it.
_ARRAY_TYPES = {
    "policy.forest.intercepts": ("f", 3),
    "policy.forest.slopes": ("f", 4),
    "policy.guards.mixes": ("f", 2),
    "policy.item_columns": ("u", 2),
    "policy.stage_starts": ("i", 1),
    "policy.grid_size": ("i", 0),
    "history.returns": ("f", 1),
    "history.lengths": ("i", 1),
    "history.steps": ("i", 1),
    "history.forgotten": ("i", 1),
    "history.metrics": ("f", 2),
    "agent.forest.trees.nodes.child": ("i", 2),
    "agent.item_table.item_columns": ("u", 2),
    "agent.item_table.is_declared": ("b", 0),
    "agent.cursor.rows": ("i", 0),
    "agent.rows.x": ("f", 2),
    "agent.rows.allowed": ("b", 2),
    "agent.allowed": ("b", 2),
    "agent.model.entries": ("i", 1),
}


def validate_contents(header: Mapping[str, Any], arrays: Arrays) -> None:
    """Raise CorruptFileError unless the header and the arrays have the documented types and agree in size."""
    try:
        msgspec.convert(header, _FileHeader)
    except ValueError as error:  # a ValidationError, or a UnicodeEncodeError for a lone surrogate in a key
        raise CorruptFileError(f"invalid header: {error}") from None
    for key in _ARRAY_TYPES.keys() & arrays.keys():
        check_stored((arrays[key].dtype.kind, arrays[key].ndim) == _ARRAY_TYPES[key], f"{key} has the wrong type")
    if "history.forgotten" in arrays:
        check_stored(arrays["history.forgotten"].shape == (1,), "history.forgotten must have shape (1,)")
    if "agent.rows.x" in arrays:
        row_count, column_count = arrays["agent.rows.x"].shape
        check_stored(column_count >= arrays["policy.columns.scale"].size, "agent.rows.x has too few columns")
        check_stored(len(arrays["agent.rows.allowed"]) == row_count, f"agent.rows.allowed must have {row_count} rows")
        check_stored(row_count <= arrays["agent.cursor.rows"], f"agent.cursor.rows must be >= {row_count}")
