"""The options that assign roles to the columns of a log."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self, get_args

from qforest._core.exceptions import QForestError, make_unknown_name_error
from qforest.tables.normalization import DateOrder

if TYPE_CHECKING:  # `qforest --help` imports this module, and must not wait for Polars
    from qforest.tables.table import Column, Table

_ROLES = "action", "reward", "cost", "episode", "order", "terminal", "truncated", "propensity", "weight"


class NamedColumns(NamedTuple):
    """A `DatasetLayout`, with its names resolved in `table`."""

    table: Table
    layout: DatasetLayout
    roles: dict[str, Column]
    outcome: Column  # the reward or the cost
    features: list[Column] | None
    excluded: list[Column]


@dataclasses.dataclass(frozen=True)
class DatasetLayout:
    """The options of `qforest.fit` that say how to read a log. The command line shows these descriptions.

    Parameters
    ----------
    action
        The column of the logged action.
    reward
        The column of the outcome, if more is better.
    cost
        The column of the outcome, if less is better.
    episode
        The column that names the unit, such as a machine or a customer. Without it the log is one stream.
    order
        The column of numbers or dates that puts a unit's rows in order. Without it, their order in the file.
    terminal
        The column that is true where an episode terminated. Without it, episodes are truncated.
    truncated
        The column that is true where an episode was truncated, such as by a time limit. The next row starts a new one.
    independent
        Each row is an independent one-step decision (a contextual bandit).
    propensity
        The column of the probability with which the logged action was taken. Without it, that is estimated.
    weight
        The column of sampling weights, such as 10 for the rows of which one in ten was kept.
    features
        The columns that the policy may use, separated by commas. By default, all others known before the action.
    exclude
        Columns to ignore altogether, separated by commas, such as those that were recorded after the action.
    dates
        How to read a date such as 01/02/2024.
    encoding
        The encoding of a text file that is not UTF-8, UTF-16 or Windows-1252, such as cp1250 or shift_jis.
    """

    action: str | None = None
    reward: str | None = None
    cost: str | None = None
    episode: str | None = None
    order: str | None = None
    terminal: str | None = None
    truncated: str | None = None
    independent: bool = False
    propensity: str | None = None
    weight: str | None = None
    features: Sequence[str] | None = None
    exclude: Sequence[str] | None = None
    dates: DateOrder | None = None
    encoding: str | None = None

    @classmethod
    def from_options(cls, options: Mapping[str, Any], omitted_names: Sequence[str] = ()) -> Self:
        """Return the layout of the keywords `options`. Raise for one that is unknown or in `omitted_names`."""
        known_names = [field.name for field in dataclasses.fields(cls) if field.name not in omitted_names]
        for name in set(options) - set(known_names):
            raise make_unknown_name_error("option", name, known_names)
        return cls(**options)

    @property
    def roles(self) -> dict[str, str]:
        return {role: name for role in _ROLES if (name := getattr(self, role)) is not None}

    def check_options(self) -> None:
        if self.action is None or (self.reward is None) == (self.cost is None):
            raise QForestError("Name the column of actions with --action, and one of either --reward or --cost.")
        if self.independent and (self.episode or self.order or self.terminal or self.truncated):
            raise QForestError("--independent cannot be used with --episode, --order, --terminal or --truncated.")
        if self.dates not in (None, *get_args(DateOrder)):
            raise QForestError(f"dates must be one of {', '.join(get_args(DateOrder))}, got {self.dates!r}.")
        for option in ("features", "exclude"):
            if isinstance(names := getattr(self, option), str):
                raise QForestError(f"{option} must be a list of names, got the string {names!r}.")

    def find_columns(self, table: Table) -> NamedColumns:
        roles = {role: table[name] for role, name in self.roles.items()}
        features = None if self.features is None else [table[name] for name in self.features]
        excluded = [] if self.exclude is None else [table[name] for name in self.exclude]
        named = [*roles.values(), *dict.fromkeys(features or ()), *dict.fromkeys(excluded)]
        if duplicate := next((column for column in named if named.count(column) > 1), None):
            raise QForestError(f"The column {duplicate.name} is named for two roles. Each column can have only one.")
        return NamedColumns(table, self, roles, roles.get("reward") or roles["cost"], features, excluded)
