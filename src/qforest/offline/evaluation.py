"""Off-policy evaluation: `evaluate_policy_offline` scores a given policy on a log, with the estimator of `fit`."""

import dataclasses
import math
from typing import Any

from qforest._core.formatting import format_significant
from qforest._core.rng import resolve_seed
from qforest.datasets.dataset import OfflineDataset
from qforest.datasets.layout import DatasetLayout
from qforest.datasets.reading import read_log
from qforest.offline.cross_fitting import cross_fit
from qforest.offline.estimators.base import MIN_EFFECTIVE_SAMPLE_SIZE, MIN_OVERLAP, Gain, GainEstimate
from qforest.offline.horizon import resolve_episode_boundaries
from qforest.offline.target_actions import Rule, query_target_actions
from qforest.policy import Policy, make_policy_type_error
from qforest.training.rules import check_rule_signature

_IN_SAMPLE_WARNING = (
    "The policy was fitted to a log of the same size. If that is this log, the estimate is too high: use fit's report."
)


@dataclasses.dataclass(frozen=True, repr=False)
class OffPolicyEstimate:
    """The estimated return of a policy, from a log of another policy. Print it for a summary.

    Where the overlap is too poor, `value`, `gain` and the bounds of `interval` are NaN.

    Attributes
    ----------
    gain : float
        The mean return per `unit` minus the behavior policy's. For a cost it is the saving, so positive is better.
    interval : tuple of float
        The 90% confidence interval of `gain`.
    effective_sample_size : float
        The number of unweighted decisions that would be as informative as the weighted ones that match the policy.
    overlap : float
        The fraction of the policy's decisions whose action the log takes in similar states.
    logged : float
        The behavior policy's mean reward or cost per `unit`.
    unit : str
        "decision", "episode", or the segment into which long episodes are split.
    outcome_name, is_cost, decision_count, warning
        The outcome's column, whether less of it is better, the size of the log, and remarks on its confounders.
    """

    gain: float
    interval: tuple[float, float]
    effective_sample_size: float
    overlap: float
    logged: float
    unit: str
    outcome_name: str
    is_cost: bool
    decision_count: int
    warning: str

    @classmethod
    def from_gain(cls, dataset: OfflineDataset, estimate: GainEstimate, gain: Gain) -> OffPolicyEstimate:
        return cls(
            gain.estimate, (gain.low, gain.high), estimate.effective_sample_size, estimate.overlap,
            dataset.mean_return * (-1 if dataset.is_cost else 1), dataset.unit, dataset.outcome_name, dataset.is_cost,
            dataset.decision_count, dataset.warning,
        )  # fmt: skip

    @property
    def value(self) -> float:
        """The policy's mean reward or cost per `unit`."""
        return self.convert_gain(self.gain)

    def convert_gain(self, gain: float) -> float:
        """Return the mean reward or cost of a policy that has this `gain`."""
        return self.logged - gain if self.is_cost else self.logged + gain

    def format_return(self, value: float) -> str:
        """Format `value` to the third digit of the interval's width, or of a tenth of `logged` if that is larger."""
        width = 0 if math.isnan(self.gain) else self.interval[1] - self.interval[0]
        return format_significant(value, max(width, abs(self.logged) / 10) or 1, 3, round_integers=True)

    def describe_overlap(self) -> str:
        text = f"The overlap is {self.overlap:.0%}, and the effective sample size is {self.effective_sample_size:,.0f} "
        text += f"of {self.decision_count:,} decisions."
        requirement = f" An estimate needs {MIN_OVERLAP:.0%} and {MIN_EFFECTIVE_SAMPLE_SIZE}."
        return text + requirement * math.isnan(self.gain)

    def to_json(self) -> dict[str, Any]:
        """Return the summary that `qforest evaluate --data --json` prints. NaN is None."""
        value, gain, *interval = map(convert_nan_to_none, (self.value, self.gain, *self.interval))
        return {
            "headline": repr(self),
            "value": value,
            "gain": gain,
            "interval": interval,
            "effective_sample_size": self.effective_sample_size,
            "overlap": self.overlap,
            "logged": self.logged,
            "unit": self.unit,
            "decisions": self.decision_count,
        }

    def __repr__(self) -> str:
        if math.isnan(self.gain):
            text = "The log cannot evaluate this policy, because it too rarely takes the policy's actions in similar "
            text += "states (poor overlap)."
        else:
            value, logged, gain, low, high = map(
                self.format_return, (self.value, self.logged, self.gain, *self.interval)
            )
            text = (
                f"The policy's mean {self.outcome_name} is about {value} per {self.unit}, and the log's is {logged}: "
            )
            text += f"a {'saving' if self.is_cost else 'gain'} of {gain} (90% interval {low} to {high})."
        return f"{text} {self.describe_overlap()} {self.warning}".rstrip()


def convert_nan_to_none(value: float) -> float | None:
    return None if math.isnan(value) else value


def evaluate_policy_offline(
    policy: Policy | Rule, log: Any, *, gamma: float | None = None, seed: int = 0, **columns: Any
) -> OffPolicyEstimate:
    """Estimate a policy's return from a log of past decisions, by cross-fitted doubly robust estimation.

    The policy must not have been fitted to this log, or the estimate is too high. `fit` reports a held-out one.

    Parameters
    ----------
    policy : Policy or callable
        A policy, or a function of `(row, info)` that returns an action as the log writes it. `row` is a dict by column
        name, without the action and the outcome, and with None for a blank. `info["actions"]` lists the logged actions,
        and `info["action_mask"]` flags those that the row allows.
    log : path or data frame
        The logged decisions, as for `qforest.fit`.
    gamma : float, optional
        The discount factor of the value model, as for `qforest.fit`. The estimated return is undiscounted.
    seed : int
        The same log and seed give the same estimate.
    **columns
        The options of `qforest.fit` that say how to read the log: `action`, `reward`, `independent` and so on.
        `features` lists the columns that the models condition on.

    Returns
    -------
    OffPolicyEstimate
        The value, the gain over the behavior policy with its interval, the effective sample size and the overlap.
    """
    if not callable(policy):
        raise make_policy_type_error(policy, "a policy or a function of (row, info)")
    check_rule_signature(policy, "policy", "row")
    layout, seed = DatasetLayout.from_options(columns), resolve_seed(seed)
    dataset, table = read_log(log, layout)
    dataset = resolve_episode_boundaries(dataset)
    actions = query_target_actions(policy, dataset, table, layout)
    if table is not None:
        table.close()
    fit = cross_fit(dataset, gamma, seed, lambda _: None)
    estimate = fit.estimator.estimate_gain(actions)
    result = OffPolicyEstimate.from_gain(fit.dataset, estimate, estimate.compute_interval())
    if isinstance(policy, Policy) and (policy.origin.agent, policy.origin.steps) == ("fit", dataset.decision_count):
        return dataclasses.replace(result, warning=f"{result.warning} {_IN_SAMPLE_WARNING}".lstrip())
    return result
