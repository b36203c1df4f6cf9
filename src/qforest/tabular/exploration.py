"""Action selection for the tabular methods: ε-greedy, its decay schedules, and sampling from a stochastic policy."""

from qforest._core.arrays import Flags, Floats, Record
from qforest._core.jit import inline, noinline
from qforest._core.rng import sample_uniform
from qforest.spaces.action_selection import INVALID, sample_allowed_action, sample_greedy_action

_HARMONIC, _EXPONENTIAL = range(2)  # indices into the choices of `epsilon_decay`; the third is linear


@inline
def select_epsilon_greedy(stream: Record, values: Floats, mask: Flags, epsilon: float) -> int:
    """Return a random allowed action with probability `epsilon`, or else a greedy one, with random tie-breaking."""
    if sample_uniform(stream) < epsilon:
        return sample_allowed_action(stream, mask)
    return sample_greedy_action(stream, values, mask)


@inline
def compute_epsilon(settings: Record, episode_count: int) -> float:
    """Return ε after `episode_count` episodes.

    Only the harmonic decay is GLIE: greedy in the limit, with infinite exploration.
    """
    progress = episode_count / settings.epsilon_episodes
    if settings.epsilon_decay == _HARMONIC:
        factor = 1 / (1 + progress)
    elif settings.epsilon_decay == _EXPONENTIAL:
        factor = 0.5**progress
    else:
        factor = 1 - progress / 2
    return max(settings.epsilon, settings.epsilon_start * factor)


@noinline
def sample_weighted_action(stream: Record, weights: Floats, mask: Flags) -> int:
    """Return an allowed action with probability proportional to its weight, or INVALID if all such weights are 0."""
    total = 0.0
    for action in range(len(mask)):
        total += weights[action] * mask[action]
    remaining, selected = sample_uniform(stream) * total, INVALID
    for action in range(len(mask)):
        if remaining >= 0 and mask[action] and weights[action] > 0:
            remaining, selected = remaining - weights[action], action
    return selected
