"""Hypothesis strategies for random finite MDPs, with the dense arrays from which NumPy computes reference values."""

from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

from qforest import FiniteMDP


class RandomProblem(NamedTuple):
    mdp: FiniteMDP
    probabilities: np.ndarray  # [state, action, next_state], without the terminal state, which has the last index
    rewards: np.ndarray
    allowed: np.ndarray
    rng: np.random.Generator

    def evaluate_policy(self, policy, gamma):
        """Return V of the nonterminal states by a dense linear solve."""
        policy = policy[: len(self.rewards)]
        chain = np.einsum("sa,sat->st", policy, self.probabilities)
        return np.linalg.solve(np.eye(len(chain)) - gamma * chain, (policy * self.rewards).sum(axis=1))

    def sample_policy(self):
        weights = self.rng.random(self.mdp.allowed.shape) * self.mdp.allowed
        return weights / weights.sum(axis=1, keepdims=True).clip(min=1e-300)


def make_random_problem(seed, state_count, action_count, min_termination, integer_rewards=False):
    """Return a problem whose actions terminate with probability at least `min_termination`, or never if it is None."""
    rng = np.random.default_rng(seed)
    shape = state_count + 1, action_count, state_count + 1
    weights = rng.random(shape) * (rng.random(shape) < (0.1 if integer_rewards else 0.4))
    required_successors = rng.integers(state_count + (min_termination is not None), size=shape[:2])
    np.put_along_axis(weights, required_successors[..., None], 1, axis=2)
    weights[..., -1] *= min_termination is not None
    probabilities = weights / weights.sum(axis=2, keepdims=True) * (1 - (min_termination or 0))
    probabilities[..., -1] += min_termination or 0
    rewards = rng.choice([-2.0, -1, 0, 0, 0, 1], shape[:2]) if integer_rewards else rng.normal(size=shape[:2])
    allowed = rng.random(shape[:2]) < 0.7
    allowed[np.arange(state_count + 1), rng.integers(action_count, size=state_count + 1)] = True
    mdp = FiniteMDP.from_arrays(probabilities, rewards, terminal=[state_count], allowed=allowed)
    return RandomProblem(mdp, probabilities[:-1, :, :-1], rewards[:-1], allowed[:-1], rng)


SEEDS = st.integers(0, 2**32)


@st.composite
def draw_problem_and_gamma(draw):
    gamma = draw(st.sampled_from([0, 0.5, 0.9, 0.99, 1]))
    min_termination = draw(st.sampled_from([0.05] if gamma == 1 else [None, 0, 0.05]))
    return make_random_problem(draw(SEEDS), draw(st.integers(1, 12)), draw(st.integers(1, 4)), min_termination), gamma
