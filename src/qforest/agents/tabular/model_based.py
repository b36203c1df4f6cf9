"""The certainty-equivalence agent, which `qforest train` selects for a problem with few states."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.sparse import csr_array, diags_array

from qforest._core.arrays import Arrays, Floats, Ints, Records
from qforest._core.exceptions import MAX_ABS_REWARD
from qforest._core.storage import MAX_STORED_COUNT, check_stored, flatten_state, is_in_range, restore_state
from qforest.agents.tabular.base import TabularAgent
from qforest.forest.frozen import FrozenForest
from qforest.tabular.bellman import BellmanOperator
from qforest.tabular.learner import Method
from qforest.tabular.outcomes import Labels
from qforest.tabular.planning import run_policy_iteration
from qforest.tabular.settings import DEFAULT_GAMMA, ModelBasedSettings
from qforest.tabular.smoothing import compute_posterior_means, estimate_prior_count
from qforest.tabular.state_indexing import freeze_table

_MAX_GAMMA = 0.999_999  # a model from few steps may contain a cycle with positive reward
_CANDIDATE_GAMMAS = DEFAULT_GAMMA, 0.999, 0.9999, _MAX_GAMMA, 0.9, 0.7  # ties go to the earliest
# With no time limit, the horizon is this multiple of the longest episode's length, within these bounds in steps.
_HORIZON_FACTOR, _MIN_HORIZON, _MAX_HORIZON = 10, 1_000, 20_000
_MIN_PROBABILITY = 1e-12


class ModelBased(TabularAgent[ModelBasedSettings]):
    """Tabular certainty equivalence: it estimates a model from transition counts, and solves it.

    See Sutton and Barto, section 6.3. Its behavior policy follows Q-learning half the time, and otherwise seeks the
    least visited state-action pairs. Q-learning's own values lag in rarely updated entries, and with long episodes
    that lag misranks the actions for millions of steps.

    Policies are evaluated by their undiscounted return. So unless `gamma` is set, it solves the model for several
    discount factors, and keeps the policy with the highest undiscounted return in the model.

    Parameters
    ----------
    env, seed, observation_space, action_space
        As for `Agent`. Observations must be discrete.
    **settings
        Hyperparameters. `qforest settings model-based` lists them.
    """

    name = "model-based"
    method = Method.MODEL_BASED
    settings_type = ModelBasedSettings
    min_evaluation_interval = 50_000  # `policy` solves the model

    @property
    def q(self) -> Floats:
        """The model's optimal action values, indexed [state, action]. An action that was never taken has −∞.

        The model cannot express a mask that varies within a state. With such a mask, these are Q-learning's values.
        """
        table = self._learner.table
        values = table.values if self._learner.model.has_varying_mask.any() else self._solve_model()
        return np.where(table.update_counts > 0, values, -np.inf)

    def _solve_model(self) -> Floats:
        """Return the optimal action values for the candidate discount factor with the best undiscounted return."""
        gammas = _CANDIDATE_GAMMAS if self.settings.gamma is None else [min(self.settings.gamma, _MAX_GAMMA)]
        best_return, best_q = -np.inf, self._learner.table.values
        evaluated_actions: Ints = np.empty(0, np.intp)
        for operator in self._build_operators(gammas):
            q = operator.compute_q(run_policy_iteration(operator).values)
            if not np.array_equal(actions := q.argmax(axis=1), evaluated_actions):
                mean_return = self._compute_return(operator.restrict_to_actions(actions)) if len(gammas) > 1 else 0.0
                if mean_return > best_return and not math.isclose(mean_return, best_return):
                    best_return, best_q = mean_return, q
                evaluated_actions = actions
        return best_q

    def _build_operators(self, gammas: Sequence[float]) -> Iterator[BellmanOperator]:
        """Yield the empirical model's Bellman operator for each discount factor in `gammas`."""
        model, visits = self._learner.model, self._learner.table.update_counts
        counts = csr_array(model.transition_counts.reshape(visits.size, -1))
        prior_count = estimate_prior_count(counts, visits.shape[1])
        outcomes = compute_posterior_means(counts, visits, prior_count)
        reward_sums = csr_array((model.mean_rewards * visits).reshape(-1, 1))
        mean_rewards = compute_posterior_means(reward_sums, visits, prior_count).toarray().reshape(visits.shape)
        is_unvisited, states = ~visits.any(axis=1, keepdims=True), Labels("state", range(len(visits)))
        can_terminate = is_unvisited | (outcomes[:, -1].toarray().reshape(visits.shape) > 0)
        for gamma in gammas:
            min_value = model.mean_rewards.min(initial=0) / (1 - gamma)  # so that the policy avoids unvisited states
            rewards = np.where(visits > 0, mean_rewards, np.where(is_unvisited, min_value, -np.inf))
            yield BellmanOperator(rewards, outcomes[:, :-1], can_terminate, gamma, states)

    def _compute_return(self, chain: BellmanOperator) -> float:
        """Return the expected undiscounted return of `chain` from the counted start states, within the time limit."""
        model, max_length = self._learner.model, int(self.history.lengths.max(initial=0))
        has_time_limit = self.episodes > model.transition_counts[..., -1].sum()
        step_count = max_length if has_time_limit else max(_HORIZON_FACTOR * max_length, _MIN_HORIZON)
        is_unvisited, rewards = ~self._learner.table.update_counts.any(axis=1), chain.rewards[:, 0].copy()
        rewards[is_unvisited] = model.mean_rewards.min(initial=0)
        transitions = (chain.transition_matrix + diags_array(is_unvisited.astype(np.float64))).T.tocsr()
        probabilities, total = model.start_counts / max(int(model.start_counts.sum()), 1), 0.0
        for _ in range(min(step_count, _MAX_HORIZON)):
            total += float(probabilities @ rewards)
            if not (probabilities := transitions @ probabilities).max() > _MIN_PROBABILITY:
                break
        return total

    def _freeze_values(self) -> tuple[Records, FrozenForest]:
        q = self.q
        return freeze_table(self.observations, q, np.isinf(q))

    def get_state_arrays(self) -> Arrays:
        counts = self._learner.model.transition_counts.ravel()
        indices = np.flatnonzero(counts)
        return super().get_state_arrays() | flatten_state(
            self._get_model_state(indices, counts[indices]), "agent.model"
        )

    def load_state_arrays(self, saved: Arrays) -> None:
        super().load_state_arrays(saved)
        counts, rewards, _, start_counts, _ = self._learner.model
        indices, values = np.zeros((2, len(saved["agent.model.entries"])), np.int64)
        restore_state(self._get_model_state(indices, values), "agent.model", saved)
        for name, array, low, high in (
            ("starts", start_counts, 0, MAX_STORED_COUNT // len(start_counts)),
            ("entries", indices, 0, counts.size - 1),
            ("counts", values, 1, self.steps),
            ("rewards", rewards, -MAX_ABS_REWARD, MAX_ABS_REWARD),
        ):
            check_stored(is_in_range(array, low, high), f"agent.model.{name} must be in [{low}, {high}]")
        counts.ravel()[indices] = values
        is_consistent = np.array_equal(counts.sum(axis=2), self._learner.table.update_counts)
        check_stored(is_consistent, "agent.model.counts does not match agent.table.updates")

    def _get_model_state(self, indices: Ints, counts: Ints) -> Arrays:
        """Return the model's arrays by stored key. Transition counts are sparse: flat `indices` and their `counts`."""
        keys = "entries", "counts", "rewards", "novelty", "starts", "has_varying_mask"
        return dict(zip(keys, (indices, counts, *self._learner.model[1:]), strict=True))
