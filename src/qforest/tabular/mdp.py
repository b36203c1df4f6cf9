"""A finite Markov decision process as a Gymnasium environment, and its extraction from other environments."""

import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Self

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.toy_text import BlackjackEnv, CliffWalkingEnv, FrozenLakeEnv, TaxiEnv

from qforest._core.arrays import Ints
from qforest._core.exceptions import QForestError
from qforest.envs.fingerprint import list_env_layers
from qforest.envs.loading import Env, open_env
from qforest.tabular.array_layouts import Layout, read_arrays
from qforest.tabular.blackjack import OBSERVATION_SHAPE, build_blackjack_model
from qforest.tabular.conformance import verify_model
from qforest.tabular.env_models import get_model_error, read_transition_table
from qforest.tabular.grid import build_grid_model
from qforest.tabular.outcomes import Labels, Outcomes, TransitionModel

_MAX_CATEGORY_LEVELS = 256  # with more named states the feature is an index, since each level is a one-hot column
_DYNAMICS_METHODS = "step", "reset", "get_observation", "get_info"


class FiniteMDP(TransitionModel, gymnasium.Env[Any, Any]):
    """A finite MDP. Create one with `from_transitions`, `from_arrays`, `from_grid` or `from_env`.

    An observation is an index into `states.names`, and an action an index into `actions.names`. If the allowed actions
    differ between states, `info["action_mask"]` marks them, and any other action is replaced by the first allowed one.
    `reset(options={"state": index})` starts from any of the `start_states`.

    Parameters
    ----------
    outcomes
        The probability, next state and reward of each outcome of each state-action pair.
    states, actions
        The names of the states and of the actions.
    start
        A state, a mapping of states to probabilities, or a probability for each state.
    terminal
        The states that end an episode.
    """

    def __init__(
        self, outcomes: Outcomes, states: Labels, actions: Labels, start: Any, terminal: Iterable[Hashable] = ()
    ) -> None:
        super().__init__(outcomes, states, actions, start, terminal)
        self.observation_indices: Ints = np.arange(len(states))  # for each state, the row of an agent's value table
        self.observation_space: spaces.Space[Any] = spaces.Discrete(len(states))
        self.action_space: spaces.Space[Any] = spaces.Discrete(len(actions))
        self.feature_names: Sequence[str] | None = ("state",)
        is_categorical = len(states) <= _MAX_CATEGORY_LEVELS and states.has_string_names
        self.category_levels = {"state": states.names} if is_categorical else {}
        self.action_names = actions.names if actions.has_string_names else None
        self._state: int | None = None

    @classmethod
    def from_transitions(
        cls, transitions: Iterable[Sequence[Any]], *, start: Any = None, terminal: Iterable[Hashable] = ()
    ) -> Self:
        """Create an MDP from a list of transitions, with any hashable names for the states and actions.

        Parameters
        ----------
        transitions
            Rows of `(state, action, probability, next_state, reward)`. A state allows the actions in its rows. For a
            random reward, give a row for each value, or add a sixth item: the standard deviation of Gaussian noise.
        start
            A state, or a mapping of states to probabilities. By default, the state of the first row.
        terminal
            The states that end an episode.
        """
        rows = list(map(_parse_transition, transitions))
        if not rows:
            raise QForestError("transitions is empty. Give rows of (state, action, probability, next_state, reward).")
        sources, action_names, probabilities, targets, rewards, reward_stds = zip(*rows, strict=True)
        states = Labels.from_occurrences("state", sources + targets)
        actions = Labels.from_occurrences("action", action_names)
        pairs = [states.number(row[0]) * len(actions) + actions.number(row[1]) for row in rows]
        outcomes = Outcomes(pairs, probabilities, list(map(states.number, targets)), rewards, reward_stds)
        return cls(outcomes, states, actions, sources[0] if start is None else start, terminal)

    @classmethod
    def from_arrays(
        cls,
        probabilities: Any,
        rewards: Any,
        *,
        start: Any = 0,
        terminal: Iterable[int] = (),
        allowed: Any = True,
        layout: Layout | None = None,
        s_indices: Any = None,
        a_indices: Any = None,
    ) -> Self:
        """Create an MDP with S states and A actions from arrays in the layouts of QuantEcon or pymdptoolbox.

        Parameters
        ----------
        probabilities
            Shape (S, A, S) or (A, S, S), a list of A sparse (S, S) matrices, or one matrix with row `s * A + a`.
        rewards
            Shape (S,), (S, A), or the three axes of `probabilities`. −inf marks an infeasible action.
        start
            A state, or a probability for each state.
        terminal
            The states that end an episode.
        allowed
            Shape (S, A): whether each action is feasible.
        layout
            "state-first" or "action-first": the order of the first two axes. By default it follows from the shape.
            A dense array with S = A is read as state-first, with a warning.
        s_indices, a_indices
            The state and action of each of L feasible pairs. `probabilities` is then (L, S), and `rewards` (L,).
        """
        return cls(*read_arrays(probabilities, rewards, allowed, layout, s_indices, a_indices), start, terminal)

    @classmethod
    def from_grid(
        cls,
        drawing: str,
        *,
        rewards: Mapping[str, float] | None = None,
        step_reward: float = -1.0,
        terminal: str = "G",
        restart: str = "",
        moves: str = "rook",
        slip: float = 0.0,
        wind: Sequence[int] | None = None,
        gusts: bool = False,
    ) -> Self:
        """Create a gridworld, whose states are named `(row, column)`.

        Parameters
        ----------
        drawing
            A line of characters for each row: S is a start, # a wall and . open floor.
        rewards
            The reward for entering a cell, by its character.
        step_reward
            The reward for entering any other cell.
        terminal
            The characters of the cells that end an episode.
        restart
            The characters of the cells that move the agent back to a start.
        moves
            "rook" (4 actions), "king" (8) or "king-or-stay" (9).
        slip
            The probability that a move turns by a right angle.
        wind
            For each column, the number of rows by which a move from that column is shifted up.
        gusts
            Whether to add −1, 0 or 1, uniformly at random, to a nonzero wind.
        """
        return cls(*build_grid_model(drawing, rewards or {}, step_reward, terminal, restart, moves, slip, wind, gusts))

    @staticmethod
    def from_env(env: str | Env, *, start: Any = None) -> FiniteMDP:
        """Return the model of an environment, with no time limit. Raise QForestError if its dynamics depart from it.

        Parameters
        ----------
        env
            Gymnasium's Blackjack, or an environment with a transition table `P`, or the id of either.
        start
            A state, or the initial state distribution. By default it is read from the environment.
        """
        with open_env(env) as instance:
            mdp = extract_model(instance, start)
            verify_model(instance, mdp, check_start=start is None)
        return mdp

    @functools.cached_property
    def start_states(self) -> Ints:
        """The indices of the nonterminal states, any of which `reset` accepts in `options["state"]`."""
        return np.flatnonzero(~self.terminal)

    def get_observation(self, state: int) -> Any:
        return state + int(self.observation_space.start)  # type: ignore[attr-defined]

    def get_info(self, state: int) -> dict[str, Any]:
        return {"action_mask": self.allowed[state].astype(np.int8)} if self._is_masked else {}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        state = (options or {}).get("state")
        if state is None:
            state = self._start_support[self._sample_index(self.start[self._start_support])]
        elif not (isinstance(state, int | np.integer) and 0 <= state < len(self.states)) or self.terminal[state]:
            raise QForestError(f'options["state"] must be the index of a nonterminal state, got {state!r}.')
        self._state = int(state)
        return self.get_observation(self._state), self.get_info(self._state)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._state is None:
            raise QForestError("No episode is in progress. Call reset before step.")
        if action not in range(len(self.actions)):
            raise QForestError(f"action must be an integer in [0, {len(self.actions) - 1}], got {action!r}.")
        mask = self.allowed[self._state]
        pair = self._state * len(mask) + (int(action) if mask[int(action)] else mask.argmax())
        outcomes, offset = self.outcomes, self.offsets[pair]
        entry = offset + self._sample_index(outcomes.probability[offset : self.offsets[pair + 1]])
        state, terminated = int(outcomes.next_state[entry]), bool(outcomes.terminated[entry])
        reward = self.np_random.normal(outcomes.reward[entry], outcomes.reward_std[entry])
        self._state = None if terminated else state
        return self.get_observation(state), float(reward), terminated, False, self.get_info(state)

    def __str__(self) -> str:
        return f"<{type(self).__name__}: {len(self.states):,} states, {len(self.actions):,} actions>"

    __repr__ = __str__

    def _sample_index(self, probabilities: Any) -> int:
        if len(probabilities) == 1:
            return 0
        return int(probabilities[:-1].cumsum().searchsorted(self.np_random.random(), "right"))

    @functools.cached_property
    def _start_support(self) -> Ints:
        return np.flatnonzero(self.start)

    @functools.cached_property
    def _is_masked(self) -> bool:
        return not self.allowed[~self.terminal].all()


class Blackjack(FiniteMDP):
    """The exact model of `Blackjack-v1`, with the same observations, actions and rewards.

    States are named `(player's total, dealer's card, usable ace)`. A natural has the observation of any other 21 with
    a usable ace but may return more, so the ten naturals are extra states at the end.

    Parameters
    ----------
    sab
        Whether to follow Sutton and Barto's rules, under which a natural beats any dealer's hand but a natural.
    natural
        Whether a winning natural has reward 1.5. It is ignored if `sab` is true.
    """

    def __init__(self, sab: bool = True, natural: bool = False) -> None:
        self.sab, self.natural = sab, natural
        super().__init__(*build_blackjack_model(sab, natural))
        self.observation_space = spaces.Tuple(map(spaces.Discrete, OBSERVATION_SHAPE))
        observations = map(self.get_observation, range(len(self.states)))
        self.observation_indices = np.array(list(map(self.states.number, observations)))
        self.feature_names = "player_total", "dealer_card", "usable_ace"

    def get_observation(self, state: int) -> tuple[int, int, int]:
        return self.states.names[state][:3]  # type: ignore[index]


def extract_model(env: Env, start: Any = None) -> FiniteMDP:
    """Return the model that `env` declares. Unlike `FiniteMDP.from_env`, do not test `step` against it."""
    base_env = env.unwrapped
    if message := get_model_error(env):
        raise QForestError(message)
    if isinstance(base_env, FiniteMDP | BlackjackEnv):
        if start is not None:
            raise QForestError(f"{type(base_env).__name__} defines its own start distribution. Leave out start=.")
        return base_env if isinstance(base_env, FiniteMDP) else Blackjack(base_env.sab, base_env.natural)
    mdp = FiniteMDP(*read_transition_table(base_env, start))
    mdp.observation_space, mdp.feature_names = base_env.observation_space, getattr(base_env, "feature_names", None)
    return mdp


def is_model_equivalent(env: Env) -> bool:
    """Return whether sampling from the model, up to the time limit, is known to be equivalent to stepping `env`."""
    base_env = env.unwrapped
    if get_model_error(env) or base_env.render_mode == "human":
        return False
    if any(name in vars(layer) for layer in list_env_layers(env) for name in _DYNAMICS_METHODS):
        return False
    if isinstance(base_env, FiniteMDP):
        base_type = Blackjack if isinstance(base_env, Blackjack) else FiniteMDP
        return all(getattr(type(base_env), name) is getattr(base_type, name) for name in _DYNAMICS_METHODS)
    # Any other class may have a `step` that departs from its `P`.
    return type(base_env) in (BlackjackEnv, CliffWalkingEnv, FrozenLakeEnv, TaxiEnv)


def _parse_transition(row: Sequence[Any]) -> tuple[Any, ...]:
    """Return `(state, action, probability, next_state, reward, reward_std)`."""
    try:
        state, action, probability, next_state, reward, reward_std = (*row, 0) if len(row) == 5 else row
        hash((state, action, next_state))
        return state, action, float(probability), next_state, float(reward), float(reward_std)
    except TypeError, ValueError:
        raise QForestError(
            f"A transition must be (state, action, probability, next_state, reward), with hashable names, got {row!r}."
        ) from None
