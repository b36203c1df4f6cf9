"""Pretraining: convert a log to transitions in the spaces of an online agent."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from qforest._core.arrays import Flags, Floats
from qforest._core.exceptions import QForestError
from qforest.datasets.dataset import OfflineDataset
from qforest.datasets.layout import DatasetLayout
from qforest.datasets.minari import is_minari
from qforest.datasets.reading import read_dataset
from qforest.spaces.actions import MAX_ACTIONS, ActionSpace, DiscreteActionSpace
from qforest.spaces.alignment import convert_feature_value, match_actions
from qforest.spaces.observations import Feature, ObservationSpace
from qforest.tables.normalization import make_name_key

_UNUSED_OPTIONS = "features", "propensity", "weight"  # the agent has its own features, and weights no transition


class LoggedTransition(NamedTuple):
    features: Floats
    action_mask: Flags
    action: int
    reward: float
    next_features: Floats
    next_action_mask: Flags
    terminated: bool
    truncated: bool


def read_transitions(
    source: Any, options: Mapping[str, Any], observations: ObservationSpace, actions: ActionSpace
) -> Iterator[LoggedTransition]:
    """Return the log's transitions in an agent's `observations` and `actions`. All are validated before the first.

    `options` are the fields of `DatasetLayout`, except those of `_UNUSED_OPTIONS`.
    """
    if not isinstance(actions, DiscreteActionSpace):
        raise QForestError(
            f"learn_from requires a Discrete, MultiDiscrete or MultiBinary space of at most {MAX_ACTIONS:,} joint "
            f"actions, got {actions}. Train this agent on its environment, with learn."
        )
    layout = DatasetLayout.from_options(options, _UNUSED_OPTIONS)
    dataset = read_dataset(
        source, layout if is_minari(source) else dataclasses.replace(layout, features=observations.names)
    )
    if dataset.action_bins:
        raise QForestError(f"learn_from requires discrete actions, and {dataset.action_bins.name} is continuous.")
    features, action_map = _align_features(dataset, observations), match_actions(dataset.actions, actions)
    masks = np.full((len(dataset), actions.count), dataset.logged_masks is None)  # for actions that the log lacks
    masks[:, action_map] = dataset.action_masks
    truncated = ~dataset.terminated & ~np.roll(dataset.is_transition, -1)

    def get_transition(row: int) -> LoggedTransition:
        terminated = bool(dataset.terminated[row])
        action, next_row = int(action_map[dataset.action_indices[row]]), row + (not terminated)
        outcome = float(dataset.rewards[row]), features[next_row], masks[next_row], terminated, bool(truncated[row])
        return LoggedTransition(features[row], masks[row], action, *outcome)

    return map(get_transition, np.flatnonzero(dataset.is_transition).tolist())


def _align_features(dataset: OfflineDataset, observations: ObservationSpace) -> Floats:
    """Return the features in the order and codes of `observations`: by name for a table, by position for Minari."""
    columns = list(zip(dataset.features.T, dataset.observations.features, strict=True))
    if dataset.actions.choices:
        by_name = {make_name_key(feature.name): (values, feature) for values, feature in columns}
        if blank_names := [name for name in observations.names if make_name_key(name) not in by_name]:
            raise QForestError(f"The log's column {blank_names[0]} is blank, and the agent needs it.")
        columns = [by_name[make_name_key(name)] for name in observations.names]
    elif dataset.observations.parts != observations.parts:
        raise QForestError(f"The dataset has {dataset.observations}, but the agent has {observations}.")
    pairs = zip(columns, observations.features, strict=True)
    return np.column_stack([_convert_values(values, source, target) for (values, source), target in pairs])


def _convert_values(values: Floats, source: Feature, target: Feature) -> Floats:
    if source.may_be_blank:
        raise QForestError(f"The log's column {source.name} has blanks, which an agent does not accept. Fill them in.")
    if not (source.levels or target.codes):
        return values
    distinct, indices = np.unique(values, return_inverse=True)
    codes = [convert_feature_value(value, source, target) for value in distinct.tolist()]
    if reason := next(filter(None, map(target.get_validation_error, codes)), None):
        raise QForestError(f"In the log, {reason}.")
    return np.array(codes)[indices]
