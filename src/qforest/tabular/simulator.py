"""The compiled loop, which trains a tabular learner on samples from a FiniteMDP without leaving native code."""

from typing import NamedTuple

import numpy as np

from qforest._core.arrays import Floats, Ints, Record, Records
from qforest._core.jit import Handle, bind_kernel, inline, kernel, make_record
from qforest._core.rng import sample_normal, sample_uniform
from qforest.tabular.learner import Method, TabularLearner, discard_episode, select_action, update_learner
from qforest.tabular.mdp import FiniteMDP
from qforest.tabular.rules import TabularTransition

_OUTCOME_DTYPE = np.dtype(
    [
        ("cdf", np.float64),  # the cumulative probability within the outcome's group
        ("reward", np.float64),
        ("reward_std", np.float64),
        ("state", np.uint32),
        ("observation", np.uint32),  # the row of the learner's table
        ("guide", np.uint32),  # guide table: at index k of a group of n, the outcome at the quantile k/n
        ("terminated", np.bool_),
    ],
    align=True,
)
_EPISODE_DTYPE = np.dtype(
    [("state", np.uint32), ("observation", np.uint32), ("reward_sum", np.float64), ("length", np.int64)]
)

# Limits for one kernel call, which cannot be interrupted.
_MAX_ACTION_VALUE_READS, _MAX_EPISODES = 2**22, 2**14


class _SimulatedEnv(NamedTuple):
    """Outcomes in groups: one group per state-action pair, and a last one for the start distribution."""

    offsets: Ints  # the index at which each group begins
    outcomes: Records
    time_limit: int
    stream: Record
    episode: Record


class SimulationResult(NamedTuple):
    """The arrays have an entry per finished episode, and are valid until the next call of `run_steps`."""

    step_count: int
    cumulative_reward: float
    returns: Floats
    lengths: Ints


class TabularSimulator:
    """Runs `learner` on `mdp`, sampling outcomes from `stream` and truncating episodes after `time_limit` steps."""

    def __init__(self, learner: TabularLearner, mdp: FiniteMDP, time_limit: int | None, stream: Record) -> None:
        start = ~mdp.terminal / (~mdp.terminal).sum() if learner.method == Method.EXPLORING_STARTS else mdp.start
        self._learner, self._mdp, self._episode = learner, mdp, make_record(_EPISODE_DTYPE)
        self._returns, self._lengths = np.zeros(_MAX_EPISODES), np.zeros(_MAX_EPISODES, np.int64)
        env = _SimulatedEnv(*_group_outcomes(mdp, start), min(time_limit or 2**62, 2**62), stream, self._episode)
        self._run_kernel = bind_kernel(_run_steps, (learner, env), 0, self._returns, self._lengths)
        self.restart_episode()

    @property
    def episode_steps(self) -> int:
        """The length of the current episode, or 0 between episodes."""
        return int(self._episode["length"])

    def restart_episode(self) -> None:
        """Discard the current episode, and reload the learner's action masks from the MDP."""
        mdp = self._mdp
        self._learner.action_masks[mdp.observation_indices[mdp.start_states]] = mdp.allowed[mdp.start_states]
        self._episode["length"] = self._episode["reward_sum"] = 0
        discard_episode(self._learner)

    def run_steps(self, max_steps: float, max_episodes: float) -> SimulationResult:
        """Train until either limit is reached, or for a fraction of a second at most."""
        max_steps = int(min(max_steps, _MAX_ACTION_VALUE_READS // self._learner.action_masks.shape[1]))
        initial_sum, returns = self._episode["reward_sum"], self._returns[: int(min(max_episodes, _MAX_EPISODES))]
        step_count, episode_count = self._run_kernel(max_steps, returns, self._lengths)
        returns = returns[:episode_count]
        cumulative_reward = returns.sum() + self._episode["reward_sum"] - initial_sum
        return SimulationResult(step_count, cumulative_reward, returns, self._lengths[:episode_count])


def _group_outcomes(mdp: FiniteMDP, start: Floats) -> tuple[Ints, Records]:
    """Return the `offsets` and `outcomes` of a _SimulatedEnv whose start distribution is `start`."""
    starts, size = np.flatnonzero(start), mdp.offsets[-1]
    offsets, outcomes = np.append(mdp.offsets, size + len(starts)), np.zeros(size + len(starts), _OUTCOME_DTYPE)
    for field in ("reward", "reward_std", "terminated"):
        outcomes[field][:size] = getattr(mdp.outcomes, field)
    outcomes["state"] = np.append(mdp.outcomes.next_state, starts)
    outcomes["observation"] = mdp.observation_indices[outcomes["state"]]
    outcomes["cdf"] = np.append(mdp.outcomes.probability, start[starts])
    _build_guide_tables(offsets, outcomes)
    return offsets.astype(np.uint32), outcomes


@kernel
def _build_guide_tables(offsets: Ints, outcomes: Records) -> None:
    """Replace the probabilities in `cdf` by their cumulative sums within each group, and fill in `guide`."""
    for index in range(len(offsets) - 1):
        group = outcomes[offsets[index] : offsets[index + 1]]
        for entry in range(1, len(group)):
            group[entry].cdf += group[entry - 1].cdf
        if len(group):
            group[-1].cdf = 1  # so that rounding error cannot carry a search into the next group
        entry = 0
        for slot in range(len(group)):
            while group[entry].cdf <= slot / len(group):
                entry += 1
            group[slot].guide = offsets[index] + entry


@inline
def _sample_outcome(env: _SimulatedEnv, group: int) -> Record:
    """Sample from a group by the guide table method, in two comparisons on average (Chen and Asau, 1974).

    A group with a single outcome consumes no random number.
    """
    entry, stop = env.offsets[np.uint32(group)], env.offsets[np.uint32(group + 1)]
    if stop - entry > 1:
        quantile = sample_uniform(env.stream)
        entry = env.outcomes[entry + np.uint32(quantile * (stop - entry))].guide
        while env.outcomes[entry].cdf <= quantile:
            entry += np.uint32(1)
    return env.outcomes[entry]


@kernel
def _run_steps(handle: Handle, max_steps: int, returns: Floats, lengths: Ints) -> tuple[int, int]:
    learner, env = handle.state
    return _run_loop(learner, env, max_steps, returns, lengths)  # inlined code does no reference counting


@inline
def _run_loop(
    learner: TabularLearner, env: _SimulatedEnv, max_steps: int, returns: Floats, lengths: Ints
) -> tuple[int, int]:
    """Train for `max_steps`, or until `returns` is full. Return the numbers of steps and of finished episodes."""
    episode, action_count = env.episode, learner.action_masks.shape[1]
    step_count = episode_count = 0
    while step_count < max_steps and episode_count < len(returns):
        if episode.length == 0:
            start = _sample_outcome(env, len(env.offsets) - 2)
            episode.state, episode.observation = start.state, start.observation
        action = select_action(learner, episode.observation)
        outcome = _sample_outcome(env, episode.state * action_count + action)
        reward = outcome.reward
        if outcome.reward_std:
            reward += outcome.reward_std * sample_normal(env.stream)
        truncated = episode.length + 1 == env.time_limit
        transition = TabularTransition(episode.observation, action, reward, outcome.observation, outcome.terminated)
        update_learner(learner, transition, truncated)

        episode.state, episode.observation = outcome.state, outcome.observation
        episode.reward_sum, episode.length, step_count = episode.reward_sum + reward, episode.length + 1, step_count + 1
        if outcome.terminated or truncated:
            returns[episode_count], lengths[episode_count] = episode.reward_sum, episode.length
            episode.length, episode.reward_sum, episode_count = 0, 0.0, episode_count + 1
    return step_count, episode_count
