"""The result of `explain`, with its terminal text, its JSON and its HTML page."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from qforest._core.exceptions import QForestError
from qforest._core.files import PathLike
from qforest.inspection.action_maps import ActionMap
from qforest.inspection.decision import DecisionExplanation
from qforest.inspection.distillation import DistilledRules, select_shortest_rules
from qforest.inspection.plots import plot_action_map, plot_importances, plot_rule_counts
from qforest.inspection.probing import FeatureImportance, compute_typical_state, round_first_state
from qforest.inspection.rule_summaries import RuleListSummary, summarize_rules
from qforest.inspection.rules.formatting import escape_name, format_column
from qforest.inspection.states import StateBatch, is_autoregressive, make_unmasked_states
from qforest.inspection.targets import ContinuousTarget, Target, compute_constant_agreement, describe_tolerance
from qforest.policy import Policy
from qforest.reporting.page import Plot, ReportTable, Section, format_notebook_html, format_sections, save_page
from qforest.training.evaluation.result import Evaluation

_MAX_LISTED_FEATURES = 20
_MAX_RELATIVE_LOSS = 0.1  # the rules' loss of return, as a fraction of the policy's gain over random actions
_MIN_AGREEMENT = 0.5  # for priority scores and for rules by component. Below it, the summary has a warning


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """A policy's feature importances and distilled rules. Print it for a summary, or `save` it as a page."""

    policy: Policy
    targets: Sequence[Target]
    file_name: str | None
    states: StateBatch
    source: str
    ranking: list[FeatureImportance]
    action_maps: list[ActionMap]
    ladder: list[DistilledRules]  # the best list of rules of each length
    evaluation: Evaluation | None  # of the policy, if there was an environment
    query_features: Mapping[int, float]

    @property
    def importances(self) -> dict[str, float]:
        """The permutation importances: the fraction of decisions that change when a feature is shuffled."""
        return {item.group.name: item.change_rate for item in self.ranking}

    @functools.cached_property
    def chosen(self) -> DistilledRules:
        return select_shortest_rules(self.ladder, self.evaluation)

    @property
    def rules(self) -> Policy:
        """The shortest rule list that scores within 1% of the best, as a policy."""
        return self.chosen.rules

    @property
    def agreement(self) -> float:
        """The fraction of states in which the rules select the policy's action, in all of its components."""
        return self.chosen.agreement

    @property
    def tolerances(self) -> dict[str, float]:
        """For each continuous component, the largest difference at which two choices agree, in its own units."""
        return {target.name: target.tolerance for target in self.targets if isinstance(target, ContinuousTarget)}

    def why(self, observation: Any, info: Mapping[str, Any] | None = None) -> DecisionExplanation:
        """Return the values or component scores at one state, and the single-feature changes that alter the action.

        Parameters
        ----------
        observation
            An observation, as the environment gives it.
        info : mapping, optional
            The step's info, which may hold an `action_mask`.
        """
        features = self.policy.observations.read_features(observation)
        allowed = self.policy.read_mask(observation, info)
        state = StateBatch(features[None], allowed[None])
        if error := self.policy.observations.get_validation_error(features) or self.policy.actions.get_mask_error(
            allowed
        ):
            raise QForestError(f"Cannot explain: {error}.")
        return DecisionExplanation(self.policy, self.targets, state, self.states)

    @functools.cached_property
    def decision(self) -> DecisionExplanation:
        """The explanation of the state that `at` specifies."""
        # With each feature at its median, all items would be alike.
        row = (round_first_state if self._is_per_item else compute_typical_state)(self.policy, self.states)
        row[list(self.query_features)] = list(self.query_features.values())
        state = make_unmasked_states(self.policy, row[None])
        imputed_features = sorted(set(range(len(row))) - set(self.query_features))
        ignores_mask = not self.states.allowed.all()
        return DecisionExplanation(self.policy, self.targets, state, self.states, imputed_features, ignores_mask)

    @property
    def summary(self) -> str:
        top_features = " and ".join([escape_name(name) for name, fraction in self.importances.items() if fraction][:2])
        is_poor = self.agreement < _MIN_AGREEMENT and (self._is_per_item or is_autoregressive(self.policy))
        sentences = [
            f"The choice depends most on {top_features}." if top_features else "No feature changes the choice.",
            self._describe_agreement() + " So they describe its choices poorly." * is_poor,
            f"The {len(self.states.rows):,} states are from {self.source}.",
        ]
        return " ".join(sentences) + "\n" + self._describe_returns()

    def save(self, path: PathLike) -> None:
        """Write a self-contained HTML page.

        Parameters
        ----------
        path
            The file to write.
        """
        origin = self.policy.origin
        title = f"The policy in {self.file_name}" if self.file_name else "A policy"
        title += f" for {origin.env['id']}" if origin.env else ""
        save_page(path, title, self._make_page_sections(), self.summary)

    def _make_page_sections(self) -> list[Section]:
        return [
            self._make_importance_section(plot_importances(self.ranking[:_MAX_LISTED_FEATURES])),
            self._make_map_section(),
            self._make_rules_section(),
            self._make_rule_count_section(plot_rule_counts(self.ladder, self.chosen, self.evaluation)),
            self.decision.section,
        ]

    def to_json(self) -> dict[str, Any]:
        """Return the summary that `--json` prints."""
        return {
            "summary": self.summary,
            "importances": self.importances,
            "agreement": self.agreement,
            "tolerances": self.tolerances,
            "rule_count": self.chosen.count,
            "rule_lists": [rule_list.to_json() for rule_list in self._rule_lists],
            "ladder": [item.to_json() for item in self.ladder],
            "evaluation": self.evaluation.to_json() if self.evaluation else None,
            "decision": self.decision.to_json() if self.query_features else None,
        }

    @property
    def sections(self) -> list[Section]:
        decision_sections = [self.decision.section] if self.query_features else []
        tables = self._make_importance_section(), self._make_rules_section(), self._make_rule_count_section()
        return [Section("Summary", [self.summary]), *tables, *decision_sections]

    def __repr__(self) -> str:
        return format_sections(self.sections)

    def _repr_html_(self) -> str:
        return format_notebook_html([Section("Summary", [self.summary]), *self._make_page_sections()])

    @property
    def _is_per_item(self) -> bool:
        return self.policy.item_layout is not None

    @functools.cached_property
    def _rule_lists(self) -> list[RuleListSummary]:
        return summarize_rules(self.policy, self.targets, self.chosen, self.states)

    def _describe_agreement(self) -> str:
        count, tolerance = self.chosen.count, describe_tolerance(self.targets)
        outcome = f", to within {tolerance}," * bool(tolerance) + f" in {self.agreement:.0%} of states."
        if len(self.targets) == 1:
            return f"{'1 rule makes' if count == 1 else f'{count} rules make'} the policy's choice{outcome}"
        subject = "1 rule" if count == 1 else f"Up to {count} rules"
        constant_agreement = compute_constant_agreement(self.targets, self.states.select_choices(self.policy))
        return (
            f"{subject} for each of {len(self.targets)} components make{'s' * (count == 1)} the policy's choice of all "
            f"of them{outcome} Its most frequent action alone does so in {constant_agreement:.0%}."
        )

    def _describe_returns(self) -> str:
        policy, rules = self.evaluation, self.chosen.evaluation
        if policy is None or rules is None:
            return "With no environment, the rules' return is unknown."
        text = f"The rules earn {rules.mean:,.{policy.decimals}f}, and the policy {policy.mean:,.{policy.decimals}f}."
        gain_over_random = abs(policy.mean - policy.baselines[0].mean)
        if policy.is_better_than(rules) and policy.mean - rules.mean > _MAX_RELATIVE_LOSS * gain_over_random:
            text += " So they only approximate the policy, and cannot replace it."
        return f"{text} {policy.verdict}"

    def _make_importance_section(self, *plots: Plot) -> Section:
        ranking = self.ranking[:_MAX_LISTED_FEATURES]
        columns = {
            "Feature": [escape_name(item.group.name) for item in ranking],
            "Decisions changed": [f"{item.change_rate:.1%}" for item in ranking],
        }
        caption = "Each feature is shuffled among the states."
        caption += " An attribute of the items is shuffled in all of their rows at once." * self._is_per_item
        if not is_autoregressive(self.policy):
            columns["Regret"] = format_column([item.mean_regret for item in ranking], 3)
            notes = "Regret is the policy's estimate of the value lost.", *self.policy.origin.value_notes
            caption = " ".join([caption, *notes])
        elif len(self.targets) > 1:
            columns["Most affected component"] = list(map(self._describe_most_affected, ranking))
            caption += " Each component counts as one decision."
        elif self.tolerances:
            changes = format_column([item.mean_changes[0] for item in ranking], 3)
            columns[f"Mean change of {escape_name(self.targets[0].name)}"] = changes
        if tolerance := describe_tolerance(self.targets):
            caption += f" A change counts if it exceeds {tolerance}."
        caption += f" These are the first {len(ranking)} of {len(self.ranking)}." * (len(ranking) < len(self.ranking))
        table = ReportTable(list(columns), list(zip(*columns.values(), strict=True)), caption)
        return Section("Permutation importance", [*plots, table])

    def _describe_most_affected(self, importance: FeatureImportance) -> str:
        index = int(importance.change_rates.argmax())
        text = f"{escape_name(self.targets[index].name)} ({importance.change_rates[index]:.1%})"
        return text if importance.change_rate else ""

    def _make_map_section(self) -> Section:
        note = (
            f"These are the {len(self.action_maps)} of {len(self.targets)} components that depend most on one feature."
        )
        notes = [note] * (len(self.action_maps) < len(self.targets))
        return Section("Action map", [*notes, *map(plot_action_map, self.action_maps)])

    def _make_rules_section(self) -> Section:
        text, is_masked = "The first rule that holds decides.", not self.states.allowed.all()
        if is_autoregressive(self.policy):
            text += " It takes the first level that is allowed." * is_masked
            tables = [rule_list.make_table() for rule_list in self._rule_lists]
            return Section("Rules", ["Each component has its own list. " * (len(tables) > 1) + text, *tables])
        if self._is_per_item:
            text += f" It compares the {'allowed ' * is_masked}actions by the attributes in their own rows."
        else:
            text += " It takes the first action that is allowed." * is_masked
        return Section("Rules", [self._rule_lists[0].make_table(text)])

    def _make_rule_count_section(self, *plots: Plot) -> Section:
        columns = ["Rules", "Agreement"]
        rows = [[f"{item.count}{' (chosen)' * (item is self.chosen)}", f"{item.agreement:.1%}"] for item in self.ladder]
        caption = "Agreement is with the policy, on states that the rules were not fitted to."
        if len(self.targets) > 1:
            columns.append("By component")
            rows = [[*row, f"{item.component_agreement:.1%}"] for row, item in zip(rows, self.ladder, strict=True)]
            caption += " It is of the whole action, and then the mean over the components."
            caption += " The number of rules is that of the longest list."
        if reference := self.evaluation:
            rows += [[name, *[""] * (len(columns) - 1)] for name in ("the policy", reference.baselines[0].name)]
            scores = [*(item.evaluation for item in self.ladder if item.evaluation), reference, reference.baselines[0]]
            for row, score in zip(rows, scores, strict=True):
                mean, low, high = (f"{value:,.{reference.decimals}f}" for value in (score.mean, *score.interval))
                truncation_note = f" ({score.truncated_count} stopped)" * bool(score.truncated_count)
                row += [mean, f"{low} to {high}" * (score.episodes > 1) + truncation_note]
            columns += ["Return", "95% interval"]
            caption += f" Returns are means of {reference.episodes:,} episodes from seed {reference.seed}."
        return Section("Number of rules", [*plots, ReportTable(columns, rows, caption)])
