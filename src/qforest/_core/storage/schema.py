"""Every key that a `.qf` file or a pickled estimator stores, and the Python attribute that each one is read from.

Stored keys never change. To rename an attribute, change only the right side of its `key=attribute` entry.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from qforest._core.arrays import Arrays

# A stored key is a dotted path. Each entry maps one or more path components to the components that may follow them:
# `key` if the attribute has the same name, and else `key=attribute`. docs/files.md describes the values.
_SCHEMA = {
    # The JSON header
    "observations": "parts features",
    "parts": "path shape",
    "features": "name codes levels may_be_blank is_coded",
    "actions": "sizes starts shape dtype binary names choices component_names",
    "factored_actions": "action_parts=parts components",
    "action_parts": "path shape dtype binary",
    "components": "name low high is_discrete",
    "origin": "agent seed steps env uses_masks masked_actions has_prior",
    # The top-level groups of arrays
    "policy": "columns forest guards gap_scale item_columns stage_starts grid_size",
    "history": "returns lengths steps forgotten metrics",
    "estimator": "forest tally columns value_samples target",
    "agent": "stream cursor rows columns first_features value_samples forest progress rewards noise greedy residuals"
    " relevance allowed table second worlds_stream model item_table item_inputs order decay stages prior prior_weight",
    # Random streams, feature scaling and support bounds
    "stream worlds_stream bag_streams test_streams": "state",
    "columns target": "feature is_discrete is_level may_be_blank is_flag=is_missing_indicator low high offset scale",
    "value_samples": "values size varying_rows=varying_row_count",
    "guards": "mixes=projections least=column_min most=column_max low=action_min high=action_max",
    # Forests: frozen, linear and online
    "forest prior": "trees first_output inputs intercepts slopes leaves moments members stream ranges style",
    "trees": "nodes sizes",
    "nodes": "child first second mix threshold",
    "leaves": "growth models averages",
    "growth": "seen=sample_count due=min_samples_split sample=reservoir",
    "members": "ages mistakes=error_counts errors=oob_errors min_gains bag_streams test_streams",
    "style": "reach=max_interpolation grace=grace_period inherits_votes=has_inherited_votes initial_value"
    " unit=gain_scale tolerance=error_tolerance",
    # The replay buffer
    "cursor": "rows=row_count steps=step_count episodes=episode_count mid_episode=is_mid_episode",
    "rows": "x allowed=action_masks steps=transitions",
    "steps": "action outcome reward",
    # ForestQ and RL-ORF
    "progress": "grown_rows=processed_row_count learned_steps=last_train_step averaged_steps=last_average_step"
    " earlier_episodes restart_row restart_step"
    " trees=ensemble_size reward_sizes=absolute_reward_sum ranged_rows=scanned_row_count",
    "rewards": "least=min_reward most=max_reward blind_steps=constant_reward_steps terminations=termination_count"
    " length=mean_length episode_steps episode_return best_return best_length unrewarded_step",
    "noise": "rows=sample_count error=mean_absolute_error",
    "relevance": "counts means variances jumps=mean_squared_differences distances=mean_absolute_deviations"
    " bends=curvature_scores agreements=score_sums energies=score_variances odds=cumulative_weights",
    "order": "sample_counts mean_targets",
    "decay": "sample_count log_rate shared_mean output_mean output_variance mean_squared_error",
    "stages": "forest greedy residuals relevance order decay prior",  # a list, so an index follows it
    "item_table": "item_columns is_declared",
    # Tabular agents
    "table second": "values updates=update_counts",
    "model": "entries counts rewards novelty starts has_varying_mask",
    # The scikit-learn estimators
    "tally": "outputs=output_count rows=row_count planned_rows=planned_row_count is_eta_free=is_eta_adaptive"
    " target_mean target_variance oob_rows=oob_row_count oob_loss",
}
_ATTRIBUTES = {
    parent: {entry.partition("=")[0]: entry.rpartition("=")[2] for entry in entries.split()}
    for parents, entries in _SCHEMA.items()
    for parent in parents.split()
}


def flatten_state(state: Any, prefix: str) -> Arrays:
    """Return writable views of the plain arrays in nested lists, dicts, named tuples and records, by stored key.

    The keys of a dict are stored keys, and the fields of a named tuple or a record are attributes. One that is not in
    the schema raises LookupError.
    """
    if isinstance(state, list):
        parts = (flatten_state(part, f"{prefix}.{index}") for index, part in enumerate(state))
        return {key: array for part in parts for key, array in part.items()}
    if isinstance(state, tuple):
        state = state._asdict()  # type: ignore[attr-defined]
    elif not isinstance(state, dict):
        if not state.dtype.names:
            return {prefix: state}
        state = {field: np.asarray(state)[field] for field in state.dtype.names}
    arrays: Arrays = {}
    for name, part in state.items():
        arrays |= flatten_state(part, f"{prefix}.{_get_key(prefix, name)}")
    return arrays


def encode_header(value: Any, prefix: str) -> Any:
    """Return `value` with each dataclass in it converted to a dict by stored key."""
    if isinstance(value, tuple):
        return [encode_header(item, prefix) for item in value]
    if not dataclasses.is_dataclass(value):
        return value
    keys = {field.name: _get_key(prefix, field.name) for field in dataclasses.fields(value)}
    return {key: encode_header(getattr(value, name), f"{prefix}.{key}") for name, key in keys.items()}


def decode_header(value: Any, key: str, classes: Mapping[str, type]) -> Any:
    """Invert `encode_header`. `classes` maps a stored key, without its prefix, to the dataclass that it holds."""
    if isinstance(value, list):
        return tuple(decode_header(item, key, classes) for item in value)
    if key not in classes:
        return value
    return classes[key](**{_ATTRIBUTES[key][name]: decode_header(item, name, classes) for name, item in value.items()})


def _get_key(prefix: str, name: str) -> str:
    """Return the component that follows `prefix` in the stored key of `name`, which is an attribute or a key."""
    for key, attribute in _ATTRIBUTES.get(prefix.rstrip(".0123456789").rpartition(".")[2], {}).items():
        if name in (key, attribute):
            return key
    raise LookupError(f"{prefix}.{name} has no stored key. Add it to {__name__}.")
