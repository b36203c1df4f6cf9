"""Register the built-in environments with Gymnasium, without importing it."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_WINDY_GRIDWORLD = "qforest.tabular.problems:windy_gridworld"

# The entry point and its keyword arguments, by id.
BUILTIN_ENVS: dict[str, tuple[str, dict[str, Any]]] = {
    "qforest/Inventory-v0": ("qforest.envs.inventory:Inventory", {}),
    "qforest/Maintenance-v0": ("qforest.envs.maintenance:Maintenance", {}),
    "qforest/Admission-v0": ("qforest.envs.admission:Admission", {}),
    "qforest/Pricing-v0": ("qforest.envs.pricing:Pricing", {}),
    "qforest/Dispatch-v0": ("qforest.envs.dispatch:Dispatch", {}),
    "qforest/Replenishment-v0": ("qforest.envs.replenishment:Replenishment", {}),
    "qforest/HVAC-v0": ("qforest.envs.hvac:HVAC", {}),
    "qforest/Staffing-v0": ("qforest.envs.staffing:Staffing", {}),
    "qforest/RandomWalk-v0": ("qforest.tabular.problems:random_walk", {}),
    "qforest/TwoDoors-v0": ("qforest.tabular.problems:two_doors", {}),
    "qforest/WindyGridworld-v0": (_WINDY_GRIDWORLD, {}),
    "qforest/WindyGridworldKing-v0": (_WINDY_GRIDWORLD, {"moves": "king"}),
    "qforest/WindyGridworldStochastic-v0": (_WINDY_GRIDWORLD, {"moves": "king", "gusts": True}),
    "qforest/CliffWalking-v0": ("qforest.tabular.problems:cliff_walking", {}),
    "qforest/CliffWalkingBook-v0": ("qforest.tabular.problems:cliff_walking", {"fall_ends": False}),
    "qforest/MaximisationBias-v0": ("qforest.tabular.problems:maximisation_bias", {}),
    "qforest/Blackjack-v0": ("qforest.tabular.mdp:Blackjack", {}),
}


def register_with_gymnasium() -> None:
    """Register the ids now, or through an import hook once Gymnasium is imported. It has no plugin mechanism."""
    if "gymnasium" in sys.modules:
        _register_envs(sys.modules["gymnasium"])
    else:
        sys.meta_path.insert(0, _RegistrationHook())


def _register_envs(gymnasium: ModuleType) -> None:
    for env_id, (entry_point, kwargs) in BUILTIN_ENVS.items():
        if env_id not in gymnasium.registry:
            gymnasium.register(env_id, entry_point, kwargs=kwargs)


class _RegistrationHook:
    """A meta path finder that wraps the loader of `gymnasium`, to register the ids after it has executed."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "gymnasium":
            return None
        later_finders: list[Any] = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later_finders)))
        exec_module = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            exec_module(module)
            _register_envs(sys.modules["gymnasium"])

        spec.loader.exec_module = execute_and_register
        return spec
