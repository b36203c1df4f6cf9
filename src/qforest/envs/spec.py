"""Build the env spec, which identifies a training environment: the JSON object `origin.env` of docs/files.md."""

import ast
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from qforest._core.credentials import is_credential, redact_arguments
from qforest.envs.fingerprint import compute_fingerprint, get_time_limit, get_wrapper_names, summarize_value

type EnvSpecDict = Mapping[str, Any]  # only `id` and `kwargs` are always present

SOURCE_ATTRIBUTE = "_qforest_source"
SPEC_ARGUMENTS = "spec.kwargs"  # in a fingerprint, the digest of a registered environment's arguments
UNRECORDED = "<unrecorded>"  # in place of an argument that is not a literal

_NO_TIME_LIMIT = -1  # as gymnasium.make takes it


class EnvSource(NamedTuple):
    """The `make_env` call that constructed an environment, stored on its outermost wrapper as `SOURCE_ATTRIBUTE`."""

    name: str  # a registered id, `module:Name`, or `file.py:Name` without a directory
    is_registered: bool
    arguments: dict[str, Any]  # with credentials redacted
    parameter_names: list[str]  # of the class or function


def get_env_spec(env: Any) -> dict[str, Any] | None:
    """Return the spec of an environment, or None for an object that only has the spaces of one."""
    return describe_env(env) if isinstance(env, gymnasium.Env) else None


def describe_env(env: gymnasium.Env[Any, Any]) -> dict[str, Any]:
    """Return the name, arguments, wrappers and fingerprint of `env`, with credentials redacted."""
    spec, wrapper_names, time_limit = env.unwrapped.spec, get_wrapper_names(env), get_time_limit(env)
    class_name, spec_arguments = type(env.unwrapped).__name__, _normalize_arguments(getattr(spec, "kwargs", {}))
    name, can_construct, arguments = class_name, False, {}
    if source := vars(env).get(SOURCE_ATTRIBUTE):
        name, can_construct, arguments = source.name, source.is_registered, _normalize_arguments(source.arguments)
    elif spec and (registered := gymnasium.registry.get(spec.id)):
        name, can_construct = spec.id, wrapper_names == [item.name for item in registered.additional_wrappers[::-1]]
        defaults = _normalize_arguments(registered.kwargs)
        arguments = {key: value for key, value in spec_arguments.items() if not _is_default(key, value, defaults)}
        if time_limit != registered.max_episode_steps:
            arguments["max_episode_steps"] = time_limit or _NO_TIME_LIMIT
    kwargs = {key: value for key, value in arguments.items() if _is_json(value)}
    literals = {key: _format_literal(value) for key, value in arguments.items() if key not in kwargs}
    fingerprint = compute_fingerprint(env)
    if spec:
        public = {key: value for key, value in spec_arguments.items() if not is_credential(key, value)}
        fingerprint[SPEC_ARGUMENTS] = summarize_value(SPEC_ARGUMENTS, public)
    return {
        "id": name,
        "kwargs": kwargs,
        "literals": literals,
        "is_named": source is not None,
        "is_remakeable": can_construct and UNRECORDED not in literals.values(),
        "class": class_name,
        "wrappers": wrapper_names,
        "time_limit": time_limit,
        "fingerprint": fingerprint,
    }


def update_env_spec(env_spec: EnvSpecDict | None, env: object) -> EnvSpecDict | None:
    """Return `env_spec` with the current value of each scalar parameter, which the user may have assigned since."""
    if env_spec is None or not isinstance(env, gymnasium.Env):
        return env_spec
    fingerprint = env_spec.get("fingerprint", {}) | compute_fingerprint(env, scalars_only=True)
    return {**env_spec, "time_limit": get_time_limit(env), "fingerprint": fingerprint}


def is_reconstructible(env_spec: EnvSpecDict | None) -> bool:
    """Return whether the spec names a registered id, with no wrapper or argument that a file cannot hold."""
    return env_spec is not None and env_spec.get("is_remakeable", True)


def decode_arguments(env_spec: EnvSpecDict) -> dict[str, Any]:
    """Return the recorded constructor arguments, with `UNRECORDED` for each that was not a literal."""
    arguments = dict(env_spec["kwargs"])
    for key, text in env_spec.get("literals", {}).items():
        try:
            arguments[key] = ast.literal_eval(text)
        except ValueError, TypeError, SyntaxError, MemoryError, RecursionError:
            arguments[key] = UNRECORDED
    return arguments


def _normalize_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    items = ((key, value) for key, value in sorted(arguments.items()) if key != "render_mode")
    return redact_arguments({key: value.item() if isinstance(value, np.generic) else value for key, value in items})


def _is_default(key: str, value: Any, defaults: Mapping[str, Any]) -> bool:
    """Return whether `value` is the registered default. `gymnasium.make` copies it, so objects compare by summary."""
    if key not in defaults:
        return False
    if _is_json(value) and _is_json(defaults[key]):
        return value == defaults[key]
    return summarize_value(key, value) == summarize_value(key, defaults[key])


def _is_json(value: Any) -> bool:
    """Return whether JSON preserves `value`. It does not preserve a tuple, a set or a dict with numbers as keys."""
    try:
        return json.loads(json.dumps(value)) == value
    except TypeError, ValueError:
        return False


def _format_literal(value: Any) -> str:
    try:
        return repr(value) if ast.literal_eval(repr(value)) == value else UNRECORDED
    except ValueError, TypeError, SyntaxError:
        return UNRECORDED
