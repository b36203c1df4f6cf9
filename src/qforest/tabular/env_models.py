"""Inspect a Gymnasium environment: its wrappers, its time limit and its transition table `P`."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces, wrappers
from gymnasium.envs.toy_text import BlackjackEnv

from qforest._core.exceptions import QForestError
from qforest.envs.fingerprint import list_env_layers
from qforest.envs.loading import Env, wrap_env_errors
from qforest.tabular.outcomes import Labels, ModelArguments, Outcomes, TransitionModel

# The wrappers that `gymnasium.make` adds. Only TimeLimit changes the episodes.
_DEFAULT_WRAPPERS = wrappers.PassiveEnvChecker, wrappers.OrderEnforcing, wrappers.TimeLimit


def get_time_limit(env: Env) -> int | None:
    """Return the smallest `max_episode_steps` of the TimeLimit wrappers, or None if there is none."""
    limits = [layer._max_episode_steps for layer in list_env_layers(env) if isinstance(layer, wrappers.TimeLimit)]
    return min(limits, default=None)


def get_model_fingerprint(env: Env) -> object:
    """Return a comparable value that changes if `P`, the start distribution, the time limit or a rule is edited."""
    base_env = env.unwrapped
    table = [tuple(outcomes) for row in _get_values(getattr(base_env, "P", ())) for outcomes in _get_values(row)]
    start = np.asarray(getattr(base_env, "initial_state_distrib", ())).tobytes()
    return table, start, get_time_limit(env), getattr(base_env, "sab", None), getattr(base_env, "natural", None)


def _get_values(container: Any) -> Any:
    return container.values() if isinstance(container, Mapping) else container


def get_model_error(env: Env) -> str | None:
    """Return a message that says why `env` has no exact transition model, or None if it has one."""
    *env_wrappers, base_env = list_env_layers(env)
    if not (isinstance(base_env, TransitionModel | BlackjackEnv) or hasattr(base_env, "P")):
        return (
            f"{type(base_env).__name__} has no table of transitions, P, so it cannot be solved exactly. "
            "Write it as a qforest.FiniteMDP, or train an agent such as ForestQ on it."
        )
    if names := [type(wrapper).__name__ for wrapper in env_wrappers if type(wrapper) not in _DEFAULT_WRAPPERS]:
        return f"The wrapper {names[0]} may change the MDP, which the model cannot represent. Pass env.unwrapped."
    if getattr(base_env, "fickle_passenger", False):
        return "The table P does not model fickle_passenger=True. Set it to False, or train an agent."
    return None


def read_transition_table(env: Any, start: Any) -> ModelArguments:
    """Return the arguments of `TransitionModel` for an unwrapped environment.

    `env.P[state][action]` lists `(probability, next_state, reward, terminated)`. If `start` is None, it is inferred.
    """
    state_space, action_space = env.observation_space, env.action_space
    if not all(isinstance(space, spaces.Discrete) for space in (state_space, action_space)) or action_space.start:
        raise QForestError(
            f"To read P, both spaces must be Discrete, with actions from 0, got {state_space} and {action_space}. "
            "Use FiniteMDP.from_transitions, or train ForestQ."
        )
    states = Labels("state", range(state_space.start, state_space.start + state_space.n))
    rows, nonterminal_states = [], set()
    for index, state in enumerate(states.names):
        try:
            for action in _list_allowed_actions(env, state):
                for probability, next_state, reward, terminated in env.P[state][action]:
                    pair, next_index = index * action_space.n + action, states.number(int(next_state))
                    rows.append((pair, float(probability), next_index, float(reward), 0, bool(terminated)))
                    nonterminal_states |= {index, next_index} if float(probability) and not terminated else {index}
        except (LookupError, TypeError, ValueError) as error:
            raise QForestError(
                f"P[{state}] must give each action a list of (probability, next_state, reward, terminated): {error!r}."
            ) from None
    if not rows:
        raise QForestError("The table P is empty. Fill it in the environment's constructor.")
    terminal = [state for index, state in enumerate(states.names) if index not in nonterminal_states]
    actions = Labels("action", getattr(env, "action_names", None) or range(action_space.n))
    return Outcomes(*zip(*rows, strict=True)), states, actions, _infer_start(env) if start is None else start, terminal


def _list_allowed_actions(env: Any, state: Any) -> list[int]:
    """Return the actions that `P[state]` lists and that `action_mask(state)`, which agents also apply, allows."""
    row, method = env.P[state], getattr(env, "action_mask", None)
    mask = method(state) if callable(method) and method.__code__.co_argcount == 1 + inspect.ismethod(method) else None
    actions = [action for action in range(env.action_space.n) if not isinstance(row, Mapping) or action in row]
    return [action for action in actions if mask is None or mask[action]]


def _infer_start(env: Any) -> Any:
    """Return `initial_state_distrib`, or else the single state that 1,000 seeded resets all return."""
    if hasattr(env, "initial_state_distrib"):
        return np.asarray(env.initial_state_distrib)
    with wrap_env_errors("in reset"):
        start_states = {int(env.reset(seed=seed)[0]) for seed in range(1000)}
    if len(start_states) > 1:
        raise QForestError(
            "The environment has a random initial state, and P does not give its distribution. Define "
            "initial_state_distrib, with a probability for each state, or pass start= to FiniteMDP.from_env."
        )
    return start_states.pop()
