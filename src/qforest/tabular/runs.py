"""Independent runs of one tabular method on one MDP, for averaged learning curves."""

import math
from typing import Any, NamedTuple

import numpy as np

from qforest._core.arrays import Floats, Ints
from qforest._core.exceptions import validate_count
from qforest._core.rng import make_stream, make_streams
from qforest.tabular.learner import SETTINGS_TYPES, Method, get_value_estimates, make_learner
from qforest.tabular.mdp import FiniteMDP
from qforest.tabular.simulator import TabularSimulator


class TabularRuns(NamedTuple):
    """The result of `repeat`."""

    returns: Floats  # [run, episode]
    lengths: Ints  # [run, episode]
    tables: Floats  # [run, snapshot, state, action], from before the first episode to after the last


def repeat(
    method: Method,
    mdp: FiniteMDP,
    *,
    runs: int,
    episodes: int,
    seed: int = 0,
    snapshot_every: int | None = None,
    gamma: float = 1.0,
    **settings: Any,
) -> TabularRuns:
    """Train from scratch `runs` times, and return each episode's return and length, and snapshots of the value table.

    Parameters
    ----------
    method
        The algorithm. A prediction method evaluates the uniform random policy, in a table with one column.
    mdp
        The MDP. There is no time limit, so its episodes must terminate.
    runs, episodes
        The number of independent runs, and of episodes in each.
    seed
        Run i gets the same random streams for every method (common random numbers).
    snapshot_every
        The number of episodes between snapshots. By default, only the initial and final tables are kept.
    gamma
        The discount factor, in [0, 1].
    **settings
        The method's other hyperparameters, such as `alpha` and `epsilon`.
    """
    runs, episodes = validate_count("runs", runs, 1), validate_count("episodes", episodes, 1)
    interval = episodes if snapshot_every is None else validate_count("snapshot_every", snapshot_every, 1)
    config = SETTINGS_TYPES[method].from_mapping({"gamma": gamma, **settings})
    state_count = mdp.observation_indices.max() + 1
    learner = make_learner(method, config, state_count, len(mdp.actions), validate_count("seed", seed))
    env_stream = make_stream(seed, "world")
    simulator = TabularSimulator(learner, mdp, None, env_stream)
    returns, lengths = np.zeros((runs, episodes)), np.zeros((runs, episodes), np.int64)
    tables = np.full((runs, math.ceil(episodes / interval) + 1, *learner.table.values.shape), config.initial_value)

    for run, rng_states in enumerate(make_streams(seed, "runs", 2 * runs)["state"].reshape(runs, 2)):
        learner.stream["state"], env_stream["state"] = rng_states
        learner.progress["episode_count"] = episode = 0
        for table in (learner.table, learner.second_table):
            table.values[:], table.update_counts[:] = config.initial_value, 0
        for statistics in learner.model:
            statistics[:] = 0
        for snapshot in range(1, tables.shape[1]):
            while remaining := min(snapshot * interval, episodes) - episode:
                result = simulator.run_steps(math.inf, remaining)
                batch = slice(episode, episode + len(result.returns))
                returns[run, batch], lengths[run, batch], episode = result.returns, result.lengths, batch.stop
            tables[run, snapshot] = get_value_estimates(learner)
    return TabularRuns(returns, lengths, tables)
