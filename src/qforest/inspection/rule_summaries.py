"""Distilled rules as text, with the fraction of states that each one decides and its agreement there."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from qforest._core.arrays import Floats
from qforest.inspection.distillation import DistilledRules
from qforest.inspection.items import get_attribute_columns, list_feature_groups
from qforest.inspection.rules.fitting import list_rules
from qforest.inspection.rules.formatting import escape_name, format_condition, format_score, format_value
from qforest.inspection.rules.losses import ActionLeaf, RuleLeaf, ValueLeaf
from qforest.inspection.rules.scores import ScoreLeaf
from qforest.inspection.states import StateBatch
from qforest.inspection.targets import (
    DiscreteTarget,
    Target,
    find_differences,
    format_assignment,
    list_rule_features,
    make_rule_inputs,
)
from qforest.policy import Policy
from qforest.reporting.page import ReportTable

_MAX_FALLBACK_ACTIONS = 3


class RuleSummary(NamedTuple):
    condition: str
    outcome: str
    state_fraction: float
    agreement: float | None  # None if the rule decides no state


class RuleListSummary(NamedTuple):
    target: Target
    rules: list[RuleSummary]
    agreement: float

    def make_table(self, caption: str = "") -> ReportTable:
        """Return a table of the rules. Without `caption`, it states the agreement of the whole list."""
        rows = [
            (condition, outcome, f"{state_fraction:.1%}", "" if agreement is None else f"{agreement:.0%}")
            for condition, outcome, state_fraction, agreement in self.rules
        ]
        margin = f", to within {self.target.tolerance:g}," * bool(self.target.tolerance)
        subject = f"The rules for {escape_name(self.target.name)}"
        caption = caption or f"{subject} agree with the policy{margin} in {self.agreement:.0%} of states."
        return ReportTable(["If", "Then", "States", "Agreement"], rows, caption, is_text=True)

    def to_json(self) -> dict[str, Any]:
        rules = [dict(zip(("if", "then", "states", "agreement"), rule, strict=True)) for rule in self.rules]
        return {"component": self.target.name or None, "agreement": self.agreement, "rules": rules}


def summarize_rules(
    policy: Policy, targets: Sequence[Target], distilled: DistilledRules, states: StateBatch
) -> list[RuleListSummary]:
    """Return the summary on `states` of each target's rule list."""
    choices, features = states.select_choices(distilled.rules), list_rule_features(policy)
    is_agreeing = ~find_differences(targets, choices, states.select_choices(policy))
    inputs, summaries = make_rule_inputs(policy, states.rows, choices), []
    for index, (target, tree) in enumerate(zip(targets, distilled.trees, strict=True)):
        rules: list[RuleSummary] = []
        for rule in list_rules(tree):
            is_matched = rule.matches_rows(inputs)
            agreement = float(is_agreeing[is_matched, index].mean()) if is_matched.any() else None
            condition = format_condition(rule, features) or ("otherwise" if rules else "always")
            outcome = _format_leaf(policy, target, rule.leaf, choices[is_matched, index])
            rules.append(RuleSummary(condition, outcome, float(is_matched.mean()), agreement))
        summaries.append(RuleListSummary(target, rules, float(is_agreeing[:, index].mean())))
    return summaries


def _format_leaf(policy: Policy, target: Target, leaf: RuleLeaf, choices: Floats) -> str:
    """Return what a rule does. `choices` are its results on the visited states, where a mask may force a fallback."""
    if isinstance(leaf, ScoreLeaf):
        return format_score(leaf.score, _list_attribute_names(policy))
    if isinstance(leaf, ValueLeaf):
        return format_assignment(target, leaf.value)
    assert isinstance(leaf, ActionLeaf)
    assert isinstance(target, DiscreteTarget)
    ranking = np.argsort(leaf.costs, kind="stable") + target.first_choice
    used_count = np.flatnonzero(np.isin(ranking, choices)).max(initial=0) + 1
    first, *fallbacks = ranking[: min(used_count, _MAX_FALLBACK_ACTIONS)]
    return ", else ".join([format_assignment(target, first), *map(target.format_choice, fallbacks)])


def _list_attribute_names(policy: Policy) -> list[str]:
    """Return a name for each column of `ItemLayout.item_columns`, such as "backlog" or "(kind is pump)"."""
    group_names = {group.features[0]: escape_name(group.name) for group in list_feature_groups(policy)}
    names = []
    for column in get_attribute_columns(policy)[:, 0]:
        name, feature = group_names[column["feature"]], policy.observations.features[column["feature"]]
        names.append(f"({name} is {format_value(feature, column['offset'])})" if column["is_level"] else name)
    return names
