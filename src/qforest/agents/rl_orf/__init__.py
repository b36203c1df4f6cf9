"""RL-ORF, the agent of Min and Elliott, "Q-learning with online random forests"."""

from typing import Any

import numpy as np

from qforest._core.arrays import Floats, Records
from qforest._core.exceptions import QForestError
from qforest._core.jit import make_record
from qforest._core.rng import make_stream
from qforest._core.storage import check_stored
from qforest.agents.forest_agent import ForestAgent
from qforest.agents.replay_buffer import make_replay_buffer
from qforest.agents.rl_orf.algorithm import PROGRESS_DTYPE, RLORFState, next_action, q_learning_step
from qforest.agents.rl_orf.settings import MIN_GAIN_FRACTION, RLORFSettings
from qforest.forest.frozen import FrozenForest, freeze_trees
from qforest.forest.online import check_online_forest, get_online_forest_arrays, make_online_forest, make_vote_buffer
from qforest.forest.online_learning import expand_trees
from qforest.forest.trees import make_leaf_cache
from qforest.spaces.actions import DiscreteActionSpace, require_discrete_actions
from qforest.spaces.columns import make_columns


class RLORF(ForestAgent[RLORFSettings]):
    """Q-learning with one online random forest per action (Min and Elliott).

    Parameters
    ----------
    env : str or gymnasium.Env, optional
        An environment, a Gymnasium id, `module:Name` or `path/file.py:Name`.
    seed : int, optional
        Fixes the whole run. By default a seed is drawn, and stored as `seed`.
    observation_space, action_space : gymnasium.Space, optional
        Pass both in place of `env` to call `act` and `observe` from your own loop.
    **settings
        Hyperparameters, one for each symbol of the paper. `qforest settings rl-orf` lists them.
    """

    name = "rl-orf"
    settings_type = RLORFSettings
    actions: DiscreteActionSpace

    def _initialize_state(self) -> None:
        require_discrete_actions(self.actions, "RL-ORF")
        settings, columns = self.settings, make_columns(self.observations.features)
        tree_count, capacity = self.actions.count * settings.expanded_size, settings.replay_capacity
        forest = make_online_forest(settings, tree_count, len(columns), len(columns), 1, self.seed)
        forest.options["initial_value"] = settings.initial_value
        if settings.min_gain is None:
            forest.settings["min_gain"] = MIN_GAIN_FRACTION
        if settings.ranges is not None:
            self._set_scaling(columns, np.array(settings.ranges))
            forest.ranges[:] = 0, 1
        warm_up = 0 if settings.ranges else settings.batch_size
        buffer = make_replay_buffer(capacity, columns, len(columns), self.actions.count, warm_up)
        leaf_cache = make_leaf_cache(tree_count, capacity, settings.memory_mb / 4)
        records = settings.to_record(), make_stream(self.seed, "agent"), make_record(PROGRESS_DTYPE)
        q_values, minibatch = np.zeros(self.actions.count), np.zeros(settings.batch_size, np.int64)
        state = RLORFState(*records, buffer, forest, leaf_cache, q_values, minibatch, make_vote_buffer(tree_count))
        self._bind_kernels(state, next_action, q_learning_step)

    def _set_scaling(self, columns: Records, ranges: Floats) -> None:
        """Scale each numeric column from its feature's range to [0, 1], the range of a one-hot column."""
        if len(ranges) != len(self.observations.features):
            raise QForestError(f"The setting ranges needs a pair for each of {self.observations}, got {len(ranges)}.")
        is_numeric = ~columns["is_level"]
        low, high = ranges[columns["feature"][is_numeric]].T
        columns["offset"][is_numeric], columns["scale"][is_numeric] = low, 1 / (high - low)

    def _on_episode_end(self) -> None:
        """Expand the ensembles after episode `expand_at` (Algorithm 1, lines 25 to 27)."""
        progress, expanded_size = self._state.progress, self.settings.expanded_size
        if self.episodes >= self.settings.expand_at and 0 < progress["ensemble_size"] < expanded_size:
            for start in range(0, self.actions.count * expanded_size, expanded_size):
                expand_trees(self._state.forest, start, start + progress["ensemble_size"], start + expanded_size)
            progress["ensemble_size"] = expanded_size

    def _freeze_forest(self) -> FrozenForest:
        """Return the trees in use, with constant leaves: each leaf's vote divided by the ensemble size."""
        trees, ensemble_size = self._state.forest.trees, max(self._state.progress["ensemble_size"], 1)
        used_trees = np.flatnonzero(np.arange(len(trees.sizes)) % self.settings.expanded_size < ensemble_size)
        frozen = freeze_trees(trees, used_trees, output_count=1, input_count=0)
        frozen.first_output[:] = used_trees // self.settings.expanded_size
        child, votes = frozen.trees.nodes["child"], frozen.trees.nodes["threshold"]
        leaf, tree = np.nonzero((child <= 0) & (np.arange(len(child))[:, None] < frozen.trees.sizes))
        frozen.intercepts[-child[leaf, tree], tree, 0] = votes[leaf, tree] / np.float64(ensemble_size)
        return frozen

    def _get_model_state(self, leaf_count: int, row_count: int) -> dict[str, Any]:
        forest_arrays = get_online_forest_arrays(self._state.forest, leaf_count)
        return {"stream": self._state.stream, "progress": self._state.progress, "forest": forest_arrays}

    def _validate_model_state(self, leaf_count: int) -> None:
        check_online_forest(self._state.forest, leaf_count)
        size, valid_sizes = self._state.progress["ensemble_size"], (0, self.settings.trees, self.settings.expanded_size)
        check_stored(size in valid_sizes, f"agent.progress.trees must be one of {valid_sizes}, got {size}")
