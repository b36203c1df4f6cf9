"""Merge an environment's action masks into `info`, where agents and policy functions read them."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np

from qforest._core.arrays import Flags
from qforest._core.exceptions import QForestError
from qforest.envs.loading import Env, make_env_error
from qforest.spaces.actions import MASK_KEY, MASK_METHOD, ActionSpace
from qforest.spaces.introspection import describe_actions, has_mask_entry

type MaskMethod = Callable[[], Any]


def find_mask_method(env: Any) -> MaskMethod | None:
    """Return the outermost `action_masks` of an environment or its wrappers."""
    while not hasattr(env, MASK_METHOD) and isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        env = env.env
    return method if callable(method := getattr(env, MASK_METHOD, None)) else None


class MaskReader:
    """Reads the masks of one environment's current state. `method` is its `action_masks`, if it has one."""

    def __init__(self, actions: ActionSpace, method: MaskMethod | None) -> None:
        self.actions, self._method = actions, method
        self._method_mask: Any = None

    def read_mask(self, observation: Any, info: Any, terminated: bool = False, truncated: bool = False) -> Flags:
        """Return the allowed actions.

        sb3-contrib never calls `action_masks()` after an episode's last step, so it may be undefined there. It is
        called only after a truncation, for the bootstrap. Where it gives no mask, its previous one is used.
        """
        if self._method and not terminated:
            try:
                self._method_mask = self._method()
            except Exception as error:
                if not truncated:
                    raise make_env_error(error, f"in {MASK_METHOD}()") from error
        return self.actions.read_mask(info, observation, self._method_mask)


def expose_action_mask(env: Env) -> Env:
    """Return an environment whose `info` holds the whole mask: `env` itself, if it has no other source of masks."""
    if not isinstance(env, gymnasium.Env) or isinstance(env, _ActionMaskInfo):
        return env
    if not ((method := find_mask_method(env)) or has_mask_entry(env.observation_space)):
        return env
    try:
        actions = describe_actions(env)
    except QForestError:  # only a user's function can act in this action space, and it reads its own masks
        return env
    return _ActionMaskInfo(env, MaskReader(actions, method)) if len(actions.all_allowed) else env


class _ActionMaskInfo(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Sets `info["action_mask"]` to int8 flags in the layout of `all_allowed`, unless it allows the same actions."""

    has_mask_in_info = True  # a vector environment can query this in another process

    def __init__(self, env: Env, reader: MaskReader) -> None:
        super().__init__(env)
        self._reader = reader

    def reset(self, **kwargs: Any) -> Any:
        match result := self.env.reset(**kwargs):
            case (observation, Mapping() | None as info):
                return observation, self._add_mask(info, self._reader.read_mask(observation, info))
        return result  # malformed, which the caller reports

    def step(self, action: Any) -> Any:
        match result := self.env.step(action):
            case (observation, _, terminated, truncated, Mapping() | None as info):
                allowed = self._reader.read_mask(observation, info, terminated, truncated)
                return *result[:4], self._add_mask(info, allowed)
        return result

    def _add_mask(self, info: Mapping[str, Any] | None, allowed: Flags) -> Mapping[str, Any]:
        if info and MASK_KEY in info and np.array_equal(self._reader.actions.read_mask(info), allowed):
            return info
        return {**(info or {}), MASK_KEY: allowed.astype(np.int8)}
