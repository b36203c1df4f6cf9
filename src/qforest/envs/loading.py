"""Construct an environment from a registered id, `module:Name` or `path/file.py:Name`."""

import contextlib
import copy
import importlib.util
import inspect
import os
import sys
from collections.abc import Iterator, Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium

from qforest._core.credentials import redact_arguments, redact_message, register_credentials
from qforest._core.exceptions import QForestError, UserCodeError, make_missing_extra_error, make_unknown_name_error
from qforest.envs.spec import SOURCE_ATTRIBUTE, EnvSource

type Env = gymnasium.Env[Any, Any]
type VectorEnv = gymnasium.vector.VectorEnv[Any, Any, Any]


def make_env(env: str | Env | VectorEnv, /, **kwargs: Any) -> Env:
    """Construct the environment that the name `env` identifies, or validate and return an instance."""
    if isinstance(env, str):
        with wrap_env_errors(f"while constructing {env}"):
            env = _construct_env(env, kwargs)
    if isinstance(env, gymnasium.vector.VectorEnv):
        raise QForestError("Only ForestQ trains on a vector environment. Pass a single environment here.")
    if not isinstance(env, type) and hasattr(env, "step_async") and hasattr(env, "env_method"):
        raise QForestError(
            f"A {type(env).__name__} is a VecEnv of Stable-Baselines3, whose interface is not Gymnasium's. Pass the "
            "gymnasium.Env that it wraps, without VecNormalize. To train ForestQ on several, pass "
            "gymnasium.make_vec(env_id, num_envs) or gymnasium.vector.AsyncVectorEnv(env_fns)."
        )
    if not isinstance(env, gymnasium.Env):
        hint = f" Call it, as in {env.__name__}()." if inspect.isclass(env) or inspect.isfunction(env) else ""
        raise QForestError(f"Expected a gymnasium.Env or the name of one, got {env!r}.{hint}")
    return env


def make_env_in_directory(directory: Path, name: str, /, **kwargs: Any) -> Env:
    """Call `make_env` in `directory`, since an earlier construction may have changed the working directory."""
    os.chdir(directory)
    return make_env(name, **kwargs)


@contextlib.contextmanager
def close_env_on_exit(env: Env) -> Iterator[Env]:
    """Yield `env` and then close it. An exception from `close` becomes a QForestError."""
    try:
        yield env
    finally:
        with wrap_env_errors("in close"):
            env.close()


@contextlib.contextmanager
def open_env(env: str | Env, /, **kwargs: Any) -> Iterator[Env]:
    """Yield an instance as it is. For a name, construct it, then close it and restore the working directory on exit."""
    if not isinstance(env, str):
        yield make_env(env)
        return
    with contextlib.chdir(Path.cwd()), close_env_on_exit(make_env(env, **kwargs)) as instance:
        yield instance


def make_env_error(error: BaseException, context: str) -> QForestError:
    """Return the redacted error to raise from the environment's `error`. `context` is a phrase such as "in close"."""
    if isinstance(error, gymnasium.error.DependencyNotInstalled):
        for library, extra in (("Box2D", "box2d"), ("MuJoCo", "mujoco"), ("pygame", "render")):
            if library in str(error):
                return make_missing_extra_error("This environment", extra)
    if isinstance(error, QForestError):
        return QForestError(redact_message(str(error)))
    message = f"The environment raised {type(error).__name__} {context}: {error}"
    if type(error).__module__.startswith("mujoco") and "OpenGL" in str(error):
        message += ". To render without a display, set the environment variable MUJOCO_GL to egl or osmesa."
    return UserCodeError(message)


@contextlib.contextmanager
def wrap_env_errors(context: str) -> Iterator[None]:
    """Re-raise any exception in the block as the result of `make_env_error`."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise make_env_error(error, context) from error


def load_object(name: str) -> Any:
    """Import and return the object that `module:Name` or `path/file.py:Name` identifies."""
    location, _, attribute = name.rpartition(":")
    module = _import_module(location)
    if not hasattr(module, attribute):
        names = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise make_unknown_name_error(f"class or function in {location}", attribute, names)
    return getattr(module, attribute)


def is_python_file(location: str) -> bool:
    return location.lower().endswith(".py")


def _construct_env(name: str, kwargs: dict[str, Any]) -> Env:
    """Construct the environment `name`, and attach its `EnvSource`."""
    location, _, attribute = name.rpartition(":")
    redacted = redact_arguments(kwargs)  # before the constructor can raise with a credential, or modify an argument
    if is_python_file(name):
        raise QForestError(f"Name the class or function that makes the environment, as in {name}:MyEnv.")
    if name.lower().endswith(".qf"):
        raise QForestError(f"{name} is a saved file, not an environment. To resume training, use --resume {name}.")
    is_defined = location and hasattr(_import_module(location), attribute)  # the import may register the id
    if is_registered := not location or (not is_defined and attribute in gymnasium.registry):
        if (name := attribute) not in gymnasium.registry:
            raise make_unknown_name_error("registered environment", name, gymnasium.registry)
        spec, make_options = gymnasium.spec(name), inspect.signature(gymnasium.make).parameters
        factory = load_object(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
        register_credentials(spec.kwargs)
        _check_arguments(name, factory, spec.kwargs | {key: kwargs[key] for key in kwargs if key not in make_options})
        env = gymnasium.make(name, **kwargs)
    elif isinstance(factory := load_object(name), gymnasium.Env) and not kwargs:
        env = copy.deepcopy(factory)  # each caller steps and closes its own instance
    else:
        _check_arguments(name, factory, kwargs)
        env = factory(**kwargs)
    if isinstance(env, gymnasium.Env):
        name = f"{Path(location).name}:{attribute}" if is_python_file(location) and not is_registered else name
        parameter_names = list(inspect.signature(factory).parameters) if callable(factory) else []
        vars(env)[SOURCE_ATTRIBUTE] = EnvSource(name, is_registered, redacted, parameter_names)
    return env


def _check_arguments(name: str, factory: Any, kwargs: Mapping[str, Any]) -> None:
    try:
        inspect.signature(factory).bind(**kwargs)
    except TypeError as error:
        raise QForestError(f"Cannot make {name} with the arguments {redact_arguments(kwargs)}: {error}.") from None


def _import_module(location: str) -> ModuleType:
    if is_python_file(location):
        return _import_file(Path(location).expanduser().resolve())
    _add_to_sys_path(Path.cwd())
    try:
        return importlib.import_module(location)
    except ModuleNotFoundError as error:
        if f"{location}.".startswith(f"{error.name}."):
            raise QForestError(f"There is no module named {location!r}. For a file, write path/file.py:Name.") from None
        raise


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise QForestError(f"There is no file at {path}.")
    name = str(path.with_suffix("")).replace(".", "_")  # the whole path, so that it cannot shadow a real module
    if name not in sys.modules:
        _add_to_sys_path(path.parent)
        spec: Any = importlib.util.spec_from_loader(name, SourceFileLoader(name, str(path)))
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _add_to_sys_path(directory: Path) -> None:
    if str(directory) not in sys.path:
        sys.path.append(str(directory))
