"""Convert the contents of a file in an earlier format to the current one."""

import numpy as np

from qforest._core.arrays import Arrays


def migrate_format_1(agent_name: str, arrays: Arrays) -> None:
    """Add the arrays that format 2 introduced, with values under which the file behaves as it did."""
    arrays["policy.gap_scale"] = np.ones(1)
    if "agent.rows.x" in arrays:
        column_count = arrays["policy.columns.scale"].size
        arrays["agent.value_samples.values"] = np.zeros((column_count, 7))
        arrays["agent.value_samples.size"] = np.full(column_count, 7)  # a full sample marks the scaling as final
        arrays["agent.value_samples.varying_rows"] = np.zeros(column_count, np.int64)
    if agent_name == "forest-q":
        for name in ("progress.restart_row", "progress.restart_step", "rewards.best_length"):
            arrays[f"agent.{name}"] = np.zeros((), np.int64)
        for name in ("rewards.episode_return", "rewards.best_return"):
            arrays[f"agent.{name}"] = np.zeros(())
    if agent_name == "model-based" and "agent.allowed" in arrays:
        state_count = len(arrays["agent.allowed"])
        arrays["agent.model.starts"] = np.zeros(state_count, np.int64)  # unused, since gamma is set
        arrays["agent.model.has_varying_mask"] = np.zeros(state_count, np.bool_)


def migrate_statistics(arrays: Arrays) -> None:
    """Give a ForestQ agent empty values for the running statistics that it was saved without, and drop unused ones."""
    for key in ("agent.noise.target", "agent.noise.spread"):
        arrays.pop(key, None)
    for prefix in [key.removesuffix(".relevance.bends") for key in arrays if key.endswith(".relevance.bends")]:
        if (scores := arrays[f"{prefix}.relevance.bends"]).size:  # an empty array's shape is not bounded by the file
            arrays.setdefault(f"{prefix}.order.sample_counts", np.zeros(scores.shape[:1], np.int64))
            arrays.setdefault(f"{prefix}.order.mean_targets", np.zeros(scores.shape[:1]))
        arrays.setdefault("agent.rewards.unrewarded_step", np.zeros((), np.int64))
        arrays.setdefault(f"{prefix}.decay.sample_count", np.zeros((), np.int64))
        for name in ("log_rate", "shared_mean", "output_mean", "output_variance", "mean_squared_error"):
            arrays.setdefault(f"{prefix}.decay.{name}", np.zeros(()))
