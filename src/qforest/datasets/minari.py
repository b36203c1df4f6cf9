"""Read a Minari dataset, given as an object, a directory or a local id, into an `OfflineDataset`."""

import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from qforest._core.arrays import Floats
from qforest._core.exceptions import MAX_ABS_REWARD, QForestError, make_missing_extra_error
from qforest.datasets.dataset import NO_ACTION, ColumnRole, OfflineDataset
from qforest.spaces.actions import MASK_KEY, DiscreteActionSpace, require_discrete_actions
from qforest.spaces.introspection import describe_spaces
from qforest.spaces.observations import ObservationSpace


def is_minari(source: Any) -> bool:
    """Return whether `source` is a Minari dataset, its directory, or its id."""
    if not isinstance(source, str | os.PathLike):
        return hasattr(source, "iterate_episodes")
    path = Path(source).expanduser()
    return _find_data_directory(path) is not None or (not path.exists() and bool(re.search(r"-v\d+$", path.name)))


def read_minari(source: Any) -> OfflineDataset:
    """Return the nonempty episodes of a `source` for which `is_minari` holds."""
    try:
        minari_data = source if hasattr(source, "iterate_episodes") else _open_dataset(Path(source).expanduser())
        observations, described_actions = describe_spaces(minari_data)
        actions = require_discrete_actions(described_actions, "Offline RL")
        episodes = [_read_episode(data, observations, actions) for data in minari_data.iterate_episodes() if len(data)]
    except ImportError as error:
        # Minari replaces the error for a missing storage package with one that has no `name`.
        module = error.name or getattr(error.__context__, "name", None) or "minari"
        if (package := module.partition(".")[0]) in ("minari", "h5py"):
            raise make_missing_extra_error("Reading a Minari dataset", "minari") from None
        raise QForestError(f"Reading the Minari dataset {source} needs the package {package}: {error}") from None
    except (OSError, LookupError, ValueError, AssertionError) as error:
        raise QForestError(f"Cannot read the Minari dataset {source}: {error}") from None
    if not episodes:
        raise QForestError("The Minari dataset has no steps.")
    features, indices, rewards, terminated, is_first, masks = map(np.concatenate, zip(*episodes, strict=True))
    if not (is_valid := np.isfinite(features).all(axis=1) & (abs(rewards) <= MAX_ABS_REWARD)).all():
        row = is_valid.argmin()
        reason = observations.get_validation_error(features[row]) or f"a reward is {rewards[row]}"
        raise QForestError(f"In episode {is_first[: row + 1].sum() - 1} of the Minari dataset, {reason}.")
    arrays = features, indices, rewards, terminated, is_first, None if masks.all() else masks
    roles = tuple(ColumnRole(name, "number") for name in observations.names)
    dataset = OfflineDataset(observations, actions, *arrays, column_roles=roles)
    dataset.check_learnable()
    return dataset


def _find_data_directory(path: Path) -> Path | None:
    return next((root for root in (path / "data", path) if (root / "metadata.json").is_file()), None)


def _open_dataset(path: Path) -> Any:
    import minari.storage

    directory = _find_data_directory(path) or _find_data_directory(minari.storage.get_dataset_path() / path)
    if directory is None:
        raise QForestError(f"There is no file or local Minari dataset named {path}. Try: minari download {path}")
    if not {"observation_space", "action_space"} <= set(json.loads((directory / "metadata.json").read_bytes())):
        raise ValueError("it does not list its spaces, and Minari would run the code that it names to find them.")
    return minari.MinariDataset(directory)


def _read_episode(episode: Any, observations: ObservationSpace, actions: DiscreteActionSpace) -> tuple[Any, ...]:
    """Return the arrays of an `OfflineDataset`. The final observation gets a row only if the episode was truncated."""
    is_terminated = bool(episode.terminations[-1])
    rows = np.arange(len(episode) + (not is_terminated))
    features = np.hstack([_read_observation_part(episode.observations, part.path) for part in observations.parts])
    components = np.asarray(episode.actions, np.int64).reshape(len(episode), -1) - actions.starts
    indices = np.append(np.ravel_multi_index(tuple(components.T), actions.sizes), NO_ACTION)
    rewards = np.append(np.asarray(episode.rewards, np.float64), 0)
    masks = np.ones((len(rows), actions.count), np.bool_)
    for batch in (episode.infos, episode.observations):
        if isinstance(batch, dict) and len(batch.get(MASK_KEY, ())) == len(episode) + 1:
            masks &= np.array([actions.read_mask({MASK_KEY: mask}) for mask in batch[MASK_KEY][: len(rows)]])
    masks[~masks.any(axis=1)] = True  # a final observation may allow nothing
    return features[rows], indices[rows], rewards[rows], (rows == rows[-1]) & is_terminated, rows == 0, masks


def _read_observation_part(batch: Any, path: tuple[Any, ...]) -> Floats:
    for key in path:
        batch = batch[key]
    return np.asarray(batch, np.float64).reshape(len(batch), -1)
