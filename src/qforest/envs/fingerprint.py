"""Summarize the parameters of an environment without constructing, resetting or stepping it.

A parameter is an attribute that the code of `reset` and `step` reads and never writes. Episode state is excluded, so
the fingerprint of a used environment equals that of a new one.
"""

import collections
import dataclasses
import dis
import enum
import functools
import inspect
import itertools
import math
import numbers
import os
import time
import zlib
from collections.abc import Iterator
from types import CodeType, SimpleNamespace
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import wrappers

from qforest._core.credentials import REDACTED, is_credential, redact_arguments, redact_message

_IGNORED_WRAPPERS = (
    wrappers.HumanRendering,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
    wrappers.RecordVideo,
    wrappers.RenderCollection,
    wrappers.TimeLimit,  # recorded separately
)
_ENTRY_METHODS = "reset", "step", "action_masks"
_IGNORED_NAMES = {"env", "unwrapped", "spec", "metadata", "render", "render_mode", "__class__", "__dict__"}
_WRITE_OPERATIONS = {"STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR"}
_MUTATING_METHODS = {"add", "append", "appendleft", "clear", "extend", "fill", "insert", "pop", "popleft", "remove"}
_MUTATING_METHODS |= {"discard", "setdefault", "sort", "update"}
_BUILTIN_NUMBER_TYPES = frozenset({bool, int, float})
_MAX_DIGEST_ITEMS = 100_000  # of nested containers; also terminates on cycles
_MAX_ARRAY_ELEMENTS = 1_000_000  # a larger array is sampled at a regular stride
_MAX_TEXT_LENGTH = 40
_SECONDS_PER_DAY = 86_400


class _AttributeAccesses(NamedTuple):
    """The attribute names that some bytecode reads and writes, and its string constants."""

    reads: set[str]
    writes: set[str]
    constants: set[str]


def list_env_layers(env: gymnasium.Env[Any, Any]) -> list[gymnasium.Env[Any, Any]]:
    """Return the wrappers of `env` from the outermost inwards, and then the unwrapped environment."""
    return [env, *list_env_layers(env.env)] if isinstance(env, gymnasium.Wrapper) else [env]


def get_wrapper_names(env: gymnasium.Env[Any, Any]) -> list[str]:
    """Return the class names of the wrappers that change the problem, outermost first, except `TimeLimit`."""
    return [type(layer).__name__ for layer in _get_active_layers(env)[:-1]]


def get_time_limit(env: gymnasium.Env[Any, Any]) -> int | None:
    """Return the smallest limit of any `TimeLimit`. `env.spec` reports only the outermost."""
    limits = (layer._max_episode_steps for layer in list_env_layers(env) if isinstance(layer, wrappers.TimeLimit))
    return min((int(limit) for limit in limits if limit < math.inf), default=None)


def compute_fingerprint(env: gymnasium.Env[Any, Any], scalars_only: bool = False) -> dict[str, str]:
    """Return a summary of each parameter by name: a literal for a scalar, or else a digest or a type in `<>`."""
    layers = _get_active_layers(env)
    accesses = list(map(_find_accesses, map(type, layers)))
    state_names = set[str]().union(*(layer_accesses.writes for layer_accesses in accesses))
    fingerprint = {}
    for layer, (reads, _, constants) in zip(layers, accesses, strict=True):
        prefix = "" if layer is layers[-1] else f"{type(layer).__name__}."
        for name in sorted(reads - state_names):
            class_value = inspect.getattr_static(type(layer), name, None)
            value = vars(layer).get(name, class_value)
            if isinstance(class_value, functools.cached_property) or (value is class_value and _is_descriptor(value)):
                continue
            is_defined = name in vars(layer) or hasattr(type(layer), name)
            if not is_defined or (scalars_only and not isinstance(value, numbers.Real | str)):
                continue
            # Other text may be a temporary path, a session id, or derived from a credential.
            is_private = isinstance(value, str) and value not in constants and not _is_init_parameter(type(layer), name)
            fingerprint[prefix + name] = "<str>" if is_private else summarize_value(name, value)
    return fingerprint


def summarize_value(name: str, value: Any) -> str:
    """Return a string that is equal for equal data, and that does not depend on any credential."""
    if is_credential(name, value):
        return REDACTED
    if not (value is None or isinstance(value, numbers.Real | np.bool_ | str)):
        if _iterate_children(value) is None and not isinstance(value, np.ndarray | enum.Enum):
            return f"<{type(value).__name__}>"
        return f"<data {_compute_digest(value):08x}>"
    if isinstance(value, float) and abs(value - time.time()) < _SECONDS_PER_DAY:
        return "<timestamp>"
    text = redact_message(_format_scalar(value))
    return text if len(text) <= _MAX_TEXT_LENGTH else f"<data {zlib.crc32(text.encode()):08x}>"


def _format_scalar(value: Any) -> str:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float):
        return repr(float(f"{value:.12g}"))  # the last digits depend on the platform's math library
    if isinstance(value, str):  # an absolute path depends on the machine, or is temporary
        return "<path>" if os.path.isabs(value) else redact_message(ascii(redact_arguments(value)))  # noqa: PTH117
    return str(value)


def _compute_digest(root: Any) -> int:
    """Return a CRC-32 of nested data, traversed breadth first."""
    queue, checksum = collections.deque([root]), 0
    for _ in range(_MAX_DIGEST_ITEMS):
        if not queue:
            break
        value = queue.popleft()
        if isinstance(value, list | tuple) and _BUILTIN_NUMBER_TYPES.issuperset(map(type, value)):
            content = repr(tuple(value[:_MAX_DIGEST_ITEMS])).encode()
        elif value is None or isinstance(value, int | float | str | np.generic | enum.Enum):
            content = _format_scalar(value).encode()
        elif (children := _iterate_children(value)) is not None:
            queue.extend(itertools.islice(children, max(_MAX_DIGEST_ITEMS - len(queue), 0)))
            content = b"%d" % len(queue)
        elif isinstance(value, np.ndarray):
            sample = np.asarray(value).flat[:: value.size // _MAX_ARRAY_ELEMENTS + 1]
            with np.errstate(over="ignore"):
                sample = sample.astype(np.float32) if value.dtype.kind in "iuf" else sample
            content = str(value.shape).encode() + (b"" if value.dtype.hasobject else sample.tobytes())
        else:
            content = type(value).__name__.encode()
        checksum = zlib.crc32(content + b",", checksum)
    return checksum


def _iterate_children(value: Any) -> Iterator[Any] | None:
    """Return the items of a container, without the credentials that a key identifies, or None for another object."""
    if isinstance(value, list | tuple | collections.deque):
        return iter(value)
    if isinstance(value, set | frozenset):
        return iter(sorted(value, key=repr))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):  # values only, so a rename changes no digest
        items = ((field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value))
        return (REDACTED if is_credential(name, item) else item for name, item in items)
    value = vars(value) if isinstance(value, SimpleNamespace) else value
    if not isinstance(value, dict):
        return None
    return (part for key, item in value.items() for part in (key, REDACTED if is_credential(key, item) else item))


def _get_active_layers(env: Any) -> list[Any]:
    """Return the wrappers that change the problem, outermost first, and then the unwrapped environment."""
    return [layer for layer in list_env_layers(env) if type(layer) not in _IGNORED_WRAPPERS]


def _is_descriptor(value: Any) -> bool:
    return hasattr(type(value), "__get__")


def _is_init_parameter(env_type: type, name: str) -> bool:
    return any(name.lstrip("_") in inspect.getargs(code).args for code in _find_code(env_type, "__init__"))


@functools.lru_cache
def _find_accesses(env_type: type) -> _AttributeAccesses:
    """Scan the bytecode of `_ENTRY_METHODS`, and of the methods and properties that they reach."""
    accesses = _AttributeAccesses(set(_ENTRY_METHODS), set(), set())
    pending = [code for name in _ENTRY_METHODS for code in _find_code(env_type, name)]
    while pending:
        code = pending.pop()
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        accesses.constants.update(constant for constant in code.co_consts if isinstance(constant, str))
        reads, writes = _scan_code(code)
        pending += [method for name in reads - accesses.reads for method in _find_code(env_type, name)]
        accesses.reads.update(reads)
        accesses.writes.update(writes)
    return accesses


def _scan_code(code: CodeType) -> tuple[set[str], set[str]]:
    """Return the attribute names that `code` reads, and those that it assigns or mutates.

    In `self.grid[i] = 0` or `self.log.append(0)`, the attribute's load has the same source position as the write.
    """
    names_by_start, write_starts, writes = collections.defaultdict(set), set(), set()
    for instruction in dis.get_instructions(code):
        start = instruction.positions and (instruction.positions.lineno, instruction.positions.col_offset)
        if is_read := instruction.opname == "LOAD_ATTR":
            names_by_start[start].add(instruction.argval)
        if instruction.opname in _WRITE_OPERATIONS or (is_read and instruction.argval in _MUTATING_METHODS):
            write_starts.add(start)
        if instruction.opname == "STORE_ATTR":
            writes.add(instruction.argval)
    reads = set[str]().union(*names_by_start.values()) - _IGNORED_NAMES
    return reads, writes.union(*(names_by_start[start] for start in write_starts))


def _find_code(env_type: type, name: str) -> Iterator[CodeType]:
    """Yield the code of each definition of a method or property, in `env_type` and its base classes."""
    for base in env_type.__mro__:
        member: Any = vars(base).get(name)
        if isinstance(member, property):
            member = member.fget
        elif isinstance(member, functools.cached_property):
            member = member.func
        if _is_descriptor(member) and inspect.isfunction(function := inspect.unwrap(member)):
            yield function.__code__
