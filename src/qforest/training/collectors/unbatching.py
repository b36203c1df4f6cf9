"""Split a vector environment's batches into an observation and an action mask for each sub-environment."""

import copy
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from gymnasium.vector.utils import iterate

from qforest.envs.loading import VectorEnv
from qforest.envs.masking import MaskMethod, MaskReader, find_mask_method
from qforest.spaces.actions import MASK_KEY, MASK_METHOD, ActionSpace


class Unbatcher:
    """`load_batch` takes the result of each `reset` and `step`. The other methods return one `(observation, info)`."""

    def __init__(self, env: VectorEnv, actions: ActionSpace) -> None:
        self._observation_space, self._actions = env.observation_space, actions
        self._has_components = not isinstance(env.single_action_space, spaces.Discrete)
        self._method_masks: Any = None  # of the whole batch
        self._readers = [MaskReader(self._actions, method) for method in self._find_mask_methods(env)]

    def load_batch(self, observations: Any, infos: Mapping[str, Any]) -> None:
        self._observations = list(iterate(self._observation_space, copy.deepcopy(observations)))
        self._infos, self._method_masks = infos, None

    def read_state(self, index: int, terminated: bool = False, truncated: bool = False) -> tuple[Any, Any]:
        return self._add_mask(index, self._observations[index], self._infos, terminated, truncated)

    def read_final_state(self, index: int) -> tuple[Any, Any]:
        """Return the final state of a sub-environment that was reset in the same step.

        `action_masks()` is not called, because it already describes the new episode.
        """
        return self._add_mask(index, self._infos["final_obs"][index], self._infos["final_info"], True, False)

    def _add_mask(self, index: int, observation: Any, infos: Any, terminated: bool, truncated: bool) -> tuple[Any, Any]:
        if isinstance(infos, list):  # from DictInfoToList
            info = infos[index]
        else:  # an episode's metrics are in its last info
            keys = infos if terminated or truncated else [MASK_KEY]
            info = {key: self._select_entry(infos, key, index) for key in keys if _has_entry(infos, key, index)}
        mask = self._readers[index].read_mask(observation, info, terminated, truncated)
        entries = {key: value for key, value in info.items() if key != MASK_KEY}
        return observation, entries if mask is self._actions.all_allowed else entries | {MASK_KEY: mask}

    def _select_entry(self, infos: Mapping[str, Any], key: str, index: int) -> Any:
        """Return one sub-environment's value for `key`. A value that is not batched is returned as it is."""
        if key == MASK_KEY:
            return self._select_mask(infos[key], index)
        return infos[key][index] if isinstance(infos[key], np.ndarray) and infos[key].ndim else infos[key]

    def _select_mask(self, masks: Any, index: int) -> Any:
        """Return one sub-environment's mask. A dict or a tuple holds a batch per component, as its space would."""
        if isinstance(masks, Mapping):
            return {key: self._select_mask(masks[key], index) for key in masks if _has_entry(masks, key, index)}
        if isinstance(masks, tuple) and self._has_components:
            return tuple(self._select_mask(component, index) for component in masks)
        return None if masks is None else masks[index]

    def _find_mask_methods(self, env: VectorEnv) -> list[MaskMethod | None]:
        base_env: Any = env.unwrapped
        if not (batch_method := find_mask_method(env)):
            if isinstance(base_env, SyncVectorEnv):
                return list(map(find_mask_method, base_env.envs))
            if not (_has_attribute(base_env, MASK_METHOD) and not _has_attribute(base_env, "has_mask_in_info")):
                return [None] * env.num_envs
            batch_method = functools.partial(base_env.call, MASK_METHOD)
        return [functools.partial(self._get_method_mask, batch_method, index) for index in range(env.num_envs)]

    def _get_method_mask(self, batch_method: MaskMethod, index: int) -> Any:
        if self._method_masks is None:
            self._method_masks = batch_method()
        masks = self._method_masks
        return self._select_mask(masks, index) if isinstance(masks, Mapping) else masks[index]


def _has_entry(infos: Mapping[str, Any], key: str, index: int) -> bool:
    """Return whether sub-environment `index` has a value for `key`. Gymnasium batches that flag under `_key`."""
    is_flag = key.startswith("_") and key[1:] in infos
    return key in infos and not is_flag and (f"_{key}" not in infos or bool(infos[f"_{key}"][index]))


def _has_attribute(env: Any, name: str) -> bool:
    """Return whether every sub-environment has `name`. Calling a missing attribute would terminate the workers."""
    return hasattr(env, "call") and all(env.call("has_wrapper_attr", name))
