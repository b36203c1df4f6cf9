"""The sparse transition model of a finite MDP: the outcomes of each state-action pair, and their validation."""

import dataclasses
import functools
import numbers
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from qforest._core.arrays import Flags, Floats, Ints
from qforest._core.exceptions import MAX_ABS_REWARD, QForestError

MAX_PAIRS = 2**26
SUM_TOLERANCE = 1e-6  # accepts float32 rounding, and rejects 0.333 for 1/3


class Outcomes(NamedTuple):
    """Parallel arrays with one entry per outcome. A scalar is broadcast to every entry."""

    pair: Any  # state × action_count + action
    probability: Any
    next_state: Any
    reward: Any
    reward_std: Any = 0.0  # standard deviation of Gaussian noise on the reward
    terminated: Any = False

    def select_entries(self, entries: Flags | Ints) -> Outcomes:
        return Outcomes(*(column[entries] for column in self))


@dataclasses.dataclass(frozen=True, eq=False)
class Labels:
    """The user's names for the states or for the actions, in index order."""

    kind: str  # "state" or "action"
    names: Sequence[Hashable]

    @classmethod
    def from_occurrences(cls, kind: str, occurrences: Sequence[Hashable]) -> Self:
        """Deduplicate `occurrences`. Integers are sorted, and other names keep their order of first occurrence."""
        names: list[Any] = list(dict.fromkeys(occurrences))
        are_integers = all(isinstance(name, int | np.integer) for name in names)
        return cls(kind, sorted(map(int, names)) if are_integers else names)

    def number(self, name: Any) -> int:
        """Return the index of a state or an action.

        Parameters
        ----------
        name
            An item of `names`.
        """
        try:
            return self.names.index(name) if isinstance(self.names, range) else self._index_by_name[name]
        except KeyError, TypeError, ValueError:
            examples = ", ".join(map(repr, self.names[:5])) + ", ..." * (len(self.names) > 5)
            raise QForestError(f"There is no {self.kind} {name!r}. The {self.kind}s are {examples}") from None

    @functools.cached_property
    def _index_by_name(self) -> dict[Hashable, int]:
        return {name: index for index, name in enumerate(self.names)}

    @property
    def has_string_names(self) -> bool:
        return all(isinstance(name, str) for name in self.names)

    def describe_item(self, index: int | np.integer[Any]) -> str:
        """Return a phrase such as "state 'worn'", for an error message."""
        return f"{self.kind} {self.names[int(index)]!r}"

    def __len__(self) -> int:
        return len(self.names)


type ModelArguments = tuple[Outcomes, Labels, Labels, Any, list[Any]]  # of TransitionModel


class TransitionModel:
    """The validated, read-only arrays of a finite MDP.

    `outcomes` is sorted by pair, and those of pair p are the entries `offsets[p]:offsets[p + 1]`. `start` is the
    initial state distribution, `terminal` a mask over the states, and `allowed` the action mask of each state.
    """

    def __init__(
        self, outcomes: Outcomes, states: Labels, actions: Labels, start: Any, terminal: Iterable[Hashable] = ()
    ) -> None:
        check_table_size(len(states), len(actions))
        self.states, self.actions = states, actions
        self.terminal = np.zeros(len(states), np.bool_)
        is_single_state = isinstance(terminal, str) or not isinstance(terminal, Iterable)
        self.terminal[[states.number(state) for state in ([terminal] if is_single_state else terminal)]] = True
        self.outcomes, counts = _normalize_outcomes(outcomes, states, actions, self.terminal)
        self.offsets = np.concatenate([[0], counts.cumsum()])
        self.allowed: Flags = counts.reshape(len(states), -1) > 0
        self.start = _read_start_distribution(start, states, self.terminal)
        for array in (*self.outcomes, self.offsets, self.start, self.allowed, self.terminal):
            array.flags.writeable = False  # planners and simulators cache what they derive from these


def check_table_size(state_count: int, action_count: int) -> None:
    if state_count * action_count > MAX_PAIRS:
        count = f"{state_count:,}" if state_count < 10**12 else "over a trillion"
        raise QForestError(
            f"A table holds at most {MAX_PAIRS:,} state-action pairs, got {count} states with {action_count:,} "
            "actions. Discretize the state more coarsely, or use the forest-q agent."
        )


def validate_fraction(name: str, value: object) -> float:
    """Return the parameter `value` as a float, or raise QForestError if it is outside [0, 1]."""
    if not (isinstance(value, numbers.Real) and 0 <= float(value) <= 1):
        raise QForestError(f"{name} must be a number in [0, 1], got {value!r}.")
    return float(value)


def _normalize_outcomes(outcomes: Outcomes, states: Labels, actions: Labels, terminal: Flags) -> tuple[Outcomes, Ints]:
    """Validate and sort the outcomes, and drop those of probability 0. Return them with the count for each pair."""

    def check_entries(is_invalid: Flags, pairs: Ints, values: Any, requirement: str) -> None:
        if is_invalid.any():
            state, action = divmod(pairs[is_invalid.argmax()], len(actions))
            location = f"{states.describe_item(state)} and {actions.describe_item(action)}"
            raise QForestError(f"For {location}, {requirement}, got {values[is_invalid.argmax()]:.7g}.")

    dtypes = np.int64, np.float64, np.int32, np.float64, np.float64, np.bool_
    outcomes = Outcomes(*np.broadcast_arrays(*map(np.asarray, outcomes, dtypes, strict=True)))
    if terminal.any():
        outcomes = outcomes.select_entries(~np.repeat(terminal, len(actions))[outcomes.pair])
        outcomes = outcomes._replace(terminated=outcomes.terminated | terminal[outcomes.next_state])
    if (outcomes.pair[1:] < outcomes.pair[:-1]).any():
        outcomes = outcomes.select_entries(np.argsort(outcomes.pair, kind="stable"))

    pair, probability, _, reward, reward_std, _ = outcomes
    is_bounded = (reward >= -MAX_ABS_REWARD) & (reward <= MAX_ABS_REWARD)
    is_valid_std = (reward_std >= 0) & (reward_std <= MAX_ABS_REWARD)
    check_entries(~(probability >= 0), pair, probability, "each probability must be in [0, 1]")
    check_entries(~is_bounded, pair, reward, f"the reward must be within ±{MAX_ABS_REWARD:g}")
    check_entries(~is_valid_std, pair, reward_std, f"the reward noise must be in [0, {MAX_ABS_REWARD:g}]")

    counts = np.bincount(pair, minlength=len(states) * len(actions))
    totals, is_allowed = np.bincount(pair, probability, len(counts)), counts > 0
    is_unnormalized = is_allowed & (np.abs(totals - 1) > SUM_TOLERANCE)
    check_entries(is_unnormalized, np.arange(len(counts)), totals, "the probabilities must sum to 1")
    if not (is_defined := is_allowed.reshape(len(states), -1).any(axis=1) | terminal).all():
        raise QForestError(
            f"There is no action in {states.describe_item(is_defined.argmin())}. Give it one, or list it in terminal=."
        )

    scale = np.repeat(1 / np.where(is_allowed, totals, 1), counts)
    outcomes = outcomes._replace(probability=np.multiply(probability, scale, out=scale))
    if not probability.all():
        outcomes = outcomes.select_entries(probability > 0)
        counts = np.bincount(outcomes.pair, minlength=len(counts))
    return outcomes, counts


def _read_start_distribution(start: Any, states: Labels, terminal: Flags) -> Floats:
    """Return a probability per state, from one state, a mapping of states to probabilities, or such an array."""
    probabilities = np.zeros(len(states))
    try:
        if isinstance(start, list | np.ndarray):
            probabilities[:] = np.reshape(start, len(states))
        else:
            for state, probability in start.items() if isinstance(start, Mapping) else [(start, 1)]:
                probabilities[states.number(state)] = probability
    except TypeError, ValueError:
        raise QForestError(
            f"start must be a state, or a probability for each of the {len(states):,} states, got {start!r:.80}."
        ) from None
    total = probabilities.sum()
    if not ((probabilities >= 0).all() and abs(total - 1) <= SUM_TOLERANCE):
        raise QForestError(f"The start probabilities must be >= 0 and sum to 1, got a sum of {total:.7g}.")
    if (is_invalid := terminal & (probabilities > 0)).any():
        raise QForestError(
            f"Episodes cannot start in terminal {states.describe_item(is_invalid.argmax())}. Set start=."
        )
    return probabilities / total
