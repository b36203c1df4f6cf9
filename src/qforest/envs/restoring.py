"""Construct the environment that a saved policy was trained on, or report how another one differs from it."""

import contextlib
import functools
import logging
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

import gymnasium

from qforest._core.credentials import REDACTED, find_redacted_names, redact_arguments
from qforest._core.exceptions import QForestError
from qforest.envs import spec
from qforest.envs.loading import Env, close_env_on_exit, is_python_file, make_env, make_env_in_directory
from qforest.envs.spec import EnvSource, EnvSpecDict, decode_arguments, describe_env, is_reconstructible

type Kwargs = Mapping[str, Any]
type SpecDifferences = dict[str, tuple[str, str]]  # the recorded and the current value, by name

_STRUCTURE_LABELS = {"class": "the class", "wrappers": "the list of wrappers", "time_limit": "the time limit"}
_MAX_LISTED_DIFFERENCES = 5
_MAX_VALUE_LENGTH = 80
_NAME_HINT = "Name the environment (after `train`, with --env, or with env=) as module:Id or path/file.py:Name."
_RESUME_HINT = (
    "Name a function that constructs it, or in Python pass an instance. "
    "To train in this environment instead, save to another file with -o."
)

_logger = logging.getLogger("qforest")


@contextlib.contextmanager
def open_restored_env(env_spec: EnvSpecDict | None, env: str | Env | None, /, **kwargs: Any) -> Iterator[Env]:
    """Yield an instance as it is, or else the result of `restore_env`, which is closed afterwards."""
    if not isinstance(env, str | None):
        yield make_env(env)
        return
    with contextlib.chdir(Path.cwd()), close_env_on_exit(restore_env(env_spec, env, kwargs)) as restored:
        yield restored


def resolve_env(env_spec: EnvSpecDict | None, name: str | None, kwargs: Kwargs) -> tuple[str, dict[str, Any]]:
    """Return the name and arguments for `make_env`. The recorded environment gets its recorded arguments as defaults.

    A name from the file is used only if it is already registered, so a file cannot cause an import.
    """
    if name is None:
        if env_spec is None or not is_reconstructible(env_spec):
            details = f" ({' around '.join([*env_spec.get('wrappers', []), env_spec['id']])})" if env_spec else ""
            raise QForestError(f"The file was trained on a custom or wrapped environment{details}. {_NAME_HINT}")
        if (name := env_spec["id"]) not in gymnasium.registry:
            raise QForestError(f"The file was trained on {name!r}, which is not registered. {_NAME_HINT}")
    if env_spec is None or not _is_same_name(env_spec["id"], name):
        return name, dict(kwargs)
    arguments = {**decode_arguments(env_spec), **kwargs}
    unrecorded = [key for key, value in arguments.items() if value is spec.UNRECORDED]
    if missing := find_redacted_names(arguments) + unrecorded:
        raise QForestError(
            f"{name} needs {', '.join(missing)}: a file stores no credential, and no value that is not a literal. "
            f"Pass {' '.join(f'--env-arg {key}=VALUE' for key in missing)}, or in Python an environment instance."
        )
    return name, arguments


def restore_env(env_spec: EnvSpecDict | None, name: str | None, kwargs: Kwargs, is_strict: bool = False) -> Env:
    """Construct the environment that `env_spec` records, with the changes that `name` and `kwargs` request.

    A difference from the spec is logged as a warning. If no change was requested, it raises when:

    - a constructor argument that training used is missing;
    - `name` is None, so that the file alone chose the environment; or
    - `is_strict` is set, and the spec is of a modified instance or of a random construction.

    The environment is constructed a second time only to detect random construction, after the first is closed.
    """
    resolved_name, arguments = resolve_env(env_spec, name, kwargs)
    env_factory = functools.partial(make_env_in_directory, Path.cwd(), resolved_name, **arguments)
    if env_spec is None:
        return env_factory()
    changes, is_same_name = _list_argument_changes(env_spec, kwargs), _is_same_name(env_spec["id"], resolved_name)
    must_match = is_same_name and not changes and (name is None or is_strict)
    if must_match and "fingerprint" not in env_spec and env_spec["kwargs"]:  # format 1: compare two constructions
        with close_env_on_exit(env_factory()) as sample:
            env_spec = describe_env(sample)
    with contextlib.ExitStack() as on_error:
        env = on_error.enter_context(close_env_on_exit(env_factory()))
        current = describe_env(env)
        differences = _compare_specs(env_spec, current, has_changes=bool(changes) or not is_same_name)
        if not changes and (is_same_name or _split_name(resolved_name)[1] == env_spec.get("class")):
            _check_missing_arguments(vars(env)[spec.SOURCE_ATTRIBUTE], differences)
        unexplained = differences if must_match else {}
        if unexplained and name and env_spec.get("is_named"):  # an edit of the simulator or its data is legitimate
            on_error.close()
            env = on_error.enter_context(close_env_on_exit(env_factory()))
            random_keys = _compare_specs(current, describe_env(env))
            unexplained = {key: pair for key, pair in differences.items() if key in random_keys}
        if unexplained:
            raise QForestError(
                f"{resolved_name} does not reproduce the training environment: {_format_differences(unexplained)}. "
                f"It was modified, wrapped or randomly constructed. {_RESUME_HINT if name else _NAME_HINT}"
            )
        on_error.pop_all()
    if name and (inherited := {key: value for key, value in arguments.items() if key not in kwargs}):
        _logger.warning("Using the training arguments: %s.", _format_arguments(inherited))
    _log_differences(differences | changes)
    return env


def require_training_arguments(env_spec: EnvSpecDict | None, name: str, kwargs: Kwargs) -> None:
    """Raise if `name` is the recorded environment and `kwargs` omits one of its recorded arguments."""
    _, arguments = resolve_env(env_spec, name, kwargs)
    if omitted := {key: value for key, value in arguments.items() if key not in kwargs}:
        raise QForestError(
            f"A policy was trained on {name} with {_format_arguments(omitted)}. "
            "Pass that or another value, with --env-arg or env_kwargs=."
        )


def warn_if_changed(env_spec: EnvSpecDict | None, env: object) -> None:
    """Log how an instance that the user passed differs from the spec."""
    if env_spec and isinstance(env, gymnasium.Env):
        _log_differences(_compare_specs(env_spec, describe_env(env), has_changes=True))


def _log_differences(differences: SpecDifferences) -> None:
    if differences:
        _logger.warning("This is not the training environment: %s.", _format_differences(differences))


def _list_argument_changes(env_spec: EnvSpecDict, kwargs: Kwargs) -> SpecDifferences:
    recorded = redact_arguments(decode_arguments(env_spec))
    return {
        key: (repr(recorded[key]) if key in recorded else "the default", repr(value))
        for key, value in redact_arguments(kwargs).items()
        if key != "render_mode" and value is not REDACTED and (key not in recorded or recorded[key] != value)
    }


def _compare_specs(recorded: EnvSpecDict, current: EnvSpecDict, has_changes: bool = False) -> SpecDifferences:
    """Return the differences in the entries that both specs have. `has_changes` excludes the arguments' digest."""
    if recorded.get("class") != current["class"] and not _is_same_name(recorded["id"], current["id"]):
        return {"the environment": (recorded["id"], current["id"])}
    before, after = (
        {label: str(item[key]) for key, label in _STRUCTURE_LABELS.items() if key in item} | item.get("fingerprint", {})
        for item in (recorded, current)
    )
    pairs = ((key, (value, after[key])) for key, value in before.items() if after.get(key, value) != value)
    return {key: pair for key, pair in pairs if not (REDACTED in pair or (has_changes and key == spec.SPEC_ARGUMENTS))}


def _check_missing_arguments(source: EnvSource, differences: SpecDifferences) -> None:
    """Raise if a scalar attribute differs, and is named after a parameter of the constructor that was not given."""
    omitted = set(source.parameter_names) - source.arguments.keys()
    by_parameter = {key.lstrip("_"): pair for key, pair in differences.items()}
    if missing := {key: pair for key, pair in by_parameter.items() if key in omitted and "<" not in pair[0]}:
        options = shlex.join(part for key, (value, _) in missing.items() for part in ("--env-arg", f"{key}={value}"))
        raise QForestError(
            f"{source.name} does not reproduce the training environment: {_format_differences(missing)}. "
            f"Pass {options} or another value, or in Python an environment instance."
        )


def _format_differences(differences: SpecDifferences) -> str:
    clauses = [
        f"{key} differs" if old.startswith("<") else f"{key} was {_truncate_text(old)} and is now {_truncate_text(new)}"
        for key, (old, new) in list(differences.items())[:_MAX_LISTED_DIFFERENCES]
    ]
    return "; ".join(clauses) + f"; and {len(differences) - len(clauses)} more" * (len(differences) > len(clauses))


def _format_arguments(arguments: Kwargs) -> str:
    return ", ".join(f"{key}={_truncate_text(repr(value))}" for key, value in redact_arguments(arguments).items())


def _truncate_text(text: str) -> str:
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[:_MAX_VALUE_LENGTH]}..."


def _is_same_name(recorded: str, given: str) -> bool:
    """Return whether two names match, like `sims/shop.py:Shop` and `sims.shop:Shop`. `recorded` may lack a module."""
    (module, attribute), (given_module, given_attribute) = map(_split_name, (recorded, given))
    return attribute == given_attribute and module in ("", given_module)


def _split_name(name: str) -> tuple[str, str]:
    module, _, attribute = name.rpartition(":")
    return PureWindowsPath(module).stem if is_python_file(module) else module.rpartition(".")[2], attribute
