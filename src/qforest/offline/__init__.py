"""Offline RL: `fit` cross-fits nuisance models, estimates the gain of each candidate policy, and selects one."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import Any

from qforest._core.progress import enable_progress, track_phase
from qforest._core.rng import resolve_seed
from qforest.datasets.layout import DatasetLayout
from qforest.datasets.reading import read_dataset
from qforest.offline.candidates import evaluate_candidates, evaluate_most_frequent_action
from qforest.offline.cross_fitting import cross_fit
from qforest.offline.horizon import resolve_episode_boundaries
from qforest.offline.report import FitReport
from qforest.offline.selection import select_candidate
from qforest.policy import Policy
from qforest.tables.normalization import DateOrder


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FittedPolicy(Policy):
    """A `Policy` with the `report` of its fit. The report holds the dataset, so files and copies omit it."""

    report: FitReport = dataclasses.field(kw_only=True)

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n{self.report.headline}"

    def __reduce__(self) -> tuple[Any, ...]:
        return Policy.deserialize, self.serialize()


def fit(
    log: Any,
    *,
    action: str | None = None,
    reward: str | None = None,
    cost: str | None = None,
    episode: str | None = None,
    order: str | None = None,
    terminal: str | None = None,
    truncated: str | None = None,
    independent: bool = False,
    propensity: str | None = None,
    weight: str | None = None,
    features: Sequence[str] | None = None,
    exclude: Sequence[str] | None = None,
    dates: DateOrder | None = None,
    encoding: str | None = None,
    gamma: float | None = None,
    seed: int = 0,
    progress: bool = False,
) -> FittedPolicy:
    """Learn a policy from logged decisions (offline RL), and estimate its gain by off-policy evaluation.

    Parameters
    ----------
    log
        The path of a table or a data frame, with one row for each decision. Or a Minari dataset, its directory or its
        local id, which takes none of the options from `action` to `encoding`.
    action
        The column of the logged action.
    reward, cost
        The column of the outcome, to maximize or to minimize. Give exactly one.
    episode
        The column that groups the rows into episodes. By default the log is one stream.
    order
        The column of numbers or dates that sorts each episode. By default, the order of the rows.
    terminal, truncated
        The columns that are true where an episode terminated, and where it was truncated, such as by a time limit.
    independent
        Whether each row is an independent one-step decision (a contextual bandit).
    propensity
        The column of the behavior policy's probability of the logged action, in (0, 1]. By default it is estimated.
    weight
        The column of sampling weights, which are >= 0 and constant within an episode.
    features
        The columns that the policy may use. By default, all others that were known before the action.
    exclude
        Columns to ignore, both as features and as confounders.
    dates
        How to parse a date such as 01/02/2024: "day-first", "month-first" or "year-first".
    encoding
        The codec of a text file.
    gamma
        The discount factor. By default 0.95, or up to 0.99 where episodes terminate.
    seed
        The same log and seed give the same policy.
    progress
        Whether to show a progress bar. Without it, a short log or one that shows no gain logs a warning.

    Returns
    -------
    FittedPolicy
        The best of a constant action, a linear model, a forest and a clone of the behavior policy, by a doubly robust
        estimate. Read its `report` before you deploy it.
    """
    layout = DatasetLayout(
        action, reward, cost, episode, order, terminal, truncated, independent, propensity, weight, features, exclude,
        dates, encoding,
    )  # fmt: skip
    with enable_progress(progress), track_phase("Reading the log") as phase:
        seed = resolve_seed(seed)
        dataset = resolve_episode_boundaries(read_dataset(log, layout))
        phase.description = "Fitting"
        models = cross_fit(dataset, gamma, seed, functools.partial(setattr, phase, "fraction"))
        candidates = evaluate_candidates(models)
        selection = select_candidate(candidates, dataset.is_independent, lambda: evaluate_most_frequent_action(models))
    report = FitReport(selection.selected.build_policy(), selection, candidates, models)
    if not progress and (report.is_short or report.imitates or not report.gain.low > 0):
        logging.getLogger("qforest").warning(report.headline)
    fields = {field.name: getattr(report.policy, field.name) for field in dataclasses.fields(Policy)}
    return FittedPolicy(**fields, report=report)
