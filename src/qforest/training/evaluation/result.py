"""The result of an evaluation: returns, confidence intervals and paired comparisons with the baselines."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from qforest._core.arrays import Floats
from qforest.training.statistics import MeanEstimate, PairedDifference, ReturnSample

RANDOM_BASELINE = "random actions"

_CONSTANT_BASELINE = "the best constant action"
_MAX_NAME_WIDTH = 40  # a longer name, such as a constant action with many components, gets a line of its own


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Evaluation(ReturnSample):
    """The undiscounted returns of a policy, as `evaluate` returns them. Print it for a summary.

    Parameters
    ----------
    name : str
        The label of the policy or baseline.
    returns : numpy.ndarray
        The return of each episode.
    seed : int
        Episode i started from `env.reset(seed=seed + i)`, for the baselines too.
    truncated_count : int
        The number of episodes that were stopped at `max_steps`.
    max_steps : int or None
        The step limit that the evaluation imposed, if any.
    baselines : tuple of Evaluation
        The results of random actions, the best constant action, and then the caller's named baselines.
    metrics : dict of MeanEstimate
        For each requested key of `info`, its `values` at the end of each episode, their `mean` and its `interval`.
    """

    name: str
    returns: Floats
    seed: int
    truncated_count: int = 0
    max_steps: int | None = None
    baselines: tuple[Evaluation, ...] = ()
    metrics: Mapping[str, MeanEstimate] = dataclasses.field(default_factory=dict)

    @property
    def decimals(self) -> int:
        """The decimal places that show four significant digits of the mean absolute return."""
        return self.estimate.decimals

    @property
    def differences(self) -> dict[str, PairedDifference]:
        """For each baseline's name, the policy's return minus its own on each seed: `values`, `mean` and `interval`."""
        return {baseline.name: self.subtract(baseline) for baseline in self.baselines}

    @property
    def metric_differences(self) -> dict[str, dict[str, PairedDifference]]:
        """For each metric's key, what `differences` is for the return. It omits a seed on which either is missing."""
        return {
            key: {other.name: PairedDifference(estimate.values - other.metrics[key].values) for other in self.baselines}
            for key, estimate in self.metrics.items()
        }

    @property
    def named_baselines(self) -> tuple[Evaluation, ...]:
        """The caller's baselines, which follow random actions and the best constant action."""
        return self.baselines[2:]

    def subtract(self, other: Evaluation) -> PairedDifference:
        """Return the paired differences from `other`, which has the same seeds."""
        return PairedDifference(self.returns - other.returns)

    def is_better_than(self, other: Evaluation) -> bool:
        """Return whether the 95% confidence interval of the paired differences from `other` is above zero."""
        return self.subtract(other).interval[0] > 0

    @property
    def verdict(self) -> str | None:
        """A line for each of the caller's baselines and then one for the default two, or None without baselines."""
        if not self.baselines:
            return None
        if self.episodes < 2:
            return "One episode is too few to compare the policy with a baseline."
        return "\n".join([*map(self._compare_with_rule, self.named_baselines), self._compare_with_defaults()])

    def _compare_with_rule(self, rule: Evaluation) -> str:
        relation = "beats" if self.is_better_than(rule) else "is worse than" if rule.is_better_than(self) else None
        relation = relation or "is not clearly better or worse than"
        return f"The policy {relation} {rule.name}: the paired difference is {self.subtract(rule)}."

    def _compare_with_defaults(self) -> str:
        random, constant = defaults = self.baselines[:2]
        if not np.ptp([result.returns for result in (self, *defaults)]):
            return f"Every episode has the return {self.mean:g}, so the policy is no better than random actions."
        if all(map(self.is_better_than, defaults)):
            return f"The policy beats {RANDOM_BASELINE} and {_CONSTANT_BASELINE}."
        labels = {random: random.name, constant: constant.name if constant._has_short_name else _CONSTANT_BASELINE}
        better = [label for baseline, label in labels.items() if baseline.is_better_than(self)]
        tied = [label for other, label in labels.items() if not (self.is_better_than(other) or label in better)]
        clauses = [f"worse than {' and '.join(better)}"] * bool(better)
        clauses += [f"no better than {' or '.join(tied)}"] * bool(tied)
        return f"On these episodes the policy is {', and '.join(clauses)}."

    @property
    def _has_short_name(self) -> bool:
        return len(self.name) <= _MAX_NAME_WIDTH

    def to_json(self) -> dict[str, Any]:
        """Return the summary that `--json` prints."""
        summary: dict[str, Any] = super().to_json() | {
            "seed": self.seed,
            "cut": self.truncated_count,
            "max_steps": self.max_steps,
        }
        if self.metrics:
            summary["metrics"] = _encode_estimates(self.metrics)
        if self.baselines:
            summary["baselines"] = [{"name": baseline.name} | baseline.to_json() for baseline in self.baselines]
            summary["differences"] = _encode_estimates(self.differences)
            for key, differences in self.metric_differences.items():
                summary["metrics"][key]["differences"] = _encode_estimates(differences)
            summary["verdict"] = self.verdict
        return summary

    def __repr__(self) -> str:
        results, lines = (self, *self.baselines), []
        width = max((len(result.name) for result in results if result._has_short_name), default=0)
        for caption, rows, footer in self._format_tables():
            lines.append(f"{caption}:")
            for result, (mean, interval, note) in zip(results, rows, strict=True):
                name = result.name.ljust(width) if result._has_short_name else f"{result.name}\n  {'':{width}}"
                cells = f"  {name}  {mean:>12}", interval and f"95% interval {interval}", note
                lines.append("   ".join(filter(None, cells)))
            lines += (f"  {line}" for line in footer)
        return "\n".join(filter(None, [*lines, self.verdict]))

    def _repr_html_(self) -> str:
        from qforest.reporting.page import ReportTable, Section, format_notebook_html

        names = [result.name for result in (self, *self.baselines)]
        parts: list[str | ReportTable] = []
        for caption, rows, footer in self._format_tables():
            cells = [
                (name, mean, f"{interval} {note}") for name, (mean, interval, note) in zip(names, rows, strict=True)
            ]
            parts += ReportTable(["", "mean", "95% interval"], cells, caption), *footer
        return format_notebook_html([Section("", [*parts, *filter(None, [self.verdict])])])

    def _format_tables(self) -> Iterator[_SummaryTable]:
        """Yield the table of the return, and then that of each metric."""
        results = self, *self.baselines
        notes = [
            f"({result.truncated_count} stopped at {result.max_steps:,} steps)" if result.truncated_count else ""
            for result in results
        ]
        caption = f"Mean return over {self.episodes:,} episode{'s' * (self.episodes > 1)}, seed {self.seed}"
        yield _SummaryTable(caption, _format_rows([result.estimate for result in results], notes))
        for key, differences in self.metric_differences.items():
            estimates = [result.metrics[key] for result in results]
            missing_counts = (np.isnan(estimate.values).sum() for estimate in estimates)
            notes = [f"(missing in {count:,})" * bool(count) for count in missing_counts]
            footer = [
                f"The paired difference from {rule.name} is {differences[rule.name]}."
                for rule in self.named_baselines
                if not math.isnan(differences[rule.name].mean)
            ]
            yield _SummaryTable(f"Mean {key} at the end of an episode", _format_rows(estimates, notes), footer)


class _SummaryTable(NamedTuple):
    caption: str
    rows: Sequence[tuple[str, str, str]]  # the mean, the interval and a note, for the policy and each baseline
    footer: Sequence[str] = ()


def _encode_estimates(estimates: Mapping[str, MeanEstimate]) -> dict[str, Any]:
    return {name: estimate.to_json() for name, estimate in estimates.items()}


def _format_rows(estimates: Sequence[MeanEstimate], notes: Sequence[str]) -> list[tuple[str, str, str]]:
    """Return the mean, the interval and the note of each estimate, with the precision of the first."""
    rows = []
    for estimate, note in zip(estimates, notes, strict=True):
        mean, low, high = (f"{value:z,.{estimates[0].decimals}f}" for value in (estimate.mean, *estimate.interval))
        rows.append((mean, f"{low} to {high}" * math.isfinite(estimate.standard_error), note))
    return rows
