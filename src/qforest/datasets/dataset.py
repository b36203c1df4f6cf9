"""An offline dataset: the logged decisions as arrays, by episode and in time order."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from qforest._core.arrays import Flags, Floats, Ints
from qforest._core.exceptions import QForestError
from qforest.spaces.actions import DiscreteActionSpace
from qforest.spaces.observations import ObservationSpace

NO_ACTION = -1  # the action index of a row that holds only an episode's final observation
IGNORED_ROLE = "left out"  # the role of a column that the policy does not use
MAX_LISTED_NAMES = 12

_MIN_TRANSITIONS = 100


class ColumnRole(NamedTuple):
    """How a column of the table is used, as the report shows it."""

    column: str
    role: str
    detail: str = ""


class Covariate(NamedTuple):
    """A column that may confound the effect of the action. The policy does not use it, unless `kind` is "feature"."""

    name: str
    values: Floats  # by row, in the column's sort order. A timestamp is in microseconds, and a blank is NaN
    kind: Literal["identifier", "timestamp", "ordinal", "continuous", "feature"] = "identifier"
    is_index: bool = False  # whether, like a row number, it often correlates with the action without any effect
    is_pre_action: bool = True  # False if it may have been recorded after the action


class ActionBins(NamedTuple):
    """The quantile bins of a continuous action. Each is one discrete action of the dataset."""

    name: str  # of the action column
    centers: Floats  # the mean of each bin, ascending
    low: float  # `low` and `high` are the logged range, as ints if every logged action is an integer
    high: float


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class OfflineDataset:
    """The arrays have one entry per row. An episode's rows are consecutive, so the next state is the next row."""

    observations: ObservationSpace
    actions: DiscreteActionSpace
    features: Floats
    action_indices: Ints
    rewards: Floats
    terminated: Flags
    is_first: Flags  # of its episode
    logged_masks: Flags | None = None  # [row, action], or None if no row forbids an action
    outcome_name: str = "reward"  # of the reward or cost column
    is_cost: bool = False  # if so, `rewards` are the negated costs
    has_ordinal_actions: bool = False  # whether the actions are numbers, in ascending order
    is_segmented: bool = False  # whether the episodes are segments of longer ones
    column_roles: tuple[ColumnRole, ...] = ()
    covariates: tuple[Covariate, ...] = ()
    notes: tuple[str, ...] = ()  # from the table reader
    warning: str = ""  # on episode boundaries and confounders, for the report's headline
    action_bins: ActionBins | None = None  # None if the actions are discrete
    propensities: Floats | None = None  # the behavior policy's probability of the logged action, if the log gives it
    logged_weights: Floats | None = None  # sampling weights, which are constant within an episode
    source_rows: Ints | None = None  # each row's index in the table. None for a Minari dataset

    def __len__(self) -> int:
        return len(self.action_indices)

    @functools.cached_property
    def is_decision(self) -> Flags:
        """Whether a row has an action, and is not just a final observation."""
        return self.action_indices != NO_ACTION

    @functools.cached_property
    def is_last(self) -> Flags:
        return np.append(self.is_first[1:], True)

    @functools.cached_property
    def is_transition(self) -> Flags:
        """Whether a row is terminal or has a next row."""
        return self.terminated | ~self.is_last

    @property
    def is_independent(self) -> bool:
        """Whether every episode has one step, as in a contextual bandit."""
        return bool(self.terminated.all())

    @property
    def logged_actions(self) -> Ints:
        """The action index of each decision."""
        return self.action_indices[self.is_decision]

    @property
    def action_masks(self) -> Flags:
        """[row, action]: whether the row allows the action."""
        return np.ones((len(self), self.actions.count), np.bool_) if self.logged_masks is None else self.logged_masks

    @functools.cached_property
    def weights(self) -> Floats:
        """Each row's sampling weight, scaled to a mean of 1 over the episodes."""
        weights = np.ones(len(self)) if self.logged_weights is None else self.logged_weights / self.logged_weights.max()
        return weights / weights[self.is_first].mean()

    @property
    def decision_count(self) -> int:
        return int(self.is_decision.sum())

    @property
    def episode_count(self) -> int:
        return int(self.is_first.sum())

    @property
    def mean_return(self) -> float:
        """The undiscounted return of the behavior policy."""
        return float(self.weights @ self.rewards / self.episode_count)

    @functools.cached_property
    def episode_indices(self) -> Ints:
        return self.is_first.cumsum() - 1

    @functools.cached_property
    def timesteps(self) -> Ints:
        """Each row's index within its episode."""
        return np.arange(len(self)) - np.flatnonzero(self.is_first)[self.episode_indices]

    @functools.cached_property
    def episode_lengths(self) -> Ints:
        """The decision count of each episode."""
        return self.sum_by_episode(self.is_decision.astype(np.intp))

    @functools.cached_property
    def has_fixed_horizon(self) -> bool:
        """Whether many episodes reach the maximum length, and all of those terminate there."""
        is_longest = self.episode_lengths == self.episode_lengths.max()
        are_terminated = self.terminated[self.is_last][is_longest].all()
        return bool(self.is_frequent(is_longest) and are_terminated and not self.is_independent)

    @property
    def unit(self) -> str:
        """What one return is summed over, as reports name it."""
        if self.is_segmented and not self.is_independent:
            return f"segment of about {self.episode_lengths.mean():,.0f} decisions"
        return "decision" if self.is_independent else "episode"

    def is_frequent(self, events: Flags) -> bool:
        """Return whether `events`, of which an episode has at most one, occur in at least 5 and 5% of the episodes."""
        return bool(events.sum() >= max(self.episode_count / 20, 5))

    def sum_by_episode(self, values: Any) -> Any:
        return np.add.reduceat(values, np.flatnonzero(self.is_first))

    def get_next_values(self, values: Floats) -> Floats:
        """Return the next row's value for each transition, which is 0 after termination."""
        return np.where(self.terminated, 0, np.roll(values, -1))

    def select_rows(self, rows: Flags | Ints) -> Self:
        """Return the dataset of `rows`, which should be whole episodes."""
        names = "features", "action_indices", "rewards", "terminated", "is_first", "logged_masks"
        optional_names = "propensities", "logged_weights", "source_rows"
        arrays = {name: array[rows] for name in names + optional_names if (array := getattr(self, name)) is not None}
        covariates = tuple(covariate._replace(values=covariate.values[rows]) for covariate in self.covariates)
        return dataclasses.replace(self, covariates=covariates, **arrays)

    def check_learnable(self) -> None:
        """Raise `QForestError` if there are too few transitions, or only one action."""
        count = int(self.is_transition.sum())
        if count < _MIN_TRANSITIONS <= self.decision_count and 2 * count < self.decision_count:
            raise QForestError(
                "Most episodes have one row, so the log has no next states. Check the episode column. If the "
                "decisions are independent, omit it and pass --independent (independent=True)."
            )
        if count < _MIN_TRANSITIONS:
            raise QForestError(
                f"The log must contain at least {_MIN_TRANSITIONS} transitions, got {count}. A transition is a row "
                "that is terminal or has a next row. A reliable result takes thousands."
            )
        if np.ptp(self.logged_actions) == 0:
            label = self.actions.labels[self.logged_actions[0]]
            raise QForestError(f"The log must contain at least two actions to compare, got only one action, {label!r}.")


def format_list(names: Sequence[str]) -> str:
    """Join the first MAX_LISTED_NAMES of `names` with commas, and count the rest."""
    omitted_count = len(names) - MAX_LISTED_NAMES
    return ", ".join(names[:MAX_LISTED_NAMES]) + f" and {omitted_count} more" * (omitted_count > 0)
