"""The result of `why`: one decision's values and counterfactuals, with their text."""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from qforest._core.arrays import Floats, Ints
from qforest.inspection.items import FeatureGroup, list_feature_groups
from qforest.inspection.probing import Counterfactual, find_counterfactuals
from qforest.inspection.rules.formatting import escape_name, format_column, format_value
from qforest.inspection.states import StateBatch, is_autoregressive, split_actions
from qforest.inspection.targets import Target, describe_tolerance, find_differences, format_assignment
from qforest.policy import Policy
from qforest.reporting.page import ReportTable, Section, format_notebook_html, format_sections

_MAX_COUNTERFACTUALS = 10
_MAX_LISTED_ITEMS = 10
_MAX_LISTED_COMPONENTS = 4


@dataclasses.dataclass(frozen=True, repr=False)
class DecisionExplanation:
    """One decision's action values and single-feature counterfactuals."""

    policy: Policy
    targets: Sequence[Target]
    state: StateBatch
    visited_states: StateBatch  # they bound the search for counterfactuals
    imputed_features: Collection[int] = ()  # the features that the user did not specify
    ignores_mask: bool = False  # whether some actions may be masked in this state

    @property
    def action(self) -> object:
        return self.policy.actions.decode_action(self.state.select_actions(self.policy).tolist()[0])

    @functools.cached_property
    def counterfactuals(self) -> list[Counterfactual]:
        """The nearest first. Of a per-item policy's table, only the rows of the best items are varied."""
        feature_indices = [group.features[0] for group in self._feature_groups if not group.is_attribute]
        for group in (group for group in self._feature_groups if group.is_attribute):
            feature_indices += [group.features[item] for item in self._listed_actions if self.state.allowed[0, item]]
        return find_counterfactuals(self.policy, self.targets, self.state, self.visited_states, feature_indices)

    @property
    def section(self) -> Section:
        is_short = len(self.targets) <= _MAX_LISTED_COMPONENTS
        choice = (
            self._format_choices(self._greedy_choices, range(len(self.targets))) if is_short else "the action below"
        )
        summary = f"{self._describe_state()}, the policy chooses {choice}."
        summary += " This takes every action as allowed: under a mask it chooses the best that is." * self.ignores_mask
        table = self._make_component_table() if is_autoregressive(self.policy) else self._make_value_table()
        return Section("One decision", [summary, *filter(None, [table]), self._make_counterfactual_table()])

    def to_json(self) -> dict[str, Any]:
        """Return the choice and the counterfactuals. Features have their own values, and choices are text."""
        features = self.policy.observations.features
        counterfactuals = [
            {
                "feature": features[index].name,
                "value": features[index].decode_value(value),
                "choice": self._describe_change(action),
            }
            for index, value, action, _ in self.counterfactuals
        ]
        return {
            "choice": ", ".join(map(format_assignment, self.targets, self._greedy_choices, strict=True)),
            "counterfactuals": counterfactuals,
        }

    def __repr__(self) -> str:
        return format_sections([self.section])

    def _repr_html_(self) -> str:
        return format_notebook_html([self.section])

    @functools.cached_property
    def _feature_groups(self) -> list[FeatureGroup]:
        return list_feature_groups(self.policy)

    @functools.cached_property
    def _greedy_choices(self) -> Floats:
        return self.state.select_choices(self.policy)[0]

    @functools.cached_property
    def _listed_actions(self) -> Ints:
        """The action indices in descending order of value. A per-item policy lists only the first few."""
        order = np.argsort(-self.state.compute_values(self.policy)[0], kind="stable")
        return order if self.policy.item_layout is None else order[:_MAX_LISTED_ITEMS]

    def _describe_state(self) -> str:
        features, (row,) = self.policy.observations.features, self.state.rows
        cells = [
            f"{escape_name(feature.name)} = {format_value(feature, value)}"
            for feature, value in zip(features, row, strict=True)
        ]
        is_per_item = self.policy.item_layout is not None
        table_features = {index for group in self._feature_groups if group.is_attribute for index in group.features}
        is_whole_state = not self.imputed_features  # the value table shows the attributes of the items
        hidden_features = table_features if is_whole_state else self.imputed_features
        given_cells = ", ".join(cell for index, cell in enumerate(cells) if index not in hidden_features)
        imputed_cells = ", ".join(cells[index] for index in self.imputed_features if index not in table_features)
        imputed_text = f" ({imputed_cells})" * bool(imputed_cells)
        if is_whole_state:
            return f"At {given_cells}" if given_cells else "In this state"
        if not given_cells:
            return f"In a {'visited' if is_per_item else 'typical'} state{imputed_text}"
        return f"At {given_cells}, with the rest {'from a visited state' if is_per_item else 'typical'}{imputed_text}"

    def _format_choices(self, choices: Floats, indices: Sequence[int]) -> str:
        text = ", ".join(format_assignment(self.targets[i], choices[i]) for i in indices[:_MAX_LISTED_COMPONENTS])
        return text + f" and {len(indices) - _MAX_LISTED_COMPONENTS} more" * (len(indices) > _MAX_LISTED_COMPONENTS)

    def _describe_change(self, stored_action: Any) -> str:
        """Return the choices in `stored_action` that differ from those of this decision."""
        (choices,) = split_actions(self.policy, np.array([stored_action]))
        is_changed = find_differences(self.targets, choices, self._greedy_choices)
        return self._format_choices(choices, np.flatnonzero(is_changed).tolist())

    def _make_value_table(self) -> ReportTable:
        (target,), (row,), (values,) = self.targets, self.state.rows, self.state.compute_values(self.policy)
        features, attributes = self.policy.observations.features, [x for x in self._feature_groups if x.is_attribute]
        texts, gaps = format_column(values, 5), format_column(values.max() - values, 4)
        unavailable_reasons = np.where(self.state.allowed[0], "not tried here in the log", "not allowed")
        rows = []
        for action in self._listed_actions:
            indices = [attribute.features[action] for attribute in attributes]
            cells = [format_value(features[index], row[index], digits=6) for index in indices]
            rows.append(
                (target.format_choice(action), *cells, texts[action] or unavailable_reasons[action], gaps[action])
            )
        notes = [f"These are the best {len(rows)} of {len(values)}."] * (len(rows) < len(values))
        notes += self.policy.origin.value_notes
        columns = ["Action", *(escape_name(attribute.name) for attribute in attributes), "Value", "Gap to the best"]
        return ReportTable(columns, rows, " ".join(notes))

    def _make_component_table(self) -> ReportTable | None:
        """Return each component's choice, and its second best level if it has levels. None for one number alone."""
        level_scores = self.state.compute_level_scores(self.policy)
        rows, gaps = [], []
        for index, (target, choice) in enumerate(zip(self.targets, self._greedy_choices, strict=True)):
            alternative, gap = "", np.nan
            if index in level_scores:
                (scores,) = level_scores[index]
                best, *others = np.argsort(-scores, kind="stable")[: np.isfinite(scores).sum()]
                alternative = target.format_level(others[0]) if others else "none"
                gap = scores[best] - scores[others[0]] if others else np.nan
            rows.append([escape_name(target.name), target.format_choice(choice), alternative])
            gaps.append(gap)
        if not any(alternative for *_, alternative in rows):
            return ReportTable(["Component", "Choice"], [row[:2] for row in rows]) if len(rows) > 1 else None
        rows = [[*row, gap] for row, gap in zip(rows, format_column(gaps, 4), strict=True)]
        caption = (
            "The discrete components are chosen in order, and then the continuous ones. "
            "The gap is between the scores of two levels, given the earlier choices."
        )
        notes = self.policy.origin.value_notes
        return ReportTable(["Component", "Choice", "Next best", "Gap"], rows, " ".join([caption, *notes]))

    def _make_counterfactual_table(self) -> ReportTable | str:
        margin = f" by more than {text}" if (text := describe_tolerance(self.targets)) else ""
        if not self.counterfactuals:
            return f"No change of one feature, within the range of the visited states, would change the choice{margin}."
        rows = []
        for index, value, action, _ in self.counterfactuals[:_MAX_COUNTERFACTUALS]:
            feature, current_value = self.policy.observations.features[index], self.state.rows[0, index]
            change = format_value(feature, current_value), format_value(feature, value)
            rows.append((escape_name(feature.name), *change, self._describe_change(action)))
        caption = f"Any one of these would change the choice{margin}. "
        caption += "The smallest, against the feature's spread, come first."
        return ReportTable(["Feature", "From", "To", "New choice"], rows, caption, is_text=len(self.targets) > 1)
