"""The state of a tabular learner, and its two per-step operations: `select_action` and `update_learner`."""

import dataclasses
import enum
from typing import NamedTuple

import numpy as np

from qforest._core.arrays import Flags, Floats, Ints, Record, Records
from qforest._core.jit import inline, make_record
from qforest._core.rng import make_stream, sample_uniform
from qforest.spaces.action_selection import INVALID
from qforest.tabular import rules
from qforest.tabular.empirical_model import EmpiricalModel, make_empirical_model, update_model
from qforest.tabular.exploration import compute_epsilon, sample_weighted_action, select_epsilon_greedy
from qforest.tabular.rules import VISIT_DTYPE, TabularTransition, ValueTable
from qforest.tabular.settings import ControlSettings, ModelBasedSettings, MonteCarloSettings, ReturnSettings, TDSettings


class Method(enum.IntEnum):
    """The tabular algorithms that `qforest.tabular.runs.repeat` can run."""

    Q_LEARNING = 1
    SARSA = 2
    DOUBLE_Q_LEARNING = 3
    MONTE_CARLO_CONTROL = 4
    EXPLORING_STARTS = 5
    MONTE_CARLO_PREDICTION = 6
    TD_PREDICTION = 7
    MODEL_BASED = 8


SETTINGS_TYPES: dict[Method, type[TDSettings]] = {
    Method.Q_LEARNING: ControlSettings,
    Method.SARSA: ControlSettings,
    Method.DOUBLE_Q_LEARNING: ControlSettings,
    Method.MONTE_CARLO_CONTROL: MonteCarloSettings,
    Method.EXPLORING_STARTS: ReturnSettings,
    Method.MONTE_CARLO_PREDICTION: ReturnSettings,
    Method.TD_PREDICTION: TDSettings,
    Method.MODEL_BASED: ModelBasedSettings,
}

# The model-based method runs in phases, each of which either explores or exploits. A phase ends with its episode, or
# after a geometrically distributed number of steps.
_MEAN_PHASE_LENGTH = 1_000
_MIN_EXPLORATION_PROBABILITY, _MAX_EXPLORATION_PROBABILITY = 0.05, 0.5
_EXPLORATION_STEPS = 20_000  # between those bounds, a phase explores with this probability over the step count

_PROGRESS_DTYPE = np.dtype(
    [
        ("episode_count", np.int64),
        ("step_count", np.int64),
        ("epsilon", np.float64),
        ("is_mid_episode", np.bool_),
        ("is_exploration_phase", np.bool_),
        ("state", np.int64),
        ("next_action", np.int64),  # A', if an on-policy update has already selected it, or else INVALID
        ("buffer_length", np.int64),  # the number of steps in `episode_buffer`
    ],
    align=True,
)


class TabularLearner(NamedTuple):
    """The state of any tabular method. Arrays that a method does not use are empty, so one kernel serves them all."""

    method: int
    settings: Record
    progress: Record
    stream: Record
    action_masks: Flags  # [state, action]: the mask last observed in each state
    table: ValueTable
    second_table: ValueTable  # Double Q-learning: Q2
    q_sums: Floats  # Double Q-learning: scratch space for Q1 + Q2 of one state
    episode_buffer: Records  # Monte Carlo: the steps of the current episode
    visit_counts: Ints  # Monte Carlo: how often each entry occurs in `episode_buffer`
    policy_weights: Floats  # prediction: the unnormalized action probabilities of the evaluated policy
    model: EmpiricalModel  # the model-based method


def make_learner(
    method: Method, settings: TDSettings, state_count: int, action_count: int, seed: int
) -> TabularLearner:
    is_prediction = method in (Method.MONTE_CARLO_PREDICTION, Method.TD_PREDICTION)
    column_count, horizon = 1 if is_prediction else action_count, getattr(settings, "horizon", 0)

    def make_table(*shape: int) -> ValueTable:
        return ValueTable(np.full(shape, settings.initial_value), np.zeros(shape, np.int64))

    # MonteCarloSettings has the fields of every method, so all methods share one record type.
    overrides = {name: value for name, value in dataclasses.asdict(settings).items() if value is not None}
    return TabularLearner(
        method=int(method),
        settings=MonteCarloSettings.from_mapping({"epsilon_start": 0} | overrides).to_record(),
        progress=make_record(_PROGRESS_DTYPE),
        stream=make_stream(seed, "agent"),
        action_masks=np.ones((state_count, action_count), np.bool_),
        table=make_table(state_count, column_count),
        second_table=make_table(state_count if method == Method.DOUBLE_Q_LEARNING else 0, column_count),
        q_sums=np.zeros(action_count),
        episode_buffer=np.zeros(horizon, VISIT_DTYPE),
        visit_counts=np.zeros((state_count if horizon else 0, column_count), np.int32),
        policy_weights=np.ones((state_count if is_prediction else 0, action_count)),
        model=make_empirical_model(state_count if method == Method.MODEL_BASED else 0, action_count),
    )


def get_value_estimates(learner: TabularLearner) -> Floats:
    """Return a copy of the value table, or the mean of Double Q-learning's two tables."""
    q1, q2 = learner.table.values, learner.second_table.values
    return (q1 + q2) / 2 if len(q2) else q1.copy()


def discard_episode(learner: TabularLearner) -> None:
    """End the current episode without an update, so Monte Carlo learns nothing from its buffered steps."""
    visits = learner.episode_buffer[: learner.progress["buffer_length"]]
    learner.visit_counts[visits["state"], visits["action"]] = 0
    learner.progress["buffer_length"], learner.progress["is_mid_episode"] = 0, False


@inline
def select_action(learner: TabularLearner, state: int) -> int:
    """Return the action to take in `state`, and begin an episode if none is in progress."""
    progress, is_model_based = learner.progress, learner.method == Method.MODEL_BASED
    next_action, epsilon = progress.next_action, progress.epsilon
    if is_model_based and (not progress.is_mid_episode or sample_uniform(learner.stream) < 1 / _MEAN_PHASE_LENGTH):
        progress.is_exploration_phase = sample_uniform(learner.stream) < _compute_exploration_probability(progress)
    if not progress.is_mid_episode:
        next_action, progress.is_mid_episode = INVALID, True
        if is_model_based:
            learner.model.start_counts[state] += 1
        progress.epsilon = compute_epsilon(learner.settings, progress.episode_count)
        epsilon = 1.0 if learner.method == Method.EXPLORING_STARTS else progress.epsilon
    is_preselected = next_action != INVALID and state == progress.state and learner.action_masks[state, next_action]
    progress.state, progress.next_action = state, INVALID
    return next_action if is_preselected else _sample_behavior_action(learner, state, epsilon)


@inline
def update_learner(learner: TabularLearner, step: TabularTransition, truncated: bool) -> None:
    """Apply the method's update rule to the transition that followed the last `select_action`."""
    method, settings, progress, table = learner.method, learner.settings, learner.progress, learner.table
    next_mask = learner.action_masks[step.next_state]
    if method == Method.Q_LEARNING:
        rules.update_q_learning(table, settings, step, next_mask)
    elif method == Method.SARSA:
        rules.update_sarsa(table, settings, step, _preselect_next_action(learner, step))
    elif method == Method.DOUBLE_Q_LEARNING:
        other_table = learner.second_table
        q1, q2 = (table, other_table) if sample_uniform(learner.stream) < 0.5 else (other_table, table)
        rules.update_double_q_learning(q1, q2, settings, step, next_mask, learner.stream)
    elif method == Method.TD_PREDICTION:
        rules.update_td_zero(table, settings, step)
    elif method == Method.MODEL_BASED:
        rules.update_q_learning(table, settings, step, next_mask)
        update_model(learner.model, step, table.update_counts[step.state, step.action], learner.action_masks)
    else:
        _buffer_monte_carlo_step(learner, step, truncated)
    progress.state = step.next_state
    progress.step_count += 1
    if step.terminated or truncated:
        progress.episode_count += 1
        progress.is_mid_episode = False


@inline
def _compute_exploration_probability(progress: Record) -> float:
    """Return the probability that a phase explores. It decays, so that late samples go to the plausible actions."""
    probability = _EXPLORATION_STEPS / (progress.step_count + 1)
    return min(max(probability, _MIN_EXPLORATION_PROBABILITY), _MAX_EXPLORATION_PROBABILITY)


@inline
def _sample_behavior_action(learner: TabularLearner, state: int, epsilon: float) -> int:
    mask, values = learner.action_masks[state], learner.table.values[state]
    if len(learner.policy_weights):
        return sample_weighted_action(learner.stream, learner.policy_weights[state], mask)
    if learner.progress.is_exploration_phase:
        return select_epsilon_greedy(learner.stream, learner.model.exploration_values[state], mask, 0.0)
    if learner.method == Method.DOUBLE_Q_LEARNING:
        for action in range(len(values)):
            learner.q_sums[action] = values[action] + learner.second_table.values[state, action]
        values = learner.q_sums
    return select_epsilon_greedy(learner.stream, values, mask, epsilon)


@inline
def _preselect_next_action(learner: TabularLearner, step: TabularTransition) -> int:
    """Return A' for an on-policy target, and store it so that the next `select_action` takes it."""
    if step.terminated:
        return 0
    learner.progress.next_action = _sample_behavior_action(learner, step.next_state, learner.progress.epsilon)
    return learner.progress.next_action


@inline
def _buffer_monte_carlo_step(learner: TabularLearner, step: TabularTransition, truncated: bool) -> None:
    """Buffer `step`, and update at the episode's end. On truncation or a full buffer, the return is bootstrapped."""
    progress, is_prediction = learner.progress, learner.method == Method.MONTE_CARLO_PREDICTION
    visit = learner.episode_buffer[progress.buffer_length]
    visit.state, visit.action, visit.reward = step.state, 0 if is_prediction else step.action, step.reward
    learner.visit_counts[visit.state, visit.action] += 1
    progress.buffer_length += 1
    if step.terminated or truncated or progress.buffer_length == len(learner.episode_buffer):
        column = 0 if is_prediction else _preselect_next_action(learner, step)
        bootstrap = 0.0 if step.terminated else learner.table.values[step.next_state, column]
        episode = learner.episode_buffer[: progress.buffer_length]
        rules.update_monte_carlo(learner.table, learner.settings, episode, learner.visit_counts, bootstrap)
        progress.buffer_length = 0
