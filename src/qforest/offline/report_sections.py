"""The sections and plots of the `fit` report: the outcome by action, the candidates, rules, support and roles."""

import dataclasses
import math

import numpy as np
from sklearn.ensemble import ExtraTreesClassifier

from qforest._core.arrays import Floats, Ints
from qforest._core.files import PathLike
from qforest._core.formatting import format_scaled
from qforest.datasets.column_values import factorize
from qforest.datasets.dataset import OfflineDataset, format_list
from qforest.inspection.plots import format_percent, format_plot_label, make_figure
from qforest.inspection.rules.fitting import fit_tree, list_rules
from qforest.inspection.rules.formatting import escape_name, format_action_names, format_condition, format_value
from qforest.offline.candidates import CONSTANT, Candidate
from qforest.offline.estimators.base import Gain
from qforest.offline.inputs import MIN_ACTION_SAMPLES
from qforest.offline.result import FitResult
from qforest.policy import Policy
from qforest.policy.support_bounds import SupportBounds
from qforest.reporting.page import Plot, ReportTable, Section, save_page

_MAX_RULES, _MAX_RULE_FEATURES, _MAX_RULE_ROWS = 8, 16, 6_000
_MAX_LISTED_ACTIONS, _MAX_LISTED_BOUNDS = 20, 4
_MIN_EXCLUDED_ROWS = 6  # that allow an action and take another. A bound with fewer only restates the mask
_GAIN_TITLE, _DEPARTURE_TITLE = "Off-policy evaluation", "Where the policy departs from the log"

_ASSUMPTIONS = (
    "This assumes no unobserved confounding: the log holds all that the decision makers knew. If they also acted on "
    "something that it omits, that effect is attributed to their actions. It also assumes that every feature was "
    "known before the decision. If either is false, the gain can be wrong by any amount. Finally, it assumes that "
    "the environment is stationary. Test the policy on a few units first."
)


def build_sections(result: FitResult) -> list[Section]:
    """Return the report's sections, without plots."""
    dataset = result.dataset
    rows = [(escape_name(name) or "(no name)", role, escape_name(text)) for name, role, text in dataset.column_roles]
    roles = Section("Column roles", [ReportTable(["Column", "Role", ""], rows, is_text=True), *dataset.notes])
    builders = _build_action_section, _build_gain_section, _build_departure_section, _build_support_section
    return [*(build_section(result) for build_section in builders), roles]


def save_report_page(path: PathLike, result: FitResult, sections: list[Section]) -> None:
    """Write `sections` as HTML, with a plot after the first paragraph of two of them."""
    plots = {_GAIN_TITLE: _plot_gains(result), _DEPARTURE_TITLE: _plot_action_frequencies(result)}
    plotted = [
        dataclasses.replace(section, parts=[section.parts[0], plot, *section.parts[1:]])
        if (plot := plots.get(section.title))
        else section
        for section in sections
    ]
    save_page(path, f"A policy from a log of {result.dataset.decision_count:,} decisions", plotted, result.headline)


def _format_estimate(result: FitResult, estimate: float, low: float, high: float) -> tuple[str, str]:
    """Return the table cells of an estimate and of its interval."""
    format_return = result.estimate.format_return
    interval = "" if math.isnan(low) else f"{format_return(low)} to {format_return(high)}"
    return "unknown" if math.isnan(estimate) else format_return(estimate), interval


def _build_action_section(result: FitResult) -> Section:
    dataset, outcome, names = result.dataset, escape_name(result.dataset.outcome_name), _name_actions(result.dataset)
    text = f"The log has {dataset.decision_count:,} decisions"
    if not (dataset.is_independent or dataset.is_segmented):
        shortest, longest = dataset.episode_lengths.min(), dataset.episode_lengths.max()
        text += f" in {dataset.episode_count:,} episodes of {f'{shortest:,} to ' * int(shortest < longest)}{longest:,}"
    text += f". Its mean {outcome} per {result.unit} is {result.estimate.format_return(result.logged_return)}."
    header, rows = ["Action", "Decisions", "Raw", "Adjusted", "90% interval"], []
    for action in _count_top_actions(dataset):
        summary = result.action_summaries[action]
        raw = "unknown" if math.isnan(summary["raw"]) else result.estimate.format_return(summary["raw"])
        adjusted = _format_estimate(result, summary["adjusted"], *summary["interval"])
        rows.append((names[action], f"{summary['decisions']:,}", raw, *adjusted))
    caption = f"Raw is the mean {outcome} of the decisions that took the action. Adjusted is "
    if dataset.is_independent:
        where = " that allows it" * (dataset.logged_masks is not None)
        caption += f"the mean if every decision{where} had taken it."
    else:
        caption += f"the change in the discounted {outcome} from taking it once, in place of the logged action."
        header, rows = header[:-1], [row[:-1] for row in rows]  # type: ignore[misc]
    caption += " It is unknown if too many of the states have no similar row that took the action."
    return Section("Outcome by action", [text, ReportTable(header, rows, caption)])


def _name_actions(dataset: OfflineDataset) -> list[str]:
    return [f"about {name}" if dataset.action_bins else name for name in format_action_names(dataset.actions)]


def _name_candidate(result: FitResult, candidate: Candidate) -> str:
    name = f"Always {_name_actions(result.dataset)[candidate.action or 0]}{' where supported' * candidate.is_bounded}"
    name = name if candidate.kind == CONSTANT else candidate.kind.capitalize()
    return name + " (selected)" * (candidate is result.selection.selected)


def _compute_candidate_gains(result: FitResult) -> dict[str, Gain]:
    return {
        _name_candidate(result, each): result.gain
        if each is result.selection.selected
        else each.estimate.compute_interval()
        for each in result.selection.finalists
    }


def _build_gain_section(result: FitResult) -> Section:
    text = (
        "Each candidate is scored by a doubly robust estimate, on rows that it was not fitted to. It is selected only "
    )
    text += "if it leads the safer candidates, which are listed first, by a margin that grows with the uncertainty."
    rows = [
        (name, *_format_estimate(result, *gain), f"{estimate.overlap:.0%}", f"{estimate.effective_sample_size:,.0f}")
        for (name, gain), (_, estimate, *_) in zip(
            _compute_candidate_gains(result).items(), result.selection.finalists, strict=True
        )
    ]
    header = ["Policy", "Saving" if result.dataset.is_cost else "Gain", "90% interval", "Overlap", "Effective samples"]
    caption = "The interval of the selected policy is widened to allow for the selection. Overlap is the fraction of "
    caption += "a policy's decisions whose action the log takes in similar states."
    return Section(_GAIN_TITLE, [text, ReportTable(header, rows, caption), _ASSUMPTIONS])


def _build_departure_section(result: FitResult) -> Section:
    """Describe the states in which a learned policy departs from the log, by the rules of a small tree."""
    dataset, names, chosen = result.dataset, _name_actions(result.dataset), result.policy_actions
    x, logged = dataset.features[result.sampled_rows], dataset.action_indices[result.sampled_rows]
    text = f"The policy would have taken another action in {result.departures:.1%} of the logged decisions."
    if not result.beats_constant:
        return Section(_DEPARTURE_TITLE, [text + " No rule clearly beats a constant action." * (not result.imitates)])
    # Where the policy mostly agrees with the log, the tree isolates the departures. Otherwise it fits all actions.
    is_departure, sample, weights = chosen != logged, slice(_MAX_RULE_ROWS), result.sampled_weights
    classes = factorize(np.where(is_departure | (result.departures > 1 / 3), chosen + 1, 0)[sample])
    costs = (classes[:, None] != np.arange(classes.max() + 1)) * (1.0 + is_departure[sample, None])
    costs *= dataset.weights[result.sampled_rows[sample], None]
    features, regions = dataset.observations.features, []  # the negated departure weight and the table row of each
    for rule in list_rules(fit_tree(features, x[sample], costs, _MAX_RULES, _rank_features(x[sample], classes))):
        rows = rule.matches_rows(x)
        region_weight, departure_weight = weights[rows].sum(), weights[rows & is_departure].sum()
        if departure_weight > max(region_weight / 3, 1 / 200):
            condition = format_condition(rule, features, is_standalone=True) or "everywhere"
            modes = (_format_modes(actions[rows], weights[rows], names) for actions in (logged, chosen))
            fractions = f"{region_weight:.1%}", f"{departure_weight / region_weight:.0%}"
            regions.append((-departure_weight, (condition, *modes, *fractions)))
    if not regions:
        return Section(_DEPARTURE_TITLE, [text + " No simple rule describes those states." * bool(is_departure.any())])
    caption = f"These regions hold {-sum(weight for weight, _ in regions) / result.departures:.0%} of the departures."
    header = ["Where", "The log", "The policy", "Decisions", "Changed"]
    table = ReportTable(header, [row for _, row in sorted(regions)], caption, is_text=True)
    return Section(_DEPARTURE_TITLE, [text, table])


def _rank_features(x: Floats, classes: Ints) -> list[int]:
    """Return the indices of the features that best predict `classes`."""
    ranks = np.column_stack(list(map(factorize, x.T)))
    importances = ExtraTreesClassifier(8, max_leaf_nodes=32, random_state=0).fit(ranks, classes).feature_importances_
    return np.argsort(-importances, kind="stable")[:_MAX_RULE_FEATURES].tolist()


def _format_modes(actions: Ints, weights: Floats, names: list[str]) -> str:
    """Name the most frequent of `actions`, and the second if it has at least 15% of them."""
    fractions = np.bincount(actions, weights) / weights.sum()
    first, *second = np.argsort(-fractions, kind="stable")[:2]
    modes = [first, *(index for index in second if fractions[index] >= 0.15)]
    return ", ".join(f"{names[index]} ({fractions[index]:.0%})" for index in modes)


def _build_support_section(result: FitResult) -> Section:
    dataset, names, support = result.dataset, _name_actions(result.dataset), result.cross_fit.inputs.support
    if (is_constant := result.selection.selected.action is not None) and not dataset.action_bins:
        support = result.cross_fit.inputs.constant_support
    weights, is_allowed = result.sampled_weights, dataset.action_masks[result.sampled_rows]
    is_covered = (result.cross_fit.estimator.has_support & support.action_masks)[result.sampled_rows]
    has_masks, has_choice = dataset.logged_masks is not None, is_allowed.sum(axis=1) > 1
    text = f"In nearly every decision{' with a choice' * has_masks}, similar rows took another action, so that it can "
    text += "be evaluated."
    if (uncovered_fraction := weights @ (has_choice & (is_covered.sum(axis=1) < 2))) >= 0.01:
        text = f"In {uncovered_fraction:.0%} of the decisions, too few similar rows took another action to evaluate "
        text += "it. Some exploration there would make the next log more useful."
    rows, x = [], result.cross_fit.inputs.restore_column_order(support.x)
    for action, count in _count_top_actions(dataset).items():
        bounds = "in any state"
        if count >= MIN_ACTION_SAMPLES:
            # The rows that took the action are left out, because a bound trims a few of them.
            is_alternative = dataset.action_masks[:, action] & (dataset.action_indices != action)
            bounds = _format_bounds(result.policy, support.bounds, action, x[is_alternative])
        forbidden = [f"{weights @ ~is_allowed[:, action]:.0%}"] * has_masks
        uncovered = f"{weights @ (is_allowed & ~is_covered)[:, action]:.0%}"
        rows.append((names[action], *forbidden, uncovered, bounds))
    is_bounded = result.selection.selected.is_bounded if is_constant else result.policy.support_bounds is not None
    caption = "The policy takes an action only within its support." * is_bounded
    header = ["Action", "Decisions where it cannot be evaluated", "Unsupported"]
    if has_masks:
        header[1:2] = "Decisions that forbid it", "That allow it, but cannot evaluate it"
    return Section("Action support", [text, ReportTable(header, rows, caption, is_text=True)])


def _format_bounds(policy: Policy, support_bounds: SupportBounds, action: int, x: Floats) -> str:
    """Describe the bounds of `action` that exclude several rows of `x`, in the features' units."""
    projections, _, _, action_min, action_max = support_bounds
    are_excluded, conditions = (x < action_min[action], x > action_max[action]), []
    has_min, has_max = (is_excluded.sum(axis=0) >= _MIN_EXCLUDED_ROWS for is_excluded in are_excluded)
    for index, column in enumerate(policy.columns):
        feature, offset, scale = policy.observations.features[column["feature"]], column["offset"], column["scale"]
        for has_bound, bounds, sign, verb in ((has_min, action_min, "<", "is not"), (has_max, action_max, ">", "is")):
            if has_bound[index] and (column["is_level"] or column["is_missing_indicator"]):
                level = format_value(feature, np.nan if column["is_missing_indicator"] else offset)
                conditions.append(f"{escape_name(feature.name)} {verb} {level}")
            elif has_bound[index]:
                threshold = format_scaled(offset + bounds[action, index] / scale, scale)
                conditions.append(f"{escape_name(feature.name)} {sign} {threshold}")
    if (has_min | has_max)[len(policy.columns) :].any():
        indices = np.unique(policy.columns["feature"][projections.any(axis=0)])
        names = [escape_name(policy.observations.names[index]) for index in indices]
        conditions.append(f"{format_list(names)} are in an unusual combination")
    omitted_count = len(conditions) - _MAX_LISTED_BOUNDS
    suffix = f", or {omitted_count} more" * (omitted_count > 0)
    return "where " * bool(conditions) + ", or ".join(conditions[:_MAX_LISTED_BOUNDS]) + suffix


def _count_top_actions(dataset: OfflineDataset) -> dict[int, int]:
    """Return the logged count of each of the most frequent actions, in the order of their indices."""
    counts = np.bincount(dataset.logged_actions, minlength=dataset.actions.count)
    return {action: counts[action] for action in np.sort(np.argsort(-counts, kind="stable")[:_MAX_LISTED_ACTIONS])}


def _plot_gains(result: FitResult) -> Plot | None:
    gains = {format_plot_label(name): gain for name, gain in _compute_candidate_gains(result).items()}
    if not (gains := {name: gain for name, gain in gains.items() if not math.isnan(gain.estimate)}):
        return None
    outcome = format_plot_label(result.dataset.outcome_name)
    figure, axes = make_figure(1.0 + 0.45 * len(gains))
    estimates, lows, highs = np.array(list(gains.values())).T
    axes.axvline(0, color="black", linewidth=1)
    axes.hlines(list(gains), lows, highs, linewidth=6, alpha=0.35)
    axes.plot(estimates, list(gains), "o")
    label = f"{'saving' if result.dataset.is_cost else 'gain'} in {outcome} per {result.unit}"
    axes.set(xlabel=label, ylim=(len(gains) - 0.4, -0.6))
    axes.spines["left"].set_visible(False)
    return Plot("gain", figure, "The estimate and its 90% interval. The line at 0 is the behavior policy.")


def _plot_action_frequencies(result: FitResult) -> Plot:
    dataset, top_actions = result.dataset, list(_count_top_actions(result.dataset))
    (figure, axes), positions = make_figure(1.0 + 0.4 * len(top_actions)), np.arange(len(top_actions))
    logged_actions = dataset.action_indices[result.sampled_rows]
    series = (-0.2, "the log", "silver", logged_actions), (0.2, "the policy", "C0", result.policy_actions)
    for offset, label, color, actions in series:
        fractions = np.bincount(actions, result.sampled_weights, dataset.actions.count)[top_actions]
        axes.barh(positions + offset, fractions, 0.4, color=color, label=label)
    axes.set_yticks(positions, [format_plot_label(_name_actions(dataset)[i]) for i in top_actions])
    axes.set(xlabel="fraction of the logged decisions", ylim=(len(top_actions) - 0.4, -0.6))
    axes.xaxis.set_major_formatter(format_percent)
    figure.legend(loc="outside right upper", frameon=False)
    return Plot("actions", figure, "In the logged states. Once deployed, the policy will visit other states.")
