"""Send the caller's custom Gymnasium registrations to the workers, which start with only the built-in ones."""

import collections
import contextlib
import functools
import importlib
import runpy
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple, Self

import gymnasium
from gymnasium.envs import registration
from gymnasium.envs.registration import EnvSpec

from qforest.envs.registration import BUILTIN_ENVS


class Registrations(NamedTuple):
    """The Gymnasium ids that the caller registered or modified. The class's name is part of stored cache keys."""

    specs: dict[str, EnvSpec]
    targets: dict[str, Any]  # the object behind each entry point string, which may be in the caller's `__main__`

    @classmethod
    def from_specs(cls, specs: Mapping[str, EnvSpec]) -> Self:
        """Return the registrations for those `specs` that a worker would not register by itself."""
        custom = {env_id: spec for env_id, spec in specs.items() if not (_is_builtin(spec) or _is_loaded_by_path(spec))}
        entry_points = [spec.entry_point for spec in custom.values()]
        entry_points += [wrapper.entry_point for spec in custom.values() for wrapper in spec.additional_wrappers]
        targets = {name: registration.load_env_creator(name) for name in entry_points if isinstance(name, str)}
        return cls(custom, targets)

    def register_specs(self) -> None:
        """Register the specs in this process."""
        for entry_point, target in self.targets.items():
            module, attribute = entry_point.split(":")
            setattr(importlib.import_module(module), attribute, target)
        gymnasium.registry.update(self.specs)


class _RecordingRegistry(collections.UserDict[str, EnvSpec]):
    """A view of Gymnasium's registry that records the specs that `gymnasium.make` gets from it."""

    def __init__(self) -> None:
        self.data = gymnasium.registry
        self.used_specs: dict[str, EnvSpec] = {}

    def get(self, env_id: str, default: Any = None) -> Any:
        if env_id in self.data:
            self.used_specs[env_id] = self.data[env_id]
        return self.data.get(env_id, default)


@contextlib.contextmanager
def record_used_specs() -> Iterator[dict[str, EnvSpec]]:
    """Yield a dict that receives the spec of every id that is made in the block, directly or by a factory."""
    with _replace_registry(registry := _RecordingRegistry()):
        yield registry.used_specs


@contextlib.contextmanager
def _replace_registry(registry: MutableMapping[str, EnvSpec]) -> Iterator[None]:
    original, registration.registry = registration.registry, registry  # type: ignore[assignment]
    try:
        yield
    finally:
        registration.registry = original


@functools.cache
def _build_builtin_registry() -> dict[str, EnvSpec]:
    """Run Gymnasium's and qforest's registrations again, since the caller may have replaced or edited any of them."""
    registry: dict[str, EnvSpec] = {}
    with _replace_registry(registry):
        runpy.run_path(gymnasium.envs.__file__)
        for env_id, (entry_point, kwargs) in BUILTIN_ENVS.items():
            gymnasium.register(env_id, entry_point, kwargs=kwargs)
    return registry


def _is_builtin(spec: EnvSpec) -> bool:
    return repr(spec) == repr(_build_builtin_registry().get(spec.id))  # == is ambiguous if an argument is an array


def _is_loaded_by_path(spec: EnvSpec) -> bool:
    """Return whether the entry point is in a `path/file.py`, which registers the id again when a worker loads it."""
    target = spec.entry_point
    module = target.rpartition(":")[0] if isinstance(target, str) else getattr(target, "__module__", "")
    return "/" in module or "\\" in module
